// Keeping memory busy while tiles are computed.
//
// A block walks its stretch one tile in each step. The result of a tile leaves through the plane that
// x came in, and the next samples wait in registers meanwhile.
//
// In NCW a block is one warp, and other blocks compute while it waits. In NWH one block fills a
// multiprocessor, so its warps share out the jobs: carriers empty and fill one side of shared
// memory while workers compute in the other. Loads from global and from shared memory stand in one
// queue, where a whole tile's loads would hold the workers up. So a tile comes in portions, and each
// comes quickly because it was announced to the L2 cache one step before.
//
// The host also defines PORTION, in time steps, and ANNOUNCE. If all threads carry, all work too.

constexpr int FIRST_WORKER = CARRIERS % THREADS / 32, SIDES = FIRST_WORKER ? 2 : 1;

DEVICE bool only_carries() { return warp() < FIRST_WORKER; }

// Unlike `__syncthreads`, this may be reached from different places in the code.
DEVICE void meet() { asm volatile("bar.sync 0, %0;" ::"n"(THREADS) : "memory"); }

// Memory has SIDES planes `x`, each for a tile and the HALO before it, and as many `dsum` for dy.
//
// dx needs the future, so the backward walk goes back in time. If its stretch ends inside a row it
// first computes one more tile, which it does not own.
template <class Memory, int HALO>
class Pipeline {
    const Stretch& stretch;
    Input x;
    Input dy;
    Output result;
    u32 first;
    int steps;
    Cargo<PORTION> xs, dys;
    Cargo<HALO> last_xs;

    DEVICE Position at(int step) const { return stretch[BACKWARD ? first - step : first + step]; }
    DEVICE bool owns(int step) const { return step >= 0 && (!BACKWARD || first - step < stretch.end); }

    DEVICE void fetch(const Position& portion) {
        xs.fetch(x, portion - HALO);
        if (BACKWARD) dys.fetch(dy, portion);
    }
    DEVICE void begin(const Position& tile) {
        fetch(tile);
        last_xs.fetch(x, tile + (TILE - HALO));
    }

    // Stores the result that lies where this step's tile goes, and stages that tile.
    DEVICE void exchange(Memory& memory, int step) {
        const Position tile = at(step), finished = at(step - SIDES), next = at(step + 1);
        const int side = step % SIDES;
#pragma unroll 1
        for (int t = 0; t < TILE; t += PORTION) {
            const u32 offset = spot_of_row(t / ROW);
            if (owns(step - SIDES)) xs.store(result, finished + t, memory.x[side] + offset);
            if (step >= steps) continue;
            xs.stage(memory.x[side] + offset, tile + (t - HALO));
            if constexpr (BACKWARD) dys.stage(memory.dsum[side] + offset, tile + t);
            if (t + PORTION < TILE) fetch(tile + (t + PORTION));
            if (ANNOUNCE && step + 1 < steps) {
                xs.announce(x, next + (BACKWARD ? t - HALO : t));
                if (BACKWARD) dys.announce(dy, next + t);
            }
        }
        if (step < steps) last_xs.stage(memory.x[side] + spot(TILE), tile + (TILE - HALO));
        if (step + 1 < steps) begin(next);
    }

  public:
    DEVICE Pipeline(const Stretch& stretch, Input x, Input dy, Output result)
        : stretch(stretch), x(x), dy(dy), result(result) {
        const u32 end = BACKWARD ? stretch.wider_end() : stretch.end;
        first = BACKWARD ? end - 1 : stretch.start;
        steps = end - stretch.start;
        if (SIDES == 1 || only_carries()) begin(at(0));
    }

    // The whole life of a warp that only carries.
    DEVICE void carry(Memory& memory) {
        for (int step = 0; step < steps + SIDES; step++) {
            exchange(memory, step);
            if (step <= steps) meet();
        }
    }

    // In a worker, calls `compute(position, side, is_owned)` for each tile.
    template <class Compute>
    DEVICE void work(Memory& memory, Compute compute) {
        for (int step = 0;; step++) {
            if (SIDES == 1) exchange(memory, step);
            meet();
            if (step == steps) break;
            compute(at(step), step % SIDES, owns(step));
            if (SIDES == 1) meet();
        }
    }
};
