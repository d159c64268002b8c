//! Which family of kernels serves a problem, and how its work is cut into blocks.

use cudnn::causal::{Activation, B2b, Conv1d, Layout, Sizes};
use gpu::{Error, Launch, Result, Source};

use crate::cut::{ALIGNMENT, Cut, FILTERS, Machine, access, shifted_len, widest_piece};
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

/// How a framework's tensors depart from those of a [`Conv1d`]. Its weights are (D, K) in both layouts.
#[derive(Debug, Clone, Copy, Default)]
pub struct Foreign {
    /// Whether the weights and the bias are f32, and not of x's type. That is for up to 8 taps.
    pub f32_weights: bool,
    /// For an NWH x that is a slice: the strides of its batch and its time, and its address's alignment in bytes.
    /// That is for up to 8 taps.
    pub slice: Option<[u64; 3]>,
    /// Whether an i32 for each step, as (B, L), says which packed sequence it is of. A negative one marks
    /// padding, whose results are zeros. That is for NWH, and up to 8 taps.
    pub is_numbered: bool,
}

/// A kernel's source and how to launch it. Making one needs no GPU.
#[derive(Debug, Clone)]
pub struct Schedule {
    pub(crate) source: Source,
    pub(crate) launch: Launch,
    pub(crate) sizes: Sizes,
    pub(crate) direction: Direction,
    /// The stretches or tiles in a row.
    pub(crate) per_row: u64,
    /// A stretch's length.
    pub(crate) stretch: u64,
    /// That of x's batch.
    pub(crate) entry_stride: u64,
    pub(crate) parts: u64,
    pub(crate) engine: Option<[u32; 2]>,
}

impl Schedule {
    /// The schedule for one direction of a convolution.
    pub fn conv1d(conv: &Conv1d, direction: Direction, machine: Machine) -> Result<Schedule> {
        Self::of(conv, Foreign::default(), conv.layout == Layout::Nwh, direction, machine)
    }

    /// The same on a framework's tensors.
    pub fn foreign(
        conv: &Conv1d,
        foreign: Foreign,
        direction: Direction,
        machine: Machine,
    ) -> Result<Schedule> {
        let needs_columns = foreign.slice.is_some() || foreign.is_numbered;
        let fits = match conv.width {
            ..=SHORT => !needs_columns || conv.layout == Layout::Nwh,
            _ => !needs_columns && !foreign.f32_weights,
        };
        match fits {
            true => Self::of(conv, foreign, false, direction, machine),
            false => Err(Error::Invalid(format!("no kernel takes {conv:?} with {foreign:?}"))),
        }
    }

    fn of(
        conv: &Conv1d,
        foreign: Foreign,
        taps_first: bool,
        direction: Direction,
        machine: Machine,
    ) -> Result<Schedule> {
        conv.validate()?;
        let (Sizes { dim, seq_len, element, .. }, is_backward) =
            (conv.sizes, direction == Direction::Backward);
        let [entry_stride, x_stride, start] =
            foreign.slice.unwrap_or([dim * seq_len, dim, ALIGNMENT]);
        let alignment = 1
            << (ALIGNMENT | start | ((entry_stride | x_stride | dim) * element.bytes()))
                .trailing_zeros();
        let mut cut = match conv.layout {
            _ if conv.width > SHORT => tiles(conv, is_backward, machine),
            Layout::Ncw => rows(conv, is_backward, machine),
            Layout::Nwh => columns(conv, is_backward, machine, alignment, foreign.is_numbered),
        };
        cut.defines.extend([
            ("WIDTH", conv.width),
            ("SILU", (conv.activation == Activation::Silu).into()),
            ("TAPS_FIRST", taps_first.into()),
            ("F32_WEIGHTS", foreign.f32_weights.into()),
            ("NUMBERED", foreign.is_numbered.into()),
        ]);
        cut.defines.extend((conv.layout == Layout::Nwh).then_some(("X_STRIDE", x_stride)));
        Ok(Schedule { entry_stride, ..cut.schedule(conv.sizes, is_backward, machine)? })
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
        let Sizes { batch, dim, element, .. } = sizes;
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
            ("SM90", (machine.arch >= 90).into()),
            ("PIECE", self.piece),
            ("THREADS", self.threads),
            ("BLOCKS_PER_SM", self.blocks_per_sm),
        ]);
        for name in ["TAPS_FIRST", "F32_WEIGHTS", "NUMBERED"] {
            if self.defines.iter().all(|(given, _)| *given != name) {
                self.defines.push((name, 0));
            }
        }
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
            sizes,
            direction: if is_backward { Direction::Backward } else { Direction::Forward },
            per_row: self.per_row,
            stretch: self.stretch,
            entry_stride: 0,
            engine: self.engine,
            parts: self.parts,
        })
    }
}

fn rows(conv: &Conv1d, is_backward: bool, machine: Machine) -> Cut {
    let (Conv1d { sizes, width, .. }, threads, most_chunks) = (*conv, 128, 4);
    let piece = widest_piece(sizes);
    // A chunk that starts on a cache line touches four of them, not five.
    let align = 128 / sizes.element.bytes();
    let chunks_in_row = shifted_len(sizes.seq_len, align).div_ceil(32 * piece);
    let per_row = chunks_in_row.div_ceil(most_chunks);
    let parts = sizes.batch * per_row;
    // Masking the ends of uneven rows leaves the backward pass no instructions to spare.
    let is_short_of_instructions = is_backward && !sizes.seq_len.is_multiple_of(piece);
    let announces = (machine.has_fast_memory || width > 4) && !is_short_of_instructions;
    Cut {
        files: &[include_str!("../kernels/rows.cu")],
        defines: vec![
            ("CHUNKS", chunks_in_row.div_ceil(per_row)),
            ("ALIGN", align),
            ("ANNOUNCED", if announces { (2 << 20) / sizes.element.bytes() } else { 0 }),
        ],
        access: access(sizes.seq_len, piece, "SHIFTED"),
        piece,
        threads,
        blocks: (parts * sizes.dim).div_ceil(threads / 32),
        // A warp loads or computes, never both, so it takes many to keep the memory busy.
        blocks_per_sm: match (is_backward, width) {
            (false, ..SHORT) => 10,
            (true, ..SHORT) => 7 + u64::from(is_short_of_instructions),
            _ => 6,
        },
        per_row,
        parts,
        ..Cut::default()
    }
}

/// Every row starts at a multiple of `alignment` bytes. Under a word's, elements move one by one.
pub(crate) fn columns(
    conv: &Conv1d,
    is_backward: bool,
    machine: Machine,
    alignment: u64,
    is_numbered: bool,
) -> Cut {
    let (Sizes { batch, dim, seq_len, element }, threads) = (conv.sizes, 128);
    // Each channel costs two registers for each tap, and four in the backward pass.
    let two_words = 8 / element.bytes();
    let (piece, announced, blocks_per_sm) = match (is_backward, conv.width) {
        // In f32 the loads themselves are twice as many bytes ahead.
        (false, _) => (4, u64::from(element.bytes() == 2), 4),
        (true, ..=4) if is_numbered => (two_words, 2, 2),
        (true, ..=4) => (two_words, 0, 3),
        (true, _) if machine.has_fast_memory && !is_numbered => (two_words, 2, 2),
        (true, _) => (2, 0, 4 - u64::from(is_numbered)),
    };
    let piece = piece.min(alignment.max(4) / element.bytes());
    let across = dim.div_ceil(piece).next_power_of_two().min(32);
    let (groups, in_block) = (dim.div_ceil(across * piece), threads / across);
    // A warp announces for all its lanes, so they must walk together.
    let announced = if dim.is_multiple_of(32 * piece) { announced } else { 0 };

    // Short stretches keep the blocks close together in memory, and their halos in the cache.
    let overrun = if is_backward { conv.width - 1 } else { 0 };
    let short = if is_backward { 128 / element.bytes() } else { 32 } - overrun;
    let one_wave = u64::from(machine.sm_count) * blocks_per_sm * in_block / (groups * batch);
    let in_one_wave = seq_len.div_ceil(one_wave.max(1));
    // But the backward pass pays for each stretch, the more so the wider its filter is.
    let is_worth_one_wave =
        is_backward && (conv.width > 4 || machine.has_fast_memory || in_one_wave <= 4 * short);
    let stretch = if is_worth_one_wave { in_one_wave.clamp(short, 1024) } else { short };
    let per_row = seq_len.div_ceil(stretch);
    let parts = (batch * per_row).div_ceil(in_block);
    Cut {
        files: &[FILTERS, SLIDER, include_str!("../kernels/columns.cu")],
        defines: vec![("ACROSS", across), ("ANNOUNCED", announced)],
        access: access(alignment, 4, "RAGGED"),
        piece,
        threads,
        blocks: parts * groups,
        blocks_per_sm,
        per_row,
        stretch,
        parts,
        ..Cut::default()
    }
}
