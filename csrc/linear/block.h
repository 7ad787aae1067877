/* The fused pass of the linear model over one block of PANEL rows: encoder, KL, and the sampled and
 * the analytic reconstruction. Each lane holds one row, so any d and m fill the vectors. */
#ifndef VB_LINEAR_BLOCK_H
#define VB_LINEAR_BLOCK_H

#include "linear/prepare.h"
#include "simd/rows.h"

/* Wider rows are read twice, a strip at a time, so that scratch does not grow with d. */
#define STRIP (32768 / PANEL)
#define HALF (TILE_VECTORS / 2)

typedef double lanes[PANEL];

typedef struct {
    const vb_linear *plan;
    const vb_matrix *x;
    int64_t first, rows;
    lanes *strip;    /* columns of x */
    double *widened; /* LANES x STRIP */
    lanes *heads;    /* mu, then logvar */
    lanes *sigma;
    lanes *points; /* for half of the rows: mu, then mu + sigma e */
    lanes kl, sampled, analytic;
} block;

static void carve_block(vb_arena *arena, block *b) {
    int64_t columns = smaller(STRIP, b->plan->d), m = b->plan->m;
    b->strip = vb_carve(arena, columns, 1, sizeof(lanes));
    b->widened = vb_carve(arena, columns, LANES, sizeof(double));
    b->heads = vb_carve(arena, 2 * m, 1, sizeof(lanes));
    b->sigma = vb_carve(arena, m, 1, sizeof(lanes));
    b->points = vb_carve(arena, m, 1, sizeof(lanes));
}

/* to[c][lane] = from[lane][c]. */
INLINE void into_lanes(const double *const from[LANES], int64_t count, double *to) {
    int64_t c = 0;
    for (; c + LANES <= count; c += LANES) {
        vec square[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) {
            square[i] = load(from[i] + c);
        }
        transpose(square);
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

static void encode_block(block *b) {
    const vb_linear *plan = b->plan;
    for (int64_t column = 0; column < plan->d; column += STRIP) {
        int64_t count = smaller(STRIP, plan->d - column);
        gather_columns(b, b->x, column, count, b->strip);
        product p = {plan->encoder + column, plan->d, 1, b->strip[0], PANEL, count};
        target t = column ? accumulate(b->heads[0], PANEL) : overwrite(b->heads[0], PANEL);
        multiply(2 * plan->m, PANEL, p, t);
    }
}

/* The KL, sigma, and the terms of both squared residuals that come from the posterior's spread. */
static void spread_block(block *b) {
    const vb_linear *plan = b->plan;
    int64_t m = plan->m;
    vec kl[TILE_VECTORS] = {0}, analytic[TILE_VECTORS] = {0}, sampled[TILE_VECTORS] = {0};
    for (int64_t j = 0; j < m; j++) {
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
            vec mu = load(b->heads[j] + v * LANES), logvar = load(b->heads[m + j] + v * LANES);
            vec sigma = exp_vec(logvar * 0.5);
            store(b->sigma[j] + v * LANES, sigma);
            kl[v] += fmadd(mu, mu, exp_excess(logvar));
            analytic[v] = fmadd(sigma * plan->norms[j], sigma, analytic[v]);
        }
    }
    for (int64_t top = 0; plan->quadratic && top < m; top += TILE_ROWS) {
        lanes sums[TILE_ROWS];
        int64_t rows = smaller(TILE_ROWS, m - top);
        const double *a = plan->quadratic + top * plan->stride;
        product p = {a, plan->stride, 1, b->sigma[0], PANEL, top + rows};
        multiply(rows, PANEL, p, overwrite(sums[0], PANEL));
        for (int64_t i = 0; i < rows; i++) {
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                vec sigma = load(b->sigma[top + i] + v * LANES);
                sampled[v] = fmadd(load(sums[i] + v * LANES), sigma, sampled[v]);
            }
        }
    }
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
        store(b->kl + v * LANES, kl[v] * 0.5);
        store(b->analytic + v * LANES, analytic[v]);
        store(b->sampled + v * LANES, at_least(sampled[v], 0));
    }
}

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

/* The next block's rows, if they are contiguous, to be fetched while this one is decoded. With few
 * latents the decoder has too few steps for them all, so the first are fetched at once. */
static lookahead next_rows(const block *b) {
    enum { MOST_AT_ONCE = 8192 };
    const vb_matrix *x = b->x;
    bool whole = x->columns <= STRIP && x->row_stride == x->columns * x->column_stride;
    int64_t bytes = whole && x->row_stride > 0 ? b->rows * x->row_stride : 0;
    uintptr_t next = (uintptr_t)x->data + (uintptr_t)(b->first * x->row_stride + bytes);
    lookahead ahead = look_ahead(next, bytes, 2 * x->columns, b->plan->m);
    int64_t excess = bytes - (int64_t)ahead.step * 2 * x->columns / TILE_ROWS * b->plan->m;
    for (int64_t done = 0; done < smaller(excess, MOST_AT_ONCE); done += VB_CACHE_LINE) {
        __builtin_prefetch((const void *)ahead.next, 0, 2);
        ahead.next += VB_CACHE_LINE;
    }
    return ahead;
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
    lanes squares = {0};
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
    double share = 1 / (double)plan->n_centres;
    for (int i = 0; i < PANEL / 2; i++) {
        b->analytic[lane + i] += share * squares[i];
        b->sampled[lane + i] += share * squares[PANEL / 2 + i];
    }
}

static void decode_block(block *b, lookahead ahead) {
    const vb_linear *plan = b->plan;
    for (int64_t column = 0; column < plan->d; column += STRIP) {
        int64_t count = smaller(STRIP, plan->d - column);
        if (!plan->encoder || plan->d > STRIP) {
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
