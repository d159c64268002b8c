// Moving tiles between a tensor and shared memory, where each channel's samples are contiguous.
//
// In NCW a block is one warp with one row. In NWH it takes CHANNELS channels, so that it reads whole
// sectors, and transposes them as it stages. Either way it walks a stretch of tiles along time, and
// the next tile waits in registers while this one is computed.
//
// The host also defines NWH, CHANNELS and CHANNEL_BYTES, the shared memory of one channel.

constexpr int ACROSS_CHANNELS = NWH ? CHANNELS / PIECE : 1;

extern __shared__ __align__(16) char shared_memory[];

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
    int bytes = channel * CHANNEL_BYTES + channel / PIECE * (128 / ACROSS_CHANNELS);
    return reinterpret_cast<T*>(reinterpret_cast<char*>(place) + bytes);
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

// Each thread moves the same pieces of every tile: its slots, which lie SLOT_STEPS apart in time.
constexpr int SLOT_STEPS = NWH ? THREADS / ACROSS_CHANNELS : THREADS * PIECE;

DEVICE int first_step() { return NWH ? threadIdx.x / ACROSS_CHANNELS : threadIdx.x * PIECE; }
DEVICE int first_channel() { return threadIdx.x % ACROSS_CHANNELS * PIECE; }

// The block's channels of one batch entry, in one tensor.
struct Rows {
    i64 channel;
    i64 origin;  // the index of the first channel at time 0
    u32 len;
    bool is_last;

    // Where this thread's piece of the tile at time t is.
    DEVICE Place place(i64 t, int slot) const {
        t += first_step();
        if (!NWH) return Place{origin + t, u32(t), len, is_last} + slot * SLOT_STEPS;
        i64 index = origin + t * DIM + first_channel() + i64(slot) * SLOT_STEPS * DIM;
        return {index, u32(channel + first_channel()), u32(t) + slot * SLOT_STEPS < len ? DIM : 0u};
    }
};

// The block's stretch of tiles.
struct Stretch {
    Rows rows;
    i64 part, start, end;
    bool is_last;

    DEVICE Stretch(i64 batch, i64 len, u32 per_row, u32 tiles) {
        // Neighbouring blocks take neighbouring memory.
        constexpr u32 GROUPS_OF_CHANNELS = (i64(DIM) + CHANNELS - 1) / CHANNELS;
        u32 block = blockIdx.x, n = block / GROUPS_OF_CHANNELS / per_row;
        u32 channel = (NWH ? block : block / per_row) % GROUPS_OF_CHANNELS * CHANNELS;
        u32 stretch = (NWH ? block / GROUPS_OF_CHANNELS : block) % per_row;
        i64 origin = n * len * DIM + channel * (NWH ? 1 : len);
        rows = {channel, origin, u32(len), batch * DIM * len - origin - len < PIECE};
        part = i64(n) * per_row + stretch;
        start = i64(stretch) * tiles * TILE - (ACCESS == SHIFTED ? u32(origin) % PIECE : 0);
        end = start + i64(min(tiles, u32(len - start + TILE - 1) / TILE)) * TILE;
        is_last = end >= len;
    }
};

// SAMPLES time steps on their way into shared memory.
template <int SAMPLES>
struct Incoming {
    static constexpr int SLOTS = (SAMPLES + SLOT_STEPS - 1) / SLOT_STEPS;
    Piece held[SLOTS];

    static DEVICE bool uses(int slot) {
        return (slot + 1) * SLOT_STEPS <= SAMPLES || first_step() < SAMPLES - slot * SLOT_STEPS;
    }
    DEVICE void fetch(Input tensor, const Rows& rows, i64 t) {
        UNROLLED(slot, SLOTS) held[slot] = uses(slot) ? rows.place(t, slot).load(tensor) : Piece{};
    }
    DEVICE void stage(Element* plane, const Rows& rows, i64 t) const {
        plane = in_channel(plane, first_channel()) + first_step();
        UNROLLED(slot, SLOTS) if (uses(slot)) {
            Element* to = plane + slot * SLOT_STEPS;
            if (NWH) {
                UNROLLED(i, PIECE) *in_channel(to, i) = held[slot].bits(i);
            } else {
                *reinterpret_cast<Piece*>(to) = rows.place(t, slot).trim(held[slot]);
            }
        }
    }
};

DEVICE void store_tile(Output tensor, const Rows& rows, i64 t, Element* plane) {
    plane = in_channel(plane, first_channel()) + first_step();
    UNROLLED(slot, Incoming<TILE>::SLOTS) if (Incoming<TILE>::uses(slot)) {
        Element* from = plane + slot * SLOT_STEPS;
        Piece piece = {};
        if (NWH) {
            UNROLLED(i, PIECE) piece.insert(i, *in_channel(from, i));
        } else {
            piece = *reinterpret_cast<Piece*>(from);
        }
        rows.place(t, slot).store(tensor, piece);
    }
}

// One warp copies the edge of this tile to where the next tile's halo is.
template <int SAMPLES>
DEVICE void keep_as_halo(Element* halo, const Element* edge) {
    for_each_of<SAMPLES * sizeof(Element) / 16, 32>(lane(), [&](int at) {
        reinterpret_cast<uint4*>(halo)[at] = reinterpret_cast<const uint4*>(edge)[at];
    });
}

// Fills the bands of the block's channels from a weight tensor.
template <int K, Direction D>
DEVICE void fill_bands(Band<K, D>& band, Input weights, const Rows& rows) {
    u32 offset = threadIdx.x % CHANNELS;
    i64 channel = rows.channel + offset;
    if (NWH && channel >= DIM) return;
    for_each_of<Band<K, D>::ENTRIES, THREADS / CHANNELS>(threadIdx.x / CHANNELS, [&](int entry) {
        in_channel(&band, offset)->fill(entry, weights + channel * (NWH ? 1 : K), NWH ? DIM : 1);
    });
}
