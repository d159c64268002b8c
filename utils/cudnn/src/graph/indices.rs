//! The tensors whose values steer a kernel's addresses, and the values that are safe in them.

use itertools::Itertools;

use super::builder::GraphBuilder;
use super::op::Op;
use super::tensor::TensorInfo;
use crate::Result;
use crate::error::require;

/// What one use of a tensor of indices asks of it.
pub(crate) enum Steering<'graph> {
    /// Each is a length of up to so many.
    Lengths(u64),
    /// Each names one of so many pages.
    Pages(u64),
    /// Each is the first of an expert's rows, among so many.
    Starts(u64),
    /// Each says where an entry of this ragged tensor starts, and the last where they end.
    Offsets(&'graph TensorInfo),
}

impl GraphBuilder {
    /// Whether a tensor's values steer addresses, as lengths, offsets and page tables do.
    pub fn steers(&self, tensor: &TensorInfo) -> bool {
        !self.steering(tensor.uid).is_empty()
    }

    /// Refuses values of such a tensor with which a kernel could leave its memory.
    pub fn test_indices(&self, tensor: &TensorInfo, values: &[i32]) -> Result<()> {
        let (name, count) = (&tensor.name, tensor.spec.dims().iter().product::<u64>());
        require!(values.len() as u64 >= count, "{name} has {count} values, not {}", values.len());
        self.steering(tensor.uid).iter().try_for_each(|steering| steering.check(name, values))
    }

    /// The uses of a tensor as lengths, as a page table or as offsets.
    pub(crate) fn steering(&self, uid: i64) -> Vec<Steering<'_>> {
        let ragged = self.tensors.iter().filter(|tensor| tensor.offsets == Some(uid as usize - 1));
        let mut uses = ragged.map(Steering::Offsets).collect_vec();
        for node in &self.nodes {
            if let (Some(Op::GroupedMatmul), [Some(tokens), _, Some(starts)]) =
                (node.operation.described(), &node.inputs[..])
                && *starts == uid as usize - 1
            {
                uses.push(Steering::Starts(self.tensors[*tokens].spec.dims()[1]));
            }
        }
        for call in &self.attentions {
            let lengths = self.longest(call).map(Steering::Lengths);
            let pages = [1, 2].map(|at| Steering::Pages(self.info(call.qkv[at]).spec.dims()[0]));
            let all = (call.options.lengths.into_iter().flatten().zip(lengths))
                .chain(call.options.pages.into_iter().flatten().zip(pages));
            uses.extend(all.filter(|(tensor, _)| tensor.uid == uid).map(|(_, steering)| steering));
        }
        uses
    }

    /// The bytes of a ragged tensor that a kernel touches, if `values` has the offsets and lengths
    /// of every pass that uses it.
    pub(crate) fn ragged_bytes<'a>(
        &self,
        tensor: &TensorInfo,
        values: impl Fn(i64) -> Option<&'a [i32]>,
    ) -> Option<u64> {
        let (offsets, spec) = (values(tensor.offsets()?)?, &tensor.spec);
        let is_ours = |(other, _): &(usize, usize)| *other as i64 + 1 == tensor.uid;
        let mut ends = Vec::new();
        for call in &self.attentions {
            let read = call
                .qkv
                .into_iter()
                .zip([0, 1, 1])
                .chain(call.saved.into_iter().flatten().zip([0; 3]));
            let written = call.results.clone().zip(if call.saved.is_some() {
                vec![0, 1, 1]
            } else {
                vec![0, 0]
            });
            for (_, side) in
                read.map(|(tensor, side)| (tensor.place(), side)).chain(written).filter(is_ours)
            {
                let lengths = values(call.options.lengths?[side].uid)?;
                let token = 1 + [1, 3]
                    .map(|axis| (spec.dims()[axis] - 1) * spec.strides()[axis])
                    .iter()
                    .sum::<u64>();
                let end = |(&start, &length): (&i32, &i32)| {
                    let rest = u64::try_from(length).ok()?.checked_sub(1).map_or(0, |rows| {
                        rows.saturating_mul(spec.strides()[2]).saturating_add(token)
                    });
                    Some(u64::try_from(start).ok()?.saturating_add(rest))
                };
                ends.extend(offsets.iter().zip(lengths).map(end).collect::<Option<Vec<_>>>()?);
            }
        }
        Some(ends.into_iter().max()?.saturating_mul(spec.dtype().bytes()))
    }
}

impl Steering<'_> {
    /// Refuses values with which a kernel could leave its tensors.
    pub fn check(&self, name: &str, values: &[i32]) -> Result<()> {
        let require_up_to = |most: u64, values: &[i32]| {
            let stray = values.iter().find(|&&value| !(0..=most as i64).contains(&value.into()));
            let Some(stray) = stray else { return Ok(()) };
            Err(crate::Error::Invalid(format!("{name} holds {stray}, and may hold 0 to {most}")))
        };
        let TensorInfo { name: ragged, spec, .. } = match *self {
            Steering::Lengths(longest) => return require_up_to(longest, values),
            Steering::Pages(count) => return require_up_to(count - 1, values),
            Steering::Starts(rows) => {
                require!(
                    values[0] == 0 && values.is_sorted(),
                    "{name} must start at 0, and never fall"
                );
                return require_up_to(rows, values);
            }
            Steering::Offsets(ragged) => ragged,
        };
        // With lengths that cannot be seen, any entry may be as long as the longest.
        let (batch, stride) = (spec.dims()[0], spec.strides()[0]);
        require_up_to((batch - 1) * stride, &values[..values.len() - 1])?;
        let is_aligned = |&offset: &i32| (offset as u64 * spec.dtype().bytes()).is_multiple_of(16);
        let mut sizes = values.iter().tuple_windows().map(|(&a, &b)| i64::from(b) - i64::from(a));
        require!(
            sizes.all(|size| (0..=stride as i64).contains(&size)) && values.iter().all(is_aligned),
            "{name} must rise by 0 to {stride} elements of {ragged} at a time, in multiples of 16 bytes"
        );
        Ok(())
    }

    /// Safe values that leave no part of a tensor out. They repeat to fill theirs.
    pub fn fullest(&self) -> Vec<f64> {
        match *self {
            Steering::Lengths(longest) => vec![longest as f64],
            Steering::Pages(_) | Steering::Starts(_) => vec![0.0],
            Steering::Offsets(TensorInfo { spec, .. }) => {
                (0..=spec.dims()[0]).map(|entry| (entry * spec.strides()[0]) as f64).collect()
            }
        }
    }
}
