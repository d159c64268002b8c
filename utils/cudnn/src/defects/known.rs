//! The list. An entry needs a reproduction on a GPU, and a wrong result a second reference too.

use super::defect::{Defect, Sighting, Symptom};
use crate::{DataType, GraphBuilder, KnobType, PlanTag, TensorInfo, Version};

const fn hopper(cudnn: u32, engines: &'static [u32]) -> Sighting {
    Sighting { cudnn: Version(cudnn), arch: 90, engines }
}

/// Every known defect.
pub static KNOWN: &[Defect] = &[
    Defect {
        id: "wgrad-uneven-padding",
        symptom: Symptom::Wrong,
        description: "A convolution's weight gradient is wrong or NaN when an axis is padded differently at its two ends, as TensorFlow's SAME padding does at stride 2.",
        remedy: "Write the padding into the input, and pad both ends alike.",
        seen: &[hopper(91400, &[1, 20]), hopper(91900, &[1, 18, 20])],
        reproducer: Some(
            "--op wgrad --input 8,32,56,56 --filter 64,32,3,3 --post-pad 1 --stride 2 --dtype f32 --layout nchw",
        ),
        condition: |graph, tag| tag.operations == "ConvBwdFilter" && is_padded_unevenly(graph),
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
        condition: |graph, tag| tag.operations == "ConvBwdData" && is_padded_unevenly(graph),
    },
    Defect {
        id: "dgrad-split-sum-hangs",
        symptom: Symptom::Hang,
        description: "A run-time compiled data gradient builds and then never ends when the knob SPLIT_K_SLC splits its sum.",
        remedy: "Leave that knob unset, as the heuristics and the profiler's tuner do.",
        seen: &[hopper(91900, &[77])],
        reproducer: None,
        condition: |_, tag| tag.operations == "ConvBwdData" && splits_its_sum(tag),
    },
    Defect {
        id: "wgrad-split-sum-hangs",
        symptom: Symptom::Hang,
        description: "A run-time compiled weight gradient builds and then never ends when the knob SPLIT_K_SLC splits its sum.",
        remedy: "Leave that knob unset, as the heuristics and the profiler's tuner do.",
        seen: &[hopper(91900, &[69])],
        reproducer: None,
        condition: |_, tag| tag.operations == "ConvBwdFilter" && splits_its_sum(tag),
    },
    Defect {
        id: "pointwise-batch-unwritten",
        symptom: Symptom::Wrong,
        description: "A graph of pointwise operations alone, on three axes with a broadcast bias, writes only its first batch entry.",
        remedy: "Fuse the operations into the product before them, or fold the batch into the rows.",
        seen: &[hopper(91400, &[1]), hopper(91900, &[1])],
        reproducer: Some(
            "--family matmul --batch 2 --m 8 --n 8 --k 8 --epilogue bias --dtype f32 --unfused",
        ),
        condition: |graph, _| graph.is_pointwise() && broadcasts_over_batch(graph),
    },
    Defect {
        id: "instance-norm-dscale",
        symptom: Symptom::Wrong,
        description: "An instance norm's backward pass gives wrong gradients for the scale and the bias, and others on each run.",
        remedy: "Lay the tensors out channels first, where the heuristics put a sound engine ahead of this one.",
        seen: &[hopper(91400, &[0]), hopper(91900, &[0])],
        reproducer: Some("--family norm --kind instance --input 8,64,28,28 --layout nhwc"),
        condition: |graph, _| graph.inputs_of("NormBwd", "INSTANCE_NORM").is_some(),
    },
    Defect {
        id: "layer-norm-backward-early",
        symptom: Symptom::NaN,
        description: "On a busy GPU, a layer norm's backward pass can start before the forward pass just ahead of it has written some rows' statistics.",
        remedy: "Queue other work between the two passes, as a real model does.",
        seen: &[hopper(91400, &[5])],
        reproducer: None,
        condition: |graph, _| graph.inputs_of("NormBwd", "LAYER_NORM").is_some(),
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
        condition: |graph, _| {
            let is_bf16 = |inputs: Vec<&TensorInfo>| inputs[0].spec.dtype() == DataType::Bf16;
            graph.tensors().len() == 2 && graph.inputs_of("ResampleFwd", "").is_some_and(is_bf16)
        },
    },
    Defect {
        id: "attention-dq-nan",
        symptom: Symptom::NaN,
        description: "Attention's dQ is NaN when the number of keys is 64 past a multiple of 128, and all of a query's scores are far below zero.",
        remedy: "Pad the keys to a multiple of 128, and give their true lengths.",
        seen: &[hopper(91400, &[1, 2]), hopper(91900, &[6])],
        reproducer: Some("--family attention --op backward --batch 1 --heads 1 --seq-len 704"),
        condition: |graph, _| backward_scores(graph).is_some_and(|[_, keys]| keys % 128 == 64),
    },
    Defect {
        id: "attention-one-query-nan",
        symptom: Symptom::NaN,
        description: "Attention's dK and dV are NaN when there is one query, and all its scores are far below zero.",
        remedy: "Pad the queries to more than one.",
        seen: &[hopper(91400, &[1, 2]), hopper(91900, &[6, 7])],
        reproducer: Some(
            "--family attention --op backward --batch 1 --heads 2 --seq-len 1 --kv-len 128",
        ),
        condition: |graph, _| backward_scores(graph).is_some_and(|[queries, _]| queries == 1),
    },
    Defect {
        id: "matmul-ranking-crashes",
        symptom: Symptom::Crash,
        description: "Heuristics A and B divide by zero when they rank a matmul's engines for a device profile.",
        remedy: "Before cuDNN 9.19, ask only for the fallback list. `Graph::heuristics` does that.",
        seen: &[hopper(91002, &[])],
        reproducer: None,
        condition: |_, _| false,
    },
];

fn is_padded_unevenly(graph: &GraphBuilder) -> bool {
    graph.padding().is_some_and(|[before, after]| before != after)
}

fn splits_its_sum(tag: &PlanTag) -> bool {
    tag.knobs.get(&KnobType::SPLIT_K_SLC).is_some_and(|&slices| slices > 1)
}

fn broadcasts_over_batch(graph: &GraphBuilder) -> bool {
    let dims = || graph.tensors().iter().map(|tensor| tensor.spec.dims());
    dims().any(|dims| matches!(dims, [(2..), _, _])) && dims().any(|dims| matches!(dims, [1, _, _]))
}

/// The numbers of queries and keys, if this is attention's backward pattern with its five products.
fn backward_scores(graph: &GraphBuilder) -> Option<[u64; 2]> {
    let [q, k, ..] = graph.inputs_of("Matmul", "")?[..] else { return None };
    let sizes = [*q.spec.dims().get(2)?, *k.spec.dims().get(3)?];
    (graph.tag().matches("Matmul").count() == 5).then_some(sizes)
}
