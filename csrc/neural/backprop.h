/* The first half of a gradient: each row's objective, and the delta of every stage for it. Rows
 * are independent here, so any split among threads gives the same bits. */
#ifndef VB_NEURAL_BACKPROP_H
#define VB_NEURAL_BACKPROP_H

#include "neural/input.h"
#include "neural/program.h"
#include "neural/proposal.h"
#include "neural/rule.h"

/* A minibatch and its tapes. The decoder's tape has a row for each draw of each row. */
typedef struct {
    const vb_network *net;
    const vb_matrix *x;
    vb_objective objective;
    int64_t first, rows;         /* positions in the epoch's order */
    const vb_schedule *schedule; /* NULL to take the rows in order */
    uint64_t shuffle_seed;
    int64_t epoch;
    tape encoder, decoder; /* the encoder's holds x even where there is no encoder */
    double *values;        /* the objective of each row */
    double *reported;      /* the same, but the true ELBO for any form of the bound */
    int64_t block;
    vb_scratch scratch;
} batch;

/* The rows of one task. */
typedef struct {
    const batch *batch;
    int64_t first, draws;
    tape encoder, decoder;
    int64_t *rows; /* of x, and as many again for the shuffle */
    real *eps;
    real *with_gaps; /* the loaded rows that have any, since the encoder's tape hides them */
    uint32_t *words, *latest;
    double *log_w;
    real *shares; /* of each draw in the gradient */
} batch_block;

static int64_t draws_per_row(const vb_objective *objective) {
    return objective->kind == VB_BOUND ? objective->rule.n_samples : 1;
}

static void carve_batch_block(vb_arena *arena, batch_block *p) {
    const batch *b = p->batch;
    int64_t m = b->net->m, pairs = b->block * draws_per_row(&b->objective);
    p->rows = vb_carve(arena, 2, b->block, sizeof(int64_t));
    p->with_gaps = vb_carve(arena, b->block, b->net->row_cells, sizeof(real));
    p->eps = vb_carve(arena, 1, padded(pairs * m), sizeof(real));
    p->words = vb_carve(arena, 1, pairs * m + LANES, sizeof(uint32_t));
    p->latest = vb_carve(arena, b->objective.rule.replicates, padded(m), sizeof(uint32_t));
    p->log_w = vb_carve(arena, 1, pairs, sizeof(double));
    p->shares = vb_carve(arena, 1, pairs, sizeof(real));
}

static double row_weight(const batch_block *p, int64_t row) {
    const batch *b = p->batch;
    return b->objective.weights ? b->objective.weights[p->first + row] : 1;
}

/* Where a training row lies in x, between the held-out rows. */
static int64_t past_gaps(const vb_schedule *schedule, int64_t row) {
    int64_t low = 0, high = schedule->n_gaps;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        bool before = schedule->gaps[middle] <= row;
        low = before ? middle + 1 : low;
        high = before ? high : middle;
    }
    return row + low;
}

static void gather(const batch_block *p) {
    const batch *b = p->batch;
    const vb_objective *objective = &b->objective;
    const int64_t m = b->net->m;
    for (int64_t i = 0; i < p->encoder.rows; i++) {
        p->rows[i] = b->first + p->first + i;
    }
    if (b->schedule) {
        shuffle(p->rows, p->encoder.rows, b->x->rows - b->schedule->n_gaps, b->shuffle_seed,
                b->epoch, p->rows + b->block);
    }
    for (int64_t i = 0; i < p->encoder.rows; i++) {
        p->rows[i] = b->schedule ? past_gaps(b->schedule, p->rows[i]) : p->rows[i];
    }
    enum { ROWS_AHEAD = 4 }; /* A CPU drops the fetches that it has no room to track. */
    for (int64_t i = 0, fetched = 0; i < p->encoder.rows; i++) {
        for (; fetched < smaller(i + ROWS_AHEAD, p->encoder.rows); fetched++) {
            prefetch_row(b->x, p->rows[fetched]);
        }
        real *x = p->encoder.value + i * p->encoder.stride;
        uint64_t key = row_key(load_row(b->net, b->x, p->rows[i], true, x), objective->rule.seed);
        if (objective->binarize) {
            binarize(x, b->net->d, key);
        }
        if (has_gaps(b->net, x)) {
            copy_rows(p->with_gaps + i * b->net->row_cells, 0, x, 0, 1, b->net->row_cells - LANES);
            hide_gaps(b->net, x);
        }
        load_context(b->net, x, p->decoder, i * p->draws, p->draws);
        if (objective->kind == VB_BOUND) {
            draw_words(b->net, &objective->rule, m, key, 0, p->draws, p->latest,
                       p->words + i * p->draws * m);
        }
    }
}

/* A loaded row as the likelihood takes it. */
static const real *observed_row(const batch_block *p, int64_t row) {
    const real *x = p->encoder.value + row * p->encoder.stride;
    return has_gaps(p->batch->net, x) ? p->with_gaps + row * p->batch->net->row_cells : x;
}

/* Multiplies the deltas of a program's outputs, in one row of its tape. */
static void weigh_outputs(const program *program, tape t, int64_t row, real weight) {
    for (const vb_stage *s = program->outputs; weight != 1 && s < program->end; s++) {
        real *delta = t.delta + row * t.stride + s->column;
        for (int64_t j = 0, width = s->width; j < width; j += LANES) {
            store(delta + j, load(delta + j) * weight);
        }
    }
}

/* A row's posterior on the encoder's tape, with room for the gradients in it. */
typedef struct {
    const real *mu, *logvar;
    real *d_mu, *d_logvar;
} posterior;

static posterior posterior_of(const batch_block *p, int64_t row) {
    const vb_stage *outputs = p->batch->net->programs[VB_ENCODE_KEPT].outputs;
    int64_t mu = row * p->encoder.stride + outputs[0].column;
    int64_t logvar = row * p->encoder.stride + outputs[1].column;
    const tape *t = &p->encoder;
    return (posterior){t->value + mu, t->value + logvar, t->delta + mu, t->delta + logvar};
}

/* One row's bound from its decoded draws, and each draw's share of the gradient. */
static void weigh_draws(const batch_block *p, int64_t row) {
    const batch *b = p->batch;
    const vb_network *net = b->net;
    const vb_estimator estimator = b->objective.rule.estimator;
    const int64_t first = row * p->draws;
    const posterior q = posterior_of(p, row);
    double kl = 0, elbo = 0, sum = 0;
    for (int64_t j = 0; estimator == VB_ESTIMATOR_B && j < net->m; j += LANES) {
        kl += lane_sum(latent_kl(net, q.mu, q.logvar, j));
    }
    log_sum weights = NO_TERMS;
    const real *x = observed_row(p, row);
    for (int64_t i = first; i < first + p->draws; i++) {
        double log_p = likelihood_gradient(net, x, p->decoder, i);
        if (estimator != VB_ESTIMATOR_B) {
            const real *z = p->decoder.value + i * p->decoder.stride;
            kl = log_ratio(net, q.logvar, p->eps + i * net->m, z);
        }
        elbo += log_p - kl;
        sum += p->log_w[i] = log_p - b->objective.kl_weight * kl;
        if (estimator == VB_IMPORTANCE) {
            add_log_term(&weights, p->log_w[i]);
        }
    }
    double count = (double)p->draws;
    double value = estimator == VB_IMPORTANCE ? log_mean(weights, p->draws) : sum / count;
    b->values[p->first + row] = value;
    b->reported[p->first + row] = elbo / count;
    for (int64_t i = first; i < first + p->draws; i++) {
        double share = estimator == VB_IMPORTANCE ? exp(p->log_w[i] - value) : 1;
        p->shares[i] = (real)(row_weight(p, row) * share / count);
        weigh_outputs(&net->programs[VB_DECODE_KEPT], p->decoder, i, p->shares[i]);
    }
}

/* From the gradients in a row's draws to those in its mu and logvar, with the KL's own part. */
static void through_draws(const batch_block *p, int64_t row) {
    const vb_network *net = p->batch->net;
    const vb_objective *objective = &p->batch->objective;
    const bool closed_kl = objective->rule.estimator == VB_ESTIMATOR_B;
    const int64_t m = net->m, first = row * p->draws, stride = p->decoder.stride;
    const posterior q = posterior_of(p, row);
    for (int64_t i = first; !closed_kl && i < first + p->draws; i++) {
        add_prior_gradient(net, p->decoder.value + i * stride, objective->kl_weight * p->shares[i],
                           p->decoder.delta + i * stride);
    }
    const real kl_weight = (real)(objective->kl_weight * row_weight(p, row));
    for (int64_t j = 0; j < m; j += LANES) {
        vec d_mu = splat(0), d_sigma = splat(0);
        for (int64_t i = first; i < first + p->draws; i++) {
            vec d_z = load(p->decoder.delta + i * stride + j);
            d_mu += d_z;
            d_sigma = fmadd(d_z, load_some(p->eps + i * m + j, m - j), d_sigma);
        }
        vec logvar = load(q.logvar + j), twice_kl_slope = splat(-1);
        if (closed_kl) {
            vec offset = load(q.mu + j) - load(net->prior_mean + j);
            d_mu -= kl_weight * offset * load(net->prior_precision + j);
            twice_kl_slope = expm1_vec(logvar - load(net->prior_logvar + j));
        }
        vec d_logvar = (d_sigma * exp_vec(logvar * 0.5f) - kl_weight * twice_kl_slope) * 0.5f;
        store(q.d_mu + j, keep_first(d_mu, m - j, 0));
        store(q.d_logvar + j, keep_first(d_logvar, m - j, 0));
    }
}

static void backprop_bound(const batch_block *p) {
    const vb_network *net = p->batch->net;
    const int64_t m = net->m, rows = p->encoder.rows, stride = p->decoder.stride;
    forward(net, &net->programs[VB_ENCODE_KEPT], p->encoder);
    *(words *)(p->words + p->decoder.rows * m) = (words){0};
    normals_from(p->words, p->eps, p->decoder.rows * m);
    for (int64_t row = 0; row < rows; row++) {
        posterior q = posterior_of(p, row);
        int64_t first = row * p->draws;
        reparameterise(m, q.mu, q.logvar, p->eps + first * m, p->draws,
                       p->decoder.value + first * stride, stride);
    }
    forward(net, &net->programs[VB_DECODE_KEPT], p->decoder);
    for (int64_t row = 0; row < rows; row++) {
        weigh_draws(p, row);
    }
    backward(net, &net->programs[VB_DECODE_KEPT], p->decoder);
    for (int64_t row = 0; row < rows; row++) {
        through_draws(p, row);
    }
    backward(net, &net->programs[VB_ENCODE_KEPT], p->encoder);
}

static const real *given_latents(const batch_block *p) {
    const batch *b = p->batch;
    return (const real *)b->objective.z + (b->first + p->first) * b->net->m;
}

/* log p(x | z) at a given z. */
static void backprop_decoder(const batch_block *p) {
    const batch *b = p->batch;
    const vb_network *net = b->net;
    load_latents(p->decoder, given_latents(p), net->m, net->m);
    forward(net, &net->programs[VB_DECODE_KEPT], p->decoder);
    for (int64_t row = 0; row < p->decoder.rows; row++) {
        double log_p = likelihood_gradient(net, observed_row(p, row), p->decoder, row);
        b->values[p->first + row] = b->reported[p->first + row] = log_p;
        weigh_outputs(&net->programs[VB_DECODE_KEPT], p->decoder, row, (real)row_weight(p, row));
    }
    backward(net, &net->programs[VB_DECODE_KEPT], p->decoder);
}

/* log q(z | x) at a given z. */
static void backprop_encoder(const batch_block *p) {
    const batch *b = p->batch;
    const vb_network *net = b->net;
    const int64_t m = net->m;
    forward(net, &net->programs[VB_ENCODE_KEPT], p->encoder);
    load_latents(p->decoder, given_latents(p), m, m);
    for (int64_t row = 0; row < p->encoder.rows; row++) {
        posterior q = posterior_of(p, row);
        const real *z = p->decoder.value + row * p->decoder.stride;
        strip cells = {z, {q.mu, q.logvar}, .count = m};
        double log_q = gaussian_gradient(&cells, (real *[VB_MAX_OUTPUTS]){q.d_mu, q.d_logvar});
        b->values[p->first + row] = b->reported[p->first + row] = log_q - (double)m * LOG_SQRT_2PI;
        weigh_outputs(&net->programs[VB_ENCODE_KEPT], p->encoder, row, (real)row_weight(p, row));
    }
    backward(net, &net->programs[VB_ENCODE_KEPT], p->encoder);
}

static void backprop_task(void *context, int64_t task, int thread) {
    const batch *b = context;
    batch_block p = {.batch = b, .first = task * b->block, .draws = draws_per_row(&b->objective)};
    int64_t rows = smaller(b->block, b->rows - p.first);
    p.encoder = tape_rows(b->encoder, p.first, rows);
    p.decoder = tape_rows(b->decoder, p.first * p.draws, rows * p.draws);
    vb_arena arena = vb_scratch_of(b->scratch, thread);
    carve_batch_block(&arena, &p);
    gather(&p);
    switch (b->objective.kind) {
    case VB_BOUND:
        backprop_bound(&p);
        break;
    case VB_DECODER:
        backprop_decoder(&p);
        break;
    case VB_ENCODER:
        backprop_encoder(&p);
        break;
    }
}

#endif
