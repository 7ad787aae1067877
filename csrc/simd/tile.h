/* The one matrix product under every kernel: C = start + A B, on a tile held in registers.
 *
 * Cells of A are broadcast, so A may have any strides; rows of B and C are vectors. Each cell of C
 * is one chain of FMAs in order of k, whatever tile holds it, and lanes never mix. That is what
 * gives a row the same bits in any batch. */
#ifndef VB_SIMD_TILE_H
#define VB_SIMD_TILE_H

#include "simd/vector.h"

/* The accumulators, one row of B and one cell of A must fit in the registers. */
#define TILE_ROWS 6
#define TILE_VECTORS (REGISTERS / 8)
#define PANEL (TILE_VECTORS * LANES)

typedef vec tile[TILE_ROWS][TILE_VECTORS];

/* A[i][k] = a[i a_row + k a_step], and row k of B starts at b + k b_step. */
typedef struct {
    const real *a;
    int64_t a_row, a_step;
    const real *b;
    int64_t b_step, depth;
} product;

/* Memory that will be needed next. Fetching it into the L2 cache a few bytes at each step of a
 * product hides the wait for a far cache or for DRAM. Any address is safe. */
typedef struct {
    uintptr_t next, step;
} lookahead;

/* Fetches `bytes` evenly during a product of this many rows and this depth, a line at most a time.
 */
INLINE lookahead look_ahead(uintptr_t next, int64_t bytes, int64_t rows, int64_t depth) {
    int64_t steps = larger(1, ceil_div(rows, TILE_ROWS) * depth);
    return (lookahead){next, (uintptr_t)smaller(64, ceil_div(bytes, steps))};
}

/* `rows` and `vectors` must be constants, so that the tile stays in registers. With `steps`, the
 * product's depth counts them, and only those values of k are visited. */
INLINE void tile_add(tile sums, int rows, int vectors, product p, const uint16_t *steps,
                     lookahead *ahead) {
    for (int64_t step = 0; step < p.depth; step++) {
        int64_t k = steps ? steps[step] : step;
        const real *a = p.a + k * p.a_step, *b = p.b + k * p.b_step;
        vec line[TILE_VECTORS];
        if (ahead) {
            __builtin_prefetch((const void *)ahead->next, 0, 2);
            ahead->next += ahead->step;
        }
        UNROLLED for (int v = 0; v < vectors; v++) {
            line[v] = load(b + v * LANES);
        }
        UNROLLED for (int i = 0; i < rows; i++) {
            vec cell = splat(a[i * p.a_row]);
            UNROLLED for (int v = 0; v < vectors; v++) {
                sums[i][v] = fmadd(cell, line[v], sums[i][v]);
            }
        }
    }
}

/* Where a product goes, and what it is added to. A start_row of 0 repeats one row. */
typedef struct {
    real *c;
    int64_t c_row;
    const real *start;
    int64_t start_row;
} target;

INLINE target overwrite(real *c, int64_t c_row) {
    static const real zeros[PANEL];
    return (target){c, c_row, zeros, 0};
}

INLINE target accumulate(real *c, int64_t c_row) {
    return (target){c, c_row, c, c_row};
}

/* Moves a pointer on, out of the optimiser's sight: it would otherwise work out the offset of every
 * cell of a tile ahead of time, and keep them all on the stack. */
#define ADVANCE(pointer, cells) __asm__("" : "=r"(pointer) : "0"((pointer) + (cells)))

/* Leaves the target at the next tile. */
INLINE void multiply_tile(int rows, int vectors, const product *p, target *t, const uint16_t *steps,
                          lookahead *ahead) {
    tile sums;
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int v = 0; v < vectors; v++) {
            sums[i][v] = load(t->start + v * LANES);
        }
        ADVANCE(t->start, t->start_row);
    }
    tile_add(sums, rows, vectors, *p, steps, ahead);
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int v = 0; v < vectors; v++) {
            store(t->c + v * LANES, sums[i][v]);
        }
        ADVANCE(t->c, t->c_row);
    }
}

INLINE void multiply_panel(int64_t rows, int vectors, product p, target t, const uint16_t *steps,
                           lookahead *ahead) {
    for (; rows > TILE_ROWS; rows -= TILE_ROWS, p.a += TILE_ROWS * p.a_row) {
        multiply_tile(TILE_ROWS, vectors, &p, &t, steps, ahead);
    }
    UNROLLED for (int last = 1; last <= TILE_ROWS; last++) {
        if (rows == last) {
            multiply_tile(last, vectors, &p, &t, steps, ahead);
        }
    }
}

/* Any number of rows of C, `width` <= PANEL columns wide in whole vectors. */
INLINE void multiply_with(int64_t rows, int64_t width, product p, target t, const uint16_t *steps,
                          lookahead *ahead) {
    UNROLLED for (int vectors = 1; vectors <= TILE_VECTORS; vectors++) {
        if (width == vectors * LANES) {
            multiply_panel(rows, vectors, p, t, steps, ahead);
        }
    }
}

static void multiply(int64_t rows, int64_t width, product p, target t) {
    multiply_with(rows, width, p, t, NULL, NULL);
}

#endif
