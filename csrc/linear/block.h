/* A block of PANEL rows of the linear model. Each lane holds one row, so any d and m fill the
 * vectors. */
#ifndef VB_LINEAR_BLOCK_H
#define VB_LINEAR_BLOCK_H

#include "linear/prepare.h"
#include "simd/rows.h"

/* Rows are read a strip at a time, which stays in the L1 cache. */
#define STRIP (2048 / PANEL)

typedef double lanes[PANEL];

typedef struct {
    const vb_linear *plan;
    const vb_matrix *x;
    int64_t first, rows;
    lanes *strip;    /* columns of x */
    double *widened; /* LANES x STRIP */
    lanes *heads;    /* mu, logvar, and then -unit W x */
    lanes *sigma;
    lanes *points; /* scratch for z */
    lanes squares; /* of unit (x - b) */
    lanes kl, sampled, analytic;
} block;

static void carve_block(vb_arena *arena, block *b) {
    int64_t columns = smaller(STRIP, b->plan->d), m = b->plan->m;
    b->strip = vb_carve(arena, columns, 1, sizeof(lanes));
    b->widened = vb_carve(arena, larger(columns, m), LANES, sizeof(double));
    b->heads = vb_carve(arena, 3 * m, 1, sizeof(lanes));
    b->sigma = vb_carve(arena, m, 1, sizeof(lanes));
    b->points = vb_carve(arena, m, 1, sizeof(lanes));
}

/* to[c][lane] = from[lane][c]. */
INLINE void into_lanes(const double *const from[LANES], int64_t count, double *to) {
    int64_t c = 0;
    for (; c + LANES <= count; c += LANES) {
        vec square[LANES];
#if VECTOR_BITS == 256 /* Loading halves saves the shuffles that would cross them. */
        UNROLLED for (int i = 0; i < LANES; i += 2) {
            vec even = _mm256_loadu2_m128d(from[2] + c + i, from[0] + c + i);
            vec odd = _mm256_loadu2_m128d(from[3] + c + i, from[1] + c + i);
            square[i] = _mm256_unpacklo_pd(even, odd);
            square[i + 1] = _mm256_unpackhi_pd(even, odd);
        }
#else
        UNROLLED for (int i = 0; i < LANES; i++) {
            square[i] = load(from[i] + c);
        }
        transpose(square);
#endif
        UNROLLED for (int i = 0; i < LANES; i++) {
            store(to + (c + i) * PANEL, square[i]);
        }
    }
    for (; c < count; c++) {
        vec cells = {0};
        UNROLLED for (int i = 0; i < LANES; i++) {
            cells[i] = from[i][c];
        }
        store(to + c * PANEL, cells);
    }
}

/* to[lane][c] = from[c][lane], for the first `rows` lanes. */
INLINE void out_of_lanes(const double *from, int64_t count, int64_t rows, double *to) {
    for (int64_t c = 0; c < count; c++) {
        UNROLLED for (int i = 0; i < LANES; i++) {
            if (i < rows) {
                to[i * count + c] = from[c * PANEL + i];
            }
        }
    }
}

/* Lanes past the last row repeat it. */
static void gather_columns(const block *b, const vb_matrix *from, int64_t column, int64_t count,
                           lanes *to) {
    const vb_matrix x = *from;
    const int64_t first = b->first, last = first + b->rows - 1;
    for (int lane = 0; lane < PANEL; lane += LANES) {
        const double *rows[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) {
            rows[i] = read_cells(&x, smaller(first + lane + i, last), column, count,
                                 is_plain(&x) ? NULL : b->widened + i * count);
        }
        into_lanes(rows, count, to[0] + lane);
    }
}

#endif
