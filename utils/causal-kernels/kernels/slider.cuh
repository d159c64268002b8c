// Short filters with channels last: a window of registers that slides along time.
//
// Channels are contiguous, so a thread takes one piece of them and walks a stretch of time steps.
// It keeps the last WIDTH samples of each channel, and reads everything but the halo once. While it
// works on AHEAD steps, the loads of the next AHEAD are in flight.
//
// A `Path` says where a walk's samples are: columns.cu and packed.cu each have one. It has `owned`,
// the number of steps whose results it stores, and `load`, `load_past`, `store` and `parameter`.
//
// The host also defines AHEAD, and ACROSS, the threads that lie side by side along the channels.
// The other threads of a block take the following stretches.

constexpr int REACH = WIDTH - 1;
constexpr int BLOCK_CHANNELS = ACROSS * PIECE;
constexpr int BLOCK_STRETCHES = THREADS / ACROSS;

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

// AHEAD steps of one tensor.
struct Batch {
    Piece at[AHEAD];

    template <class Path, class Tensor>
    DEVICE Batch(const Path& path, Tensor tensor, int step) {
        UNROLLED(s, AHEAD) at[s] = path.load(tensor, step, s);
    }
};

// The filter, and the samples under it.
struct Slider {
    float w[WIDTH][PIECE], bias[PIECE], x[WIDTH][PIECE];

    template <class Path, class Tensor>
    DEVICE Slider(const Path& path, Tensor samples, Input weights, Input biases) {
        UNROLLED(j, WIDTH) {
            Piece taps = path.parameter(weights, j), past = path.load_past(samples, WIDTH - j);
            UNROLLED(i, PIECE) w[j][i] = taps[i], x[j][i] = past[i];
        }
        Piece piece = path.parameter(biases, 0);
        UNROLLED(i, PIECE) bias[i] = piece[i];
    }
    // Moves one step on, and returns channel i's sum.
    DEVICE float advance(int i, float sample) {
        float sum = bias[i];
        UNROLLED(j, REACH) x[j][i] = x[j + 1][i];
        x[REACH][i] = sample;
        UNROLLED(j, WIDTH) sum = fmaf(w[j][i], x[j][i], sum);
        return sum;
    }
};

#if !BACKWARD
template <class Path, class X, class Y>
DEVICE void walk(const Path& path, X x, Input w, Input b, Y y) {
    Batch next(path, x, 0);
    Slider slider(path, x, w, b);
    for (int step = 0; step < path.owned; step += AHEAD) {
        const Batch xs = next;
        next = Batch(path, x, step + AHEAD);
        UNROLLED(s, AHEAD) {
            float result[PIECE];
            UNROLLED(i, PIECE) result[i] = activate(slider.advance(i, xs.at[s][i]));
            path.store(y, step, s, result);
        }
    }
}
#else
using Sums = float[WIDTH + 1][PIECE];  // a thread's share of dw, and then of db

// Each step spreads its gradient over the WIDTH samples under the filter. The oldest of them is then
// complete, so dx trails by REACH steps, and the walk runs that far past the end of its stretch.
template <class Path, class X, class Dy, class Dx>
DEVICE void walk(const Path& path, X x, Input w, Input b, Dy dy, Dx dx, Sums& sums) {
    Batch next_x(path, x, 0), next_dy(path, dy, 0);
    Slider slider(path, x, w, b);
    float pending[WIDTH + 1][PIECE] = {};
    for (int step = 0; step < path.owned + REACH; step += AHEAD) {
        const Batch xs = next_x, dys = next_dy;
        next_x = Batch(path, x, step + AHEAD);
        next_dy = Batch(path, dy, step + AHEAD);
        UNROLLED(s, AHEAD) {
            UNROLLED(i, PIECE) {
                float dsum = activate_back(slider.advance(i, xs.at[s][i]), dys.at[s][i]);
                float counted = step + s < path.owned ? dsum : 0.0f;
                UNROLLED(j, WIDTH) {
                    pending[j][i] = fmaf(slider.w[j][i], dsum, pending[j + 1][i]);
                    sums[j][i] = fmaf(slider.x[j][i], counted, sums[j][i]);
                }
                sums[WIDTH][i] += counted;
            }
            path.store(dx, step, s - REACH, pending[0]);
        }
    }
}

// The block adds up its stretches first, which also makes the atomics contiguous.
DEVICE void add_sums(const Seat& seat, const Sums& sums, float* dw, float* db, i64 part_stride) {
    __shared__ float shares[WIDTH + 1][THREADS * PIECE];
    UNROLLED(j, WIDTH + 1) UNROLLED(i, PIECE) shares[j][threadIdx.x * PIECE + i] = sums[j][i];
    __syncthreads();
    for (int index = threadIdx.x; index < (WIDTH + 1) * BLOCK_CHANNELS; index += THREADS) {
        int j = index / BLOCK_CHANNELS, offset = index % BLOCK_CHANNELS;
        float total = 0;
        for (int s = 0; s < BLOCK_STRETCHES; s++) total += shares[j][s * BLOCK_CHANNELS + offset];
        i64 channel = seat.block_channel + offset;
        float* totals = j < WIDTH ? dw + i64(j) * DIM : db;
        if (channel < DIM) atomicAdd(totals + seat.part * part_stride + channel, total);
    }
}
#endif
