// Attention in f64. This follows kernels.cu. A warp takes one row of a head, and each lane some of its channels.

// A view that is not in use has no data.
struct Attention { View q, k, v, bias, slopes, sinks, kept, d_o, o, statistics, dq, dk, dv, d_bias, d_sinks; double scale, cap, dropout; };
constexpr int LANES = 32, PER_LANE = 256 / LANES;

// The sequence, the head and the position.
struct Place {
    i64 sequence, head, position;

    __device__ i64 in(const View& view, i64 last = 0) const {
        return sequence * view.stride[0] + head * view.stride[1] + position * view.stride[2] + last * view.stride[3];
    }
};

#define EACH_CHANNEL(slot, channel, view) \
    _Pragma("unroll") for (int slot = 0, channel = threadIdx.x % LANES; slot < PER_LANE; slot++, channel += LANES) if (channel < view.size[3])

struct Row {
    double at[PER_LANE] = {};

    __device__ Row() {}

    __device__ Row(const View& view, Place place) {
        EACH_CHANNEL(slot, channel, view) at[slot] = load(view, place.in(view, channel));
    }

    __device__ void add(double factor, const Row& other) {
        for (int slot = 0; slot < PER_LANE; slot++) at[slot] += factor * other.at[slot];
    }

    __device__ double dot(const Row& other) const {
        double sum = 0;
        for (int slot = 0; slot < PER_LANE; slot++) sum += at[slot] * other.at[slot];
        for (int lanes = LANES / 2; lanes > 0; lanes /= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
        return sum;
    }

    __device__ void store(const View& view, Place place, bool is_defined) const {
        EACH_CHANNEL(slot, channel, view) result(view, place.in(view, channel)) = is_defined ? at[slot] : __longlong_as_double(UNDEFINED);
    }
};

__device__ double score(const Attention& p, Place query, i64 key, double product) {
    const double bias = p.bias.data ? load(p.bias, query.in(p.bias, key)) : 0;
    const double slope = p.slopes.data ? load(p.slopes, query.in(p.slopes)) : 0;
    const double capped = p.cap ? p.cap * tanh(p.scale * product / p.cap) : p.scale * product;
    return capped + bias + slope * (key - query.position);
}

// How fast a score grows with its product.
__device__ double growth(const Attention& p, double product) {
    const double bent = p.cap ? tanh(p.scale * product / p.cap) : 0;
    return p.scale * (1 - bent * bent);
}

// What dropout multiplies a weight by.
__device__ double stays(const Attention& p, Place query, i64 key) {
    return p.kept.data ? load(p.kept, query.in(p.kept, key)) / (1 - p.dropout) : 1;
}

// o and the statistics, and with a dO also dq and the gradients of the bias and the sinks. For each query of each sequence,
// `seen` has its first key and the one past its last. Both are -1 in a sequence that is empty.
extern "C" __global__ void by_query(const Attention* problem, const i64* seen, u64* peak) {
    const Attention& p = *problem;
    const i64 heads = p.q.size[1], queries = p.q.size[2];
    EACH_INDEX(thread, LANES * p.q.size[0] * heads * queries) {
        const i64 row = thread / LANES;
        const Place query = {row / queries / heads, row / queries % heads, row % queries};
        const i64 first = seen[2 * (query.sequence * queries + query.position)], end = seen[2 * (query.sequence * queries + query.position) + 1];
        const i64 kv_head = query.head / (heads / p.k.size[1]);
        auto of_key = [&](const View& view, i64 key) { return Row(view, {query.sequence, kv_head, key}); };
        const Row own(p.q, query);
        const double sink = p.sinks.data ? load(p.sinks, query.in(p.sinks)) : -1e308;
        double greatest = fmax(sink, -1e300), largest = 0;
        for (i64 key = first; key < end; key++) greatest = fmax(greatest, score(p, query, key, own.dot(of_key(p.k, key))));
        Row sum, mean, gradient;
        double total = exp(sink - greatest);
        for (i64 key = first; key < end; key++) {
            const double power = exp(score(p, query, key, own.dot(of_key(p.k, key))) - greatest);
            sum.add(power * stays(p, query, key), of_key(p.v, key)), total += power;
            largest = fmax(largest, power * stays(p, query, key));
        }
        const double logarithm = first < end ? greatest + log(total) : __longlong_as_double(UNDEFINED);
        mean.add(1 / fmax(total, 1.0), sum), mean.store(p.o, query, first >= 0);
        result(p.statistics, query.in(p.statistics)) = logarithm;
        // The bits of a magnitude are in the order of its value.
        auto note_peak = [&](double value) { if (thread % LANES == 0) atomicMax(peak, (u64)__double_as_longlong(value)); };
        if (!p.d_o.data) {
            note_peak(largest / fmax(total, 1.0));
            continue;
        }

        const Row incoming(p.d_o, query);
        const double level = incoming.dot(mean);
        if (p.d_sinks.data && first < end && thread % LANES == 0) atomicAdd(&result(p.d_sinks, query.in(p.d_sinks)), -level * exp(sink - logarithm));
        largest = 0;
        for (i64 key = first; key < end; key++) {
            const Row other = of_key(p.k, key);
            const double product = own.dot(other), weight = exp(score(p, query, key, product) - logarithm);
            const double d_score = weight * (stays(p, query, key) * incoming.dot(of_key(p.v, key)) - level);
            const double d_product = growth(p, product) * d_score;
            gradient.add(d_product, other), largest = fmax(largest, fabs(d_product));
            if (p.d_bias.data && thread % LANES == 0) atomicAdd(&result(p.d_bias, query.in(p.d_bias, key)), d_score);
        }
        gradient.store(p.dq, query, first >= 0), note_peak(largest);
    }
}

extern "C" __global__ void by_key(const Attention* problem, const i64* seen, u64* peak) {
    const Attention& p = *problem;
    const i64 kv_heads = p.k.size[1], keys = p.k.size[2], queries = p.q.size[2], group = p.q.size[1] / kv_heads;
    EACH_INDEX(thread, LANES * p.k.size[0] * kv_heads * keys) {
        const i64 row = thread / LANES;
        const Place key = {row / keys / kv_heads, row / keys % kv_heads, row % keys};
        const i64* ranges = seen + 2 * key.sequence * queries;
        const Row own(p.k, key), value(p.v, key);
        Row of_key, of_value;
        for (i64 head = key.head * group; head < (key.head + 1) * group; head++) {
            for (i64 position = 0; position < queries; position++) {
                if (key.position < ranges[2 * position] || key.position >= ranges[2 * position + 1]) continue;
                const Place query = {key.sequence, head, position};
                const Row asking(p.q, query), incoming(p.d_o, query);
                const double product = own.dot(asking), weight = exp(score(p, query, key.position, product) - result(p.statistics, query.in(p.statistics)));
                const double factor = stays(p, query, key.position);
                of_value.add(weight * factor, incoming);
                of_key.add(growth(p, product) * weight * (factor * incoming.dot(value) - incoming.dot(Row(p.o, query))), asking);
            }
        }
        of_key.store(p.dk, key, ranges[0] >= 0), of_value.store(p.dv, key, ranges[0] >= 0);
    }
}
