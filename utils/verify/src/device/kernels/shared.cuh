// What comes before each kernel. They are written to be evidently right, and every parameter is 64 bits wide.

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
