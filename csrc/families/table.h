/* Every family, with the number of outputs that it takes for each cell, and whether it knows
 * anything ahead. */
#ifndef VB_FAMILIES_TABLE_H
#define VB_FAMILIES_TABLE_H

#include "families/bernoulli.h"
#include "families/categorical.h"
#include "families/continuous_bernoulli.h"
#include "families/gaussian.h"
#include "families/laplace.h"
#include "families/multinomial.h"
#include "families/student_t.h"
#include "families/zinb.h"

#define EACH_FAMILY(X)                                                                             \
    X(bernoulli, 1, false)                                                                         \
    X(continuous_bernoulli, 1, false)                                                              \
    X(gaussian, 2, true)                                                                           \
    X(laplace, 2, true)                                                                            \
    X(student_t, 3, true)                                                                          \
    X(categorical, 1, false)                                                                       \
    X(multinomial, 1, true)                                                                        \
    X(poisson, 1, true)                                                                            \
    X(negative_binomial, 2, true)                                                                  \
    X(zinb, 3, true)

#define THE_FAMILY(name, n_outputs)                                                                \
    (family) {                                                                                     \
        name##_known, name##_cells, n_outputs                                                      \
    }
#define DEFINE_FAMILY(name, n_outputs, knows)                                                      \
    static void name##_values(const strip *cells, int64_t draws, lane_totals *sums) {              \
        sum_draws(THE_FAMILY(name, n_outputs), knows, *cells, draws, sums);                        \
    }                                                                                              \
    static double name##_gradient(const strip *cells, real *const deltas[VB_MAX_OUTPUTS]) {        \
        const strip s = *cells;                                                                    \
        lane_totals sum = sum_strip(THE_FAMILY(name, n_outputs), &s, NULL, 0, deltas);             \
        return lane_sum(lane_densities(sum));                                                      \
    }                                                                                              \
    static void name##_fisher(const strip *cells, int64_t draws, real *means) {                    \
        mean_fisher(THE_FAMILY(name, n_outputs), cells, draws, means);                             \
    }
EACH_FAMILY(DEFINE_FAMILY)

#define LIST_FAMILY(name, ...) {#name, name##_values, name##_gradient, name##_fisher},
static const struct {
    const char *name;
    /* The log-density of a strip, lane by lane, under each of some draws. */
    void (*values)(const strip *, int64_t draws, lane_totals *);
    /* The same under one draw, whose derivatives go to `deltas`. */
    double (*gradient)(const strip *, real *const deltas[VB_MAX_OUTPUTS]);
    void (*fisher)(const strip *, int64_t draws, real *means);
} FAMILIES[] = {EACH_FAMILY(LIST_FAMILY)};

#endif
