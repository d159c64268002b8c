// The taps and biases of a thread's PIECE channels, from weights of either order and type.

// PIECE consecutive weights of the `count` that there are.
struct Weights {
    float at[PIECE];

    DEVICE Weights(Input weights, i64 first, i64 count) {
        struct alignas(PIECE < 4 ? 4 * PIECE : 16) Floats { float at[PIECE]; };
        if (ACCESS == RAGGED) {
            UNROLLED(i, PIECE) at[i] = weight(weights, min(first + i, count - 1));
        } else if (F32_WEIGHTS) {
            const Floats floats = *reinterpret_cast<const Floats*>(reinterpret_cast<const float*>(weights) + first);
            UNROLLED(i, PIECE) at[i] = floats.at[i];
        } else {
            Piece piece;
            load_words(piece.words, weights + first);
            UNROLLED(i, PIECE) at[i] = piece[i];
        }
    }
};

struct Filters {
    float w[WIDTH][PIECE], bias[PIECE] = {};

    // There may be no biases.
    DEVICE Filters(Input weights, Input biases, i64 channel) {
        UNROLLED(j, WIDTH) {
            const Weights run(weights, TAPS_FIRST ? tap_index(channel, j) : channel * WIDTH + j * PIECE, i64(DIM) * WIDTH);
            UNROLLED(i, PIECE) (TAPS_FIRST ? w[j][i] : w[(j * PIECE + i) % WIDTH][(j * PIECE + i) / WIDTH]) = run.at[i];
        }
        if (!biases) return;
        const Weights run(biases, channel, DIM);
        UNROLLED(i, PIECE) bias[i] = run.at[i];
    }
};
