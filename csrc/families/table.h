/* Every family, with the number of outputs that it takes for each cell. */
#ifndef VB_FAMILIES_TABLE_H
#define VB_FAMILIES_TABLE_H

#include "families/bernoulli.h"
#include "families/gaussian.h"

#define EACH_FAMILY(X)                                                                             \
    X(bernoulli, 1)                                                                                \
    X(gaussian, 2)

#define DEFINE_FAMILY(name, n_outputs)                                                             \
    static void name##_values(const strip *cells, int64_t draws, lane_totals *sums) {              \
        const strip s = *cells;                                                                    \
        for (int64_t draw = 0; draw < draws; draw++) {                                             \
            sums[draw] = sum_strip(name##_cells, n_outputs, &s, draw, NULL);                       \
        }                                                                                          \
    }                                                                                              \
    static double name##_gradient(const strip *cells, real *const deltas[VB_MAX_OUTPUTS]) {        \
        const strip s = *cells;                                                                    \
        return lane_sum(lane_densities(sum_strip(name##_cells, n_outputs, &s, 0, deltas)));        \
    }                                                                                              \
    static void name##_fisher(const strip *cells, int64_t draws, real *means) {                    \
        mean_fisher(name##_cells, n_outputs, cells, draws, means);                                 \
    }
EACH_FAMILY(DEFINE_FAMILY)

#define LIST_FAMILY(name, n_outputs) {#name, name##_values, name##_gradient, name##_fisher},
static const struct {
    const char *name;
    /* The log-density of a strip, lane by lane, under each of some draws. */
    void (*values)(const strip *, int64_t draws, lane_totals *);
    /* The same under one draw, whose derivatives go to `deltas`. */
    double (*gradient)(const strip *, real *const deltas[VB_MAX_OUTPUTS]);
    void (*fisher)(const strip *, int64_t draws, real *means);
} FAMILIES[] = {EACH_FAMILY(LIST_FAMILY)};

#endif
