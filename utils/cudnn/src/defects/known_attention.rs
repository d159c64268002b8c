//! The part of the list that is about attention.

use super::conditions::*;
use super::defect::{Defect, Guard, Symptom, USUAL, hopper};
use crate::{KnobType, Mask};

pub(super) const OF_ATTENTION: &[Defect] = &[
    Defect {
        id: "attention-ragged-wide-heads",
        symptom: Symptom::Wrong,
        description: "On ragged tensors, attention's dK and dV are written only for the first 128 elements of each head.",
        remedy: "Pad the sequences to one length and give their true lengths, or use cuDNN 9.19.",
        seen: &[hopper(91400, &[2])],
        reproducer: Some(
            "--family attention --op backward --batch 1 --heads 1 --head-dim 136 --lengths 40 --ragged",
        ),
        condition: |graph| {
            in_backward(graph, |call| call.q.is_ragged() && call.q.spec.dims()[3] > 128)
        },
        versions: 0..91900,
        ..USUAL
    },
    Defect {
        id: "attention-one-query-dropout-faults",
        symptom: Symptom::Crash,
        description: "Attention's forward pass can write outside its shared memory when it has one query and dropout. It was seen from 256 keys on. That ends the process's use of the GPU.",
        remedy: "Pad the queries to more than one, or decode without dropout.",
        seen: &[hopper(91400, &[1]), hopper(91900, &[1])],
        reproducer: Some(
            "--family attention --op forward --batch 1 --heads 1 --seq-len 1 --kv-len 257 --head-dim 8 --dropout 0.25",
        ),
        condition: |graph| {
            in_forward(graph, |call| call.queries == 1 && call.options.dropout.is_some())
        },
        guard: Guard::AllEngines,
        ..USUAL
    },
    Defect {
        id: "attention-one-query-varies",
        symptom: Symptom::Varies,
        description: "With one query, the last bits of attention's forward pass differ between runs when the knob KERNEL_CFG is 35, which is often the heuristics' first choice. The plan has no `NONDETERMINISTIC` note. Each run is right.",
        remedy: "Take the next plan in the list.",
        seen: &[hopper(91400, &[1, 4]), hopper(91900, &[1, 8])],
        condition: |graph| in_forward(graph, |call| call.queries == 1),
        knobs: |tag| tag.knobs.get(&KnobType::KERNEL_CFG).is_some_and(|&kernel| kernel > 31),
        guard: Guard::Determinism,
        ..USUAL
    },
    Defect {
        id: "attention-dq-nan",
        symptom: Symptom::NaN,
        description: "Attention's dQ is NaN when the number of keys is 64 past a multiple of 128, there is no mask and no lengths, and all of a query's scores are far below zero.",
        remedy: "Give the lengths, even if they are the full ones. `GraphBuilder::build` does that.",
        seen: &[hopper(91400, &[1, 2]), hopper(91900, &[6])],
        reproducer: Some("--family attention --op backward --batch 1 --heads 1 --seq-len 704"),
        condition: |graph| in_backward(graph, |call| is_unmasked(call) && call.keys % 128 == 64),
        rewrite: Some(state_full_lengths),
        ..USUAL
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
        condition: |graph| in_backward(graph, |call| call.queries == 1),
        ..USUAL
    },
    Defect {
        id: "attention-last-keys-nan",
        symptom: Symptom::NaN,
        description: "Attention's dQ is NaN when the number of keys is no multiple of 128, there is no mask and no lengths, and all of a query's scores are far below zero.",
        remedy: "Give the lengths, even if they are the full ones. `GraphBuilder::build` does that.",
        seen: &[hopper(91400, &[1, 2])],
        reproducer: Some(
            "--family attention --op backward --batch 1 --heads 1 --seq-len 8 --kv-len 49",
        ),
        condition: |graph| in_backward(graph, |call| is_unmasked(call) && call.keys % 128 != 0),
        versions: 0..91900,
        rewrite: Some(state_full_lengths),
        ..USUAL
    },
    Defect {
        id: "attention-f8-last-keys-nan",
        symptom: Symptom::NaN,
        description: "In FP8, cuDNN 9.19 still has `attention-last-keys-nan`.",
        remedy: "Give the lengths, even if they are the full ones. `GraphBuilder::build` does that.",
        seen: &[hopper(91900, &[6])],
        reproducer: Some(
            "--family attention --op backward --batch 1 --heads 2 --seq-len 128 --kv-len 72 --head-dim 128 --dtype f8",
        ),
        condition: |graph| {
            in_backward(graph, |call| is_fp8(call) && is_unmasked(call) && call.keys % 128 != 0)
        },
        versions: 91900..u32::MAX,
        rewrite: Some(state_full_lengths),
        ..USUAL
    },
    Defect {
        id: "attention-bias-gradient-capped",
        symptom: Symptom::Wrong,
        description: "Attention's gradient of a learned bias is wrong when a soft cap, or any other change of the scores, comes before that bias.",
        remedy: "Mark the bias as fixed if it needs no gradient. Otherwise leave out the cap, or compute this attention in separate steps.",
        seen: &[hopper(91400, &[2]), hopper(91900, &[6])],
        reproducer: Some(
            "--family attention --op backward --batch 1 --heads 2 --seq-len 16 --softcap 0.5 --bias",
        ),
        condition: |graph| in_backward(graph, learns_bias_after_change),
        guard: Guard::Refusal,
        ..USUAL
    },
    Defect {
        id: "attention-sinks-gradient-dropout",
        symptom: Symptom::Wrong,
        description: "With dropout, attention's gradient of the sinks is too small. It comes out multiplied by the share of weights that are kept.",
        remedy: "Train sinks without dropout.",
        seen: &[hopper(91400, &[1, 2]), hopper(91900, &[6])],
        reproducer: Some(
            "--family attention --op backward --batch 2 --heads 2 --seq-len 72 --sinks --dropout 0.25",
        ),
        condition: |graph| {
            in_backward(graph, |call| call.options.sinks.and(call.options.dropout).is_some())
        },
        guard: Guard::Refusal,
        ..USUAL
    },
    Defect {
        id: "attention-f8-changed-scores",
        symptom: Symptom::Wrong,
        description: "Attention in FP8 builds and is wrong when a bias, ALiBi, a soft cap or a closure changes its scores.",
        remedy: "Use bf16 or f16.",
        seen: &[hopper(91400, &[2]), hopper(91900, &[2])],
        reproducer: Some("--family attention --op forward --batch 1 --heads 1 --dtype f8 --bias"),
        condition: |graph| in_attention(graph, |call| is_fp8(call) && changes_scores(call)),
        guard: Guard::Refusal,
        ..USUAL
    },
    Defect {
        id: "attention-f8-dropout",
        symptom: Symptom::Wrong,
        description: "Attention in FP8 builds and is wrong when it has dropout.",
        remedy: "Use bf16 or f16.",
        seen: &[hopper(91400, &[2]), hopper(91900, &[2])],
        condition: |graph| in_attention(graph, drops_in_fp8),
        guard: Guard::Refusal,
        ..USUAL
    },
    Defect {
        id: "attention-f8-dropout-faults",
        symptom: Symptom::Crash,
        description: "Attention in FP8 can also fault on an illegal address when it has dropout.",
        remedy: "Use bf16 or f16.",
        seen: &[hopper(91900, &[2])],
        condition: |graph| in_attention(graph, drops_in_fp8),
        versions: 91900..u32::MAX,
        guard: Guard::Refusal,
        ..USUAL
    },
    Defect {
        id: "attention-f8-dq-last-queries",
        symptom: Symptom::Wrong,
        description: "In FP8, half of dQ's elements are zero for the last few queries when their number ends inside a tile.",
        remedy: "Pad the queries to a multiple of 64, or use bf16 or f16.",
        seen: &[hopper(91400, &[2]), hopper(91900, &[6])],
        reproducer: Some(
            "--family attention --op backward --batch 1 --heads 1 --seq-len 72 --head-dim 128 --dtype f8",
        ),
        condition: |graph| {
            in_backward(graph, |call| {
                is_fp8(call) && (call.queries % 64 != 0 || call.q.is_ragged())
            })
        },
        guard: Guard::Refusal,
        ..USUAL
    },
    Defect {
        id: "attention-kernel-cache-keeps-sizes",
        symptom: Symptom::Wrong,
        description: "An attention plan that is built with a kernel cache runs with the sizes of the first plan in that cache. Shape overrides do not change that.",
        remedy: "Build one plan for the longest sequence with no cache, and give it the lengths.",
        seen: &[hopper(91900, &[2])],
        condition: |graph| graph.dynamic_shapes && in_attention(graph, |_| true),
        guard: Guard::Refusal,
        ..USUAL
    },
    Defect {
        id: "attention-unaligned-strides",
        symptom: Symptom::Crash,
        description: "Attention faults on a misaligned address when a stride of q, k, v, o or a gradient is no multiple of 16 bytes. NVIDIA's frontend refuses such a graph, and reports wrong results too.",
        remedy: "Copy the tensor into memory whose rows are a multiple of 16 bytes apart.",
        seen: &[hopper(91400, &[1, 4]), hopper(91900, &[1, 8])],
        condition: |graph| in_attention(graph, has_unaligned_strides),
        guard: Guard::Refusal,
        ..USUAL
    },
    Defect {
        id: "attention-backward-loose-statistics",
        symptom: Symptom::Wrong,
        description: "Attention's backward pass reads its statistics as if they were packed, whatever their strides. NVIDIA's frontend refuses such a graph.",
        remedy: "Pack the statistics as (B, H, S, 1), or use cuDNN 9.26.",
        seen: &[hopper(91400, &[1]), hopper(91900, &[7])],
        condition: |graph| in_backward(graph, has_loose_statistics),
        versions: 0..92600,
        guard: Guard::Refusal,
        ..USUAL
    },
    Defect {
        id: "attention-ragged-sinks",
        symptom: Symptom::Wrong,
        description: "NVIDIA's frontend refuses attention's backward pass on ragged tensors with sinks, and reports a wrong gradient of the sinks.",
        remedy: "Pad the sequences and give their lengths, or use cuDNN 9.26.",
        condition: |graph| {
            in_backward(graph, |call| call.options.sinks.is_some() && call.q.is_ragged())
        },
        versions: 0..92600,
        guard: Guard::Refusal,
        ..USUAL
    },
    Defect {
        id: "attention-forward-loose-statistics",
        symptom: Symptom::Wrong,
        description: "NVIDIA's frontend refuses a forward pass of attention whose statistics are not packed.",
        remedy: "Pack the statistics as (B, H, S, 1), or use cuDNN 9.12.",
        condition: |graph| in_forward(graph, has_loose_statistics),
        versions: 0..91200,
        guard: Guard::AllEngines,
        ..USUAL
    },
    Defect {
        id: "attention-window-without-mask",
        symptom: Symptom::Wrong,
        description: "NVIDIA's frontend refuses attention with a window that is not causal, over more than 1,024 keys.",
        remedy: "Use any other version of cuDNN, or add a causal mask.",
        condition: |graph| {
            in_attention(graph, |call| {
                call.options.window.is_some() && call.options.mask == Mask::None && call.keys > 1024
            })
        },
        versions: 91400..91401,
        guard: Guard::AllEngines,
        ..USUAL
    },
    Defect {
        id: "attention-withdrawn",
        symptom: Symptom::Wrong,
        description: "NVIDIA's frontend refuses all attention in f16 or bf16.",
        remedy: "Use cuDNN 9.10.2 or later.",
        condition: |graph| in_attention(graph, |call| call.q.spec.dtype().bytes() == 2),
        versions: 91000..91002,
        guard: Guard::AllEngines,
        ..USUAL
    },
    Defect {
        id: "attention-backward-sums-not-cleared",
        symptom: Symptom::Wrong,
        description: "Attention's backward pass adds to `dq_sums` without clearing it first. NVIDIA's frontend clears it before each run.",
        remedy: "Use cuDNN 9.6 or later.",
        condition: |graph| in_backward(graph, |_| true),
        versions: 0..90600,
        guard: Guard::AllEngines,
        ..USUAL
    },
    Defect {
        id: "attention-backward-one-padding-mask",
        symptom: Symptom::Wrong,
        description: "Attention's backward pass with lengths needs a second padding mask, which NVIDIA's frontend adds.",
        remedy: "Use cuDNN 9.10.2 or later.",
        condition: |graph| in_backward(graph, |call| call.has_lengths),
        versions: 0..91000,
        guard: Guard::AllEngines,
        ..USUAL
    },
    Defect {
        id: "attention-dropout-withdrawn",
        symptom: Symptom::Wrong,
        description: "PyTorch refuses attention with dropout.",
        remedy: "Use cuDNN 9.14 or later.",
        condition: |graph| in_attention(graph, |call| call.options.dropout.is_some()),
        versions: 91101..91400,
        guard: Guard::AllEngines,
        ..USUAL
    },
    Defect {
        id: "attention-dropout-sixteenths",
        symptom: Symptom::Wrong,
        description: "Some of attention's kernels can drop only a whole number of sixteenths, as PyTorch reports.",
        remedy: "Choose a probability that is a multiple of 1/16.",
        condition: |graph| {
            in_forward(graph, |call| {
                call.options
                    .dropout
                    .is_some_and(|dropout| (dropout.probability * 16.0).fract() != 0.0)
            })
        },
        ..USUAL
    },
    Defect {
        id: "attention-dropout-shared-masks",
        symptom: Symptom::Correlated,
        description: "Attention's dropout gives four queries the same mask: the even ones of every eight share one, and the odd ones another. Each weight is dropped with the right probability, and the result is right for that mask. cuDNN has no other engine, so these plans are still handed out.",
        remedy: "Where the masks must be independent, use another library's attention. In PyTorch, `protect()` does that.",
        seen: &[hopper(91400, &[]), hopper(91900, &[])],
        condition: |graph| {
            in_forward(graph, |call| call.queries > 2 && call.options.dropout.is_some())
        },
        guard: Guard::SeenEngines,
        ..USUAL
    },
];
