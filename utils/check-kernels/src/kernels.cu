// Kernels that are written to be evidently right, not fast. Every parameter is 64 bits wide.

typedef long long i64;
typedef unsigned long long u64;

// The order of `Element` in lib.rs.
enum Element { F64, F32, F16, BF16, E4M3, I8 };

#define EACH_INDEX(index, count)                                                    \
    for (i64 index = blockIdx.x * (i64)blockDim.x + threadIdx.x; index < (count); \
         index += gridDim.x * (i64)blockDim.x)

__device__ double load(const void* data, i64 index, i64 element) {
    switch (element) {
    case F64: return ((const double*)data)[index];
    case F32: return ((const float*)data)[index];
    case F16: {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(((const unsigned short*)data)[index]));
        return value;
    }
    case BF16: return __uint_as_float((unsigned)((const unsigned short*)data)[index] << 16);
    case E4M3: {
        int bits = ((const unsigned char*)data)[index], exponent = bits >> 3 & 15;
        if ((bits & 127) == 127) return nan("");
        double magnitude = scalbn((double)(bits & 7) + (exponent ? 8 : 0), max(exponent, 1) - 10);
        return bits & 128 ? -magnitude : magnitude;
    }
    default: return ((const signed char*)data)[index];
    }
}

extern "C" __global__ void float_to_half(const float* from, unsigned short* to, i64 count) {
    EACH_INDEX(index, count) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to[index]) : "f"(from[index])); }
}

// Sizes and strides are N, C, depth, height, width. lib.rs writes these fields in this order.
struct Tensor { i64 size[5], stride[5]; };
struct Convolution { Tensor x, w, y; i64 pad[3], stride[3], dilation[3], flipped, pass, element; };
enum Pass { FPROP, DGRAD, WGRAD };

// Adds one slice of each element's sum to `result`, which has the layout of the real result.
extern "C" __global__ void convolve(const Convolution* problem, const void* first, const void* second,
                                    double* result, i64 count, i64 slices) {
    const Convolution& p = *problem;
    const Tensor& out = p.pass == FPROP ? p.y : p.pass == DGRAD ? p.x : p.w;
    // A wgrad sums over y's pixels and the batch; the others over taps and a group's channels.
    const Tensor& summed = p.pass == WGRAD ? p.y : p.w;
    const i64 group_c = p.w.size[1], group_k = p.w.size[0] / (p.x.size[1] / group_c);
    const i64 positions = summed.size[2] * summed.size[3] * summed.size[4];

    EACH_INDEX(task, count * slices) {
        const i64 index = task % count;
        i64 at[5];
        for (int axis = 0; axis < 5; axis++) at[axis] = index / out.stride[axis] % out.size[axis];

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
            const i64 element = p.element;
            for (; terms > 0; terms--, a += a_step, b += b_step) {
                sum += load(first, a, element) * load(second, b, element);
            }
        }
        atomicAdd(result + index, sum);
    }
}

// `Comparison` in lib.rs reads these fields in this order.
struct Totals { double squared_error, squared_reference, peak; u64 wrong, first_wrong; double drift; u64 fractional; };

// Rounds an integer to `bits` significant bits, as a narrow type would.
__device__ double round_to_bits(double value, int bits) {
    int exponent;
    frexp(value, &exponent);
    return scalbn(rint(scalbn(value, bits - exponent)), exponent - bits);
}

// Compares the elements from `start` on.
extern "C" __global__ void compare(const void* actual, const double* reference, i64 element, i64 start,
                                   i64 count, i64 exact, double relative, double absolute, Totals* totals) {
    const int significant_bits[] = {53, 24, 11, 8, 4, 53};
    Totals mine = {0, 0, 0, 0, ~0ull, 0, 0};
    EACH_INDEX(offset, count - start) {
        const i64 index = start + offset;
        double expected = reference[index];
        if (exact) expected = round_to_bits(expected, significant_bits[element]);
        if (element == I8) expected = fmin(fmax(expected, -128.0), 127.0);
        if (element == E4M3) expected = fmin(fmax(expected, -448.0), 448.0);
        const double value = load(actual, index, element);
        if (element == F16 && isinf(value) && value * expected > 0 && fabs(expected) >= 65520) continue;
        if (isinf(expected) && value == expected) continue;

        const double error = fabs(value - expected);
        mine.squared_error += error * error;
        mine.drift += (value - expected) * expected;
        mine.fractional += isfinite(value) && value != rint(value);
        mine.squared_reference += expected * expected;
        mine.peak = fmax(mine.peak, fabs(expected));
        if (!isfinite(error) || error > relative * fabs(expected) + absolute) {
            mine.wrong++;
            mine.first_wrong = min(mine.first_wrong, (u64)index);
        }
    }
    atomicAdd(&totals->squared_error, mine.squared_error);
    atomicAdd(&totals->squared_reference, mine.squared_reference);
    atomicAdd(&totals->drift, mine.drift);
    if (mine.fractional) atomicAdd(&totals->fractional, mine.fractional);
    // Doubles that are not negative sort as their bits do.
    atomicMax((u64*)&totals->peak, (u64)__double_as_longlong(mine.peak));
    if (mine.wrong) atomicAdd(&totals->wrong, mine.wrong), atomicMin(&totals->first_wrong, mine.first_wrong);
}
