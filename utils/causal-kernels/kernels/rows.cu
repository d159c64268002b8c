// Short filters in NCW: a copy that computes on the way.
//
// A warp takes CHUNKS consecutive chunks of one row, with one 16-byte piece of each chunk in each
// lane. It issues every load before it uses the first, and warps follow the order of memory. The
// few samples that a lane needs from its neighbours pass through shuffles, so nothing is staged.
//
// A row of odd length starts off the 16-byte grid. Its warps then start early, on the grid of the
// flat tensor, and mask what belongs to the neighbouring rows.
//
// The host also defines CHUNKS, and ALIGN, the elements to which the start of a row is rounded down.
// A warp has the cache fetch what lies ANNOUNCED elements further on, for a warp that starts later.

constexpr int CHUNK = 32 * PIECE;
constexpr int REACH = WIDTH - 1;
constexpr int HALO_LANES = (REACH + PIECE - 1) / PIECE;

// One lane's share of a chunk.
struct Values {
    float at[PIECE];
};

// That share with the REACH samples before it, or after it.
struct Window {
    float at[PIECE + REACH];
};

DEVICE Window with_past(const Values& earlier, const Values& now) {
    Window window;
    UNROLLED(i, REACH) {
        int lanes = (REACH - i + PIECE - 1) / PIECE, index = lanes * PIECE - (REACH - i);
        float offered = lane() + lanes >= 32 ? earlier.at[index] : now.at[index];
        window.at[i] = __shfl_sync(WARP, offered, lane() + 32 - lanes);
    }
    UNROLLED(i, PIECE) window.at[REACH + i] = now.at[i];
    return window;
}

DEVICE Window with_future(const Values& now, const Values& later) {
    Window window;
    UNROLLED(i, PIECE) window.at[i] = now.at[i];
    UNROLLED(i, REACH) {
        int lanes = 1 + i / PIECE, index = i % PIECE;
        float offered = lane() < lanes ? later.at[index] : now.at[index];
        window.at[PIECE + i] = __shfl_sync(WARP, offered, lane() + lanes);
    }
    return window;
}

// The stretch of a row that this warp takes. Chunks -1 and CHUNKS are its halo.
struct Stretch {
    bool exists;
    i64 channel, part;
    int remaining;  // the samples from its start to the end of the row, as far as that matters
    Place mine;     // this lane's piece of chunk 0

    DEVICE Stretch(i64 batch, i64 len, u32 per_row) {
        u32 index = blockIdx.x * (THREADS / 32) + warp(), row = index / per_row, n = row / DIM;
        u32 stretch = index % per_row;
        i64 t = i64(stretch) * (CHUNKS * CHUNK) - (row * u32(len)) % ALIGN;
        channel = row % DIM;
        part = i64(n) * per_row + stretch;
        remaining = min(len - t, i64((CHUNKS + 1) * CHUNK));
        exists = n < batch && remaining > 0;
        mine = Place{row * len + t, u32(t), u32(len), (batch * DIM - 1 - row) * len < PIECE} + lane() * PIECE;
    }
    DEVICE bool reaches(int chunk) const { return chunk * CHUNK < remaining; }
    DEVICE Place place(int chunk) const { return mine + chunk * CHUNK; }

    DEVICE Piece load(Input tensor, int chunk) const {
        bool is_needed = chunk < 0 ? lane() >= 32 - HALO_LANES : chunk < CHUNKS || lane() < HALO_LANES;
        return is_needed ? place(chunk).load(tensor) : Piece{};
    }
    DEVICE void announce(Input tensor, i64 total) const {
        const i64 first = mine.index - lane() * PIECE + ANNOUNCED;
        if (!ANNOUNCED || first + CHUNKS * CHUNK > total) return;
        ::announce<CHUNKS * CHUNK * sizeof(Element)>([&](int at) { return tensor + first + at; });
    }
    DEVICE Values values(Piece piece, int chunk) const {
        Values values;
        piece = place(chunk).trim(piece);
        UNROLLED(i, PIECE) values.at[i] = piece[i];
        return values;
    }
};

struct Taps {
    float w[WIDTH], bias;

    DEVICE Taps(Input weights, Input biases, i64 channel) {
        UNROLLED(j, WIDTH) w[j] = weight(weights, tap_index(channel, j));
        bias = biases ? weight(biases, channel) : 0;
    }
    DEVICE float sum(const Window& x, int i) const {
        float sum = bias;
        UNROLLED(j, WIDTH) sum = fmaf(w[j], x.at[i + j], sum);
        return sum;
    }
};

#if !BACKWARD
KERNEL causal_forward(Input x, Input w, Input b, Output y, i64 batch, i64 len, i64 per_row,
                      i64) {
    const Stretch stretch(batch, len, per_row);
    if (!stretch.exists) return;
    Piece xs[CHUNKS + 1];
    UNROLLED(c, CHUNKS + 1) xs[c] = stretch.load(x, c - 1);
    const Taps taps(w, b, stretch.channel);
    stretch.announce(x, batch * DIM * len);

    Values earlier = stretch.values(xs[0], -1);
    UNROLLED(c, CHUNKS) {
        if (!stretch.reaches(c)) break;
        Values now = stretch.values(xs[c + 1], c), result;
        Window window = with_past(earlier, now);
        UNROLLED(i, PIECE) result.at[i] = activate(taps.sum(window, i));
        stretch.place(c).store(y, Piece::of(result.at));
        earlier = now;
    }
}
#else
// x and dy are read once. The sums before the activation are computed again, not stored.
KERNEL causal_backward(Input x, Input w, Input b, Input dy, Output dx, float* dw, float* db,
                       i64 batch, i64 len, i64 per_row, i64, i64 part_stride) {
    const Stretch stretch(batch, len, per_row);
    if (!stretch.exists) return;
    Piece xs[CHUNKS + 2], dys[CHUNKS + 1];
    xs[0] = stretch.load(x, -1);
    UNROLLED(c, CHUNKS + 1) {
        xs[c + 1] = stretch.load(x, c);
        dys[c] = stretch.load(dy, c);
    }
    const Taps taps(w, b, stretch.channel);
    stretch.announce(x, batch * DIM * len), stretch.announce(dy, batch * DIM * len);

    auto gradient_of_sums = [&](int c, const Values& x_earlier, const Values& x_now) {
        if (!stretch.reaches(c)) return Values{};
        Values dsum = stretch.values(dys[c], c);
        Window window = with_past(x_earlier, x_now);
        UNROLLED(i, PIECE) dsum.at[i] = activate_back(taps.sum(window, i), dsum.at[i]);
        return dsum;
    };

    float sums[WIDTH + 1] = {};  // dw, then db
    Values x_now = stretch.values(xs[1], 0);
    Values dsum = gradient_of_sums(0, stretch.values(xs[0], -1), x_now);
    UNROLLED(c, CHUNKS) {
        if (!stretch.reaches(c)) break;
        Values x_later = stretch.values(xs[c + 2], c + 1), result = {};
        Values dsum_later = gradient_of_sums(c + 1, x_now, x_later);
        Window window = with_future(dsum, dsum_later);
        UNROLLED(i, PIECE) {
            UNROLLED(j, WIDTH) {
                result.at[i] = fmaf(taps.w[j], window.at[i + REACH - j], result.at[i]);
                sums[j] = fmaf(x_now.at[i], window.at[i + REACH - j], sums[j]);
            }
            sums[WIDTH] += dsum.at[i];
        }
        stretch.place(c).store(dx, Piece::of(result.at));
        x_now = x_later;
        dsum = dsum_later;
    }

    // Lane j takes total j, so that one atomic instruction adds them all.
    float mine = 0;
    UNROLLED(j, WIDTH + 1) {
        float total = warp_sum(sums[j]);
        if (lane() == j) mine = total;
    }
    float* total = lane() < WIDTH ? dw + stretch.channel * WIDTH + lane() : db + stretch.channel;
    if (lane() <= WIDTH) atomicAdd(total + stretch.part * part_stride, mine);
}
#endif
