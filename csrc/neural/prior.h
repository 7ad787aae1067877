/* The prior, a mixture of diagonal normals: its density, its gradient and the KL from it. */
#ifndef VB_NEURAL_PRIOR_H
#define VB_NEURAL_PRIOR_H

#include "neural/network.h"

/* KL(q || prior) of latents j .. j + LANES - 1, for a prior of one component. Zero past m. */
INLINE vec latent_kl(const vb_network *net, const real *mu, const real *logvar, int64_t j) {
    vec offset = load_some(mu + j, net->m - j) - load(net->prior_mean + j);
    vec excess = load_some(logvar + j, net->m - j) - load(net->prior_logvar + j);
    return fmadd(offset * load(net->prior_precision + j), offset, exp_excess(excess)) * 0.5f;
}

/* The log of a component's weighted density at a padded z, without the factors of 2 pi. */
INLINE double log_component(const vb_network *net, int64_t component, const real *z) {
    int64_t first = component * padded(net->m);
    vec sum = splat(0);
    for (int64_t j = 0; j < net->m; j += LANES) {
        vec offset = load(z + j) - load(net->prior_mean + first + j);
        sum = fmadd(offset * load(net->prior_precision + first + j), offset, sum);
    }
    return net->prior_log_norm[component] - 0.5 * lane_sum(sum);
}

/* A streaming log-sum-exp: the terms so far sum to e^peak sum, and their squares to
 * e^(2 peak) squares. */
typedef struct {
    double peak, sum, squares;
} log_sum;

static const log_sum NO_TERMS = {-DBL_MAX, 0, 0};

INLINE void merge_log_sum(log_sum *into, log_sum more) {
    log_sum high = more.peak > into->peak ? more : *into;
    log_sum low = more.peak > into->peak ? *into : more;
    double ratio = low.sum ? exp(low.peak - high.peak) : 0;
    *into = (log_sum){high.peak, high.sum + ratio * low.sum,
                      high.squares + ratio * ratio * low.squares};
}

INLINE void add_log_term(log_sum *into, double term) {
    merge_log_sum(into, (log_sum){term, 1, 1});
}

INLINE double log_mean(log_sum terms, int64_t count) {
    return terms.peak + log(terms.sum / (double)count);
}

INLINE double log_prior(const vb_network *net, const real *z) {
    if (net->components == 1) {
        return log_component(net, 0, z);
    }
    log_sum terms = NO_TERMS;
    for (int64_t component = 0; component < net->components; component++) {
        add_log_term(&terms, log_component(net, component, z));
    }
    return log_mean(terms, 1);
}

/* The share of p(z) that a component holds. */
INLINE double share_of(const vb_network *net, int64_t component, const real *z, double log_p) {
    return net->components == 1 ? 1 : exp(log_component(net, component, z) - log_p);
}

/* The components' precisions, weighted by their shares at a padded z. */
static void prior_precision(const vb_network *net, const real *z, real *precision) {
    memset(precision, 0, (size_t)padded(net->m) * sizeof *precision);
    double log_p = log_prior(net, z);
    for (int64_t component = 0; component < net->components; component++) {
        const real *own = net->prior_precision + component * padded(net->m);
        vec share = splat((real)share_of(net, component, z, log_p));
        for (int64_t j = 0; j < net->m; j += LANES) {
            store(precision + j, fmadd(share, load(own + j), load(precision + j)));
        }
    }
}

/* Adds `weight` times the gradient of log p(z) to a padded d_z. */
static void add_prior_gradient(const vb_network *net, const real *z, double weight, real *d_z) {
    double log_p = net->components == 1 ? 0 : log_prior(net, z);
    for (int64_t component = 0; component < net->components; component++) {
        double share = share_of(net, component, z, log_p);
        int64_t first = component * padded(net->m);
        for (int64_t j = 0; j < net->m; j += LANES) {
            vec offset = load(net->prior_mean + first + j) - load(z + j);
            vec pull = offset * load(net->prior_precision + first + j);
            store(d_z + j, fmadd(pull, splat((real)(weight * share)), load(d_z + j)));
        }
    }
}

#endif
