/* A row's proposal q, a diagonal normal: it moves a rule's points to z, and has a density there. */
#ifndef VB_NEURAL_PROPOSAL_H
#define VB_NEURAL_PROPOSAL_H

#include "neural/prior.h"

/* z = mu + sigma eps for `count` draws of m numbers, into padded rows that are `stride` apart. */
static void reparameterise(int64_t m, const real *mu, const real *logvar, const real *eps,
                           int64_t count, real *z, int64_t stride) {
    for (int64_t j = 0; j < m; j += LANES) {
        vec mean = load_some(mu + j, m - j);
        vec sigma = keep_first(exp_vec(load_some(logvar + j, m - j) * 0.5f), m - j, 0);
        for (int64_t l = 0; l < count; l++) {
            store(z + l * stride + j, fmadd(sigma, load_some(eps + l * m + j, m - j), mean));
        }
    }
}

/* log q(z | x) - log p(z) for the padded z that eps gave. */
INLINE double log_ratio(const vb_network *net, const real *logvar, const real *eps, const real *z) {
    vec sum = splat(0);
    for (int64_t j = 0; j < net->m; j += LANES) {
        vec noise = load_some(eps + j, net->m - j);
        sum += fmadd(noise, noise, load_some(logvar + j, net->m - j));
    }
    return -0.5 * lane_sum(sum) - log_prior(net, z);
}

#endif
