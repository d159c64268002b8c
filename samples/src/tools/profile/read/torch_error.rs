//! The block of descriptors that ends a cuDNN error from PyTorch.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use common::ops::conv::Op;

use super::described::{self, Convolution, Tensor, numbers};
use super::found::{Format, Found, Line};
use crate::case::Case;

const PARTS: [&str; 3] =
    ["input: TensorDescriptor", "weight: FilterDescriptor", "output: TensorDescriptor"];
const ENDINGS: [(&str, Op); 3] = [
    ("Forward algorithm", Op::Fprop),
    ("Backward data algorithm", Op::Dgrad),
    ("Backward filter algorithm", Op::Wgrad),
];
/// A block ends within so many lines, even among other output.
const MOST_LINES: u64 = 1000;

#[derive(Default)]
pub struct TorchError(Option<Block>);

#[derive(Default)]
struct Block {
    start: u64,
    lines: u64,
    /// The descriptor that is being read, or none for the parameters.
    part: &'static str,
    fields: HashMap<(&'static str, String), String>,
    /// Whether a list of sizes came twice.
    is_mixed: bool,
}

impl Format for TorchError {
    fn read(&mut self, &Line { whole: line, number, .. }: &Line, found: &mut Found) {
        if line.trim_end().ends_with("ConvolutionParams") {
            self.end(None, found);
            self.0 = Some(Block { start: number, ..Block::default() });
        }
        let Some(block) = &mut self.0 else { return };
        block.lines += 1;
        if let Some((_, op)) = ENDINGS.iter().find(|(words, _)| line.contains(words)) {
            self.end(Some(*op), found);
        } else if block.lines > MOST_LINES {
            self.end(None, found);
        } else if let Some(part) = PARTS.iter().find(|part| line.contains(**part)) {
            block.part = part;
        } else if let Some((before, value)) = line.rsplit_once(" = ") {
            let key = before.rsplit([' ', '\t', '#']).next().unwrap_or_default();
            let place = (block.part, key.to_owned());
            block.is_mixed |=
                ["dimA", "padding"].contains(&key) && block.fields.contains_key(&place);
            block.fields.entry(place).or_insert(value.trim().into());
        }
    }

    fn finish(&mut self, found: &mut Found) {
        self.end(None, found);
    }
}

impl TorchError {
    fn end(&mut self, op: Option<Op>, found: &mut Found) {
        let Some(block) = self.0.take() else { return };
        match block.case(op.unwrap_or(Op::Fprop)) {
            Ok(case) if op.is_none() => found.without_op.push(case),
            case => found.add(format_args!("line {}", block.start), case),
        }
    }
}

impl Block {
    fn field(&self, part: &'static str, key: &str) -> Result<&str> {
        let missing = || {
            format!(
                "PyTorch's block is cut short: it has no {key} for its {}",
                part.split(':').next().filter(|name| !name.is_empty()).unwrap_or("parameters")
            )
        };
        self.fields.get(&(part, key.into())).map(String::as_str).with_context(missing)
    }

    fn tensor(&self, part: &'static str) -> Result<Tensor> {
        let (rank, dims) = (self.field(part, "nbDims")?, self.field(part, "dimA")?);
        // Each size has a comma after it, which shows that the last is whole.
        ensure!(
            dims.matches(',').count().to_string() == rank,
            "PyTorch's block is cut short in the sizes {dims}"
        );
        let strides = self.field(part, "strideA").map_or(Ok(Vec::new()), numbers)?;
        Ok(Tensor { dtype: self.field(part, "type")?.into(), dims: numbers(dims)?, strides })
    }

    fn case(&self, op: Op) -> Result<Case> {
        ensure!(!self.is_mixed, described::MIXED);
        let [x, w, y] = PARTS.map(|part| self.tensor(part));
        let (x, y, w) = (x?, y?, w?);
        // The lists always have three places, whatever the rank.
        let list = |key| {
            anyhow::Ok(Vec::from_iter(
                numbers(self.field("", key)?)?.into_iter().take(x.dims.len().saturating_sub(2)),
            ))
        };
        let geometry = [list("padding")?, list("padding")?, list("stride")?, list("dilation")?];
        Convolution {
            op,
            layout: described::layout([&x, &y]),
            tensors: [x, w, y],
            flips: false,
            geometry,
        }
        .case()
    }
}
