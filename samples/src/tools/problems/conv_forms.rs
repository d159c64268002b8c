//! Equivalent forms of a convolution that cuDNN may run faster.

use std::sync::Arc;

use check_kernels::Folding;
use cudnn::{Graph, GraphBuilder, TensorSpec};
use itertools::Itertools;

use super::drawn::Form;
use common::numbers::dims::{Layout, commas};
use common::ops::conv::{Mode, Op, Problem};

/// The fast engines count a tensor's elements in an i32.
const MOST_ELEMENTS: u64 = i32::MAX as u64;
const UNFOLDED: [u64; 2] = [1, 1];

pub fn forms(original: &Problem) -> Vec<Form> {
    let Some(last) = original
        .with(|problem| problem.layout = Layout::Nhwc)
        .ok()
        .filter(|_| original.layout.lanes() == 1)
    else {
        return Vec::new();
    };
    let mut forms = Vec::new();
    if last != *original {
        let is_the_same = [&last.input, &last.output].iter().all(|dims| dims[1] == 1);
        let obstacle =
            is_the_same.then(|| "with one channel, both layouts are the same memory".into());
        let suffix = if last.input.len() == 5 { "_3d" } else { "" };
        let change = format!(
            "model.to(memory_format=torch.channels_last{suffix}), and the same for its input"
        );
        forms.push(Form {
            obstacle,
            converts_once: last.input.len() > 3,
            ..form(original, &last, UNFOLDED, "channels last", &change)
        });
    }
    if original.groups == 1 {
        forms.extend(padded(original, &last));
        forms.extend(as_one_patch(original).unwrap_or_else(|| as_product(original, &last)));
    }
    forms.extend(
        [original, &last].into_iter().dedup().filter_map(|whole| in_parts(original, whole)),
    );
    forms
}

/// `problem`, whose x and w have `fold` pixels of the original's in each of their own.
fn form(
    original: &Problem,
    problem: &Problem,
    fold: [u64; 2],
    name: &str,
    in_pytorch: &str,
) -> Form {
    let names = original.op.tensors().into_iter();
    let waste = problem.flops() / original.flops();
    Form {
        name: name.into(),
        in_pytorch: in_pytorch.into(),
        problem: Arc::new(problem.clone()),
        graph: problem.graph(),
        conversions: names
            .filter_map(|name| Some((name, folding(original, problem, fold, name)?)))
            .collect(),
        converts_once: false,
        parts: 1,
        split: &[],
        obstacle: (waste > 8.0 && problem.flops() > 1e11)
            .then(|| format!("it would do {waste:.0} times the arithmetic")),
    }
}

/// Tensor cores load 16 bytes of channels at a time. For a few channels, half of that is enough.
fn padded(original: &Problem, last: &Problem) -> Vec<Form> {
    let (lanes, channels) = (16 / last.dtype.bytes(), last.input[1]);
    let to = |multiple: u64| {
        let problem = last.with(|problem| {
            problem.input[1] = channels.next_multiple_of(multiple);
            (problem.filter[0], problem.filter[1]) =
                (problem.filter[0].next_multiple_of(lanes), problem.input[1]);
        });
        Some((multiple, problem.ok()?))
    };
    let multiples = [Some(lanes), (channels <= 4).then_some(4), (channels > 128).then_some(64)];
    let problems =
        multiples.into_iter().flatten().filter_map(to).filter(|(_, problem)| problem != last);
    let as_form = |(multiple, problem): (u64, Problem)| {
        let change = format!(
            "give the layer {} input and {} output channels, the new ones zero, in channels_last",
            problem.input[1], problem.filter[0]
        );
        form(
            original,
            &problem,
            UNFOLDED,
            &format!("channels padded to a multiple of {multiple}"),
            &change,
        )
    };
    let stem = to(4)
        .filter(|_| channels <= 4 && !is_patches(last))
        .and_then(|(_, padded)| folded(&padded));
    let stem = stem.map(|(problem, fold @ [high, wide])| {
        let change = format!(
            "pad the input to 4 channels, pixel_unshuffle it by {high}, and convolve it by {} at stride 1, with the weights rearranged alike",
            commas(&problem.filter[2..]).replace(',', "×")
        );
        form(original, &problem, fold, &format!("{high}×{wide} pixels folded into channels"), &change)
    });
    problems.unique_by(|(_, problem)| problem.to_string()).map(as_form).chain(stem).collect()
}

/// Whether its windows tile the image, so that each output is one row of a matrix times the filter.
fn is_patches(problem: &Problem) -> bool {
    problem.filter[2..] == problem.stride
        && problem.pad.iter().chain(&problem.post_pad).all(|&pad| pad == 0)
}

/// A strided convolution as a dense one on an image whose stride×stride blocks are channels.
fn folded(problem: &Problem) -> Option<(Problem, [u64; 2])> {
    let fold: [u64; 2] = problem.stride.clone().try_into().ok()?;
    let is_plain = problem.mode == Mode::Correlation && problem.dilation == [1, 1];
    let dense = problem.with(|dense| {
        dense.input[1] *= fold[0] * fold[1];
        dense.filter[1] = dense.input[1];
        for axis in 2..4 {
            dense.filter[axis] = problem.filter[axis].div_ceil(fold[axis - 2]);
            // The padding is written into the folded image.
            dense.input[axis] = problem.output[axis] + dense.filter[axis] - 1;
        }
        (dense.pad, dense.post_pad, dense.stride) = (vec![0], vec![0], vec![1]);
    });
    dense.ok().filter(|_| is_plain && fold != UNFOLDED).map(|dense| (dense, fold))
}

/// A patch embedding, or a convolution with one tap, is a product of matrices.
fn as_product(original: &Problem, last: &Problem) -> Vec<Form> {
    let has_one_tap = last.stride.iter().all(|&stride| stride == 1);
    let pointwise = if has_one_tap { Some((last.clone(), UNFOLDED)) } else { folded(last) };
    let Some((problem, fold)) = pointwise.filter(|_| is_patches(last)) else { return Vec::new() };
    let ([high, wide], [k, c]) = (fold, [problem.filter[0], problem.filter[1]]);
    let rows = match has_one_tap {
        true => "the input with its channels moved last".into(),
        false => format!(
            "x.unfold(2, {high}, {high}).unfold(3, {wide}, {wide}).permute(0, 2, 3, 4, 5, 1).flatten(3)"
        ),
    };
    let change = format!("use nn.Linear({c}, {k}) on {rows}");
    let as_channels = (!has_one_tap).then(|| {
        form(original, &problem, fold, "patches as channels of a 1×1 convolution", &change)
    });
    let product = Form {
        graph: product(&problem),
        obstacle: rounds_apart(last),
        ..form(original, &problem, fold, "a matmul", &change)
    };
    as_channels.into_iter().chain([product]).collect()
}

/// A filter as large as its image sees it whole, so in either layout the memory is two matrices already.
fn as_one_patch(original: &Problem) -> Option<Vec<Form>> {
    let [k, c] = [original.filter[0], original.filter[1..].iter().product()];
    let is_one_patch = original.input[2..] == original.filter[2..]
        && c > original.filter[1]
        && original.mode == Mode::Correlation
        && original.pad.iter().chain(&original.post_pad).all(|&pad| pad == 0);
    let flat = original.with(|flat| {
        (flat.input, flat.filter) = (vec![flat.input[0], c, 1, 1], vec![k, c, 1, 1]);
        (flat.pad, flat.post_pad) = (vec![0], vec![0]);
        (flat.stride, flat.dilation, flat.layout) = (vec![1], vec![1], Layout::Nhwc);
    });
    let flat = flat.ok().filter(|_| is_one_patch)?;
    let change = "F.linear(x.flatten(1), conv.weight.flatten(1), conv.bias)";
    let named =
        |name| Form { conversions: Vec::new(), ..form(original, &flat, UNFOLDED, name, change) };
    let product =
        Form { graph: product(&flat), obstacle: rounds_apart(original), ..named("a matmul") };
    Some(vec![named("patches as channels of a 1×1 convolution"), product])
}

fn rounds_apart(problem: &Problem) -> Option<String> {
    (problem.dtype.bytes() != 2 || problem.alpha != 1.0)
        .then(|| "only in f16 and bf16 does a matmul round as the convolution does".into())
}

/// A channels-last convolution with one tap: y = x·wᵀ, with one row of x and y for each pixel.
fn product(problem: &Problem) -> GraphBuilder {
    let [k, c] = [problem.filter[0], problem.filter[1]];
    let pixels = problem.spec("y").elements() / k;
    let matrix = |name, rows, columns| {
        (
            name,
            TensorSpec::new(
                problem.dtype.into(),
                &[1, rows, columns],
                cudnn::Layout::ChannelsFirst,
            ),
        )
    };
    let transposed = |name, rows, columns| {
        (
            name,
            TensorSpec::new(problem.dtype.into(), &[1, columns, rows], cudnn::Layout::ChannelsLast),
        )
    };
    let [a, b] = match problem.op {
        Op::Fprop => [matrix("x", pixels, c), transposed("w", k, c)],
        Op::Dgrad => [matrix("y", pixels, k), matrix("w", k, c)],
        Op::Wgrad => [transposed("y", pixels, k), matrix("x", pixels, c)],
    };
    Graph::function(problem.op.tensors()[2], [&a, &b], |graph, [a, b]| {
        let result = graph.matmul(a, b);
        let dims = graph.spec(result).map_or([1; 2], |spec| [spec.dims()[1], spec.dims()[2]]);
        graph.with_strides(result, &[dims[0] * dims[1], dims[1], 1])
    })
}

/// The batch in the fewest equal parts that the fast engines can count.
fn in_parts(original: &Problem, whole: &Problem) -> Option<Form> {
    let (batch, largest) =
        (whole.input[0], whole.spec("x").elements().max(whole.spec("y").elements()));
    let fewest = Some(largest.div_ceil(MOST_ELEMENTS)).filter(|&fewest| fewest > 1)?;
    let parts = (fewest..=batch.min(1024)).find(|&parts| batch.is_multiple_of(parts));
    let obstacle = match (whole.op, parts) {
        (_, None) => Some(format!("a batch of {batch} has no equal parts of under 2³¹ elements")),
        (Op::Wgrad, _) => Some("the parts' weight gradients would have to be added up".into()),
        _ => None,
    };
    let (parts, is_converted) = (parts.unwrap_or(1), whole != original);
    let part = whole.with(|part| part.input[0] = batch / parts).ok()?;
    let name =
        format!("{}the batch in parts", if is_converted { "channels last, and " } else { "" });
    let change = format!(
        "torch.cat([conv(part) for part in x.chunk({parts})]){}",
        if is_converted { ", in channels_last" } else { "" }
    );
    Some(Form {
        graph: part.graph(),
        problem: Arc::new(part),
        parts,
        split: &["x", "y"],
        obstacle,
        ..form(original, whole, UNFOLDED, &name, &change)
    })
}

/// How one tensor is converted, or `None` if its memory serves as it is.
fn folding(original: &Problem, problem: &Problem, fold: [u64; 2], name: &str) -> Option<Folding> {
    let (from, to) = (original.spec(name), problem.spec(name));
    let four = |dims: &[u64]| {
        [dims[0], dims[1], dims[2..dims.len() - 1].iter().product(), dims[dims.len() - 1]]
    };
    let (is_folded, channels_last) =
        (name != "y" && fold != UNFOLDED, original.layout == Layout::Nhwc);
    let is_one_patch = is_folded
        && channels_last
        && name == "w"
        && from.dims()[2..] == fold
        && from.elements() == to.elements();
    (from != to && !is_one_patch).then_some(Folding {
        element_bytes: original.dtype.bytes(),
        original: four(from.dims()),
        channels_last,
        folded: four(to.dims()),
        fold: if is_folded { fold } else { UNFOLDED },
        shift: if is_folded && name == "x" { [original.pad[0], original.pad[1]] } else { [0, 0] },
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use common::ops::family::Family;

    fn of(flags: &str) -> Vec<Form> {
        forms(&Problem::parse(flags).unwrap())
    }

    #[test]
    fn a_stem_is_padded_and_folded_and_a_tidy_layer_is_left_alone() {
        let stem = of("--input 32,3,224,224 --filter 64,3,7,7 --pad 3 --stride 2");
        assert_eq!(
            stem.iter().map(|form| form.problem.json()["input"][1].clone()).collect_vec(),
            [8, 4, 16]
        );
        assert!(stem[2].problem.flags().contains("--input 32,16,115,115 --filter 64,16,4,4"));
        assert!(of("--input 8,64,9,9 --filter 64,64,3,3").is_empty());
        assert_eq!(of("--input 8,64,9,9 --filter 64,64,3,3 --layout nchw").len(), 1);
    }

    #[test]
    fn a_patch_embedding_is_a_matmul_that_converts_only_the_image() {
        for op in Op::ALL {
            let form =
                of(&format!("--op {op} --input 16,3,224,224 --filter 768,3,16,16 --stride 16"))
                    .pop()
                    .unwrap();
            assert_eq!(
                (&*form.graph.tag(), form.conversions.len(), form.conversions[0].0),
                ("Matmul", 1, "x")
            );
            assert!(
                form.graph.validate().is_ok() && form.in_pytorch.contains("nn.Linear(768, 768)")
            );
        }
    }

    #[test]
    fn a_video_patch_embedding_is_advised_channels_last_and_as_a_matmul() {
        let forms =
            of("--input 4096,3,2,16,16 --filter 1280,3,2,16,16 --stride 2,16,16 --layout nchw");
        assert!(forms[0].in_pytorch.contains("channels_last_3d"));
        let last = forms.last().unwrap();
        assert_eq!((&*last.graph.tag(), last.conversions.len()), ("Matmul", 0));
    }

    #[test]
    fn a_huge_batch_is_split_or_the_form_says_why_not() {
        let huge = "--input 64,128,513,513 --filter 128,128,3,3 --stride 2 --layout nchw";
        let parts = |flags: &str| {
            of(flags).into_iter().map(|form| (form.parts, form.obstacle.is_some())).collect_vec()
        };
        assert_eq!(parts(huge), [(1, false), (2, false), (2, false)]);
        assert_eq!(parts(&format!("{huge} --op wgrad"))[1], (2, true));
        assert_eq!(parts("--input 1,514,2048,2048 --filter 8,514,3,3").pop(), Some((1, true)));
        assert!(of(huge)[0].conversions.iter().all(|(_, folding)| folding.source().is_ok()));
    }
}
