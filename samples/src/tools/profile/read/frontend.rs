//! cudnn-frontend's graph as JSON, which ONNX Runtime and others print with an error.

use anyhow::{Context, Result, ensure};
use common::ops::conv::Op;
use serde::Deserialize;
use serde_json::Value;

use super::described::{self, Convolution, Tensor};
use super::found::{Format, Found, Line};
use crate::case::Case;

const MOST_BYTES: usize = 16 << 20;

/// A graph's text so far, with its first line's number and how many braces are open.
#[derive(Default)]
pub struct Frontend(Option<(String, u64, i64)>);

impl Format for Frontend {
    fn read(&mut self, &Line { whole: line, number, .. }: &Line, found: &mut Found) {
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

    fn finish(&mut self, found: &mut Found) {
        let Some((text, start, _)) = self.0.take() else { return };
        let place = format!("line {start}");
        let Some(Ok(graph)) = serde_json::Deserializer::from_str(&text).into_iter::<Value>().next()
        else {
            return found.complain(place, "cudnn-frontend's graph is cut short or damaged");
        };
        let case = |node: &Value| {
            Some(match node["tag"].as_str()? {
                "CONV_FPROP" => convolution(Op::Fprop, node, &graph),
                "CONV_DGRAD" => convolution(Op::Dgrad, node, &graph),
                "CONV_WGRAD" => convolution(Op::Wgrad, node, &graph),
                tag if tag.starts_with("SDPA") => attention(tag.ends_with("BWD"), node, &graph),
                _ => return None,
            })
        };
        let cases =
            Vec::from_iter(graph["nodes"].as_array().into_iter().flatten().filter_map(case));
        if graph["nodes"].as_array().into_iter().flatten().any(|node| node["padding_mask"] == true)
        {
            found.complain(&place, described::FULL_LENGTHS);
        }
        found.other_graphs += u64::from(cases.is_empty());
        cases.into_iter().for_each(|case| found.add(&place, case));
    }
}

fn tensor(node: &Value, graph: &Value, port: &str) -> Option<Tensor> {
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
}

fn attention(is_backward: bool, node: &Value, graph: &Value) -> Result<Case> {
    let [q, k, v] = ["Q", "K", "V"].map(|port| {
        let read = tensor(node, graph, port)
            .with_context(|| format!("the attention has no whole {port}"))?;
        // Once it has expanded the graph, the frontend describes some operands transposed.
        anyhow::Ok(if read.strides.last() > Some(&1) { read.transposed() } else { read })
    });
    ensure!(tensor(node, graph, "Page_table_K").is_none(), "paged attention cannot be profiled");
    ensure!(
        node["right_bound"].as_u64().unwrap_or(0) == 0,
        "attention whose window looks ahead cannot be profiled"
    );
    let from_ends =
        node["diagonal_alignment"] == "BOTTOM_RIGHT" || node["causal_mask_bottom_right"] == true;
    let is_causal = node["right_bound"] == 0
        || node["causal_mask"] == true
        || node["causal_mask_bottom_right"] == true;
    let mask = if !is_causal {
        "none"
    } else if from_ends {
        "bottom-right"
    } else {
        "causal"
    };
    let window = node["left_bound"].as_u64().or(node["sliding_window_length"].as_u64());
    ensure!(is_causal || window.is_none(), "attention whose window looks ahead cannot be profiled");
    // A real number is given as the bits of an f32.
    let dropout = &node["dropout_probability"];
    let bits = dropout.as_str().and_then(|bits| u32::from_str_radix(bits, 16).ok());
    let dropout = bits.map(f32::from_bits).or(dropout.as_f64().map(|it| it as f32));
    let options = format!(
        "--mask {mask} --dropout {} --op {} {} {}",
        dropout.unwrap_or(0.0),
        if is_backward { "backward" } else { "forward" },
        window.map_or(String::new(), |window| format!("--window {window}")),
        if node["alibi_mask"] == true { "--alibi" } else { "" }
    );
    let (bias, is_learned) =
        (tensor(node, graph, "Bias"), !is_backward || !node["outputs"]["dBias"].is_null());
    described::attention([&q?, &k?, &v?], bias.as_ref().map(|bias| (bias, is_learned)), &options)
}

fn convolution(op: Op, node: &Value, graph: &Value) -> Result<Case> {
    let [x, w, y] = ["X", "W", "Y"].map(|port| {
        tensor(node, graph, port).with_context(|| format!("the convolution has no whole {port}"))
    });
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
