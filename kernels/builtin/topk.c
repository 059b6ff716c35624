// MoE routing: from logits[batch][experts] to each token's `used` likeliest experts, ids[batch][used], and their
// softmax weights scaled to a sum of 1, shares[batch][used]. Of equal logits the lower expert goes first.
// A group of ITEMS takes one token. A work-item ranks an expert by counting those that go before it.
//
//   softmax, argsort, gather   the three launches
//   topk                       one launch. It needs no softmax over all experts, whose sum cancels

#include "portable.h"

#define MAX_EXPERTS 512

INLINE void stage(GLOBAL const float * all, const int experts, LOCAL float * staged) {
    for (int e = ITEM_X; e < experts; e += ITEMS) {
        staged[e] = all[GROUP_X * experts + e];
    }
    BARRIER;
}

INLINE int rank_of(LOCAL const float * staged, const int experts, const int expert) {
    const float own = staged[expert];
    int rank = 0;
#pragma unroll 8
    for (int e = 0; e < experts; ++e) {
        rank += (staged[e] > own) | ((staged[e] == own) & (e < expert));
    }
    return rank;
}

KERNEL(ITEMS) softmax(GLOBAL const float * RESTRICT logits, GLOBAL float * RESTRICT chances, const int experts) {
    SHARED float staged[MAX_EXPERTS], powers[MAX_EXPERTS];
    stage(logits, experts, staged);
    float largest = staged[0], sum = 0;
#pragma unroll 8
    for (int e = 0; e < experts; ++e) {
        largest = fmax(largest, staged[e]);
    }
    for (int e = ITEM_X; e < experts; e += ITEMS) {
        powers[e] = exp(staged[e] - largest);
    }
    BARRIER;
#pragma unroll 8
    for (int e = 0; e < experts; ++e) {
        sum += powers[e];
    }
    for (int e = ITEM_X; e < experts; e += ITEMS) {
        chances[GROUP_X * experts + e] = powers[e] / sum;
    }
}

KERNEL(ITEMS) argsort(GLOBAL const float * RESTRICT chances, GLOBAL int * RESTRICT ids, const int experts, const int used) {
    SHARED float staged[MAX_EXPERTS];
    stage(chances, experts, staged);
    for (int e = ITEM_X; e < experts; e += ITEMS) {
        const int rank = rank_of(staged, experts, e);
        if (rank < used) {
            ids[GROUP_X * used + rank] = e;
        }
    }
}

INLINE void store_shares(LOCAL const float * chosen, GLOBAL float * shares, const int used) {
    float sum = 0;
    for (int i = 0; i < used; ++i) {
        sum += chosen[i];
    }
    for (int i = ITEM_X; i < used; i += ITEMS) {
        shares[GROUP_X * used + i] = chosen[i] / sum;
    }
}

KERNEL(ITEMS) gather(GLOBAL const float * RESTRICT chances, GLOBAL const int * RESTRICT ids, GLOBAL float * RESTRICT shares,
                     const int experts, const int used) {
    SHARED float chosen[MAX_EXPERTS];
    for (int i = ITEM_X; i < used; i += ITEMS) {
        chosen[i] = chances[GROUP_X * experts + ids[GROUP_X * used + i]];
    }
    BARRIER;
    store_shares(chosen, shares, used);
}

KERNEL(ITEMS) topk(GLOBAL const float * RESTRICT logits, GLOBAL int * RESTRICT ids, GLOBAL float * RESTRICT shares,
                   const int experts, const int used) {
    SHARED float staged[MAX_EXPERTS], chosen[MAX_EXPERTS];
    stage(logits, experts, staged);
    for (int e = ITEM_X; e < experts; e += ITEMS) {
        const int rank = rank_of(staged, experts, e);
        if (rank < used) {
            ids[GROUP_X * used + rank] = e;
            chosen[rank] = staged[e];
        }
    }
    BARRIER;
    for (int i = ITEM_X; i < used; i += ITEMS) {
        staged[i] = exp(chosen[i] - chosen[0]);
    }
    BARRIER;
    store_shares(staged, shares, used);
}
