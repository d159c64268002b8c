// Short filters in NWH. Each batch entry is cut into stretches, and a thread walks one (slider.cuh).

// Steps count from the start of the stretch.
struct Column : Seat {
    i64 origin;
    int t;
    int owned, end;  // the length of the stretch, and how far it reads

    DEVICE Column(i64 batch, i64 len, u32 per_row, int steps) {
        u32 n = stretch / per_row;
        t = stretch % per_row * steps;
        origin = (n * len + t) * DIM + channel;
        end = n < batch && channel < DIM ? min(int(len) - t, steps + (BACKWARD ? REACH : 0)) : 0;
        owned = min(end, steps);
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

#if !BACKWARD
KERNEL causal_forward(Input x, Input w, Input b, Output y, i64 batch, i64 len, i64 per_row,
                      i64 steps) {
    walk(Column(batch, len, per_row, steps), x, w, b, y);
}
#else
KERNEL causal_backward(Input x, Input w, Input b, Input dy, Output dx, float* dw, float* db,
                       i64 batch, i64 len, i64 per_row, i64 steps, i64 part_stride) {
    const Column column(batch, len, per_row, steps);
    Sums sums = {};
    walk(column, x, w, b, dy, dx, sums);
    add_sums(column, sums, dw, db, part_stride);
}
#endif
