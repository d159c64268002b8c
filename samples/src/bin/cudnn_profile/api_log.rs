//! cuDNN's API log. At level 3 it prints each finalized graph as one line of JSON.

use anyhow::{Context, Result, bail, ensure};
use common::lesson::{DType, Layout};
use common::ops::conv::{Mode, Op, Problem};
use serde::Deserialize;
use serde_json::Value;

/// Whether cuDNN's logger wrote this line.
pub fn is_log_line(line: &str) -> bool {
    ["I! CuDNN", "W! CuDNN", "E! CuDNN", "i! "].iter().any(|start| line.starts_with(start))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Tensor {
    name: String,
    data_type: String,
    dim: Vec<u64>,
    stride: Vec<u64>,
    vect_count: Option<u64>,
}

/// The convolutions of the graph on this line, or `None` if it is not a graph's line.
pub fn convolutions(line: &str) -> Option<Result<Vec<Problem>>> {
    let json = line.split_once("apiLog: type=json; val=")?.1.trim_end().trim_end_matches(';');
    let entry: Value = match serde_json::from_str(json) {
        Ok(entry) => entry,
        Err(error) => return Some(Err(error).context("the graph is cut short or damaged")),
    };
    // Engines and plans are logged the same way, each with its graph again.
    if entry.as_object()?.keys().any(|key| key.starts_with("engine")) {
        return None;
    }
    let graph = &entry["operationGraph"];
    let nodes = graph["nodes"].as_array()?.iter();
    Some(
        nodes
            .filter_map(|node| {
                Some(convolution(op(node["operation"].as_str()?)?, node, &graph["tensors"]))
            })
            .collect(),
    )
}

fn op(operation: &str) -> Option<Op> {
    match operation.strip_prefix("CUDNN_BACKEND_OPERATION_CONVOLUTION_")? {
        "FORWARD_DESCRIPTOR" => Some(Op::Fprop),
        "BACKWARD_DATA_DESCRIPTOR" => Some(Op::Dgrad),
        "BACKWARD_FILTER_DESCRIPTOR" => Some(Op::Wgrad),
        _ => None,
    }
}

fn convolution(op: Op, node: &Value, tensors: &Value) -> Result<Problem> {
    let tensors = Vec::<Tensor>::deserialize(tensors)?;
    let tensor = |port: &str| {
        let name = node[port].as_str().or(node[format!("d{port}")].as_str());
        tensors
            .iter()
            .find(|tensor| Some(tensor.name.as_str()) == name && tensor.dim.len() > 2)
            .with_context(|| format!("the convolution has no {port}"))
    };
    let (x, w, y) = (tensor("X")?, tensor("W")?, tensor("Y")?);
    let sizes = |keys: &[&str]| {
        keys.iter()
            .find_map(|key| Vec::<u64>::deserialize(&node[key]).ok())
            .with_context(|| format!("the convolution has no {}", keys[0]))
    };

    // In a fused graph x or y may be a virtual f32 tensor. An operand that is stored has the true type.
    let dtype =
        match (if op == Op::Wgrad { y } else { w }).data_type.trim_start_matches("CUDNN_DATA_") {
            "DOUBLE" => DType::F64,
            "FLOAT" => DType::F32,
            "HALF" => DType::F16,
            "BFLOAT16" => DType::Bf16,
            "FP8_E4M3" => DType::F8,
            "INT8" => DType::I8,
            other => bail!("the type {other} cannot be profiled"),
        };
    // With one channel or one pixel both layouts have the same memory, so any tensor may have to decide.
    let decides =
        |tensor: &&Tensor| tensor.dim[1] > 1 && tensor.dim[2..].iter().any(|&size| size > 1);
    let is_channels_last =
        [x, y, w].into_iter().find(decides).is_none_or(|tensor| tensor.stride.get(1) == Some(&1));
    let layout = match x.vect_count {
        Some(4) => Layout::Nchw4,
        Some(32) => Layout::Nchw32,
        _ if is_channels_last => Layout::Nhwc,
        _ => Layout::Nchw,
    };
    let mode =
        if node["mode"] == "CUDNN_CONVOLUTION" { Mode::Convolution } else { Mode::Correlation };
    let (pad, post_pad, stride, dilation) = (
        sizes(&["pad", "pad_lower"])?,
        sizes(&["pad", "pad_upper"])?,
        sizes(&["stride"])?,
        sizes(&["dilation"])?,
    );
    let mut problem = Problem {
        op,
        dtype,
        layout,
        mode,
        pad,
        post_pad,
        stride,
        dilation,
        ..Problem::new(&x.dim, &w.dim)
    };
    for channels in [&mut problem.input[1], &mut problem.filter[1]] {
        *channels = channels.saturating_mul(layout.lanes());
    }
    let problem = problem.checked()?;
    ensure!(
        problem.output[2..] == y.dim[2..],
        "its output is {:?}, and its geometry gives {:?}",
        y.dim,
        problem.output
    );
    Ok(problem)
}
