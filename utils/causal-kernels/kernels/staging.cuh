// Moving tiles between a tensor and shared memory, where each channel's samples are contiguous.
//
// In NCW a block takes one channel. In NWH it takes CHANNELS of them, so that it reads whole sectors,
// and transposes them in registers: a thread loads as many time steps as fill a word, for a few
// channels, and stores one word for each channel.
//
// The host also defines NWH, ENGINE, CHANNELS and CHANNEL_BYTES, the shared memory of one channel.

constexpr int ACROSS_CHANNELS = NWH ? CHANNELS / PIECE : 1;

extern __shared__ __align__(1024) char shared_memory[];

// Shares out COUNT items among SHARERS threads, of which this is number `mine`.
template <int COUNT, int SHARERS, class Work>
DEVICE void for_each_of(int mine, Work work) {
    UNROLLED(round, (COUNT + SHARERS - 1) / SHARERS) {
        if (mine < COUNT - round * SHARERS) work(mine + round * SHARERS);
    }
}

// The same place in another channel's memory. The skew keeps the transposition free of conflicts.
template <class T>
DEVICE T* in_channel(T* place, u32 channel) {
    u32 piece = channel / PIECE;
    // With an even GROUPS, the groups of one row take every second 16 bytes of the banks.
    u32 between_groups = 16 * (piece + (ACROSS_CHANNELS == 4 ? piece & 2 : 0));
    u32 skew = ENGINE ? 0 : GROUPS % 2 ? piece * (128 / ACROSS_CHANNELS) : between_groups;
    return reinterpret_cast<T*>(reinterpret_cast<char*>(place) + channel * CHANNEL_BYTES + skew);
}

// Like `in_channel`, among the channels of one piece, where it costs no arithmetic.
template <class T>
DEVICE T& in_neighbour(T* place, int channel) {
    return *reinterpret_cast<T*>(reinterpret_cast<char*>(place) + channel * CHANNEL_BYTES);
}

// Channel 0's memory, with every channel's set to zero.
template <class Memory>
DEVICE Memory& zeroed_memory() {
    static_assert(sizeof(Memory) <= CHANNEL_BYTES, "the host must allow more shared memory");
    for_each_of<(CHANNELS * CHANNEL_BYTES + 128) / 16, THREADS>(threadIdx.x, [](int at) {
        reinterpret_cast<uint4*>(shared_memory)[at] = {};
    });
    __syncthreads();
    return *reinterpret_cast<Memory*>(shared_memory);
}

// A thread moves RUN time steps at once, which takes LOADS pieces. It has the same runs in every
// tile: its slots, which lie SLOT_STEPS apart in time.
constexpr int RUN = NWH ? PER_WORD : PIECE, LOADS = NWH ? RUN : 1;
constexpr int SLOT_STEPS = THREADS / ACROSS_CHANNELS * RUN;
static_assert(ENGINE || GROUPS % 2 || SLOT_STEPS % ROW == 0, "slots must be whole rows apart");
using Run = Packed<RUN>;

DEVICE int first_step() { return threadIdx.x / ACROSS_CHANNELS * RUN; }
DEVICE int first_channel() { return threadIdx.x % ACROSS_CHANNELS * PIECE; }

// One tile of the block's channels, in one tensor.
struct Position {
    i64 channel;
    i64 origin;  // the index of the first channel at time 0 of this batch entry
    i64 time;
    u32 len;
    bool is_last;  // less than a piece follows this row in memory

    DEVICE Position operator+(int steps) const { return {channel, origin, time + steps, len, is_last}; }
    DEVICE Position operator-(int steps) const { return *this + -steps; }
    DEVICE bool starts_row() const { return time <= 0; }
    DEVICE bool ends_row() const { return time + TILE >= len; }

    // Where this thread's piece is, `steps` after its first.
    DEVICE Place place(int steps) const {
        i64 t = time + first_step();
        if (!NWH) return Place{origin + t, u32(t), len, is_last} + steps;
        i64 index = origin + t * DIM + first_channel() + i64(steps) * DIM;
        return {index, u32(channel + first_channel()), u32(t) + steps < len ? DIM : 0u};
    }
};

// A channel's tiles are numbered through the whole batch. A block takes those from `start` to `end`.
struct Stretch {
    i64 batch, len;
    u32 tiles_in_row, channel, part, start, end;

    DEVICE Stretch(i64 batch, i64 len, u32 tiles_in_row, u32 tiles)
        : batch(batch), len(len), tiles_in_row(tiles_in_row) {
        // Neighbouring blocks take neighbouring channels.
        constexpr u32 GROUPS_OF_CHANNELS = (i64(DIM) + CHANNELS - 1) / CHANNELS;
        channel = blockIdx.x % GROUPS_OF_CHANNELS * CHANNELS;
        part = blockIdx.x / GROUPS_OF_CHANNELS;
        start = part * tiles;
        end = min(start + tiles, u32(batch) * tiles_in_row);
    }

    // The same, with one more tile at that end if it is inside a row.
    DEVICE u32 wider_start() const { return start - (start % tiles_in_row != 0); }
    DEVICE u32 wider_end() const { return end + (end % tiles_in_row != 0); }

    DEVICE Position operator[](u32 tile) const {
        i64 origin = tile / tiles_in_row * len * DIM + channel * (NWH ? 1 : len);
        i64 time = i64(tile % tiles_in_row) * TILE - (ACCESS == SHIFTED ? u32(origin) % PIECE : 0);
        return {channel, origin, time, u32(len), batch * DIM * len - origin - len < PIECE};
    }
};

// A block walks its stretch one tile in each step. dx needs the future, so the backward walk goes back
// in time. If its stretch ends inside a row it first computes one more tile, which it does not own.
struct Steps {
    const Stretch& stretch;
    u32 first;
    int steps;

    DEVICE Steps(const Stretch& stretch) : stretch(stretch) {
        const u32 end = BACKWARD ? stretch.wider_end() : stretch.end;
        first = BACKWARD ? end - 1 : stretch.start;
        steps = end - stretch.start;
    }
    DEVICE u32 tile(int step) const { return BACKWARD ? first - step : first + step; }
    DEVICE Position at(int step) const { return stretch[tile(step)]; }
    DEVICE bool owns(int step) const { return step >= 0 && (!BACKWARD || tile(step) < stretch.end); }
};

// Element i of each of the `rows`, packed.
template <int ROWS, class Row>
DEVICE Packed<ROWS> column(const Row (&rows)[ROWS], int i) {
    Packed<ROWS> column;
    UNROLLED(word, ROWS / PER_WORD) {
        auto part = [&](int row) { return rows[word * PER_WORD + row].words[i / PER_WORD]; };
        u32 halves = i % PER_WORD ? 0x7632 : 0x5410;
        column.words[word] = PER_WORD == 1 ? part(0) : __byte_perm(part(0), part(PER_WORD - 1), halves);
    }
    return column;
}

// SAMPLES time steps in registers, on their way between a tensor and a plane.
template <int SAMPLES>
struct Cargo {
    static constexpr int SLOTS = (SAMPLES + SLOT_STEPS - 1) / SLOT_STEPS;
    Piece held[SLOTS][LOADS];

    static DEVICE bool uses(int slot) {
        return (slot + 1) * SLOT_STEPS <= SAMPLES || first_step() < SAMPLES - slot * SLOT_STEPS;
    }
    // This thread's part of a plane. In NWH it has one for each of PIECE channels.
    static DEVICE Run& run(Element* plane, int slot, int channel = 0) {
        plane = in_channel(plane, first_channel()) + spot(first_step()) + spot(slot * SLOT_STEPS);
        return in_neighbour(reinterpret_cast<Run*>(plane), channel);
    }

    DEVICE void fetch(Input tensor, const Position& at) {
        UNROLLED(slot, SLOTS) UNROLLED(step, LOADS) {
            held[slot][step] = uses(slot) ? at.place(slot * SLOT_STEPS + step).load(tensor) : Piece{};
        }
    }
    DEVICE void stage(Element* plane, const Position& at) const {
        UNROLLED(slot, SLOTS) if (uses(slot)) {
#if NWH
            UNROLLED(i, PIECE) run(plane, slot, i) = column(held[slot], i);
#else
            run(plane, slot) = at.place(slot * SLOT_STEPS).trim(held[slot][0]);
#endif
        }
    }
    static DEVICE void store(Output tensor, const Position& at, Element* plane) {
        UNROLLED(slot, SLOTS) if (uses(slot)) {
#if NWH
            Run runs[PIECE];
            UNROLLED(i, PIECE) runs[i] = run(plane, slot, i);
            UNROLLED(step, LOADS) at.place(slot * SLOT_STEPS + step).store(tensor, column(runs, step));
#else
            at.place(slot * SLOT_STEPS).store(tensor, run(plane, slot));
#endif
        }
    }
};

// One warp copies the edge of this tile to where the next tile's halo is. A new row's halo is zero.
template <int SAMPLES>
DEVICE void keep_as_halo(Element* halo, const Element* edge, bool is_new_row) {
    for_each_of<SAMPLES / PIECE, 32>(lane(), [&](int piece) {
        u32 at = spot(piece * PIECE);
        uint4 samples = *reinterpret_cast<const uint4*>(edge + at);
        *reinterpret_cast<uint4*>(halo + at) = is_new_row ? uint4{} : samples;
    });
}

// Fills the bands of the block's channels, from `first` on, from a weight tensor.
template <int K, Direction D>
DEVICE void fill_bands(Band<K, D>& band, Input weights, i64 first) {
    u32 offset = threadIdx.x % CHANNELS;
    i64 channel = first + offset;
    if (NWH && channel >= DIM) return;
    for_each_of<Band<K, D>::ENTRIES, THREADS / CHANNELS>(threadIdx.x / CHANNELS, [&](int entry) {
        in_channel(&band, offset)->fill(entry, weights + tap_index<K>(channel, 0), TAPS_FIRST ? DIM : 1);
    });
}
