/* The encoder and the decoder on their own, and the decoder's gradient in z. */
#ifndef VB_NEURAL_CODERS_H
#define VB_NEURAL_CODERS_H

#include "neural/blocks.h"
#include "neural/input.h"
#include "neural/likelihood.h"
#include "neural/parameters.h"

/* Blocks of independent rows through one stack, each thread on a tape of its own. */
typedef struct {
    const vb_network *net;
    const stack *stack;
    bool backward;
    int64_t rows;
    const vb_matrix *x;
    const real *z;
    int64_t chains;
    real *mean, *logvar, *d_z;
    double *log_p;
    int64_t block;
    vb_team *helpers;
    vb_scratch scratch;
} coder_job;

typedef struct {
    tape tape;
    real *x; /* one row */
    int64_t first;
} coder_block;

static coder_block carve_coder(vb_arena *arena, const coder_job *job, int64_t task) {
    coder_block b = {.first = task * job->block};
    b.tape = carve_tape(arena, job->stack->stride, job->block, job->backward);
    b.tape.rows = smaller(job->block, job->rows - b.first);
    b.tape.helpers = job->helpers;
    b.x = vb_carve(arena, 1, padded(job->net->d), sizeof(real));
    return b;
}

static vb_status run_coder(const vb_call *call, coder_job *job, vb_task *task) {
    int passes = job->backward ? 2 : 1;
    double cost = passes * job->stack->cost;
    vb_team team = team_for_rows(call, (double)job->rows, cost);
    job->helpers = helpers_for(&team, job->rows);
    job->block = block_rows(&team, job->rows, passes * job->stack->stride, cost);
    vb_arena measured = {0};
    carve_coder(&measured, job, 0);
    job->scratch = vb_reserve_scratch(&team, measured);
    vb_run(&team, ceil_div(job->rows, job->block), task, job);
    vb_release(job->scratch.base);
    return team.status;
}

static void copy_heads(const coder_job *job, coder_block b) {
    const layer *mean = mean_head(job->stack), *scale = scale_head(job->stack);
    int64_t width = mean->weights.columns, stride = b.tape.stride, rows = b.tape.rows;
    copy_rows(job->mean + b.first * width, width, b.tape.value + mean->column, stride, rows, width);
    if (job->logvar) {
        const real *from = scale ? b.tape.value + scale->column : job->net->fixed_logvar;
        copy_rows(job->logvar + b.first * width, width, from, scale ? stride : 0, rows, width);
    }
}

static void encode_task(void *context, int64_t task, int thread) {
    const coder_job *job = context;
    vb_arena arena = vb_scratch_of(job->scratch, thread);
    coder_block b = carve_coder(&arena, job, task);
    bool missing[BLOCK_ROWS];
    for (int64_t i = 0; i < b.tape.rows; i++) {
        missing[i] =
            load_row(job->net, job->x, b.first + i, false, b.tape.value + i * b.tape.stride).flags;
    }
    forward(job->stack, b.tape);
    copy_heads(job, b);
    for (int64_t i = 0, m = job->net->m; i < b.tape.rows; i++) {
        for (int64_t j = 0; missing[i] && j < m; j++) {
            job->mean[(b.first + i) * m + j] = job->logvar[(b.first + i) * m + j] = NAN;
        }
    }
}

static vb_status encode(const vb_call *call, const vb_network *net, const vb_matrix *x, void *mu,
                        void *logvar) {
    coder_job job = {
        .net = net, .stack = &net->encoder, .rows = x->rows, .x = x, .mean = mu, .logvar = logvar};
    return run_coder(call, &job, encode_task);
}

static coder_block decode_latents(const coder_job *job, int64_t task, int thread) {
    vb_arena arena = vb_scratch_of(job->scratch, thread);
    coder_block b = carve_coder(&arena, job, task);
    int64_t m = job->net->m;
    copy_rows(b.tape.value, b.tape.stride, job->z + b.first * m, m, b.tape.rows, m);
    forward(job->stack, b.tape);
    return b;
}

static void decode_task(void *context, int64_t task, int thread) {
    copy_heads(context, decode_latents(context, task, thread));
}

static vb_status decode(const vb_call *call, const vb_network *net, const void *z, int64_t n,
                        void *mean, void *logvar) {
    coder_job job = {
        .net = net, .stack = &net->decoder, .rows = n, .z = z, .mean = mean, .logvar = logvar};
    return run_coder(call, &job, decode_task);
}

static void latent_gradient_task(void *context, int64_t task, int thread) {
    const coder_job *job = context;
    coder_block b = decode_latents(job, task, thread);
    for (int64_t i = 0; i < b.tape.rows; i++) {
        if (i == 0 || (b.first + i) % job->chains == 0) {
            load_row(job->net, job->x, (b.first + i) / job->chains, false, b.x);
        }
        job->log_p[b.first + i] = likelihood_gradient(job->net, b.x, b.tape, i);
    }
    backward(job->stack, b.tape);
    int64_t m = job->net->m;
    copy_rows(job->d_z + b.first * m, m, b.tape.delta, b.tape.stride, b.tape.rows, m);
}

static vb_status latent_gradient(const vb_call *call, const vb_network *net, const vb_matrix *x,
                                 const void *z, int64_t chains, double *log_p, void *gradient) {
    coder_job job = {.net = net,
                     .stack = &net->decoder,
                     .backward = true,
                     .rows = x->rows * chains,
                     .x = x,
                     .z = z,
                     .chains = chains,
                     .d_z = gradient,
                     .log_p = log_p};
    return run_coder(call, &job, latent_gradient_task);
}

#endif
