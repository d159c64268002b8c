//! `torch.profiler`'s trace. Its events come in no order, so a little of each is kept until the end.

mod aten;
mod layers;
mod recorded;
mod spelled_out;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fmt;
use std::io::Read;
use std::rc::Rc;

use anyhow::Result;
use itertools::Itertools;
use serde::Deserialize;
use serde::de::{Deserializer, SeqAccess, Visitor};
use serde_json::Value;

use self::aten::Arguments;
use self::layers::{Layers, Moment, Spans};
use self::recorded::Role;
use self::spelled_out::SpelledOut;
use super::found::Found;
use crate::case::Case;

/// Operators whose kernels would still run beside another plan, such as the sum of a bias's gradient.
const HELPERS: [&str; 6] =
    ["aten::add_", "aten::add", "aten::sum", "aten::copy_", "aten::fill_", "aten::mul"];

#[derive(Default, Deserialize)]
#[serde(default)]
struct Event {
    cat: String,
    name: String,
    pid: Value,
    tid: Value,
    ts: f64,
    dur: f64,
    args: Value,
}

/// A call of an operator that we read.
struct Call {
    operator: Rc<str>,
    cases: Result<Vec<Case>>,
    /// Each with its µs.
    kernels: Vec<(Rc<str>, f64)>,
}

#[derive(Default)]
struct Trace {
    threads: HashMap<String, usize>,
    names: HashSet<Rc<str>>,
    calls: Spans<Call>,
    layers: Layers,
    spelled_out: SpelledOut,
    /// By id, each operator's start and name.
    operators: HashMap<u64, (Moment, Rc<str>)>,
    /// Each kernel's start, operator, name and µs.
    kernels: Vec<(f64, Option<u64>, Rc<str>, f64)>,
    steps: BTreeSet<String>,
    /// Whether PyTorch's benchmark mode was on.
    benchmarks: bool,
}

/// Reads a list of events, and no further.
pub fn read(text: impl Read, found: &mut Found) {
    let mut trace = Trace::default();
    if let Err(error) = serde_json::Deserializer::from_reader(text).deserialize_seq(&mut trace) {
        let cause = format!("it is cut short or damaged, and only its start was read ({error})");
        found.complain("the trace", cause);
    }
    let Trace { mut calls, mut layers, spelled_out, operators, mut kernels, .. } = trace;
    // An operator that calls another is still one problem.
    calls.keep_outermost();
    layers.sort();
    let mut fused = spelled_out.fuse(&layers);

    kernels.sort_by(|a, b| a.0.total_cmp(&b.0));
    for (_, id, kernel, micros) in kernels {
        let launcher = id.and_then(|id| operators.get(&id));
        let own = launcher.filter(|(_, name)| !HELPERS.contains(&&**name));
        let call = own.and_then(|&(at, _)| calls.around_mut(at)).filter(|call| call.cases.is_ok());
        let pass = launcher.and_then(|&(at, _)| fused.pass_at(at, &layers));
        found.kernels.total_us += micros;
        if call.is_none() && pass.is_none() {
            found.kernels.leave_out(&kernel, launcher.map_or("", |(_, name)| name), micros);
        }
        pass.into_iter().for_each(|pass| *pass.recorded_us.get_or_insert(0.0) += micros);
        call.into_iter().for_each(|call| call.kernels.push((kernel.clone(), micros)));
    }

    let mut epsilons = HashMap::new();
    for (at, Call { operator, cases, kernels }) in calls.in_order() {
        let cases = match cases {
            Ok(cases) => cases,
            Err(cause) => {
                found.add(&operator, Err(cause));
                continue;
            }
        };
        let roles = kernels.iter().map(|(name, micros)| (Role::of(name), *micros)).collect_vec();
        let shares =
            recorded::share_out(&roles, &cases.iter().map(|it| &*it.task.flags).collect_vec());
        for (micros, mut case) in shares.into_iter().zip(cases) {
            aten::share_epsilon(&operator, &mut case, &mut epsilons);
            (case.name, case.recorded_us) = (layers.name(at), (micros > 0.0).then_some(micros));
            case.origin.shared_us = fused.pass_at(at, &layers).map_or(0.0, |_| micros);
            let names = kernels.iter().map(|(name, _)| &**name);
            case.origin.no_tf32 = case.is_f32("matmul") && !recorded::shows_tf32(names);
            case.origin.in_pytorch =
                aten::change(&operator, &case, trace.benchmarks).map(Into::into);
            found.add(&operator, Ok(case));
        }
    }
    fused.offer(&layers, found);
    found.steps.get_or_insert_default().push(trace.steps.len() as u64);
}

impl Trace {
    fn shared(&mut self, name: &str) -> Rc<str> {
        self.names.get(name).cloned().unwrap_or_else(|| {
            let name: Rc<str> = name.into();
            self.names.insert(name.clone());
            name
        })
    }

    fn add(&mut self, Event { cat, name, pid, tid, ts, dur, args }: Event) {
        let id = args["External id"].as_u64().or(args["external id"].as_u64());
        let (name, count) = (name.trim().to_owned(), self.threads.len());
        let mut at = || Moment(*self.threads.entry(format!("{pid} {tid}")).or_insert(count), ts);
        match &*cat.to_ascii_lowercase() {
            _ if name.starts_with("ProfilerStep#") => drop(self.steps.insert(name)),
            "kernel" | "gpu_memset" => {
                let name = self.shared(&name);
                self.kernels.push((ts, id, name, dur.max(0.0)));
            }
            "python_function" => self.layers.add_module(&name, at(), dur),
            "cpu_op" | "operator" => {
                let (at, operator, arguments) = (at(), self.shared(&name), Arguments(&args));
                self.operators.extend(id.map(|id| (id, (at, operator.clone()))));
                self.layers.add_operator(&name, &pid, args["Sequence number"].as_u64(), at, dur);
                self.spelled_out.add(&name, &arguments, at, dur);
                self.benchmarks |= name == "aten::_convolution" && arguments.is(9).unwrap_or(false);
                if let Some(cases) = aten::cases(&name, &arguments) {
                    self.calls.add(at, dur, Call { operator, cases, kernels: Vec::new() });
                }
            }
            _ => {}
        }
    }
}

/// It takes the events one at a time.
impl<'de> Visitor<'de> for &mut Trace {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of events")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut events: A) -> Result<(), A::Error> {
        while let Some(event) = events.next_element()? {
            self.add(event);
        }
        Ok(())
    }
}
