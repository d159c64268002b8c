//! Attention on the host, a band of queries at a time, so that the scores are never all in memory.

use std::ops::Range;

use cudnn::{DataType, Result};
use ndarray::{Array2, ArrayView2, ArrayView4, Axis, CowArray, Ix2, Slice};
use rayon::prelude::*;

use super::shape::{Shape, ports};
use crate::accuracy::Precision;
use crate::formulas::formula::Operands;
use crate::formulas::products::product;
use crate::summary::UNDEFINED;

const BAND: usize = 128;

/// The inputs by port, each with four axes.
pub struct Heads<'a> {
    pub shape: Shape,
    tensors: Vec<Option<ArrayView4<'a, f64>>>,
    precision: Precision,
    /// A GPU rounds each factor of a product to the tensors' type.
    factors: DataType,
}

/// Softmax's results for some queries, over the keys that any of them sees.
pub struct Band {
    pub weights: Array2<f64>,
    /// Those of the change of the scores, if there is one.
    slopes: Option<Array2<f64>>,
    keys: Range<usize>,
    statistics: Vec<f64>,
}

impl<'a> Heads<'a> {
    /// Under dropout, `kept` has a 1 for each weight that stays.
    pub fn new(shape: Shape, at: &'a Operands, kept: Option<&'a [f64]>) -> Result<Self> {
        let array = |dims: [usize; 4], values| ArrayView4::from_shape(dims, values).ok();
        let mut tensors = vec![None; ports::KEPT + 1];
        for port in [
            ports::Q,
            ports::K,
            ports::V,
            ports::BIAS,
            ports::SLOPES,
            ports::SINKS,
            ports::PAGES,
            ports::PAGES + 1,
            ports::D_O,
        ] {
            let dims = || std::array::from_fn(|axis| at.value(port).spec.dims()[axis] as usize);
            tensors[port] = at.optional(port)?.and_then(|values| array(dims(), values));
        }
        tensors[ports::KEPT] = kept
            .and_then(|kept| array([shape.batch, shape.heads, shape.queries, shape.keys], kept));
        let factors = if at.precision == Precision::Working {
            at.value(ports::Q).spec.dtype()
        } else {
            DataType::F64
        };
        Ok(Heads { shape, tensors, precision: at.precision, factors })
    }

    /// Which of a tensor's matrices serves a head. Heads are counted through the whole batch.
    fn place(&self, tensor: &ArrayView4<f64>, head: usize) -> [usize; 2] {
        let (heads, (sequences, own, ..)) = (self.shape.heads, tensor.dim());
        [head / heads % sequences, head % heads / (heads / own)]
    }

    fn matrix(&self, port: usize, head: usize) -> Option<ArrayView2<'a, f64>> {
        let tensor = self.tensors[port]?;
        let [sequence, own] = self.place(&tensor, head);
        Some(tensor.index_axis_move(Axis(0), sequence).index_axis_move(Axis(0), own))
    }

    /// A head's q, k and v, gathered from any pages.
    fn operands(&self, head: usize) -> [CowArray<'a, f64, Ix2>; 3] {
        [ports::Q, ports::K, ports::V].map(|port| {
            let table =
                port.checked_sub(ports::K).and_then(|side| self.matrix(ports::PAGES + side, head));
            match table.zip(self.tensors[port]) {
                Some((table, cache)) => {
                    let (own, (.., size, width)) = (self.place(&cache, head)[1], cache.dim());
                    let element = |(key, at): (usize, usize)| {
                        cache[[table[[key / size, 0]] as usize, own, key % size, at]]
                    };
                    Array2::from_shape_fn((self.shape.keys, width), element).into()
                }
                None => self.matrix(port, head).expect("attention has q, k and v").into(),
            }
        })
    }

    /// The weights of one query.
    pub fn row(&self, head: usize, query: usize) -> Array2<f64> {
        let [q, k, _] = self.operands(head);
        self.softmax(head, q.view(), k.view(), query..query + 1).weights
    }

    fn softmax(
        &self,
        head: usize,
        q: ArrayView2<f64>,
        k: ArrayView2<f64>,
        queries: Range<usize>,
    ) -> Band {
        let seen = |query| self.shape.visible(head / self.shape.heads, query);
        let all_seen = queries.clone().map(seen).filter(|keys| !keys.is_empty());
        let keys = all_seen.reduce(|all, next| all.start..next.end).unwrap_or(0..0);
        let (q, k) = (
            q.slice_axis(Axis(0), queries.clone().into()),
            k.slice_axis(Axis(0), keys.clone().into()),
        );
        let mut weights = product(q, k.t(), self.precision);
        let (bias, slope) = (
            self.matrix(ports::BIAS, head),
            self.matrix(ports::SLOPES, head).map_or(0.0, |slope| slope[[0, 0]]),
        );
        let bias =
            bias.as_ref().and_then(|bias| bias.broadcast((self.shape.queries, self.shape.keys)));
        let (Shape { change, heads, scale, .. }, mut statistics) = (&self.shape, Vec::new());
        let position = |query, key| [head / heads, head % heads, query, key];
        let slopes = (change.is_any() && self.shape.is_backward).then(|| {
            let slope = |at @ (row, column)| {
                change
                    .slope(weights[at] * scale, position(queries.start + row, keys.start + column))
            };
            Array2::from_shape_fn(weights.dim(), slope)
        });
        let sink = self.sink(head);
        for (query, mut row) in queries.zip(weights.rows_mut()) {
            let seen = seen(query);
            for (key, score) in keys.clone().zip(&mut row) {
                let added = bias.map_or(0.0, |bias| bias[[query, key]])
                    + slope * (key as f64 - query as f64);
                *score = if seen.contains(&key) {
                    change.of(*score * scale, position(query, key)) + added
                } else {
                    f64::NEG_INFINITY
                };
            }
            let greatest = row.fold(sink.max(f64::MIN), |greatest, &score| greatest.max(score));
            row.mapv_inplace(|score| (score - greatest).exp());
            let total = row.sum() + (sink - greatest).exp();
            statistics.push(if seen.is_empty() { UNDEFINED } else { greatest + total.ln() });
            row /= total.max(1.0);
        }
        Band { weights, slopes, keys, statistics }
    }

    /// With none, it is as if one had no weight.
    fn sink(&self, head: usize) -> f64 {
        self.matrix(ports::SINKS, head).map_or(f64::NEG_INFINITY, |sink| sink[[0, 0]])
    }

    /// o and the statistics, and with a dO also dq, dk, dv, dbias and dsinks. The last ones may be empty.
    ///
    /// With them comes the largest weight, or with a dO the largest gradient of q·kᵀ.
    pub fn attend(&self) -> ([Vec<f64>; 7], f64) {
        let parts: Vec<_> = (0..self.shape.batch * self.shape.heads)
            .into_par_iter()
            .map(|head| self.one(head))
            .collect();
        let mut results: [Vec<f64>; 7] = Default::default();
        let peak = parts.iter().fold(0.0, |peak, part| part.1.max(peak));
        let like = [ports::Q, ports::Q, ports::Q, ports::K, ports::V, ports::BIAS, ports::SINKS]
            .map(|port| self.tensors[port]);
        for (head, (part, _)) in parts.into_iter().enumerate() {
            for ((all, values), like) in results.iter_mut().zip(part).zip(like) {
                let Some(like) = like.filter(|_| !values.is_empty()) else { continue };
                let ([sequence, own], (sequences, heads, ..)) =
                    (self.place(&like, head), like.dim());
                all.resize(sequences * heads * values.len(), 0.0);
                let ours = &mut all[(sequence * heads + own) * values.len()..][..values.len()];
                // A mark is copied, since a sum need not keep its bits.
                let add = |(sum, &value): (&mut f64, &f64)| {
                    *sum = if value.is_nan() { value } else { *sum + value }
                };
                ours.iter_mut().zip(&values).for_each(add);
            }
        }
        (results, peak)
    }

    fn one(&self, head: usize) -> ([Array2<f64>; 7], f64) {
        let (shape, [q, k, v], d_o) =
            (&self.shape, self.operands(head), self.matrix(ports::D_O, head));
        let (q, k, v) = (q.view(), k.view(), v.view());
        let start = if shape.is_empty(head / shape.heads) { UNDEFINED } else { 0.0 };
        let gradient = |(rows, columns), start| {
            Array2::from_elem((rows * usize::from(d_o.is_some()), columns), start)
        };
        let (mut o, mut statistics) = (
            Array2::from_elem((q.nrows(), v.ncols()), start),
            Array2::from_elem((q.nrows(), 1), start),
        );
        let [mut dq, mut dk, mut dv] = [q, k, v].map(|of| gradient(of.dim(), start));
        let mut d_bias =
            gradient(self.matrix(ports::BIAS, head).map_or((0, 0), |bias| bias.dim()), 0.0);
        let (mut d_sink, mut peak) = (gradient((1, 1), 0.0), 0.0);
        let times = |a: ArrayView2<f64>, b: ArrayView2<f64>| match self.factors {
            DataType::F64 => product(a, b, self.precision),
            // FP8's scales keep these in its range, and the host leaves that rounding out.
            narrow if narrow.bytes() == 1 => product(a, b, self.precision),
            narrow => product(a.mapv(|a| narrow.round(a)).view(), b, self.precision),
        };

        for first in (0..q.nrows()).step_by(BAND).filter(|_| start == 0.0) {
            let queries = first..q.nrows().min(first + BAND);
            let Band { weights, slopes, keys, statistics: logarithms } =
                self.softmax(head, q, k, queries.clone());
            let (rows, columns) = (Slice::from(queries.clone()), Slice::from(keys.clone()));
            let stays = self.matrix(ports::KEPT, head).map(|kept| {
                kept.slice_axis(Axis(0), rows)
                    .slice_axis(Axis(1), columns)
                    .mapv(|kept| f64::from(kept == 1.0) / (1.0 - shape.dropout))
            });
            let dropped =
                |values: Array2<f64>| stays.iter().fold(values, |values, stays| values * stays);
            let (used, [k, v]) =
                (dropped(weights.clone()), [k, v].map(|all| all.slice_axis_move(Axis(0), columns)));
            o.slice_axis_mut(Axis(0), rows).assign(&times(used.view(), v));
            statistics
                .slice_axis_mut(Axis(0), rows)
                .iter_mut()
                .zip(logarithms.iter().copied())
                .for_each(|(to, value)| *to = value);

            let mut note_peak = |values: &Array2<f64>| {
                peak = values.fold(peak, |peak: f64, value| peak.max(value.abs()))
            };
            let Some(d_o) = d_o.map(|d_o| d_o.slice_axis_move(Axis(0), rows)) else {
                note_peak(&used);
                continue;
            };
            let stored = o.slice_axis(Axis(0), rows).mapv(|o| self.factors.round(o));
            let row_dots = (stored * d_o).sum_axis(Axis(1)).insert_axis(Axis(1));
            let seeing =
                row_dots.iter().zip(&logarithms).filter(|(_, logarithm)| logarithm.is_finite());
            d_sink -= seeing
                .map(|(dot, logarithm)| dot * (self.sink(head) - logarithm).exp())
                .sum::<f64>();
            let d_scores = (dropped(product(d_o, v.t(), self.precision)) - row_dots) * weights;
            if let (height @ 1.., width) = d_bias.dim() {
                for ((row, column), value) in d_scores.indexed_iter() {
                    d_bias[[(first + row) % height, (keys.start + column) % width]] += value;
                }
            }
            let d_product = slopes.iter().fold(d_scores * shape.scale, |d, slopes| d * slopes);
            note_peak(&d_product);
            dq.slice_axis_mut(Axis(0), rows).assign(&times(d_product.view(), k));
            dk.slice_axis_mut(Axis(0), columns)
                .scaled_add(1.0, &times(d_product.t(), q.slice_axis(Axis(0), rows)));
            dv.slice_axis_mut(Axis(0), columns).scaled_add(1.0, &times(used.t(), d_o));
        }
        ([o, statistics, dq, dk, dv, d_bias, d_sink], peak)
    }
}
