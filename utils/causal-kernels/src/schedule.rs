//! Which family of kernels serves a problem, and how its work is cut into blocks.

use causal_conv::{Activation, B2b, Conv1d, Layout, Sizes};
use gpu::{Error, Gpu, Launch, Result, Source};

const SHARED: &str = include_str!("../kernels/shared.cuh");
pub(crate) const SLIDER: &str = include_str!("../kernels/slider.cuh");
const BAND: &str = include_str!("../kernels/band.cuh");
const STAGING: &str = include_str!("../kernels/staging.cuh");

/// The widest filter that is kept in registers.
pub(crate) const SHORT: u64 = 8;
/// The bytes of the widest memory access, and so the alignment that tensors need.
pub const ALIGNMENT: u64 = 16;

/// What a schedule needs to know of a GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Machine {
    /// The compute capability: 90 is sm_90.
    pub arch: u32,
    /// Streaming multiprocessors.
    pub sm_count: u32,
    /// The most shared memory that one block may have.
    pub shared_bytes: u32,
}

impl Machine {
    pub(crate) fn of(gpu: &Gpu) -> Machine {
        let info = gpu.info();
        Machine { arch: info.arch, sm_count: info.sm_count, shared_bytes: info.shared_memory }
    }
}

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
    /// The kernel's integer parameters: B, L, the stretches in a row, and the length of each.
    pub(crate) integers: [u64; 4],
    /// How many shares of each weight gradient the backward kernel adds.
    pub(crate) parts: u64,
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

fn widest_piece(sizes: Sizes) -> u64 {
    ALIGNMENT / sizes.element.bytes()
}

fn access(contiguous: u64, piece: u64, otherwise: &'static str) -> &'static str {
    if contiguous.is_multiple_of(piece) { "EVEN" } else { otherwise }
}

/// A row's length with the most that rounding its start down to `align`, a power of two, can add.
fn shifted_len(len: u64, align: u64) -> u64 {
    len + align.saturating_sub(1 << len.trailing_zeros())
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

/// The sizes that band.cuh gives a filter and its window in shared memory.
struct Tiling {
    sizes: Sizes,
    groups: u64,
}

impl Tiling {
    fn tile(&self) -> u64 {
        128 * self.groups
    }

    fn band_bytes(&self, width: u64) -> u64 {
        4 * ((width - 1).next_multiple_of(8) + 16)
    }

    fn window_bytes(&self, width: u64) -> u64 {
        self.sizes.element.bytes() * (self.tile() + (width - 1).next_multiple_of(8) + 8)
    }

    /// A stretch costs an extra tile, so rows are cut only as far as `wanted_blocks` asks.
    fn cut(&self, channels: u64, channel_bytes: u64, len: u64, wanted_blocks: u64) -> Cut {
        let Sizes { batch, dim, .. } = self.sizes;
        let (whole_rows, in_row) = (batch * dim.div_ceil(channels), len.div_ceil(self.tile()));
        let stretch = in_row.div_ceil(wanted_blocks.div_ceil(whole_rows)).max(4);
        let per_row = in_row.div_ceil(stretch);
        let warps = channels.min(16);
        Cut {
            files: &[BAND, STAGING, include_str!("../kernels/tiles.cu")],
            defines: vec![
                ("GROUPS", self.groups),
                ("CHANNELS", channels),
                ("CHANNEL_BYTES", channel_bytes),
            ],
            access: "EVEN",
            piece: widest_piece(self.sizes),
            threads: 32 * warps,
            blocks: whole_rows * per_row,
            blocks_per_sm: 1,
            shared_bytes: shared_bytes(channels, channel_bytes),
            per_row,
            stretch,
            parts: batch * per_row,
        }
    }
}

/// The channels, and the skew between them.
fn shared_bytes(channels: u64, channel_bytes: u64) -> u64 {
    channels * channel_bytes + 128
}

fn tiles(conv: &Conv1d, is_backward: bool, machine: Machine) -> Cut {
    let Conv1d { sizes, width, layout, .. } = *conv;
    let (tiling, piece) = (Tiling { sizes, groups: 3 }, widest_piece(sizes));
    let (bands, windows) = match is_backward {
        true => (2, if sizes.element.bytes() == 2 { 3 } else { 2 }),
        false => (1, 1),
    };
    let channel_bytes = bands * tiling.band_bytes(width) + windows * tiling.window_bytes(width);
    let sm_count = u64::from(machine.sm_count);
    let mut cut = if layout == Layout::Ncw {
        let cut = tiling.cut(1, channel_bytes, shifted_len(sizes.seq_len, piece), 64 * sm_count);
        Cut { access: access(sizes.seq_len, piece, "SHIFTED"), blocks_per_sm: 16, ..cut }
    } else {
        // A long filter's gradient leaves a warp the registers for one channel.
        let most = if is_backward && width > 64 { 16 } else { 32 };
        let mut channels = sizes.dim.next_power_of_two().clamp(piece, most);
        while shared_bytes(channels, channel_bytes) > machine.shared_bytes.into()
            && channels > piece
        {
            channels /= 2;
        }
        let cut = tiling.cut(channels, channel_bytes, sizes.seq_len, 4 * sm_count);
        Cut {
            access: access(sizes.dim, piece, "RAGGED"),
            blocks_per_sm: if is_backward { 1 } else { 2 },
            ..cut
        }
    };
    cut.defines.push(("NWH", (layout == Layout::Nwh).into()));
    cut
}

fn back_to_back(block: &B2b, is_backward: bool, machine: Machine) -> Cut {
    let B2b { sizes, proj_width, mixer_width } = *block;
    let tiling = Tiling { sizes, groups: 5 };
    let filter_bytes = |width| tiling.band_bytes(width) + tiling.window_bytes(width);
    let (projections, gate) = if is_backward { (6, tiling.window_bytes(1)) } else { (3, 0) };
    let channel_bytes = projections * filter_bytes(proj_width) + filter_bytes(mixer_width) + gate;
    let mut cut = tiling.cut(1, channel_bytes, sizes.seq_len, 32 * u64::from(machine.sm_count));
    cut.defines.extend([
        ("WIDTH", mixer_width),
        ("PROJ_WIDTH", proj_width),
        ("SILU", 0),
        ("NWH", 0),
    ]);
    Cut {
        files: &[BAND, STAGING, include_str!("../kernels/b2b.cu")],
        // The rows of x and y would each need a shift of their own.
        access: access(sizes.seq_len, cut.piece, "RAGGED"),
        ..cut
    }
}
