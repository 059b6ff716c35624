// Split-K's second launch: a work-item adds up one output's slices in partial[slices][count].

#include "portable.h"

KERNEL(128) reduce(GLOBAL const float * RESTRICT partial, GLOBAL float * RESTRICT y, const int count, const int slices) {
    const int at = 128 * GROUP_X + ITEM_X;
    if (at < count) {
        float sum = 0;
        for (int slice = 0; slice < slices; ++slice) {
            sum += partial[slice * count + at];
        }
        y[at] = sum;
    }
}
