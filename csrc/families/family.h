/* What a family of likelihoods provides, and the loops that run one.
 *
 * A family is one function on a vector of cells. It adds their log-density, less any constant, to
 * `sum`, and gives its derivative in each of the decoder's outputs. */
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

#define FAMILY(name)                                                                               \
    INLINE void name##_cells(vec x, const vec *outputs, lane_totals *sum, vec *derivatives)

/* `count` cells of a row, and the decoder's outputs for them under the first of some draws. The
 * next draw's are `strides` further on. Each array can be read to the end of its last vector. */
typedef struct {
    const real *x, *outputs[VB_MAX_OUTPUTS];
    int64_t strides[VB_MAX_OUTPUTS], count;
} strip;

typedef void family_cells(vec x, const vec *outputs, lane_totals *, vec *derivatives);

/* Each lane's log-density under one draw. `deltas`, or any one of them, may be NULL. */
INLINE lane_totals sum_strip(family_cells *cells, int n_outputs, const strip *s, int64_t draw,
                             real *const *deltas) {
    lane_totals sum = {splat(0), splat(0)};
    for (int64_t j = 0, left = s->count; left > 0; j += LANES, left -= LANES) {
        vec outputs[VB_MAX_OUTPUTS], derivatives[VB_MAX_OUTPUTS];
        UNROLLED for (int k = 0; k < n_outputs; k++) {
            outputs[k] = load(s->outputs[k] + draw * s->strides[k] + j);
        }
        lane_totals before = sum;
        cells(load(s->x + j), outputs, &sum, derivatives);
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

#endif
