// A decode step: a few new tokens for each entry of a batch, and the entry's state moved on in place.
//
// There is too little work to hide a wait behind, so a thread takes one piece of one entry's
// channels, and asks for all that it needs at once. Only the state has to wait, for its slot. The
// weights are the same for every entry, and come from the cache.

constexpr int REACH = WIDTH - 1;

// The state is written too, so it cannot take the read-only path of `Place::load`.
DEVICE Piece load_state(Place place, const Element* state) {
    if (ACCESS == EVEN) return *reinterpret_cast<const Piece*>(state + place.index);
    Piece piece = {};
    UNROLLED(i, PIECE) if (place.has(i)) piece.insert(i, state[place.index + i]);
    return piece;
}

KERNEL step(Input x, Input w, Input b, Output y, i64 tokens, CACHE(cache)) {
    constexpr u32 GROUPS = (i64(DIM) + THREADS * PIECE - 1) / (THREADS * PIECE);
    const u32 entry = blockIdx.x / GROUPS, channel = (blockIdx.x % GROUPS * THREADS + threadIdx.x) * PIECE;
    if (channel >= DIM) return;
    auto place = [&](i64 row) { return Place{row + channel, channel, DIM}; };

    Element* state = STATE_OF(cache, entry);
    const i64 first = entry * tokens;
    Piece taps[WIDTH], window[WIDTH], bias = place(0).load(b), next = place(first * X_STRIDE).load(x);
    UNROLLED(j, WIDTH) taps[j] = place(i64(j) * DIM).load(w);
    if (!state) {
        for (int token = 0; token < tokens; token++) place((first + token) * Y_STRIDE).store(y, Piece{});
        return;
    }
    UNROLLED(j, REACH) window[j + 1] = load_state(place(i64(j) * DIM), state);

#pragma unroll 1
    for (int token = 0; token < tokens; token++) {
        UNROLLED(j, REACH) window[j] = window[j + 1];
        window[REACH] = next;
        if (token + 1 < tokens) next = place((first + token + 1) * X_STRIDE).load(x);
        float result[PIECE];
        UNROLLED(i, PIECE) {
            float sum = bias[i];
            UNROLLED(j, WIDTH) sum = fmaf(taps[j][i], window[j][i], sum);
            result[i] = activate(sum);
        }
        place((first + token) * Y_STRIDE).store(y, Piece::of(result));
    }
    UNROLLED(j, REACH) place(i64(j) * DIM).store(state, window[j + 1]);
}
