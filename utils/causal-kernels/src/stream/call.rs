//! Checking the memory of one call, and turning it into a kernel's arguments.

use std::ops::Range;

use gpu::{Argument, Buffer, Error, Gpu, Lent, Result};

use super::memory::{Filter, Packed, PackedGradients, Rows, States};
use super::variant::{Kind, Layer, Variant};
use crate::cut::ALIGNMENT;

/// The kernels count rows and sequences in an i32, with room for a stretch past the end.
const MOST: u64 = i32::MAX as u64 - (1 << 16);

/// It lives for one call, and so never outlives the memory that was lent to that.
pub struct Call<'gpu> {
    gpu: &'gpu Gpu,
    layer: Layer,
    uses: Vec<(&'static str, Range<u64>, bool)>,
    /// The bytes to which every piece of channels is aligned.
    alignment: u64,
}

fn require(holds: bool, message: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Invalid(message())) }
}

impl<'gpu> Call<'gpu> {
    pub fn new(gpu: &'gpu Gpu, layer: Layer) -> Self {
        Call { gpu, layer, uses: Vec::new(), alignment: ALIGNMENT }
    }

    pub fn filter(&mut self, Filter { w, b }: &Filter) -> Result<[Argument; 2]> {
        let Layer { dim, width, .. } = self.layer;
        Ok([
            self.strided("w", w, [width, dim, dim], false)?,
            self.strided("b", b, [1, dim, dim], false)?,
        ])
    }

    pub fn rows(
        &mut self,
        name: &'static str,
        rows: &Rows,
        count: u64,
        is_written: bool,
    ) -> Result<Argument> {
        require(count <= MOST, || format!("{name} has {count} rows, and the most is {MOST}"))?;
        self.strided(name, &rows.memory, [count, rows.stride, self.layer.dim], is_written)
    }

    /// The offsets, and the numbers of sequences and of tokens.
    pub fn offsets(&mut self, batch: &Packed) -> Result<[Argument; 3]> {
        let Packed { sequences, tokens, .. } = *batch;
        require(sequences <= MOST, || {
            format!("there are {sequences} sequences, and the most is {MOST}")
        })?;
        let offsets = self.take("the offsets", &batch.offsets, sequences + 1, 4, false)?;
        Ok([(&offsets).into(), sequences.into(), tokens.into()])
    }

    pub fn sums(&mut self, to: &PackedGradients) -> Result<[Buffer; 2]> {
        let Layer { dim, width, .. } = self.layer;
        Ok([self.take("dw", &to.dw, dim * width, 4, true)?, self.take("db", &to.db, dim, 4, true)?])
    }

    /// A cache's memory, slots, count and stride.
    pub fn states(
        &mut self,
        name: &'static str,
        states: Option<&States>,
        entries: u64,
        is_written: bool,
    ) -> Result<[Argument; 4]> {
        let Some(&States { ref memory, count, stride, ref slots }) = states else {
            return Ok([0.into(); 4]);
        };
        require(count <= MOST, || format!("{name} have {count} slots, and the most is {MOST}"))?;
        require(slots.is_some() || entries <= count, || {
            format!("{name} have {count} slots, for {entries} sequences")
        })?;
        let memory = self.strided(
            name,
            memory,
            [count, stride, (self.layer.width - 1) * self.layer.dim],
            is_written,
        )?;
        let slots = slots
            .as_ref()
            .map(|slots| self.take("the slots", slots, entries, 4, false))
            .transpose()?;
        Ok([memory, slots.as_ref().map_or(0.into(), Into::into), count.into(), stride.into()])
    }

    /// The kernel that suits the memory so far, none of which may overlap what is written.
    pub fn variant(&self, kind: Kind, strides: [u64; 3]) -> Result<Variant> {
        gpu::require_separate(&self.uses)?;
        Ok(Variant { layer: self.layer, kind, strides, alignment: self.alignment })
    }

    fn strided(
        &mut self,
        name: &'static str,
        memory: &Lent,
        [count, stride, length]: [u64; 3],
        is_written: bool,
    ) -> Result<Argument> {
        require((length..1 << 40).contains(&stride), || {
            format!("the stride of {name} is {stride}, and must be from {length} to under 2⁴⁰")
        })?;
        let elements = count
            .checked_sub(1)
            .filter(|_| length > 0)
            .map_or(0, |gaps| gaps.saturating_mul(stride).saturating_add(length));
        let size = self.layer.element.bytes();
        let buffer = self.take(name, memory, elements, size, is_written)?;
        self.alignment =
            1 << (self.alignment | buffer.address() | (stride * size)).trailing_zeros();
        Ok((&buffer).into())
    }

    fn take(
        &mut self,
        name: &'static str,
        memory: &Lent,
        elements: u64,
        size: u64,
        is_written: bool,
    ) -> Result<Buffer> {
        // SAFETY: it is used only within the call that the memory was lent to.
        let buffer = unsafe { memory.buffer(name, self.gpu, is_written) }?;
        let used = buffer.require(name, self.gpu, elements.saturating_mul(size), size)?;
        self.uses.push((name, used, is_written));
        buffer.slice(0..(elements * size) as usize)
    }
}
