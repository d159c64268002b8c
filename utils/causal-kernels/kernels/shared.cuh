// What every family shares: element types, wide memory accesses, the activation, and sums.
//
// NVRTC compiles this with no header. The host defines
//   ELEMENT   F32, F16 or BF16
//   DIM       the channels. A model has one value, and with it most addresses are constants
//   WIDTH     the filter's taps
//   SILU      1 for SiLU, 0 for the identity
//   BACKWARD  which of a family's two kernels to compile
//   THREADS   the size of a block
//   BLOCKS_PER_SM  the occupancy that the compiler must leave registers for
//   PIECE     the elements in one memory access
//   ACCESS    EVEN, SHIFTED or RAGGED: see Place
//   SM80, SM90  whether instructions that came with that architecture may be used
//   TAPS_FIRST  whether the weights are (WIDTH, DIM), and not (DIM, WIDTH)
//   F32_WEIGHTS  whether they and the biases are f32, and not of the tensors' type

#define F32 0
#define F16 1
#define BF16 2

#define EVEN 0
#define SHIFTED 1
#define RAGGED 2

#define DEVICE __device__ __forceinline__
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM) void
// An array stays in registers only while every index into it is a constant.
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;

constexpr u32 WARP = 0xffffffff;

DEVICE int lane() { return threadIdx.x % 32; }
// The shuffle tells the compiler that all lanes agree, so that it computes with this only once.
DEVICE int warp() { return THREADS == 32 ? 0 : __shfl_sync(WARP, int(threadIdx.x / 32), 0); }

// Elements. Two 16-bit ones share a word, so that they take one register until they are needed.

#if ELEMENT == F32
using Element = u32;
DEVICE float widen(u32 word, int) { return __uint_as_float(word); }
DEVICE u32 narrow(const float* values) { return __float_as_uint(values[0]); }
#elif ELEMENT == F16
using Element = u16;
DEVICE float widen(u32 word, int half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(word >> 16 * half)));
    return value;
}
DEVICE u32 narrow(const float* values) {
    u32 word;
    asm("{ .reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }"
        : "=r"(word) : "f"(values[0]), "f"(values[1]));
    return word;
}
#else
using Element = u16;
DEVICE float widen(u32 word, int half) {
    return __uint_as_float(half ? word & 0xffff0000 : word << 16);
}
#if SM80
DEVICE u32 narrow(const float* values) {
    u32 word;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(values[0]), "f"(values[1]));
    return word;
}
#else
DEVICE u32 nearest_bf16(float value) {
    u32 bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
DEVICE u32 narrow(const float* values) {
    return nearest_bf16(values[0]) | nearest_bf16(values[1]) << 16;
}
#endif
#endif

constexpr int PER_WORD = 4 / sizeof(Element);

using Input = const Element* __restrict__;
using Output = Element* __restrict__;

DEVICE float weight(Input weights, i64 at) {
    return F32_WEIGHTS ? reinterpret_cast<const float*>(weights)[at] : widen(weights[at], 0);
}

template <int K = WIDTH>
DEVICE i64 tap_index(i64 channel, int tap) { return TAPS_FIRST ? tap * i64(DIM) + channel : channel * K + tap; }

// N elements that move in one instruction.
template <int N>
struct alignas(N * sizeof(Element)) Packed {
    u32 words[N / PER_WORD];

    static DEVICE Packed of(const float* values) {
        Packed packed;
        UNROLLED(i, N / PER_WORD) packed.words[i] = narrow(values + i * PER_WORD);
        return packed;
    }
    DEVICE float operator[](int i) const { return widen(words[i / PER_WORD], i % PER_WORD); }
    DEVICE Element bits(int i) const { return words[i / PER_WORD] >> i % PER_WORD * 16; }
    // Element i must be zero before.
    DEVICE void insert(int i, Element bits) { words[i / PER_WORD] |= u32(bits) << i % PER_WORD * 16; }
};

using Piece = Packed<PIECE>;

// The compiler may split a plain copy of a piece into several accesses, and does not split these.
DEVICE void load_words(u32 (&to)[1], Input from) { to[0] = __ldg(reinterpret_cast<const u32*>(from)); }
DEVICE void load_words(u32 (&to)[2], Input from) {
    uint2 words = __ldg(reinterpret_cast<const uint2*>(from));
    to[0] = words.x, to[1] = words.y;
}
DEVICE void load_words(u32 (&to)[4], Input from) {
    uint4 words = __ldg(reinterpret_cast<const uint4*>(from));
    to[0] = words.x, to[1] = words.y, to[2] = words.z, to[3] = words.w;
}
DEVICE void store_words(Output to, const u32 (&from)[1]) { __stwb(reinterpret_cast<u32*>(to), from[0]); }
DEVICE void store_words(Output to, const u32 (&from)[2]) {
    __stwb(reinterpret_cast<uint2*>(to), uint2{from[0], from[1]});
}
DEVICE void store_words(Output to, const u32 (&from)[4]) {
    __stwb(reinterpret_cast<uint4*>(to), uint4{from[0], from[1], from[2], from[3]});
}

// Has a warp start BYTES on their way into the L2 cache, from where a later load comes sooner.
// `address(offset)` says where each 64 of them are, or gives null.
template <int BYTES, class Address>
DEVICE void announce(Address address) {
    UNROLLED(round, (BYTES + 2047) / 2048) {
        const int offset = 2048 * round + 64 * lane();
        const Element* place = offset < BYTES ? address(offset / int(sizeof(Element))) : nullptr;
        if (place) asm volatile("prefetch.global.L2 [%0];" ::"l"(place));
    }
}

// The place of a piece in a line of contiguous elements: a row in NCW, or one time step in NWH.
// Outside its line, everything is zero.
//
// A piece is one wide access where its address allows:
//   EVEN     every piece is aligned, and lies wholly inside the line or outside
//   SHIFTED  pieces keep to the tensor's own 16-byte grid, so they may straddle the line's ends
//   RAGGED   pieces are not aligned, and move element by element
struct Place {
    i64 index;     // in the tensor
    u32 position;  // in the line. One before the start wraps round, and so compares as past the end
    u32 length;
    bool is_last;  // less than a piece follows the line in memory

    DEVICE Place operator+(int step) const { return {index + step, position + step, length, is_last}; }
    DEVICE bool has(int i) const { return position + i < length; }

    // This may bring elements of a neighbour. `trim` is apart, since it waits for the data.
    DEVICE Piece load(Input tensor) const {
        Piece piece = {};
        if (ACCESS == RAGGED || (ACCESS == SHIFTED && is_last && !has(PIECE - 1))) {
            UNROLLED(i, PIECE) if (has(i)) piece.insert(i, tensor[index + i]);
        } else if (ACCESS == EVEN ? has(0) : position + (PIECE - 1) < length + (PIECE - 1)) {
            load_words(piece.words, tensor + index);
        }
        return piece;
    }
    DEVICE Piece trim(Piece piece) const {
        if (ACCESS != SHIFTED || (has(0) == has(PIECE - 1) && length >= PIECE)) return piece;
        Piece kept = {};
        UNROLLED(i, PIECE) if (has(i)) kept.insert(i, piece.bits(i));
        return kept;
    }
    DEVICE void store(Output tensor, Piece piece) const {
        if (ACCESS != RAGGED && has(0) && (ACCESS == EVEN || has(PIECE - 1))) {
            store_words(tensor + index, piece.words);
        } else if (ACCESS != EVEN) {
            UNROLLED(i, PIECE) if (has(i)) tensor[index + i] = piece.bits(i);
        }
    }
};

// The activation.

DEVICE float sigmoid(float t) {
    float power, inverse;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(t * -1.44269504f));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1.0f + power));
    return inverse;
}

DEVICE float activate(float sum) { return SILU ? sum * sigmoid(sum) : sum; }

// The gradient of the sum, from that of the activation's result.
DEVICE float activate_back(float sum, float dy) {
    if (!SILU) return dy;
    float gate = sigmoid(sum);
    return dy * fmaf(sum, fmaf(-gate, gate, gate), gate);
}

// Sums for the weight gradients.
//
// Each part of the work adds its share at `part * part_stride`. With a stride of 0 all parts meet
// in the gradient, in any order. Otherwise each has a zeroed slot, and `add_parts` keeps one order.

DEVICE float warp_sum(float value) {
    UNROLLED(i, 5) value += __shfl_xor_sync(WARP, value, 1 << i);
    return value;
}

#if BACKWARD
// One warp for each total.
extern "C" __global__ void add_parts(float* totals, const float* parts, i64 count, i64 part_count,
                                     i64 part_stride) {
    i64 index = i64(blockIdx.x) * (blockDim.x / 32) + threadIdx.x / 32;
    if (index >= count) return;
    float sum = 0;
    for (i64 part = lane(); part < part_count; part += 32) sum += parts[part * part_stride + index];
    sum = warp_sum(sum);
    if (lane() == 0) totals[index] += sum;
}
#endif
