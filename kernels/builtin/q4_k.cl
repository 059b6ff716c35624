// y[batch][rows] = weights[rows][cols] * x[batch][cols], on GGUF's Q4_K blocks. OpenCL C 1.2, with no fp16 arithmetic.
//
// A block holds 256 weights in 144 bytes: two half floats (step, floor), 12 bytes that pack a 6-bit scale and a
// 6-bit minimum for each of its eight runs of 32, and 128 bytes of 4-bit codes. Each 32 bytes of codes hold one run
// in their low halves and the next in their high halves. A weight is step * scale * code - floor * minimum.
//
//   gemv        a work-item computes one row, one column after another; dimension 1 cuts the row into slices
//   reduce      a work-item adds up one output's slices
//   gemv_o4     a work-item computes four rows, which share each load of x
//   gemv_tiled  a group computes 64 rows of one column, with x staged in local memory
//   gemm        a group computes 32 rows by 8 columns, with x staged; each weight is unpacked once for all columns

#define BLOCK_VALUES 256
#define BLOCK_BYTES 144
#define PREFETCH_BLOCKS 4
#define GEMM_COLUMNS 8
#define INLINE static inline __attribute__((always_inline))

// The scale and the minimum of each run, as floats.
typedef struct {
    float scale[8];
    float minimum[8];
} Runs;

INLINE void unpack_runs(__global const uchar * block, Runs * runs) {
    const float2 units = vload_half2(0, (__global const half *) block);
    const uint3 packed = vload3(0, (__global const uint *) (block + 4));
    const uint2 scales = (uint2) (packed.x & 0x3f3f3f3f, (packed.z & 0x0f0f0f0f) | ((packed.x >> 2) & 0x30303030));
    const uint2 minima = (uint2) (packed.y & 0x3f3f3f3f, ((packed.z >> 4) & 0x0f0f0f0f) | ((packed.y >> 2) & 0x30303030));
    vstore8(units.x * convert_float8(as_uchar8(scales)), 0, runs->scale);
    vstore8(units.y * convert_float8(as_uchar8(minima)), 0, runs->minimum);
}

// The eight weights from 8 * `eighth` on.
INLINE float8 unpack_weights(__global const uchar * block, const Runs * runs, const int eighth) {
    const int run = eighth / 4;
    const int8 bytes = convert_int8(as_uchar8(((__global const uint2 *) (block + 16))[4 * (run / 2) + eighth % 4]));
    return runs->scale[run] * convert_float8((bytes >> (4 * (run % 2))) & 15) - runs->minimum[run];
}

INLINE float sum8(const float8 v) {
    const float4 halves = v.lo + v.hi;
    return (halves.x + halves.y) + (halves.z + halves.w);
}

INLINE __global const uchar * block_at(__global const uchar * weights, const int row, const int cols, const int index) {
    __global const uchar * block = weights + ((size_t) row * (cols / BLOCK_VALUES) + index) * BLOCK_BYTES;
#if PREFETCH && defined(__x86_64__)
    // PoCL's prefetch() does nothing.
    for (int line = 0; line < BLOCK_BYTES; line += 64) {
        __builtin_prefetch((const void *) (size_t) (block + PREFETCH_BLOCKS * BLOCK_BYTES + line));
    }
#elif PREFETCH
    prefetch(block + PREFETCH_BLOCKS * BLOCK_BYTES, BLOCK_BYTES);
#endif
    return block;
}

__kernel void gemv(__global const uchar * weights, __global const float8 * x, __global float * y,
                   const int rows, const int cols, const int batch) {
    const int row = get_global_id(0);
    const int slice = get_global_id(1);
    const int slices = get_global_size(1);
    const int blocks = cols / BLOCK_VALUES;
    if (row >= rows) {
        return;
    }
    for (int column = 0; column < batch; ++column) {
        float8 even = 0, odd = 0;
        for (int index = blocks * slice / slices; index < blocks * (slice + 1) / slices; ++index) {
            __global const uchar * block = block_at(weights, row, cols, index);
            __global const float8 * values = x + (column * blocks + index) * 32;
            Runs runs;
            unpack_runs(block, &runs);
#pragma unroll
            for (int eighth = 0; eighth < 32; eighth += 2) {
                even += unpack_weights(block, &runs, eighth) * values[eighth];
                odd += unpack_weights(block, &runs, eighth + 1) * values[eighth + 1];
            }
        }
        y[(slice * batch + column) * rows + row] = sum8(even + odd);
    }
}

__kernel void reduce(__global const float * partial, __global float * y, const int count, const int slices) {
    const int at = get_global_id(0);
    if (at < count) {
        float sum = 0;
        for (int slice = 0; slice < slices; ++slice) {
            sum += partial[slice * count + at];
        }
        y[at] = sum;
    }
}

__kernel void gemv_o4(__global const uchar * weights, __global const float8 * x, __global float * y,
                      const int rows, const int cols, const int batch) {
    const int first = 4 * get_global_id(0);
    const int blocks = cols / BLOCK_VALUES;
    if (first >= rows) {
        return;
    }
    for (int column = 0; column < batch; ++column) {
        float8 sums[4] = {0, 0, 0, 0};
        for (int index = 0; index < blocks; ++index) {
            __global const uchar * block[4];
            Runs runs[4];
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                block[i] = block_at(weights, min(first + i, rows - 1), cols, index);
                unpack_runs(block[i], &runs[i]);
            }
#pragma unroll 8
            for (int eighth = 0; eighth < 32; ++eighth) {
                const float8 values = x[(column * blocks + index) * 32 + eighth];
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    sums[i] += unpack_weights(block[i], &runs[i], eighth) * values;
                }
            }
        }
        for (int i = 0; i < 4 && first + i < rows; ++i) {
            y[column * rows + first + i] = sum8(sums[i]);
        }
    }
}

__kernel void gemv_tiled(__global const uchar * weights, __global const float8 * x, __global float * y,
                         const int rows, const int cols) {
    __local float8 tile[32];
    const int row = get_global_id(0);
    const int column = get_global_id(1);
    const int blocks = cols / BLOCK_VALUES;
    float sum = 0;
    for (int index = 0; index < blocks; ++index) {
        if (get_local_id(0) < 32) {
            tile[get_local_id(0)] = x[(column * blocks + index) * 32 + get_local_id(0)];
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        __global const uchar * block = block_at(weights, min(row, rows - 1), cols, index);
        Runs runs;
        unpack_runs(block, &runs);
        float8 even = 0, odd = 0;
#pragma unroll
        for (int eighth = 0; eighth < 32; eighth += 2) {
            even += unpack_weights(block, &runs, eighth) * tile[eighth];
            odd += unpack_weights(block, &runs, eighth + 1) * tile[eighth + 1];
        }
        sum += sum8(even + odd);
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (row < rows) {
        y[column * rows + row] = sum;
    }
}

__kernel void gemm(__global const uchar * weights, __global const float8 * x, __global float * y,
                   const int rows, const int cols, const int batch) {
    __local float8 tile[32][GEMM_COLUMNS];
    const int row = get_global_id(0);
    const int lane = get_local_id(0);
    const int first = GEMM_COLUMNS * get_global_id(1);
    const int blocks = cols / BLOCK_VALUES;
    float8 totals = 0;
    for (int index = 0; index < blocks; ++index) {
#pragma unroll
        for (int j = 0; j < GEMM_COLUMNS; ++j) {
            tile[lane][j] = x[(min(first + j, batch - 1) * blocks + index) * 32 + lane];
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        __global const uchar * block = block_at(weights, min(row, rows - 1), cols, index);
        Runs runs;
        unpack_runs(block, &runs);
        float8 sums[GEMM_COLUMNS] = {0};
#pragma unroll 8
        for (int eighth = 0; eighth < 32; ++eighth) {
            const float8 unpacked = unpack_weights(block, &runs, eighth);
#pragma unroll
            for (int j = 0; j < GEMM_COLUMNS; ++j) {
                sums[j] += unpacked * tile[eighth][j];
            }
        }
        totals += (float8) (sum8(sums[0]), sum8(sums[1]), sum8(sums[2]), sum8(sums[3]),
                            sum8(sums[4]), sum8(sums[5]), sum8(sums[6]), sum8(sums[7]));
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    float results[GEMM_COLUMNS];
    vstore8(totals, 0, results);
    for (int j = 0; j < GEMM_COLUMNS && first + j < batch && row < rows; ++j) {
        y[(first + j) * rows + row] = results[j];
    }
}
