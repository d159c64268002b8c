//! Which family of kernels serves a problem, and how its work is cut into blocks.

use cudnn::causal::{Activation, B2b, Conv1d, Layout, Sizes};
use gpu::{Error, Launch, Result, Source};

use crate::cut::{ALIGNMENT, Cut, Machine, access, shifted_len, widest_piece};
use crate::tiling::{back_to_back, tiles};

const SHARED: &str = include_str!("../kernels/shared.cuh");
pub(crate) const SLIDER: &str = include_str!("../kernels/slider.cuh");

/// The widest filter that is kept in registers.
pub(crate) const SHORT: u64 = 8;

/// One of a problem's two kernels.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Direction {
    Forward,
    Backward,
}

/// A kernel's source and how to launch it. Making one needs no GPU.
#[derive(Debug, Clone)]
pub struct Schedule {
    pub(crate) source: Source,
    pub(crate) launch: Launch,
    /// The kernel's integer parameters: B, L, the stretches or tiles in a row, and a stretch's length.
    pub(crate) integers: [u64; 4],
    /// How many shares of each weight gradient the backward kernel adds.
    pub(crate) parts: u64,
}

impl Schedule {
    /// The schedule for one direction of a convolution.
    pub fn conv1d(conv: &Conv1d, direction: Direction, machine: Machine) -> Result<Schedule> {
        conv.validate()?;
        let is_backward = direction == Direction::Backward;
        let mut cut = match conv.layout {
            _ if conv.width > SHORT => tiles(conv, is_backward, machine),
            Layout::Ncw => rows(conv),
            Layout::Nwh => columns(conv, is_backward, machine, ALIGNMENT),
        };
        let is_silu = conv.activation == Activation::Silu;
        cut.defines.extend([("WIDTH", conv.width), ("SILU", is_silu.into())]);
        cut.schedule(conv.sizes, is_backward, machine)
    }

    /// The schedule for one direction of a back-to-back block.
    pub fn b2b(block: &B2b, direction: Direction, machine: Machine) -> Result<Schedule> {
        block.validate()?;
        let is_backward = direction == Direction::Backward;
        back_to_back(block, is_backward, machine).schedule(block.sizes, is_backward, machine)
    }

    /// What NVRTC compiles.
    pub fn source(&self) -> &Source {
        &self.source
    }
}

impl Cut {
    pub fn schedule(
        mut self,
        sizes: Sizes,
        is_backward: bool,
        machine: Machine,
    ) -> Result<Schedule> {
        let Sizes { batch, dim, seq_len, element } = sizes;
        // The kernels number their warps and stretches in 32 bits.
        if self.parts.max(self.blocks * self.threads / 32).max(batch * self.per_row)
            > i32::MAX as u64
        {
            return Err(Error::Invalid(format!(
                "batch {batch} × dim {dim} is more rows than one launch can take"
            )));
        }
        self.defines.extend([
            ("DIM", dim),
            ("BACKWARD", is_backward.into()),
            ("SM80", (machine.arch >= 80).into()),
            ("PIECE", self.piece),
            ("THREADS", self.threads),
            ("BLOCKS_PER_SM", self.blocks_per_sm),
        ]);
        let names =
            [format!("-DELEMENT={element:?}").to_uppercase(), format!("-DACCESS={}", self.access)];
        let numbers = self.defines.iter().map(|(name, value)| format!("-D{name}={value}"));
        Ok(Schedule {
            source: Source {
                text: [SHARED, &self.files.concat()].concat(),
                options: numbers.chain(names).collect(),
            },
            launch: Launch {
                blocks: self.blocks as u32,
                threads: self.threads as u32,
                shared_bytes: self.shared_bytes as u32,
            },
            integers: [batch, seq_len, self.per_row, self.stretch],
            parts: self.parts,
        })
    }
}

fn rows(conv: &Conv1d) -> Cut {
    let (Conv1d { sizes, width, .. }, threads, most_chunks) = (*conv, 128, 4);
    let piece = widest_piece(sizes);
    // A chunk that starts on a cache line touches four of them, not five.
    let align = 128 / sizes.element.bytes();
    let chunks_in_row = shifted_len(sizes.seq_len, align).div_ceil(32 * piece);
    let per_row = chunks_in_row.div_ceil(most_chunks);
    let parts = sizes.batch * per_row;
    Cut {
        files: &[include_str!("../kernels/rows.cu")],
        defines: vec![("CHUNKS", chunks_in_row.div_ceil(per_row)), ("ALIGN", align)],
        access: access(sizes.seq_len, piece, "SHIFTED"),
        piece,
        threads,
        blocks: (parts * sizes.dim).div_ceil(threads / 32),
        // A warp loads or computes, never both, so it takes many to keep the memory busy.
        blocks_per_sm: if width < SHORT { 8 } else { 6 },
        shared_bytes: 0,
        per_row,
        stretch: 0,
        parts,
    }
}

/// `widest` limits the elements in a piece.
pub(crate) fn columns(conv: &Conv1d, is_backward: bool, machine: Machine, widest: u64) -> Cut {
    let (Sizes { batch, dim, seq_len, element }, threads) = (conv.sizes, 128);
    // Each channel costs two registers for each tap, and four in the backward pass.
    let (piece, ahead, blocks_per_sm) = match is_backward {
        false => (4, 16, 3),
        true if conv.width <= 4 => (8 / element.bytes(), 8, 3),
        true => (2, 8, 4),
    };
    let piece = piece.min(widest);
    let across = dim.div_ceil(piece).next_power_of_two().min(32);
    let (groups, in_block) = (dim.div_ceil(across * piece), threads / across);

    // Short stretches keep the blocks close together in memory, and their halos in the cache.
    let overrun = if is_backward { conv.width - 1 } else { 0 };
    let short = if is_backward { 128 / element.bytes() } else { 32 } - overrun;
    let one_wave = u64::from(machine.sm_count) * blocks_per_sm * in_block / (groups * batch);
    let in_one_wave = seq_len.div_ceil(one_wave.max(1));
    // But the backward pass pays for each stretch, the more so the wider its filter is.
    let is_worth_one_wave = is_backward && (conv.width > 4 || in_one_wave <= 4 * short);
    let stretch = if is_worth_one_wave { in_one_wave.clamp(short, 1024) } else { short };
    let per_row = seq_len.div_ceil(stretch);
    let parts = (batch * per_row).div_ceil(in_block);
    Cut {
        files: &[SLIDER, include_str!("../kernels/columns.cu")],
        defines: vec![("ACROSS", across), ("AHEAD", ahead)],
        access: access(dim, piece, "RAGGED"),
        piece,
        threads,
        blocks: parts * groups,
        blocks_per_sm,
        shared_bytes: 0,
        per_row,
        stretch,
        parts,
    }
}
