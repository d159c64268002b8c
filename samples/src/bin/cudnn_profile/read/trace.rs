//! `torch.profiler`'s trace. Its events come in no order, so a little of each is kept until the end.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::io::Read;

use anyhow::Result;
use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use super::aten::{self, Arguments};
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

/// A call of an operator that we read. Times are µs.
struct Call {
    operator: String,
    start: f64,
    end: f64,
    cases: Result<Vec<Case>>,
}

#[derive(Default)]
struct Trace {
    threads: HashMap<String, usize>,
    /// For each thread.
    calls: Vec<Vec<Call>>,
    /// By id, each operator's thread and start.
    operators: HashMap<u64, (usize, f64)>,
    /// Each kernel's operator and µs, and the gradient that its name tells of.
    kernels: Vec<(u64, f64, Option<&'static str>)>,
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
    for &(operator, micros, gradient) in &trace.kernels {
        let Some(&(thread, start)) = trace.operators.get(&operator) else { continue };
        let calls = &mut trace.calls[thread];
        let before = calls.partition_point(|call| call.start <= start);
        let Some(Ok(cases)) =
            calls[..before].last_mut().filter(|call| start <= call.end).map(|call| &mut call.cases)
        else {
            continue;
        };
        // One call may compute two gradients. They share the kernels whose names say neither.
        let named =
            cases.iter().position(|case| gradient.is_some_and(|op| case.task.flags.contains(op)));
        let owners = named.map_or(0..cases.len(), |at| at..at + 1);
        let share = micros / owners.len() as f64;
        cases[owners].iter_mut().for_each(|case| *case.recorded_us.get_or_insert(0.0) += share);
    }
    let mut calls = Vec::from_iter(trace.calls.into_iter().flatten());
    calls.sort_by(|a, b| a.start.total_cmp(&b.start));
    for Call { operator, cases, .. } in calls {
        match cases {
            Ok(cases) => cases.into_iter().for_each(|case| found.add(&operator, Ok(case))),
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
                let gradient = ["wgrad", "dgrad", "fprop"].into_iter().find(|op| name.contains(op));
                self.kernels.extend(id.map(|id| (id, dur, gradient)));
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
