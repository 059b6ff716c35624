// The words in which one source compiles as CUDA and as OpenCL C 1.2, with neither fp16 nor sub-groups.
#pragma once

#if defined(__CUDACC__)

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long long uint64;

// Takes the size of a group, and optionally how many must fit on a multiprocessor.
#define KERNEL(...) extern "C" __global__ __launch_bounds__(__VA_ARGS__) void
#define INLINE static __device__ __forceinline__
#define SHARED __shared__
#define GLOBAL
#define LOCAL
#define RESTRICT __restrict__
#define BARRIER __syncthreads()
#define ITEM_X ((int) threadIdx.x)
#define ITEM_Y ((int) threadIdx.y)
#define GROUP_X ((int) blockIdx.x)
#define GROUP_Y ((int) blockIdx.y)
#define GROUPS_Y ((int) gridDim.y)
#define MAKE(type, ...) make_##type(__VA_ARGS__)

INLINE float from_half(const uint bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((ushort) bits));
    return value;
}

#else

typedef ulong uint64;

#define KERNEL(...) __kernel void
#define INLINE static inline __attribute__((always_inline))
#define SHARED __local
#define GLOBAL __global
#define LOCAL __local
#define RESTRICT restrict
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE)
#define ITEM_X ((int) get_local_id(0))
#define ITEM_Y ((int) get_local_id(1))
#define GROUP_X ((int) get_group_id(0))
#define GROUP_Y ((int) get_group_id(1))
#define GROUPS_Y ((int) get_num_groups(1))
#define MAKE(type, ...) ((type) (__VA_ARGS__))

INLINE float from_half(const uint bits) {
    const ushort low = (ushort) bits;
    return vload_half(0, (const half *) &low);
}

#endif

// NVIDIA's OpenCL compiler takes PTX too.
#if defined(__CUDACC__) || defined(cl_nv_pragma_unroll)
#define HAS_PTX 1

// `sum` plus the products of four pairs of signed bytes.
INLINE int dot4(const uint a, const uint b, const int sum) {
    int result;
    asm("dp4a.s32.s32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(sum));
    return result;
}

INLINE int dot16(const uint4 a, const uint4 b) {
    return dot4(a.w, b.w, dot4(a.z, b.z, dot4(a.y, b.y, dot4(a.x, b.x, 0))));
}

INLINE void fetch_early(GLOBAL const uchar * at) {
    asm volatile("prefetch.global.L2 [%0];" : : "l"(at));
}

#else
#define HAS_PTX 0

INLINE int dot16(const uint4 a, const uint4 b) {
    const int16 products = convert_int16(as_char16(a)) * convert_int16(as_char16(b));
    const int8 pairs = products.even + products.odd;
    const int4 fours = pairs.lo + pairs.hi;
    return (fours.x + fours.z) + (fours.y + fours.w);
}

INLINE void fetch_early(GLOBAL const uchar * at) {
#if defined(__x86_64__) || defined(__aarch64__)
    // PoCL's prefetch() does nothing.
    __builtin_prefetch((const void *) (size_t) at);
#else
    prefetch(at, 16);
#endif
}

#endif
