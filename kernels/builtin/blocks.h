// GGUF's blocks of the weight type TYPE, read one piece at a time.
//
// A strip is 16 neighbouring weights, each `scale * code - minimum`. A piece is the two strips whose codes lie
// together in memory, which is what one work-item reads. Eight pieces make a span of 256 weights, and a row is a
// whole number of spans.
//
//   Q4_0  18 bytes for 32 weights: a half float, then 4-bit codes less 8, the first strip in the low nibbles
//   Q8_0  34 bytes for 32 weights: a half float, then signed bytes
//   Q4_K  144 bytes for a span: two half floats, 12 bytes with a 6-bit scale and minimum for each 32 weights, then
//         4-bit codes. Each 32 bytes of codes hold 32 weights in their low nibbles and the next 32 in their high ones
//   Q6_K  210 bytes for a span: the low four bits of codes less 32, their high two bits, a signed byte for each
//         strip's scale, and a half float
//
// Loading and unpacking are apart, so that a kernel can have several loads in flight before it needs the first.
#pragma once

#include "portable.h"

#define Q4_0 2
#define Q8_0 8
#define Q4_K 12
#define Q6_K 14

#define SPAN_PIECES 8
#define NIBBLES 0x0f0f0f0fu

typedef struct {
    uint4 codes[2];
    // The first strip's scale and minimum, then the second's.
    float4 units;
} Piece;

// Blocks of 18, 34 and 210 bytes start on any even address. They are read in aligned pairs of words, and shifted.
INLINE void load_window(GLOBAL const uchar * weights, const size_t offset, const int count, uint * words) {
    GLOBAL const uint2 * pairs = (GLOBAL const uint2 *) weights + offset / 8;
#pragma unroll
    for (int i = 0; i < count / 2; ++i) {
        const uint2 pair = pairs[i];
        words[2 * i] = pair.x;
        words[2 * i + 1] = pair.y;
    }
}

// The word that starts `skip` bytes, at most 8, into `words`.
INLINE uint word_at(const uint * words, const int skip) {
    const bool is_far = skip > 4;
    const uint low = is_far ? words[1] : words[0], high = is_far ? words[2] : words[1];
    return (uint) (((uint64) high << 32 | low) >> 8 * (is_far ? skip - 4 : skip));
}

INLINE uint4 words_at(const uint * words, const int skip) {
    return MAKE(uint4, word_at(words, skip), word_at(words + 1, skip), word_at(words + 2, skip), word_at(words + 3, skip));
}

INLINE uint4 bits_of(const uint4 v, const int shift, const uint mask) {
    return MAKE(uint4, v.x >> shift & mask, v.y >> shift & mask, v.z >> shift & mask, v.w >> shift & mask);
}

#if TYPE == Q4_0 || TYPE == Q8_0

#define BLOCK_BYTES (TYPE == Q4_0 ? 18 : 34)
#define SPAN_BYTES (SPAN_PIECES * BLOCK_BYTES)
#define WINDOW_WORDS ((BLOCK_BYTES + 6) / 4)

typedef struct {
    uint words[WINDOW_WORDS];
} Packed;

// Which of its span's 16 strips a piece's first or second one is.
INLINE int strip_of(const int place, const int side) {
    return 2 * place + side;
}

// `span` counts from the start of the matrix, and `place` is the piece's within it.
INLINE Packed load_piece(GLOBAL const uchar * weights, const uint span, const int place) {
    Packed packed;
    load_window(weights + (size_t) span * SPAN_BYTES, place * BLOCK_BYTES, WINDOW_WORDS, packed.words);
    return packed;
}

INLINE Piece unpack_piece(const Packed * packed, const int place) {
    const int skip = place * BLOCK_BYTES % 8;
    const float scale = from_half(word_at(packed->words, skip));
    const uint4 first = words_at(packed->words, skip + 2);
    Piece piece;
#if TYPE == Q4_0
    piece.codes[0] = bits_of(first, 0, NIBBLES);
    piece.codes[1] = bits_of(first, 4, NIBBLES);
    piece.units = MAKE(float4, scale, 8 * scale, scale, 8 * scale);
#else
    piece.codes[0] = first;
    piece.codes[1] = words_at(packed->words + 4, skip + 2);
    piece.units = MAKE(float4, scale, 0.0f, scale, 0.0f);
#endif
    return piece;
}

#elif TYPE == Q4_K

#define SPAN_BYTES 144

typedef struct {
    uint4 head, codes;
} Packed;

INLINE int strip_of(const int place, const int side) {
    return 4 * (place / 2) + 2 * side + place % 2;
}

INLINE Packed load_piece(GLOBAL const uchar * weights, const uint span, const int place) {
    GLOBAL const uint4 * block = (GLOBAL const uint4 *) (weights + (size_t) span * SPAN_BYTES);
    Packed packed;
    packed.head = block[0];
    packed.codes = block[1 + place];
    return packed;
}

// The first four scales and minima have a byte each. The last four have a nibble, and the top bits of those bytes.
INLINE Piece unpack_piece(const Packed * packed, const int place) {
    const int shift = 8 * (place & 2);
    const uint a = packed->head.y >> shift, b = packed->head.z >> shift, c = packed->head.w >> shift;
    uint scales, minima;
#if BRANCHLESS
    const int is_late = place >> 2;
    const uint late = -is_late;
    scales = ((a ^ ((a ^ c) & late)) & 0x0f0f) | (a >> 2 * is_late & 0x3030);
    minima = ((b ^ ((b ^ c >> 4) & late)) & 0x0f0f) | (b >> 2 * is_late & 0x3030);
#else
    if (place < 4) {
        scales = a & 0x3f3f;
        minima = b & 0x3f3f;
    } else {
        scales = (c & 0x0f0f) | (a >> 2 & 0x3030);
        minima = (c >> 4 & 0x0f0f) | (b >> 2 & 0x3030);
    }
#endif
    const float step = from_half(packed->head.x), drop = from_half(packed->head.x >> 16);
    Piece piece;
    piece.codes[0] = bits_of(packed->codes, 0, NIBBLES);
    piece.codes[1] = bits_of(packed->codes, 4, NIBBLES);
    piece.units = MAKE(float4, step * (scales & 255), drop * (minima & 255), step * (scales >> 8), drop * (minima >> 8));
    return piece;
}

#elif TYPE == Q6_K

#define SPAN_BYTES 210

typedef struct {
    uint low[6], high[6], step;
    int skip, scales[2];
} Packed;

INLINE int strip_of(const int place, const int side) {
    return 8 * (place / 4) + 4 * side + place % 4;
}

INLINE Packed load_piece(GLOBAL const uchar * weights, const uint span, const int place) {
    const size_t offset = (size_t) span * SPAN_BYTES;
    GLOBAL const signed char * scales = (GLOBAL const signed char *) weights + offset + 192;
    Packed packed;
    load_window(weights, offset + 16 * place, 6, packed.low);
    load_window(weights, offset + 128 + 32 * (place / 4) + 16 * (place % 2), 6, packed.high);
    packed.scales[0] = scales[strip_of(place, 0)];
    packed.scales[1] = scales[strip_of(place, 1)];
    packed.step = *(GLOBAL const ushort *) (scales + 16);
    packed.skip = offset % 8;
    return packed;
}

INLINE Piece unpack_piece(const Packed * packed, const int place) {
    const uint4 low = words_at(packed->low, packed->skip), high = words_at(packed->high, packed->skip);
    Piece piece;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
        const uint4 l = bits_of(low, 4 * side, NIBBLES), h = bits_of(high, 4 * side + (place & 2), 0x03030303u);
        piece.codes[side] = MAKE(uint4, l.x + 16 * h.x, l.y + 16 * h.y, l.z + 16 * h.z, l.w + 16 * h.w);
    }
    const float step = from_half(packed->step), first = step * packed->scales[0], second = step * packed->scales[1];
    piece.units = MAKE(float4, first, 32 * first, second, 32 * second);
    return piece;
}

#endif

#define HAS_MINIMA (TYPE != Q8_0)
