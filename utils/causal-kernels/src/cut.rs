//! What every family of kernels says about how its work is cut into blocks.

use cudnn::causal::Sizes;
use gpu::Gpu;

/// The bytes of the widest memory access, and so the alignment that tensors need.
pub const ALIGNMENT: u64 = 16;

pub(crate) const FILTERS: &str = include_str!("../kernels/filters.cuh");

/// What a schedule needs to know of a GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Machine {
    /// The compute capability: 90 is sm_90.
    pub arch: u32,
    /// Streaming multiprocessors.
    pub sm_count: u32,
    /// The most shared memory that one block may have.
    pub shared_bytes: u32,
    /// Whether its memory gives each SM over 30 GB/s, as an H200's does and an H100's does not.
    /// The SMs are then the limit, and kernels must spend fewer instructions and load further ahead.
    pub has_fast_memory: bool,
}

impl Machine {
    /// That of a GPU.
    pub fn of(gpu: &Gpu) -> Machine {
        let info = gpu.info();
        Machine {
            arch: info.arch,
            sm_count: info.sm_count,
            shared_bytes: info.shared_memory,
            has_fast_memory: info.bandwidth > 30_000_000_000 * u64::from(info.sm_count),
        }
    }
}

/// A family's answer, before the common definitions are added.
#[derive(Default)]
pub(crate) struct Cut {
    pub files: &'static [&'static str],
    pub defines: Vec<(&'static str, u64)>,
    pub access: &'static str,
    pub piece: u64,
    pub threads: u64,
    pub blocks: u64,
    /// The occupancy that limits the compiler's use of registers.
    pub blocks_per_sm: u64,
    pub shared_bytes: u64,
    pub per_row: u64,
    pub stretch: u64,
    pub parts: u64,
    /// For the copy engine: the bytes in a row of a tile, and the rows in the box that completes its halo.
    pub engine: Option<[u32; 2]>,
}

pub(crate) fn widest_piece(sizes: Sizes) -> u64 {
    ALIGNMENT / sizes.element.bytes()
}

pub(crate) fn access(contiguous: u64, piece: u64, otherwise: &'static str) -> &'static str {
    if contiguous.is_multiple_of(piece) { "EVEN" } else { otherwise }
}

/// A row's length with the most that rounding its start down to `align`, a power of two, can add.
pub(crate) fn shifted_len(len: u64, align: u64) -> u64 {
    len + align.saturating_sub(1 << len.trailing_zeros())
}
