// Long filters, in both layouts: tiles in shared memory, multiplied by a banded matrix.
//
// Past a few dozen taps, FMAs cannot keep up with memory. So the tiles that pipeline.cuh brings go to
// the tensor cores (band.cuh). A worker warp takes its few channels in turns.

using Past = Band<WIDTH, PAST>;
constexpr int HALO = Past::HALO, TURNS = CHANNELS / (THREADS / 32 - FIRST_WORKER);

DEVICE int channel_of_turn(int turn) { return (warp() - FIRST_WORKER) * TURNS + turn; }

DEVICE float bias_of_turn(Input biases, const Stretch& stretch, int turn) {
    return widen(biases[min(i64(stretch.channel) + channel_of_turn(turn), DIM - 1ll)], 0);
}

#if !BACKWARD
struct Memory {
    Past filter;
    Element x[SIDES][Past::PLANE];
};

KERNEL causal_forward(Input x, Input w, Input b, Output y, i64 batch, i64 len, i64 tiles_in_row,
                      i64 tiles) {
    const Stretch stretch(batch, len, tiles_in_row, tiles);
    Pipeline<Memory, HALO> pipeline(stretch, x, nullptr, y);
    Memory& memory = zeroed_memory<Memory>();
    fill_bands(memory.filter, w, stretch.channel);
    if (only_carries()) return pipeline.carry(memory);

    Memory* first = in_channel(&memory, channel_of_turn(0));
    float biases[TURNS];
    UNROLLED(turn, TURNS) biases[turn] = bias_of_turn(b, stretch, turn);
    pipeline.work(memory, [&](const Position&, int side, bool) {
        UNROLLED(turn, TURNS) {
            Memory& mine = in_neighbour(first, turn);
            Tile sums = Tile::filled(biases[turn]);
            mine.filter.apply(mine.x[side], sums);
            UNROLLED(i, Tile::SIZE) sums.at[i] = activate(sums.at[i]);
            __syncwarp();
            sums.write(mine.x[side]);
        }
    });
}
#else
// The gradient of the sums is f32, and the tensor cores take 16 bits. So it goes in as two terms,
// the rounded value and what rounding lost.
constexpr int TERMS = SILU && ELEMENT != F32 ? 2 : 1;

struct Memory {
    Past filter;
    Band<WIDTH, FUTURE> transposed;
    Element x[SIDES][Past::PLANE], dsum[SIDES + TERMS - 1][Past::PLANE];

    // The first term replaces dy. Carriers never touch the second, so both sides share it.
    DEVICE Element* term(int term, int side) { return dsum[term ? SIDES : side]; }
};

KERNEL causal_backward(Input x, Input w, Input b, Input dy, Output dx, float* dw, float* db,
                       i64 batch, i64 len, i64 tiles_in_row, i64 tiles, i64 part_stride) {
    const Stretch stretch(batch, len, tiles_in_row, tiles);
    Pipeline<Memory, HALO> pipeline(stretch, x, dy, dx);
    Memory& memory = zeroed_memory<Memory>();
    fill_bands(memory.filter, w, stretch.channel);
    fill_bands(memory.transposed, w, stretch.channel);
    if (only_carries()) return pipeline.carry(memory);

    Memory* first = in_channel(&memory, channel_of_turn(0));
    float biases[TURNS], bias_sums[TURNS] = {};
    UNROLLED(turn, TURNS) biases[turn] = bias_of_turn(b, stretch, turn);
    BandGradient<WIDTH, PAST> tap_sums[TURNS];
    pipeline.work(memory, [&](const Position& tile, int side, bool is_owned) {
        UNROLLED(turn, TURNS) {
            Memory& mine = in_neighbour(first, turn);
            Element *rounded = mine.term(0, side), *lost = mine.term(TERMS - 1, side);
            Tile dsum = Tile::read(rounded);
            if (SILU) {
                Tile sums = Tile::filled(biases[turn]);
                mine.filter.apply(mine.x[side], sums);
                UNROLLED(i, Tile::SIZE) dsum.at[i] = activate_back(sums.at[i], dsum.at[i]);
                Tile rest = dsum;
                UNROLLED(term, TERMS) rest = rest.write(mine.term(term, side));
                __syncwarp();
            }
            if (is_owned) {
                UNROLLED(i, Tile::SIZE) bias_sums[turn] += dsum.at[i];
                tap_sums[turn].add<TERMS>(mine.x[side], rounded, lost);
                Tile result = {};
                mine.transposed.apply<TERMS>(rounded, result, lost);
                __syncwarp();
                result.write(mine.x[side]);
            }
            UNROLLED(term, TERMS) {
                Element* halo = mine.term(term, (side + 1) % SIDES) + spot(TILE);
                keep_as_halo<HALO>(halo, mine.term(term, side), tile.starts_row());
            }
        }
    });

    UNROLLED(turn, TURNS) {
        i64 channel = i64(stretch.channel) + channel_of_turn(turn), slot = stretch.part * part_stride;
        if (channel >= DIM) break;
        tap_sums[turn].finish([&](int tap, float total) {
            atomicAdd(dw + slot + (NWH ? i64(tap) * DIM + channel : channel * WIDTH + tap), total);
        });
        float total = warp_sum(bias_sums[turn]);
        if (lane() == 0) atomicAdd(db + slot + channel, total);
    }
}
#endif
