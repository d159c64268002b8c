// Long filters, in both layouts: tiles in shared memory, multiplied by a banded matrix.
//
// Past a few dozen taps, FMAs cannot keep up with memory. So the tiles that pipeline.cuh or engine.cuh
// brings go to the tensor cores (band.cuh). A worker warp takes its few channels in turns.

using Past = Band<WIDTH, PAST>;
constexpr int HALO = Past::HALO, TURNS = CHANNELS / WORKERS;

DEVICE int channel_of_turn(int turn) { return warp() * TURNS + turn; }

DEVICE float bias_of_turn(Input biases, const Stretch& stretch, int turn) {
    return biases ? widen(biases[min(i64(stretch.channel) + channel_of_turn(turn), DIM - 1ll)], 0) : 0;
}

#if !BACKWARD
struct Memory {
    Past filter;
    Element x[Past::PLANE];
};

KERNEL causal_forward(Input x, Input w, Input b, Output y, i64 batch, i64 len, i64 tiles_in_row,
                      i64 tiles, const __grid_constant__ Maps maps) {
    const Stretch stretch(batch, len, tiles_in_row, tiles);
    Pipeline<Memory, HALO> pipeline(stretch, x, nullptr, y, maps);
    Memory& memory = zeroed_memory<Memory>();
    fill_bands(memory.filter, w, stretch.channel);

    Memory* first = in_channel(&memory, channel_of_turn(0));
    float biases[TURNS];
    UNROLLED(turn, TURNS) biases[turn] = bias_of_turn(b, stretch, turn);
    pipeline.work(memory, [&](const Position&, bool) {
        UNROLLED(turn, TURNS) {
            Memory& mine = in_neighbour(first, turn);
            Tile sums = Tile::filled(biases[turn]);
            mine.filter.apply(mine.x, sums);
            UNROLLED(i, Tile::SIZE) sums.at[i] = activate(sums.at[i]);
            __syncwarp();
            sums.write(mine.x);
        }
    });
}
#else
// The gradient of the sums is f32, and the tensor cores take 16 bits. So it goes in as two terms,
// the rounded value and what rounding lost. The first replaces dy.
constexpr int TERMS = SILU && ELEMENT != F32 ? 2 : 1;

struct Memory {
    Past filter;
    Band<WIDTH, FUTURE> transposed;
    Element x[Past::PLANE], dsum[TERMS][Past::PLANE];
};

KERNEL causal_backward(Input x, Input w, Input b, Input dy, Output dx, float* dw, float* db, i64 batch, i64 len,
                       i64 tiles_in_row, i64 tiles, i64 part_stride, const __grid_constant__ Maps maps) {
    const Stretch stretch(batch, len, tiles_in_row, tiles);
    Pipeline<Memory, HALO> pipeline(stretch, x, dy, dx, maps);
    Memory& memory = zeroed_memory<Memory>();
    fill_bands(memory.filter, w, stretch.channel);
    fill_bands(memory.transposed, w, stretch.channel);

    Memory* first = in_channel(&memory, channel_of_turn(0));
    float biases[TURNS], bias_sums[TURNS] = {};
    UNROLLED(turn, TURNS) biases[turn] = bias_of_turn(b, stretch, turn);
    BandGradient<WIDTH, PAST> tap_sums[TURNS];
    pipeline.work(memory, [&](const Position& tile, bool is_owned) {
        UNROLLED(turn, TURNS) {
            Memory& mine = in_neighbour(first, turn);
            Element *rounded = mine.dsum[0], *lost = mine.dsum[TERMS - 1];
            Tile sums = Tile::filled(biases[turn]);
            if (SILU) mine.filter.apply(mine.x, sums);
            Tile dsum = Tile::read(rounded);
            UNROLLED(i, Tile::SIZE) dsum.at[i] = activate_back(sums.at[i], dsum.at[i]);
            Terms terms;
            if (SILU) {
                terms = dsum.write_terms<TERMS>(rounded, lost);
                __syncwarp();
            }
            if (is_owned) {
                UNROLLED(i, Tile::SIZE) bias_sums[turn] += dsum.at[i];
                tap_sums[turn].add<TERMS>(mine.x, rounded, lost);
                Tile result = {};
                mine.transposed.apply<TERMS>(rounded, result, lost, &terms);
                __syncwarp();
                result.write(mine.x);
            }
            UNROLLED(term, TERMS) keep_as_halo<HALO>(mine.dsum[term] + spot(TILE), mine.dsum[term], tile.starts_row());
        }
    });

    UNROLLED(turn, TURNS) {
        i64 channel = i64(stretch.channel) + channel_of_turn(turn), slot = stretch.part * part_stride;
        if (channel >= DIM) break;
        tap_sums[turn].finish([&](int tap, float total) { atomicAdd(dw + slot + tap_index(channel, tap), total); });
        float total = warp_sum(bias_sums[turn]);
        if (lane() == 0) atomicAdd(db + slot + channel, total);
    }
}
#endif
