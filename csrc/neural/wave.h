/* The pairs of one parallel run, and a thread's block of them. */
#ifndef VB_NEURAL_WAVE_H
#define VB_NEURAL_WAVE_H

#include "neural/centres.h"
#include "neural/frame.h"
#include "neural/mixture.h"

/* What rounding to integers may have done to a pair's log p(x | z). All zero after floats. */
typedef struct {
    real apart; /* the variance of the error that is its own */
    real alike; /* the standard deviation of what it may share with any other draw */
    /* Of the errors from rounded weights, which cancel between draws as their offsets do: the
     * squares of a weighted sum of sketches estimate the variance of that sum of errors. */
    real sketch[LANES];
    bool redo; /* in floats */
} doubt;

/* Pair p of a wave is draw first_draw + p % n_draws of row first_row + p / n_draws. */
typedef struct {
    const vb_network *net;
    const vb_matrix *x;
    const real *mu, *logvar;
    mixture mixture; /* of row 0; with components, it takes the place of mu and logvar */
    const vb_rule *rule;
    const uint64_t *seeds;
    int64_t first_row, rows, first_draw, n_draws;
    double *log_p, *ratio; /* for each pair; no ratio under estimator B */
    real *weights;         /* for each pair, under cubature */
    doubt *doubts;         /* for each pair, with integers */
    row_facts *facts;      /* for each row */
    int64_t block;
    int64_t centres; /* that a thread keeps; 0 without integers */
    vb_team *helpers;
    vb_scratch scratch;
} wave;

/* Neighbouring draws of one row, in neighbouring rows of a block's tape from `offset` on. */
typedef struct {
    int64_t row, draw; /* in the wave */
    int64_t offset, count;
    real *x;
} stretch;

/* The variances of a pair's errors so far, as in a `sensitivity`. */
typedef struct {
    vec sketch;
    real offsets, weights, aligned;
} pair_errors;

typedef struct {
    tape tape;
    stretch *stretches, *end;
    real *x, *eps, *packed;
    uint32_t *words, *latest;
    lane_totals *totals;
    double *log_p;
    frame_set frames;
    mixture_scratch mixing;
    /* With integers; `errors` is NULL while the block runs in floats. */
    centre_set centres;
    rounded_offsets offsets[VB_MAX_OUTPUTS];
    pair_errors *errors;
} pair_block;

INLINE int64_t first_pair_of(const wave *w, const stretch *s) {
    return s->row * w->n_draws + s->draw;
}

INLINE uint64_t key_of(const wave *w, int64_t row, row_facts facts) {
    return row_key(facts, w->seeds ? w->seeds[w->first_row + row] : w->rule->seed);
}

/* The numbers that make one point. */
INLINE int64_t point_width(const wave *w) {
    return w->net->m + (w->mixture.components ? VB_MIXTURE_WORDS : 0);
}

/* The most rows that have pairs in one block. */
INLINE int64_t rows_in_block(const wave *w) {
    const int64_t draws = w->rule->n_samples;
    return w->block % draws ? smaller(w->block, w->block / draws + 2) : w->block / draws;
}

/* A term's outputs go a strip at a time, so each keeps offsets of its own. Inner stages are done by
 * then, and borrow the first output's. */
static void carve_offsets(vb_arena *arena, const wave *w, pair_block *b) {
    const program *p = &w->net->programs[VB_SCORE];
    for (int k = 0; k < VB_MAX_OUTPUTS; k++) {
        rounded_offsets *o = &b->offsets[k];
        for (const vb_stage *s = k ? p->outputs : p->stages; s < p->end; s++) {
            if (s->rounded >= 0) {
                const rounded_layer r = rounded_layer_of(s, w->net->layers);
                o->stride = larger(o->stride, r.pixels * padded(r.channels) / 2);
            }
        }
        o->couples = vb_carve(arena, ceil_div(w->block, TILE_ROWS) * TILE_ROWS, o->stride, 4);
        o->draws = vb_carve(arena, 1, w->block, sizeof(moving_draw));
    }
}

static pair_block carve_pairs(vb_arena *arena, const wave *w) {
    const vb_network *net = w->net;
    int64_t width = point_width(w);
    pair_block b = {0};
    b.tape = carve_tape(arena, net->programs[VB_SCORE].stride, w->block, false);
    b.tape.helpers = w->helpers;
    b.stretches = vb_carve(arena, 1, w->block, sizeof(stretch));
    b.x = vb_carve(arena, rows_in_block(w), net->row_cells, sizeof(real));
    b.eps = vb_carve(arena, 1, w->block * width + LANES, sizeof(real));
    b.words = vb_carve(arena, 1, w->block * width + LANES, sizeof(uint32_t));
    b.latest = vb_carve(arena, w->rule->replicates, padded(width), sizeof(uint32_t));
    b.packed = vb_carve(arena, VB_MAX_OUTPUTS, (w->block + 1) * LANES, sizeof(real));
    b.totals = vb_carve(arena, 1, w->block, sizeof(lane_totals));
    b.log_p = vb_carve(arena, 1, w->block, sizeof(double));
    if (w->rule->noise == VB_CUBATURE) {
        b.frames = carve_frames(arena, net->m);
    }
    if (w->mixture.components) {
        b.mixing = carve_mixture(arena, w->mixture);
    }
    if (HAS_INTEGERS && w->centres) {
        b.centres = carve_centres(arena, net, w->centres);
        b.errors = vb_carve(arena, 1, w->block, sizeof(pair_errors));
        carve_offsets(arena, w, &b);
    }
    return b;
}

/* Gives the block the pairs of a task, or only those to `redo`. Says whether there are any. */
static bool list_pairs(const wave *w, pair_block *b, int64_t task, bool redo) {
    const int64_t first = task * w->block, end = smaller(first + w->block, w->rows * w->n_draws);
    b->end = b->stretches;
    b->tape.rows = 0;
    for (int64_t pair = first, count; pair < end; pair += larger(1, count)) {
        if (redo && !w->doubts[pair].redo) {
            count = 0;
            continue;
        }
        const int64_t row = pair / w->n_draws, most = smaller(end, (row + 1) * w->n_draws) - pair;
        for (count = redo ? 1 : most; count < most && w->doubts[pair + count].redo;) {
            count++;
        }
        real *x = b->x + (row - first / w->n_draws) * w->net->row_cells;
        *b->end++ = (stretch){row, pair - row * w->n_draws, b->tape.rows, count, x};
        b->tape.rows += count;
    }
    return b->tape.rows;
}

#endif
