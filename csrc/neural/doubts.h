/* What makes integers safe. Each pair's error is estimated from the steps and norms of its rounded
 * products. A row's most doubtful draws are then marked to be done again in floats, until SIGMAS
 * standard deviations of its value's error are within the promise. Only the row decides. */
#ifndef VB_NEURAL_DOUBTS_H
#define VB_NEURAL_DOUBTS_H

#include "neural/wave.h"

enum { SIGMAS = 5 };
/* A row with more draws keeps the promise for each span of them, and so for any mean of those. */
enum { SPAN = 1 << 13 };

/* The variance that the error of a value may have. The promise is also
 * PROMISED_NATS in src/vaeber/backends/protocol.py. */
INLINE real allowed_variance(double value) {
    const double error = fmin(fmax(0.002, 1e-6 * fabs(value)) / SIGMAS, 1e15);
    return (real)(error * error);
}

/* The variance that a row's value may get from integers. */
INLINE real room_for(centre_facts centre) {
    return allowed_variance(centre.log_p) - centre.roundings;
}

/* Whether a row of such draws would need few enough of them done again for integers to gain. The
 * errors from rounded weights seldom cancel to less than a fifth. Not if any number is
 * NaN. */
INLINE bool has_hope(const wave *w, const pair_errors *e, real room) {
    return e->offsets / (real)(2 * smaller(w->rule->n_samples, SPAN)) + e->weights / 25 < room;
}

INLINE void add_errors(pair_errors *e, offset_sizes sizes, sensitivity per_unit) {
    e->offsets += per_unit.offsets * sizes.step * sizes.step;
    e->weights += per_unit.weights * sizes.squares;
    e->aligned += per_unit.aligned * sizes.squares;
    e->sketch = fmadd(sizes.sketch, splat(sqrtf(per_unit.weights)), e->sketch);
}

/* A draw whose log p has moved by D has a gradient that the centre did not show: about the typical
 * one times sqrt(2 D / cells). Draws from a sound posterior move by about m / 2. Far beyond that,
 * all of D may come from one output, whose offset is good to about 1e-4 of itself. */
INLINE doubt doubt_of(const wave *w, const pair_errors *e, centre_facts centre, real room,
                      double log_p) {
    const real moved = (real)fabs(log_p - centre.log_p), growth = 2 * moved / centre.cells;
    const real excess = moved - (real)(4 * w->net->m + 16);
    doubt d = {.apart = (e->offsets + e->weights) * (1 + growth)};
    d.alike = sqrtf(e->aligned * growth + centre.roundings) + (excess > 0 ? 1e-4f * excess : 0);
    store(d.sketch, e->sketch);
    d.redo = !has_hope(w, e, room) || !(d.apart + d.alike <= REAL_MAX);
    return d;
}

/* Each draw's share in the value of `count` draws from this pair on, and that value. Under
 * importance sampling, a draw's true weight could be higher than it seems; and the encoder's draws
 * also give a bound, in which all count alike. */
static double shares_of(const wave *w, int64_t pair, int64_t count, real *shares) {
    const double *log_p = w->log_p + pair, *ratio = w->ratio ? w->ratio + pair : NULL;
    const real even = 1 / (real)count;
    const double first = log_p[0] - (ratio ? ratio[0] : 0); /* cubature sums offsets from it */
    double value = first, peak = -DBL_MAX;
    for (int64_t l = 0; l < count; l++) {
        const double term = log_p[l] - (ratio ? ratio[l] : 0);
        shares[l] = w->weights ? w->weights[pair + l] / (real)(count - (count > 1)) : even;
        value += shares[l] * (term - first);
        peak = term > peak ? term : peak;
    }
    if (w->rule->estimator != VB_IMPORTANCE) {
        return value;
    }
    vec sum = splat(0);
    for (int64_t l = 0; l < padded(count); l++) {
        shares[l] = l < count ? (real)(log_p[l] - ratio[l] - peak) : -INFINITY;
    }
    for (int64_t l = 0; l < count; l += LANES) {
        sum += exp_vec(load(shares + l));
    }
    const real log_total = (real)log(lane_sum(sum));
    for (int64_t l = 0; l < count; l++) {
        const doubt *d = w->doubts + pair + l;
        shares[l] += SIGMAS * (sqrtf(d->apart) + d->alike) - log_total;
    }
    for (int64_t l = 0; l < count; l += LANES) {
        vec share = exp_vec(at_most(load(shares + l), 0));
        store(shares + l, at_least(share, w->mixture.components ? 0 : even));
    }
    return peak + log_total + log(even);
}

/* The variance of the value's error if the draws that add `limit` or more to its standard deviation
 * are done again. Marks those, and lowers the limit to the most that any other adds. */
static real remaining_variance(doubt *doubts, const real *shares, int64_t count, real *limit) {
    real apart = 0, alike = 0, most = 0;
    vec sketch = splat(0);
    for (int64_t l = 0; l < count; l++) {
        doubt *d = doubts + l;
        const real size = shares[l] * (sqrtf(d->apart) + d->alike);
        if (size >= *limit) {
            d->redo = true;
            continue;
        }
        most = size > most ? size : most;
        apart += shares[l] * shares[l] * d->apart;
        alike += shares[l] * d->alike;
        sketch = fmadd(splat(shares[l]), load(d->sketch), sketch);
    }
    *limit = most;
    return apart + alike * alike + (real)lane_sum(sketch * sketch);
}

/* Marks the draws of a row of the wave that must be done again, and says whether there are any.
 * `kl` is what its value loses beyond their ratios. */
static bool mark_doubtful(const wave *w, int64_t row, double kl) {
    bool marked = false;
    for (int64_t draw = 0; draw < w->n_draws; draw += SPAN) {
        const int64_t pair = row * w->n_draws + draw, count = smaller(SPAN, w->n_draws - draw);
        real shares[SPAN], limit = NAN; /* which marks none */
        const real room = allowed_variance(shares_of(w, pair, count, shares) - kl);
        real over = remaining_variance(w->doubts + pair, shares, count, &limit) / room;
        marked |= over > 1;
        /* Where all draws count and the estimate is far over, the centre is no guide to any. */
        limit = over > 100 && w->rule->estimator != VB_IMPORTANCE ? 0 : limit;
        while (over > 1) {
            limit *= 0.9f;
            over = remaining_variance(w->doubts + pair, shares, count, &limit) / room;
        }
    }
    return marked;
}

#endif
