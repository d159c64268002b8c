// A filter as a banded matrix, which one warp applies to a tile of one channel in shared memory.
//
// Cut a tile into groups of 8 samples. A group of results depends on that group and the few next to
// it, through 8×8 blocks of one Toeplitz matrix: block d holds the tap at offset 8d + row − column.
// Sixteen groups at a time make that a product for the tensor cores. The weight gradient is the
// same product the other way round, summed along its diagonals.
//
// The sixteen rows of a product lie GROUPS groups apart, so the fragment that one row loads serves
// GROUPS products.
//
// f32, and GPUs before sm_80, do the same two operations with FMAs. They need an odd GROUPS.
//
// The host also defines GROUPS and PLANE_ROWS.

constexpr int ROW = 8 * GROUPS, TILE = 16 * ROW;

// Where a sample lies in its plane, the shared memory of one channel's tile and halo.
//
// Eight rows are read at once, and must fall in different banks. With an odd GROUPS they do, in the
// order of time. Otherwise a plane has the first group of all its PLANE_ROWS rows, then the second.
DEVICE constexpr u32 spot(u32 sample) {
    if (GROUPS % 2) return sample;
    return 8 * (sample / 8 % GROUPS * PLANE_ROWS + sample / ROW) + sample % 8;
}

DEVICE u32 spot_of_row(u32 row) { return row * spot(ROW); }

enum Direction { PAST, FUTURE };

// result[t] = Σ w[tap(u)] · window[t + u]. A window is a tile with its halo, before it or after.
template <int K, Direction D>
struct Offsets {
    static constexpr int HALO = (K + 6) / 8 * 8;
    static constexpr int BLOCKS = HALO / 8 + 1;
    static constexpr int FIRST = D == PAST ? HALO - (K - 1) : 0;
    // Fragments come in pairs, so one group past the end may be read too, and multiplied by zero.
    static constexpr int PLANE = GROUPS % 2 ? TILE + HALO + 8 : PLANE_ROWS * ROW;
    static_assert(PLANE >= TILE + HALO, "the host must allow more rows");

    static DEVICE int tap(int u) { return D == PAST ? u - FIRST : K - 1 - u; }
    static DEVICE bool has(int u) { return FIRST <= u && u < FIRST + K; }
};

// A tile's two terms as the tensor cores take them, for each group. What is here need not be read back.
struct Terms {
    u32 groups[GROUPS][4];
};

// One lane's share of a tile, in pairs of neighbours.
struct Tile {
    static constexpr int SIZE = 4 * GROUPS;
    float at[SIZE];

    static DEVICE int place(int pair) {
        if (!TENSOR_CORES) return lane() * SIZE + 2 * pair;
        return spot_of_row(lane() / 4 + pair % 2 * 8) + spot(pair / 2 * 8) + lane() % 4 * 2;
    }
    static DEVICE int time(int i) {
        if (!TENSOR_CORES) return lane() * SIZE + i;
        return (lane() / 4 + i / 2 % 2 * 8) * ROW + i / 4 * 8 + lane() % 4 * 2 + i % 2;
    }
    static DEVICE Tile filled(float value) {
        Tile tile;
        UNROLLED(i, SIZE) tile.at[i] = value;
        return tile;
    }
    using Pairs = Packed<2>[SIZE / 2];

#if TENSOR_CORES && SM90 && GROUPS % 2 == 0
    // One instruction moves four pairs.
    template <class Plane>
    static DEVICE Plane* row(Plane* plane, int four) { return plane + spot_of_row(lane() % 16) + spot(lane() / 16 * 8) + spot(16 * four); }
    static DEVICE void load(Pairs& pairs, const Element* plane) {
        UNROLLED(four, SIZE / 8) load_matrices(reinterpret_cast<u32(&)[4]>(pairs[4 * four]), row(plane, four));
    }
    static DEVICE void store(Element* plane, const Pairs& pairs) {
        UNROLLED(four, SIZE / 8) store_matrices(row(plane, four), reinterpret_cast<const u32(&)[4]>(pairs[4 * four]));
    }
#else
    static DEVICE void load(Pairs& pairs, const Element* plane) {
        UNROLLED(pair, SIZE / 2) pairs[pair] = *reinterpret_cast<const Packed<2>*>(plane + place(pair));
    }
    static DEVICE void store(Element* plane, const Pairs& pairs) {
        UNROLLED(pair, SIZE / 2) *reinterpret_cast<Packed<2>*>(plane + place(pair)) = pairs[pair];
    }
#endif

    static DEVICE Tile read(const Element* plane) {
        Tile tile;
        Pairs pairs;
        load(pairs, plane);
        UNROLLED(i, SIZE) tile.at[i] = pairs[i / 2][i % 2];
        return tile;
    }
    DEVICE void write(Element* plane) const { write_terms<1>(plane, nullptr); }

    // The first term is the rounded value, and the second what rounding lost.
    template <int TERMS>
    DEVICE Terms write_terms(Element* first, Element* second) const {
        Terms terms;
        Tile rest = *this;
        UNROLLED(term, TERMS) {
            Pairs pairs;
            UNROLLED(pair, SIZE / 2) pairs[pair] = Packed<2>::of(rest.at + 2 * pair);
            UNROLLED(pair, SIZE / 2) terms.groups[pair / 2][2 * term + pair % 2] = pairs[pair].words[0];
            UNROLLED(i, SIZE) rest.at[i] -= pairs[i / 2][i % 2];
            store(term ? second : first, pairs);
        }
        return terms;
    }
    DEVICE Tile operator*(const Tile& other) const {
        Tile product;
        UNROLLED(i, SIZE) product.at[i] = at[i] * other.at[i];
        return product;
    }
};

// A filter in shared memory.
template <int K, Direction D>
struct alignas(16) Band : Offsets<K, D> {
    using O = Offsets<K, D>;
    static constexpr int ENTRIES = O::HALO + 16;
    // For the tensor cores, entry i holds the taps at offsets i − 7 and i − 6. Else it is tap i in f32.
    u32 entries[ENTRIES];

    // Tap j is taps[j * stride].
    DEVICE void fill(int entry, Input taps, i64 stride) {
        auto at = [&](int u) { return O::has(u) ? u32(taps[O::tap(u) * stride]) : 0; };
        entries[entry] = TENSOR_CORES ? at(entry - 7) | at(entry - 6) << 16
                                      : __float_as_uint(widen(at(entry), 0));
    }

    // With two TERMS, a sample is the sum of its place in `window` and that in `rest`.
    //
    // The matrix's zeros would carry an infinity or a NaN to results outside its reach, earlier ones too.
    // So a tile that meets one is summed again, over the real taps alone.
    template <int TERMS = 1>
    DEVICE void apply(const Element* window, Tile& sums, const Element* rest = nullptr, const Terms* own = nullptr) const {
        const Tile before = sums;
        add_product<TERMS>(window, sums, rest, own);
        // On tensor cores such a sample spoils both results of a pair.
        float probe = 0;
        UNROLLED(i, Tile::SIZE) if (!TENSOR_CORES || i % 2 == 0) probe += sums.at[i];
        if (__all_sync(WARP, probe - probe == 0)) return;
        sums = before;
        // Plain loops keep this rare path from taking registers.
#pragma unroll 1
        for (int i = 0; i < Tile::SIZE; i++) {
            float sum = 0;
#pragma unroll 1
            for (int u = O::FIRST; u < O::FIRST + K; u++) {
                const float tap = TENSOR_CORES ? widen(entries[u + 7], 0) : __uint_as_float(entries[u]);
                UNROLLED(term, TERMS) sum += tap * widen((term ? rest : window)[spot(Tile::time(i) + u)], 0);
            }
            UNROLLED(k, Tile::SIZE) sums.at[k] += k == i ? sum : 0;
        }
    }

    template <int TERMS>
    DEVICE void add_product(const Element* window, Tile& sums, const Element* rest, const Terms* own) const {
#if TENSOR_CORES
        const u32* mine = entries + 7 + lane() % 4 * 2 - lane() / 4;
        u32 blocks[O::BLOCKS + 2] = {};  // with a zero block at each end
        UNROLLED(d, O::BLOCKS) blocks[d + 1] = mine[8 * d];
        // A product takes two groups: a group and the next, or the same group of both terms.
        constexpr int STEP = 2 / TERMS;
        const Element* second = TERMS == 1 ? window + spot(8) : rest;
        const Element* row = (lane() < 16 ? window : second) + spot_of_row(lane() % 16);
        UNROLLED(load, (GROUPS + O::BLOCKS - 2) / STEP + 1) {
            u32 samples[4];
            if (TERMS == 2 && load < GROUPS) {
                UNROLLED(i, 4) samples[i] = own->groups[load][i];
            } else {
                load_matrices(samples, row + spot(8 * STEP * load));
            }
            UNROLLED(group, GROUPS) {
                int d = STEP * load - group;
                if (-STEP < d && d < O::BLOCKS) {
                    multiply_add(sums.at + 4 * group, samples, blocks[d + 1], blocks[d + STEP]);
                }
            }
        }
#else
        UNROLLED(term, TERMS) {
            auto samples = reinterpret_cast<const Packed<4>*>(term ? rest : window) + lane() * GROUPS;
#pragma unroll 2
            for (int d = 0; d < O::BLOCKS; d++) {
                Packed<4> near[GROUPS + 2];
                UNROLLED(p, GROUPS + 2) near[p] = samples[2 * d + p];
                UNROLLED(u, 8) {
                    float tap = __uint_as_float(entries[8 * d + u]);
                    UNROLLED(i, Tile::SIZE) sums.at[i] += tap * near[(i + u) / 4][(i + u) % 4];
                }
            }
        }
#endif
    }
};

// A filter's gradient in one warp's registers: Σ tile[t] · window[t + u] for each offset u.
template <int K, Direction D>
struct BandGradient : Offsets<K, D> {
    using O = Offsets<K, D>;

#if TENSOR_CORES
    // A product makes two 8×8 blocks, d and d + PAIRS. A lane has two sums of each.
    static constexpr int PAIRS = (O::BLOCKS + 1) / 2;
    float sums[PAIRS][4] = {};

    DEVICE float sum(int d, int i) const { return d < O::BLOCKS ? sums[d % PAIRS][d / PAIRS * 2 + i] : 0; }

    template <int TERMS = 1>
    DEVICE void add(const Element* window, const Element* tile, const Element* rest = nullptr) {
        u32 factors[GROUPS][4];
        const Element* term = (lane() < 16 || TERMS == 1 ? tile : rest) + spot_of_row(lane() % 16);
        UNROLLED(group, GROUPS) load_transposed(factors[group], term + spot(8 * group));
        const Element* row = window + spot_of_row(lane() % 8 + lane() / 16 * 8);
        UNROLLED(start, GROUPS + PAIRS - 1) {
            u32 samples[4];
            int first = spot(8 * start), apart = spot(8 * (start + PAIRS)) - first;
            load_transposed(samples, row + lane() / 8 % 2 * apart + first);
            UNROLLED(t, TERMS) UNROLLED(group, GROUPS) {
                int d = start - group;
                if (0 <= d && d < PAIRS) {
                    multiply_add(sums[d], samples, factors[group][2 * t], factors[group][2 * t + 1]);
                }
            }
        }
    }

    // Calls `take(tap, total)` in one lane for each tap.
    template <class Take>
    DEVICE void finish(Take take) const {
        int row = lane() / 4;
        UNROLLED(d, O::BLOCKS) {
            // Offset 8d + row is a diagonal: in each column it lies that many rows further down.
            float total = 0;
            UNROLLED(i, 2) {
                int column = lane() % 4 * 2 + i;
                float offered = row < column ? sum(d + 1, i) : sum(d, i);
                total += __shfl_sync(WARP, offered, lane() + 4 * column);
            }
            UNROLLED(i, 2) total += __shfl_xor_sync(WARP, total, 1 << i);
            if (lane() % 4 == 0 && O::has(8 * d + row)) take(O::tap(8 * d + row), total);
        }
    }
#else
    // A lane takes 8 offsets. Where that leaves lanes over, they share out the tile.
    static constexpr int ACROSS = K <= 8 ? 1 : K <= 16 ? 2 : K <= 32 ? 4 : K <= 64 ? 8 : K <= 128 ? 16 : 32;
    float sums[8] = {};

    template <int TERMS = 1>
    DEVICE void add(const Element* window, const Element* tile, const Element* rest = nullptr) {
        constexpr int NEAR = (O::FIRST + 18) / 4;
        int offset = lane() % ACROSS * 8;
        for (int t = lane() / ACROSS * 8; t < TILE && offset < K; t += 32 / ACROSS * 8) {
            Packed<4> near[NEAR];
            UNROLLED(p, NEAR) near[p] = reinterpret_cast<const Packed<4>*>(window + t + offset)[p];
            UNROLLED(term, TERMS) UNROLLED(half, 2) {
                Packed<4> factors = reinterpret_cast<const Packed<4>*>((term ? rest : tile) + t)[half];
                UNROLLED(i, 4) UNROLLED(u, 8) {
                    int at = O::FIRST + 4 * half + i + u;
                    sums[u] += factors[i] * near[at / 4][at % 4];
                }
            }
        }
    }

    template <class Take>
    DEVICE void finish(Take take) const {
        UNROLLED(i, 8) {
            float total = sums[i];
            for (int away = ACROSS; away < 32; away *= 2) total += __shfl_xor_sync(WARP, total, away);
            int u = O::FIRST + lane() * 8 + i;
            if (O::has(u)) take(O::tap(u), total);
        }
    }
#endif
};
