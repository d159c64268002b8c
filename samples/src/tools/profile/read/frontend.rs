//! cudnn-frontend's graph as JSON, which ONNX Runtime and others print with an error.

use anyhow::{Context, Result};
use common::ops::conv::Op;
use serde::Deserialize;
use serde_json::Value;

use super::described::{self, Convolution, Tensor};
use super::found::Found;
use crate::case::Case;

const MOST_BYTES: usize = 16 << 20;

/// A graph's text so far, with its first line's number and how many braces are open.
#[derive(Default)]
pub struct Frontend(Option<(String, u64, i64)>);

impl Frontend {
    pub fn read(&mut self, line: &str, number: u64, found: &mut Found) {
        let start = line
            .find("\"context\":")
            .filter(|_| line.trim_end().ends_with('{') || line.contains("_data_type"));
        if start.is_some() {
            self.finish(found);
            self.0 = Some(("{".into(), number, 1));
        }
        let Some((text, _, depth)) = &mut self.0 else { return };
        // Behind any prefix, an indented line has a quoted key, or else a single word.
        let own = start
            .or(line.find('"'))
            .map_or(line.split_whitespace().last().unwrap_or_default(), |at| &line[at..]);
        *depth += own.matches('{').count() as i64 - own.matches('}').count() as i64;
        text.push_str(own);
        if *depth <= 0 || own.contains("\"nodes\":[{") || text.len() > MOST_BYTES {
            self.finish(found);
        }
    }

    pub fn finish(&mut self, found: &mut Found) {
        let Some((text, start, _)) = self.0.take() else { return };
        let place = format!("line {start}");
        let Some(Ok(graph)) = serde_json::Deserializer::from_str(&text).into_iter::<Value>().next()
        else {
            return found.complain(place, "cudnn-frontend's graph is cut short or damaged");
        };
        let op = |node: &Value| {
            ["CONV_FPROP", "CONV_DGRAD", "CONV_WGRAD"].iter().position(|tag| node["tag"] == *tag)
        };
        let nodes = graph["nodes"].as_array().into_iter().flatten();
        let cases = Vec::from_iter(
            nodes.filter_map(|node| Some(convolution(Op::ALL[op(node)?], node, &graph))),
        );
        found.other_graphs += u64::from(cases.is_empty());
        cases.into_iter().for_each(|case| found.add(&place, case));
    }
}

fn convolution(op: Op, node: &Value, graph: &Value) -> Result<Case> {
    let tensor = |port: &str| {
        let ports = ["inputs", "outputs"]
            .into_iter()
            .flat_map(|side| [&node[side][port], &node[side][format!("D{port}")]]);
        // Tensors are listed by name or by uid, and in older versions given in place.
        let listed = |name: &Value| {
            graph["tensors"].get(name.as_str().map_or_else(|| name.to_string(), Into::into))
        };
        let tensor = ports
            .filter(|name| !name.is_null())
            .find_map(|name| listed(name).or(name.is_object().then_some(name)))?;
        let dtype = [&tensor["data_type"], &graph["context"]["io_data_type"]]
            .into_iter()
            .filter_map(Value::as_str)
            .find(|&name| name != "NOT_SET");
        Some(Tensor {
            dtype: dtype?.into(),
            dims: Vec::deserialize(&tensor["dim"]).ok()?,
            strides: Vec::deserialize(&tensor["stride"]).ok()?,
        })
    };
    let [x, w, y] = ["X", "W", "Y"]
        .map(|port| tensor(port).with_context(|| format!("the convolution has no whole {port}")));
    let sizes = |keys: &[&str]| {
        keys.iter()
            .find_map(|key| Vec::deserialize(&node[key]).ok())
            .with_context(|| format!("the convolution has no {}", keys[0]))
    };
    let geometry = [
        sizes(&["pre_padding", "padding"])?,
        sizes(&["post_padding", "padding"])?,
        sizes(&["stride"])?,
        sizes(&["dilation"])?,
    ];
    let (x, w, y) = (x?, w?, y?);
    Convolution {
        op,
        layout: described::layout([&x, &y, &w]),
        tensors: [x, w, y],
        flips: node["math_mode"] == "CONVOLUTION",
        geometry,
    }
    .case()
}
