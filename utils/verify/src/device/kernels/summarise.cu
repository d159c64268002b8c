// Each thread writes the sum of squares, the lowest and highest, and the least magnitude above `floor`.
extern "C" __global__ void summarise(const View* tensor, i64 count, double floor, double* parts) {
    const double infinity = __longlong_as_double(0x7ff0000000000000ll);
    double squares = 0, low = infinity, high = -infinity, least = infinity;
    EACH_INDEX(index, count) {
        const double value = load(*tensor, index);
        if (!isfinite(value)) continue;
        squares += value * value, low = fmin(low, value), high = fmax(high, value);
        if (fabs(value) > floor) least = fmin(least, fabs(value));
    }
    double* mine = parts + 4 * (blockIdx.x * (i64)blockDim.x + threadIdx.x);
    mine[0] = squares, mine[1] = low, mine[2] = high, mine[3] = least;
}
