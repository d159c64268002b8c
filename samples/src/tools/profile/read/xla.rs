//! XLA's custom calls, as JAX and TensorFlow print them in warnings and HLO dumps.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use common::lesson::Layout;
use common::ops::conv::Op;
use itertools::Itertools;

use super::described::{self, Convolution, Tensor, numbers};
use super::found::{Format, Found, Line};
use crate::case::Case;

/// Such as `f16[4,40,36,16]{3,2,1,0}`.
#[derive(Debug, Clone)]
struct Shape {
    dtype: String,
    dims: Vec<u64>,
    /// The axis that varies fastest in memory.
    minor: usize,
}

/// A dump names its operands, so the shape of each earlier instruction is kept.
#[derive(Default)]
pub struct Xla {
    shapes: HashMap<String, Shape>,
}

impl Format for Xla {
    fn read(&mut self, place @ &Line { whole: line, .. }: &Line, found: &mut Found) {
        for (result, call) in line.split("custom-call(").tuple_windows() {
            if call.contains("__cudnn$convReorder") {
                // It only rearranges an int8 filter.
            } else if call.contains("__cudnn$conv") {
                found.add(place, self.convolution(result, call));
            } else if call.contains("__cudnn$fmha") {
                found.add(place, self.attention(call));
                if call.contains("PADDING") {
                    found.complain(place, described::FULL_LENGTHS);
                }
            } else if call.contains("__cudnn$") || call.contains("__cublas$") {
                found.other_graphs += 1;
            } else if call.contains("window=") || !call.contains(')') {
                found.complain(place, "the custom call is cut short before its target");
            }
        }
        let defined = line
            .split_once(" = ")
            .and_then(|(before, rest)| Some((name(before)?, shape(rest.split(' ').next()?)?)));
        self.shapes.extend(
            defined
                .filter(|(_, shape)| shape.dims.len() > 2)
                .map(|(name, shape)| (name.to_owned(), shape)),
        );
    }
}

impl Xla {
    fn operand(&self, text: &str) -> Result<Shape> {
        let known = || self.shapes.get(name(text)?).cloned();
        shape(text).or_else(known).with_context(|| format!("the operand {text} has no shape, here or on an earlier line: give the whole HLO dump"))
    }

    fn attention(&self, call: &str) -> Result<Case> {
        let (operands, settings) =
            call.split_once("), ").context("the custom call is cut short")?;
        let stated = settings
            .split_once("operand_layout_constraints={")
            .and_then(|(_, rest)| rest.split("}}").next());
        // Long lists have a comment before every fifth entry.
        let operands = stated
            .unwrap_or(operands)
            .split(", ")
            .filter_map(|it| it.rsplit("*/").next())
            .collect_vec();
        let plain = settings.replace(['\\', '"', ' '], "");
        let setting = |key: &str| {
            plain.split_once(key).and_then(|(_, rest)| Some(rest.split_once([',', '}'])?.0))
        };
        let needed = |key| {
            setting(key).with_context(|| format!("the custom call is cut short before {key}"))
        };
        let (target, is_bshd) =
            (needed("__cudnn$fmha")?, plain.contains("rhs_batch_dimensions:[0,2]"));
        ensure!(
            plain.matches('{').count() <= plain.matches('}').count(),
            "the custom call is cut short"
        );
        let tensor = |at: usize, swaps: bool| {
            let Shape { dtype, mut dims, .. } =
                self.operand(operands.get(at).unwrap_or(&"that is missing"))?;
            let mut strides = Vec::new();
            match dims.len() == 4 && swaps {
                true => dims.swap(1, 2),
                false => strides = vec![4, 3, 2, 1],
            }
            anyhow::Ok(Tensor { dtype, dims, strides })
        };
        let (op, bias_at) =
            if target.contains("Backward") { ("backward", 5) } else { ("forward", 3) };
        let mask = match needed("mask_type:")? {
            "NO_MASK" | "PADDING" => "none",
            "CAUSAL" | "PADDING_CAUSAL" => "causal",
            "ALIBI" => "causal --alibi",
            other => bail!("attention with the mask {other:?} cannot be profiled"),
        };
        let window = setting("sliding_window_length:").filter(|&it| it != "0");
        let options = format!(
            "--mask {mask} --dropout {} --op {op} {}",
            setting("dropout_rate:").unwrap_or("0"),
            window.map_or(String::new(), |window| format!("--window {window}"))
        );
        let bias = target.contains("Bias").then(|| tensor(bias_at, false)).transpose()?;
        let [q, k, v] = [0, 1, 2].map(|at| tensor(at, is_bshd));
        described::attention([&q?, &k?, &v?], bias.as_ref().map(|bias| (bias, true)), &options)
    }

    fn convolution(&self, result: &str, call: &str) -> Result<Case> {
        let (operands, settings) =
            call.split_once("), ").context("the custom call is cut short")?;
        let setting = |key: &str, ends: &[char]| {
            settings.split_once(key).and_then(|(_, rest)| rest.split(ends).next())
        };
        let result = result
            .rsplit_once('(')
            .and_then(|(_, tuple)| shape(tuple))
            .or_else(|| shape(result.split_whitespace().last()?));
        let result = result.context("the custom call's result has no shape")?;
        let (first, second) =
            operands.split(", ").next_tuple().context("the custom call needs two operands")?;
        let (first, second) = (self.operand(first)?, self.operand(second)?);
        let (op, [x, w, y]) =
            match setting("__cudnn$conv", &['"', '\\', ',', ' ']).unwrap_or_default() {
                "Forward" | "ForwardGraph" | "BiasActivationForward" => {
                    (Op::Fprop, [first, second, result])
                }
                "BackwardInput" => (Op::Dgrad, [result, second, first]),
                "BackwardFilter" => (Op::Wgrad, [first, result, second]),
                other => bail!("the target __cudnn$conv{other} is cut short, or unknown"),
            };
        ensure!(
            setting("batch_group_count=", &[',']).is_none_or(|count| count == "1"),
            "batch groups cannot be profiled"
        );

        let labels =
            setting("dim_labels=", &[',', ' ']).context("the custom call has no dim_labels")?;
        let (of_x, of_w, of_y) = labels
            .split(['_', '>'])
            .map(|part| part.trim_end_matches('-'))
            .collect_tuple()
            .context("its dim_labels are malformed")?;
        let layout = if of_x.find('f') == Some(x.minor) { Layout::Nhwc } else { Layout::Nchw };
        let tensors =
            [in_order(&x, of_x, "bf")?, in_order(&w, of_w, "oi")?, in_order(&y, of_y, "bf")?];

        let window = setting("window={", &['}']).context("the custom call has no window")?;
        let field = |key: &str, usual: &'static str| {
            window
                .split(' ')
                .find_map(|field| field.strip_prefix(key))
                .unwrap_or(usual)
                .replace('x', ",")
        };
        ensure!(
            numbers(&field("lhs_dilate=", "1"))?.iter().all(|&step| step == 1),
            "a dilated input (lhs_dilate) cannot be profiled"
        );
        let reversals = numbers(&field("rhs_reversal=", "0"))?;
        ensure!(
            reversals.iter().all_equal(),
            "a filter that is reversed on only some axes cannot be profiled"
        );
        let pads = numbers(&field("pad=", "0_0").replace('_', ","))
            .context("its padding cannot be profiled")?;
        let (before, after) = pads.into_iter().tuples().unzip();
        let geometry =
            [before, after, numbers(&field("stride=", "1"))?, numbers(&field("rhs_dilate=", "1"))?];
        Convolution { op, tensors, layout, flips: reversals.first() == Some(&1), geometry }.case()
    }
}

fn name(text: &str) -> Option<&str> {
    Some(text.split_whitespace().last()?.trim_start_matches('%'))
}

/// The shape that `text` starts with.
fn shape(text: &str) -> Option<Shape> {
    let (dtype, rest) = text.split_once('[')?;
    let (dims, rest) = rest.split_once(']')?;
    let dims = numbers(dims).ok()?;
    let minor =
        rest.strip_prefix('{').and_then(|order| order.split([',', '}', ':']).next()?.parse().ok());
    let dtype =
        Some(dtype.trim()).filter(|dtype| dtype.chars().all(|c| c.is_ascii_alphanumeric()))?;
    Some(Shape { dtype: dtype.into(), minor: minor.unwrap_or(dims.len().saturating_sub(1)), dims })
}

/// With the two axes of `first` ahead of the spatial ones.
fn in_order(shape: &Shape, labels: &str, first: &str) -> Result<Tensor> {
    let wanted = first.chars().chain('0'..='2').take(shape.dims.len());
    let dims: Option<Vec<u64>> =
        wanted.map(|label| shape.dims.get(labels.find(label)?).copied()).collect();
    let dims = dims.filter(|dims| dims.len() == labels.len() && dims.len() == shape.dims.len());
    let dims =
        dims.with_context(|| format!("the axes {labels} of {:?} cannot be profiled", shape.dims))?;
    Ok(Tensor { dtype: shape.dtype.clone(), dims, strides: Vec::new() })
}
