// What the vector kernels share. A group has TEAMS teams of TEAM work-items. A team computes ROWS rows for up to
// COLUMNS columns: its members take the pieces in turn, and add up their sums at the end.
#pragma once

#include "blocks.h"

// CUDA builds are for one batch, and there the test would cost time.
#if defined(__CUDACC__)
#define HAS_COLUMN(column) true
#define PARTS ((TEAM + 31) / 32)
#else
#define HAS_COLUMN(column) ((column) < batch)
#define PARTS TEAM
#endif
// Floats of local memory for `store_sums`.
#define PARTS_SIZE (TEAMS * ROWS * COLUMNS * PARTS)
#define AHEAD_SPANS (TEAM < 32 ? 4 : TEAM / SPAN_PIECES)

// A piece of each of the team's rows. Past the matrix's end the last row stands in, and is not stored.
INLINE void read_rows(GLOBAL const uchar * weights, const int first, const int rows, const int spans, const uint index,
                      Piece * pieces) {
    const uint span = index / SPAN_PIECES, place = index % SPAN_PIECES;
    Packed packed[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
        const uint at = min(first + r, rows - 1) * spans + span;
        packed[r] = load_piece(weights, at, place);
        // A small team fetches on into the next row, which a CPU core takes next.
        if (PREFETCH && (TEAM < 32 ? at + AHEAD_SPANS < rows * spans : span + AHEAD_SPANS < spans)) {
            fetch_early(weights + (size_t) (at + AHEAD_SPANS) * SPAN_BYTES + place * (SPAN_BYTES / SPAN_PIECES));
        }
    }
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
        pieces[r] = unpack_piece(&packed[r], place);
    }
}

// Adds the products of the rows' pieces with one column's. `units` holds each strip's step and sum.
INLINE void add_products(const Piece * pieces, const uint4 first, const uint4 second, const float4 units, float * sums) {
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
        const float4 own = pieces[r].units;
        sums[r] += own.x * units.x * dot16(pieces[r].codes[0], first);
        sums[r] += own.z * units.z * dot16(pieces[r].codes[1], second);
#if HAS_MINIMA
        sums[r] -= own.y * units.y;
        sums[r] -= own.w * units.w;
#endif
    }
}

#if defined(__CUDACC__)

#define WIDTH (TEAM < 32 ? TEAM : 32)
#define PADDED (COLUMNS > 4 ? 8 : COLUMNS > 2 ? 4 : COLUMNS)
static_assert(COLUMNS <= 8 && PADDED <= WIDTH && TEAM * TEAMS % 32 == 0, "a warp's lanes must cover the columns");

// Lane i of WIDTH gets the sum over the lanes of column i * PADDED / WIDTH. At each step two lanes swap half of
// the columns that they hold, so eight columns take 9 shuffles, not 40.
INLINE float sum_over_lanes(float * values) {
#pragma unroll
    for (int step = 1; step < WIDTH; step *= 2) {
        const int distance = WIDTH / 2 / step, kept = PADDED / 2 / step;
        const bool is_upper = ITEM_X & distance;
#pragma unroll
        for (int i = 0; i < kept; ++i) {
            const float given = is_upper ? values[i] : values[i + kept];
            values[i] = (is_upper ? values[i + kept] : values[i]) + __shfl_xor_sync(~0u, given, distance);
        }
        if (kept == 0) {
            values[0] += __shfl_xor_sync(~0u, values[0], distance);
        }
    }
    return values[0];
}

#endif

// `sums` is [COLUMNS][ROWS]. Every work-item of the group must call this.
INLINE void store_sums(const float * sums, LOCAL float * parts, GLOBAL float * y, const int first, const int rows,
                       const int batch) {
    LOCAL float * own = parts + ITEM_Y * ROWS * COLUMNS * PARTS;
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
#if defined(__CUDACC__)
        float values[PADDED];
#pragma unroll
        for (int c = 0; c < PADDED; ++c) {
            values[c] = c < COLUMNS ? sums[c * ROWS + r] : 0;
        }
        const float sum = sum_over_lanes(values);
        const int part = ITEM_X / WIDTH, c = ITEM_X % WIDTH * PADDED / WIDTH;
        if (ITEM_X % (WIDTH / PADDED) == 0 && c < COLUMNS) {
#else
        const int part = ITEM_X;
#pragma unroll
        for (int c = 0; c < COLUMNS; ++c) {
            const float sum = sums[c * ROWS + r];
#endif
            if (PARTS > 1) {
                own[(c * ROWS + r) * PARTS + part] = sum;
            } else if (c < batch && first + r < rows) {
                y[c * rows + first + r] = sum;
            }
        }
    }
#if PARTS > 1
    BARRIER;
    for (int i = ITEM_X; i < ROWS * batch; i += TEAM) {
        float sum = 0;
        // Each member starts at another part, and so in another bank.
        for (int part = 0; part < PARTS; ++part) {
            sum += own[i * PARTS + (part + i) % PARTS];
        }
        if (first + i % ROWS < rows) {
            y[i / ROWS * rows + first + i % ROWS] = sum;
        }
    }
#endif
}
