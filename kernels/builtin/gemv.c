// The vector kernel: y[slice][batch][rows] = weights[rows][cols] * x, with x as quantize.c leaves it.
// Dimension 1 of the grid cuts the rows into slices, for split-K. teams.h says who computes what.
//
//   base  one team of several warps, which share a few rows
//   o4    several teams of one warp with four outputs each, which need no barrier on CUDA

#include "teams.h"

#ifndef UNROLL
#define UNROLL 1
#endif

KERNEL(TEAM * TEAMS) gemv(GLOBAL const uchar * RESTRICT weights, GLOBAL const uint4 * RESTRICT codes,
                          GLOBAL const float4 * RESTRICT units, GLOBAL float * RESTRICT y,
                          const int rows, const int cols, const int batch) {
    SHARED float parts[PARTS_SIZE];
    const int first = (GROUP_X * TEAMS + ITEM_Y) * ROWS, spans = cols / 256, count = spans * SPAN_PIECES;
    const int begin = spans * GROUP_Y / GROUPS_Y * SPAN_PIECES, end = spans * (GROUP_Y + 1) / GROUPS_Y * SPAN_PIECES;
    float sums[COLUMNS * ROWS] = {0};
    enum { unrolling = UNROLL };
#pragma unroll unrolling
    for (int index = begin + ITEM_X; index < end; index += TEAM) {
        Piece pieces[ROWS];
        read_rows(weights, first, rows, spans, index, pieces);
#pragma unroll
        for (int c = 0; c < COLUMNS; ++c) {
            if (HAS_COLUMN(c)) {
                GLOBAL const uint4 * own = codes + 2 * c * count + index;
                add_products(pieces, own[0], own[count], units[c * count + index], sums + c * ROWS);
            }
        }
    }
    store_sums(sums, parts, y + GROUP_Y * batch * rows, first, rows, batch);
}
