/* A block's squared residuals, cell by cell. */
#ifndef VB_LINEAR_RESIDUAL_H
#define VB_LINEAR_RESIDUAL_H

#include "linear/block.h"

#define HALF (TILE_VECTORS / 2)

/* Adds the squares of x - b - z W over `features` columns, at z = mu in the tile's first half and
 * z = mu + sigma e in its second. Subtracting before squaring keeps the digits of data that lie
 * far from zero. */
INLINE void residual_tile(int features, const block *b, int64_t column, const double *x,
                          double *squares, lookahead *ahead) {
    const vb_linear *plan = b->plan;
    tile residual;
    UNROLLED for (int i = 0; i < features; i++) {
        UNROLLED for (int v = 0; v < HALF; v++) {
            vec centred = load(x + i * PANEL + v * LANES) - plan->bias[column + i];
            residual[i][v] = residual[i][HALF + v] = centred * plan->unit;
        }
    }
    const double *weights = plan->decoder + column * plan->stride;
    tile_add(residual, features, TILE_VECTORS,
             (product){weights, plan->stride, 1, b->points[0], PANEL, plan->m}, NULL, ahead);
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
        vec sum = load(squares + v * LANES);
        UNROLLED for (int i = 0; i < features; i++) {
            sum = fmadd(residual[i][v], residual[i][v], sum);
        }
        store(squares + v * LANES, sum);
    }
}

/* One strip, for the half of the rows that starts at `lane`, around one centre. */
static void decode_half(block *b, int64_t column, int64_t count, int lane, const double *centre,
                        lookahead *ahead) {
    const vb_linear *plan = b->plan;
    for (int64_t j = 0; j < plan->m; j++) {
        UNROLLED for (int v = 0; v < HALF; v++) {
            vec mu = load(b->heads[j] + lane + v * LANES);
            vec sigma = load(b->sigma[j] + lane + v * LANES);
            store(b->points[j] + v * LANES, mu);
            store(b->points[j] + (HALF + v) * LANES, fmadd(sigma, splat(centre[j]), mu));
        }
    }
    lanes squares;
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
        store(squares + v * LANES, splat(0));
    }
    lookahead fetch = *ahead;
    int64_t c = 0;
    for (; c + TILE_ROWS <= count; c += TILE_ROWS) {
        residual_tile(TILE_ROWS, b, column + c, b->strip[c] + lane, squares, &fetch);
    }
    UNROLLED for (int last = 1; last < TILE_ROWS; last++) {
        if (count - c == last) {
            residual_tile(last, b, column + c, b->strip[c] + lane, squares, &fetch);
        }
    }
    *ahead = fetch;
    const vec share = splat(1 / (double)plan->n_centres);
    for (int i = 0; i < PANEL / 2; i += LANES) {
        double *analytic = b->analytic + lane + i, *sampled = b->sampled + lane + i;
        store(analytic, fmadd(share, load(squares + i), load(analytic)));
        store(sampled, fmadd(share, load(squares + PANEL / 2 + i), load(sampled)));
    }
}

static void decode_block(block *b, lookahead ahead) {
    const vb_linear *plan = b->plan;
    for (int64_t column = 0; column < plan->d; column += STRIP) {
        int64_t count = smaller(STRIP, plan->d - column);
        if (!plan->encodes || plan->d > STRIP) {
            gather_columns(b, b->x, column, count, b->strip);
        }
        for (int64_t k = 0; k < plan->n_centres; k++) {
            for (int lane = 0; lane < b->rows; lane += PANEL / 2) {
                decode_half(b, column, count, lane, plan->centres + k * plan->m, &ahead);
            }
        }
    }
}

#endif
