//! The list. A sighting needs a reproduction on a GPU, and a wrong result a second reference too.
//! An entry with no sighting says who reports it. A plan is given the first entry that it matches.

use super::conditions::*;
use super::defect::{Defect, Guard, Symptom, USUAL, hopper};
use super::known_attention::OF_ATTENTION;
use crate::{ConvMode, DataType, GraphBuilder, KnobType, TensorInfo};

/// Every known defect.
pub static KNOWN: &[Defect] = &{
    let (mut all, mut at) = ([USUAL; OTHERS.len() + OF_ATTENTION.len()], 0);
    while at < all.len() {
        let one = if at < OTHERS.len() { &OTHERS[at] } else { &OF_ATTENTION[at - OTHERS.len()] };
        all[at] = Defect { versions: one.versions.start..one.versions.end, ..*one };
        at += 1;
    }
    all
};

const OTHERS: &[Defect] = &[
    Defect {
        id: "wgrad-uneven-padding",
        symptom: Symptom::Wrong,
        description: "A convolution's weight gradient is wrong or NaN when an axis is padded differently at its two ends, as TensorFlow's SAME padding does at stride 2.",
        remedy: "Write the padding into the input, and pad both ends alike.",
        seen: &[hopper(91400, &[1, 20]), hopper(91900, &[1, 18, 20])],
        reproducer: Some(
            "--op wgrad --input 8,32,56,56 --filter 64,32,3,3 --post-pad 1 --stride 2 --dtype f32 --layout nchw",
        ),
        condition: |graph| graph.tag() == "ConvBwdFilter" && is_padded_unevenly(graph),
        ..USUAL
    },
    Defect {
        id: "dgrad-uneven-padding",
        symptom: Symptom::Wrong,
        description: "A convolution's data gradient is wrong on the FFT engine when an axis is padded differently at its two ends.",
        remedy: "Write the padding into the input, and pad both ends alike.",
        seen: &[hopper(91400, &[50]), hopper(91900, &[50])],
        reproducer: Some(
            "--op dgrad --input 16,16,17,39 --filter 32,4,2,2 --post-pad 1 --dtype f32 --layout nhwc",
        ),
        condition: |graph| graph.tag() == "ConvBwdData" && is_padded_unevenly(graph),
        ..USUAL
    },
    Defect {
        id: "wgrad-long-stride",
        symptom: Symptom::Wrong,
        description: "A run-time compiled weight gradient is wrong when a stride is over 8, as in a vision transformer's patch embedding.",
        remedy: "Where the stride equals the filter's size, cut the image into patches and use a matmul.",
        seen: &[hopper(91400, &[70]), hopper(91900, &[70])],
        reproducer: Some(
            "--op wgrad --input 1,8,32,32 --filter 8,8,1,1 --stride 9 --dtype f16 --layout nhwc --engine 70",
        ),
        condition: |graph| graph.tag() == "ConvBwdFilter" && longest_stride(graph) > 8,
        ..USUAL
    },
    Defect {
        id: "fprop-long-stride",
        symptom: Symptom::Wrong,
        description: "A convolution in FP8, or with a fused activation such as GELU, is wrong on two run-time compiled engines when a stride is over 8. One of them can be the heuristics' first choice for a vision transformer's patch embedding.",
        remedy: "Take another engine's plan from the list.",
        seen: &[hopper(91400, &[2, 4]), hopper(91900, &[2, 4])],
        reproducer: Some(
            "--input 2,16,20,20 --filter 16,16,1,1 --stride 1,9 --dtype f8 --layout nhwc --engine 4",
        ),
        condition: |graph| is_fused_or_fp8_fprop(graph) && longest_stride(graph) > 8,
        ..USUAL
    },
    Defect {
        id: "dgrad-flipped-stride-gaps",
        symptom: Symptom::Wrong,
        description: "A strided data gradient with a flipped filter can leave elements unwritten that no tap reaches, and that should be zero. It was seen where both the stride and the padding exceed the filter.",
        remedy: "Flip the filter yourself, and ask for a correlation.",
        seen: &[hopper(91400, &[59, 64]), hopper(91900, &[59, 64])],
        reproducer: Some(
            "--op dgrad --input 1,1,1,3 --filter 1,1,1,1 --pad 0,2 --stride 3 --mode convolution --dtype f16 --layout nhwc",
        ),
        condition: |graph| {
            let is_flipped =
                graph.geometry().is_some_and(|conv| conv.mode == ConvMode::Convolution);
            graph.tag() == "ConvBwdData" && is_flipped && skips_samples(graph)
        },
        ..USUAL
    },
    Defect {
        id: "dgrad-last-group-unwritten",
        symptom: Symptom::Wrong,
        description: "A grouped data gradient can leave its last group unwritten when the number of groups is odd.",
        remedy: "Add a group of zeros.",
        seen: &[hopper(91400, &[22, 46]), hopper(91900, &[22, 40, 46])],
        reproducer: Some("--op dgrad --input 1,99,1 --filter 132,3,1 --dtype bf16 --layout nhwc"),
        condition: |graph| graph.tag() == "ConvBwdData" && has_odd_groups(graph),
        ..USUAL
    },
    Defect {
        id: "dgrad-transposed-part-tile",
        symptom: Symptom::Wrong,
        description: "A run-time compiled data gradient in f16 or bf16 can be wrong or NaN when its tensors are channels first, and a group's output channels are no multiple of 64.",
        remedy: "Lay the tensors out channels last.",
        seen: &[hopper(91900, &[78])],
        reproducer: Some(
            "--op dgrad --input 1,128,12,12 --filter 32,64,2,2 --dtype bf16 --layout nchw",
        ),
        condition: |graph| graph.tag() == "ConvBwdData" && transposes_part_of_a_tile(graph),
        versions: 91500..u32::MAX,
        guard: Guard::CompiledEngines,
        ..USUAL
    },
    Defect {
        id: "wgrad-odd-groups-overruns",
        symptom: Symptom::Wrong,
        description: "A grouped weight gradient can write one group more than there is when the number of groups is odd. Its values are right, and the memory after them is overwritten.",
        remedy: "Add a group of zeros.",
        seen: &[hopper(91900, &[9])],
        reproducer: Some("--op wgrad --input 1,12,1 --filter 12,4,1 --dtype f16 --layout nhwc"),
        condition: |graph| graph.tag() == "ConvBwdFilter" && has_odd_groups(graph),
        ..USUAL
    },
    Defect {
        id: "dgrad-winograd-wide-padding",
        symptom: Symptom::Wrong,
        description: "The Winograd data gradient of a 5×5 filter can be wrong in its last row when the padding is over 4.",
        remedy: "Pad by at most 4, and write the rest of the padding into the input.",
        seen: &[hopper(91400, &[7]), hopper(91900, &[7])],
        reproducer: Some(
            "--op dgrad --input 1,1,26,5 --filter 1,1,5,5 --pad 6,0 --dtype bf16 --layout nchw --seed 12",
        ),
        condition: |graph| {
            let is_5x5 =
                graph.first_convolution().is_some_and(|[_, w, _]| w.spec.dims()[2..] == [5, 5]);
            let is_wide =
                graph.padding().is_some_and(|[before, _]| before.iter().any(|&pad| pad > 4));
            graph.tag() == "ConvBwdData" && is_5x5 && is_wide
        },
        guard: Guard::WinogradEngines,
        ..USUAL
    },
    Defect {
        id: "fprop-last-pixels-unwritten",
        symptom: Symptom::Wrong,
        description: "A run-time compiled convolution leaves its last few pixels unwritten when the whole batch has more than 2²⁴ of them, in any type. It happens where their number, converted to a float, rounds down to whole tiles.",
        remedy: "Split the batch, so that each part has at most 2²⁴ output pixels.",
        seen: &[hopper(91400, &[71]), hopper(91900, &[71])],
        reproducer: Some(
            "--input 97,1,257,673 --filter 1,1,1,1 --dtype f32 --layout nchw --engine 71 --compile-limit 1",
        ),
        condition: |graph| graph.tag() == "ConvFwd" && loses_pixels_in_f32(graph),
        guard: Guard::CompiledEngines,
        ..USUAL
    },
    Defect {
        id: "wgrad-ranking-crashes",
        symptom: Symptom::Crash,
        description: "Heuristic B crashes on a GPU when it ranks a weight gradient whose filter fits only because an axis has more padding at its end than at its start.",
        remedy: "Ask heuristic A instead. `Graph::heuristics` does that.",
        seen: &[hopper(91400, &[]), hopper(91900, &[])],
        ..USUAL
    },
    Defect {
        id: "dgrad-split-sum-hangs",
        symptom: Symptom::Hang,
        description: "A run-time compiled data gradient builds and then never ends when the knob SPLIT_K_SLC splits its sum.",
        remedy: "Leave that knob unset, as the heuristics and the profiler's tuner do.",
        seen: &[hopper(91900, &[77])],
        condition: |graph| graph.tag() == "ConvBwdData",
        knobs: splits_its_sum,
        guard: Guard::CompiledEngines,
        ..USUAL
    },
    Defect {
        id: "wgrad-split-sum-hangs",
        symptom: Symptom::Hang,
        description: "A run-time compiled weight gradient builds and then never ends when the knob SPLIT_K_SLC splits its sum.",
        remedy: "Leave that knob unset, as the heuristics and the profiler's tuner do.",
        seen: &[hopper(91900, &[69])],
        condition: |graph| graph.tag() == "ConvBwdFilter",
        knobs: splits_its_sum,
        guard: Guard::CompiledEngines,
        ..USUAL
    },
    Defect {
        id: "pointwise-batch-unwritten",
        symptom: Symptom::Wrong,
        description: "A graph of pointwise operations alone, on three axes with a broadcast bias, writes only its first batch entry.",
        remedy: "Fuse the operations into the product before them, or fold the batch into the rows. `GraphBuilder::build` does that where it is exact. Otherwise run the entries of the batch one by one.",
        seen: &[hopper(91400, &[1]), hopper(91900, &[1])],
        reproducer: Some(
            "--family matmul --batch 2 --m 8 --n 8 --k 8 --epilogue bias --dtype f32 --unfused",
        ),
        condition: |graph| graph.is_pointwise() && broadcasts_over_batch(graph),
        rewrite: Some(GraphBuilder::fold_batch),
        ..USUAL
    },
    Defect {
        id: "matmul-int8-odd-rows",
        symptom: Symptom::Wrong,
        description: "A matmul that converts int8 weights is wrong when K is over 32, and the rows of an operand are not a multiple of 4 bytes apart. The heuristics' first choice is often among the wrong plans.",
        remedy: "Pad the rows of both operands to a multiple of 4 bytes.",
        seen: &[hopper(91400, &[7]), hopper(91900, &[7])],
        reproducer: Some(
            "--family matmul --batch 1 --m 16 --n 16 --k 33 --dtype f16 --weights i8 --transpose both --engine 7 --compile-limit 3",
        ),
        condition: |graph| graph.tag().contains("IDENTITY_Matmul") && has_odd_rows(graph),
        guard: Guard::AllEngines,
        ..USUAL
    },
    Defect {
        id: "matmul-epilogue-early",
        symptom: Symptom::NaN,
        description: "On a busy GPU, a matmul with int8 weights and a SwiGLU epilogue can read the other product before the plan just ahead of it has written that.",
        remedy: "Queue a small memset between the two plans. Executing a plan does that.",
        seen: &[hopper(91400, &[4]), hopper(91900, &[4])],
        condition: |graph| graph.tag().contains("IDENTITY_Matmul_"),
        guard: Guard::Fence,
        ..USUAL
    },
    Defect {
        id: "instance-norm-dscale",
        symptom: Symptom::Wrong,
        description: "An instance norm's backward pass gives wrong gradients for the scale and the bias, and others on each run.",
        remedy: "Lay the tensors out channels first, where the heuristics put a sound engine ahead of this one.",
        seen: &[hopper(91400, &[0]), hopper(91900, &[0])],
        reproducer: Some("--family norm --kind instance --input 8,64,28,28 --layout nhwc"),
        condition: |graph| graph.inputs_of("NormBwd", "INSTANCE_NORM").is_some(),
        guard: Guard::EnginesWith(KnobType::NUM_C_PER_BLOCK),
        ..USUAL
    },
    Defect {
        id: "layer-norm-backward-early",
        symptom: Symptom::NaN,
        description: "On a busy GPU, a layer norm's backward pass can start before the forward pass just ahead of it has written some rows' statistics.",
        remedy: "Queue a small memset between the two passes. Executing a plan does that.",
        seen: &[hopper(91400, &[5])],
        condition: |graph| {
            ["LAYER_NORM", "RMS_NORM"].iter().any(|kind| graph.inputs_of("NormBwd", kind).is_some())
        },
        guard: Guard::Fence,
        ..USUAL
    },
    Defect {
        id: "pooling-bf16-overruns",
        symptom: Symptom::Wrong,
        description: "Pooling in bf16 with no indices gives a wrong result, and writes as many bytes as f32 would take. That overruns the output, on the heuristics' first choice.",
        remedy: "Take the next plan in the list, or use f16 or f32.",
        seen: &[hopper(91400, &[3]), hopper(91900, &[3])],
        reproducer: Some(
            "--family pooling --kind max --input 1,1,1,1 --window 1 --dtype bf16 --op forward",
        ),
        condition: |graph| {
            let is_bf16 = |inputs: Vec<&TensorInfo>| inputs[0].spec.dtype() == DataType::Bf16;
            graph.tensors().len() == 2 && graph.inputs_of("ResampleFwd", "").is_some_and(is_bf16)
        },
        ..USUAL
    },
    Defect {
        id: "max-pool-hides-nan",
        symptom: Symptom::HiddenNaN,
        description: "One engine's max pool passes over a NaN in its window. Channels-last pooling with indices, or in bf16, has no other sound engine, and is still given this one.",
        remedy: "Where a NaN must show, pool in f16 or f32 with no indices, or lay the tensors out channels first.",
        seen: &[hopper(91400, &[2]), hopper(91900, &[2])],
        condition: |graph| {
            let has_other_engine = |inputs: Vec<&TensorInfo>| {
                inputs[0].spec.dtype() != DataType::Bf16 && inputs[0].spec.strides()[1] == 1
            };
            graph.tensors().len() == 2
                && graph.inputs_of("ResampleFwd", "Max").is_some_and(has_other_engine)
        },
        guard: Guard::SeenEngines,
        ..USUAL
    },
    Defect {
        id: "conv-relu-hides-nan",
        symptom: Symptom::HiddenNaN,
        description: "One engine turns a NaN into 0 in the ReLU after an f32 convolution.",
        remedy: "Take the next plan in the list.",
        seen: &[hopper(91400, &[39]), hopper(91900, &[39])],
        condition: |graph| {
            let is_f32 =
                graph.first_convolution().is_some_and(|[x, ..]| x.spec.dtype() == DataType::F32);
            is_f32 && graph.tag().starts_with("ConvFwd") && graph.tag().contains("RELU_FWD")
        },
        guard: Guard::SeenEngines,
        ..USUAL
    },
    Defect {
        id: "pooling-backward-wants-x",
        symptom: Symptom::Refusal,
        description: "One engine's plan for average pooling's backward pass builds, and then asks for an x that the graph does not have. The fallback list offers it for some padded windows.",
        remedy: "Take one of the plans that come before it in the list.",
        seen: &[hopper(91400, &[1]), hopper(91900, &[1])],
        reproducer: Some(
            "--family pooling --kind avg --input 1,1,1,1 --window 2 --stride 1,2 --pad 1 --op backward",
        ),
        condition: |graph| graph.inputs_of("ResampleBwd", "Average").is_some(),
        ..USUAL
    },
    Defect {
        id: "matmul-ranking-crashes",
        symptom: Symptom::Crash,
        description: "Heuristics A and B divide by zero when they rank a matmul's engines for a device profile.",
        remedy: "Before cuDNN 9.19, ask only for the fallback list. `Graph::heuristics` does that.",
        seen: &[hopper(91002, &[])],
        ..USUAL
    },
];
