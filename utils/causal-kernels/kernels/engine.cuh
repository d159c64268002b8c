// The pipeline of NWH from sm_90 on, where the copy engine (TMA) moves tiles and no register waits for memory.
//
// The engine brings a tile as rows of the block's channels, with zeros outside the tensor. The warps
// transpose those rows into their planes, and the last result into rows of its own. While they compute,
// the engine stores that result and loads another tile. The host also defines STAGES, the tiles on their way.

constexpr int WORKERS = THREADS / 32, ROW_BYTES = CHANNELS * sizeof(Element);
// The most time steps in one copy, and those that one instruction transposes.
constexpr int BOX = 256, SWAPPED = 32;

// How the engine finds a tensor. `halo` is x again, with a shorter box.
struct alignas(64) Map {
    char opaque[128];
};
struct Maps {
    Map x, halo, dy, result;
};

DEVICE constexpr int round_up(int value, int unit) { return (value + unit - 1) / unit * unit; }

template <class Memory, int HALO>
class Pipeline : Steps {
    static constexpr int TAIL = round_up(HALO, SWAPPED), X_BYTES = (TILE + TAIL) * ROW_BYTES;
    static constexpr int STAGE_BYTES = X_BYTES + BACKWARD * TILE * ROW_BYTES;
    // Places in shared memory, after the planes. The engine's pattern of banks repeats every 1024 bytes.
    static constexpr int BARRIERS = CHANNELS * CHANNEL_BYTES + 128, RESULT = round_up(BARRIERS + 8 * STAGES, 1024);
    const Maps& maps;

    static DEVICE int stage(int step) { return RESULT + TILE * ROW_BYTES + u32(step) % STAGES * STAGE_BYTES; }
    static DEVICE u32 barrier(int step) { return shared_address(shared_memory + BARRIERS + u32(step) % STAGES * 8); }
    static DEVICE bool steers() { return threadIdx.x == 0; }

    DEVICE void load(int step) const {
        if (step >= steps) return;
        const int start = at(step).time, entry = tile(step) / stretch.tiles_in_row;
        auto box = [&](int place, const Map& map, int time) {
            asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
                         :: "r"(shared_address(shared_memory + stage(step) + place)), "l"(&map), "r"(stretch.channel),
                            "r"(start + time), "r"(entry), "r"(barrier(step)) : "memory");
        };
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier(step)), "n"(STAGE_BYTES) : "memory");
        UNROLLED(i, TILE / BOX) {
            box(i * BOX * ROW_BYTES, maps.x, i * BOX - HALO);
            if (BACKWARD) box(X_BYTES + i * BOX * ROW_BYTES, maps.dy, i * BOX);
        }
        box(TILE * ROW_BYTES, maps.halo, TILE - HALO);
    }
    DEVICE void store(int step) const {
        if (!owns(step)) return;
        const int start = at(step).time, entry = tile(step) / stretch.tiles_in_row;
        UNROLLED(i, TILE / BOX) {
            asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%1, {%2, %3, %4}], [%0];"
                         :: "r"(shared_address(shared_memory + RESULT + i * BOX * ROW_BYTES)), "l"(&maps.result),
                            "r"(stretch.channel), "r"(start + i * BOX), "r"(entry) : "memory");
        }
    }
    static DEVICE void await_load(int step) {
        asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
                     :: "r"(barrier(step)), "r"(u32(step) / STAGES % 2) : "memory");
    }
    static DEVICE void await_store() { asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory"); }
    // Lets the engine see what this thread has written to shared memory.
    static DEVICE void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

    // Transposes STEPS rows into the planes, after the planes' first RETURNED samples have gone to the RESULT.
    template <int STEPS, int RETURNED>
    static DEVICE void swap(int rows, Element* planes) {
        constexpr int PIECES = CHANNELS / 8, APART = WORKERS / PIECES * SWAPPED;
        static_assert(APART % ROW == 0, "a warp's turns must be whole rows apart");
        const int piece = warp() % PIECES, first = warp() / PIECES * SWAPPED, offset = (first + lane()) * ROW_BYTES + 16 * piece;
        // The engine permutes a row's pieces, so that eight rows fall in different banks.
        auto row = [&](int start) { return reinterpret_cast<Element*>(shared_memory + start + (offset ^ offset >> 3 & ROW_BYTES - 16)); };
        Element* plane = in_channel(planes, 8 * piece + lane() % 8) + spot(first + lane() / 8 * 8);
        UNROLLED(turn, (STEPS + APART - 1) / APART) {
            const int t = turn * APART;
            if (t + APART > STEPS && t + first >= STEPS) break;
            u32 arriving[4], leaving[4];
            load_transposed(arriving, row(rows) + t * CHANNELS);
            if (t < RETURNED) load_transposed(leaving, plane + spot(t));
            store_matrices(plane + spot(t), arriving);
            if (t < RETURNED) store_matrices(row(RESULT) + t * CHANNELS, leaving);
        }
    }

  public:
    // The block must meet once before it works.
    DEVICE Pipeline(const Stretch& stretch, Input, Input, Output, const Maps& maps) : Steps(stretch), maps(maps) {
        if (!steers()) return;
        UNROLLED(step, STAGES) asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier(step)) : "memory");
        publish();
        UNROLLED(step, STAGES) load(step);
    }

    // Calls `compute(position, is_owned)` for each tile.
    template <class Compute>
    DEVICE void work(Memory& memory, Compute compute) {
        for (int step = 0; step <= steps; step++) {
            if (step < steps) await_load(step);
            swap<TILE + TAIL, TILE>(stage(step), memory.x);
            if constexpr (BACKWARD) swap<TILE, 0>(stage(step) + X_BYTES, memory.dsum[0]);
            publish();
            __syncthreads();
            if (steers()) load(step + STAGES), store(step - 1);
            __syncwarp();
            if (step < steps) compute(at(step), owns(step));
            if (steers()) await_store();
            __syncthreads();
        }
    }
};
