// `bits` are the significant ones of the result's type, and 0 for an integer. It saturates at `lowest` and
// `highest`, which may be infinite. From `overflow` on, a magnitude rounds to infinity.
struct Comparison { View actual, reference; i64 rounds, bits; double lowest, highest, overflow, relative, absolute; };
struct Totals { double squared_error, squared_reference, drift; u64 fractional, infinite, wrong, first_wrong; };

__device__ double round_to_bits(double value, int bits) {
    int exponent;
    frexp(value, &exponent);
    return bits ? scalbn(rint(scalbn(value, bits - exponent)), exponent - bits) : rint(value);
}

// Additions to one address take turns, so a warp sums its own values first. All its threads must call this.
template <class Number> __device__ void add_warp(Number* total, Number value) {
    for (int apart = 16; apart > 0; apart /= 2) value += __shfl_down_sync(~0u, value, apart);
    if (threadIdx.x % 32 == 0 && value != 0) atomicAdd(total, value);
}

// Compares the reference's elements from `start` on.
extern "C" __global__ void compare(const Comparison* problem, i64 start, i64 count, Totals* totals) {
    const Comparison& p = *problem;
    bool are_alike = true;
    for (int axis = 0; axis < AXES; axis++) are_alike &= p.actual.stride[axis] == p.reference.stride[axis];
    Totals mine = {0, 0, 0, 0, 0, 0, ~0ull};
    EACH_INDEX(offset, count - start) {
        const i64 index = start + offset;
        double expected = result(p.reference, index);
        if (__double_as_longlong(expected) == UNDEFINED) continue;
        const double value = load(p.actual, are_alike ? index : counterpart(p.reference, index, p.actual));
        if (isinf(value) && value * expected > 0 && fabs(expected) >= p.overflow) {
            mine.infinite++;
            continue;
        }
        if (p.rounds) expected = round_to_bits(expected, p.bits);
        if (expected < p.lowest) expected = p.lowest;
        if (expected > p.highest) expected = p.highest;
        const double error = fabs(value - expected);
        mine.squared_error += error * error;
        mine.squared_reference += expected * expected;
        mine.drift += (value - expected) * expected;
        mine.fractional += isfinite(value) && value != rint(value);
        if (!isfinite(error) || error > p.relative * fabs(expected) + p.absolute) {
            mine.wrong++;
            mine.first_wrong = min(mine.first_wrong, (u64)index);
        }
    }
    add_warp(&totals->squared_error, mine.squared_error);
    add_warp(&totals->squared_reference, mine.squared_reference);
    add_warp(&totals->drift, mine.drift);
    add_warp(&totals->fractional, mine.fractional);
    if (mine.infinite) atomicAdd(&totals->infinite, mine.infinite);
    if (mine.wrong) atomicAdd(&totals->wrong, mine.wrong), atomicMin(&totals->first_wrong, mine.first_wrong);
}
