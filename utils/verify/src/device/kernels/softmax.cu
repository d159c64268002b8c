// Attention's softmax in f64, between the products that attention.rs asks `multiply` for.

// A view that is not in use has no data. `products` holds q·kᵀ and `d_used` dO·vᵀ, for a band of queries and keys.
struct Softmax {
    View products, d_used, bias, slopes, sinks, kept, statistics, d_bias, d_sinks;
    double scale, cap, dropout;
    i64 queries, first_query, first_key;
};
constexpr int LANES = 32;

template <class Combine>
__device__ double over_warp(double value, Combine combine) {
    for (int lanes = LANES / 2; lanes > 0; lanes /= 2) value = combine(value, __shfl_xor_sync(~0u, value, lanes));
    return value;
}

// A warp takes one query of one head. It replaces `products` with the weights that v is given, and `d_used` with the
// gradient of q·kᵀ. For each query of each sequence, `seen` has its first key and the one past its last.
extern "C" __global__ void softmax(const Softmax* problem, const i64* seen, u64* peak) {
    const Softmax& p = *problem;
    const i64 heads = p.products.size[1], band = p.products.size[2], keys = p.products.size[3];
    auto add = [](double a, double b) { return a + b; };
    auto greater = [](double a, double b) { return fmax(a, b); };
    EACH_INDEX(thread, LANES * p.products.size[0] * heads * band) {
        const i64 row = thread / LANES, lane = thread % LANES;
        const i64 sequence = row / band / heads, head = row / band % heads, query = p.first_query + row % band;
        const i64 first = seen[2 * (sequence * p.queries + query)], end = seen[2 * (sequence * p.queries + query) + 1];
        auto place = [&](const View& view, i64 key) {
            return sequence * view.stride[0] + head * view.stride[1] + query * view.stride[2] + key * view.stride[3];
        };
        auto given = [&](const View& view, i64 key, double otherwise) { return view.data ? load(view, place(view, key)) : otherwise; };
        auto in_band = [&](const View& view, i64 key) -> double& { return result(view, row * keys + key - p.first_key); };
        auto bent = [&](i64 key) { return p.cap ? tanh(p.scale * in_band(p.products, key) / p.cap) : 0; };
        auto stays = [&](i64 key) { return given(p.kept, key, 1) / (1 - p.dropout); };
        const double slope = given(p.slopes, 0, 0), sink = given(p.sinks, 0, -1e308);
        auto score = [&](i64 key) {
            const double capped = p.cap ? p.cap * bent(key) : p.scale * in_band(p.products, key);
            return capped + given(p.bias, key, 0) + slope * (key - query);
        };

        double greatest = fmax(sink, -1e300), total = 0, level = 0, largest = 0;
        for (i64 key = first + lane; key < end; key += LANES) greatest = fmax(greatest, score(key));
        greatest = over_warp(greatest, greater);
        for (i64 key = first + lane; key < end; key += LANES) {
            const double power = exp(score(key) - greatest);
            total += power;
            if (p.d_used.data) level += power * stays(key) * in_band(p.d_used, key);
        }
        total = fmax(over_warp(total, add) + exp(sink - greatest), 1.0);
        // This is Σ dO·O.
        level = over_warp(level, add) / total;
        if (p.statistics.data && lane == 0) {
            result(p.statistics, place(p.statistics, 0)) = first < end ? greatest + log(total) : __longlong_as_double(UNDEFINED);
        }
        if (p.d_sinks.data && lane == 0) atomicAdd(&result(p.d_sinks, place(p.d_sinks, 0)), -level * exp(sink - greatest) / total);

        for (i64 key = p.first_key + lane; key < p.first_key + keys; key += LANES) {
            const bool is_seen = first <= key && key < end;
            const double weight = is_seen ? exp(score(key) - greatest) / total : 0, used = is_seen ? weight * stays(key) : 0;
            if (p.d_used.data) {
                const double d_score = is_seen ? used * in_band(p.d_used, key) - weight * level : 0;
                if (p.d_bias.data && is_seen) atomicAdd(&result(p.d_bias, place(p.d_bias, key)), d_score);
                in_band(p.d_used, key) = is_seen ? d_score * p.scale * (1 - bent(key) * bent(key)) : 0;
            }
            in_band(p.products, key) = used;
            largest = fmax(largest, p.d_used.data ? fabs(in_band(p.d_used, key)) : used);
        }
        // The bits of a magnitude are in the order of its value.
        largest = over_warp(largest, greater);
        if (lane == 0) atomicMax(peak, (u64)__double_as_longlong(largest));
    }
}
