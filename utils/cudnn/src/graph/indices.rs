//! The tensors whose values steer a kernel's addresses, and the values that are safe in them.

use itertools::Itertools;

use super::builder::GraphBuilder;
use super::tensor::TensorInfo;
use crate::Result;
use crate::error::require;

/// What one use of a tensor of indices asks of it.
pub(crate) enum Steering<'graph> {
    /// Each is a length of up to so many.
    Lengths(u64),
    /// Each names one of so many pages.
    Pages(u64),
    /// Each says where an entry of this ragged tensor starts, and the last where they end.
    Offsets(&'graph TensorInfo),
}

impl GraphBuilder {
    /// The uses of a tensor as lengths, as a page table or as offsets.
    pub(crate) fn steering(&self, uid: i64) -> Vec<Steering<'_>> {
        let ragged = self.tensors.iter().filter(|tensor| tensor.offsets == Some(uid as usize - 1));
        let mut uses = ragged.map(Steering::Offsets).collect_vec();
        for call in &self.attentions {
            let lengths = self.longest(call).map(Steering::Lengths);
            let pages = [1, 2].map(|at| Steering::Pages(self.info(call.qkv[at]).spec.dims()[0]));
            let all = (call.options.lengths.into_iter().flatten().zip(lengths))
                .chain(call.options.pages.into_iter().flatten().zip(pages));
            uses.extend(all.filter(|(tensor, _)| tensor.uid == uid).map(|(_, steering)| steering));
        }
        uses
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
            Steering::Offsets(ragged) => ragged,
        };
        // A kernel may take any entry to be as long as the longest.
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
            Steering::Pages(_) => vec![0.0],
            Steering::Offsets(TensorInfo { spec, .. }) => {
                (0..=spec.dims()[0]).map(|entry| (entry * spec.strides()[0]) as f64).collect()
            }
        }
    }
}
