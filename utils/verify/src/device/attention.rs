//! Attention on the GPU, a band of queries at a time, as products with a softmax between them.

use std::ops::Range;

use cudnn::{DataType, Layout, Result, TensorSpec};
use itertools::Itertools;

use super::{Kernels, THREADS, View, read_words};

/// A narrower band skips more of what a mask hides, and a wider one keeps the GPU busier.
const WIDEST_BAND: u64 = 512;
const MOST_SCORE_BYTES: u64 = 1 << 30;

/// What both passes of attention read.
pub struct Attending<'a> {
    pub qkv: [&'a View; 3],
    pub bias: Option<&'a View>,
    pub slopes: Option<&'a View>,
    pub sinks: Option<&'a View>,
    pub kept: Option<&'a View>,
    /// The keys that each query of each sequence sees.
    pub seen: Vec<Range<usize>>,
    /// The sequences whose results are left undefined.
    pub empty: Vec<usize>,
    pub scale: f64,
    /// 0 for none.
    pub cap: f64,
    pub dropout: f64,
}

impl Attending<'_> {
    /// The keys that any of these queries sees, in any sequence. There is at least one.
    fn keys_of(&self, band: &Range<u64>) -> Range<u64> {
        let sequences = self.seen.chunks(self.qkv[0].spec.dims()[2] as usize);
        let seen = sequences.flat_map(|all| &all[band.start as usize..band.end as usize]);
        let ends = seen.filter(|keys| !keys.is_empty()).flat_map(|keys| [keys.start, keys.end]);
        ends.minmax().into_option().map_or(0..1, |(first, end)| first as u64..end as u64)
    }
}

impl Kernels {
    /// Gives those that are `wanted` of o, the statistics, and with a `d_o` dq, dk, dv, dbias and dsinks.
    /// With them comes the largest weight, or with a `d_o` the largest gradient of q·kᵀ.
    pub fn attend(
        &self,
        call: &Attending,
        d_o: Option<&View>,
        wanted: [Option<&TensorSpec>; 7],
    ) -> Result<(Vec<View>, f64)> {
        let results = wanted.iter().map(|spec| spec.map(|spec| self.zeros(spec)).transpose());
        let results: Vec<_> = results.try_collect()?;
        let [o, statistics, dq, dk, dv, d_bias, d_sinks] =
            std::array::from_fn(|at| results[at].as_ref());
        let [q, k, v] = call.qkv;
        let [batch, heads, queries] = [0, 1, 2].map(|axis| q.spec.dims()[axis]);
        let seen = call.seen.iter().flat_map(|keys| [keys.start as u64, keys.end as u64]);
        let (seen, peak) = (self.words(seen)?, self.words([0])?);
        let room = MOST_SCORE_BYTES.min(self.gpu.free_memory()? / 8);
        let height = (room / (8 * batch * heads * k.spec.dims()[2])).clamp(1, WIDEST_BAND);

        for first in (0..queries).step_by(height as usize) {
            let rows = &(first..queries.min(first + height));
            let keys = &call.keys_of(rows);
            let dims = [batch, heads, rows.end - first, keys.end - keys.start];
            let scores = TensorSpec::new(DataType::F64, &dims, Layout::ChannelsFirst);
            let against = |asking: &View, asked: &View| {
                self.multiply([&asking.part(2, rows)?, &asked.part(2, keys)?.transposed()], &scores)
            };
            let (used, d_product) = (against(q, k)?, d_o.map(|d_o| against(d_o, v)).transpose()?);
            let Attending { bias, slopes, sinks, kept, scale, cap, dropout, .. } = *call;
            let (first, second) = (Some(&used), d_product.as_ref());
            let views = [first, second, bias, slopes, sinks, kept, statistics, d_bias, d_sinks];
            let rest = [[scale, cap, dropout].map(f64::to_bits), [queries, rows.start, keys.start]];
            let arguments = [(&seen).into(), (&peak).into()];
            self.launch("softmax", THREADS, &views, &rest.concat(), &arguments)?;

            let by_query = [(o, first, Some(v)), (dq, second, Some(k))];
            for (sum, weights, values) in by_query.into_iter().filter_map(all_three) {
                self.add_product([weights, &values.part(2, keys)?], &sum.part(2, rows)?)?;
            }
            let by_key = [(dv, first, d_o), (dk, second, Some(q))];
            for (sum, weights, values) in by_key.into_iter().filter_map(all_three) {
                let factors = [&weights.transposed(), &values.part(2, rows)?];
                self.add_product(factors, &sum.part(2, keys)?)?;
            }
        }
        for (result, &at) in [o, dq, dk, dv].into_iter().flatten().cartesian_product(&call.empty) {
            let part = result.part(0, &(at as u64..at as u64 + 1))?;
            self.launch("undefine", THREADS, &[Some(&part)], &[], &[part.spec.elements().into()])?;
        }
        Ok((results.into_iter().flatten().collect(), f64::from_bits(read_words(&peak)?[0])))
    }
}

fn all_three<T>((a, b, c): (Option<T>, Option<T>, Option<T>)) -> Option<(T, T, T)> {
    Some((a?, b?, c?))
}
