/* A row's proposal as a mixture of Student t distributions, each with a centre c and a lower
 * triangular factor R: z = c + e R sqrt(degrees / chi-square), for standard normal e. The prior is
 * one more component. Here draws lie along the lanes.
 * src/vaeber/backends/python/mixture.py is the twin. */
#ifndef VB_NEURAL_MIXTURE_H
#define VB_NEURAL_MIXTURE_H

#include "neural/proposal.h"
#include "neural/rule.h"

/* One row of a vb_mixture. */
typedef struct {
    int64_t m, components;
    double degrees, log_norm; /* of a t with R = I, less that of a standard normal */
    const double *weights;    /* and last the prior's */
    const real *centres, *factors;
} mixture;

/* Each array has a vector for each latent, but `log_norms`, which has a number for a component. */
typedef struct {
    real *noise, *z, *work;
    double *log_norms;
} mixture_scratch;

static mixture first_mixture(const vb_mixture *q, int64_t m) {
    double half = (double)q->degrees / 2, dimensions = (double)m / 2;
    double log_norm = lgamma(half + dimensions) - lgamma(half) - dimensions * log(half);
    return (mixture){m, q->components, 2 * half, log_norm, q->weights, q->centres, q->factors};
}

INLINE mixture later_mixture(mixture q, int64_t rows) {
    q.weights += rows * (q.components + 1);
    q.centres += rows * q.components * q.m;
    q.factors += rows * q.components * q.m * q.m;
    return q;
}

static mixture_scratch carve_mixture(vb_arena *arena, mixture q) {
    mixture_scratch s;
    s.noise = vb_carve(arena, q.m, LANES, sizeof(real));
    s.z = vb_carve(arena, q.m, LANES, sizeof(real));
    s.work = vb_carve(arena, q.m, LANES, sizeof(real));
    s.log_norms = vb_carve(arena, 1, q.components, sizeof(double));
    return s;
}

/* Sets z to c + stretch noise R in the chosen lanes. */
static void move_lanes(mixture q, int64_t component, mixture_scratch s, vec stretch, bits chosen) {
    const real *centre = q.centres + component * q.m, *row = q.factors + component * q.m * q.m;
    for (int64_t j = 0; j < q.m; j++, row += q.m) {
        vec e = load(s.noise + j * LANES);
        for (int64_t i = 0; i < j; i++) {
            store(s.work + i * LANES, fmadd(e, splat(row[i]), load(s.work + i * LANES)));
        }
        store(s.work + j * LANES, e * row[j]);
    }
    for (int64_t i = 0; i < q.m; i++) {
        vec moved = fmadd(stretch, load(s.work + i * LANES), splat(centre[i]));
        store(s.z + i * LANES, choose(chosen, moved, load(s.z + i * LANES)));
    }
}

/* |(z - c) R^-1|^2. It is taken from z as rounded, which is what the decoder sees. */
static vec squared_distance(mixture q, int64_t component, mixture_scratch s) {
    const real *centre = q.centres + component * q.m, *factor = q.factors + component * q.m * q.m;
    for (int64_t i = 0; i < q.m; i++) {
        store(s.work + i * LANES, centre[i] - load(s.z + i * LANES));
    }
    vec squares = splat(0);
    for (int64_t j = q.m - 1; j >= 0; j--) {
        const real *row = factor + j * q.m;
        vec e = load(s.work + j * LANES) * (-1 / row[j]);
        for (int64_t i = 0; i < j; i++) {
            store(s.work + i * LANES, fmadd(e, splat(row[i]), load(s.work + i * LANES)));
        }
        squares = fmadd(e, e, squares);
    }
    return at_most(squares, 0x1p100f);
}

static vec log_mixture(mixture q, mixture_scratch s) {
    vec peak = splat(-REAL_MAX), sum = splat(0);
    for (int64_t c = 0; c < q.components; c++) {
        if (q.weights[c] > 0) {
            vec fall = log1p_vec(squared_distance(q, c, s) / (real)q.degrees);
            vec term = (real)s.log_norms[c] - fall * (real)((q.degrees + (double)q.m) / 2);
            vec lesser = exp_of_negative(-magnitude(term - peak));
            bits higher = WHERE(term > peak);
            sum = choose(higher, fmadd(sum, lesser, splat(1)), sum + lesser);
            peak = choose(higher, term, peak);
        }
    }
    return peak + log_vec(sum);
}

/* A draw from the prior's component at the quantile u of their weights, into a padded z. */
static void draw_prior(const vb_network *net, double u, const real *eps, real *z) {
    int64_t c = 0;
    while (c + 1 < net->components && u >= net->prior_weights[c]) {
        u -= net->prior_weights[c++];
    }
    int64_t first = c * padded(net->m);
    reparameterise(net->m, net->prior_mean + first, net->prior_logvar + first, eps, 1, z, 0);
}

/* `count` draws into padded rows of z that are `stride` apart, and log q - log p of each. A draw
 * has m + 2 words, and their normals: the first picks its component, and the next its stretch. */
static void draw_mixture(const vb_network *net, mixture q, mixture_scratch s, const vb_rule *rule,
                         const uint32_t *from, const real *eps, int64_t count, real *z,
                         int64_t stride, double *ratio) {
    const int64_t m = q.m, width = m + VB_MIXTURE_WORDS;
    int64_t last = 0;
    for (int64_t c = 0; c < q.components; c++) {
        last = q.weights[c] > 0 ? c : last;
        s.log_norms[c] = q.log_norm + log(q.weights[c]);
        for (int64_t j = 0; q.weights[c] > 0 && j < m; j++) {
            s.log_norms[c] -= log(q.factors[(c * m + j) * m + j]);
        }
    }
    const double prior_share = q.weights[q.components];
    last = prior_share > 0 ? q.components : last;
    for (int64_t first = 0; first < count; first += LANES) {
        real picks[LANES], scores[LANES];
        for (int64_t k = 0; k < LANES; k++) {
            int64_t at = smaller(first + k, count - 1) * width, pick = 0;
            double u = (from[at] + 0.5) * 0x1p-32, below = 0;
            for (int64_t c = 0; c < last; c++) {
                pick += u >= (below += q.weights[c]);
            }
            picks[k] = (real)pick;
            scores[k] = eps[at + 1];
            for (int64_t j = 0; j < m; j++) {
                s.noise[j * LANES + k] = eps[at + VB_MIXTURE_WORDS + j];
            }
            if (pick == q.components) {
                draw_prior(net, (u - below) / prior_share, eps + at + VB_MIXTURE_WORDS, s.work);
                for (int64_t j = 0; j < m; j++) {
                    s.z[j * LANES + k] = s.work[j];
                }
            }
        }
        vec stretch = exp_vec(-log_radius(rule, load(scores))) * (real)sqrt(q.degrees);
        for (int64_t c = 0; c < q.components; c++) {
            bits chosen = WHERE(load(picks) == (real)c);
            if (any(chosen)) {
                move_lanes(q, c, s, stretch, chosen);
            }
        }
        real log_q[LANES];
        store(log_q, log_mixture(q, s));
        const int64_t lanes = smaller(LANES, count - first);
        for (int64_t k = 0; k < lanes; k++) {
            real *to = z + (first + k) * stride;
            store(to + padded(m) - LANES, splat(0));
            for (int64_t j = 0; j < m; j++) {
                to[j] = s.z[j * LANES + k];
            }
        }
        for (int64_t k = 0; k < lanes; k++) {
            double r = log_q[k] - log_prior(net, z + (first + k) * stride);
            ratio[first + k] = !(prior_share > 0) ? r
                               : r > 0            ? r + log1p(prior_share * exp(-r))
                                                  : log(exp(r) + prior_share);
        }
    }
}

#endif
