// The tiled integer GEMM: y[batch][rows] = weights[rows][cols] * x, with x as quantize.c interleaves it.
//
// A group of ITEMS computes 16 rows by 8 columns. It unpacks CHUNK pieces of each row into local memory, and then
// multiplies them. Each of SLICES parts of the group takes every SLICES-th piece:
//
//   CUDA    a warp, with one tensor core instruction a strip, which needs sm_75
//   OpenCL  16 work-items, each with a row and a vector of the eight columns

#include "blocks.h"

#define TILE_ROWS 16
#define TILE_SIZE (8 * TILE_ROWS)
#define CHUNK 32

typedef struct {
    // The padding puts neighbouring rows in different banks.
    uint4 codes[TILE_ROWS][2 * CHUNK + 1];
    float4 units[TILE_ROWS][CHUNK + 1];
} Tile;

#if defined(__CUDACC__)

#define SLICES (ITEMS / 32)

typedef struct {
    float at[4];
} Sums;
#define NO_SUMS {}

// Lane 4 * g + t gives word t of rows g and g + 8 and of column g. It gets those rows of columns 2 * t and 2 * t + 1.
INLINE void multiply_strips(const uint upper, const uint lower, const uint column, int * dots) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %7, %7, %7};"
        : "=r"(dots[0]), "=r"(dots[1]), "=r"(dots[2]), "=r"(dots[3]) : "r"(upper), "r"(lower), "r"(column), "r"(0));
#else
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
        asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%4, %4};"
            : "=r"(dots[i]), "=r"(dots[i + 1]) : "r"(i ? lower : upper), "r"(column), "r"(0));
    }
#endif
}

INLINE void add_piece(const Tile * tile, const int at, const uint * codes, const float * units, Sums * sums) {
    const int g = ITEM_X % 32 / 4, t = ITEM_X % 4;
    const float4 rows[2] = {tile->units[g][at], tile->units[g + 8][at]};
#pragma unroll
    for (int side = 0; side < 2; ++side) {
        const uint * upper = &tile->codes[g][side * CHUNK + at].x, * lower = &tile->codes[g + 8][side * CHUNK + at].x;
        const float2 steps = ((const float2 *) units)[8 * side + t];
        int dots[4];
        multiply_strips(upper[t], lower[t], codes[32 * side + 8 * t + g], dots);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            sums->at[i] += (side ? rows[i / 2].z : rows[i / 2].x) * (i % 2 ? steps.y : steps.x) * dots[i];
#if HAS_MINIMA
            const float2 totals = ((const float2 *) units)[8 * side + 4 + t];
            sums->at[i] -= (side ? rows[i / 2].w : rows[i / 2].y) * (i % 2 ? totals.y : totals.x);
#endif
        }
    }
}

// `part` is [column][row].
INLINE void put_sums(const Sums * sums, float * part) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        part[(2 * (ITEM_X % 4) + i % 2) * TILE_ROWS + ITEM_X % 32 / 4 + 8 * (i / 2)] = sums->at[i];
    }
}

#else

#define SLICES (ITEMS / TILE_ROWS)

typedef float8 Sums;
#define NO_SUMS 0

// `dots` plus the products of four codes with four of each column.
INLINE int8 dot_columns(const uint word, const uint8 x, const int8 dots) {
#if HAS_PTX
    return (int8) (dot4(word, x.s0, dots.s0), dot4(word, x.s1, dots.s1), dot4(word, x.s2, dots.s2), dot4(word, x.s3, dots.s3),
                   dot4(word, x.s4, dots.s4), dot4(word, x.s5, dots.s5), dot4(word, x.s6, dots.s6), dot4(word, x.s7, dots.s7));
#else
    // Two products fit in 16 bits, since x is never -128.
    const short16 a = as_short16((uint8) word), b = as_short16(x);
    const int8 pairs = as_int8((a << 8 >> 8) * (b << 8 >> 8) + (a >> 8) * (b >> 8));
    return dots + (pairs << 16 >> 16) + (pairs >> 16);
#endif
}

INLINE void add_piece(LOCAL const Tile * tile, const int at, GLOBAL const uint * codes, GLOBAL const float * units,
                      Sums * sums) {
    const int row = ITEM_X % TILE_ROWS;
    const float4 own = tile->units[row][at];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
        const uint4 words = tile->codes[row][side * CHUNK + at];
        GLOBAL const uint8 * x = (GLOBAL const uint8 *) codes + 4 * side;
        GLOBAL const float8 * steps = (GLOBAL const float8 *) units + 2 * side;
        const int8 half_way = dot_columns(words.y, x[1], dot_columns(words.x, x[0], (int8) 0));
        const int8 dots = dot_columns(words.w, x[3], dot_columns(words.z, x[2], half_way));
        *sums += (side ? own.z : own.x) * steps[0] * convert_float8(dots);
#if HAS_MINIMA
        *sums -= (side ? own.w : own.y) * steps[1];
#endif
    }
}

INLINE void put_sums(const Sums * sums, LOCAL float * part) {
    float values[8];
    vstore8(*sums, 0, values);
#pragma unroll
    for (int c = 0; c < 8; ++c) {
        part[c * TILE_ROWS + ITEM_X % TILE_ROWS] = values[c];
    }
}

#endif

// Four groups on a multiprocessor hide each other's loads better than one that loads ahead.
KERNEL(ITEMS, 4) gemm(GLOBAL const uchar * RESTRICT weights, GLOBAL const uint * RESTRICT codes,
                      GLOBAL const float * RESTRICT units, GLOBAL float * RESTRICT y,
                      const int rows, const int cols, const int batch) {
    SHARED union {
        Tile tile;
        float parts[SLICES][TILE_SIZE];
    } room;
    const int spans = cols / 256, count = spans * SPAN_PIECES, slice = ITEM_X / (ITEMS / SLICES);
    Sums sums = NO_SUMS;
    for (int begin = 0; begin < count; begin += CHUNK) {
        const int size = min(CHUNK, count - begin);
#pragma unroll 2
        for (int i = 0; i < TILE_ROWS * CHUNK / ITEMS; ++i) {
            const uint slot = i * ITEMS + ITEM_X, row = slot / CHUNK, at = slot % CHUNK;
            // Past the matrix's edges the last row and span stand in. A GPU's loads are not held up by a test.
            if (ITEMS >= CHUNK || at < size) {
                const int span = min((int) ((begin + at) / SPAN_PIECES), spans - 1);
                const int own = min(GROUP_X * TILE_ROWS + (int) row, rows - 1);
                const Packed packed = load_piece(weights, own * spans + span, at % SPAN_PIECES);
                const Piece piece = unpack_piece(&packed, at % SPAN_PIECES);
                room.tile.codes[row][at] = piece.codes[0];
                room.tile.codes[row][CHUNK + at] = piece.codes[1];
                room.tile.units[row][at] = piece.units;
            }
        }
        BARRIER;
#pragma unroll 4
        for (int at = slice; at < size; at += SLICES) {
            const int index = GROUP_Y * count + begin + at;
            add_piece(&room.tile, at, codes + 64 * index, units + 32 * index, &sums);
        }
        BARRIER;
    }
    put_sums(&sums, room.parts[slice]);
    BARRIER;
    for (int i = ITEM_X; i < TILE_SIZE; i += ITEMS) {
        const int row = GROUP_X * TILE_ROWS + i % TILE_ROWS, column = 8 * GROUP_Y + i / TILE_ROWS;
        float sum = 0;
        for (int part = 0; part < SLICES; ++part) {
            sum += room.parts[part][i];
        }
        if (row < rows && column < batch) {
            y[column * rows + row] = sum;
        }
    }
}
