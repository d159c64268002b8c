struct Pointwise { View a, b, c, y; i64 mode; double p, q, r; };

extern "C" __global__ void pointwise(const Pointwise* problem, i64 count) {
    const Pointwise& p = *problem;
    EACH_INDEX(index, count) {
        auto operand = [&](const View& view) { return load(view, counterpart(p.y, index, view)); };
        result(p.y, index) = apply(p.mode, operand(p.a), operand(p.b), operand(p.c), p.p, p.q, p.r);
    }
}
