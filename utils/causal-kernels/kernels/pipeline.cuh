// Keeping memory busy while tiles are computed, on any GPU.
//
// The result of a tile leaves through the plane that x came in, and the next samples wait in
// registers meanwhile. In NCW a block is one warp, and other blocks compute while it waits.

constexpr int WORKERS = THREADS / 32;

// Only the copy engine needs any.
struct Maps {};

// Memory has a plane `x`, for a tile and the HALO before it, and a plane `dsum[0]` for dy.
template <class Memory, int HALO>
class Pipeline : Steps {
    Input x;
    Input dy;
    Output result;
    Cargo<TILE + HALO> xs;
    Cargo<TILE> dys;

    DEVICE void fetch(const Position& tile) {
        xs.fetch(x, tile - HALO);
        if (BACKWARD) dys.fetch(dy, tile);
    }

  public:
    DEVICE Pipeline(const Stretch& stretch, Input x, Input dy, Output result, const Maps&)
        : Steps(stretch), x(x), dy(dy), result(result) {
        fetch(at(0));
    }

    // Calls `compute(position, is_owned)` for each tile.
    template <class Compute>
    DEVICE void work(Memory& memory, Compute compute) {
        for (int step = 0;; step++) {
            if (owns(step - 1)) Cargo<TILE>::store(result, at(step - 1), memory.x);
            if (step == steps) break;
            xs.stage(memory.x, at(step) - HALO);
            if constexpr (BACKWARD) dys.stage(memory.dsum[0], at(step));
            if (step + 1 < steps) fetch(at(step + 1));
            __syncthreads();
            compute(at(step), owns(step));
            __syncthreads();
        }
    }
};
