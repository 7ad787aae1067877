/* A block's one product, and what follows from it in m dimensions. */
#ifndef VB_LINEAR_EXPANDED_H
#define VB_LINEAR_EXPANDED_H

#include "linear/block.h"

/* A row whose terms are this much larger than their sum takes the explicit residual. */
enum { MOST_CANCELLATION = 64 };

/* Adds a strip to the squares, and lists the columns in which any row is not zero. Where nothing
 * needs x itself, it takes b off first, so that a shared offset costs no digits. */
static int64_t survey_strip(block *b, int64_t column, int64_t count, uint16_t *occupied) {
    lanes *const strip = b->strip;
    const double *bias = b->plan->bias + column, unit = b->plan->unit;
    const bool centres = !b->plan->encodes;
    vec squares[TILE_VECTORS] = {0};
    int64_t found = 0;
    for (int64_t c = 0; c < count; c++) {
        bits cells = {0};
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
            vec x = load(strip[c] + v * LANES), centred = x - bias[c];
            squares[v] = fmadd(centred * unit, centred * unit, squares[v]);
            if (centres) {
                store(strip[c] + v * LANES, x = centred);
            }
            cells |= (bits)x;
        }
        occupied[found] = (uint16_t)c;
        found += any(WHERE(cells != 0));
    }
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
        store(b->squares + v * LANES,
              squares[v] + (column ? load(b->squares + v * LANES) : splat(0)));
    }
    return found;
}

/* On its own, so that its loops have the registers to themselves. */
static __attribute__((noinline)) void multiply_factors(int64_t rows, const double *factors,
                                                       lanes *strip, int64_t depth, target t,
                                                       const uint16_t *steps, lookahead *ahead) {
    const product p = {factors, 1, TILE_ROWS, strip[0], PANEL, depth};
    lookahead fetch = *ahead;
    if (steps) {
        multiply_panel(smaller(rows, TILE_ROWS), TILE_VECTORS, p, t, steps, &fetch);
    } else {
        multiply_panel(smaller(rows, TILE_ROWS), TILE_VECTORS, p, t, NULL, &fetch);
    }
    *ahead = fetch;
}

/* Adds a strip of x times the factors to the heads. A zero column adds nothing, and is skipped. */
static void project_strip(block *b, int64_t column, lookahead *ahead) {
    const vb_linear *plan = b->plan;
    const int64_t count = smaller(STRIP, plan->d - column);
    uint16_t occupied[STRIP];
    gather_columns(b, b->x, column, count, b->strip);
    const int64_t depth = plan->gram ? survey_strip(b, column, count, occupied) : count;
    for (int64_t row = 0; row < plan->n_factors; row += TILE_ROWS) {
        double *to = b->heads[row + (plan->encodes ? 0 : 2 * plan->m)];
        multiply_factors(plan->n_factors - row, factor_cell(plan, row, column), b->strip, depth,
                         column ? accumulate(to, PANEL) : overwrite(to, PANEL),
                         depth < count ? occupied : NULL, ahead);
    }
}

/* sums += z^T M z, for the lower triangle of M with its off-diagonal doubled. */
static void add_quadratic(const vb_linear *plan, const double *matrix, lanes *z, double *sums) {
    for (int64_t top = 0; top < plan->m; top += TILE_ROWS) {
        lanes products[TILE_ROWS];
        int64_t rows = smaller(TILE_ROWS, plan->m - top);
        product p = {matrix + top * plan->stride, plan->stride, 1, z[0], PANEL, top + rows};
        multiply(rows, PANEL, p, overwrite(products[0], PANEL));
        for (int lane = 0; lane < PANEL; lane += LANES) {
            vec sum = load(sums + lane);
            for (int64_t i = 0; i < rows; i++) {
                sum = fmadd(load(products[i] + lane), load(z[top + i] + lane), sum);
            }
            store(sums + lane, sum);
        }
    }
}

/* The KL, sigma, and the terms of both squared residuals that come from the posterior's spread. */
static void spread_block(block *b) {
    const vb_linear *plan = b->plan;
    int64_t m = plan->m;
    vec kl[TILE_VECTORS] = {0}, analytic[TILE_VECTORS] = {0};
    for (int64_t j = 0; j < m; j++) {
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
            vec mu = load(b->heads[j] + v * LANES), logvar = load(b->heads[m + j] + v * LANES);
            vec sigma = exp_vec(logvar * 0.5);
            store(b->sigma[j] + v * LANES, sigma);
            kl[v] += fmadd(mu, mu, exp_excess(logvar));
            analytic[v] = fmadd(sigma * plan->norms[j], sigma, analytic[v]);
        }
    }
    memset(b->sampled, 0, sizeof b->sampled);
    if (plan->quadratic) {
        add_quadratic(plan, plan->quadratic, b->sigma, b->sampled);
    }
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
        store(b->kl + v * LANES, kl[v] * 0.5);
        store(b->analytic + v * LANES, analytic[v]);
        store(b->sampled + v * LANES, at_least(load(b->sampled + v * LANES), 0));
    }
}

/* Adds the squared residual at z to `sums`, and clears `sound` where its rounding may show. */
static void add_expanded(const block *b, lanes *z, double *sums, bits sound[TILE_VECTORS]) {
    const vb_linear *plan = b->plan;
    add_quadratic(plan, plan->gram, z, sums);
    for (int lane = 0; lane < PANEL; lane += LANES) {
        vec cross = splat(0), fitted = splat(0), squares = load(b->squares + lane);
        for (int64_t j = 0; j < plan->m; j++) {
            vec own = load(z[j] + lane);
            vec along = (load(b->heads[2 * plan->m + j] + lane) - plan->shift[j]) * plan->unit;
            cross = fmadd(own, along, cross);
            fitted = fmadd(own * plan->norms[j], own, fitted);
        }
        vec sum = load(sums + lane) + fmadd(cross, splat(2), squares);
        vec size = squares + fitted + square_root(fitted) * plan->bias_norm;
        sound[lane / LANES] &= WHERE(size <= sum * (double)MOST_CANCELLATION) & is_finite(sum);
        store(sums + lane, sum);
    }
}

/* Both squared residuals, and the lanes in which they can be trusted. Says whether all can. */
static bool expand_block(block *b, lanes sampled, lanes analytic, bits sound[TILE_VECTORS]) {
    const vb_linear *plan = b->plan;
    for (int64_t j = 0; j < plan->m; j++) {
        for (int lane = 0; lane < PANEL; lane += LANES) {
            vec mu = load(b->heads[j] + lane), sigma = load(b->sigma[j] + lane);
            store(b->points[j] + lane, fmadd(sigma, splat(plan->centres[j]), mu));
        }
    }
    memcpy(sampled, b->sampled, sizeof(lanes));
    memcpy(analytic, b->analytic, sizeof(lanes));
    memset(sound, 0xFF, TILE_VECTORS * sizeof *sound);
    add_expanded(b, b->points, sampled, sound);
    add_expanded(b, b->heads, analytic, sound);
    bits all = sound[0];
    for (int v = 1; v < TILE_VECTORS; v++) {
        all &= sound[v];
    }
    return !any(~all);
}

#endif
