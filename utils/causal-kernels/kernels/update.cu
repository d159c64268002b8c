// A decode step on a framework's own tensors, whose states are (slots, D, length) at any strides.

#define PARAMETERS                                                                                    \
    Input x, Element *states, Input w, Input b, Output y, const int *slots, const int *positions,     \
    i64 entries, i64 tokens, i64 x_entry, i64 x_channel, i64 x_step, i64 count, i64 len, i64 slot_stride, \
    i64 state_channel, i64 state_step

#if ACCESS == EVEN
// The usual case: one token, and short packed states that are no rings. As in step.cu, a thread takes
// a piece of channels. The host also defines LENGTH, and CHANNELS_LAST for the states.
KERNEL update(PARAMETERS) {
    constexpr u32 GROUPS = (i64(DIM) + THREADS * PIECE - 1) / (THREADS * PIECE);
    const i64 entry = blockIdx.x / GROUPS, channel = (blockIdx.x % GROUPS * THREADS + threadIdx.x) * PIECE;
    if (channel >= DIM) return;
    const i64 slot = slots ? __ldg(slots + entry) : entry;
    const Piece token = Place{entry * x_entry + channel, 0, PIECE}.load(x);
    const Filters filters(w, b, channel);
    float results[PIECE] = {};
    if (0 <= slot && slot < count) {
        Element* state = states + slot * slot_stride + channel * (CHANNELS_LAST ? 1 : LENGTH);
        constexpr i64 APART = CHANNELS_LAST ? DIM : PIECE;
        auto place = [](int i, int t) { return CHANNELS_LAST ? t * PIECE + i : i * LENGTH + t; };
        Piece old[LENGTH], moved[LENGTH] = {};
        UNROLLED(j, LENGTH) old[j] = *reinterpret_cast<const Piece*>(state + j * APART);
        UNROLLED(i, PIECE) {
            auto sample = [&](int t) { return t < LENGTH ? old[place(i, t) / PIECE].bits(place(i, t) % PIECE) : token.bits(i); };
            results[i] = filters.bias[i];
            UNROLLED(j, WIDTH) results[i] += filters.w[j][i] * widen(sample(LENGTH - (WIDTH - 1) + j), 0);
            results[i] = activate(results[i]);
            UNROLLED(t, LENGTH) moved[place(i, t) / PIECE].insert(place(i, t) % PIECE, sample(t + 1));
        }
        UNROLLED(j, LENGTH) store_words(state + j * APART, moved[j].words);
    }
    store_words(y + entry * DIM + channel, Piece::of(results).words);
}
#else
// One thread moves one channel of one entry on.
KERNEL update(PARAMETERS) {
    const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x, entry = index / DIM, channel = index % DIM;
    if (entry >= entries) return;
    const i64 slot = slots ? slots[entry] : entry;
    y += index * tokens;
    if (slot < 0 || slot >= count) {
        for (i64 t = 0; t < tokens; t++) y[t] = 0;
        return;
    }
    x += entry * x_entry + channel * x_channel;
    Element* state = states + slot * slot_stride + channel * state_channel;
    // Where the sample of time t lies. The new tokens start at time 0.
    auto place = [&](i64 t) { return (positions ? ((positions[entry] + t) % len + len) % len : len + t) * state_step; };
    auto sample = [&](i64 t) { return t < 0 ? state[place(t)] : x[t * x_step]; };

    for (i64 t = 0; t < tokens; t++) {
        float results[2] = {b ? weight(b, channel) : 0};
#pragma unroll 4
        for (int tap = 0; tap < WIDTH; tap++) {
            results[0] += weight(w, tap_index(channel, tap)) * widen(sample(t - (WIDTH - 1) + tap), 0);
        }
        results[0] = activate(results[0]);
        y[t] = narrow(results);
    }
    // A ring takes only the new tokens. Any other state moves all its samples up.
    for (i64 t = positions ? max(tokens - len, 0ll) : tokens - len; t < tokens; t++) {
        state[place(positions ? t : t - tokens)] = sample(t);
    }
}
#endif
