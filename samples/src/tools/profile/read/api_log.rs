//! cuDNN's API log: calls of the legacy API as text, and graphs as JSON.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use common::lesson::Layout;
use common::ops::conv::Op;
use tools::problems::Task;

use super::described::{self, Convolution, Tensor, numbers};
use super::found::{Format, Found, Line};
use super::logged_graph;
use crate::case::Case;

/// In these versions a legacy call also logs the graph that it becomes.
const LOGS_TWICE: std::ops::Range<u32> = 90200..92400;

#[derive(Default)]
pub struct ApiLog {
    call: Option<Call>,
    /// The last legacy call, if its graph may still follow.
    awaited: Option<Task>,
}

struct Call {
    op: Op,
    start: u64,
    version: u32,
    /// The argument that is being read: x, w, y or conv.
    argument: String,
    fields: HashMap<(String, String), String>,
    /// Whether a list of sizes came twice.
    is_mixed: bool,
}

impl Format for ApiLog {
    fn read(&mut self, &Line { whole: line, number, .. }: &Line, found: &mut Found) {
        if let Some((_, header)) = line.split_once("! CuDNN (v") {
            found.is_log = true;
            self.finish(found);
            let op = match header
                .split_once("function cudnnConvolution")
                .and_then(|(_, name)| name.split('(').next())
            {
                Some("Forward" | "BiasActivationForward") => Op::Fprop,
                Some("BackwardData") => Op::Dgrad,
                Some("BackwardFilter") => Op::Wgrad,
                _ => return,
            };
            let version =
                header.split([' ', ')']).next().and_then(|number| number.parse().ok()).unwrap_or(0);
            // Warnings and errors name the function too, and then give a traceback.
            self.call = line.contains("I! CuDNN").then(|| Call {
                op,
                start: number,
                version,
                argument: String::new(),
                fields: HashMap::new(),
                is_mixed: false,
            });
        } else if let Some((_, json)) = line.split_once("apiLog: type=json; val=") {
            found.is_log = true;
            self.finish(found);
            let Some(cases) = logged_graph::cases(json.trim_end().trim_end_matches(';')) else {
                return;
            };
            found.other_graphs += u64::from(cases.is_empty());
            let awaited = self.awaited.take();
            let is_new = |case: &Result<Case>| {
                !case.as_ref().is_ok_and(|case| Some(&case.task) == awaited.as_ref())
            };
            cases
                .into_iter()
                .filter(is_new)
                .for_each(|case| found.add(format_args!("line {number}"), case));
        } else if let Some((call, (_, text))) = self.call.as_mut().zip(line.split_once("i! ")) {
            let Some((key, rest)) = text.trim().split_once(": type=") else { return };
            if let Some(argument) = key.strip_suffix("Desc") {
                call.argument = argument.trim_start_matches('d').into();
            } else if let Some(value) =
                rest.split_once("val=").and_then(|(_, value)| Some(value.split_once(';')?.0))
            {
                let place = (call.argument.clone(), key.to_owned());
                call.is_mixed |= key.ends_with('A') && call.fields.contains_key(&place);
                call.fields.entry(place).or_insert(value.into());
            }
        }
    }

    fn finish(&mut self, found: &mut Found) {
        let Some(call) = self.call.take() else { return };
        let case = call.case();
        self.awaited = case
            .as_ref()
            .ok()
            .filter(|_| LOGS_TWICE.contains(&call.version))
            .map(|case| case.task.clone());
        found.add(format_args!("line {}", call.start), case);
    }
}

impl Call {
    /// An enumeration's value is followed by its number, which is left off.
    fn field(&self, argument: &str, key: &str) -> Result<&str> {
        let value = self
            .fields
            .get(&(argument.into(), key.into()))
            .and_then(|value| value.split(" (").next());
        value.with_context(|| {
            format!("the call is cut short: it has no {key} for its {argument}Desc")
        })
    }

    fn tensor(&self, argument: &str) -> Result<Tensor> {
        let strides =
            if argument == "w" { Vec::new() } else { numbers(self.field(argument, "strideA")?)? };
        Ok(Tensor {
            dtype: self.field(argument, "dataType")?.into(),
            dims: numbers(self.field(argument, "dimA")?)?,
            strides,
        })
    }

    fn case(&self) -> Result<Case> {
        ensure!(!self.is_mixed, described::MIXED);
        let (x, w, y) = (self.tensor("x")?, self.tensor("w")?, self.tensor("y")?);
        let list = |key| numbers(self.field("conv", key)?);
        let layout = match x.dtype.rsplit_once("INT8x") {
            Some((_, "4")) => Layout::Nchw4,
            Some(_) => Layout::Nchw32,
            None => described::layout([&x, &y]),
        };
        let geometry = [list("padA")?, list("padA")?, list("strideA")?, list("dilationA")?];
        Convolution {
            op: self.op,
            tensors: [x, w, y],
            layout,
            flips: self.field("conv", "mode")? == "CUDNN_CONVOLUTION",
            geometry,
        }
        .case()
    }
}
