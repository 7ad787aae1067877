/* Adds up a row's draws in order, into its estimate and what is known of the estimate's error. */
#ifndef VB_NEURAL_SUMS_H
#define VB_NEURAL_SUMS_H

#include "neural/pairs.h"
#include "neural/pareto.h"

/* One row's draws so far, by replicate. Cubature sums offsets from the values at its centre. */
typedef struct {
    double recon[VB_MAX_REPLICATES], ratio[VB_MAX_REPLICATES];
    double centre_recon, centre_ratio;
    double first, offsets, squares; /* of log p(x | z) from the first draw's */
    log_sum weights[VB_MAX_REPLICATES];
    largest largest;
    int points;
    double curve[VB_MAX_CURVE];
} row_sums;

/* All replicates but `left_out`. */
static log_sum pooled(const row_sums *t, int replicates, int left_out) {
    log_sum all = NO_TERMS;
    for (int r = 0; r < replicates; r++) {
        merge_log_sum(&all, r == left_out ? NO_TERMS : t->weights[r]);
    }
    return all;
}

INLINE double add_every(double sum, const double *terms, int64_t first, int64_t end, int step) {
    for (int64_t l = first; l < end; l += step) {
        sum += terms[l];
    }
    return sum;
}

static void begin_row(const wave *w, const double *log_p, const double *ratios, row_sums *t) {
    const bool centred = w->rule->noise == VB_CUBATURE;
    t->points = 0;
    t->first = log_p[0];
    t->offsets = t->squares = 0;
    t->centre_recon = centred ? log_p[0] : 0;
    t->centre_ratio = centred && ratios ? ratios[0] : 0;
    for (int r = 0; r < w->rule->replicates; r++) {
        t->recon[r] = t->ratio[r] = 0;
        t->weights[r] = NO_TERMS;
    }
    for (int64_t k = 0; k < t->largest.size; k++) {
        t->largest.heap[k] = -INFINITY;
    }
}

static void add_frames(const wave *w, const double *values, const real *weights, double centre,
                       double *sums) {
    const int64_t points = 2 * w->net->m, runs = w->rule->replicates;
    for (int64_t l = w->first_draw == 0; l < w->n_draws;) {
        int64_t frame = runs == 1 ? 0 : (w->first_draw + l - 1) / points;
        int64_t end = runs == 1 ? w->n_draws : (frame + 1) * points + 1 - w->first_draw;
        double sum = sums[frame % runs];
        for (end = smaller(end, w->n_draws); l < end; l++) {
            sum += weights[l] * (values[l] - centre);
        }
        sums[frame % runs] = sum;
    }
}

static void add_draws(const wave *w, const double *values, double *sums) {
    const int replicates = w->rule->replicates, start = (int)(w->first_draw % replicates);
    for (int r = 0; r < replicates; r++) {
        int first = r < start ? r + replicates - start : r - start;
        sums[r] = add_every(sums[r], values, first, w->n_draws, replicates);
    }
}

static void add_weights(const wave *w, const double *log_p, const double *ratios, row_sums *t) {
    const int replicates = w->rule->replicates;
    int r = (int)(w->first_draw % replicates);
    for (int64_t l = 0; l < w->n_draws; l++) {
        add_log_term(&t->weights[r], log_p[l] - ratios[l]);
        keep_if_large(t->largest, log_p[l] - ratios[l]);
        r = r + 1 < replicates ? r + 1 : 0;
        int64_t seen = w->first_draw + l + 1, last = w->rule->curve_end;
        if (seen == last || (seen < last && (seen & (seen - 1)) == 0)) {
            t->curve[t->points++] = log_mean(pooled(t, replicates, -1), seen);
        }
    }
}

static void fold_draws(const wave *w, int64_t row, row_sums *t) {
    const int64_t first = row * w->n_draws;
    const double *log_p = w->log_p + first, *ratios = w->ratio ? w->ratio + first : NULL;
    if (w->first_draw == 0) {
        begin_row(w, log_p, ratios, t);
    }
    if (w->rule->noise == VB_CUBATURE) {
        add_frames(w, log_p, w->weights + first, t->centre_recon, t->recon);
        if (ratios) {
            add_frames(w, ratios, w->weights + first, t->centre_ratio, t->ratio);
        }
    } else {
        add_draws(w, log_p, t->recon);
        if (ratios) {
            add_draws(w, ratios, t->ratio);
        }
    }
    if (w->rule->estimator == VB_IMPORTANCE) {
        add_weights(w, log_p, ratios, t);
        return;
    }
    double offsets = t->offsets, squares = t->squares;
    for (int64_t l = 0; l < w->n_draws; l++) {
        offsets += log_p[l] - t->first;
        squares += (log_p[l] - t->first) * (log_p[l] - t->first);
    }
    t->offsets = offsets;
    t->squares = squares;
}

/* Adds a row to any sums of mu, mu^2 and KL per latent. Returns its closed-form KL, which is 0
 * under a mixture prior, or infinity if a variance overflows. */
static double add_latents(const vb_network *net, const real *mu, const real *logvar,
                          double *restrict sums) {
    const int64_t m = net->m;
    double kl = 0;
    for (int64_t j = 0; j < m; j += LANES) {
        real terms[LANES];
        store(terms, net->components == 1 ? latent_kl(net, mu, logvar, j) : splat(0));
        for (int64_t k = 0; sums && k < smaller(LANES, m - j); k++) {
            sums[j + k] += mu[j + k];
            sums[m + j + k] += (double)mu[j + k] * mu[j + k];
            sums[2 * m + j + k] += terms[k];
        }
        bool overflows = any(WHERE(load_some(logvar + j, m - j) > (real)log(REAL_MAX)));
        kl += overflows ? INFINITY : lane_sum(load(terms));
    }
    return kl;
}

/* The points of replicate r, or for -1 of all of them, without a centre. */
INLINE int64_t points_of(const wave *w, int r) {
    int64_t unit = w->rule->noise == VB_CUBATURE ? 2 * w->net->m : 1;
    return r < 0 ? w->rule->n_samples - (unit > 1)
                 : unit * ceil_div(w->rule->n_samples / unit - r, w->rule->replicates);
}

/* The row's estimate without each replicate in turn. */
static void leave_each_out(const wave *w, const row_sums *t, double kl, double *without) {
    const int replicates = w->rule->replicates;
    double total = add_every(0, t->recon, 0, replicates, 1);
    total -= add_every(0, t->ratio, 0, replicates, 1);
    double centre = t->centre_recon - (w->ratio ? t->centre_ratio : kl);
    for (int r = 0; r < replicates; r++) {
        int64_t others = points_of(w, -1) - points_of(w, r);
        without[r] = w->rule->estimator == VB_IMPORTANCE
                         ? log_mean(pooled(t, replicates, r), others)
                         : centre + (total - t->recon[r] + t->ratio[r]) / (double)others;
    }
}

static void report_row(const wave *w, const vb_scores *out, int64_t row_in_wave, const row_sums *t,
                       double *totals) {
    const vb_rule *rule = w->rule;
    const int64_t m = w->net->m, row = w->first_row + row_in_wave;
    const bool weighted = rule->estimator == VB_IMPORTANCE;
    const double points = (double)points_of(w, -1), count = (double)rule->n_samples;
    row_facts facts = w->facts[row_in_wave];
    if (facts.flags & VB_MISSING) {
        facts.flags = isnan(w->mu[row * m]) ? VB_MISSING : facts.flags & ~VB_MISSING;
    }
    double value = NAN, recon = NAN, kl = NAN, ess = NAN, shape = NAN;
    if (!(facts.flags & (VB_MISSING | VB_OUTSIDE))) {
        double closed = add_latents(w->net, w->mu + row * m, w->logvar + row * m, totals);
        recon = t->centre_recon + add_every(0, t->recon, 0, rule->replicates, 1) / points;
        double ratio = t->centre_ratio + add_every(0, t->ratio, 0, rule->replicates, 1) / points;
        kl = w->ratio && closed != INFINITY ? ratio : closed;
        value = recon - kl;
        bool overflows = !isfinite(value);
        if (overflows) {
            facts.flags |= VB_OVERFLOW;
            kl = isfinite(kl) ? kl : INFINITY;
            value = recon = -INFINITY;
            ess = 0;
            shape = INFINITY;
        } else if (weighted) {
            log_sum all = pooled(t, rule->replicates, -1);
            value = log_mean(all, rule->n_samples);
            ess = all.sum * all.sum / all.squares;
            shape = pareto_k(t->largest);
        }
        for (int point = 0; point < t->points; point++) {
            totals[3 * m + point] += overflows ? -INFINITY : t->curve[point];
        }
    }
    out->value[row] = value;
    out->recon[row] = recon;
    out->kl[row] = kl;
    out->flags[row] = facts.flags;
    out->keys[row] = key_of(w, row_in_wave, facts);
    if (weighted) {
        out->ess[row] = ess;
        out->pareto_k[row] = shape;
    } else {
        out->spread[row] = (t->squares - t->offsets * t->offsets / count) / count;
    }
    if (rule->replicates > 1) {
        leave_each_out(w, t, kl, out->without + row * rule->replicates);
    }
}

#endif
