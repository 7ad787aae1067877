/* The fused kernel of evaluation. A block of (row, draw) pairs goes through noise, AS 241,
 * reparameterisation, the decoder and the likelihood without leaving the core's cache, and only
 * log p(x | z) and log q - log p of each pair are stored. */
#ifndef VB_NEURAL_PAIRS_H
#define VB_NEURAL_PAIRS_H

#include "neural/frame.h"
#include "neural/input.h"
#include "neural/mixture.h"
#include "neural/program.h"
#include "neural/proposal.h"

/* Pair p of a wave is draw first_draw + p % n_draws of row first_row + p / n_draws. */
typedef struct {
    const vb_network *net;
    const vb_matrix *x;
    const real *mu, *logvar;
    mixture mixture; /* of row 0; with components, it takes the place of mu and logvar */
    const vb_rule *rule;
    int64_t first_row, rows, first_draw, n_draws;
    double *log_p, *ratio; /* for each pair; no ratio under estimator B */
    real *weights;         /* for each pair, under cubature */
    row_facts *facts;      /* for each row */
    int64_t block;
    vb_team *helpers;
    vb_scratch scratch;
} wave;

typedef struct {
    tape tape;
    real *x, *eps, *packed;
    uint32_t *words, *latest;
    lane_totals *totals;
    frame_set frames;
    mixture_scratch mixing;
} pair_block;

/* The pairs of a block that belong to one row. */
typedef struct {
    int64_t row; /* in the wave */
    int64_t draw, offset, count;
} row_pairs;

/* The numbers that make one point. */
INLINE int64_t point_width(const wave *w) {
    return w->net->m + (w->mixture.components ? VB_MIXTURE_WORDS : 0);
}

static pair_block carve_pairs(vb_arena *arena, const wave *w) {
    const vb_network *net = w->net;
    int64_t rows = smaller(w->block, w->block / w->rule->n_samples + 2);
    int64_t width = point_width(w);
    pair_block b = {0};
    b.tape = carve_tape(arena, net->programs[VB_SCORE].stride, w->block, false);
    b.tape.helpers = w->helpers;
    b.x = vb_carve(arena, rows, net->row_cells, sizeof(real));
    b.eps = vb_carve(arena, 1, w->block * width + LANES, sizeof(real));
    b.words = vb_carve(arena, 1, w->block * width + LANES, sizeof(uint32_t));
    b.latest = vb_carve(arena, w->rule->replicates, padded(width), sizeof(uint32_t));
    b.packed = vb_carve(arena, VB_MAX_OUTPUTS, (w->block + 1) * LANES, sizeof(real));
    b.totals = vb_carve(arena, 1, w->block, sizeof(lane_totals));
    if (w->rule->noise == VB_CUBATURE) {
        b.frames = carve_frames(arena, net->m);
    }
    if (w->mixture.components) {
        b.mixing = carve_mixture(arena, w->mixture);
    }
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

/* Loads the block's rows, starts each pair's log p(x | z), and draws their standard normal points.
 */
static void draw_points(const wave *w, pair_block b, int64_t first_pair) {
    const vb_network *net = w->net;
    const int64_t width = point_width(w), pairs = b.tape.rows;
    const row_pairs start = first_row_pairs(w, first_pair, pairs);
    for (row_pairs s = start; s.count; s = next_row_pairs(w, s, pairs)) {
        real *x = b.x + (s.row - start.row) * net->row_cells;
        row_facts facts = load_row(net, w->x, w->first_row + s.row, true, x);
        if (s.draw == 0) {
            w->facts[s.row] = facts;
        }
        load_context(net, x, b.tape, s.offset, s.count);
        const double constant = row_constant(net, x);
        for (int64_t l = 0; l < s.count; l++) {
            w->log_p[first_pair + s.offset + l] = constant;
        }
        uint64_t key = row_key(facts, w->rule->seed);
        if (w->weights) {
            draw_frames(b.frames, net->m, w->rule, key, w->first_draw + s.draw, s.count,
                        b.eps + s.offset * width, w->weights + first_pair + s.offset);
        } else {
            draw_words(net, w->rule, width, key, w->first_draw + s.draw, s.count, b.latest,
                       b.words + s.offset * width);
        }
    }
    if (!w->weights) {
        *(words *)(b.words + pairs * width) = (words){0};
        normals_from(b.words, b.eps, pairs * width);
    }
}

/* Moves the points by each row's proposal, and leaves z on the tape. */
static void move_points(const wave *w, pair_block b, int64_t first_pair) {
    const vb_network *net = w->net;
    const int64_t m = net->m, width = point_width(w), pairs = b.tape.rows, stride = b.tape.stride;
    for (row_pairs s = first_row_pairs(w, first_pair, pairs); s.count;
         s = next_row_pairs(w, s, pairs)) {
        const int64_t row = w->first_row + s.row;
        const real *eps = b.eps + s.offset * width, *logvar = w->logvar + row * m;
        real *z = b.tape.value + s.offset * stride;
        double *ratio = w->ratio ? w->ratio + first_pair + s.offset : NULL;
        if (w->mixture.components) {
            draw_mixture(net, later_mixture(w->mixture, row), b.mixing, w->rule,
                         b.words + s.offset * width, eps, s.count, z, stride, ratio);
            continue;
        }
        reparameterise(m, w->mu + row * m, logvar, eps, s.count, z, stride);
        for (int64_t l = 0; ratio && l < s.count; l++) {
            ratio[l] = log_ratio(net, logvar, eps + l * m, z + l * stride);
        }
    }
}

/* A strip of half a vector or less takes several draws at once, side by side in `packed`. */
static void add_narrow_strip(const vb_term *term, strip cells, int64_t draws, pair_block b,
                             double *log_p) {
    const int64_t width = cells.count, across = LANES / width, vectors = ceil_div(draws, across);
    real x[LANES] = {0};
    strip wide = {x, .count = across * width, .total = cells.total, .gaps = cells.gaps};
    for (int64_t lane = 0; lane < wide.count; lane += width) {
        for (int64_t j = 0; j < width; j++) {
            x[lane + j] = cells.x[j];
        }
    }
    for (int k = 0; k < VB_MAX_OUTPUTS && cells.outputs[k]; k++) {
        real *to = b.packed + k * (b.tape.rows + 1) * LANES;
        wide.outputs[k] = to;
        wide.strides[k] = cells.strides[k] ? wide.count : 0;
        for (int64_t l = 0, end = cells.strides[k] ? vectors * across : across; l < end; l++) {
            store(to + l * width,
                  load(cells.outputs[k] + smaller(l, draws - 1) * cells.strides[k]));
        }
    }
    FAMILIES[term->family].values(&wide, vectors, b.totals);
    for (int64_t v = 0; v < vectors; v++) {
        store(b.packed + v * wide.count, lane_densities(b.totals[v]));
    }
    for (int64_t j = 0; j < width; j++) {
        for (int64_t l = 0; l < draws; l++) {
            log_p[l] += b.packed[l * width + j];
        }
    }
}

/* Decodes the strip of a term that starts at its column `first`, and adds its log-likelihood to
 * each pair's. */
static void add_strip(const wave *w, pair_block b, int64_t first_pair, const vb_term *term,
                      int64_t first) {
    const vb_network *net = w->net;
    const vb_stage *outputs = net->programs[VB_SCORE].outputs;
    const int64_t pairs = b.tape.rows, stride = b.tape.stride;
    const bool narrow = 2 * term->width <= LANES;
    run_strip(net, term, b.tape, first);
    const row_pairs start = first_row_pairs(w, first_pair, pairs);
    for (row_pairs s = start; s.count; s = next_row_pairs(w, s, pairs)) {
        const real *x = b.x + (s.row - start.row) * net->row_cells;
        strip cells =
            strip_of(net, term, outputs, x, first, b.tape.value + s.offset * stride, stride);
        if (narrow) {
            add_narrow_strip(term, cells, s.count, b, w->log_p + first_pair + s.offset);
        } else {
            FAMILIES[term->family].values(&cells, s.count, b.totals + s.offset);
        }
    }
    add_totals(b.totals, narrow ? 0 : pairs, w->log_p + first_pair);
}

static void pairs_task(void *context, int64_t task, int thread) {
    const wave *w = context;
    const vb_network *net = w->net;
    vb_arena arena = vb_scratch_of(w->scratch, thread);
    pair_block b = carve_pairs(&arena, w);
    int64_t first_pair = task * w->block;
    b.tape.rows = smaller(w->block, w->rows * w->n_draws - first_pair);
    draw_points(w, b, first_pair);
    move_points(w, b, first_pair);
    const program *decoder = &net->programs[VB_SCORE];
    run_stages(net, decoder->stages, decoder->outputs, b.tape);
    for (const vb_term *term = net->terms; term < net->terms + net->n_terms; term++) {
        for (int64_t first = 0; first < term->width; first += STRIP_WIDTH) {
            add_strip(w, b, first_pair, term, first);
        }
    }
}

#endif
