// Hyena's back-to-back block in one pass over memory.
//
// One warp walks one row in tiles. All four filters are bands (band.cuh), whose results land in the
// same lanes, so the gates between them are plain multiplications. Only what another filter reads
// goes back through shared memory, in the tensors' type.
//
// The host also defines PROJ_WIDTH. WIDTH is the mixer's.

using Projection = Band<PROJ_WIDTH, PAST>;
constexpr int PROJ_HALO = Projection::HALO, MIXER_HALO = Offsets<WIDTH, PAST>::HALO;
static_assert(PROJ_HALO + MIXER_HALO <= TILE, "one extra tile must cover both halos");

// Row i of the three that x has for each channel.
DEVICE Position third(Position at, int i) {
    at.origin = 3 * at.origin + i64(i) * at.len;
    return at;
}

struct Projections {
    Projection filters[3];
    Element x[3][Projection::PLANE];

    DEVICE Tile compute(int i) const {
        Tile sums = {};
        filters[i].apply(x[i], sums);
        return sums;
    }
};

#if !BACKWARD
struct Memory {
    Projections p;
    Band<WIDTH, PAST> mixer;
    Element gate[Offsets<WIDTH, PAST>::PLANE];
};

// A stretch that starts inside its row first computes one more tile, for the mixer's halo.
KERNEL causal_forward(Input x, Input w_proj, Input w_mixer, Input skips, Output y, Output y_gated,
                      i64 batch, i64 len, i64 tiles_in_row, i64 tiles) {
    const Stretch stretch(batch, len, tiles_in_row, tiles);
    const i64 channel = stretch.channel;
    Cargo<PROJ_HALO + TILE> xs[3];
    Position next = stretch[stretch.wider_start()];
    auto fetch = [&] { UNROLLED(i, 3) xs[i].fetch(x, third(next, i) - PROJ_HALO); };
    fetch();
    Memory& memory = zeroed_memory<Memory>();
    UNROLLED(i, 3) fill_bands(memory.p.filters[i], w_proj, 3 * channel + i);
    fill_bands(memory.mixer, w_mixer, channel);
    const Tile skip = Tile::filled(widen(skips[channel], 0));

    for (u32 tile = stretch.wider_start(); tile < stretch.end; tile++) {
        const Position at = next;
        UNROLLED(i, 3) xs[i].stage(memory.p.x[i], third(at, i) - PROJ_HALO);
        next = at.ends_row() ? stretch[tile + 1] : at + TILE;
        if (tile + 1 < stretch.end) fetch();
        __syncwarp();
        Tile p0 = memory.p.compute(0), gate = memory.p.compute(1) * memory.p.compute(2);
        gate.write(memory.gate + MIXER_HALO);
        __syncwarp();
        Tile mixed = skip * gate;
        memory.mixer.apply(memory.gate, mixed);
        mixed.write(memory.p.x[0]);
        (mixed * p0).write(memory.p.x[1]);
        __syncwarp();
        if (tile >= stretch.start) {
            Cargo<TILE>::store(y, at, memory.p.x[0]);
            Cargo<TILE>::store(y_gated, at, memory.p.x[1]);
        }
        keep_as_halo<MIXER_HALO>(memory.gate, memory.gate + TILE, at.ends_row());
        __syncwarp();
    }
}
#else
struct Memory {
    Projections p;
    Band<PROJ_WIDTH, FUTURE> transposed[3];
    Band<WIDTH, FUTURE> mixer;
    // dy arrives in the plane of dmixed, and y in that of dp[0].
    Element gate[TILE], dmixed[Offsets<WIDTH, FUTURE>::PLANE], dp[3][Projection::PLANE];
};

// The walk goes back in time, as in pipeline.cuh.
KERNEL causal_backward(Input x, Input w_proj, Input w_mixer, Input skips, Input y, Input dy, Output dx,
                       float* dw_proj, float* dw_mixer, float* dskip, i64 batch, i64 len,
                       i64 tiles_in_row, i64 tiles, i64 part_stride) {
    const Stretch stretch(batch, len, tiles_in_row, tiles);
    const i64 channel = stretch.channel;
    Cargo<PROJ_HALO + TILE> xs[3];
    Cargo<TILE> ys, dys;
    Position next = stretch[stretch.wider_end() - 1];
    auto fetch = [&] {
        UNROLLED(i, 3) xs[i].fetch(x, third(next, i) - PROJ_HALO);
        ys.fetch(y, next);
        dys.fetch(dy, next);
    };
    fetch();
    Memory& memory = zeroed_memory<Memory>();
    UNROLLED(i, 3) {
        fill_bands(memory.p.filters[i], w_proj, 3 * channel + i);
        fill_bands(memory.transposed[i], w_proj, 3 * channel + i);
    }
    fill_bands(memory.mixer, w_mixer, channel);
    const Tile skip = Tile::filled(widen(skips[channel], 0));
    BandGradient<PROJ_WIDTH, PAST> proj_sums[3];
    BandGradient<WIDTH, FUTURE> mixer_sums;

    for (u32 tile = stretch.wider_end(); tile-- > stretch.start;) {
        const Position at = next;
        UNROLLED(i, 3) xs[i].stage(memory.p.x[i], third(at, i) - PROJ_HALO);
        ys.stage(memory.dp[0], at);
        dys.stage(memory.dmixed, at);
        next = stretch[tile - 1];
        if (tile > stretch.start) fetch();
        __syncwarp();
        Tile dgated = Tile::read(memory.dmixed), dmixed = dgated * memory.p.compute(0);
        (dgated * Tile::read(memory.dp[0])).write(memory.dp[0]);
        dmixed.write(memory.dmixed);
        __syncwarp();
        Tile dgate = skip * dmixed, p1 = memory.p.compute(1), p2 = memory.p.compute(2);
        memory.mixer.apply(memory.dmixed, dgate);
        (p1 * p2).write(memory.gate);
        (dgate * p2).write(memory.dp[1]);
        (dgate * p1).write(memory.dp[2]);
        __syncwarp();
        if (tile < stretch.end) {
            Tile results[3] = {};
            mixer_sums.add(memory.dmixed, memory.gate);
            UNROLLED(i, 3) {
                proj_sums[i].add(memory.p.x[i], memory.dp[i]);
                memory.transposed[i].apply(memory.dp[i], results[i]);
            }
            __syncwarp();
            UNROLLED(i, 3) results[i].write(memory.p.x[i]);
            __syncwarp();
            UNROLLED(i, 3) Cargo<TILE>::store(dx, third(at, i), memory.p.x[i]);
        }
        keep_as_halo<MIXER_HALO>(memory.dmixed + TILE, memory.dmixed, at.starts_row());
        UNROLLED(i, 3) keep_as_halo<PROJ_HALO>(memory.dp[i] + TILE, memory.dp[i], at.starts_row());
        __syncwarp();
    }

    const i64 slot = stretch.part * part_stride;
    UNROLLED(i, 3) proj_sums[i].finish([&](int tap, float total) {
        atomicAdd(dw_proj + slot + (3 * channel + i) * PROJ_WIDTH + tap, total);
    });
    mixer_sums.finish([&](int tap, float total) {
        atomicAdd(dw_mixer + slot + channel * WIDTH + tap, total);
        // The skip acts as a second last tap.
        if (tap == WIDTH - 1) atomicAdd(dskip + slot + channel, total);
    });
}
#endif
