// A product and attention in f64. This follows kernels.cu, and transformer.rs writes the structs.

struct Product { i64 m, n, k, a_element, b_element, a[3], b[3], bias_element, has_bias, has_gelu; };

extern "C" __global__ void multiply(const Product* problem, const void* a, const void* b, const void* bias,
                                    double* c, i64 count) {
    const Product p = *problem;
    EACH_INDEX(index, count) {
        const i64 column = index % p.n, row = index / p.n % p.m, batch = index / p.n / p.m;
        const i64 in_a = batch * p.a[0] + row * p.a[1], in_b = batch * p.b[0] + column * p.b[2];
        double sum = p.has_bias ? load(bias, column, p.bias_element) : 0;
        for (i64 k = 0; k < p.k; k++) {
            sum += load(a, in_a + k * p.a[2], p.a_element) * load(b, in_b + k * p.b[1], p.b_element);
        }
        c[index] = p.has_gelu ? sum * normcdf(sum) : sum;
    }
}

// A warp takes one row of a head, and each lane has every 32nd channel of it.
struct Attention { i64 batch, heads, kv_heads, queries, keys, size, element, heads_last; };
constexpr int PER_LANE = 8;
#define EACH_CHANNEL(slot, channel) \
    _Pragma("unroll") for (int slot = 0, channel = threadIdx.x % 32; slot < PER_LANE; slot++, channel += 32) if (channel < p.size)

struct Row {
    double at[PER_LANE] = {};
    __device__ Row() {}
    __device__ Row(const Attention& p, const void* data, i64 start, i64 element) {
        EACH_CHANNEL(slot, channel) at[slot] = load(data, start + channel, element);
    }
    __device__ void add(double factor, const Row& other) {
        for (int slot = 0; slot < PER_LANE; slot++) at[slot] += factor * other.at[slot];
    }
    __device__ double dot(const Row& other) const {
        double sum = 0;
        for (int slot = 0; slot < PER_LANE; slot++) sum += at[slot] * other.at[slot];
        for (int lanes = 16; lanes > 0; lanes /= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
        return sum;
    }
    __device__ void store(const Attention& p, double* data, i64 start) const {
        EACH_CHANNEL(slot, channel) data[start + channel] = at[slot];
    }
};

__device__ i64 start_of(const Attention& p, i64 sequence, i64 head, i64 heads, i64 position, i64 length) {
    return p.size * (sequence * heads * length + (p.heads_last ? position * heads + head : head * length + position));
}

// o and the statistics, and with a dO also dq. `seen` has each query's first key, and the one past its last.
extern "C" __global__ void by_query(const Attention* problem, const i64* seen, const void* q, const void* k,
                                    const void* v, const void* d_o, double* o, double* statistics, double* dq) {
    const Attention p = *problem;
    const double scale = rsqrt((double)p.size);
    EACH_INDEX(thread, 32 * p.batch * p.heads * p.queries) {
        const i64 row = thread / 32, query = row % p.queries, head = row / p.queries % p.heads;
        const i64 sequence = row / p.queries / p.heads, start = start_of(p, sequence, head, p.heads, query, p.queries);
        const i64 first = seen[2 * query], end = seen[2 * query + 1];
        auto of_key = [&](const void* data, i64 key) {
            return Row(p, data, start_of(p, sequence, head / (p.heads / p.kv_heads), p.kv_heads, key, p.keys), p.element);
        };
        const Row own(p, q, start, p.element);
        double greatest = -1e300, total = 0;
        for (i64 key = first; key < end; key++) greatest = fmax(greatest, scale * own.dot(of_key(k, key)));
        Row sum, mean, gradient;
        for (i64 key = first; key < end; key++) {
            const double power = exp(scale * own.dot(of_key(k, key)) - greatest);
            sum.add(power, of_key(v, key)), total += power;
        }
        const double logarithm = first < end ? greatest + log(total) : 0;
        mean.add(1 / fmax(total, 1.0), sum), mean.store(p, o, start), statistics[row] = logarithm;
        if (!d_o) continue;

        const Row incoming(p, d_o, start, p.element);
        const double level = incoming.dot(mean);
        for (i64 key = first; key < end; key++) {
            const Row other = of_key(k, key);
            gradient.add(scale * exp(scale * own.dot(other) - logarithm) * (incoming.dot(of_key(v, key)) - level), other);
        }
        gradient.store(p, dq, start);
    }
}

extern "C" __global__ void by_key(const Attention* problem, const i64* seen, const void* q, const void* k,
                                  const void* v, const void* d_o, const double* o, const double* statistics,
                                  double* dk, double* dv) {
    const Attention p = *problem;
    const double scale = rsqrt((double)p.size);
    const i64 group = p.heads / p.kv_heads;
    EACH_INDEX(thread, 32 * p.batch * p.kv_heads * p.keys) {
        const i64 row = thread / 32, key = row % p.keys, kv_head = row / p.keys % p.kv_heads;
        const i64 sequence = row / p.keys / p.kv_heads, start = start_of(p, sequence, kv_head, p.kv_heads, key, p.keys);
        const Row own(p, k, start, p.element), value(p, v, start, p.element);
        Row of_key, of_value;
        for (i64 head = kv_head * group; head < (kv_head + 1) * group; head++) {
            for (i64 query = 0; query < p.queries; query++) {
                if (key < seen[2 * query] || key >= seen[2 * query + 1]) continue;
                const i64 at = start_of(p, sequence, head, p.heads, query, p.queries);
                const Row asking(p, q, at, p.element), incoming(p, d_o, at, p.element);
                const double weight = exp(scale * own.dot(asking) - statistics[(sequence * p.heads + head) * p.queries + query]);
                of_value.add(weight, incoming);
                of_key.add(scale * weight * (incoming.dot(value) - incoming.dot(Row(p, o, at, F64))), asking);
            }
        }
        of_key.store(p, dk, start), of_value.store(p, dv, start);
    }
}
