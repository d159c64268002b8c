//! How the banded kernels' work is cut into tiles and blocks.

use cudnn::causal::{B2b, Conv1d, Layout, Sizes};

use crate::cut::{Cut, Machine, access, shifted_len, widest_piece};

const MATRICES: &str = include_str!("../kernels/matrices.cuh");
const BAND: &str = include_str!("../kernels/band.cuh");
const STAGING: &str = include_str!("../kernels/staging.cuh");
const TILES: &str = include_str!("../kernels/tiles.cu");

/// The most time steps in one of the engine's copies.
pub(crate) const BOX: u32 = 256;

/// What starting and ending a block costs, in tiles.
const OVERHEAD: u64 = 3;

/// The sizes that band.cuh gives a filter and its plane in shared memory.
struct Tiling {
    sizes: Sizes,
    groups: u64,
    /// The longest filter.
    width: u64,
    /// The steps that a row's tiles must cover.
    len: u64,
    has_engine: bool,
}

/// The warps of a block, and the channels that they take.
struct Block {
    channels: u64,
    channel_bytes: u64,
    workers: u64,
}

impl Block {
    fn one_warp(channel_bytes: u64) -> Block {
        Block { channels: 1, channel_bytes, workers: 1 }
    }

    /// The channels, and the skew between them.
    fn shared_bytes(&self) -> u64 {
        self.channels * self.channel_bytes + 128
    }
}

fn halo(width: u64) -> u64 {
    (width - 1).next_multiple_of(8)
}

fn band_bytes(width: u64) -> u64 {
    4 * (halo(width) + 16)
}

impl Tiling {
    fn tile(&self) -> u64 {
        128 * self.groups
    }

    fn tiles_in_row(&self) -> u64 {
        self.len.div_ceil(self.tile())
    }

    fn tiles_in_channel(&self) -> u64 {
        self.sizes.batch * self.tiles_in_row()
    }

    /// The halo, as far as the copy engine's warps transpose it.
    fn tail(&self) -> u64 {
        halo(self.width).next_multiple_of(32)
    }

    /// Two past a multiple of four, which spreads the groups of two rows over all banks.
    fn plane_rows(&self) -> u64 {
        if self.has_engine {
            return (self.tile() + self.tail()).div_ceil(8 * self.groups);
        }
        let least = (self.tile() + halo(self.width) + 8).div_ceil(8 * self.groups);
        (least + 2).next_multiple_of(4) - 2
    }

    fn plane_bytes(&self, width: u64) -> u64 {
        let samples = match self.groups % 2 {
            0 => self.plane_rows() * 8 * self.groups,
            _ => self.tile() + halo(width) + 8,
        };
        self.sizes.element.bytes() * samples
    }

    /// For blocks of one warp. One that ends inside a row pays an extra tile, so whole rows are best.
    fn stretch_for(&self, wanted_blocks: u64) -> u64 {
        let tiles = (self.sizes.dim * self.tiles_in_channel()).div_ceil(wanted_blocks);
        match tiles.max(4).min(self.tiles_in_channel()) {
            tiles if tiles < self.tiles_in_row() => tiles,
            tiles => tiles - tiles % self.tiles_in_row(),
        }
    }

    /// For large blocks, of which `resident` run at a time: the stretch whose waves end soonest.
    fn stretch_in_waves(&self, channels: u64, resident: u64) -> u64 {
        let (tiles, across) = (self.tiles_in_channel(), self.sizes.dim.div_ceil(channels));
        let time = |stretch: &u64| {
            (across * tiles.div_ceil(*stretch)).div_ceil(resident) * (stretch + OVERHEAD)
        };
        (1..=resident).map(|parts| tiles.div_ceil(parts)).min_by_key(time).unwrap_or(tiles)
    }

    fn cut(&self, block: &Block, stretch: u64) -> Cut {
        let (parts, threads) = (self.tiles_in_channel().div_ceil(stretch), 32 * block.workers);
        Cut {
            files: &[MATRICES, BAND, STAGING, include_str!("../kernels/pipeline.cuh"), TILES],
            defines: vec![
                ("GROUPS", self.groups),
                ("PLANE_ROWS", self.plane_rows()),
                ("CHANNELS", block.channels),
                ("CHANNEL_BYTES", block.channel_bytes),
            ],
            access: "EVEN",
            piece: widest_piece(self.sizes),
            threads,
            blocks: self.sizes.dim.div_ceil(block.channels) * parts,
            blocks_per_sm: 1,
            shared_bytes: block.shared_bytes(),
            per_row: self.tiles_in_row(),
            stretch,
            parts,
            engine: None,
        }
    }

    /// What tiles.cu keeps for one channel.
    fn channel_bytes(&self, is_backward: bool) -> u64 {
        let second_term = u64::from(self.sizes.element.bytes() == 2);
        let (bands, planes) = if is_backward { (2, 2 + second_term) } else { (1, 1) };
        bands * band_bytes(self.width) + planes * self.plane_bytes(self.width)
    }

    fn has_tensor_cores(&self) -> bool {
        self.groups.is_multiple_of(2)
    }

    fn time_last(mut self, is_backward: bool, machine: Machine) -> Cut {
        let piece = widest_piece(self.sizes);
        self.len = shifted_len(self.len, piece);
        // The backward pass has sums to add at the end of each block, so its blocks are longer.
        let wanted_blocks = u64::from(machine.sm_count) * if is_backward { 128 } else { 256 };
        let block = Block::one_warp(self.channel_bytes(is_backward));
        let mut cut = self.cut(&block, self.stretch_for(wanted_blocks));
        cut.defines.extend([("NWH", 0), ("ENGINE", 0)]);
        // More warps hide more of its waits for shared memory. Smaller GPUs hold no more than 16 blocks.
        let blocks_per_sm = match (is_backward, self.width) {
            _ if !self.has_tensor_cores() || machine.arch < 89 => 16,
            (true, ..=32) => 24,
            (false, ..=128) => 32,
            _ => 16,
        };
        Cut { access: access(self.sizes.seq_len, piece, "SHIFTED"), blocks_per_sm, ..cut }
    }

    fn channels_last(self, is_backward: bool, machine: Machine) -> Cut {
        let (piece, channel_bytes) = (widest_piece(self.sizes), self.channel_bytes(is_backward));
        let block = |channels: u64| Block { channels, channel_bytes, workers: channels.min(16) };
        // A long filter's gradient leaves a warp the registers for one channel.
        let most = if is_backward && self.width > 64 { 16 } else { 32 };
        let mut channels = self.sizes.dim.next_power_of_two().clamp(piece, most);
        while block(channels).shared_bytes() > machine.shared_bytes.into() && channels > piece {
            channels /= 2;
        }
        let blocks_per_sm = if is_backward { 1 } else { 2 };
        let stretch = self.stretch_in_waves(channels, blocks_per_sm * u64::from(machine.sm_count));
        let mut cut = self.cut(&block(channels), stretch);
        cut.defines.extend([("NWH", 1), ("ENGINE", 0)]);
        Cut { access: access(self.sizes.dim, piece, "RAGGED"), blocks_per_sm, ..cut }
    }

    /// NWH through engine.cuh, if blocks of so many channels, warps and tiles on their way fit.
    fn by_engine(
        self,
        [channels, workers, stages]: [u64; 3],
        is_backward: bool,
        machine: Machine,
    ) -> Option<Cut> {
        let (tail, row_bytes) = (self.tail(), 2 * channels);
        // An odd number of 16 bytes puts eight neighbouring channels in different banks.
        let block =
            Block { channels, channel_bytes: self.channel_bytes(is_backward) | 16, workers };
        let rows = self.tile() + stages * (self.tile() * (1 + u64::from(is_backward)) + tail);
        let shared_bytes =
            (block.shared_bytes() + 8 * stages).next_multiple_of(1024) + rows * row_bytes;
        let blocks_per_sm = 16u64.div_ceil(workers);
        let stretch = self.stretch_in_waves(channels, blocks_per_sm * u64::from(machine.sm_count));
        let mut cut = self.cut(&block, stretch);
        cut.defines.extend([("NWH", 1), ("ENGINE", 1), ("STAGES", stages)]);
        (blocks_per_sm * shared_bytes <= machine.shared_bytes.into()).then_some(Cut {
            blocks_per_sm,
            files: &[MATRICES, BAND, STAGING, include_str!("../kernels/engine.cuh"), TILES],
            shared_bytes,
            engine: Some([row_bytes as u32, tail as u32]),
            ..cut
        })
    }
}

pub(crate) fn tiles(conv: &Conv1d, is_backward: bool, machine: Machine) -> Cut {
    let Conv1d { sizes, width, layout, .. } = *conv;
    let has_tensor_cores = machine.arch >= 80 && sizes.element.bytes() == 2;
    let tiling = |groups| Tiling { sizes, groups, width, len: sizes.seq_len, has_engine: false };
    // The engine wants rows that are multiples of 16 bytes apart, and counts time in an i32.
    let suits_engine = has_tensor_cores
        && machine.arch >= 90
        && sizes.dim.is_multiple_of(8)
        && sizes.seq_len < 1 << 30;
    // The groups, channels, warps and stages, from the fastest on.
    let shapes: &[[u64; 4]] = match (is_backward, width) {
        (false, ..=64) if machine.has_fast_memory => &[[4, 64, 16, 1], [4, 32, 32, 2]],
        (false, ..=64) => &[[4, 32, 32, 2]],
        (false, _) => &[[8, 32, 16, 1], [4, 32, 16, 2], [4, 32, 16, 1]],
        (true, ..=64) if machine.has_fast_memory => &[[4, 16, 8, 1], [8, 16, 16, 1]],
        (true, ..=64) => &[[4, 32, 16, 1], [8, 16, 16, 1]],
        (true, _) => &[[8, 16, 16, 1], [4, 16, 16, 2], [4, 16, 16, 1]],
    };
    let by_engine = |&[groups, ref block @ ..]: &[u64; 4]| {
        Tiling { has_engine: true, ..tiling(groups) }.by_engine(*block, is_backward, machine)
    };
    let plain = tiling(if has_tensor_cores { 4 } else { 3 });
    match layout {
        Layout::Ncw => plain.time_last(is_backward, machine),
        Layout::Nwh => shapes
            .iter()
            .filter(|_| suits_engine)
            .find_map(by_engine)
            .unwrap_or_else(|| plain.channels_last(is_backward, machine)),
    }
}

pub(crate) fn back_to_back(block: &B2b, is_backward: bool, machine: Machine) -> Cut {
    let B2b { sizes, proj_width, mixer_width } = *block;
    let tiling =
        Tiling { sizes, groups: 5, width: mixer_width, len: sizes.seq_len, has_engine: false };
    let filter_bytes = |width| band_bytes(width) + tiling.plane_bytes(width);
    let (projections, gate) = if is_backward { (6, tiling.plane_bytes(1)) } else { (3, 0) };
    let channel_bytes = projections * filter_bytes(proj_width) + filter_bytes(mixer_width) + gate;
    // Several long rows in one block were measured to pay only where the mixer's band is slow to fill.
    let most_rows =
        if mixer_width > 64 { sizes.batch } else { (16 / tiling.tiles_in_row()).max(1) };
    let stretch = tiling.stretch_for(32 * u64::from(machine.sm_count));
    let stretch = stretch.min(most_rows * tiling.tiles_in_row());
    let mut cut = tiling.cut(&Block::one_warp(channel_bytes), stretch);
    cut.defines.extend([
        ("WIDTH", mixer_width),
        ("PROJ_WIDTH", proj_width),
        ("SILU", 0),
        ("NWH", 0),
        ("ENGINE", 0),
    ]);
    Cut {
        files: &[MATRICES, BAND, STAGING, include_str!("../kernels/b2b.cu")],
        // The rows of x and y would each need a shift of their own.
        access: access(sizes.seq_len, cut.piece, "RAGGED"),
        ..cut
    }
}

#[cfg(test)]
mod tests {
    use cudnn::causal::{Activation, Element, MAX_WIDTH};

    use super::*;

    #[test]
    fn every_width_fits_every_generation_and_its_blocks_cover_the_tiles() {
        let machines = [(75, 64), (80, 163), (86, 99), (90, 227), (100, 227)].map(|(arch, kib)| {
            Machine { has_fast_memory: arch == 100, arch, sm_count: 40, shared_bytes: kib << 10 }
        });
        let kinds = [Element::F32, Element::Bf16]
            .into_iter()
            .flat_map(|element| [Layout::Ncw, Layout::Nwh].map(|layout| (element, layout)));
        for (element, layout) in kinds {
            for width in 9..=MAX_WIDTH {
                let sizes =
                    Sizes { batch: width % 7 + 1, dim: width, seq_len: 37 * width, element };
                let conv = Conv1d { sizes, width, layout, activation: Activation::Silu };
                for machine in machines {
                    let cut = tiles(&conv, width % 2 == 0, machine);
                    assert!(
                        cut.shared_bytes <= machine.shared_bytes.into(),
                        "{conv:?} {machine:?}"
                    );
                    assert!(cut.threads <= 1024);
                    assert_eq!(cut.parts, (sizes.batch * cut.per_row).div_ceil(cut.stretch));
                }
            }
        }
    }
}
