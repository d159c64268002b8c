//! An ONNX model, as the problems of its forward pass.

mod schema;
mod shapes;

use std::collections::HashMap;
use std::io::Read;

use anyhow::{Context, Result, anyhow, bail, ensure};
use common::lesson::Layout;
use common::ops::conv::Op;
use prost::Message;

use self::schema::{Axis, Declared, Model, Node};
use self::shapes::Value;
use super::described::{self, Convolution, Tensor};
use super::found::{Found, Given};
use crate::case::Case;

/// Parts of the names of operators that a reader would look for in the profile.
const HEAVY: [&str; 12] = [
    "Conv",
    "MatMul",
    "Gemm",
    "Attention",
    "Norm",
    "Einsum",
    "LSTM",
    "GRU",
    "RNN",
    "MoE",
    "Loop",
    "Scan",
];

/// A model starts with the version of its format, and no text starts with that byte.
pub fn starts_with(magic: &[u8]) -> bool {
    matches!(magic, [0x08, 1..32])
}

struct Known<'a> {
    given: &'a Given,
    /// Each tensor's value, or why that is not known.
    values: HashMap<&'a str, Result<Value, String>>,
    makers: HashMap<&'a str, &'a Node>,
}

pub fn read(mut stream: impl Read, found: &mut Found) -> Result<()> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes)?;
    let model = Model::decode(prost::bytes::Bytes::from(bytes)).ok().and_then(|model| model.graph);
    let graph = model.context("the ONNX model is cut short or damaged")?;
    let values = graph.initializers.iter().map(|it| (&*it.name, Ok(Value::of(it)))).collect();
    let mut known = Known { given: found.given, values, makers: HashMap::new() };
    let mut symbols = HashMap::new();
    for input in &graph.inputs {
        let Some((dtype, axes)) = input.axes().filter(|_| !known.values.contains_key(&*input.name))
        else {
            continue;
        };
        let dims = (0..axes.len()).map(|at| size(axes, at, found)).collect::<Result<Vec<_>>>();
        let dims = dims.with_context(|| format!("the input {:?}", input.name))?;
        symbols.extend(
            axes.iter().map(|axis| &*axis.symbol).zip(dims.clone()).filter(|it| !it.0.is_empty()),
        );
        known.values.insert(&input.name, Ok(Value { dtype, dims, elements: None }));
    }
    let stated = |declared: &Declared| {
        let (dtype, axes) = declared.axes()?;
        let size =
            |axis: &Axis| axis.size.map(|size| size as u64).or(symbols.get(&*axis.symbol).copied());
        Some(Value { dtype, dims: axes.iter().map(size).collect::<Option<_>>()?, elements: None })
    };
    let declared: HashMap<_, _> = graph.declared.iter().map(|it| (&it.name, it)).collect();
    found.takes_types = true;
    for node in &graph.nodes {
        let results = known.operands(node).and_then(|operands| {
            let lost = || {
                format!(
                    "its sizes are not known, because they cannot be followed through the {} {:?}",
                    node.op, node.name
                )
            };
            shapes::follow(node, &operands).ok_or_else(lost)
        });
        for (at, name) in node.outputs.iter().enumerate() {
            let result = results.clone().and_then(|all| {
                all.into_iter().nth(at).ok_or(format!("the sizes of {name:?} are not known"))
            });
            let result =
                result.or_else(|why| declared.get(name).and_then(|it| stated(it)).ok_or(why));
            known.values.insert(name, result);
            known.makers.insert(name, node);
        }
        for case in
            [known.case(node), known.attention(node), known.rms_norm(node)].into_iter().flatten()
        {
            found.add(
                format_args!("the {} {:?}", node.op, node.name),
                case.map(|case| Case { name: node.name.clone(), ..case }),
            );
        }
    }
    found.other_graphs += u64::from(!found.has_problems());
    Ok(())
}

/// An input's size, which the command line gives where the model leaves it open.
fn size(axes: &[Axis], at: usize, found: &mut Found) -> Result<u64> {
    let symbol = axes[at].symbol.to_lowercase();
    match axes[at].size {
        Some(size @ 1..) => Ok(size as u64),
        // The pass that is profiled reads the whole prompt, with nothing cached.
        _ if symbol.starts_with("past") && !symbol.contains('+') => Ok(0),
        _ if symbol.contains("seq") => found.seq_len(),
        _ if at == 0 || symbol.contains("batch") => found.batch(),
        _ if axes.len() <= 3 => found.seq_len(),
        _ => bail!(
            "its size {symbol:?} is open, and is neither a batch nor a length: export the model with that size fixed"
        ),
    }
}

impl<'a> Known<'a> {
    fn operands(&self, node: &Node) -> Result<Vec<Option<&Value>>, String> {
        let value = |name: &String| match self.values.get(&**name) {
            _ if name.is_empty() => Ok(None),
            Some(value) => value.as_ref().map(Some).map_err(String::clone),
            None => Err(format!("nothing makes its operand {name:?}")),
        };
        node.inputs.iter().map(value).collect()
    }

    fn tensor(&self, name: Option<&String>) -> Result<Tensor> {
        let value =
            name.and_then(|name| self.values.get(&**name)).context("it lacks an operand")?;
        let Value { dtype, dims, .. } = value.clone().map_err(|why| anyhow!(why))?;
        let own = [(1, "f32"), (10, "f16"), (11, "f64"), (16, "bf16")]
            .into_iter()
            .find(|it| it.0 == dtype);
        let own = own.map_or(format!("number {dtype}"), |(_, name)| name.into());
        Ok(Tensor {
            dtype: self.given.dtype.map_or(own, |dtype| dtype.to_string()),
            dims,
            strides: Vec::new(),
        })
    }

    fn operand(&self, node: &Node, at: usize) -> Result<Tensor> {
        self.tensor(node.inputs.get(at))
    }

    fn layout(&self) -> Layout {
        self.given.layout.unwrap_or(Layout::Nchw)
    }

    fn case(&self, node: &Node) -> Option<Result<Case>> {
        let norm = |kind: &str, options: &str| {
            let (x, eps) =
                (self.operand(node, 0)?, node.attribute("epsilon").map_or(1e-5, |it| it.float));
            let first = if kind == "layer" || kind == "rms" { node.int("axis", -1) } else { -1 };
            let axes = if first < 0 {
                first.unsigned_abs() as usize
            } else {
                x.dims.len().saturating_sub(first as usize)
            };
            described::norm(
                kind,
                &x,
                axes,
                &format!("{options} --eps {eps} --layout {}", self.layout()),
            )
        };
        Some(match &*node.op {
            "Conv" | "ConvTranspose" => self.convolution(node),
            "MatMul" | "Gemm" => self.matmul(node),
            "MaxPool" | "AveragePool" => self.pooling(node),
            "LayerNormalization" => norm("layer", "--inference"),
            "RMSNormalization" | "SimplifiedLayerNormalization" => norm("rms", "--inference"),
            "InstanceNormalization" => norm("instance", "--inference"),
            "BatchNormalization" if node.int("training_mode", 0) == 1 => {
                norm("batch", "--op forward")
            }
            "BatchNormalization" => norm("batch", "--inference"),
            op if op == "If" || HEAVY.iter().any(|word| op.contains(word)) => {
                Err(anyhow!("{op} cannot be profiled"))
            }
            _ => return None,
        })
    }

    fn geometry(node: &Node, x: &Tensor, window: &[u64]) -> Result<[Vec<u64>; 4]> {
        x.dims
            .get(2..)
            .and_then(|image| shapes::geometry(node, image, window))
            .context("its window does not fit its input")
    }

    fn convolution(&self, node: &Node) -> Result<Case> {
        let (x, w, y) =
            (self.operand(node, 0)?, self.operand(node, 1)?, self.tensor(node.outputs.first())?);
        ensure!(
            node.attribute("output_shape").is_none(),
            "a stated output_shape cannot be profiled"
        );
        let geometry = Self::geometry(node, &x, w.dims.get(2..).unwrap_or_default())?;
        let (op, tensors) =
            if node.op == "Conv" { (Op::Fprop, [x, w, y]) } else { (Op::Dgrad, [y, w, x]) };
        Convolution { op, tensors, layout: self.layout(), flips: false, geometry }.case()
    }

    fn matmul(&self, node: &Node) -> Result<Case> {
        let operand = |at, flag| {
            let tensor = self.operand(node, at)?;
            anyhow::Ok(match tensor.dims[..] {
                [rows, columns] if node.int(flag, 0) == 1 => {
                    Tensor { dims: vec![columns, rows], strides: vec![1, columns], ..tensor }
                }
                [length] if at == 1 => Tensor { dims: vec![length, 1], ..tensor },
                _ => tensor,
            })
        };
        let has_bias = self.operand(node, 2).is_ok_and(|bias| bias.dims.len() == 1);
        described::matmul(
            &operand(0, "transA")?,
            &operand(1, "transB")?,
            if has_bias { "bias" } else { "none" },
        )
    }

    fn pooling(&self, node: &Node) -> Result<Case> {
        let x = self.operand(node, 0)?;
        let window = node.sizes("kernel_shape", 0, x.dims.len().saturating_sub(2));
        let [pad, after, stride, dilation] = Self::geometry(node, &x, &window)?;
        let is_plain =
            pad == after && dilation.iter().all(|&step| step == 1) && node.int("ceil_mode", 0) == 0;
        let options = format!("--op forward --layout {}", self.layout());
        described::pooling(
            node.op == "MaxPool",
            &x,
            is_plain.then_some([&window, &stride, &pad]),
            &options,
        )
    }

    /// The nodes that lead to an operand, nearest first, through operators among `passed` and one more.
    fn behind(&self, node: &Node, passed: &[&str]) -> Vec<&'a Node> {
        let is_main = |maker: &&Node| {
            passed.contains(&&*maker.op)
                || ["MatMul", "Softmax", "ReduceMean", "Pow"].contains(&&*maker.op)
        };
        let before = |node: &Node| {
            // A mask may come first, and `Where` has its values last.
            let makers = node.inputs.iter().filter_map(|name| self.makers.get(&**name).copied());
            makers.filter(is_main).min_by_key(|maker| maker.op == "Where" || maker.op == "Cast")
        };
        let chain = std::iter::successors(before(node), |node| {
            before(node).filter(|_| passed.contains(&&*node.op))
        });
        chain.take(12).collect()
    }

    /// If this is the second matmul of attention, the fused problem.
    fn attention(&self, node: &Node) -> Option<Result<Case>> {
        let weights = Some(node).filter(|node| node.op == "MatMul")?;
        let softmax = self
            .behind(weights, &["Cast", "Identity", "Dropout", "Where"])
            .pop()
            .filter(|it| it.op == "Softmax")?;
        let mut steps = self.behind(softmax, &["Cast", "Identity", "Add", "Mul", "Div", "Where"]);
        let scores = steps.pop().filter(|it| it.op == "MatMul")?;
        let masks = steps.iter().filter(|step| step.op == "Add" || step.op == "Where");
        let is_scores =
            |name: &&String| steps.iter().chain([&scores]).any(|step| step.outputs.contains(name));
        let mut masks = masks
            .flat_map(|step| &step.inputs)
            .filter(|name| !is_scores(name))
            .filter_map(|name| self.tensor(Some(name)).ok());
        let [q, k, weights, v] = [(scores, 0), (scores, 1), (node, 0), (node, 1)]
            .map(|(node, at)| self.operand(node, at).ok());
        let weights = weights?;
        described::spelled_out(
            [&q?, &k?, &weights, &v?],
            &weights.dims,
            masks.find(|it| it.dims.len() > 1).as_ref(),
            "",
        )
    }

    /// If this is the root of a mean of squares, the RMS norm that it is part of.
    fn rms_norm(&self, node: &Node) -> Option<Result<Case>> {
        let [sum, mean] = self.behind(Some(node).filter(|node| node.op == "Sqrt")?, &["Add"])[..]
        else {
            return None;
        };
        let square = self
            .makers
            .get(&**mean.inputs.first()?)
            .filter(|it| it.op == "Pow" && mean.op == "ReduceMean")?;
        let eps = self
            .operands(sum)
            .ok()?
            .into_iter()
            .flatten()
            .find_map(|it| it.elements.as_ref()?.first().copied())?;
        // With the mean taken off first it is a layer norm, as old exporters write one.
        let maker = self.makers.get(&**square.inputs.first()?);
        let kind = if maker.is_some_and(|maker| maker.op == "Sub") { "layer" } else { "rms" };
        Some(self.operand(square, 0).and_then(|x| {
            described::norm(kind, &x, 1, &format!("--inference --eps {}", eps as f32))
        }))
    }
}
