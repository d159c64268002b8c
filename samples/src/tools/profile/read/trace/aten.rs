//! PyTorch's operators, as a trace records their arguments.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use common::lesson::Layout;
use common::ops::conv::Op;
use serde::Deserialize;
use serde_json::Value;

use crate::case::Case;
use crate::read::described::{self, Convolution, Tensor, numbers};

/// An event's `args`.
pub struct Arguments<'a>(pub &'a Value);

impl Arguments<'_> {
    fn tensor(&self, at: usize) -> Result<Tensor> {
        let sizes = |key: &str| Vec::deserialize(&self.0[key][at]);
        let dims = sizes("Input Dims")
            .ok()
            .context("it has no shapes: record the trace with record_shapes=True")?;
        let dtype = self.0["Input type"][at].as_str().unwrap_or_default().into();
        Ok(Tensor { dtype, dims, strides: sizes("Input Strides").unwrap_or_default() })
    }

    pub fn optional(&self, at: usize) -> Option<Tensor> {
        self.tensor(at).ok().filter(|tensor| !tensor.dims.is_empty())
    }

    fn text(&self, at: usize) -> Result<&str> {
        self.0["Concrete Inputs"][at]
            .as_str()
            .filter(|text| !text.is_empty())
            .context("the trace lacks its settings, which PyTorch records from version 2.1 on")
    }

    fn list(&self, at: usize) -> Result<Vec<u64>> {
        numbers(self.text(at)?)
    }

    /// The last setting that is a number, as a norm's epsilon is.
    pub fn last_number(&self) -> Option<f64> {
        self.0["Concrete Inputs"].as_array()?.iter().rev().find_map(|it| it.as_str()?.parse().ok())
    }

    pub fn is(&self, at: usize) -> Result<bool> {
        Ok(self.text(at)? == "True")
    }
}

/// The problems that one call computes, or `None` for an operator of no family of ours.
pub fn cases(operator: &str, args: &Arguments) -> Option<Result<Vec<Case>>> {
    // Private and in-place forms take the same arguments.
    let name = operator.strip_prefix("aten::")?.trim_matches('_');
    let one = match name {
        "convolution" => convolution(args, None),
        "convolution_backward" => return Some(gradients(args)),
        "cudnn_convolution_relu" => fused(args, 3),
        "cudnn_convolution_add_relu" => fused(args, 5),
        "mm" | "bmm" | "mv" | "int_mm" | "scaled_mm" | "scaled_mm_v2" => matmul(args, 0, "none"),
        "addmm" | "baddbmm" => matmul(args, 1, "bias"),
        "addmv" => matmul(args, 1, "none"),
        // Its other activation is ReLU, which no epilogue of ours has.
        "addmm_activation" => {
            args.is(5).and_then(|gelu| matmul(args, 1, if gelu { "bias-gelu" } else { "bias" }))
        }
        // Where q, a bias, dropout and is_causal are among the arguments.
        "scaled_dot_product_flash_attention" => attention(args, 0, None, [3, 4]),
        "scaled_dot_product_flash_attention_backward" => attention(args, 1, None, [10, 11]),
        "scaled_dot_product_efficient_attention" | "scaled_dot_product_cudnn_attention" => {
            attention(args, 0, Some(3), [5, 6])
        }
        "scaled_dot_product_efficient_attention_backward" => attention(args, 1, Some(4), [9, 11]),
        "scaled_dot_product_cudnn_attention_backward" => attention(args, 1, Some(8), [13, 14]),
        "scaled_dot_product_flash_attention_for_cpu" => attention(args, 0, Some(5), [3, 4]),
        "scaled_dot_product_flash_attention_for_cpu_backward" => {
            attention(args, 1, Some(8), [6, 7])
        }
        "max_pool2d_with_indices" | "max_pool3d_with_indices" => pooling(true, args, 0),
        "max_pool2d_with_indices_backward" | "max_pool3d_with_indices_backward" => {
            pooling(true, args, 1)
        }
        "avg_pool2d" | "avg_pool3d" => pooling(false, args, 0),
        "avg_pool2d_backward" | "avg_pool3d_backward" => pooling(false, args, 1),
        "native_layer_norm" => row_norm("layer", args, 0),
        "native_layer_norm_backward" => row_norm("layer", args, 1),
        "fused_rms_norm" => row_norm("rms", args, 0),
        "fused_rms_norm_backward" => row_norm("rms", args, 1),
        // `training` is their only flag, and its place depends on the overload.
        "native_batch_norm"
        | "cudnn_batch_norm"
        | "native_batch_norm_legit"
        | "native_batch_norm_legit_functional" => {
            args.is(3).or_else(|_| args.is(5)).and_then(|trains| batch_norm(args, 0, trains))
        }
        "batch_norm_with_update" | "batch_norm_with_update_functional" => batch_norm(args, 0, true),
        "batch_norm_no_update" => batch_norm(args, 0, false),
        "native_batch_norm_backward" | "batch_norm_backward" => {
            args.is(7).and_then(|trains| batch_norm(args, 1, trains))
        }
        "cudnn_batch_norm_backward" => args
            .tensor(0)
            .and_then(|x| described::norm("batch", &x, 1, &with_epsilon(pass(1), args))),
        _ => Err(anyhow!("{} cannot be profiled", beyond_our_families(name)?)),
    };
    Some(one.map(|case| vec![case]))
}

/// Work that a reader would look for in the profile, so its absence is explained.
fn beyond_our_families(name: &str) -> Option<&'static str> {
    Some(match name {
        "native_group_norm" | "native_group_norm_backward" => "a group norm",
        "batch_norm_elemt" | "batch_norm_backward_elemt" => "a batch norm over several GPUs",
        "grouped_mm" | "scaled_grouped_mm" | "scaled_grouped_mm_v2" => "a grouped matmul",
        "weight_int4pack_mm" | "weight_int8pack_mm" => "a matmul with packed weights",
        "flash_attention_forward"
        | "flash_attention_backward"
        | "efficient_attention_forward"
        | "efficient_attention_backward"
        | "cudnn_attention_forward"
        | "cudnn_attention_backward" => "attention outside scaled_dot_product_attention",
        _ => return None,
    })
}

/// PyTorch works channels last if either operand lies so.
fn layout(x: &Tensor, w: &Tensor) -> Result<Layout> {
    ensure!(
        !x.strides.is_empty(),
        "the trace lacks its strides, which PyTorch records from version 2.4 on"
    );
    // It goes by the stride of the channels even where there is only one.
    let lies_so = |it: &&Tensor| {
        it.strides.get(1) == Some(&1) && it.dims.iter().skip(2).any(|&size| size > 1)
    };
    Ok(if x.dims.len() > 3 && [x, w].iter().any(lies_so) { Layout::Nhwc } else { Layout::Nchw })
}

/// The sizes of a convolution's output, or with `extra` of a transposed one's.
fn output(
    x: &Tensor,
    w: &Tensor,
    [stride, pad, dilation]: &[Vec<u64>; 3],
    extra: Option<(&[u64], u64)>,
) -> Result<Tensor> {
    let ([batch, _, image @ ..], [k, per_group, taps @ ..]) = (&x.dims[..], &w.dims[..]) else {
        bail!("its tensors have too few axes")
    };
    let size = |(axis, (&size, &taps)): (usize, (&u64, &u64))| {
        let of = |values: &[u64]| values.get(axis).or(values.first()).copied();
        let (span, padding) = (
            taps.checked_sub(1)?.checked_mul(of(dilation)?)?.checked_add(1)?,
            of(pad)?.checked_mul(2)?,
        );
        match extra {
            Some((extra, _)) => size
                .checked_sub(1)?
                .checked_mul(of(stride)?)?
                .checked_add(span)?
                .checked_add(of(extra)?)?
                .checked_sub(padding),
            None => size
                .checked_add(padding)?
                .checked_sub(span)?
                .checked_div(of(stride)?)?
                .checked_add(1),
        }
    };
    let channels = extra.map_or(*k, |(_, groups)| per_group.saturating_mul(groups));
    let dims: Option<_> = [Some(*batch), Some(channels)]
        .into_iter()
        .chain(image.iter().zip(taps).enumerate().map(size))
        .collect();
    Ok(Tensor { dims: dims.context("its geometry gives no output")?, ..x.clone() })
}

fn case(
    op: Op,
    tensors: [Tensor; 3],
    layout: Layout,
    [stride, pad, dilation]: [Vec<u64>; 3],
) -> Result<Case> {
    Convolution {
        op,
        tensors,
        layout,
        flips: false,
        geometry: [pad.clone(), pad, stride, dilation],
    }
    .case()
}

/// The forward pass, or one gradient. A transposed convolution swaps x with y, and so fprop with dgrad.
fn convolution(args: &Arguments, gradient: Option<Op>) -> Result<Case> {
    let at = usize::from(gradient.is_some());
    let (x, w) = (args.tensor(at)?, args.tensor(at + 1)?);
    let (geometry, layout) =
        ([args.list(at + 3)?, args.list(at + 4)?, args.list(at + 5)?], layout(&x, &w)?);
    let op = gradient.unwrap_or(Op::Fprop);
    if !args.is(at + 6)? {
        let y = output(&x, &w, &geometry, None)?;
        return case(op, [x, w, y], layout, geometry);
    }
    let y = output(&x, &w, &geometry, Some((&args.list(at + 7)?, args.text(at + 8)?.parse()?)))?;
    case([Op::Dgrad, Op::Fprop, Op::Wgrad][op as usize], [y, w, x], layout, geometry)
}

fn gradients(args: &Arguments) -> Result<Vec<Case>> {
    args.tensor(0)?;
    let wanted =
        args.text(10)?.split(',').map(|word| word.contains("True")).zip([Op::Dgrad, Op::Wgrad]);
    wanted.filter(|(is_wanted, _)| *is_wanted).map(|(_, op)| convolution(args, Some(op))).collect()
}

fn fused(args: &Arguments, stride_at: usize) -> Result<Case> {
    let (x, w) = (args.tensor(0)?, args.tensor(1)?);
    let geometry = [args.list(stride_at)?, args.list(stride_at + 1)?, args.list(stride_at + 2)?];
    let (y, layout) = (output(&x, &w, &geometry, None)?, layout(&x, &w)?);
    case(Op::Fprop, [x, w, y], layout, geometry)
}

/// What is added, if anything, comes before a. Only a vector there is a bias, which `epilogue` needs.
fn matmul(args: &Arguments, a_at: usize, epilogue: &str) -> Result<Case> {
    let (a, mut b) = (args.tensor(a_at)?, args.tensor(a_at + 1)?);
    if b.dims.len() == 1 {
        b.dims.push(1);
    }
    described::matmul(&a, &b, if args.tensor(0)?.dims.len() == 1 { epilogue } else { "none" })
}

/// A backward pass has the result's gradient first.
fn pass(first_at: usize) -> &'static str {
    if first_at > 0 { "--op backward" } else { "--op forward" }
}

fn attention(
    args: &Arguments,
    q_at: usize,
    bias_at: Option<usize>,
    [dropout_at, causal_at]: [usize; 2],
) -> Result<Case> {
    let (q, k, v) = (args.tensor(q_at)?, args.tensor(q_at + 1)?, args.tensor(q_at + 2)?);
    // Flash attention, the one that takes no bias, counts its mask from the ends.
    let from_ends = bias_at.is_none() && q.dims.get(2) != k.dims.get(2);
    let causal = if from_ends { "bottom-right" } else { "causal" };
    let (dropout, mask) =
        (args.text(dropout_at)?.parse::<f64>()?, if args.is(causal_at)? { causal } else { "none" });
    let bias = bias_at.and_then(|at| args.optional(at));
    // Only one backward operator can give the bias's gradient, and its list says whether it did.
    let is_learned = q_at == 0 || args.text(10).is_ok_and(|wanted| wanted.ends_with("True]"));
    let options = format!("--mask {mask} --dropout {dropout} {}", pass(q_at));
    described::attention([&q, &k, &v], bias.as_ref().map(|bias| (bias, is_learned)), &options)
}

fn pooling(is_max: bool, args: &Arguments, x_at: usize) -> Result<Case> {
    let (x, [window, stride, pad]) = (args.tensor(x_at)?, [1, 2, 3].map(|at| args.list(x_at + at)));
    let (window, stride, pad) = (window?, stride?, pad?);
    let is_dense = !is_max || args.list(x_at + 4)?.iter().all(|&step| step == 1);
    let is_plain = is_dense && !args.is(x_at + 4 + usize::from(is_max))?;
    let geometry = [&window[..], if stride.is_empty() { &window } else { &stride }, &pad];
    described::pooling(is_max, &x, is_plain.then_some(geometry), pass(x_at))
}

fn with_epsilon(options: &str, args: &Arguments) -> String {
    args.last_number().map_or(options.into(), |eps| format!("{options} --eps {}", eps as f32))
}

/// The backward pass of a norm along rows is not told its epsilon, so it takes that of the forward
/// pass on the same sizes. `forward` has those passes so far.
pub fn share_epsilon(operator: &str, case: &mut Case, forward: &mut HashMap<String, String>) {
    let is_along_rows = operator.contains("layer_norm") || operator.contains("rms_norm");
    let Some((sizes, _)) = case.task.flags.split_once("--eps").filter(|_| is_along_rows) else {
        return;
    };
    if !operator.ends_with("backward") {
        forward.insert(sizes.into(), case.task.flags.clone());
    } else if let Some(flags) = forward.get(sizes) {
        case.task.flags = flags.replace(pass(0), pass(1));
    }
}

/// What would make PyTorch run cuDNN's best plan in place of this operator's kernels, if anything would.
pub fn change(operator: &str, case: &Case, benchmarks: bool) -> Option<&'static str> {
    let has = |flag| case.task.flags.contains(flag);
    Some(match &*case.task.family {
        "conv" if !benchmarks => "torch.backends.cudnn.benchmark = True",
        _ if operator.contains("cudnn") => return None,
        "attention" => "run the model under sdpa_kernel(SDPBackend.CUDNN_ATTENTION)",
        "norm" if has("--kind batch") && has("--dtype bf16") => {
            "autocast to float16 with a GradScaler, since PyTorch gives cuDNN no batch norm in bfloat16"
        }
        "norm" if has("--kind batch") && has("--dtype f16") => {
            "keep the batch norms' weights in float32, as autocast does, so that PyTorch gives them to cuDNN"
        }
        _ => return None,
    })
}

fn row_norm(kind: &str, args: &Arguments, x_at: usize) -> Result<Case> {
    // An RMS norm that is given no epsilon takes that of f32.
    let usual = if kind == "rms" {
        format!("--eps {} {}", f32::EPSILON, pass(x_at))
    } else {
        pass(x_at).into()
    };
    described::norm(
        kind,
        &args.tensor(x_at)?,
        args.list(x_at + 1)?.len(),
        &with_epsilon(&usual, args),
    )
}

fn batch_norm(args: &Arguments, x_at: usize, trains: bool) -> Result<Case> {
    ensure!(trains || x_at == 0, "the gradient of a frozen batch norm cannot be profiled");
    let options = if trains { pass(x_at) } else { "--inference" };
    described::norm("batch", &args.tensor(x_at)?, 1, &with_epsilon(options, args))
}
