// Packed sequences: rows of channels, in which each sequence starts where the one before it ends.
//
// The rows are cut into stretches with no regard to the sequences, so every thread has the same
// work whatever their lengths. A thread finds its first sequence by bisection. It then makes one
// walk (slider.cuh) for each segment, which is the part of a sequence that lies in its stretch.
// A walk sees nothing but its own sequence, so nothing can leak from one into the next.
//
// What happens only at a sequence's ends is left to a second, plain kernel, with one thread for each
// channel of a sequence. It runs after the walks, so a final state may replace an initial one.

// The rows of one sequence.
struct Span {
    int begin, end;

    DEVICE Span(const int* offsets, i64 sequence, int tokens) {
        begin = min(max(__ldg(offsets + sequence), 0), tokens);
        end = min(max(__ldg(offsets + sequence + 1), begin), tokens);
    }
};

template <class Walk>
DEVICE void for_each_segment(const Seat& seat, const int* offsets, int sequences, int tokens,
                             int steps, CACHE(initial), Walk walk) {
    if (seat.channel >= DIM || i64(seat.stretch) * steps >= tokens) return;
    int row = seat.stretch * steps, sequence = 0;
    const int stop = row + min(steps, tokens - row);
    for (int after = sequences; after - sequence > 1;) {
        int middle = sequence + (after - sequence) / 2;
        if (__ldg(offsets + middle) <= row) sequence = middle; else after = middle;
    }
    for (; sequence < sequences && row < stop; sequence++) {
        const Span span(offsets, sequence, tokens);
        row = max(row, span.begin);
        int owned = min(stop, span.end) - row, t = row - span.begin;
        if (owned <= 0) continue;
        int end = min(span.end - row, owned + (BACKWARD ? REACH : 0));
        walk(Path{seat, t, owned, end, t < REACH ? STATE_OF(initial, sequence) : nullptr}, i64(row));
        row += owned;
    }
}

// One channel of one sequence, for the plain kernels. Time runs from −REACH, in its initial state.
struct Strand {
    i64 sequence, channel, first;
    int len;
    const Element *x, *state;

    DEVICE Strand(const Element* xs, const int* offsets, i64 tokens, CACHE(initial)) : x(xs) {
        constexpr u32 GROUPS = (i64(DIM) + THREADS - 1) / THREADS;
        sequence = blockIdx.x / GROUPS, channel = i64(blockIdx.x % GROUPS) * THREADS + threadIdx.x;
        const Span span(offsets, sequence, tokens);
        first = span.begin, len = span.end - span.begin, state = STATE_OF(initial, sequence);
    }
    DEVICE Element sample(i64 t) const {
        if (t >= 0) return x[(first + t) * X_STRIDE + channel];
        return state ? state[(REACH + t) * DIM + channel] : 0;
    }
};

#if !BACKWARD
KERNEL walks(Input x, Input w, Input b, Output y, const int* offsets, i64 sequences, i64 tokens,
             i64 steps, CACHE(initial)) {
    for_each_segment(Seat(), offsets, sequences, tokens, steps, PASS(initial), [&](const Path& path, i64 row) {
        const i64 channel = path.channel;
        walk(path, Read<X_STRIDE>{x + row * X_STRIDE + channel}, w, b, Written<Y_STRIDE>{y + row * Y_STRIDE + channel});
    });
}

// Writes the final states. Going from the oldest row on, it never reads a row that it has written.
KERNEL ends(const Element* x, const int* offsets, i64 tokens, CACHE(initial), CACHE(last)) {
    const Strand strand(x, offsets, tokens, PASS(initial));
    Element* state = STATE_OF(last, strand.sequence);
    if (!state || strand.channel >= DIM) return;
    UNROLLED(j, REACH) state[i64(j) * DIM + strand.channel] = strand.sample(strand.len - REACH + j);
}
#else
KERNEL walks(Input x, Input w, Input b, Input dy, Output dx, float* dw, float* db,
             const int* offsets, i64 sequences, i64 tokens, i64 steps, CACHE(initial)) {
    const Seat seat;
    Sums sums = {};
    for_each_segment(seat, offsets, sequences, tokens, steps, PASS(initial), [&](const Path& path, i64 row) {
        const i64 channel = path.channel;
        walk(path, Read<X_STRIDE>{x + row * X_STRIDE + channel}, w, b, Read<Y_STRIDE>{dy + row * Y_STRIDE + channel},
             Written<DX_STRIDE>{dx + row * DX_STRIDE + channel}, sums);
    });
    add_sums(seat, sums, dw, db, 0);
}

// Writes the initial states' gradient, and the last rows of dx again with the final states' added.
KERNEL ends(const Element* x, Input w, Input b, Input dy, Element* dx, const int* offsets,
            i64 tokens, CACHE(initial), CACHE(d_initial), CACHE(d_last)) {
    const Strand strand(x, offsets, tokens, PASS(initial));
    const i64 channel = strand.channel, len = strand.len;
    if (channel >= DIM) return;
    Element *to = STATE_OF(d_initial, strand.sequence), *from = STATE_OF(d_last, strand.sequence);
    auto tap = [&](int j) { return widen(w[i64(j) * DIM + channel], 0); };
    auto gradient = [&](i64 at) {
        float total[2] = {from && at >= len - REACH ? widen(from[(at - len + REACH) * DIM + channel], 0) : 0};
        for (i64 t = max(at, 0ll); t < min(at + WIDTH, len); t++) {
            float sum = widen(b[channel], 0), given = widen(dy[(strand.first + t) * Y_STRIDE + channel], 0);
            UNROLLED(j, WIDTH) sum = fmaf(tap(j), widen(strand.sample(t - REACH + j), 0), sum);
            total[0] = fmaf(tap(at - t + REACH), activate_back(sum, given), total[0]);
        }
        return Element(narrow(total));
    };
    for (i64 at = max(len - REACH, 0ll); from && at < len; at++) {
        dx[(strand.first + at) * DX_STRIDE + channel] = gradient(at);
    }
    for (int j = 0; to && j < REACH; j++) to[i64(j) * DIM + channel] = gradient(j - REACH);
}
#endif
