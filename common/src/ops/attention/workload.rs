//! Attention as a workload: its inputs, and how right each output can be.

use cudnn::GraphBuilder;
use itertools::iproduct;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::problem::{Attend, FAMILY, Order};
use crate::numbers::dims::{Layout, Storage};
use crate::numbers::dtype::DType;
use crate::ops::family::{self, Pass};
use crate::ops::tensor::{APPROXIMATION, Accuracy, Draw, Exactness, TensorDef, Tensors, peak, rms};
use crate::ops::workload::{DeviceFormula, Precision, Scale, Work, Workload};

/// What `kept` holds until a run writes it.
const UNDRAWN: f64 = -1.0;

/// ALiBi's slopes fall evenly to 2⁻⁸ over a power of two of heads. Any further heads take every other
/// slope of twice as many.
fn alibi_slopes(heads: u64) -> Vec<f64> {
    let whole = 1u64 << heads.ilog2();
    let steps = (1..=whole).map(|head| 2 * head).chain((1..).step_by(2)).take(heads as usize);
    steps.map(|step| f64::from((-4.0 * step as f64 / whole as f64).exp2() as f32)).collect()
}

impl Attend {
    pub(super) fn accuracy(&self) -> Accuracy {
        // The weights, and in the backward pass their gradients and o too, are rounded on the way.
        let intermediate_error = 1.5 * self.dtype.roundoff();
        // A whole row shares each of those roundings.
        let erring_together = self.head_dim;
        Accuracy {
            intermediate_error,
            erring_together,
            ..Accuracy::new(self.kv_len, self.dtype, Exactness::Near)
        }
    }

    /// The inputs that say where each sequence starts and ends.
    pub(super) fn length_tensors(&self) -> Vec<TensorDef> {
        let given = |name, values: Vec<u64>| {
            let storage = Storage::new(DType::I32, Layout::Nchw, &[values.len() as u64, 1, 1, 1]);
            TensorDef::input(
                name,
                storage,
                Draw::Given(values.iter().map(|&v| v as f64).collect()),
                None,
            )
        };
        let offsets = |side, heads: u64| {
            let ends = self.each_length(side).into_iter().scan(0, |end, length| {
                *end += length * heads * self.head_dim;
                Some(*end)
            });
            [0].into_iter().chain(ends).collect()
        };
        let mut tensors = Vec::new();
        if self.lengths.is_some() {
            tensors.extend([
                given("q_lengths", self.each_length(0)),
                given("kv_lengths", self.each_length(1)),
            ]);
        }
        if self.ragged {
            tensors.extend([
                given("q_offsets", offsets(0, self.heads)),
                given("kv_offsets", offsets(1, self.kv_heads)),
            ]);
        }
        tensors
    }

    /// Makes scores from signs so sharp that a few keys take all the weight, and one key too many or
    /// too few changes a row beyond doubt. For every other query they are also far below zero.
    pub(super) fn sharpen(&self, inputs: &mut Tensors, keys: &str) {
        let (size, shared) = (self.head_dim as usize, self.head_dim as usize * 3 / 4);
        for key in inputs.get_mut(keys).into_iter().flat_map(|k| k.chunks_mut(size)) {
            key[..shared].fill(-1.0);
        }
        for (row, query) in
            inputs.get_mut("q").into_iter().flat_map(|q| q.chunks_mut(size)).enumerate()
        {
            query[..shared * (row % 2)].fill(1.0);
            query.iter_mut().for_each(|value| *value *= 32.0);
        }
    }

    /// The statistics of a query that sees no key are not defined.
    fn has_defined_statistics(&self) -> bool {
        (0..self.batch as usize).all(|sequence| {
            let queries = self.lengths_of(sequence)[0] as usize;
            queries == 0
                || [0, queries - 1].iter().all(|&query| !self.visible(sequence, query).is_empty())
        })
    }

    /// The mask that a run drew, if it is whole and keeps a likely share. Otherwise one of our own,
    /// which is the host's result, and which a faulty run is then found not to match.
    fn likely_mask(&self, inputs: &Tensors) -> Vec<f64> {
        let mut kept: Vec<f64> =
            inputs["kept"].iter().map(|&kept| kept.round().clamp(UNDRAWN, 1.0)).collect();
        let [batch, heads, queries, keys] =
            [self.batch, self.heads, self.seq_len, self.kv_len].map(|size| size as usize);
        let seen = iproduct!(0..batch, 0..heads, 0..queries).enumerate().flat_map(
            |(row, (sequence, _, query))| {
                self.visible(sequence, query).map(move |key| row * keys + key)
            },
        );
        let (count, stayed) =
            seen.clone().fold((0.0, 0.0), |(count, sum), at| (count + 1.0, sum + kept[at]));
        let deviation = (count * self.dropout * (1.0 - self.dropout)).sqrt();
        let is_likely = (stayed - count * (1.0 - self.dropout)).abs() <= 6.0 * deviation + 3.0;
        if !is_likely || seen.clone().any(|at| kept[at] == UNDRAWN) {
            let mut random = ChaCha8Rng::seed_from_u64(inputs["v"].iter().sum::<f64>().to_bits());
            kept.fill_with(|| f64::from(!random.random_bool(self.dropout)));
        }
        kept
    }

    /// The queries of a sequence that see a key.
    fn seeing(&self, sequence: usize) -> Vec<usize> {
        let sees = |&query: &usize| !self.visible(sequence, query).is_empty();
        (0..self.seq_len as usize).filter(sees).collect()
    }

    /// Of those that a mask leaves in play, since the others neither give nor get a gradient.
    fn queries_per_key(&self) -> f64 {
        let unpadded = Attend { lengths: None, ..self.clone() };
        let seeing = unpadded.seeing(0);
        let keys = seeing.first().zip(seeing.last()).map_or(1, |(&first, &last)| {
            unpadded.visible(0, last).end - unpadded.visible(0, first).start
        });
        seeing.len() as f64 / keys as f64
    }

    /// The typical length of a row of weights: 1 where one key has it all, and 1/√n where n share it.
    pub(super) fn concentration(&self, inputs: &Tensors) -> f64 {
        let sample = |turn: usize| {
            let number = turn * (self.batch * self.heads) as usize / 64;
            let seeing = self.seeing(number / self.heads as usize);
            let query = *seeing.get(turn * 27 % 64 * seeing.len() / 64)?;
            let head = self.head(inputs, number, Precision::Reference);
            Some(head.softmax(query..query + 1).weights.mapv(|weight| weight * weight).sum())
                .filter(|&sum| sum > 0.0)
        };
        let squares: Vec<f64> = (0..64).filter_map(sample).collect();
        (squares.iter().sum::<f64>() / squares.len().max(1) as f64).sqrt()
    }
}

impl Workload for Attend {
    fn flags(&self) -> String {
        family::as_flags(self)
    }

    fn json(&self) -> serde_json::Value {
        family::as_json(FAMILY, self)
    }

    fn tensors(&self) -> Vec<TensorDef> {
        let input = |name, storage| TensorDef::input(name, storage, Draw::Normal(1.0), Draw::Signs);
        let output = |name, storage| TensorDef::output(name, storage, self.accuracy());
        let in_f32 = |exactness| Accuracy {
            intermediate_error: APPROXIMATION,
            ..Accuracy::new(self.head_dim, self.dtype, exactness)
        };
        let (is_backward, bias) = (self.op == Pass::Backward, self.scores(self.dtype, 1));
        let slopes = TensorDef::input(
            "slopes",
            Storage::new(DType::F32, Layout::Nchw, &[1, self.heads, 1, 1]),
            Draw::Given(alibi_slopes(self.heads)),
            None,
        );
        let kept =
            TensorDef::input("kept", self.scores(DType::F32, self.batch), Draw::Derived, None);
        let tensors = [
            (true, input("q", self.queries())),
            (true, input("k", self.keys())),
            (true, input("v", self.keys())),
            (self.bias, input("bias", bias.clone())),
            (self.alibi, slopes),
            (self.dropout > 0.0, TensorDef { output: Some(in_f32(Exactness::Always)), ..kept }),
            (true, output("o", self.queries())),
            (
                is_backward && self.has_defined_statistics(),
                TensorDef::output("stats", self.statistics(), in_f32(Exactness::Near)),
            ),
            (is_backward, input("do", self.queries())),
            (is_backward, output("dq", self.queries())),
            (is_backward, output("dk", self.keys())),
            (is_backward, output("dv", self.keys())),
            (is_backward && self.bias, output("dbias", bias)),
        ];
        let used = tensors.into_iter().filter_map(|(is_used, tensor)| is_used.then_some(tensor));
        used.chain(self.length_tensors()).collect()
    }

    /// Two products forward and five backward, over the scores that the mask leaves.
    fn work(&self) -> Work {
        let in_sequence = |sequence| {
            (0..self.seq_len as usize)
                .map(|query| self.visible(sequence, query).len() as f64)
                .sum::<f64>()
        };
        let scores = match self.lengths {
            Some(_) => (0..self.batch as usize).map(in_sequence).sum::<f64>(),
            None => self.batch as f64 * in_sequence(0),
        };
        let products = if self.op == Pass::Backward { 7.0 } else { 2.0 };
        Work::Flops(2.0 * products * scores * (self.heads * self.head_dim) as f64)
    }

    fn share_of_last_graph(&self) -> f64 {
        if self.op == Pass::Backward { 5.0 / 7.0 } else { 1.0 }
    }

    fn compute(&self, inputs: &Tensors, precision: Precision) -> Tensors {
        let kept = (self.dropout > 0.0).then(|| self.likely_mask(inputs));
        let mut outputs = self.attend(inputs, kept.as_deref(), precision);
        outputs.extend(kept.map(|kept| ("kept", kept)));
        outputs
    }

    /// Gradients are differences of larger terms, the more so the sharper the scores are.
    fn scale(&self, inputs: &Tensors, output: &str) -> Scale {
        let size = |name| rms(&inputs[name]);
        let weights = self.concentration(inputs) / (1.0 - self.dropout).sqrt();
        let queries_per_key = ((self.heads / self.kv_heads) as f64 * self.queries_per_key()).sqrt();
        let uncancelled = match output {
            "o" => weights * size("v"),
            "dv" => weights * size("do") * queries_per_key,
            "dq" => weights * size("do") * size("v") * size("k"),
            "dk" => weights * size("do") * size("v") * size("q") * queries_per_key,
            "dbias" => {
                weights
                    * size("do")
                    * size("v")
                    * ((self.head_dim * self.batch) as f64 / self.kv_len as f64).sqrt()
            }
            _ => 1.0,
        };
        // The rounding of o, which is as large as the weights, enters times a single key or query.
        let of_rounding = |name| 3.0 * weights * uncancelled * peak(&inputs[name]) / size(name);
        let peak = match output {
            "dq" => of_rounding("k"),
            "dk" => of_rounding("q"),
            _ => 0.0,
        };
        Scale { uncancelled, peak, slope: 0.0 }
    }

    fn graphs(&self) -> Vec<GraphBuilder> {
        let backward = (self.op == Pass::Backward).then(|| self.backward_graph());
        [self.forward_graph()].into_iter().chain(backward).collect()
    }

    fn device_reference(&self) -> Option<DeviceFormula> {
        let is_plain = self.lengths.is_none() && !self.bias && !self.alibi && self.dropout == 0.0;
        let is_known = is_plain && self.head_dim <= check_kernels::Attention::LARGEST_HEAD.into();
        let seen = (0..self.seq_len as usize).map(|query| self.visible(0, query));
        let attention = check_kernels::Attention {
            element: self.dtype.element().filter(|_| is_known)?,
            sizes: [self.batch, self.heads, self.kv_heads, self.kv_len, self.head_dim]
                .map(|size| size as u32),
            seen: seen.map(|keys| keys.start as u32..keys.end as u32).collect(),
            heads_last: self.layout == Order::Bshd,
        };
        let (names, is_backward) = (
            self.tensors().iter().map(|tensor| tensor.name).collect::<Vec<_>>(),
            self.op == Pass::Backward,
        );
        Some(Box::new(move |kernels, buffer| {
            let d_o = is_backward.then(|| buffer("do")).transpose()?;
            let results = kernels.attend(
                &attention,
                [&buffer("q")?, &buffer("k")?, &buffer("v")?],
                d_o.as_ref(),
            )?;
            let named = ["o", "stats", "dq", "dk", "dv"].into_iter().zip(results);
            Ok(named.filter(|(name, _)| names.contains(name)).collect())
        }))
    }

    fn may_vary(&self) -> bool {
        self.op == Pass::Backward && !self.bias
    }

    fn constants(&self) -> Vec<(&'static str, f64)> {
        vec![("dropout_seed", 1234.0), ("dropout_offset", 8.0)]
    }

    fn derive(&self, inputs: &mut Tensors, is_exact: bool) {
        if is_exact {
            self.sharpen(inputs, "k");
        }
        if self.dropout > 0.0 {
            inputs.insert(
                "kept",
                vec![UNDRAWN; self.scores(DType::F32, self.batch).elements() as usize],
            );
        }
    }

    fn intermediates(&self) -> &'static [&'static str] {
        if self.dropout > 0.0 { &["kept"] } else { &[] }
    }

    /// Each head has its own dk, dv and dbias, until they are summed.
    fn scratch_values(&self) -> u64 {
        let values = self.tensors().into_iter().map(|tensor| match tensor.name {
            "dk" | "dv" => tensor.storage.elements().saturating_mul(self.heads / self.kv_heads),
            "dbias" => tensor.storage.elements().saturating_mul(self.batch),
            _ => tensor.storage.elements().saturating_mul(if self.dropout > 0.0 { 2 } else { 1 }),
        });
        values.fold(self.kv_len * 640 * rayon::current_num_threads() as u64, u64::saturating_add)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn alibis_slopes_are_the_papers_for_any_number_of_heads() {
        let powers = |heads| {
            alibi_slopes(heads)
                .iter()
                .map(|slope| (-slope.log2() * 2.0).round() / 2.0)
                .collect::<Vec<_>>()
        };
        assert_eq!(powers(8), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]);
        assert_eq!(powers(12)[7..], [8.0, 0.5, 1.5, 2.5, 3.5]);
        assert_eq!([powers(1), powers(3)].concat(), [8.0, 4.0, 8.0, 2.0]);
    }
}
