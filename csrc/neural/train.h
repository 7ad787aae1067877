/* Gradients of a batch, and the minibatch loop of AEVB (Algorithm 1). */
#ifndef VB_NEURAL_TRAIN_H
#define VB_NEURAL_TRAIN_H

#include "neural/backprop.h"
#include "neural/blocks.h"
#include "neural/update.h"

typedef struct {
    vb_team team;
    batch batch;
    update_job update;
    vb_arena arena;
} trainer;

/* Lists the patches of the layers that the objective reaches, or only counts them. */
static void list_reached(trainer *t, patch *patches) {
    batch *b = &t->batch;
    const program *programs = b->net->programs;
    t->update = (update_job){patches, .slot_size = b->net->slot_size};
    if (b->objective.kind != VB_DECODER) {
        list_patches(&t->update, b->net, &programs[VB_ENCODE_KEPT], &b->encoder);
    }
    if (b->objective.kind != VB_ENCODER) {
        list_patches(&t->update, b->net, &programs[VB_DECODE_KEPT], &b->decoder);
    }
}

static void carve_trainer(trainer *t, int64_t rows) {
    batch *b = &t->batch;
    const program *programs = b->net->programs;
    int64_t x_stride = larger(programs[VB_ENCODE_KEPT].stride, tape_stride(b->net->row_cells));
    int64_t pairs = rows * draws_per_row(&b->objective);
    b->encoder = carve_tape(&t->arena, x_stride, rows, true);
    b->decoder = carve_tape(&t->arena, programs[VB_DECODE_KEPT].stride, pairs, true);
    b->values = vb_carve(&t->arena, 1, rows, sizeof(double));
    b->reported = vb_carve(&t->arena, 1, rows, sizeof(double));
    list_reached(t, NULL);
    list_reached(t, vb_carve(&t->arena, 1, t->update.count, sizeof(patch)));
}

/* Prepares for batches of up to `rows` rows. A failure is left in the team's status. */
static void start_trainer(trainer *t, const vb_call *call, const vb_network *net,
                          const vb_matrix *x, const vb_objective *objective, int64_t rows) {
    int64_t draws = draws_per_row(objective);
    const program *decoder = &net->programs[VB_DECODE_KEPT];
    double cost = 3 * (net->programs[VB_ENCODE_KEPT].cost + decoder->cost * (double)draws);
    *t = (trainer){.team = team_for_rows(call, (double)rows, cost),
                   .batch = {.net = net, .x = x, .objective = *objective}};
    carve_trainer(t, rows);
    if (!vb_reserve(&t->arena)) {
        t->team.status = VB_NO_MEMORY;
        return;
    }
    carve_trainer(t, rows);
    int64_t pairs = block_rows(net, &t->team, rows * draws, decoder->stride, cost / (double)draws);
    t->batch.block = ceil_div(pairs, draws);
    vb_arena measured = {0};
    carve_batch_block(&measured, &(batch_block){.batch = &t->batch});
    t->batch.scratch = vb_reserve_scratch(&t->team, measured);
}

static vb_status end_trainer(trainer *t) {
    vb_release(t->batch.scratch.base);
    vb_release(t->arena.base);
    return t->team.status;
}

static bool backprop(trainer *t, int64_t first, int64_t rows) {
    batch *b = &t->batch;
    b->first = first;
    b->decoder.helpers = rows == 1 ? &t->team : NULL; /* one task, perhaps of many draws */
    b->rows = b->encoder.rows = rows;
    b->decoder.rows = rows * draws_per_row(&b->objective);
    return t->team.status == VB_OK && vb_run(&t->team, ceil_div(rows, b->block), backprop_task, b);
}

/* Writes only the layers that the objective reaches. */
static vb_status gradient(const vb_call *call, const vb_network *net, const vb_matrix *x,
                          const vb_objective *objective, double *values, void *flat) {
    trainer t;
    start_trainer(&t, call, net, x, objective, x->rows);
    t.batch.values = values;
    t.update.flat = flat;
    backprop(&t, 0, x->rows);
    vb_run(&t.team, t.update.count, update_task, &t.update);
    return end_trainer(&t);
}

static vb_status train(const vb_call *call, vb_network *net, const vb_matrix *x,
                       const vb_objective *objective, const vb_optimizer *optimizer,
                       const vb_schedule *schedule, double *total) {
    const int64_t n = x->rows - schedule->n_gaps;
    const int64_t size = smaller(schedule->batch_size, n), per_epoch = ceil_div(n, size);
    trainer t;
    start_trainer(&t, call, net, x, objective, size);
    batch *b = &t.batch;
    b->schedule = schedule->shuffle ? schedule : NULL;
    b->shuffle_seed = objective->rule.seed;
    *total = 0;
    for (int64_t step = schedule->first_step; step < schedule->first_step + schedule->steps;
         step++) {
        double ramp = (double)(step + 1) / (double)larger(1, schedule->kl_warmup_steps);
        b->objective.kl_weight = objective->kl_weight * fmin(1, ramp);
        b->objective.rule.seed = step_seed(objective->rule.seed, step);
        b->epoch = step / per_epoch;
        int64_t first = step % per_epoch * size, rows = smaller(size, n - first);
        if (!backprop(&t, first, rows)) {
            break;
        }
        double sum = 0;
        for (int64_t row = 0; row < rows; row++) {
            sum += b->reported[row];
        }
        *total += sum;
        if (!isfinite(*total)) {
            break;
        }
        t.update.constants = constants_for(optimizer, step, rows);
        vb_run(&t.team, t.update.count, update_task, &t.update);
    }
    return end_trainer(&t);
}

#endif
