/* The estimators. A team shares the pairs of a wave, even those of one row. Each row then adds up
 * its draws in order, so its bits do not depend on how waves and blocks were cut. */
#ifndef VB_NEURAL_SCORE_H
#define VB_NEURAL_SCORE_H

#include "neural/blocks.h"
#include "neural/pairs.h"

enum { WAVE_PAIRS = 1 << 18, GROUP_PAIRS = 1 << 13, GROUP_ROWS = 256 };

/* One row's draws so far, by replicate. */
typedef struct {
    double recon[VB_MAX_REPLICATES], ratio[VB_MAX_REPLICATES];
    log_sum weights[VB_MAX_REPLICATES];
    int points;
    double curve[VB_MAX_CURVE];
} row_sums;

typedef struct {
    wave wave;
    const vb_scores *out;
    /* Sums over rows are taken in groups whose size only the number of draws decides. */
    int64_t group_rows, n_totals, partial_stride;
    double *partials;
    row_sums *unfinished; /* of a row that has more draws than a wave */
} score_job;

static log_sum pooled(const row_sums *t, int replicates) {
    log_sum all = NO_TERMS;
    for (int r = 0; r < replicates; r++) {
        merge_log_sum(&all, t->weights[r]);
    }
    return all;
}

INLINE double add_every(double sum, const double *terms, int64_t first, int64_t end, int step) {
    for (int64_t l = first; l < end; l += step) {
        sum += terms[l];
    }
    return sum;
}

static void fold_draws(const wave *w, int64_t row, row_sums *t) {
    const int replicates = w->rule->replicates, start = (int)(w->first_draw % replicates);
    if (w->first_draw == 0) {
        t->points = 0;
        for (int r = 0; r < replicates; r++) {
            t->recon[r] = t->ratio[r] = 0;
            t->weights[r] = NO_TERMS;
        }
    }
    const double *log_p = w->log_p + row * w->n_draws;
    const double *ratios = w->ratio ? w->ratio + row * w->n_draws : NULL;
    for (int r = 0; r < replicates; r++) {
        int first = r < start ? r + replicates - start : r - start;
        t->recon[r] = add_every(t->recon[r], log_p, first, w->n_draws, replicates);
        t->ratio[r] = add_every(t->ratio[r], ratios, first, ratios ? w->n_draws : 0, replicates);
    }
    int r = start;
    for (int64_t l = 0; w->rule->estimator == VB_IMPORTANCE && l < w->n_draws; l++) {
        add_log_term(&t->weights[r], log_p[l] - ratios[l]);
        r = r + 1 < replicates ? r + 1 : 0;
        int64_t seen = w->first_draw + l + 1;
        if ((seen & (seen - 1)) == 0 || seen == w->rule->n_samples) {
            t->curve[t->points++] = log_mean(pooled(t, replicates), seen);
        }
    }
}

/* Adds a row to the sums of mu, mu^2 and KL per latent. Returns its closed-form KL, which is 0
 * under a mixture prior, or infinity if a variance overflows. */
static double add_latents(const vb_network *net, const real *mu, const real *logvar,
                          double *restrict sums) {
    const int64_t m = net->m;
    double kl = 0;
    for (int64_t j = 0; j < m; j += LANES) {
        real terms[LANES];
        store(terms, net->components == 1 ? latent_kl(net, mu, logvar, j) : splat(0));
        for (int64_t k = 0; k < smaller(LANES, m - j); k++) {
            sums[j + k] += mu[j + k];
            sums[m + j + k] += (double)mu[j + k] * mu[j + k];
            sums[2 * m + j + k] += terms[k];
        }
        bool overflows = any(WHERE(load_some(logvar + j, m - j) > (real)log(REAL_MAX)));
        kl += overflows ? INFINITY : lane_sum(load(terms));
    }
    return kl;
}

static void report_row(const score_job *job, int64_t row_in_wave, const row_sums *t,
                       double *totals) {
    const wave *w = &job->wave;
    const vb_rule *rule = w->rule;
    const vb_scores *out = job->out;
    const int64_t m = w->net->m, row = w->first_row + row_in_wave, count = rule->n_samples;
    const real *mu = w->mu + row * m, *logvar = w->logvar + row * m;
    const bool weighted = rule->estimator == VB_IMPORTANCE;
    row_facts facts = w->facts[row_in_wave];
    double value = NAN, recon = NAN, kl = NAN, ess = NAN;
    if (!(facts.flags & (VB_MISSING | VB_OUTSIDE))) {
        double closed = add_latents(w->net, mu, logvar, totals);
        recon = add_every(0, t->recon, 0, rule->replicates, 1) / (double)count;
        double ratio = add_every(0, t->ratio, 0, rule->replicates, 1) / (double)count;
        kl = w->ratio && closed != INFINITY ? ratio : closed;
        value = weighted ? t->curve[t->points - 1] : recon - kl;
        bool overflows = !isfinite(recon - kl);
        if (overflows) {
            facts.flags |= VB_OVERFLOW;
            kl = isfinite(kl) ? kl : INFINITY;
            value = recon = -INFINITY;
            ess = 0;
        } else if (weighted) {
            log_sum all = pooled(t, rule->replicates);
            ess = all.sum * all.sum / all.squares;
        }
        double *curve = totals + 3 * m, *bucket = curve + VB_MAX_CURVE;
        for (int point = 0; point < t->points; point++) {
            curve[point] += overflows ? -INFINITY : t->curve[point];
        }
        bucket += row_key(facts, rule->seed) % VB_BUCKETS * (uint64_t)rule->replicates;
        for (int r = 0; r < rule->replicates; r++) {
            int64_t size = ceil_div(count - r, rule->replicates);
            bucket[r] += weighted ? log_mean(t->weights[r], size) - value
                                  : (t->recon[r] - t->ratio[r]) / (double)size - (recon - ratio);
        }
    }
    out->value[row] = value;
    out->recon[row] = recon;
    out->kl[row] = kl;
    out->flags[row] = facts.flags;
    if (weighted) {
        out->ess[row] = ess;
    }
}

static void fold_task(void *context, int64_t group, int thread) {
    (void)thread;
    const score_job *job = context;
    const wave *w = &job->wave;
    double *totals = job->partials + group * job->partial_stride;
    memset(totals, 0, (size_t)job->n_totals * sizeof *totals);
    int64_t first = group * job->group_rows, end = smaller(first + job->group_rows, w->rows);
    for (int64_t row = first; row < end; row++) {
        row_sums whole, *t = w->n_draws == w->rule->n_samples ? &whole : job->unfinished;
        fold_draws(w, row, t);
        if (w->first_draw + w->n_draws == w->rule->n_samples) {
            report_row(job, row, t, totals);
        }
    }
}

static void carve_wave(vb_arena *arena, score_job *job, int64_t rows, int64_t draws) {
    wave *w = &job->wave;
    bool closed_kl = w->rule->estimator == VB_ESTIMATOR_B;
    w->log_p = vb_carve(arena, rows, draws, sizeof(double));
    w->ratio = closed_kl ? NULL : vb_carve(arena, rows, draws, sizeof(double));
    w->facts = vb_carve(arena, rows, 1, sizeof(row_facts));
    job->partials =
        vb_carve(arena, ceil_div(rows, job->group_rows), job->partial_stride, sizeof(double));
    job->unfinished = vb_carve(arena, 1, 1, sizeof(row_sums));
}

static void run_wave(vb_team *team, score_job *job) {
    wave *w = &job->wave;
    int64_t groups = ceil_div(w->rows, job->group_rows);
    vb_run(team, ceil_div(w->rows * w->n_draws, w->block), pairs_task, w);
    if (vb_run(team, groups, fold_task, job)) {
        for (int64_t group = 0; group < groups; group++) {
            for (int64_t k = 0; k < job->n_totals; k++) {
                job->out->sums[k] += job->partials[group * job->partial_stride + k];
            }
        }
    }
}

static vb_status score(const vb_call *call, const vb_network *net, const vb_matrix *x,
                       const vb_proposal *proposal, const vb_rule *rule, const vb_scores *out) {
    const int64_t count = rule->n_samples;
    const program *decoder = &net->programs[VB_SCORE];
    double cost = decoder->cost + ELEMENT_COST * (double)(padded(net->m) * net->components);
    vb_team team = team_for_rows(call, (double)count * (double)x->rows, cost);
    score_job job = {.out = out};
    wave *w = &job.wave;
    *w = (wave){.net = net, .x = x, .mu = proposal->mu, .logvar = proposal->logvar, .rule = rule};
    job.group_rows = larger(1, smaller(GROUP_ROWS, GROUP_PAIRS / count));
    job.n_totals = 3 * net->m + VB_MAX_CURVE + VB_BUCKETS * rule->replicates;
    memset(out->sums, 0, (size_t)job.n_totals * sizeof *out->sums);
    job.partial_stride = job.n_totals + VB_CACHE_LINE / sizeof(double); /* no shared lines */

    int64_t capacity = larger(WAVE_PAIRS, team.size * GROUP_PAIRS);
    int64_t wave_draws = smaller(count, capacity);
    int64_t wave_rows = smaller(x->rows, capacity / wave_draws / job.group_rows * job.group_rows);
    int64_t cells = decoder->stride + 2 * net->m + net->d / count;
    w->block = block_rows(&team, wave_rows * wave_draws, cells, cost);
    w->helpers = helpers_for(&team, wave_rows * wave_draws);
    vb_arena shared = {0}, measured = {0};
    carve_wave(&shared, &job, wave_rows, wave_draws);
    if (!vb_reserve(&shared)) {
        return VB_NO_MEMORY;
    }
    carve_wave(&shared, &job, wave_rows, wave_draws);
    carve_pairs(&measured, w);
    w->scratch = vb_reserve_scratch(&team, measured);

    for (; w->first_row < x->rows && team.status == VB_OK; w->first_row += wave_rows) {
        w->rows = smaller(wave_rows, x->rows - w->first_row);
        for (w->first_draw = 0; w->first_draw < count; w->first_draw += wave_draws) {
            w->n_draws = smaller(wave_draws, count - w->first_draw);
            run_wave(&team, &job);
        }
    }
    vb_release(w->scratch.base);
    vb_release(shared.base);
    return team.status;
}

#endif
