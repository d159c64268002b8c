// Kernels that are written to be evidently right. Every parameter is 64 bits wide.

typedef long long i64;
typedef unsigned long long u64;

#define EACH_INDEX(index, count)                                                    \
    for (i64 index = blockIdx.x * (i64)blockDim.x + threadIdx.x; index < (count); \
         index += gridDim.x * (i64)blockDim.x)

#define UNDEFINED 0x7ff8000000000badll

// view.rs has this order, and writes these fields. An axis of size 1 has the stride 0.
enum Element { F64, F32, F16, BF16, E4M3, E5M2, I8, U8, I32, U32, I64 };
constexpr int AXES = 8;
struct View { void* data; i64 element, size[AXES], stride[AXES]; };

__device__ double from_half(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ double load(const void* data, i64 index, i64 element) {
    switch (element) {
    case F64: return ((const double*)data)[index];
    case F32: return ((const float*)data)[index];
    case F16: return from_half(((const unsigned short*)data)[index]);
    case BF16: return __uint_as_float((unsigned)((const unsigned short*)data)[index] << 16);
    case E4M3: {
        int bits = ((const unsigned char*)data)[index], exponent = bits >> 3 & 15;
        if ((bits & 127) == 127) return nan("");
        double magnitude = scalbn((double)(bits & 7) + (exponent ? 8 : 0), max(exponent, 1) - 10);
        return bits & 128 ? -magnitude : magnitude;
    }
    case E5M2: return from_half(((const unsigned char*)data)[index] << 8);
    case I8: return ((const signed char*)data)[index];
    case U8: return ((const unsigned char*)data)[index];
    case I32: return ((const int*)data)[index];
    case U32: return ((const unsigned*)data)[index];
    default: return ((const i64*)data)[index];
    }
}

__device__ double load(const View& view, i64 index) { return load(view.data, index, view.element); }

__device__ double& result(const View& view, i64 index) { return ((double*)view.data)[index]; }

// One coordinate of an element of a tensor that has no gaps.
__device__ i64 coordinate(const View& view, i64 index, int axis) {
    return view.size[axis] == 1 ? 0 : index / view.stride[axis] % view.size[axis];
}

// The element of `other` that has the same coordinates, or is broadcast to them.
__device__ i64 counterpart(const View& view, i64 index, const View& other) {
    i64 place = 0;
    for (int axis = 0; axis < AXES; axis++) {
        if (other.stride[axis]) place += coordinate(view, index, axis) * other.stride[axis];
    }
    return place;
}

struct Pointwise { View a, b, c, y; i64 mode; double p, q, r; };

extern "C" __global__ void pointwise(const Pointwise* problem, i64 count) {
    const Pointwise& p = *problem;
    EACH_INDEX(index, count) {
        auto operand = [&](const View& view) { return load(view, counterpart(p.y, index, view)); };
        result(p.y, index) = apply(p.mode, operand(p.a), operand(p.b), operand(p.c), p.p, p.q, p.r);
    }
}

struct Sum { View x, totals; };

extern "C" __global__ void sum(const Sum* problem, i64 count) {
    const Sum& p = *problem;
    EACH_INDEX(index, count) atomicAdd(&result(p.totals, counterpart(p.x, index, p.totals)), load(p.x, index));
}

struct Product { View a, b, c; i64 rank; };

// Adds a·b to c. A block of 256 threads takes a tile of c, and each thread sixteen of its elements.
extern "C" __global__ void multiply(const Product* problem) {
    constexpr int TILE = 64, DEPTH = 16;
    __shared__ double of_a[DEPTH][TILE], of_b[DEPTH][TILE];
    const Product& p = *problem;
    const int row = p.rank - 2, column = p.rank - 1, down = threadIdx.x / 16, across = threadIdx.x % 16;
    const i64 m = p.c.size[row], n = p.c.size[column], k = p.a.size[column], tall = (m + TILE - 1) / TILE, wide = (n + TILE - 1) / TILE;
    const i64 a_row = p.a.stride[row], a_step = p.a.stride[column], b_step = p.b.stride[row], b_column = p.b.stride[column];
    const i64 a_element = p.a.element, b_element = p.b.element;
    const void *a_data = p.a.data, *b_data = p.b.data;
    auto full = [&](int axis) { return max(p.c.size[axis], max(p.a.size[axis], p.b.size[axis])); };
    i64 tiles = tall * wide;
    for (int axis = 0; axis < row; axis++) tiles *= full(axis);

    for (i64 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        const i64 top = tile % tall * TILE, left = tile / tall % wide * TILE;
        auto matrix = [&](const View& view) {
            i64 place = 0, batch = tile / tall / wide;
            for (int axis = 0; axis < row; batch /= full(axis++)) place += batch % full(axis) / (full(axis) / view.size[axis]) * view.stride[axis];
            return place;
        };
        const i64 own_row = top + threadIdx.x % TILE, own_column = left + threadIdx.x % TILE;
        const i64 a = matrix(p.a) + own_row * a_row, b = matrix(p.b) + own_column * b_column;
        double sums[4][4] = {};
        for (i64 start = 0; start < k; start += DEPTH) {
            __syncthreads();
            for (int turn = 0; turn < 4; turn++) {
                const int step = threadIdx.x / TILE * 4 + turn;
                const i64 at = start + step;
                of_a[step][threadIdx.x % TILE] = at < k && own_row < m ? load(a_data, a + at * a_step, a_element) : 0;
                of_b[step][threadIdx.x % TILE] = at < k && own_column < n ? load(b_data, b + at * b_step, b_element) : 0;
            }
            __syncthreads();
            for (int step = 0; step < DEPTH; step++) {
                for (int i = 0; i < 16; i++) sums[i / 4][i % 4] += of_a[step][4 * down + i / 4] * of_b[step][across + i % 4 * 16];
            }
        }
        const i64 c = matrix(p.c);
#pragma unroll
        for (int i = 0; i < 16; i++) {
            const i64 y = top + 4 * down + i / 4, x = left + across + i % 4 * 16;
            if (y < m && x < n) atomicAdd(&result(p.c, c + y * p.c.stride[row] + x * p.c.stride[column]), sums[i / 4][i % 4]);
        }
    }
}

// The axes are N, C and three spatial ones.
struct Convolution { View x, w, y; i64 pad[3], stride[3], dilation[3], flipped, pass; };
enum Pass { FPROP, DGRAD, WGRAD };

// Adds one slice of each element's sum to the result.
extern "C" __global__ void convolve(const Convolution* problem, i64 count, i64 slices) {
    const Convolution& p = *problem;
    const View& out = p.pass == FPROP ? p.y : p.pass == DGRAD ? p.x : p.w;
    const View &first = p.pass == DGRAD ? p.y : p.x, &second = p.pass == WGRAD ? p.y : p.w;
    // A wgrad sums over y's pixels and the batch; the others over taps and a group's channels.
    const View& summed = second;
    const i64 group_c = p.w.size[1], group_k = p.w.size[0] / (p.x.size[1] / group_c);
    const i64 positions = summed.size[2] * summed.size[3] * summed.size[4];

    EACH_INDEX(task, count * slices) {
        const i64 index = task % count;
        i64 at[5];
        for (int axis = 0; axis < 5; axis++) at[axis] = coordinate(out, index, axis);

        double sum = 0;
        for (i64 position = task / count; position < positions; position += slices) {
            i64 x = 0, w = 0, y = 0, rest = position;
            bool inside = true;
            for (int axis = 4; axis >= 2; axis--) {
                const i64 along = rest % summed.size[axis], stride = p.stride[axis - 2];
                rest /= summed.size[axis];
                const i64 tap = p.pass == WGRAD ? at[axis] : along;
                const i64 unflipped = p.flipped ? p.w.size[axis] - 1 - tap : tap;
                const i64 shift = unflipped * p.dilation[axis - 2] - p.pad[axis - 2];
                const i64 y_at = p.pass == FPROP ? at[axis] : p.pass == WGRAD ? along : (at[axis] - shift) / stride;
                const i64 x_at = y_at * stride + shift;
                inside &= x_at >= 0 && x_at < p.x.size[axis] && y_at >= 0 && y_at < p.y.size[axis];
                inside &= p.pass != DGRAD || x_at == at[axis];
                x += x_at * p.x.stride[axis], w += tap * p.w.stride[axis], y += y_at * p.y.stride[axis];
            }
            if (!inside) continue;

            i64 a, b, a_step, b_step, terms;
            if (p.pass == FPROP) {
                a = x + at[0] * p.x.stride[0] + at[1] / group_k * group_c * p.x.stride[1];
                b = w + at[1] * p.w.stride[0];
                a_step = p.x.stride[1], b_step = p.w.stride[1], terms = group_c;
            } else if (p.pass == DGRAD) {
                const i64 k = at[1] / group_c * group_k;
                a = y + at[0] * p.y.stride[0] + k * p.y.stride[1];
                b = w + k * p.w.stride[0] + at[1] % group_c * p.w.stride[1];
                a_step = p.y.stride[1], b_step = p.w.stride[0], terms = group_k;
            } else {
                a = x + (at[0] / group_k * group_c + at[1]) * p.x.stride[1];
                b = y + at[0] * p.y.stride[1];
                a_step = p.x.stride[0], b_step = p.y.stride[0], terms = p.x.size[0];
            }
            const void *from_first = first.data, *from_second = second.data;
            const i64 of_first = first.element, of_second = second.element;
            for (; terms > 0; terms--, a += a_step, b += b_step) {
                sum += load(from_first, a, of_first) * load(from_second, b, of_second);
            }
        }
        atomicAdd(&result(out, index), sum);
    }
}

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
