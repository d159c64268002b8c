//! o = softmax(q·kᵀ·scale)·v and its gradients: their inputs, and how right they can be.

mod change;
mod fp8;
mod heads;
mod shape;

use cudnn::{Attention, Result, Step, TensorInfo};
use itertools::iproduct;

use self::fp8::Scales;
use self::heads::Heads;
use self::shape::Shape;
pub use self::shape::ports;
use super::formula::{Formula, Operands, Sources, input};
use super::random;
use crate::accuracy::{APPROXIMATION, Accuracy, Exactness, Scale};
use crate::device::{Attending, Kernels, View};
use crate::draw::{Draw, Draws};
use crate::storage::Storage;

/// The relative error of the tanh that a GPU has as an instruction.
const FAST_TANH: f64 = 1.0 / 2048.0;

pub struct Attend<'a> {
    step: &'a Step,
    options: &'a Attention,
    shape: Shape,
}

impl<'a> Attend<'a> {
    pub fn new(step: &'a Step, options: &'a Attention) -> Self {
        Attend { step, options, shape: Shape::new(step, options) }
    }

    fn head_dim(&self) -> u64 {
        input(self.step, ports::Q).spec.dims()[3]
    }

    fn is_fp8(&self) -> bool {
        self.step.inputs[ports::SCALES].is_some()
    }

    /// Of o, the statistics, dq, dk, dv, dbias and dsinks, whether each is one of its results.
    fn gives(&self) -> [bool; 7] {
        let Attention { saves_statistics, sinks, .. } = self.options;
        match self.shape.is_backward {
            true => [
                false,
                false,
                true,
                true,
                true,
                self.options.learned_bias().is_some(),
                sinks.is_some(),
            ],
            false => [true, *saves_statistics, false, false, false, false, false],
        }
    }

    fn given<T>(&self, all: [T; 7]) -> Vec<T> {
        all.into_iter().zip(self.gives()).filter_map(|(one, gives)| gives.then_some(one)).collect()
    }

    /// How many largest magnitudes follow those.
    fn peaks(&self) -> usize {
        usize::from(self.is_fp8()) * if self.shape.is_backward { 4 } else { 2 }
    }

    fn shape(&self, at: &Operands) -> Result<Shape> {
        let lengths = at.optional(ports::LENGTHS)?.zip(at.optional(ports::LENGTHS + 1)?);
        let lengths = lengths.map(|(queries, keys)| {
            queries.iter().zip(keys).map(|(&a, &b)| [a as usize, b as usize]).collect()
        });
        let mut shape = self.shape.clone();
        shape.lengths = lengths;
        shape.scale *= Scales::new(at)?.of("descale_q descale_k");
        Ok(shape)
    }

    /// The mask of a forward pass with dropout.
    fn kept(&self, shape: &Shape, at: &Operands) -> Result<Option<Vec<f64>>> {
        let Some(mask) = self.random_result() else { return Ok(None) };
        let rows = iproduct!(0..shape.batch, 0..shape.heads, 0..shape.queries).enumerate();
        let seen = rows.flat_map(|(row, (sequence, _, query))| {
            shape.visible(sequence, query).map(move |key| row * shape.keys + key)
        });
        let seed = at.value(ports::V).summary()?.norm.to_bits();
        // cuDNN gives four queries one mask, which is the defect attention-dropout-shared-masks.
        let chance = [1.0 - shape.dropout, 4.0];
        random::likely_mask(at, mask.spec.elements(), seen, chance, seed).map(Some)
    }

    /// Makes scores from signs so sharp that a few keys take all the weight, and one key too many or
    /// too few changes a row beyond doubt. For every other query they are also far below zero.
    fn sharpened(&self, at: &Operands) -> Result<[Vec<f64>; 2]> {
        let (size, shared) = (self.head_dim() as usize, self.head_dim() as usize * 3 / 4);
        let (mut q, mut k) = (at.host(ports::Q)?.to_vec(), at.host(ports::K)?.to_vec());
        if self.shape.change.is_any() {
            // A GPU's tanh is good to a share of its result, which would show in far larger scores.
            return Ok([q.iter().map(|value| 4.0 * value).collect(), k]);
        }
        k.chunks_mut(size).for_each(|key| key[..shared].fill(-1.0));
        for (row, query) in q.chunks_mut(size).enumerate() {
            query[..shared * (row % 2)].fill(1.0);
            query.iter_mut().for_each(|value| *value = value.signum() * 32.0);
        }
        Ok([q, k])
    }
}

/// The typical length of a row of weights: 1 where one key has it all, and 1/√n where n share it.
fn concentration(heads: &Heads) -> f64 {
    let sample = |turn: usize| {
        let head = turn * heads.shape.batch * heads.shape.heads / 64;
        let seeing = heads.shape.seeing(head / heads.shape.heads);
        let query = *seeing.get(turn * 27 % 64 * seeing.len() / 64)?;
        Some(heads.row(head, query).mapv(|weight| weight * weight).sum()).filter(|&sum| sum > 0.0)
    };
    let squares: Vec<f64> = (0..64).filter_map(sample).collect();
    (squares.iter().sum::<f64>() / squares.len().max(1) as f64).sqrt()
}

impl Formula for Attend<'_> {
    fn draws(&self, port: usize, sources: &Sources) -> Result<Draws> {
        let (dims, Shape { batch, queries, keys, .. }) = (&sources.dims[port], &self.shape);
        let uneven = |longest: &usize| {
            Draws::given(
                (0..*batch).map(|sequence| (longest - longest * sequence / (2 * batch)) as f64),
            )
        };
        Ok(match port {
            ports::LENGTHS => uneven(queries),
            _ if port == ports::LENGTHS + 1 => uneven(keys),
            ports::SLOPES => Draws::new(Draw::Positive(0.125), None),
            ports::SEED => Draws::given([1234.0]),
            ports::OFFSET => Draws::given([8.0]),
            ports::SINKS => Draws::new(Draw::Positive((*keys as f64).ln() + 1.0), None),
            ports::SCALES..ports::O => Draws::given([fp8::USUAL[port - ports::SCALES]]),
            ports::PAGES..ports::SINKS => {
                let pages = sources.dims[ports::K][0];
                Draws::given((0..dims[0] * dims[2]).map(|entry| (pages - 1 - entry % pages) as f64))
            }
            ports::O | ports::STATISTICS => Draws::new(Draw::Derived, None),
            _ => Draws::new(Draw::Normal(1.0), Draw::Signs),
        })
    }

    fn accuracies(&self, _: &[Accuracy]) -> Result<Vec<Option<Accuracy>>> {
        let (dtype, inputs) = (input(self.step, ports::Q).spec.dtype(), &self.step.inputs);
        require!(
            self.options.dropout.is_none()
                || self.random_result().is_some()
                || inputs.len() > ports::KEPT,
            "dropout can be checked only with its mask: set `shows_mask`, and check a backward graph after its forward one"
        );
        // The weights, and in the backward pass their gradients and o too, are rounded on the way.
        let of_change = if self.shape.change.is_any() { 4.0 * FAST_TANH } else { 0.0 };
        let intermediate_error = 1.5 * dtype.roundoff() + of_change;
        // A whole row shares each of those roundings.
        let erring_together = self.head_dim();
        let usual = Some(Accuracy {
            intermediate_error,
            erring_together,
            // The gradients cancel against o, whose rounding is one error for a few rows, or beside a sink.
            may_drift: self.shape.is_backward
                && (self.options.sinks.is_some() || self.shape.queries < 4),
            ..Accuracy::new(self.shape.keys as u64, dtype, Exactness::Near)
        });
        // FP8's tensor cores keep fewer bits of a sum than f32 has.
        let of_sums = if self.is_fp8() { FAST_TANH } else { 0.0 };
        let statistics = Some(Accuracy {
            intermediate_error: APPROXIMATION + of_change + of_sums,
            ..Accuracy::new(self.head_dim(), dtype, Exactness::Near)
        });
        let peak = usual.map(|usual| Accuracy { exactness: Exactness::Never, ..usual });
        let kept = self.random_result().map(random::accuracy_of).transpose()?;
        let results = self.given([usual, statistics, usual, usual, usual, usual, usual]);
        Ok(results.into_iter().chain(vec![peak; self.peaks()]).chain(kept).collect())
    }

    fn compute(&self, at: &Operands) -> Result<Vec<Vec<f64>>> {
        let shape = self.shape(at)?;
        let kept = self.kept(&shape, at)?;
        let (all, peak) =
            Heads::new(shape, at, at.optional(ports::KEPT)?.or(kept.as_deref()))?.attend();
        let mut results = self.given(all);
        if self.is_fp8() {
            Scales::new(at)?.apply(self.shape.is_backward, &mut results, peak);
        }
        Ok(results.into_iter().chain(kept).collect())
    }

    fn compute_on_gpu(&self, at: &Operands, kernels: &Kernels) -> Result<Option<Vec<View>>> {
        if self.options.pages.is_some() || self.shape.change.is_the_callers() {
            return Ok(None);
        }
        let (shape, outputs) = (self.shape(at)?, &self.step.outputs);
        let kept = self.kept(&shape, at)?.zip(self.random_result());
        let kept =
            kept.map(|(values, mask)| kernels.upload(&mask.spec, &values.into())).transpose()?;
        let optional = |port| at.get(port).map(|value| value.on_gpu(kernels)).transpose();
        let seen = iproduct!(0..shape.batch, 0..shape.queries);
        let call = Attending {
            qkv: [
                at.value(ports::Q).on_gpu(kernels)?,
                at.value(ports::K).on_gpu(kernels)?,
                at.value(ports::V).on_gpu(kernels)?,
            ],
            bias: optional(ports::BIAS)?,
            slopes: optional(ports::SLOPES)?,
            sinks: optional(ports::SINKS)?,
            kept: optional(ports::KEPT)?.or(kept.as_ref()),
            seen: seen.map(|(sequence, query)| shape.visible(sequence, query)).collect(),
            empty: (0..shape.batch).filter(|&sequence| shape.is_empty(sequence)).collect(),
            scale: shape.scale,
            cap: shape.change.cap.unwrap_or(0.0),
            dropout: shape.dropout,
        };
        let mut specs = outputs.iter().map(|result| &result.spec);
        let wanted = self.gives().map(|gives| gives.then(|| specs.next()).flatten());
        let (mut results, peak) = kernels.attend(&call, optional(ports::D_O)?, wanted)?;
        if self.is_fp8() {
            let read = |view: &View| {
                Ok(Storage::from(view.spec.clone()).unpack(view.buffer.read()?).to_vec())
            };
            let mut values = results.iter().map(read).collect::<Result<_>>()?;
            Scales::new(at)?.apply(self.shape.is_backward, &mut values, peak);
            let upload = |(result, values): (&TensorInfo, Vec<f64>)| {
                kernels.upload(&result.spec, &values.into())
            };
            results = outputs.iter().zip(values).map(upload).collect::<Result<_>>()?;
        }
        Ok(Some(results.into_iter().chain(kept).collect()))
    }

    /// Gradients are differences of larger terms, the more so the sharper the scores are.
    fn scales(&self, at: &Operands) -> Result<Vec<Scale>> {
        let (shape, size) = (self.shape(at)?, |port| at.value(port).size());
        let sharing = shape.queries_per_key().sqrt();
        let weights =
            concentration(&Heads::new(shape, at, None)?) / (1.0 - self.shape.dropout).sqrt();
        let plain = |uncancelled| Scale { uncancelled, ..Scale::default() };
        let stored = Scales::new(at)?
            .factors(self.shape.is_backward)
            .into_iter()
            .map(|[real, stored]| (real * stored).abs());
        let stored: Vec<f64> = stored.collect();
        if !self.shape.is_backward {
            let scales = [plain(stored[0] * weights * size(ports::V)?), plain(1.0)];
            return Ok(scales[..1 + usize::from(self.options.saves_statistics)].into());
        }
        // Sharp scores leave most rows to a sink, so a sample misses the few that count.
        let is_uneven = at.are_exact && self.options.sinks.is_some();
        let weights = if is_uneven { weights.max(0.5) } else { weights };
        // dO·v sums over a value's elements, and the scores' scale undoes only a key's.
        let longer = (at.value(ports::V).spec.dims()[3] as f64 / self.head_dim() as f64).max(1.0);
        let of_scores = weights * size(ports::D_O)? * size(ports::V)? * longer.sqrt();
        // In f16 the scores' gradients may be so small that they are rounded to its least step.
        let dtype = at.value(ports::Q).spec.dtype();
        let least_normal = dtype.least_positive() / dtype.roundoff();
        let of_scores = if self.is_fp8() { of_scores } else { of_scores.max(least_normal) };
        // The rounding of o, which is as large as the weights, enters times a single key or query.
        let times = |port, terms: f64| -> Result<Scale> {
            Ok(Scale {
                peak: 3.0 * weights * terms * at.value(port).summary()?.peak(),
                ..plain(terms * size(port)?)
            })
        };
        let Shape { batch, heads, queries, keys, .. } = self.shape;
        let (rows, dot) = ((batch * queries) as f64, (self.head_dim() as f64).sqrt());
        let in_bias = at.get(ports::BIAS).map_or(1, |bias| bias.spec.elements()) as f64;
        // A bias's element sums the gradients of all the scores that share it.
        let of_bias = of_scores * dot * (rows * (heads * keys) as f64 / in_bias).sqrt();
        // Where a sink takes nearly all the weight, o is rounded to the type's least step.
        let of_dots = of_scores.max(size(ports::D_O)? * least_normal);
        Ok(self.given([
            Scale::default(),
            Scale::default(),
            times(ports::K, stored[0] * of_scores)?,
            times(ports::Q, stored[1] * of_scores * sharing)?,
            plain(stored[2] * weights * size(ports::D_O)? * sharing),
            // A mask may leave a few keys all the weight.
            Scale { peak: 3.0 * weights * of_bias, ..plain(of_bias / (keys as f64).sqrt()) },
            // Each row may add all of its Σ dO·O.
            plain(of_dots * dot * rows.sqrt()),
        ]))
    }

    fn products(&self) -> f64 {
        let Shape { batch, heads, queries, keys, is_backward, .. } = self.shape;
        let scores: f64 = [batch, heads, queries, keys].map(|size| size as f64).iter().product();
        scores * self.head_dim() as f64 * if is_backward { 7.0 } else { 2.0 }
    }

    /// Each head has its own dk, dv and dbias until they are summed, and each thread a band of scores.
    fn scratch_values(&self) -> u64 {
        let Shape { batch, heads, queries, keys, is_backward, .. } = self.shape;
        let of_key = if is_backward {
            2 * self.head_dim() + self.options.bias.map_or(0, |_| queries as u64)
        } else {
            0
        };
        (((batch * heads) as u64)
            .saturating_mul(of_key)
            .saturating_add(640 * rayon::current_num_threads() as u64))
        .saturating_mul(keys as u64)
    }

    fn is_saved(&self, port: usize) -> bool {
        matches!(port, ports::O | ports::STATISTICS | ports::KEPT)
    }

    fn random_result(&self) -> Option<&TensorInfo> {
        let shows_mask = self.options.dropout.is_some_and(|dropout| dropout.shows_mask);
        self.step.outputs.last().filter(|_| shows_mask && !self.shape.is_backward)
    }

    fn derive(&self, drawn: &dyn Fn() -> Operands) -> Result<Vec<(usize, Vec<f64>)>> {
        let (mut derived, mut at) = (Vec::new(), drawn());
        if at.values[..=ports::V].iter().any(Option::is_none) {
            return Ok(derived);
        }
        if at.are_exact {
            for (port, values) in [ports::Q, ports::K].into_iter().zip(self.sharpened(&at)?) {
                at.values[port] = Some(crate::value::Value::new(
                    &at.value(port).spec,
                    Some(values.clone().into()),
                    None,
                ));
                derived.push((port, values));
            }
        }
        if self.shape.is_backward {
            let ([mut o, statistics, ..], _) = Heads::new(self.shape(&at)?, &at, None)?.attend();
            let scales = Scales::new(&at)?;
            let factor = scales.of("descale_v") / scales.of("descale_o");
            o.iter_mut().filter(|value| !value.is_nan()).for_each(|value| *value *= factor);
            derived.extend([(ports::O, o), (ports::STATISTICS, statistics)]);
        }
        Ok(derived)
    }
}
