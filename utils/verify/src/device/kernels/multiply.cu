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
