/* The fused kernel of evaluation. A block of (row, draw) pairs goes through noise, AS 241,
 * reparameterisation, the decoder and the likelihood without leaving the core's cache, and only
 * log p(x | z) and log q - log p of each pair are stored. */
#ifndef VB_NEURAL_PAIRS_H
#define VB_NEURAL_PAIRS_H

#include "neural/proposal.h"
#include "neural/rounded.h"

/* Loads the block's rows, starts each pair's log p(x | z), and draws their standard normal points.
 */
static void draw_points(const wave *w, const pair_block *b) {
    const vb_network *net = w->net;
    const int64_t width = point_width(w), pairs = b->tape.rows;
    row_facts facts = {0};
    for (const stretch *s = b->stretches; s < b->end; s++) {
        if (s == b->stretches || s->row != s[-1].row) {
            facts = load_row(net, w->x, w->first_row + s->row, true, s->x);
        }
        if (s->draw == 0) {
            w->facts[s->row] = facts;
        }
        load_context(net, s->x, b->tape, s->offset, s->count);
        const double constant = row_constant(net, s->x);
        for (int64_t l = 0; l < s->count; l++) {
            b->log_p[s->offset + l] = constant;
        }
        uint64_t key = key_of(w, s->row, facts);
        if (w->weights) {
            draw_frames(b->frames, net->m, w->rule, key, w->first_draw + s->draw, s->count,
                        b->eps + s->offset * width, w->weights + first_pair_of(w, s));
        } else {
            draw_words(net, w->rule, width, key, w->first_draw + s->draw, s->count, b->latest,
                       b->words + s->offset * width);
        }
    }
    if (!w->weights) {
        *(words *)(b->words + pairs * width) = (words){0};
        normals_from(b->words, b->eps, pairs * width);
    }
}

/* Moves the points by each row's proposal, and leaves z on the tape. */
static void move_points(const wave *w, const pair_block *b) {
    const vb_network *net = w->net;
    const int64_t m = net->m, width = point_width(w), stride = b->tape.stride;
    for (const stretch *s = b->stretches; s < b->end; s++) {
        const int64_t row = w->first_row + s->row;
        const real *eps = b->eps + s->offset * width, *logvar = w->logvar + row * m;
        real *z = b->tape.value + s->offset * stride;
        double *ratio = w->ratio ? w->ratio + first_pair_of(w, s) : NULL;
        if (w->mixture.components) {
            draw_mixture(net, later_mixture(w->mixture, row), b->mixing, w->rule,
                         b->words + s->offset * width, eps, s->count, z, stride, ratio);
            continue;
        }
        reparameterise(m, w->mu + row * m, logvar, eps, s->count, z, stride);
        for (int64_t l = 0; ratio && l < s->count; l++) {
            ratio[l] = log_ratio(net, logvar, eps + l * m, z + l * stride);
        }
    }
}

/* A strip of half a vector or less takes several draws at once, side by side in `packed`. */
static void add_narrow_strip(const vb_term *term, strip cells, int64_t draws, const pair_block *b,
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
        real *to = b->packed + k * (b->tape.rows + 1) * LANES;
        wide.outputs[k] = to;
        wide.strides[k] = cells.strides[k] ? wide.count : 0;
        for (int64_t l = 0, end = cells.strides[k] ? vectors * across : across; l < end; l++) {
            store(to + l * width,
                  load(cells.outputs[k] + smaller(l, draws - 1) * cells.strides[k]));
        }
    }
    FAMILIES[term->family].values(&wide, vectors, b->totals);
    for (int64_t v = 0; v < vectors; v++) {
        store(b->packed + v * wide.count, lane_densities(b->totals[v]));
    }
    for (int64_t j = 0; j < width; j++) {
        for (int64_t l = 0; l < draws; l++) {
            log_p[l] += b->packed[l * width + j];
        }
    }
}

/* Outputs first .. first + count - 1 of a stage, which is a term's k-th output or has a k of 0. */
INLINE void run_pairs(const wave *w, pair_block *b, const vb_stage *s, int k, int64_t first,
                      int64_t count) {
    if (HAS_INTEGERS && b->errors && s->rounded >= 0) {
        run_rounded_stage(w, b, s, &b->offsets[k], first, count);
    } else {
        run_stage(w->net, s, b->tape, first, count);
    }
}

/* Decodes the strip of a term that starts at its column `first`, and adds its log-likelihood to
 * each pair's. */
static void add_strip(const wave *w, pair_block *b, const vb_term *term, int64_t first) {
    const vb_network *net = w->net;
    const vb_stage *outputs = net->programs[VB_SCORE].outputs;
    const int64_t stride = b->tape.stride, count = smaller(STRIP_WIDTH, term->width - first);
    const bool narrow = 2 * term->width <= LANES;
    for (int k = 0; k < VB_MAX_OUTPUTS; k++) {
        if (term->outputs[k] >= 0) {
            run_pairs(w, b, outputs + term->outputs[k], k, first, count);
        }
    }
    for (const stretch *s = b->stretches; s < b->end; s++) {
        strip cells =
            strip_of(net, term, outputs, s->x, first, b->tape.value + s->offset * stride, stride);
        if (narrow) {
            add_narrow_strip(term, cells, s->count, b, b->log_p + s->offset);
        } else {
            FAMILIES[term->family].values(&cells, s->count, b->totals + s->offset);
        }
    }
    add_totals(b->totals, narrow ? 0 : b->tape.rows, b->log_p);
}

static void score_block(const wave *w, pair_block *b) {
    const vb_network *net = w->net;
    const program *decoder = &net->programs[VB_SCORE];
    draw_points(w, b);
    move_points(w, b);
    for (const vb_stage *s = decoder->stages; s < decoder->outputs; s++) {
        run_pairs(w, b, s, 0, 0, s->width);
        if (HAS_INTEGERS && b->errors && s->rounded >= 0 && !any_hope(w, b)) {
            return;
        }
    }
    for (const vb_term *term = net->terms; term < net->terms + net->n_terms; term++) {
        for (int64_t first = 0; first < term->width; first += STRIP_WIDTH) {
            add_strip(w, b, term, first);
        }
    }
    for (const stretch *s = b->stretches; s < b->end; s++) {
        memcpy(w->log_p + first_pair_of(w, s), b->log_p + s->offset,
               (size_t)s->count * sizeof(double));
    }
}

/* Does a task's marked pairs again, in floats. */
static void redo_task(void *context, int64_t task, int thread) {
    const wave *w = context;
    vb_arena arena = vb_scratch_of(w->scratch, thread);
    pair_block b = carve_pairs(&arena, w);
    b.errors = NULL;
    if (list_pairs(w, &b, task, true)) {
        score_block(w, &b);
    }
    for (const stretch *s = b.stretches; s < b.end; s++) {
        memset(w->doubts + first_pair_of(w, s), 0, (size_t)s->count * sizeof(doubt));
    }
}

static void pairs_task(void *context, int64_t task, int thread) {
    const wave *w = context;
    vb_arena arena = vb_scratch_of(w->scratch, thread);
    pair_block b = carve_pairs(&arena, w);
    list_pairs(w, &b, task, false);
    if (!HAS_INTEGERS || !b.errors) {
        score_block(w, &b);
        return;
    }
    begin_rounded(w, &b);
    score_block(w, &b);
    end_rounded(w, &b);
    redo_task(context, task, thread);
}

#endif
