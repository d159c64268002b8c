// A decode step on tensors with any strides, where a state keeps each channel's samples together.
//
// One thread moves one channel of one entry on. The host also defines F32_WEIGHTS.

DEVICE float weight(Input weights, i64 at) {
    return F32_WEIGHTS ? reinterpret_cast<const float*>(weights)[at] : widen(weights[at], 0);
}

KERNEL update(Input w, Input b, Output y, const int* slots, const int* positions,
              Input x, i64 entries, i64 tokens, i64 x_entry, i64 x_channel, i64 x_step,
              Element* states, i64 count, i64 len, i64 slot_stride, i64 state_channel, i64 state_step) {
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
            results[0] += weight(w, channel * WIDTH + tap) * widen(sample(t - (WIDTH - 1) + tap), 0);
        }
        results[0] = activate(results[0]);
        y[t] = narrow(results);
    }
    // A ring takes only the new tokens. Any other state moves all its samples up.
    for (i64 t = positions ? max(tokens - len, 0ll) : tokens - len; t < tokens; t++) {
        state[place(positions ? t : t - tokens)] = sample(t);
    }
}
