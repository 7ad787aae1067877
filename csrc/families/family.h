/* What a family of likelihoods provides, and the loops that run one.
 *
 * A family is one function on a vector of cells. It adds their log-density, less any constant, to
 * `sum`. For each of the decoder's outputs it gives the derivative, and its expected square, which
 * is the Fisher weight. What a caller does not use is not computed. */
#ifndef VB_FAMILIES_FAMILY_H
#define VB_FAMILIES_FAMILY_H

#include "simd/activations.h"

/* A strip's cells are summed in the model's dtype, at most 64 to a lane, and strips in float64. */
#define STRIP_WIDTH (LANES < 4 ? 128 : 256)

/* Each lane's log-density so far is linear - log(1 + excess). A family that would take a logarithm
 * for each cell can multiply up 1 + excess instead; any other leaves it at zero. */
typedef struct {
    vec linear, excess;
} lane_totals;

INLINE vec lane_densities(lane_totals sum) {
    return any(WHERE(sum.excess != 0)) ? sum.linear - log1p_vec(sum.excess) : sum.linear;
}

/* Adds each of `count` totals to its log_p. Many at once take a fraction of the shuffles. */
static void add_totals(const lane_totals *totals, int64_t count, double *log_p) {
    for (int64_t i = 0; i < count; i += LANES) {
        vec square[LANES];
        for (int k = 0; k < LANES; k++) {
            square[k] = lane_densities(totals[smaller(i + k, count - 1)]);
        }
        real sums[LANES];
        store(sums, lane_sums(square));
        for (int64_t k = 0; k < smaller(LANES, count - i); k++) {
            log_p[i + k] += sums[k];
        }
    }
}

#define FAMILY(name)                                                                               \
    INLINE void name##_cells(vec x, const vec *outputs, lane_totals *sum, vec *derivatives,        \
                             vec *fisher)

/* `count` cells of a row, and the decoder's outputs for them under the first of some draws. The
 * next draw's are `strides` further on. Each array can be read to the end of its last vector. */
typedef struct {
    const real *x, *outputs[VB_MAX_OUTPUTS];
    int64_t strides[VB_MAX_OUTPUTS], count;
} strip;

typedef void family_cells(vec x, const vec *outputs, lane_totals *, vec *derivatives, vec *fisher);

/* Each lane's log-density under one draw. `deltas`, or any one of them, may be NULL. */
INLINE lane_totals sum_strip(family_cells *cells, int n_outputs, const strip *s, int64_t draw,
                             real *const *deltas) {
    lane_totals sum = {splat(0), splat(0)};
    for (int64_t j = 0, left = s->count; left > 0; j += LANES, left -= LANES) {
        vec outputs[VB_MAX_OUTPUTS], derivatives[VB_MAX_OUTPUTS], fisher[VB_MAX_OUTPUTS];
        UNROLLED for (int k = 0; k < n_outputs; k++) {
            outputs[k] = load(s->outputs[k] + draw * s->strides[k] + j);
        }
        lane_totals before = sum;
        cells(load(s->x + j), outputs, &sum, derivatives, fisher);
        if (__builtin_expect(left < LANES, 0)) {
            sum.linear = choose(first_lanes(left), sum.linear, before.linear);
            sum.excess = choose(first_lanes(left), sum.excess, before.excess);
            UNROLLED for (int k = 0; k < n_outputs; k++) {
                derivatives[k] = keep_first(derivatives[k], left, 0);
            }
        }
        UNROLLED for (int k = 0; k < n_outputs; k++) {
            if (deltas && deltas[k]) {
                store(deltas[k] + j, derivatives[k]);
            }
        }
    }
    return sum;
}

/* The mean Fisher weights over some draws, in a row of STRIP_WIDTH cells for each output. */
INLINE void mean_fisher(family_cells *cells, int n_outputs, const strip *s, int64_t draws,
                        real *means) {
    for (int64_t j = 0; j < s->count; j += LANES) {
        vec sums[VB_MAX_OUTPUTS] = {{0}};
        for (int64_t draw = 0; draw < draws; draw++) {
            vec outputs[VB_MAX_OUTPUTS], derivatives[VB_MAX_OUTPUTS], fisher[VB_MAX_OUTPUTS];
            lane_totals unused = {splat(0), splat(0)};
            UNROLLED for (int k = 0; k < n_outputs; k++) {
                outputs[k] = load(s->outputs[k] + draw * s->strides[k] + j);
            }
            cells(load(s->x + j), outputs, &unused, derivatives, fisher);
            UNROLLED for (int k = 0; k < n_outputs; k++) {
                sums[k] += fisher[k];
            }
        }
        UNROLLED for (int k = 0; k < n_outputs; k++) {
            store(means + k * STRIP_WIDTH + j, sums[k] / (real)draws);
        }
    }
}

#endif
