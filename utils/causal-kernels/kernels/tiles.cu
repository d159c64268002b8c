// Long filters, in both layouts: tiles in shared memory, multiplied by a banded matrix.
//
// Past a few dozen taps, FMAs cannot keep up with memory. Each warp takes the tile of one channel
// at a time to the tensor cores (band.cuh), and its result leaves through the plane that x came in.

using Past = Band<WIDTH, PAST>;
constexpr int HALO = Past::HALO, WARPS = THREADS / 32;

DEVICE int channel_of_turn(int turn) { return turn * WARPS + warp(); }

DEVICE float bias_of_turn(Input biases, const Rows& rows, int turn) {
    return widen(biases[min(rows.channel + channel_of_turn(turn), DIM - 1ll)], 0);
}

#if !BACKWARD
struct Memory {
    Past filter;
    Element x[Past::WINDOW];
};

KERNEL causal_forward(Input x, Input w, Input b, Output y, i64 batch, i64 len, i64 per_row,
                      i64 tiles) {
    const Stretch stretch(batch, len, per_row, tiles);
    const Rows& rows = stretch.rows;
    Incoming<HALO + TILE> xs;
    xs.fetch(x, rows, stretch.start - HALO);
    Memory& memory = zeroed_memory<Memory>();
    fill_bands(memory.filter, w, rows);
    float biases[CHANNELS / WARPS];
    UNROLLED(turn, CHANNELS / WARPS) biases[turn] = bias_of_turn(b, rows, turn);

    for (i64 t = stretch.start; t < stretch.end; t += TILE) {
        xs.stage(memory.x, rows, t - HALO);
        if (t + TILE < stretch.end) xs.fetch(x, rows, t + TILE - HALO);
        __syncthreads();
        UNROLLED(turn, CHANNELS / WARPS) {
            Memory& mine = *in_channel(&memory, channel_of_turn(turn));
            Tile sums = Tile::filled(biases[turn]);
            mine.filter.apply(mine.x, sums);
            UNROLLED(i, Tile::SIZE) sums.at[i] = activate(sums.at[i]);
            __syncwarp();
            sums.write(mine.x);
        }
        __syncthreads();
        store_tile(y, rows, t, memory.x);
        __syncthreads();
    }
}
#else
// The gradient of the sums is f32, and the tensor cores take 16 bits. So it goes in as two terms,
// the rounded value and what rounding lost.
constexpr int TERMS = SILU && ELEMENT != F32 ? 2 : 1;

struct Memory {
    Past filter;
    Band<WIDTH, FUTURE> transposed;
    Element x[Past::WINDOW], dsum[TERMS][Past::WINDOW];
};

// dx needs the future, so the walk goes back in time and keeps the start of each tile for the next.
// A stretch that ends inside its row first computes one more tile, only for that.
KERNEL causal_backward(Input x, Input w, Input b, Input dy, Output dx, float* dw, float* db,
                       i64 batch, i64 len, i64 per_row, i64 tiles, i64 part_stride) {
    const Stretch stretch(batch, len, per_row, tiles);
    const Rows& rows = stretch.rows;
    const i64 latest = stretch.is_last ? stretch.end - TILE : stretch.end;
    Incoming<HALO + TILE> xs;
    Incoming<TILE> dys;
    xs.fetch(x, rows, latest - HALO);
    dys.fetch(dy, rows, latest);
    Memory& memory = zeroed_memory<Memory>();
    fill_bands(memory.filter, w, rows);
    fill_bands(memory.transposed, w, rows);
    float biases[CHANNELS / WARPS], bias_sums[CHANNELS / WARPS] = {};
    UNROLLED(turn, CHANNELS / WARPS) biases[turn] = bias_of_turn(b, rows, turn);
    BandGradient<WIDTH, PAST> tap_sums[CHANNELS / WARPS];

    for (i64 t = latest; t >= stretch.start; t -= TILE) {
        const bool is_owned = t < stretch.end;
        xs.stage(memory.x, rows, t - HALO);
        dys.stage(memory.dsum[0], rows, t);
        if (t > stretch.start) {
            xs.fetch(x, rows, t - TILE - HALO);
            dys.fetch(dy, rows, t - TILE);
        }
        __syncthreads();
        UNROLLED(turn, CHANNELS / WARPS) {
            Memory& mine = *in_channel(&memory, channel_of_turn(turn));
            Tile dsum = Tile::read(mine.dsum[0]);
            if (SILU) {
                Tile sums = Tile::filled(biases[turn]);
                mine.filter.apply(mine.x, sums);
                UNROLLED(i, Tile::SIZE) dsum.at[i] = activate_back(sums.at[i], dsum.at[i]);
                Tile rest = dsum;
                UNROLLED(term, TERMS) rest = rest.write(mine.dsum[term]);
                __syncwarp();
            }
            Tile result = {};
            if (is_owned) {
                const Element* terms[TERMS];
                UNROLLED(term, TERMS) terms[term] = mine.dsum[term];
                UNROLLED(term, TERMS) mine.transposed.apply(terms[term], result);
                tap_sums[turn].add(mine.x, terms);
                UNROLLED(i, Tile::SIZE) bias_sums[turn] += dsum.at[i];
            }
            __syncwarp();
            result.write(mine.x);
            UNROLLED(term, TERMS) keep_as_halo<HALO>(mine.dsum[term] + TILE, mine.dsum[term]);
        }
        __syncthreads();
        if (is_owned) store_tile(dx, rows, t, memory.x);
        __syncthreads();
    }

    UNROLLED(turn, CHANNELS / WARPS) {
        i64 channel = rows.channel + channel_of_turn(turn), slot = stretch.part * part_stride;
        if (channel >= DIM) break;
        tap_sums[turn].finish([&](int tap, float total) {
            atomicAdd(dw + slot + (NWH ? i64(tap) * DIM + channel : channel * WIDTH + tap), total);
        });
        float total = warp_sum(bias_sums[turn]);
        if (lane() == 0) atomicAdd(db + slot + channel, total);
    }
}
#endif
