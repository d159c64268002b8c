//! Trying one plan on the GPU, where no one has looked for a defect that its graph could meet.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, PoisonError};

use crate::graph::Call;
use crate::trial::{self, Input, Outcome, Output, POISON, Trial};
use crate::{Attention, Graph, GraphBuilder, Mask, Origin, Plan, Result, TensorInfo};

/// How many elements of an output are worked out on the host, and the most terms in all of them.
const SAMPLES: u64 = 128;
const MOST_TERMS: u64 = 20_000_000;

/// Whether a plan executes, writes all of its outputs and nothing else, and gets right what can be
/// known of them in little time.
pub(super) fn is_sound(plan: &Plan) -> Result<bool> {
    remembered("sound", plan, || {
        let (graph, call) = (plan.graph(), plan.graph().source().attentions.first());
        let outcome = run(plan, |tensor| match call {
            Some(call) => vec![far_below_zero(graph.source(), call, tensor)],
            None => trial::signs(tensor),
        });
        let Outcome { wrote_outside, outputs } = match outcome {
            Err(error) if error.is_refusal() => return Ok(false),
            outcome => outcome?,
        };
        let is_right = |output: &Output| match call {
            Some(call) => attends_rightly(graph.source(), call, output),
            None => output.unwritten() == 0 && sums_rightly(plan, output),
        };
        Ok(!wrote_outside && outputs.iter().all(is_right))
    })
}

/// Whether a plan ignores the bits of an f32 operand that TF32 lacks.
pub(crate) fn rounds_to_tf32(plan: &Plan) -> Result<bool> {
    remembered("tf32", plan, || {
        let first = plan.graph().source().factors().next().map(|factor| factor.uid);
        let with_factor = |factor: f64| {
            let outcome = run(plan, |tensor| match Some(tensor.uid) == first {
                true => vec![factor],
                false => trial::signs(tensor).iter().map(|sign| 1.0 + sign / 2.0).collect(),
            });
            outcome.map(|outcome| outcome.outputs.into_iter().map(|output| output.bytes))
        };
        // Sums near 1 keep an epilogue from hiding the difference. TF32 has ten bits of fraction.
        let terms = plan.graph().source().factors().next().and_then(|a| a.spec.dims().last());
        let small = 1.0 / terms.map_or(1, |terms| terms.next_power_of_two()) as f64;
        Ok(with_factor(small)?.eq(with_factor(small * (1.0 + 0.75 / 2048.0))?))
    })
}

fn remembered(question: &str, plan: &Plan, ask: impl FnOnce() -> Result<bool>) -> Result<bool> {
    static ANSWERS: LazyLock<Mutex<HashMap<String, bool>>> = LazyLock::new(Mutex::default);
    let answers = || ANSWERS.lock().unwrap_or_else(PoisonError::into_inner);
    let graph = plan.graph();
    let key =
        format!("{question} {} {} {}", Origin::of(graph.target()).key(), graph.key(), plan.tag());
    if let Some(&answer) = answers().get(&key) {
        return Ok(answer);
    }
    ask().inspect(|&answer| _ = answers().insert(key, answer))
}

fn run(plan: &Plan, values: impl Fn(&TensorInfo) -> Vec<f64>) -> Result<Outcome> {
    let workspace = plan.graph().handle()?.gpu().alloc(plan.workspace_bytes() as usize)?;
    let trial = Trial::new(plan.graph(), |tensor| Input::Repeating(values(tensor)))?;
    trial.run(plan, &workspace, POISON)
}

/// Whether some elements of an output, most of them on its edges, are the sums that they should be.
fn sums_rightly(plan: &Plan, output: &Output) -> bool {
    let (graph, spec): (&Graph, _) = (plan.graph(), &output.tensor.spec);
    let inputs: HashMap<_, _> = graph.bound_tensors().map(|t| (t.uid, trial::signs(t))).collect();
    let value = |tensor: &TensorInfo, offset: u64| {
        inputs.get(&tensor.uid).map_or(f64::NAN, |signs| signs[offset as usize % signs.len()])
    };
    let mut work = 0;
    for sample in 0..SAMPLES {
        let coordinate = |(axis, &size): (usize, &u64)| {
            let random = trial::scramble(sample << 8 | axis as u64);
            [0, size - 1, (random >> 8) % size][random as usize % 3]
        };
        let at: Vec<u64> = spec.dims().iter().enumerate().map(coordinate).collect();
        let Some(sum) = graph.source().sum_behind(&output.tensor, &at) else { return true };
        let (expected, terms) = (sum.evaluate(&value), sum.terms());
        let offset: u64 = at.iter().zip(spec.strides()).map(|(at, stride)| at * stride).sum();
        let size = spec.dtype().bytes() as usize;
        let actual = Some(spec.dtype())
            .filter(|dtype| dtype.holds_numbers())
            .map(|dtype| dtype.decode(&output.bytes[offset as usize * size..]));
        let noise = if plan.notes().is_rough() { 0.2 } else { 0.01 } * (terms as f64).sqrt();
        let allowed = (0.49 + noise) * sum.factor.abs() + expected.abs() / 64.0;
        if !actual.is_none_or(|actual| (actual - expected).abs() <= allowed) {
            return false;
        }
        work += terms;
        if work > MOST_TERMS && sample >= 8 {
            break;
        }
    }
    true
}

/// The one value of each input of attention that makes all scores equal and about −200. Then a key or
/// a query that is not there, and is not masked out, overflows.
fn far_below_zero(graph: &GraphBuilder, call: &Call, tensor: &TensorInfo) -> f64 {
    let [q, k, v] = call.qkv.map(|tensor| tensor.uid());
    let head = graph.info(call.qkv[0]).spec.dims()[3] as f64;
    let scale = call.options.scale.map_or(head.powf(-0.5), f64::from);
    let size = (200.0 / (head * scale.abs())).sqrt().log2().ceil().clamp(-8.0, 8.0).exp2();
    let [o, statistics, d_o] = call.saved.map_or([0; 3], |saved| saved.map(|tensor| tensor.uid()));
    match tensor.uid {
        uid if uid == q => size,
        uid if uid == k => -size * scale.signum(),
        uid if uid == v || uid == o => 1.0,
        uid if uid == d_o => 1.0 / 64.0,
        uid if uid == statistics => {
            (graph.longest(call)[1] as f64).ln() - size * size * head * scale.abs()
        }
        _ => 0.0,
    }
}

/// The gradients must be finite. o must be 1 on average, which it is only if dropout keeps its share.
fn attends_rightly(graph: &GraphBuilder, call: &Call, output: &Output) -> bool {
    let (result, spec) =
        ((output.tensor.uid as usize - 1).wrapping_sub(call.results.start), &output.tensor.spec);
    let finite = output.values().filter(|value| value.is_finite());
    if call.saved.is_some() {
        return result >= 3 || finite.count() as u64 >= spec.elements();
    }
    let [queries, keys] = graph.longest(call);
    let Attention { mask, window, dropout, .. } = call.options;
    let may_see_no_key = queries > keys && (mask == Mask::BottomRight || window.is_some());
    if result > 0 || may_see_no_key {
        return true;
    }
    // This is at least the mean, over the queries, of one over the number of keys that each sees.
    let concentration = match (mask, window) {
        (Mask::None, None) => 1.0 / keys as f64,
        _ => {
            ((queries as f64).ln() + 1.0)
                / queries.min(keys).min(window.map_or(keys, u64::from)) as f64
        }
    };
    let (count, drops) =
        (spec.elements() as f64, dropout.map_or(0.0, |dropout| dropout.probability));
    let one_weight = concentration / (1.0 - drops) * spec.dims()[3] as f64 / count;
    let chance = 6.0 * (drops * one_weight).sqrt() + 3.0 * one_weight;
    (finite.sum::<f64>() / count - 1.0).abs() <= 1.0 / 128.0 + chance
}
