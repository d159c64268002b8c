// Short filters in NWH: a window of registers that slides along time.
//
// Channels are contiguous, so a thread takes one piece of them and walks a stretch of time steps.
// It keeps the last WIDTH samples of each channel, and reads everything but the halo once. While it
// works on AHEAD steps, the loads of the next AHEAD are in flight.
//
// The host also defines AHEAD, and ACROSS, the threads that lie side by side along the channels.
// The other threads of a block take the following stretches.

constexpr int REACH = WIDTH - 1;
constexpr int BLOCK_CHANNELS = ACROSS * PIECE;
constexpr int BLOCK_STRETCHES = THREADS / ACROSS;

// This thread's channels and stretch. Steps count from the start of the stretch.
struct Column {
    u32 block_channel, channel, part;
    i64 origin;
    int t;
    int owned, end;  // the length of the stretch, and how far it reads

    DEVICE Column(i64 batch, i64 len, u32 per_row, int steps) {
        constexpr u32 GROUPS = (i64(DIM) + BLOCK_CHANNELS - 1) / BLOCK_CHANNELS;
        part = blockIdx.x / GROUPS;
        block_channel = blockIdx.x % GROUPS * BLOCK_CHANNELS;
        channel = block_channel + threadIdx.x % ACROSS * PIECE;
        u32 stretch = part * BLOCK_STRETCHES + threadIdx.x / ACROSS, n = stretch / per_row;
        t = stretch % per_row * steps;
        origin = (n * len + t) * DIM + channel;
        end = n < batch && channel < DIM ? min(int(len) - t, steps + (BACKWARD ? REACH : 0)) : 0;
        owned = min(end, steps);
    }
    DEVICE Place place(i64 index) const {
        return ACCESS == EVEN ? Place{index, 0, PIECE} : Place{index, channel, DIM};
    }
    DEVICE Piece load(Input tensor, int step, int ahead) const {
        return ahead < end - step ? place(origin + i64(step) * DIM).load(tensor + i64(ahead) * DIM) : Piece{};
    }
    DEVICE Piece load_past(Input tensor, int back) const {
        return back <= t && end > 0 ? place(origin).load(tensor - i64(back) * DIM) : Piece{};
    }
    DEVICE void store(Output tensor, int step, int ahead, const float* values) const {
        Piece piece = Piece::of(values);
        if (u32(step + ahead) < owned) place(origin + i64(step) * DIM).store(tensor + i64(ahead) * DIM, piece);
    }
    // Row `index` of the weights or the bias.
    DEVICE Piece parameter(Input tensor, int index) const {
        return end > 0 ? place(i64(index) * DIM + channel).load(tensor) : Piece{};
    }
};

// AHEAD steps of one tensor.
struct Batch {
    Piece at[AHEAD];

    DEVICE Batch(const Column& column, Input tensor, int step) {
        UNROLLED(s, AHEAD) at[s] = column.load(tensor, step, s);
    }
};

// The filter, and the samples under it.
struct Slider {
    float w[WIDTH][PIECE], bias[PIECE], x[WIDTH][PIECE];

    DEVICE Slider(const Column& column, Input samples, Input weights, Input biases) {
        UNROLLED(j, WIDTH) {
            Piece taps = column.parameter(weights, j), past = column.load_past(samples, WIDTH - j);
            UNROLLED(i, PIECE) w[j][i] = taps[i], x[j][i] = past[i];
        }
        Piece piece = column.parameter(biases, 0);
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
KERNEL causal_forward(Input x, Input w, Input b, Output y, i64 batch, i64 len, i64 per_row,
                      i64 steps) {
    const Column column(batch, len, per_row, steps);
    Batch next(column, x, 0);
    Slider slider(column, x, w, b);
    for (int step = 0; step < column.owned; step += AHEAD) {
        const Batch xs = next;
        next = Batch(column, x, step + AHEAD);
        UNROLLED(s, AHEAD) {
            float result[PIECE];
            UNROLLED(i, PIECE) result[i] = activate(slider.advance(i, xs.at[s][i]));
            column.store(y, step, s, result);
        }
    }
}
#else
// Each step spreads its gradient over the WIDTH samples under the filter. The oldest of them is then
// complete, so dx trails by REACH steps, and the walk runs that far past the end of its stretch.
KERNEL causal_backward(Input x, Input w, Input b, Input dy, Output dx, float* dw, float* db,
                       i64 batch, i64 len, i64 per_row, i64 steps, i64 part_stride) {
    const Column column(batch, len, per_row, steps);
    Batch next_x(column, x, 0), next_dy(column, dy, 0);
    Slider slider(column, x, w, b);
    float pending[WIDTH + 1][PIECE] = {}, sums[WIDTH + 1][PIECE] = {};  // sums: dw, then db
    for (int step = 0; step < column.owned + REACH; step += AHEAD) {
        const Batch xs = next_x, dys = next_dy;
        next_x = Batch(column, x, step + AHEAD);
        next_dy = Batch(column, dy, step + AHEAD);
        UNROLLED(s, AHEAD) {
            UNROLLED(i, PIECE) {
                float dsum = activate_back(slider.advance(i, xs.at[s][i]), dys.at[s][i]);
                float counted = step + s < column.owned ? dsum : 0.0f;
                UNROLLED(j, WIDTH) {
                    pending[j][i] = fmaf(slider.w[j][i], dsum, pending[j + 1][i]);
                    sums[j][i] = fmaf(slider.x[j][i], counted, sums[j][i]);
                }
                sums[WIDTH][i] += counted;
            }
            column.store(dx, step, s - REACH, pending[0]);
        }
    }

    // The block adds up its stretches first, which also makes the atomics contiguous.
    __shared__ float shares[WIDTH + 1][THREADS * PIECE];
    UNROLLED(j, WIDTH + 1) UNROLLED(i, PIECE) shares[j][threadIdx.x * PIECE + i] = sums[j][i];
    __syncthreads();
    for (int index = threadIdx.x; index < (WIDTH + 1) * BLOCK_CHANNELS; index += THREADS) {
        int j = index / BLOCK_CHANNELS, offset = index % BLOCK_CHANNELS;
        float total = 0;
        for (int s = 0; s < BLOCK_STRETCHES; s++) total += shares[j][s * BLOCK_CHANNELS + offset];
        i64 channel = column.block_channel + offset;
        float* totals = j < WIDTH ? dw + i64(j) * DIM : db;
        if (channel < DIM) atomicAdd(totals + column.part * part_stride + channel, total);
    }
}
#endif
