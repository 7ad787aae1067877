/* The fused kernel of evaluation. A block of (row, draw) pairs goes through noise, AS 241,
 * reparameterisation, the decoder and the likelihood without leaving the core's cache, and only
 * log p(x | z) and log q - log p of each pair are stored. */
#ifndef VB_NEURAL_PAIRS_H
#define VB_NEURAL_PAIRS_H

#include "neural/input.h"
#include "neural/program.h"
#include "neural/proposal.h"
#include "neural/rule.h"

/* Pair p of a wave is draw first_draw + p % n_draws of row first_row + p / n_draws. */
typedef struct {
    const vb_network *net;
    const vb_matrix *x;
    const real *mu, *logvar;
    const vb_rule *rule;
    int64_t first_row, rows, first_draw, n_draws;
    double *log_p, *ratio; /* for each pair; no ratio under estimator B */
    row_facts *facts;      /* for each row */
    int64_t block;
    vb_team *helpers;
    vb_scratch scratch;
} wave;

typedef struct {
    tape tape;
    real *x, *eps;
    uint32_t *words, *latest;
    lane_totals *totals;
} pair_block;

/* The pairs of a block that belong to one row. */
typedef struct {
    int64_t row; /* in the wave */
    int64_t draw, offset, count;
} row_pairs;

static pair_block carve_pairs(vb_arena *arena, const wave *w) {
    const vb_network *net = w->net;
    int64_t rows = smaller(w->block, w->block / w->rule->n_samples + 2);
    pair_block b;
    b.tape = carve_tape(arena, net->programs[VB_SCORE].stride, w->block, false);
    b.tape.helpers = w->helpers;
    b.x = vb_carve(arena, rows, net->row_cells, sizeof(real));
    b.eps = vb_carve(arena, 1, padded(w->block * net->m), sizeof(real));
    b.words = vb_carve(arena, 1, w->block * net->m + LANES, sizeof(uint32_t));
    b.latest = vb_carve(arena, w->rule->replicates, padded(net->m), sizeof(uint32_t));
    b.totals = vb_carve(arena, 1, w->block, sizeof(lane_totals));
    return b;
}

INLINE row_pairs first_row_pairs(const wave *w, int64_t first_pair, int64_t pairs) {
    int64_t draw = first_pair % w->n_draws;
    return (row_pairs){first_pair / w->n_draws, draw, 0, smaller(pairs, w->n_draws - draw)};
}

INLINE row_pairs next_row_pairs(const wave *w, row_pairs s, int64_t pairs) {
    int64_t offset = s.offset + s.count;
    return (row_pairs){s.row + 1, 0, offset, smaller(pairs - offset, w->n_draws)};
}

/* Loads the block's rows, and leaves z on the tape. */
static void draw_latents(const wave *w, pair_block b, int64_t first_pair) {
    const vb_network *net = w->net;
    const int64_t m = net->m, pairs = b.tape.rows, stride = b.tape.stride;
    const row_pairs start = first_row_pairs(w, first_pair, pairs);
    for (row_pairs s = start; s.count; s = next_row_pairs(w, s, pairs)) {
        real *x = b.x + (s.row - start.row) * net->row_cells;
        row_facts facts = load_row(net, w->x, w->first_row + s.row, true, x);
        if (s.draw == 0) {
            w->facts[s.row] = facts;
        }
        draw_words(net, w->rule, row_key(facts, w->rule->seed), w->first_draw + s.draw, s.count,
                   b.latest, b.words + s.offset * m);
    }
    *(words *)(b.words + pairs * m) = (words){0};
    normals_from(b.words, b.eps, pairs * m);
    for (row_pairs s = start; s.count; s = next_row_pairs(w, s, pairs)) {
        const real *mu = w->mu + (w->first_row + s.row) * m;
        const real *logvar = w->logvar + (w->first_row + s.row) * m;
        reparameterise(m, mu, logvar, b.eps + s.offset * m, s.count,
                       b.tape.value + s.offset * stride, stride);
        for (int64_t i = s.offset; w->ratio && i < s.offset + s.count; i++) {
            w->ratio[first_pair + i] =
                log_ratio(net, logvar, b.eps + i * m, b.tape.value + i * stride);
        }
    }
}

/* Decodes the strip of a term that starts at its column `first`, and adds its log-likelihood to
 * each pair's. */
static void add_strip(const wave *w, pair_block b, int64_t first_pair, const vb_term *term,
                      const vb_stage *outputs, int64_t first) {
    const vb_network *net = w->net;
    const int64_t pairs = b.tape.rows, stride = b.tape.stride;
    for (int k = 0; k < term->outputs; k++) {
        run_stage(net, &outputs[k], b.tape, first, smaller(STRIP_WIDTH, term->width - first));
    }
    const row_pairs start = first_row_pairs(w, first_pair, pairs);
    for (row_pairs s = start; s.count; s = next_row_pairs(w, s, pairs)) {
        const real *x = b.x + (s.row - start.row) * net->row_cells;
        strip cells =
            strip_of(net, term, outputs, x, first, b.tape.value + s.offset * stride, stride);
        FAMILIES[term->family].values(&cells, s.count, b.totals + s.offset);
    }
    /* Summing the lanes of many pairs at once takes a fraction of the shuffles. */
    for (int64_t i = 0; i < pairs; i += LANES) {
        vec square[LANES];
        for (int k = 0; k < LANES; k++) {
            square[k] = lane_densities(b.totals[smaller(i + k, pairs - 1)]);
        }
        real sums[LANES];
        store(sums, lane_sums(square));
        for (int64_t k = 0; k < smaller(LANES, pairs - i); k++) {
            w->log_p[first_pair + i + k] += sums[k];
        }
    }
}

static void pairs_task(void *context, int64_t task, int thread) {
    const wave *w = context;
    const vb_network *net = w->net;
    vb_arena arena = vb_scratch_of(w->scratch, thread);
    pair_block b = carve_pairs(&arena, w);
    int64_t first_pair = task * w->block;
    b.tape.rows = smaller(w->block, w->rows * w->n_draws - first_pair);
    draw_latents(w, b, first_pair);
    const program *decoder = &net->programs[VB_SCORE];
    run_stages(net, decoder->stages, decoder->outputs, b.tape);
    for (int64_t i = 0; i < b.tape.rows; i++) {
        w->log_p[first_pair + i] = net->log_constant;
    }
    const vb_stage *outputs = decoder->outputs;
    for (const vb_term *term = net->terms; term < net->terms + net->n_terms; term++) {
        for (int64_t first = 0; first < term->width; first += STRIP_WIDTH) {
            add_strip(w, b, first_pair, term, outputs, first);
        }
        outputs += term->outputs;
    }
}

#endif
