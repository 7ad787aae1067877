/* What a family of likelihoods provides, and the loops that run one.
 *
 * A family is two functions on a vector of cells. KNOWN works out what follows from x and the last
 * of several outputs alone, which is done once for many draws where that output ignores z. FAMILY
 * adds the cells' log-density, less any constant, to `sum`. For each of the decoder's outputs it
 * gives the derivative, and its expected square, which is the Fisher weight. What a caller does not
 * use is not computed. */
#ifndef VB_FAMILIES_FAMILY_H
#define VB_FAMILIES_FAMILY_H

#include "simd/gamma.h"

/* A strip's cells are summed in the model's dtype, at most 64 to a lane, and strips in float64. */
#define STRIP_WIDTH (LANES < 4 ? 128 : 256)

/* Each lane's log-density so far is linear - log(1 + excess). A family that would take a logarithm
 * for each cell can multiply up 1 + excess instead; any other leaves it at zero. */
typedef struct {
    vec linear, excess;
} lane_totals;

/* The same within a strip, where log(1 + surplus) is added too. */
typedef struct {
    vec linear, excess, surplus;
} running_sum;

/* (1 + product) (1 + small) - 1. */
INLINE vec multiply_up(vec product, vec small) {
    return fmadd(product, small, product + small);
}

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

/* Each family sets the fields that it needs. */
typedef struct {
    vec peak;   /* the log-density at the location that suits x best */
    vec centre; /* that location */
    vec factor; /* of the distance from it */
    vec shape;  /* a dispersion, or degrees of freedom */
} known;

#define KNOWN(name) INLINE known name##_known(UNUSED vec x, UNUSED vec last, UNUSED real total)
#define FAMILY(name)                                                                               \
    INLINE void name##_cells(vec x, UNUSED known k, const vec *outputs, running_sum *sum,          \
                             vec *derivatives, vec *fisher)
#define NOTHING_KNOWN(name)                                                                        \
    KNOWN(name) {                                                                                  \
        return (known){.peak = splat(0)};                                                          \
    }

/* Past these limits a shape is infinite to every digit, or the density is a power of it. */
INLINE vec limited_log_shape(vec log_shape) {
    return at_most(at_least(log_shape, BY_DTYPE(-40, -80)), BY_DTYPE(40, 80));
}

typedef struct {
    known (*known)(vec x, vec last, real total);
    void (*cells)(vec x, known, const vec *outputs, running_sum *, vec *derivatives, vec *fisher);
    int n_outputs;
} family;

/* `count` cells of a row, and the decoder's outputs for them under the first of some draws. The
 * next draw's are `strides` further on. Each array can be read to the end of its last vector. */
typedef struct {
    const real *x, *outputs[VB_MAX_OUTPUTS];
    int64_t strides[VB_MAX_OUTPUTS], count;
    real total; /* of the term's cells, for a family that asks for it */
    bool gaps;  /* whether x may hold NaN, for a cell that counts for nothing */
} strip;

INLINE bits observed_lanes(const strip *s, int64_t j) {
    return first_lanes(s->count - j) & WHERE(load(s->x + j) == load(s->x + j));
}

INLINE known known_at(family f, const strip *s, int64_t draw, int64_t j) {
    const int last = f.n_outputs - 1;
    return f.known(load(s->x + j), load(s->outputs[last] + draw * s->strides[last] + j), s->total);
}

/* Fills `cache` and says so, if all draws share what is known. Counts are mostly zeros, about which
 * there is little to work out, so the few other cells are gathered into full vectors. */
INLINE bool cache_known(family f, const strip *s, int64_t draws, known *cache) {
    const real *last = s->outputs[f.n_outputs - 1];
    if (f.n_outputs > 1 && draws > 1 && s->strides[f.n_outputs - 1]) {
        return false;
    }
    uint32_t places[STRIP_WIDTH], found = 0;
    for (uint32_t j = 0; j < s->count; j++) {
        places[found] = j;
        found += s->x[j] != 0;
    }
    const bool few = 2 * found < s->count;
    for (int64_t j = 0; j < s->count; j += LANES) {
        cache[j / LANES] = few ? f.known(splat(0), load(last + j), s->total) : known_at(f, s, 0, j);
    }
    for (uint32_t i = 0; few && i < found; i += LANES) {
        const int64_t filled = smaller(LANES, found - i);
        real x[LANES] = {0}, shape[LANES] = {0};
        for (int k = 0; k < filled; k++) {
            x[k] = s->x[places[i + k]], shape[k] = last[places[i + k]];
        }
        const known own = f.known(load(x), load(shape), s->total);
        for (int k = 0; k < filled; k++) {
            known *to = cache + places[i + k] / LANES;
            const uint32_t lane = places[i + k] % LANES;
            to->peak[lane] = own.peak[k], to->centre[lane] = own.centre[k];
            to->factor[lane] = own.factor[k], to->shape[lane] = own.shape[k];
        }
    }
    return true;
}

INLINE void run_cells(family f, const strip *s, const known *cache, int64_t draw, int64_t j,
                      running_sum *sum, vec *derivatives, vec *fisher) {
    vec outputs[VB_MAX_OUTPUTS];
    UNROLLED for (int k = 0; k < f.n_outputs; k++) {
        outputs[k] = load(s->outputs[k] + draw * s->strides[k] + j);
    }
    known k = cache ? cache[(uint64_t)j / LANES] : known_at(f, s, draw, j);
    f.cells(load(s->x + j), k, outputs, sum, derivatives, fisher);
}

/* Each lane's log-density under one draw. `cache`, `deltas`, or any one of them, may be NULL. */
INLINE lane_totals sum_strip(family f, const strip *s, const known *cache, int64_t draw,
                             real *const *deltas) {
    running_sum sum = {0};
    const int64_t fewest_unmasked = s->gaps ? INT64_MAX : LANES;
    for (int64_t j = 0, left = s->count; left > 0; j += LANES, left -= LANES) {
        vec derivatives[VB_MAX_OUTPUTS], fisher[VB_MAX_OUTPUTS];
        running_sum before = sum;
        run_cells(f, s, cache, draw, j, &sum, derivatives, fisher);
        if (__builtin_expect(left < fewest_unmasked, 0)) {
            const bits observed = observed_lanes(s, j);
            sum.linear = choose(observed, sum.linear, before.linear);
            sum.excess = choose(observed, sum.excess, before.excess);
            sum.surplus = choose(observed, sum.surplus, before.surplus);
            UNROLLED for (int k = 0; k < f.n_outputs; k++) {
                derivatives[k] = choose(observed, derivatives[k], splat(0));
            }
        }
        UNROLLED for (int k = 0; k < f.n_outputs; k++) {
            if (deltas && deltas[k]) {
                store(deltas[k] + j, derivatives[k]);
            }
        }
    }
    vec linear = any(WHERE(sum.surplus != 0)) ? sum.linear + log1p_vec(sum.surplus) : sum.linear;
    return (lane_totals){linear, sum.excess};
}

INLINE void sum_draws(family f, bool knows, strip s, int64_t draws, lane_totals *sums) {
    known cache[STRIP_WIDTH / LANES];
    const bool cached = knows && cache_known(f, &s, draws, cache);
    for (int64_t draw = 0; draw < draws; draw++) {
        sums[draw] =
            cached ? sum_strip(f, &s, cache, draw, NULL) : sum_strip(f, &s, NULL, draw, NULL);
    }
}

/* The mean Fisher weights over some draws, in a row of STRIP_WIDTH cells for each output. */
INLINE void mean_fisher(family f, const strip *s, int64_t draws, real *means) {
    for (int64_t j = 0; j < s->count; j += LANES) {
        const bool shared = f.n_outputs == 1 || !s->strides[f.n_outputs - 1];
        vec sums[VB_MAX_OUTPUTS] = {{0}};
        known k = known_at(f, s, 0, j);
        for (int64_t draw = 0; draw < draws; draw++) {
            vec outputs[VB_MAX_OUTPUTS], derivatives[VB_MAX_OUTPUTS], fisher[VB_MAX_OUTPUTS];
            running_sum unused = {0};
            UNROLLED for (int i = 0; i < f.n_outputs; i++) {
                outputs[i] = load(s->outputs[i] + draw * s->strides[i] + j);
            }
            k = shared ? k : known_at(f, s, draw, j);
            f.cells(load(s->x + j), k, outputs, &unused, derivatives, fisher);
            UNROLLED for (int i = 0; i < f.n_outputs; i++) {
                sums[i] += fisher[i];
            }
        }
        UNROLLED for (int i = 0; i < f.n_outputs; i++) {
            store(means + i * STRIP_WIDTH + j,
                  choose(observed_lanes(s, j), sums[i] / (real)draws, splat(0)));
        }
    }
}

#endif
