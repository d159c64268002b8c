// Short filters in NWH. Each batch entry is cut into stretches, and a thread walks one (slider.cuh).
//
// x may be a slice of a larger tensor. The host also defines X_STRIDE, and NUMBERED.

struct Column : Path {
    i64 entry, origin;

    DEVICE Column(i64 batch, i64 len, u32 per_row, int steps, const int* all_numbers) {
        entry = stretch / per_row;
        t = stretch % per_row * steps;
        origin = (entry * len + t) * DIM + channel;
        end = entry < batch && channel < DIM ? min(int(len) - t, steps + (BACKWARD ? REACH : 0)) : 0;
        owned = min(end, steps);
        state = nullptr, numbers = all_numbers + entry * len + t;
    }
    DEVICE Read<X_STRIDE> of_x(Input x, i64 entry_stride) const { return {x + entry * entry_stride + i64(t) * X_STRIDE + channel}; }
};

#if !BACKWARD
KERNEL causal_forward(Input x, Input w, Input b, Output y, i64 batch, i64 len, i64 per_row, i64 steps,
                      i64 entry_stride, const int* numbers) {
    const Column column(batch, len, per_row, steps, numbers);
    if (column.owned > 0) walk(column, column.of_x(x, entry_stride), w, b, Written<DIM>{y + column.origin});
}
#else
KERNEL causal_backward(Input x, Input w, Input b, Input dy, Output dx, float* dw, float* db, i64 batch, i64 len,
                       i64 per_row, i64 steps, i64 part_stride, i64 entry_stride, const int* numbers) {
    const Column column(batch, len, per_row, steps, numbers);
    Sums sums = {};
    if (column.owned > 0) {
        walk(column, column.of_x(x, entry_stride), w, b, Read<DIM>{dy + column.origin}, Written<DIM>{dx + column.origin}, sums);
    }
    add_sums(column, sums, dw, db, part_stride);
}
#endif
