// Short filters with channels last: a window of registers that slides along time.
//
// Channels are contiguous, so a thread takes one piece of them and walks a stretch of time steps.
// It keeps the last WIDTH samples of each channel, and reads everything but the halo once. While it
// works on AHEAD steps, the loads of the next AHEAD are in flight.
//
// The host also defines ACROSS, the threads that lie side by side along the channels. The other
// threads of a block take the following stretches. ANNOUNCED says how many times AHEAD steps past
// its loads a warp has the cache fetch.

constexpr int REACH = WIDTH - 1, AHEAD = 8;
constexpr int BLOCK_CHANNELS = ACROSS * PIECE;
constexpr int BLOCK_STRETCHES = THREADS / ACROSS;

// A tensor, from the thread's channels at the start of its walk.
template <i64 STRIDE, class Pointer>
struct Rows {
    Pointer first;

    DEVICE Pointer at(int step) const { return first + step * STRIDE; }
};
template <i64 STRIDE>
using Read = Rows<STRIDE, const Element*>;
template <i64 STRIDE>
using Written = Rows<STRIDE, Element*>;

// This thread's channels, and the number of its stretch.
struct Seat {
    u32 block_channel, channel, part, stretch;

    DEVICE Seat() {
        constexpr u32 GROUPS = (i64(DIM) + BLOCK_CHANNELS - 1) / BLOCK_CHANNELS;
        part = blockIdx.x / GROUPS;
        block_channel = blockIdx.x % GROUPS * BLOCK_CHANNELS;
        channel = block_channel + threadIdx.x % ACROSS * PIECE;
        stretch = part * BLOCK_STRETCHES + threadIdx.x / ACROSS;
    }
    DEVICE Place place(i64 index) const {
        return ACCESS == EVEN ? Place{index, 0, PIECE} : Place{index, channel, DIM};
    }
};

// One walk within one sequence or batch entry. Steps count from its start.
struct Path : Seat {
    int t;           // where it starts in its sequence
    int owned, end;  // the steps whose results it stores, and how far it reads
    const Element* state;  // what came before the sequence, if not zeros
    const int* numbers;    // if NUMBERED, the sequence of each step, or a negative number for padding

    template <i64 STRIDE>
    DEVICE Piece past(Read<STRIDE> x, int back) const {
        if (back <= t) return place(-back * STRIDE).load(x.first);
        return state ? place(i64(REACH + t - back) * DIM + channel).load(state) : Piece{};
    }
    DEVICE int number(int step) const { return NUMBERED && u32(t + step) < u32(t + end) ? __ldg(numbers + step) : -1; }
};

// AHEAD steps of one tensor.
struct Batch {
    Piece at[AHEAD];

    template <i64 STRIDE>
    DEVICE Batch(const Path& path, Read<STRIDE> rows, int step) {
        const Element* first = rows.at(step);
        UNROLLED(s, AHEAD) at[s] = s < path.end - step ? path.place(s * STRIDE).load(first) : Piece{};
        if (ANNOUNCED) announce<AHEAD * BLOCK_CHANNELS * sizeof(Element)>([&](int at) {
            const int s = ANNOUNCED * AHEAD + at / BLOCK_CHANNELS;
            return s < path.end - step ? first + s * STRIDE + at % BLOCK_CHANNELS - lane() * PIECE : nullptr;
        });
    }
};

// The numbers of those steps.
struct Numbers {
    int at[AHEAD];

    DEVICE Numbers(const Path& path, int step) { UNROLLED(s, AHEAD) at[s] = path.number(step + s); }
};

// The filter, and the samples under it.
struct Slider : Filters {
    float x[WIDTH][PIECE];
    int numbers[WIDTH], own;

    template <class X>
    DEVICE Slider(const Path& path, X samples, Input weights, Input biases) : Filters(weights, biases, path.channel) {
        UNROLLED(j, REACH) {
            const Piece past = path.past(samples, REACH - j);
            UNROLLED(i, PIECE) x[j + 1][i] = past[i];
            numbers[j + 1] = max(path.number(j - REACH), -1);
        }
    }
    DEVICE void advance(Piece samples, int number) {
        UNROLLED(j, REACH) {
            UNROLLED(i, PIECE) x[j][i] = x[j + 1][i];
            numbers[j] = numbers[j + 1];
        }
        UNROLLED(i, PIECE) x[REACH][i] = samples[i];
        // Padding joins nothing, not even itself.
        numbers[REACH] = max(number, -1), own = number < 0 ? -2 : number;
    }
    // Whether tap j's sample is of the newest one's sequence. Multiplying by zero would let a NaN through.
    DEVICE bool joins(int j) const { return !NUMBERED || numbers[j] == own; }

    DEVICE float sum(int i) const {
        float sum = bias[i];
        UNROLLED(j, WIDTH) if (joins(j)) sum = fmaf(w[j][i], x[j][i], sum);
        return sum;
    }
};

#if !BACKWARD
template <class X, i64 STRIDE>
DEVICE void walk(const Path& path, X x, Input w, Input b, Written<STRIDE> y) {
    Batch next(path, x, 0);
    Numbers next_numbers(path, 0);
    Slider slider(path, x, w, b);
    for (int step = 0; step < path.owned; step += AHEAD) {
        const Batch xs = next;
        const Numbers numbers = next_numbers;
        next = Batch(path, x, step + AHEAD), next_numbers = Numbers(path, step + AHEAD);
        Element* first = y.at(step);
        UNROLLED(s, AHEAD) {
            slider.advance(xs.at[s], numbers.at[s]);
            float result[PIECE];
            UNROLLED(i, PIECE) result[i] = activate(slider.sum(i));
            Piece piece = Piece::of(result);
            UNROLLED(i, PIECE / PER_WORD) piece.words[i] &= slider.joins(REACH) ? ~0u : 0;
            if (s < path.owned - step) path.place(s * STRIDE).store(first, piece);
        }
    }
}
#else
using Sums = float[WIDTH + 1][PIECE];  // a thread's share of dw, and then of db

// Each step spreads its gradient over the WIDTH samples under the filter. The oldest of them is then
// complete, so dx trails by REACH steps, and the walk runs that far past the end of its stretch.
template <class X, class Dy, i64 STRIDE>
DEVICE void walk(const Path& path, X x, Input w, Input b, Dy dy, Written<STRIDE> dx, Sums& sums) {
    Batch next_x(path, x, 0), next_dy(path, dy, 0);
    Numbers next_numbers(path, 0);
    Slider slider(path, x, w, b);
    float pending[WIDTH + 1][PIECE] = {};
    for (int step = 0; step < path.owned + REACH; step += AHEAD) {
        const Batch xs = next_x, dys = next_dy;
        const Numbers numbers = next_numbers;
        next_x = Batch(path, x, step + AHEAD), next_dy = Batch(path, dy, step + AHEAD);
        next_numbers = Numbers(path, step + AHEAD);
        Element* first = dx.at(step);
        UNROLLED(s, AHEAD) {
            slider.advance(xs.at[s], numbers.at[s]);
            UNROLLED(i, PIECE) {
                const float dsum = activate_back(slider.sum(i), dys.at[s][i]);
                const float counted = s < path.owned - step ? dsum : 0.0f;
                UNROLLED(j, WIDTH) {
                    pending[j][i] = pending[j + 1][i];
                    if (!slider.joins(j)) continue;
                    pending[j][i] = fmaf(slider.w[j][i], dsum, pending[j][i]);
                    sums[j][i] = fmaf(slider.x[j][i], counted, sums[j][i]);
                }
                if (slider.joins(REACH)) sums[WIDTH][i] += counted;
            }
            const Piece piece = Piece::of(pending[0]);
            if (u32(step + s - REACH) < path.owned) path.place((s - REACH) * STRIDE).store(first, piece);
        }
    }
}

// The block adds up its stretches first, which also makes the atomics contiguous.
DEVICE void add_sums(const Seat& seat, const Sums& sums, float* dw, float* db, i64 part_stride) {
    __shared__ float shares[WIDTH + 1][THREADS * PIECE];
    UNROLLED(j, WIDTH + 1) UNROLLED(i, PIECE) shares[j][threadIdx.x * PIECE + i] = sums[j][i];
    __syncthreads();
    for (int index = threadIdx.x; index < (WIDTH + 1) * BLOCK_CHANNELS; index += THREADS) {
        const bool is_tap = index < WIDTH * BLOCK_CHANNELS, goes_by_channel = is_tap && !TAPS_FIRST;
        const int j = goes_by_channel ? index % WIDTH : index / BLOCK_CHANNELS;
        const int offset = goes_by_channel ? index / WIDTH : index % BLOCK_CHANNELS;
        float total = 0;
        for (int s = 0; s < BLOCK_STRETCHES; s++) total += shares[j][s * BLOCK_CHANNELS + offset];
        const i64 channel = seat.block_channel + offset;
        if (channel < DIM) atomicAdd((is_tap ? dw + tap_index(channel, j) : db + channel) + seat.part * part_stride, total);
    }
}
#endif
