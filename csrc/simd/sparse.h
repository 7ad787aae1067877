/* Products that skip the steps at which a whole tile of A is zero, as in most of a binarised image.
 * Such a step adds nothing, so the result is that of the full product. */
#ifndef VB_SIMD_SPARSE_H
#define VB_SIMD_SPARSE_H

#include "simd/tile.h"

enum { MAX_SPARSE_DEPTH = 1024 };

typedef struct {
    int64_t count;
    uint16_t steps[MAX_SPARSE_DEPTH];
} step_list;

/* Whether any of a tile's cells at step k is not zero. */
INLINE bool is_occupied(product p, int64_t rows, int64_t k) {
#ifdef __AVX512F__
    if (p.a_row == 1) {
        return any((bits)load_some(p.a + k * p.a_step, smaller(rows, TILE_ROWS)));
    }
#endif
    real_bits found = 0;
    UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
        real_bits cell;
        memcpy(&cell, p.a + smaller(i, rows - 1) * p.a_row + k * p.a_step, sizeof cell);
        found |= cell;
    }
    return found;
}

/* Whether enough of a few sampled steps of one tile are zero to repay listing the others. */
INLINE bool looks_sparse(product p, int64_t rows) {
    enum { SAMPLES = 16 };
    int empty = 0;
    for (int sample = 0; p.depth >= 4 * SAMPLES && sample < SAMPLES; sample++) {
        empty += !is_occupied(p, rows, p.depth * sample / SAMPLES);
    }
    return 3 * empty >= SAMPLES && p.depth <= MAX_SPARSE_DEPTH;
}

INLINE void list_steps(product p, int64_t rows, step_list *list) {
    int64_t count = 0;
    for (int64_t k = 0; k < p.depth; k++) {
        list->steps[count] = (uint16_t)k;
        count += is_occupied(p, rows, k);
        __builtin_prefetch(p.a + k * p.a_step + 2 * TILE_ROWS);
    }
    list->count = count;
}

/* multiply() for one tile. */
static void multiply_listed(int64_t rows, int64_t width, product p, target t, const step_list *list,
                            lookahead *ahead) {
    lookahead local = *ahead;
    p.depth = list->count;
    multiply_with(smaller(rows, TILE_ROWS), width, p, t, list->steps, &local);
    *ahead = local;
}

#endif
