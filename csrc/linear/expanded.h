/* A block's one product, and what follows from it in m dimensions. */
#ifndef VB_LINEAR_EXPANDED_H
#define VB_LINEAR_EXPANDED_H

#include "linear/block.h"

/* A row whose terms are this much larger than their sum takes the explicit residual. */
enum { MOST_CANCELLATION = 64 };
enum { MOST_BLOCKS = 64 / PANEL };

/* Adds a strip to the squares, and lists the columns in which any row is not zero. Where nothing
 * needs x itself, it takes b off first, so that a shared offset costs no digits. */
INLINE int64_t survey_strip(bool centres, block *b, int64_t column, int64_t count,
                            uint16_t *occupied) {
    lanes *const strip = b->strip;
    const double *bias = b->plan->bias + column, unit = b->plan->unit;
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

ALONE void multiply_factors(int64_t rows, const double *factors, lanes *strip, int64_t depth,
                            double *to, bool add, const uint16_t *steps, lookahead *ahead) {
    const product p = {factors, 1, TILE_ROWS, strip[0], PANEL, depth};
    const target t = add ? accumulate(to, PANEL) : overwrite(to, PANEL);
    lookahead fetch = {ahead->next, ahead->step};
    if (steps) {
        multiply_panel(smaller(rows, TILE_ROWS), TILE_VECTORS, p, t, steps, &fetch);
    } else {
        multiply_panel(smaller(rows, TILE_ROWS), TILE_VECTORS, p, t, NULL, &fetch);
    }
    ahead->next = fetch.next;
}

/* Adds a strip of x times the factors to some blocks' heads. A zero column adds nothing, and is
 * skipped. Several blocks share each tile of factors, and fetch the next instead of rows.
 * Gives the columns that the first block took. */
static int64_t project_strip(block *blocks, int64_t n_blocks, int64_t column, lookahead *ahead) {
    const vb_linear *plan = blocks->plan;
    const int64_t count = smaller(STRIP, plan->d - column);
    uint16_t occupied[MOST_BLOCKS][STRIP];
    int64_t depths[MOST_BLOCKS] = {0};
    for (int64_t k = 0; k < n_blocks; k++) {
        gather_columns(blocks + k, blocks->x, column, count, blocks[k].strip);
        depths[k] = !plan->gram     ? count
                    : plan->encodes ? survey_strip(false, blocks + k, column, count, occupied[k])
                                    : survey_strip(true, blocks + k, column, count, occupied[k]);
    }
    for (int64_t row = 0; row < plan->n_factors; row += TILE_ROWS) {
        const double *factors = factor_cell(plan, row, column);
        if (n_blocks > 1) {
            const int64_t bytes = TILE_ROWS * (int64_t)sizeof(double);
            const uintptr_t next = (uintptr_t)factors + (uintptr_t)(plan->d * bytes);
            *ahead = look_ahead(next, count * bytes, 1, count * n_blocks);
        }
        for (int64_t k = 0; k < n_blocks; k++) {
            double *to = blocks[k].heads[row + (plan->encodes ? 0 : 2 * plan->m)];
            multiply_factors(plan->n_factors - row, factors, blocks[k].strip, depths[k], to,
                             column > 0, depths[k] < count ? occupied[k] : NULL, ahead);
        }
    }
    return depths[0];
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
            /* With h = logvar / 2, e^2h - 1 - 2 h = (e^h - 1)^2 + 2 (e^h - 1 - h). */
            vec half = at_most(logvar * 0.5, EXP_LIMIT);
            exp_parts p = split_exp(at_least(half, -EXP_LIMIT));
            vec sigma = times_power_of_two(exp_of_rest(p), p.n);
            vec excess = choose(WHERE(p.n == 0), half * half * p.quotient, sigma - 1 - half);
            vec rise = choose(WHERE(p.n == 0), half + excess, sigma - 1);
            store(b->sigma[j] + v * LANES, sigma);
            kl[v] += fmadd(mu, mu, fmadd(rise, rise, excess + excess));
            analytic[v] = fmadd(sigma * plan->norms[j], sigma, analytic[v]);
        }
    }
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
        store(b->sampled + v * LANES, splat(0));
    }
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
