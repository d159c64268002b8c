// Copies a tensor to or from its folded form. fold.rs defines the sizes as constants, so that the
// divisions below compile to multiplications. INDEX is unsigned, and has 64 bits only where it must.

// The original is N×C×H×W. The folded one is channels-last, with FOLD_H×FOLD_W pixels of the original
// in each of its own, each pixel's channels padded to PADDED_C.
constexpr INDEX FOLDED_C = FOLD_H * FOLD_W * PADDED_C;

__device__ INDEX original_at(INDEX n, INDEX c, INDEX h, INDEX w) {
    return CHANNELS_LAST ? ((n * H + h) * W + w) * C + c : ((n * C + c) * H + h) * W + w;
}

// to[n][column][row] = from[n][row][column], or zero where `from` has no such element. A tile passes
// through shared memory, so that a warp both reads and writes neighbouring addresses.
template <INDEX FROM_N, INDEX FROM_ROWS, INDEX FROM_COLUMNS, INDEX TO_N, INDEX ROWS, INDEX COLUMNS>
__device__ void transpose(const ELEMENT* from, ELEMENT* to) {
    constexpr INDEX DOWN = (ROWS + TILE - 1) / TILE, ACROSS = (COLUMNS + TILE - 1) / TILE, STEP = THREADS / TILE;
    __shared__ ELEMENT tile[TILE][TILE + 1];
    const INDEX x = threadIdx.x % TILE, y = threadIdx.x / TILE;
    for (INDEX at = blockIdx.x; at < TO_N * DOWN * ACROSS; at += gridDim.x) {
        const INDEX n = at / (DOWN * ACROSS), top = at / ACROSS % DOWN * TILE, left = at % ACROSS * TILE;
#pragma unroll
        for (INDEX line = 0; line < TILE; line += STEP) {
            const INDEX row = top + y + line, column = left + x;
            const bool exists = n < FROM_N && row < FROM_ROWS && column < FROM_COLUMNS;
            tile[y + line][x] = exists ? from[(n * FROM_ROWS + row) * FROM_COLUMNS + column] : 0;
        }
        __syncthreads();
#pragma unroll
        for (INDEX line = 0; line < TILE; line += STEP) {
            const INDEX row = top + x, column = left + y + line;
            if (row < ROWS && column < COLUMNS) to[(n * COLUMNS + column) * ROWS + row] = tile[x][y + line];
        }
        __syncthreads();
    }
}

extern "C" __global__ void fold(const ELEMENT* original, ELEMENT* folded) {
    if (IS_TILED) return transpose<N, C, H * W, FOLDED_N, PADDED_C, H * W>(original, folded);
    const INDEX count = FOLDED_N * FOLDED_H * FOLDED_W * FOLDED_C;
    for (INDEX at = INDEX(blockIdx.x) * blockDim.x + threadIdx.x; at < count; at += INDEX(gridDim.x) * blockDim.x) {
        const INDEX c = at % PADDED_C, phase = at % FOLDED_C / PADDED_C, pixel = at / FOLDED_C;
        // A position before the image wraps around, and so fails the same test as one after it.
        const INDEX w = pixel % FOLDED_W * FOLD_W + phase % FOLD_W - SHIFT_W;
        const INDEX h = pixel / FOLDED_W % FOLDED_H * FOLD_H + phase / FOLD_W - SHIFT_H;
        const INDEX n = pixel / FOLDED_W / FOLDED_H;
        folded[at] = n < N && c < C && h < H && w < W ? original[original_at(n, c, h, w)] : 0;
    }
}

extern "C" __global__ void unfold(ELEMENT* original, const ELEMENT* folded) {
    if (IS_TILED) return transpose<N, H * W, PADDED_C, N, H * W, C>(folded, original);
    for (INDEX at = INDEX(blockIdx.x) * blockDim.x + threadIdx.x; at < N * C * H * W; at += INDEX(gridDim.x) * blockDim.x) {
        const INDEX n = at / (C * H * W), c = CHANNELS_LAST ? at % C : at / (H * W) % C;
        const INDEX pixel = (CHANNELS_LAST ? at / C : at) % (H * W);
        const INDEX h = pixel / W + SHIFT_H, w = pixel % W + SHIFT_W;
        const INDEX channel = (h % FOLD_H * FOLD_W + w % FOLD_W) * PADDED_C + c;
        const bool covered = h / FOLD_H < FOLDED_H && w / FOLD_W < FOLDED_W;
        original[at] = covered ? folded[((n * FOLDED_H + h / FOLD_H) * FOLDED_W + w / FOLD_W) * FOLDED_C + channel] : 0;
    }
}
