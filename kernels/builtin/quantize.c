// Rounds x[batch][cols] to signed bytes, with a step and a sum for each strip, in the order of TYPE's pieces.
// A work-item does one strip of one column.
//
//   for the vector kernels   codes[column][side][piece] of 16 bytes, units[column][piece][side][step, sum]
//   INTERLEAVED, for gemm    codes[tile][piece][side][word][column], units[tile][piece][side][step, sum][column],
//                            in tiles of eight columns. The last tile is filled up with its last column

#include "blocks.h"

KERNEL(64) quantize(GLOBAL const float4 * RESTRICT x, GLOBAL uint * RESTRICT codes, GLOBAL float * RESTRICT units,
                    const int cols, const int batch) {
    const int pieces = cols / 32, index = 64 * GROUP_X + ITEM_X, column = GROUP_Y;
    const int piece = index / 2, side = index % 2;
    if (piece >= pieces) {
        return;
    }
    const int strip = 2 * (piece - piece % SPAN_PIECES) + strip_of(piece % SPAN_PIECES, side);
    float values[16], largest = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const float4 four = x[min(column, batch - 1) * (cols / 4) + 4 * strip + i];
        values[4 * i] = four.x;
        values[4 * i + 1] = four.y;
        values[4 * i + 2] = four.z;
        values[4 * i + 3] = four.w;
        largest = fmax(largest, fmax(fmax(fabs(four.x), fabs(four.y)), fmax(fabs(four.z), fabs(four.w))));
    }
    const float step = largest * (1.0f / 127), inverse = largest > 0 ? 127 / largest : 0;
    uint words[4] = {0, 0, 0, 0};
    int sum = 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
        const int code = (int) rint(values[i] * inverse);
        words[i / 4] |= (uint) (code & 255) << 8 * (i % 4);
        sum += code;
    }
#if INTERLEAVED
    const int at = 2 * (column / 8 * pieces + piece) + side;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        codes[32 * at + 8 * i + column % 8] = words[i];
    }
    units[16 * at + column % 8] = step;
    units[16 * at + 8 + column % 8] = step * sum;
#else
    ((GLOBAL uint4 *) codes)[(2 * column + side) * pieces + piece] = MAKE(uint4, words[0], words[1], words[2], words[3]);
    ((GLOBAL float2 *) units)[2 * (column * pieces + piece) + side] = MAKE(float2, step, step * sum);
#endif
}
