/* The estimators. A team shares the pairs of a wave, even those of one row. Each row then adds up
 * its draws in order, so its bits do not depend on how waves and blocks were cut. */
#ifndef VB_NEURAL_SCORE_H
#define VB_NEURAL_SCORE_H

#include "neural/blocks.h"
#include "neural/sums.h"

#include <stdatomic.h>

enum { WAVE_PAIRS = 1 << 18, GROUP_PAIRS = SPAN, GROUP_ROWS = 256 };
enum { FEWEST_OFFSETS = 20 }; /* draws of a row, for which integers repay its centre */
enum { LINE_DOUBLES = VB_CACHE_LINE / sizeof(double) }; /* keeps two threads off one line */

typedef struct {
    wave wave;
    const vb_scores *out;
    /* Sums over rows are taken in groups whose size only the number of draws decides. */
    int64_t group_rows, n_totals, partial_stride;
    double *partials;
    row_sums *unfinished; /* of a row that has more draws than a wave */
    double *heaps;        /* of the largest weights: one for each thread, or for that row */
    int64_t heap_size, n_heaps;
    atomic_bool marked; /* whether any pair is to be done again */
} score_job;

static void doubt_task(void *context, int64_t group, int thread) {
    (void)thread;
    score_job *job = context;
    const wave *w = &job->wave;
    int64_t first = group * job->group_rows, end = smaller(first + job->group_rows, w->rows);
    for (int64_t row = first; row < end; row++) {
        const int64_t at = (w->first_row + row) * w->net->m;
        const double kl = w->ratio ? 0 : add_latents(w->net, w->mu + at, w->logvar + at, NULL);
        if (mark_doubtful(w, row, kl)) {
            atomic_store(&job->marked, true);
        }
    }
}

static void fold_task(void *context, int64_t group, int thread) {
    const score_job *job = context;
    const wave *w = &job->wave;
    double *totals = job->partials + group * job->partial_stride;
    memset(totals, 0, (size_t)job->n_totals * sizeof *totals);
    int64_t first = group * job->group_rows, end = smaller(first + job->group_rows, w->rows);
    for (int64_t row = first; row < end; row++) {
        row_sums whole, *t = w->n_draws == w->rule->n_samples ? &whole : job->unfinished;
        double *heap = job->heaps + thread % job->n_heaps * (job->heap_size + LINE_DOUBLES);
        t->largest = (largest){heap, job->heap_size};
        fold_draws(w, row, t);
        if (w->first_draw + w->n_draws == w->rule->n_samples) {
            report_row(w, job->out, row, t, totals);
        }
    }
}

static void carve_wave(vb_arena *arena, score_job *job, int64_t rows, int64_t draws) {
    wave *w = &job->wave;
    bool closed_kl = w->rule->estimator == VB_ESTIMATOR_B;
    w->log_p = vb_carve(arena, rows, draws, sizeof(double));
    w->ratio = closed_kl ? NULL : vb_carve(arena, rows, draws, sizeof(double));
    w->weights = w->rule->noise == VB_CUBATURE ? vb_carve(arena, rows, draws, sizeof(real)) : NULL;
    w->doubts = vb_carve(arena, w->centres ? rows : 0, draws, sizeof(doubt));
    w->facts = vb_carve(arena, rows, 1, sizeof(row_facts));
    job->partials =
        vb_carve(arena, ceil_div(rows, job->group_rows), job->partial_stride, sizeof(double));
    job->unfinished = vb_carve(arena, 1, 1, sizeof(row_sums));
    job->heaps = vb_carve(arena, job->n_heaps, job->heap_size + LINE_DOUBLES, sizeof(double));
}

static void run_wave(vb_team *team, score_job *job) {
    wave *w = &job->wave;
    int64_t groups = ceil_div(w->rows, job->group_rows);
    const int64_t blocks = ceil_div(w->rows * w->n_draws, w->block);
    vb_run(team, blocks, pairs_task, w);
    if (HAS_INTEGERS && w->centres && vb_run(team, groups, doubt_task, job) &&
        atomic_exchange(&job->marked, false)) {
        vb_run(team, blocks, redo_task, w);
    }
    if (vb_run(team, groups, fold_task, job)) {
        for (int64_t group = 0; group < groups; group++) {
            for (int64_t k = 0; k < job->n_totals; k++) {
                job->out->sums[k] += job->partials[group * job->partial_stride + k];
            }
        }
    }
}

/* Enough to fill tiles and to serve several blocks, within a thread's share of rows and memory. */
static int64_t centres_to_keep(const wave *w, const vb_team *team) {
    const int64_t stride = w->net->programs[VB_DECODE_KEPT].stride, needed = rows_in_block(w);
    const int64_t room = MOST_SCRATCH / 2 / (3 * stride * (int64_t)sizeof(real));
    const int64_t share = ceil_div(w->x->rows, team->size);
    return larger(smaller(needed, w->x->rows), smaller(smaller(needed * TILE_ROWS, room), share));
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
    w->seeds = proposal->seeds;
    w->mixture = proposal->mixture ? first_mixture(proposal->mixture, net->m) : (mixture){0};
    job.group_rows = larger(1, smaller(GROUP_ROWS, GROUP_PAIRS / count));
    job.n_totals = 3 * net->m + VB_MAX_CURVE;
    memset(out->sums, 0, (size_t)job.n_totals * sizeof *out->sums);
    job.partial_stride = job.n_totals + LINE_DOUBLES;

    int64_t capacity = larger(WAVE_PAIRS, team.size * GROUP_PAIRS);
    int64_t wave_draws = smaller(count, capacity);
    int64_t wave_rows = smaller(x->rows, capacity / wave_draws / job.group_rows * job.group_rows);
    job.heap_size = rule->estimator == VB_IMPORTANCE ? kept_weights(count) : 0;
    job.n_heaps = wave_draws < count ? 1 : team.size;
    int64_t cells = decoder->stride + 2 * net->m + net->row_cells / count;
    w->block = block_rows(net, &team, wave_rows * wave_draws, cells, cost);
    w->helpers = helpers_for(&team, wave_rows * wave_draws, w->block);
    w->centres = decoder->rounds && count >= FEWEST_OFFSETS ? centres_to_keep(w, &team) : 0;
    vb_arena shared = {0}, measured = {0};
    carve_wave(&shared, &job, wave_rows, wave_draws);
    if (!vb_reserve(&shared)) {
        return VB_NO_MEMORY;
    }
    carve_wave(&shared, &job, wave_rows, wave_draws);
    carve_pairs(&measured, w);
    w->scratch = vb_reserve_scratch(&team, measured);
    for (int thread = 0; team.status == VB_OK && thread < team.size; thread++) {
        vb_arena arena = vb_scratch_of(w->scratch, thread);
        const pair_block b = carve_pairs(&arena, w);
        if (w->weights) {
            *b.frames.key = 0;
        }
        if (w->centres) {
            b.centres.held[0] = b.centres.held[1] = 0;
        }
    }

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
