//! `torch.profiler`'s trace. Its events come in no order, so a little of each is kept until the end.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::io::Read;

use anyhow::Result;
use itertools::Itertools;
use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use super::aten::{self, Arguments};
use super::found::Found;
use super::recorded::{self, Role};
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

/// A call of an operator that we read. Times are µs.
struct Call {
    operator: String,
    start: f64,
    end: f64,
    cases: Result<Vec<Case>>,
    kernels: Vec<(Role, f64)>,
}

#[derive(Default)]
struct Trace {
    threads: HashMap<String, usize>,
    /// For each thread.
    calls: Vec<Vec<Call>>,
    /// By id, each operator's thread and start.
    operators: HashMap<u64, (usize, f64)>,
    /// Each kernel's start, operator, role and µs.
    kernels: Vec<(f64, u64, Role, f64)>,
    steps: BTreeSet<String>,
}

pub fn read(text: impl Read, found: &mut Found) {
    let mut trace = Trace::default();
    if let Err(error) = (&mut trace).deserialize(&mut serde_json::Deserializer::from_reader(text)) {
        found.complain(
            "the trace",
            format!("it is cut short or damaged, and only its start was read ({error})"),
        );
    }
    for calls in &mut trace.calls {
        calls.sort_by(|a, b| a.start.total_cmp(&b.start).then(b.end.total_cmp(&a.end)));
        // An operator that calls another is still one problem.
        calls.dedup_by(|inner, outer| inner.start < outer.end);
    }
    trace.kernels.sort_by(|a, b| a.0.total_cmp(&b.0));
    for &(_, operator, role, micros) in &trace.kernels {
        let Some(&(thread, start)) = trace.operators.get(&operator) else { continue };
        let calls = &mut trace.calls[thread];
        let before = calls.partition_point(|call| call.start <= start);
        if let Some(call) = calls[..before].last_mut().filter(|call| start <= call.end) {
            call.kernels.push((role, micros));
        }
    }
    let mut calls = Vec::from_iter(trace.calls.into_iter().flatten());
    calls.sort_by(|a, b| a.start.total_cmp(&b.start));
    for Call { operator, cases, kernels, .. } in calls {
        match cases {
            Ok(cases) => {
                let flags = cases.iter().map(|case| &*case.task.flags).collect_vec();
                for (micros, case) in recorded::share_out(&kernels, &flags).into_iter().zip(cases) {
                    let recorded_us = (micros > 0.0).then_some(micros);
                    found.add(&operator, Ok(Case { recorded_us, ..case }));
                }
            }
            Err(cause) => found.add(&operator, Err(cause)),
        }
    }
    found.steps = Some(trace.steps.len() as u64);
}

impl Trace {
    fn add(&mut self, Event { cat, name, pid, tid, ts, dur, args }: Event) {
        let id = args["External id"].as_u64().or(args["external id"].as_u64());
        match &*cat.to_ascii_lowercase() {
            _ if name.starts_with("ProfilerStep#") => drop(self.steps.insert(name)),
            "kernel" | "gpu_memset" => {
                self.kernels.extend(id.map(|id| (ts, id, Role::of(&name), dur)));
            }
            "cpu_op" | "operator" => {
                let thread =
                    *self.threads.entry(format!("{pid} {tid}")).or_insert(self.calls.len());
                self.calls.resize_with(self.threads.len(), Vec::new);
                self.operators
                    .extend(id.filter(|_| !HELPERS.contains(&&*name)).map(|id| (id, (thread, ts))));
                if let Some(cases) = aten::cases(&name, &Arguments(&args)) {
                    self.calls[thread].push(Call {
                        operator: name,
                        start: ts,
                        end: ts + dur,
                        cases,
                        kernels: Vec::new(),
                    });
                }
            }
            _ => {}
        }
    }
}

/// It visits the document, and then its list of events, one at a time.
impl<'de> DeserializeSeed<'de> for &mut Trace {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Trace {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a trace")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            if key == "traceEvents" {
                map.next_value_seed(&mut *self)?
            } else {
                map.next_value::<IgnoredAny>().map(drop)?
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut events: A) -> Result<(), A::Error> {
        while let Some(event) = events.next_element()? {
            self.add(event);
        }
        Ok(())
    }
}
