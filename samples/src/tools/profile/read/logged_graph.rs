//! A finalized graph, which cuDNN's log gives as one line of JSON.

use anyhow::{Context, Result, anyhow, ensure};
use common::lesson::Layout;
use common::ops::conv::Op;
use serde::Deserialize;
use serde_json::Value;

use super::described::{self, Convolution, Tensor};
use crate::case::Case;

struct Graph<'a> {
    nodes: &'a [Value],
    tensors: &'a [Value],
}

/// The problems in a graph, or `None` if this is no graph's line.
pub fn cases(json: &str) -> Option<Vec<Result<Case>>> {
    let entry: Value = match serde_json::from_str(json) {
        Ok(entry) => entry,
        Err(_) => return Some(vec![Err(anyhow!("the graph is cut short or damaged"))]),
    };
    // Engines and plans are logged the same way, each with its graph again.
    if entry.as_object()?.keys().any(|key| key.starts_with("engine")) {
        return None;
    }
    let list = |key: &str| entry["operationGraph"][key].as_array();
    let graph =
        Graph { nodes: list("nodes")?, tensors: list("tensors").map_or(&[], Vec::as_slice) };
    if let Some(scores) = graph.scores() {
        return Some(vec![graph.attention_pattern(scores)]);
    }
    Some(graph.nodes.iter().filter_map(|node| graph.case(node)).collect())
}

/// A node's operation, or for a pointwise one its mode.
fn kind(node: &Value) -> &str {
    let name = node["pointwiseMode"].as_str().or(node["operation"].as_str()).unwrap_or_default();
    name.trim_start_matches("CUDNN_POINTWISE_")
        .trim_start_matches("CUDNN_BACKEND_OPERATION_")
        .trim_end_matches("_DESCRIPTOR")
}

impl<'a> Graph<'a> {
    fn case(&self, node: &'a Value) -> Option<Result<Case>> {
        Some(match kind(node) {
            "CONVOLUTION_FORWARD" => self.convolution(Op::Fprop, node),
            "CONVOLUTION_BACKWARD_DATA" => self.convolution(Op::Dgrad, node),
            "CONVOLUTION_BACKWARD_FILTER" => self.convolution(Op::Wgrad, node),
            "MATMUL" => self.matmul(node),
            "NORM_FORWARD" if node["fmode"] == "CUDNN_NORM_FWD_INFERENCE" => {
                self.norm(node, "--inference")
            }
            "NORM_FORWARD" => self.norm(node, "--op forward"),
            "NORM_BACKWARD" => self.norm(node, "--op backward"),
            "SDPA_FWD" => self.attention(node, "--op forward"),
            "SDPA_BWD" => self.attention(node, "--op backward"),
            _ => return None,
        })
    }

    fn all(&self, wanted: &'a str) -> impl Iterator<Item = &'a Value> + use<'a> {
        self.nodes.iter().filter(move |node| kind(node) == wanted)
    }

    /// The tensor at a port, or at the port of its gradient.
    fn entry(&self, node: &Value, port: &str) -> Option<&'a Value> {
        let name = node.get(port).or(node.get(format!("d{port}")))?;
        self.tensors.iter().find(|tensor| tensor["name"] == *name)
    }

    fn tensor(&self, node: &Value, port: &str) -> Result<Tensor> {
        let read = |entry: &Value| {
            let (dims, strides) =
                (Vec::deserialize(&entry["dim"]).ok()?, Vec::deserialize(&entry["stride"]).ok()?);
            Some(Tensor { dtype: entry["dataType"].as_str()?.into(), dims, strides })
        };
        self.entry(node, port)
            .and_then(read)
            .with_context(|| format!("the graph's {} has no {port}", kind(node)))
    }

    /// The node that computes what `node` reads at a port.
    fn source(&self, node: &Value, port: &str) -> Option<&'a Value> {
        let name = node.get(port)?;
        self.nodes.iter().find(|other| other["Y"] == *name || other["matC"] == *name)
    }

    fn convolution(&self, op: Op, node: &Value) -> Result<Case> {
        let (mut x, mut w, y) =
            (self.tensor(node, "X")?, self.tensor(node, "W")?, self.tensor(node, "Y")?);
        let sizes = |keys: &[&str]| {
            keys.iter()
                .find_map(|key| Vec::deserialize(&node[key]).ok())
                .with_context(|| format!("the convolution has no {}", keys[0]))
        };
        let geometry = [
            sizes(&["pad", "pad_lower"])?,
            sizes(&["pad", "pad_upper"])?,
            sizes(&["stride"])?,
            sizes(&["dilation"])?,
        ];
        let layout = match self.entry(node, "X").and_then(|x| x["vectCount"].as_u64()) {
            Some(4) => Layout::Nchw4,
            Some(32) => Layout::Nchw32,
            _ => described::layout([&x, &y, &w]),
        };
        for channels in [&mut x, &mut w].into_iter().filter_map(|tensor| tensor.dims.get_mut(1)) {
            *channels = channels.saturating_mul(layout.lanes());
        }
        Convolution {
            op,
            tensors: [x, w, y],
            layout,
            flips: node["mode"] == "CUDNN_CONVOLUTION",
            geometry,
        }
        .case()
    }

    fn matmul(&self, node: &Value) -> Result<Case> {
        let has = |wanted| self.all(wanted).next().is_some();
        let epilogue = match (has("ADD"), has("GELU_FWD") || has("GELU_APPROX_TANH_FWD")) {
            (true, true) => "bias-gelu",
            (true, false) => "bias",
            _ => "none",
        };
        // An operand that is converted on its way in is profiled as it is stored.
        let operand =
            |port| match self.source(node, port).filter(|source| kind(source) == "IDENTITY") {
                Some(conversion) => self.tensor(conversion, "X"),
                None => self.tensor(node, port),
            };
        described::matmul(&operand("matA")?, &operand("matB")?, epilogue)
    }

    fn norm(&self, node: &Value, options: &str) -> Result<Case> {
        let (mut x, scale) = (self.tensor(node, "X")?, self.tensor(node, "Scale")?);
        let kind = node["mode"]
            .as_str()
            .unwrap_or_default()
            .trim_start_matches("CUDNN_")
            .trim_end_matches("_NORM")
            .to_lowercase();
        if !matches!(&*kind, "layer" | "rms") {
            return described::norm(&kind, &x, 1, options);
        }
        // The scale spans the axes that are taken together.
        let axes = scale.dims.iter().skip_while(|&&size| size == 1).count().max(1);
        x.strides.clear();
        described::norm(&kind, &x, axes, options)
    }

    /// The single operation for attention.
    fn attention(&self, node: &Value, options: &str) -> Result<Case> {
        let extra = node.as_object().into_iter().flatten().find(|(key, _)| {
            ["seq", "page", "subgraph", "mask", "dropout"]
                .iter()
                .any(|word| key.to_lowercase().contains(word))
        });
        if let Some((key, _)) = extra.filter(|(_, value)| value.is_string() || value.is_object()) {
            return Err(anyhow!(
                "attention with {key} cannot be profiled from a log, which lacks its values"
            ));
        }
        described::attention(
            [&self.tensor(node, "Q")?, &self.tensor(node, "K")?, &self.tensor(node, "V")?],
            None,
            options,
        )
    }

    /// In attention's pattern, the matmul whose result reaches the softmax.
    fn scores(&self) -> Option<&'a Value> {
        let exponent = self.all("EXP").next().filter(|_| self.all("MATMUL").count() > 1);
        std::iter::successors(exponent, |node| self.source(node, "X"))
            .take(self.nodes.len())
            .find(|node| kind(node) == "MATMUL")
    }

    fn attention_pattern(&self, scores: &Value) -> Result<Case> {
        let count = |wanted| self.all(wanted).count();
        ensure!(
            scores["mOverride"].is_null()
                && count("CMP_GT") + count("CMP_LT") + count("CMP_LE") == 0
                && count("GEN_INDEX") <= 2,
            "attention with lengths, a window or ALiBi cannot be profiled from a log, which lacks their values"
        );
        let (q, k) = (self.tensor(scores, "matA")?, self.tensor(scores, "matB")?.transposed());
        let others = self
            .all("MATMUL")
            .filter(|node| *node != scores)
            .filter_map(|node| self.tensor(node, "matB").ok());
        let v = others
            .flat_map(|v| [v.clone(), v.transposed()])
            .find(|v| v.dims == k.dims)
            .context("attention whose v and k differ in shape cannot be profiled")?;
        let is_stored = |node: &&Value| {
            self.entry(node, "B")
                .is_some_and(|b| b["isVirtual"] == false && b["isByValue"] == false)
        };
        let bias =
            self.all("ADD").find(is_stored).map(|node| self.tensor(node, "B")).transpose()?;
        let mask = match self.all("CMP_GE").next().and_then(|test| self.source(test, "X")).map(kind)
        {
            None => "none",
            Some("GEN_INDEX") => "causal",
            Some(_) => "bottom-right",
        };
        let kept = self
            .all("RNG")
            .find_map(|node| node["bernoulli_dist_probability"].as_f64())
            .unwrap_or(1.0);
        let op = if count("MATMUL") > 2 { "backward" } else { "forward" };
        described::attention(
            [&q, &k, &v],
            bias.as_ref().map(|bias| (bias, true)),
            &format!("--mask {mask} --dropout {:.6} --op {op}", 1.0 - kept),
        )
    }
}
