/* The encoder and the decoder on their own, and the decoder's gradient in z. */
#ifndef VB_NEURAL_CODERS_H
#define VB_NEURAL_CODERS_H

#include "neural/blocks.h"
#include "neural/input.h"
#include "neural/program.h"

/* Blocks of independent rows through one program, each thread on a tape of its own. */
typedef struct {
    const vb_network *net;
    const program *program;
    int64_t rows;
    const vb_matrix *x;
    const real *z;
    real *results; /* a matrix for each of the program's outputs, or the gradient in z */
    double *log_p; /* NULL unless the program also runs backwards */
    int64_t chains, block;
    bool marginal; /* whether a row with a missing cell is encoded */
    vb_team *helpers;
    vb_scratch scratch;
} coder_job;

typedef struct {
    tape tape;
    real *x;       /* one row */
    bool *missing; /* for each row */
    int64_t first;
} coder_block;

static coder_block carve_coder(vb_arena *arena, const coder_job *job, int64_t task) {
    coder_block b = {.first = task * job->block};
    b.tape = carve_tape(arena, job->program->stride, job->block, job->log_p);
    b.tape.rows = smaller(job->block, job->rows - b.first);
    b.tape.helpers = job->helpers;
    b.x = vb_carve(arena, 1, job->net->row_cells, sizeof(real));
    b.missing = vb_carve(arena, 1, job->block, sizeof(bool));
    return b;
}

static vb_status run_coder(const vb_call *call, coder_job *job, vb_task *task) {
    int passes = job->log_p ? 2 : 1;
    double cost = passes * job->program->cost;
    vb_team team = team_for_rows(call, (double)job->rows, cost);
    int64_t cells = (2 * passes - 1) * job->program->stride;
    job->block = block_rows(job->net, &team, job->rows, cells, cost);
    job->helpers = helpers_for(&team, job->rows, job->block);
    vb_arena measured = {0};
    carve_coder(&measured, job, 0);
    job->scratch = vb_reserve_scratch(&team, measured);
    vb_run(&team, ceil_div(job->rows, job->block), task, job);
    vb_release(job->scratch.base);
    return team.status;
}

static void copy_outputs(const coder_job *job, coder_block b) {
    real *matrix = job->results;
    for (const vb_stage *s = job->program->outputs; s < job->program->end; s++) {
        copy_rows(matrix + b.first * s->width, s->width, b.tape.value + s->column, b.tape.stride,
                  b.tape.rows, s->width);
        matrix += job->rows * s->width;
    }
}

static void encode_task(void *context, int64_t task, int thread) {
    const coder_job *job = context;
    vb_arena arena = vb_scratch_of(job->scratch, thread);
    coder_block b = carve_coder(&arena, job, task);
    for (int64_t i = 0; i < b.tape.rows; i++) {
        real *x = b.tape.value + i * b.tape.stride;
        b.missing[i] = load_row(job->net, job->x, b.first + i, false, x).flags && !job->marginal;
        hide_gaps(job->net, x);
    }
    forward(job->net, job->program, b.tape);
    copy_outputs(job, b);
    for (int64_t i = 0, m = job->net->m; i < b.tape.rows; i++) {
        real *mu = job->results + (b.first + i) * m, *logvar = mu + job->rows * m;
        for (int64_t j = 0; b.missing[i] && j < m; j++) {
            mu[j] = logvar[j] = NAN;
        }
    }
}

static vb_status encode(const vb_call *call, const vb_network *net, const vb_matrix *x,
                        bool marginal, void *outputs) {
    coder_job job = {net, &net->programs[VB_ENCODE], x->rows,
                     x,   .results = outputs,        .marginal = marginal};
    return run_coder(call, &job, encode_task);
}

static void decode_task(void *context, int64_t task, int thread) {
    const coder_job *job = context;
    vb_arena arena = vb_scratch_of(job->scratch, thread);
    coder_block b = carve_coder(&arena, job, task);
    const int64_t m = job->net->m, width = m + job->net->context;
    const real *z = job->z + b.first * width;
    load_latents(b.tape, z, m, width);
    copy_rows(b.tape.value + padded(m), b.tape.stride, z + m, width, b.tape.rows, width - m);
    forward(job->net, job->program, b.tape);
    copy_outputs(job, b);
}

static vb_status decode(const vb_call *call, const vb_network *net, const void *z, int64_t n,
                        void *outputs) {
    coder_job job = {net, &net->programs[VB_DECODE], n, .z = z, .results = outputs};
    return run_coder(call, &job, decode_task);
}

/* Loads the x of the block's row i, unless row i - 1 has the same. */
static const real *chain_row(const coder_job *job, coder_block b, int64_t i) {
    if (i == 0 || (b.first + i) % job->chains == 0) {
        load_row(job->net, job->x, (b.first + i) / job->chains, false, b.x);
    }
    return b.x;
}

static void latent_gradient_task(void *context, int64_t task, int thread) {
    const coder_job *job = context;
    vb_arena arena = vb_scratch_of(job->scratch, thread);
    coder_block b = carve_coder(&arena, job, task);
    const int64_t m = job->net->m;
    load_latents(b.tape, job->z + b.first * m, m, m);
    for (int64_t i = 0; job->net->context && i < b.tape.rows; i++) {
        load_context(job->net, chain_row(job, b, i), b.tape, i, 1);
    }
    forward(job->net, job->program, b.tape);
    for (int64_t i = 0; i < b.tape.rows; i++) {
        job->log_p[b.first + i] = likelihood_gradient(job->net, chain_row(job, b, i), b.tape, i);
    }
    backward(job->net, job->program, b.tape);
    copy_rows(job->results + b.first * m, m, b.tape.delta, b.tape.stride, b.tape.rows, m);
}

static vb_status latent_gradient(const vb_call *call, const vb_network *net, const vb_matrix *x,
                                 const void *z, int64_t chains, double *log_p, void *gradient) {
    const program *p = &net->programs[VB_DECODE_KEPT];
    coder_job job = {net, p, x->rows * chains, x, z, gradient, log_p, .chains = chains};
    return run_coder(call, &job, latent_gradient_task);
}

#endif
