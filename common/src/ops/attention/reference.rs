//! Attention in f64, a band of queries at a time, so that the scores are never all in memory.

use std::ops::Range;

use ndarray::{Array2, ArrayView2, Axis, Slice};
use rayon::prelude::*;

use super::problem::Attend;
use crate::numbers::dtype::DType;
use crate::ops::matrix::{product, rows_of};
use crate::ops::tensor::Tensors;
use crate::ops::workload::Precision;

const BAND: usize = 128;

/// One head of one sequence.
pub(super) struct Head<'a> {
    problem: &'a Attend,
    inputs: &'a Tensors,
    sequence: usize,
    head: usize,
    precision: Precision,
}

/// Softmax's results for some queries, over the keys that any of them sees.
pub(super) struct Band {
    pub weights: Array2<f64>,
    keys: Range<usize>,
    statistics: Vec<f64>,
}

impl Attend {
    /// Heads are counted through the whole batch.
    pub(super) fn head<'a>(
        &'a self,
        inputs: &'a Tensors,
        index: usize,
        precision: Precision,
    ) -> Head<'a> {
        let heads = self.heads as usize;
        Head { problem: self, inputs, sequence: index / heads, head: index % heads, precision }
    }

    /// Every output. Under dropout, `kept` has a 1 for each weight that stays.
    pub(super) fn attend(
        &self,
        inputs: &Tensors,
        kept: Option<&[f64]>,
        precision: Precision,
    ) -> Tensors {
        let (heads, group) = (self.heads as usize, (self.heads / self.kv_heads) as usize);
        let each_head = (0..self.batch as usize * heads).into_par_iter();
        let parts: Vec<_> =
            each_head.map(|index| self.head(inputs, index, precision).run(kept)).collect();
        let mut outputs = Tensors::new();
        for (index, part) in parts.into_iter().enumerate() {
            for (name, values) in part {
                let place = match name {
                    "dk" | "dv" => index / group,
                    "dbias" => index % heads,
                    _ => index,
                };
                let (all, start) = (outputs.entry(name).or_default(), place * values.len());
                all.resize(all.len().max(start + values.len()), 0.0);
                all[start..].iter_mut().zip(&values).for_each(|(sum, value)| *sum += value);
            }
        }
        outputs
    }
}

impl<'a> Head<'a> {
    /// This head's matrix of a tensor with `heads` heads for each sequence.
    fn matrix(&self, name: &str, heads: u64) -> ArrayView2<'a, f64> {
        let (problem, values) = (self.problem, &self.inputs[name]);
        let length = values.len() / (problem.batch * heads) as usize;
        let index = self.sequence * heads as usize + self.head / (problem.heads / heads) as usize;
        rows_of(&values[index * length..][..length], problem.head_dim)
    }

    pub fn softmax(&self, queries: Range<usize>) -> Band {
        let problem = self.problem;
        let seen = |query| problem.visible(self.sequence, query);
        let all_seen = queries.clone().map(seen).filter(|keys| !keys.is_empty());
        let keys = all_seen.reduce(|all, next| all.start..next.end).unwrap_or(0..0);
        let (q, k) = (self.matrix("q", problem.heads), self.matrix("k", problem.kv_heads));
        let mut weights = product(
            q.slice_axis(Axis(0), queries.clone().into()),
            k.slice_axis(Axis(0), keys.clone().into()).t(),
            self.precision,
        );

        let (bias, scale) = (self.inputs.get("bias"), (problem.head_dim as f64).powf(-0.5));
        let slope = self.inputs.get("slopes").map_or(0.0, |slopes| slopes[self.head]);
        let mut statistics = Vec::new();
        for (query, mut row) in queries.zip(weights.rows_mut()) {
            let (seen, first) = (seen(query), (self.head * q.nrows() + query) * k.nrows());
            for (key, score) in keys.clone().zip(&mut row) {
                let added = bias.map_or(0.0, |bias| bias[first + key])
                    + slope * (key as f64 - query as f64);
                *score =
                    if seen.contains(&key) { *score * scale + added } else { f64::NEG_INFINITY };
            }
            let greatest = row.fold(f64::MIN, |greatest, &score| greatest.max(score));
            row.mapv_inplace(|score| (score - greatest).exp());
            let total = row.sum();
            statistics.push(if seen.is_empty() { 0.0 } else { greatest + total.ln() });
            row /= total.max(1.0);
        }
        Band { weights, keys, statistics }
    }

    fn run(&self, kept: Option<&[f64]>) -> Vec<(&'static str, Array2<f64>)> {
        let problem = self.problem;
        let [q, k, v] = [("q", problem.heads), ("k", problem.kv_heads), ("v", problem.kv_heads)]
            .map(|(name, heads)| self.matrix(name, heads));
        let d_o = self.inputs.contains_key("do").then(|| self.matrix("do", problem.heads));
        let zeros =
            |is_used: bool, rows, columns| Array2::zeros((rows * usize::from(is_used), columns));
        let (mut o, mut statistics) =
            (zeros(true, q.nrows(), q.ncols()), zeros(true, q.nrows(), 1));
        let [mut dq, mut dk, mut dv] =
            [q, k, v].map(|of| zeros(d_o.is_some(), of.nrows(), of.ncols()));
        let mut d_bias = zeros(d_o.is_some() && problem.bias, q.nrows(), k.nrows());
        // A GPU rounds each factor of a product to the tensors' type.
        let factor_type =
            if self.precision == Precision::Working { problem.dtype } else { DType::F64 };
        let times = |a: ArrayView2<f64>, b: ArrayView2<f64>| match factor_type {
            DType::F64 => product(a, b, self.precision),
            _ => product(a.mapv(|a| factor_type.round(a)).view(), b, self.precision),
        };

        for start in (0..q.nrows()).step_by(BAND) {
            let queries = start..q.nrows().min(start + BAND);
            let Band { weights, keys, statistics: logarithms } = self.softmax(queries.clone());
            let (rows, columns) = (Slice::from(queries.clone()), Slice::from(keys));
            let stays = kept.map(|kept| {
                let first =
                    (self.sequence * problem.heads as usize + self.head) * q.nrows() + start;
                let drawn = rows_of(kept, problem.kv_len);
                drawn
                    .slice_axis(Axis(0), (first..first + queries.len()).into())
                    .slice_axis(Axis(1), columns)
                    .mapv(|kept| kept / (1.0 - problem.dropout))
            });
            let dropped =
                |values: Array2<f64>| stays.iter().fold(values, |values, stays| values * stays);
            let used = dropped(weights.clone());
            o.slice_axis_mut(Axis(0), rows)
                .assign(&times(used.view(), v.slice_axis(Axis(0), columns)));
            statistics
                .slice_axis_mut(Axis(0), rows)
                .iter_mut()
                .zip(logarithms)
                .for_each(|(to, value)| *to = value);

            let Some(d_o) = d_o.as_ref().map(|d_o| d_o.slice_axis(Axis(0), rows)) else { continue };
            let stored = o.slice_axis(Axis(0), rows).mapv(|o| factor_type.round(o));
            let row_dots = (stored * d_o).sum_axis(Axis(1)).insert_axis(Axis(1));
            let d_scores =
                (dropped(product(d_o, v.slice_axis(Axis(0), columns).t(), self.precision))
                    - row_dots)
                    * weights;
            if problem.bias {
                d_bias
                    .slice_axis_mut(Axis(0), rows)
                    .slice_axis_mut(Axis(1), columns)
                    .assign(&d_scores);
            }
            let d_product = d_scores / (problem.head_dim as f64).sqrt();
            dq.slice_axis_mut(Axis(0), rows)
                .assign(&times(d_product.view(), k.slice_axis(Axis(0), columns)));
            dk.slice_axis_mut(Axis(0), columns)
                .scaled_add(1.0, &times(d_product.t(), q.slice_axis(Axis(0), rows)));
            dv.slice_axis_mut(Axis(0), columns).scaled_add(1.0, &times(used.t(), d_o));
        }
        let all = [
            ("o", o),
            ("stats", statistics),
            ("dq", dq),
            ("dk", dk),
            ("dv", dv),
            ("dbias", d_bias),
        ];
        all.into_iter().filter(|(_, values)| !values.is_empty()).collect()
    }
}
