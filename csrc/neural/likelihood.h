/* log p(x | z) from the decoder's outputs, and its gradient in them. */
#ifndef VB_NEURAL_LIKELIHOOD_H
#define VB_NEURAL_LIKELIHOOD_H

#include "neural/dense.h"

/* Terms are summed in the model's dtype within a strip of features, and strips in float64. A lane
 * sees at most 64 terms of a strip. */
#define FEATURE_STRIP (LANES < 4 ? 128 : 256)

/* Each lane's part of a log-likelihood: linear - log(1 + excess). */
typedef struct {
    vec linear, excess;
} lane_terms;

INLINE vec lane_values(lane_terms terms) {
    return terms.linear - log1p_vec(terms.excess);
}

/* The sum of x l - max(l, 0) - log(1 + e^-|l|). Each lane multiplies up its 1 + e^-|l|, kept less 1
 * for accuracy, and takes a single logarithm. `d_logit` may be NULL. */
INLINE lane_terms bernoulli_strip(const real *x, const real *logits, int64_t count, real *d_logit) {
    vec linear = splat(0), excess = splat(0);
    for (int64_t j = 0; j < count; j += LANES) {
        vec logit = load(logits + j), cell = load(x + j);
        if (count - j < LANES) {
            logit = keep_first(logit, count - j, -REAL_MAX);
        }
        vec small = exp_of_negative(-magnitude(logit));
        linear += fmadd(cell, logit, -at_least(logit, 0));
        excess = fmadd(excess, small, excess + small);
        if (d_logit) {
            store(d_logit + j, cell - sigmoid_from(logit, small).value);
        }
    }
    return (lane_terms){linear, excess};
}

/* Each lane's sum of -(logvar + (x - mean)^2 / variance) / 2. The gradients may be NULL. */
INLINE vec gaussian_strip(const real *x, const real *means, const real *logvars, int64_t count,
                          real *d_mean, real *d_logvar) {
    vec sum = splat(0);
    for (int64_t j = 0; j < count; j += LANES) {
        vec residual = load(x + j) - load(means + j), logvar = load(logvars + j);
        if (count - j < LANES) {
            residual = keep_first(residual, count - j, 0);
            logvar = keep_first(logvar, count - j, 0);
        }
        vec inverse_sigma = exp_vec(logvar * -0.5f), standard = residual * inverse_sigma;
        sum += fmadd(standard, standard, logvar);
        if (d_mean) {
            store(d_mean + j, standard * inverse_sigma);
        }
        if (d_logvar) {
            store(d_logvar + j, fmadd(standard, standard, splat(-1)) * 0.5f);
        }
    }
    return sum * -0.5f;
}

/* log p(x | z) for one row of a decoder's tape, with its gradient left in the heads' deltas. */
static double likelihood_gradient(const vb_network *net, const real *x, tape t, int64_t row) {
    const layer *scale = scale_head(&net->decoder);
    int64_t mean_at = row * t.stride + mean_head(&net->decoder)->column;
    int64_t scale_at = scale ? row * t.stride + scale->column : 0;
    double log_p = net->log_constant;
    for (int64_t j = 0; j < net->d; j += FEATURE_STRIP) {
        int64_t count = smaller(FEATURE_STRIP, net->d - j);
        real *mean = t.value + mean_at + j, *d_mean = t.delta + mean_at + j;
        if (is_bernoulli(net)) {
            log_p += lane_sum(lane_values(bernoulli_strip(x + j, mean, count, d_mean)));
        } else {
            const real *logvar = scale ? t.value + scale_at : net->fixed_logvar;
            real *d_logvar = scale ? t.delta + scale_at + j : NULL;
            log_p += lane_sum(gaussian_strip(x + j, mean, logvar + j, count, d_mean, d_logvar));
        }
    }
    return log_p;
}

#endif
