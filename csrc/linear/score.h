/* Scores rows under a linear model: tasks, outputs, bad rows, and the ordered sum. */
#ifndef VB_LINEAR_SCORE_H
#define VB_LINEAR_SCORE_H

#include "linear/expanded.h"
#include "linear/residual.h"

enum { LINEAR_TASK_COST = 1 << 21, LINEAR_WAVE_SUMS = 1 << 16 };
/* Past this many factors, a task's blocks take each strip of them together, while it is in cache.
 */
enum { MOST_CACHED_FACTORS = 1 << 17 };
/* Below this many, a block is one chain of waits. Blocks that take each step together overlap. */
enum { FEWEST_WEIGHTS = 16 };

typedef struct {
    const vb_linear *plan;
    const vb_matrix *x;
    const vb_linear_rows *out;
    int64_t sum_rows;            /* behind each of the partials */
    int64_t task_rows, together; /* in rows and in blocks */
    int64_t first, end;          /* the rows of this wave */
    vb_linear_totals *partials;
    vb_scratch scratch;
} linear_job;

static bool all_finite(const double *cells, int64_t count) {
    for (int64_t j = 0; j < count; j++) {
        if (!isfinite(cells[j])) {
            return false;
        }
    }
    return true;
}

/* Any non-finite input makes a row's bound non-finite, so only such rows need this search. */
static bool has_missing_cell(const linear_job *job, const block *b, int64_t row) {
    int64_t d = b->plan->d, m = b->plan->m;
    for (int64_t column = 0; column < d; column += STRIP) {
        int64_t count = smaller(STRIP, d - column);
        if (!all_finite(read_cells(b->x, row, column, count, b->widened), count)) {
            return true;
        }
    }
    return !b->plan->encodes &&
           !(all_finite(job->out->mu + row * m, m) && all_finite(job->out->logvar + row * m, m));
}

/* Gives a row whose bound is not finite its outputs, and its terms of the sums. */
static void mend_row(const linear_job *job, block *b, int lane) {
    const vb_linear_rows *out = job->out;
    int64_t m = b->plan->m, row = b->first + lane;
    if (has_missing_cell(job, b, row)) {
        for (int64_t j = 0; j < m; j++) {
            out->mu[row * m + j] = out->logvar[row * m + j] = NAN;
        }
        out->elbo[row] = out->kl[row] = out->recon[row] = NAN;
        b->kl[lane] = b->sampled[lane] = b->analytic[lane] = 0;
        out->flags[row] = VB_MISSING;
    } else {
        out->kl[row] = b->kl[lane] = isnan(b->kl[lane]) ? INFINITY : b->kl[lane];
        out->elbo[row] = out->recon[row] = b->sampled[lane] = b->analytic[lane] = -INFINITY;
        out->flags[row] = VB_OVERFLOW;
    }
}

/* Writes the block's outputs and adds it to the totals. */
static void finish_block(const linear_job *job, block *b, vb_linear_totals *totals) {
    const vb_linear *plan = b->plan;
    const vb_linear_rows out = *job->out;
    const int64_t m = plan->m, first = b->first, rows = b->rows;
    memset(out.flags + first, 0, (size_t)rows);
    vec kl_sum = splat(0), recon_sum = splat(0), analytic_sum = splat(0);
    for (int lane = 0; lane < rows; lane += LANES) {
        int64_t count = smaller(LANES, rows - lane);
        if (plan->encodes) {
            out_of_lanes(b->heads[0] + lane, m, count, out.mu + (first + lane) * m);
            out_of_lanes(b->heads[m] + lane, m, count, out.logvar + (first + lane) * m);
        }
        vec kl = load(b->kl + lane), recon = plan->constant + plan->gain * load(b->sampled + lane);
        vec analytic = plan->constant + plan->gain * load(b->analytic + lane);
        store(b->sampled + lane, recon);
        store(b->analytic + lane, analytic);
        store_some(out.elbo + first + lane, recon - kl, count);
        store_some(out.kl + first + lane, kl, count);
        store_some(out.recon + first + lane, recon, count);
        bits bad = ~(is_finite(recon - kl) & is_finite(analytic));
        for (int i = 0; any(bad) && i < count; i++) {
            if (bad[i]) {
                mend_row(job, b, lane + i);
            }
        }
        kl_sum += keep_first(load(b->kl + lane), count, 0);
        recon_sum += keep_first(load(b->sampled + lane), count, 0);
        analytic_sum += keep_first(load(b->analytic + lane), count, 0);
    }
    totals->kl += lane_sum(kl_sum);
    totals->recon += lane_sum(recon_sum);
    totals->analytic += lane_sum(analytic_sum);
}

static void load_posterior(const double *given, const block *b, lanes *to) {
    int64_t m = b->plan->m, cell = sizeof(double);
    gather_columns(b, &(vb_matrix){(const char *)given, VB_F64, b->x->rows, m, m * cell, cell}, 0,
                   m, to);
}

/* The next block's rows, if they are contiguous, to be fetched during the `steps` of this one's
 * products. If those are too few, the first are fetched at once. */
static lookahead next_rows(const block *b, int64_t steps) {
    enum { MOST_AT_ONCE = 8192, MOST_AHEAD = 1 << 18 };
    const vb_matrix *x = b->x;
    int64_t bytes = x->row_stride == x->columns * x->column_stride ? b->rows * x->row_stride : 0;
    bytes = bytes > 0 && bytes <= MOST_AHEAD ? bytes : 0;
    uintptr_t next = (uintptr_t)x->data + (uintptr_t)(b->first * x->row_stride + bytes);
    lookahead ahead = look_ahead(next, bytes, 1, steps);
    int64_t excess = bytes - (int64_t)ahead.step * steps;
    for (int64_t done = 0; done < smaller(excess, MOST_AT_ONCE); done += VB_CACHE_LINE) {
        __builtin_prefetch((const void *)ahead.next, 0, 2);
        ahead.next += VB_CACHE_LINE;
    }
    return ahead;
}

static void reconstruct_block(block *b, lookahead ahead) {
    lanes sampled, analytic;
    bits sound[TILE_VECTORS];
    if (!b->plan->gram || !expand_block(b, sampled, analytic, sound)) {
        decode_block(b, ahead);
    }
    for (int lane = 0; b->plan->gram && lane < PANEL; lane += LANES) {
        const bits own = sound[lane / LANES];
        store(b->sampled + lane, choose(own, load(sampled + lane), load(b->sampled + lane)));
        store(b->analytic + lane, choose(own, load(analytic + lane), load(b->analytic + lane)));
    }
}

static void carve_blocks(vb_arena *arena, const linear_job *job, block blocks[MOST_BLOCKS]) {
    for (block *b = blocks; b < blocks + job->together; b++) {
        b->plan = job->plan;
        b->x = job->x;
        carve_block(arena, b);
    }
}

static void linear_task(void *context, int64_t task, int thread) {
    const linear_job *job = context;
    const vb_linear *plan = job->plan;
    block blocks[MOST_BLOCKS];
    vb_arena arena = vb_scratch_of(job->scratch, thread);
    carve_blocks(&arena, job, blocks);
    int64_t steps = plan->gram ? ceil_div(plan->n_factors, TILE_ROWS) * plan->d
                               : (2 * plan->encodes + 2) * plan->d * plan->m / TILE_ROWS;
    int64_t first = job->first + task * job->task_rows;
    for (const int64_t end = smaller(first + job->task_rows, job->end); first < end;) {
        block *stop = blocks;
        for (; stop < blocks + job->together && first < end; stop++, first += PANEL) {
            stop->first = first;
            stop->rows = smaller(PANEL, end - first);
        }
        lookahead ahead = next_rows(stop - 1, steps);
        int64_t depth = 0;
        for (int64_t column = 0; plan->n_factors && column < plan->d; column += STRIP) {
            depth += project_strip(blocks, stop - blocks, column, &ahead);
        }
        /* The next rows are likely to have as many zero columns. */
        steps = plan->gram ? ceil_div(plan->n_factors, TILE_ROWS) * depth : steps;
        for (block *b = blocks; b < stop; b++) {
            if (!plan->encodes) {
                load_posterior(job->out->mu, b, b->heads);
                load_posterior(job->out->logvar, b, b->heads + plan->m);
            }
            spread_block(b);
        }
        for (block *b = blocks; b < stop; b++) {
            reconstruct_block(b, ahead);
        }
        for (block *b = blocks; b < stop; b++) {
            finish_block(job, b,
                         &job->partials[(b->first - job->first) >>
                                        __builtin_ctzll((uint64_t)job->sum_rows)]);
        }
    }
}

static vb_status score_linear(const vb_call *call, const vb_linear *plan, const vb_matrix *x,
                              const vb_linear_rows *out, vb_linear_totals *running) {
    double d = (double)plan->d, m = (double)plan->m;
    double row_cost = (4 * d * (double)plan->n_centres + m / 2 + FUNCTION_COST) * (m + 2);
    vb_team team = vb_team_for(call, 2 * row_cost * (double)x->rows, VB_KEEP_DENORMALS);
    /* A power of two fixed by the model, so that the sums have one order on any team. */
    linear_job job = {.plan = plan, .x = x, .out = out, .sum_rows = PANEL, .together = 1};
    while (2 * (double)job.sum_rows * row_cost <= LINEAR_TASK_COST) {
        job.sum_rows *= 2;
    }
    if (plan->n_factors * plan->d > MOST_CACHED_FACTORS || plan->d * plan->m < FEWEST_WEIGHTS) {
        const int64_t each = ceil_div(x->rows, PANEL * team.size);
        job.together = ceil_div(each, ceil_div(each, MOST_BLOCKS));
    }
    job.task_rows = ceil_div(job.together * PANEL, job.sum_rows) * job.sum_rows;
    const int64_t wave = smaller(x->rows, LINEAR_WAVE_SUMS * job.sum_rows);
    vb_arena measured = {0}, partials = {0};
    carve_blocks(&measured, &job, (block[MOST_BLOCKS]){{0}});
    vb_carve(&partials, 1, ceil_div(wave, job.sum_rows), sizeof *job.partials);
    if (!vb_reserve(&partials)) {
        return VB_NO_MEMORY;
    }
    job.partials = (vb_linear_totals *)partials.base;
    job.scratch = vb_reserve_scratch(&team, measured);
    for (; job.first < x->rows; job.first += wave) {
        job.end = smaller(job.first + wave, x->rows);
        const int64_t count = ceil_div(job.end - job.first, job.sum_rows);
        memset(job.partials, 0, (size_t)count * sizeof *job.partials);
        if (!vb_run(&team, ceil_div(job.end - job.first, job.task_rows), linear_task, &job)) {
            break;
        }
        for (const vb_linear_totals *part = job.partials; part < job.partials + count; part++) {
            running->kl += part->kl;
            running->recon += part->recon;
            running->analytic += part->analytic;
        }
    }
    vb_release(job.scratch.base);
    vb_release(partials.base);
    return team.status;
}

#endif
