//! A product of matrices, and attention, in f64.

use std::ops::Range;

use gpu::{Argument, Buffer, Error, Result};

use crate::{Element, Kernels};

/// c = a·b, with a bias for each column and a GELU if they are asked for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Product {
    /// B, M, N and K.
    pub sizes: [u32; 4],
    /// The type of a and of b, each with whether it lies column by column.
    pub operands: [(Element, bool); 2],
    /// The type of the bias.
    pub bias: Option<Element>,
    /// Whether a GELU comes last.
    pub has_gelu: bool,
}

/// softmax(q·kᵀ/√D)·v, on packed tensors.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Attention {
    /// B, H, the KV heads, the keys, and D of at most [`Self::LARGEST_HEAD`].
    pub sizes: [u32; 5],
    /// The keys that each query sees.
    pub seen: Vec<Range<u32>>,
    /// The type of every input.
    pub element: Element,
    /// Whether tensors are BSHD, and not BHSD.
    pub heads_last: bool,
}

impl Attention {
    /// As many channels as a warp holds.
    pub const LARGEST_HEAD: u32 = 256;
}

fn count<const N: usize>(sizes: [u64; N]) -> Result<u64> {
    let count = Some(sizes.into_iter().fold(1, u64::saturating_mul));
    count
        .filter(|count| (1..1 << 48).contains(count))
        .ok_or_else(|| Error::Invalid(format!("{sizes:?} is empty or too large")))
}

impl Kernels {
    /// Computes c into a new buffer, row by row.
    pub fn multiply(
        &self,
        problem: &Product,
        [a, b]: [&Buffer; 2],
        bias: Option<&Buffer>,
    ) -> Result<Buffer> {
        let ([batch, m, n, k], [(of_a, a_by_columns), (of_b, b_by_columns)]) =
            (problem.sizes.map(u64::from), problem.operands);
        self.require(a, count([batch, m, k])?, of_a)?;
        self.require(b, count([batch, k, n])?, of_b)?;
        let bias = bias.zip(problem.bias);
        bias.iter().try_for_each(|&(bias, element)| self.require(bias, n, element))?;
        let strides = |rows, columns, by_columns| {
            if by_columns { [rows * columns, 1, rows] } else { [rows * columns, columns, 1] }
        };
        let epilogue = [
            bias.map_or(0, |(_, element)| element as u64),
            bias.is_some().into(),
            problem.has_gelu.into(),
        ];
        let fields = [
            &[m, n, k, of_a as u64, of_b as u64][..],
            &strides(m, k, a_by_columns),
            &strides(k, n, b_by_columns),
            &epilogue,
        ];
        let (description, results) = (self.upload(fields.concat())?, count([batch, m, n])?);
        let c = self.gpu.alloc(8 * results as usize)?;
        let buffers =
            [&description, a, b, bias.map_or(a, |(bias, _)| bias), &c].map(Argument::from);
        // SAFETY: each buffer holds its tensor, and the bias is read only if there is one.
        unsafe { self.launch("multiply", &[&buffers[..], &[results.into()]].concat()) }?;
        Ok(c)
    }

    /// Computes o and each row's log Σ exp(score) into new buffers, and with a `d_o` also dq, dk and dv.
    pub fn attend(
        &self,
        problem: &Attention,
        [q, k, v]: [&Buffer; 3],
        d_o: Option<&Buffer>,
    ) -> Result<Vec<Buffer>> {
        let ([batch, heads, kv_heads, keys, size], queries) =
            (problem.sizes.map(u64::from), problem.seen.len() as u64);
        let (like_q, like_k) =
            (count([batch, heads, queries, size])?, count([batch, kv_heads, keys, size])?);
        let is_inside = problem.seen.iter().all(|seen| u64::from(seen.end) <= keys);
        if !is_inside || heads % kv_heads != 0 || size > Attention::LARGEST_HEAD.into() {
            return Err(Error::Invalid(format!(
                "{:?} is not attention that can be checked",
                problem.sizes
            )));
        }
        for (buffer, count) in [(q, like_q), (k, like_k), (v, like_k), (d_o.unwrap_or(q), like_q)] {
            self.require(buffer, count, problem.element)?;
        }
        let description = self.upload([
            batch,
            heads,
            kv_heads,
            queries,
            keys,
            size,
            problem.element as u64,
            problem.heads_last.into(),
        ])?;
        let seen =
            self.upload(problem.seen.iter().flat_map(|seen| [seen.start.into(), seen.end.into()]))?;
        let counts = [like_q, like_q / size, like_q, like_k, like_k]
            .into_iter()
            .take(if d_o.is_some() { 5 } else { 2 });
        let results: Vec<Buffer> =
            counts.map(|count| self.gpu.alloc(8 * count as usize)).collect::<Result<_>>()?;

        let pointer = |buffer: Option<&Buffer>| buffer.map_or(0.into(), Argument::from);
        let read = [Some(&description), Some(&seen), Some(q), Some(k), Some(v), d_o].map(pointer);
        let [o, statistics, dq, dk, dv] = [0, 1, 2, 3, 4].map(|index| pointer(results.get(index)));
        // SAFETY: each buffer holds its tensor, every key that is seen exists, and without dO no
        // gradient is touched.
        unsafe {
            self.launch("by_query", &[&read[..], &[o, statistics, dq]].concat())?;
            if d_o.is_some() {
                self.launch("by_key", &[&read[..], &[o, statistics, dk, dv]].concat())?;
            }
        }
        Ok(results)
    }

    fn require(&self, buffer: &Buffer, count: u64, element: Element) -> Result<()> {
        buffer.require("an operand", &self.gpu, count * element.bytes(), element.bytes()).map(drop)
    }
}
