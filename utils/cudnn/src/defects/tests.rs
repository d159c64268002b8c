use super::*;
use crate::{
    Attention, Conv, DataType, Dropout, Graph, GraphBuilder, Layout, Mask, Pointwise, TensorSpec,
    Version,
};

fn spec(dtype: DataType, dims: &[u64]) -> TensorSpec {
    TensorSpec::new(dtype, dims, Layout::ChannelsFirst)
}

fn ids(graph: &GraphBuilder, cudnn: u32) -> Vec<&'static str> {
    met_by(graph, Version(cudnn)).iter().map(|defect| defect.id).collect()
}

fn ids_once_rewritten(graph: &GraphBuilder, cudnn: u32) -> Vec<&'static str> {
    ids(&rewritten(graph, Version(cudnn)), cudnn)
}

#[test]
fn pixels_are_lost_only_where_f32_rounds_them_down_and_a_mistake_matches_nothing() {
    let fprop = |x: [u64; 4]| {
        let inputs =
            [("x", x), ("w", [2, 2, 1, 1])].map(|(name, dims)| (name, spec(DataType::F32, &dims)));
        let graph =
            Graph::function("y", inputs.each_ref(), |g, [x, w]| g.conv_fprop(x, w, Conv::new(2)));
        ids(&graph, 91900)
    };
    assert_eq!(fprop([97, 2, 257, 673]), ["fprop-last-pixels-unwritten"]);
    assert_eq!(fprop([25, 2, 37_500, 119]), ["fprop-last-pixels-unwritten"]);
    assert!(fprop([97, 2, 257, 672]).is_empty() && fprop([97, 3, 257, 673]).is_empty());
}

#[test]
fn a_batch_is_folded_only_where_that_describes_the_same_memory() {
    let folded = |x: TensorSpec, bias: [u64; 3]| {
        let inputs = [("x", x), ("bias", spec(DataType::F32, &bias))];
        let graph =
            Graph::function("y", inputs.each_ref(), |g, both| g.pointwise(Pointwise::Add, &both));
        assert_eq!(ids(&graph, 91900), ["pointwise-batch-unwritten"]);
        let form = rewritten(&graph, Version(91900));
        let shapes =
            form.tensors()[..2].iter().map(|t| [t.spec.dims(), &t.spec.strides()[1..]].concat());
        ids(&form, 91900).is_empty().then(|| shapes.collect::<Vec<_>>().concat())
    };
    let x = spec(DataType::F32, &[4, 128, 512]);
    assert_eq!(folded(x.clone(), [1, 1, 512]).unwrap(), [1, 512, 512, 512, 1, 1, 1, 512, 512, 1]);
    assert_eq!(folded(x.clone(), [1, 128, 512]).unwrap()[..5], [1, 4, 65536, 65536, 1]);
    assert_eq!(
        folded(x.clone().with_strides(&[66560, 520, 1]), [1, 1, 512]).unwrap()[..5],
        [1, 512, 512, 520, 1]
    );
    let last_tokens = spec(DataType::F32, &[4, 1, 512]).with_strides(&[65536, 512, 1]);
    assert_eq!(folded(last_tokens, [1, 1, 512]).unwrap()[..5], [1, 4, 512, 65536, 1]);
    let as_image = folded(x.clone().with_strides(&[70000, 512, 1]), [1, 1, 512]).unwrap();
    assert_eq!(as_image[..7], [4, 512, 128, 1, 1, 512, 512]);
    assert_eq!(folded(x, [1, 128, 1]), None);
}

/// q and the statistics have these strides, and all else is packed.
fn attention(
    is_backward: bool,
    keys: u64,
    strides: [&[u64]; 2],
    change: impl Fn(&mut GraphBuilder, &mut Attention),
) -> GraphBuilder {
    let (mut graph, mut options) = (Graph::builder(), Attention::default());
    let like_q = spec(DataType::Bf16, &[2, 2, 8, 16]);
    let q = graph.tensor("q", like_q.clone().with_strides(strides[0]));
    let [k, v] = ["k", "v"].map(|name| graph.tensor(name, spec(DataType::Bf16, &[2, 2, keys, 16])));
    change(&mut graph, &mut options);
    if is_backward {
        let [o, d_o] = ["o", "do"].map(|name| graph.tensor(name, like_q.clone()));
        let statistics =
            graph.tensor("stats", spec(DataType::F32, &[2, 2, 8, 1]).with_strides(strides[1]));
        graph.attention_backward([q, k, v], [o, statistics, d_o], &options);
    } else {
        graph.attention([q, k, v], &options);
    }
    graph
}

const PACKED: [&[u64]; 2] = [&[256, 128, 16, 1], &[16, 8, 1, 1]];

#[test]
fn a_capped_bias_is_met_only_if_it_is_learned_and_a_kernel_cache_always() {
    let capped = |bias_is_fixed| {
        attention(true, 128, PACKED, |graph, options| {
            options.bias = Some(graph.tensor("bias", spec(DataType::Bf16, &[1, 2, 8, 128])));
            (options.softcap, options.bias_is_fixed) = (Some(2.0), bias_is_fixed);
        })
    };
    assert_eq!(ids(&capped(false), 91900), ["attention-bias-gradient-capped"]);
    assert!(ids(&capped(true), 91900).is_empty());
    let cached = attention(false, 128, PACKED, |graph, _| _ = graph.dynamic_shapes());
    assert_eq!(ids(&cached, 91900), ["attention-kernel-cache-keeps-sizes"]);
}

#[test]
fn what_the_frontend_refuses_is_met_on_its_versions_alone() {
    let met = |graph: &GraphBuilder, id: &str, versions: &[u32]| {
        versions.iter().map(|&cudnn| ids(graph, cudnn).contains(&id)).collect::<Vec<_>>()
    };
    let plain = |is_backward, strides| attention(is_backward, 128, strides, |_, _| {});
    assert!(
        ids(&plain(false, PACKED), 92900).is_empty() && ids(&plain(true, PACKED), 91400).is_empty()
    );
    assert_eq!(
        ids(&plain(false, [&[320, 160, 20, 1], PACKED[1]]), 92900),
        ["attention-unaligned-strides"]
    );
    assert!(ids(&plain(false, [&[384, 192, 24, 1], PACKED[1]]), 92900).is_empty());
    let loose = plain(true, [PACKED[0], &[16, 1, 2, 1]]);
    assert_eq!(met(&loose, "attention-backward-loose-statistics", &[92500, 92600]), [true, false]);
    assert_eq!(
        met(&plain(false, PACKED), "attention-withdrawn", &[90900, 91001, 91002]),
        [false, true, false]
    );
    assert_eq!(
        met(&plain(true, PACKED), "attention-backward-sums-not-cleared", &[90501, 90600]),
        [true, false]
    );

    let window = |keys, mask| {
        attention(false, keys, PACKED, |_, options| {
            (options.window, options.mask) = (Some(4), mask)
        })
    };
    assert_eq!(
        met(&window(1025, Mask::None), "attention-window-without-mask", &[91400, 91401]),
        [true, false]
    );
    assert!(
        ids(&window(1024, Mask::None), 91400).is_empty()
            && ids(&window(1025, Mask::Causal), 91400).is_empty()
    );

    let dropout = |probability| {
        attention(false, 128, PACKED, |graph, options| {
            let state =
                ["seed", "offset"].map(|name| graph.tensor(name, spec(DataType::I64, &[1; 4])));
            options.dropout = Some(Dropout { probability, state, shows_mask: false });
        })
    };
    assert_eq!(
        met(&dropout(0.25), "attention-dropout-withdrawn", &[91100, 91101, 91301, 91400]),
        [false, true, true, false]
    );
    assert_eq!(ids(&dropout(0.25), 91900), ["attention-dropout-shared-masks"]);
    assert_eq!(
        ids(&dropout(0.1), 91900),
        ["attention-dropout-sixteenths", "attention-dropout-shared-masks"]
    );
}

#[test]
fn a_data_gradient_is_met_only_where_it_is_transposed_in_16_bits_with_part_of_a_tile() {
    let is_met = |dtype, layout, [k, c, taps]: [u64; 3]| {
        let inputs = [("dy", [1, k, 13 - taps, 13 - taps]), ("w", [k, c, taps, taps])]
            .map(|(name, dims)| (name, TensorSpec::new(dtype, &dims, layout)));
        let graph = Graph::function("dx", inputs.each_ref(), |g, [dy, w]| {
            g.conv_dgrad(dy, w, Conv::new(2), &[1, 128, 12, 12])
        });
        ids(&graph, 91900) == ["dgrad-transposed-part-tile"]
    };
    let first = |filter| is_met(DataType::Bf16, Layout::ChannelsFirst, filter);
    assert!(first([32, 64, 2]) && first([32, 128, 2]));
    assert!(!first([128, 64, 2]) && !first([32, 64, 1]) && !first([128, 1, 3]));
    assert!(!is_met(DataType::Bf16, Layout::ChannelsLast, [32, 64, 2]));
    assert!(!is_met(DataType::F32, Layout::ChannelsFirst, [32, 64, 2]));
}

#[test]
fn full_lengths_are_stated_only_where_cudnn_needs_them() {
    let graph = attention(true, 197, PACKED, |_, _| {});
    assert_eq!(ids(&graph, 91400), ["attention-last-keys-nan"]);
    assert!(ids_once_rewritten(&graph, 91400).is_empty());
    let odd_tiles = attention(true, 704, PACKED, |_, _| {});
    assert!(
        ids(&odd_tiles, 91900) == ["attention-dq-nan"]
            && ids_once_rewritten(&odd_tiles, 91900).is_empty()
    );
    assert_ne!(rewritten(&graph, Version(91400)).key(), graph.key());
    assert_eq!(rewritten(&graph, Version(91900)).key(), graph.key());
    assert_eq!(ids_once_rewritten(&graph, 90900), ["attention-backward-one-padding-mask"]);
}

#[test]
fn elsewhere_an_engine_is_suspect_whatever_its_number() {
    let blocks = |id: &str, tag: &str, is_compiled: bool, cudnn: u32| {
        by_id(id)
            .unwrap()
            .matches(&tag.parse().unwrap(), |_| is_compiled, (Version(cudnn), 90))
            .is_some()
    };
    let pixels = "fprop-last-pixels-unwritten";
    assert!(
        blocks(pixels, "ConvFwd_eng99", true, 92900)
            && blocks(pixels, "ConvFwd_eng71", true, 91900)
    );
    assert!(
        !blocks(pixels, "ConvFwd_eng99", false, 92900)
            && !blocks(pixels, "ConvFwd_eng99", true, 91900)
    );
    assert!(blocks("matmul-int8-odd-rows", "Matmul_eng99", false, 92900));
    assert!(blocks("wgrad-split-sum-hangs", "ConvBwdFilter_eng99_k17=4", true, 92900));
    assert!(!blocks("wgrad-split-sum-hangs", "ConvBwdFilter_eng69", true, 91900));
}
