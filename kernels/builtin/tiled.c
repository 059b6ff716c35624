// The vector kernel for very many rows: a group computes a tile of TEAMS * ROWS rows, and stages x in local memory
// once for all of them, CHUNK pieces at a time. Its arguments are gemv's.

#include "teams.h"

#define CHUNK (COLUMNS > 4 ? 32 : COLUMNS > 2 ? 64 : 128)

KERNEL(TEAM * TEAMS) tiled(GLOBAL const uchar * RESTRICT weights, GLOBAL const uint4 * RESTRICT codes,
                           GLOBAL const float4 * RESTRICT units, GLOBAL float * RESTRICT y,
                           const int rows, const int cols, const int batch) {
    SHARED float parts[PARTS_SIZE];
    SHARED uint4 staged_codes[COLUMNS][2][CHUNK];
    SHARED float4 staged_units[COLUMNS][CHUNK];
    const int first = (GROUP_X * TEAMS + ITEM_Y) * ROWS, spans = cols / 256, count = spans * SPAN_PIECES;
    float sums[COLUMNS * ROWS] = {0};
    for (int begin = 0; begin < count; begin += CHUNK) {
        const int size = min(CHUNK, count - begin);
        for (int i = ITEM_Y * TEAM + ITEM_X; i < batch * CHUNK; i += TEAM * TEAMS) {
            const int c = i / CHUNK, at = i % CHUNK;
            if (at < size) {
                staged_codes[c][0][at] = codes[2 * c * count + begin + at];
                staged_codes[c][1][at] = codes[(2 * c + 1) * count + begin + at];
                staged_units[c][at] = units[c * count + begin + at];
            }
        }
        BARRIER;
        for (int at = ITEM_X; at < size; at += TEAM) {
            Piece pieces[ROWS];
            read_rows(weights, first, rows, spans, begin + at, pieces);
#pragma unroll
            for (int c = 0; c < COLUMNS; ++c) {
                if (HAS_COLUMN(c)) {
                    add_products(pieces, staged_codes[c][0][at], staged_codes[c][1][at], staged_units[c][at], sums + c * ROWS);
                }
            }
        }
        BARRIER;
    }
    store_sums(sums, parts, y, first, rows, batch);
}
