/* The fused kernel of evaluation. A block of (row, draw) pairs goes through noise, AS 241,
 * reparameterisation, the decoder and the likelihood without leaving the core's cache, and only
 * log p(x | z) and log q - log p of each pair are stored. */
#ifndef VB_NEURAL_DRAWS_H
#define VB_NEURAL_DRAWS_H

#include "neural/input.h"
#include "neural/latent.h"
#include "neural/likelihood.h"

/* Some draws of some rows. Pair p is draw first_draw + p % n_draws of row first_row + p / n_draws.
 */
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
    tape tape; /* with heads only one strip wide */
    real *x, *eps;
    uint32_t *words, *latest;
    lane_terms *terms;
} draw_block;

/* The pairs of a block that belong to one row. */
typedef struct {
    int64_t row; /* in the wave */
    int64_t draw, offset, count;
} span;

static int64_t strip_width(const vb_network *net) {
    return smaller(FEATURE_STRIP, padded(net->d));
}

static int64_t strip_tape_stride(const vb_network *net) {
    return tape_stride(mean_head(&net->decoder)->column + net->decoder.heads * strip_width(net));
}

static draw_block carve_draws(vb_arena *arena, const wave *w) {
    const vb_network *net = w->net;
    int64_t rows = smaller(w->block, w->block / w->rule->n_samples + 2);
    draw_block b;
    b.tape = carve_tape(arena, strip_tape_stride(net), w->block, false);
    b.tape.helpers = w->helpers;
    b.x = vb_carve(arena, rows, padded(net->d), sizeof(real));
    b.eps = vb_carve(arena, 1, padded(w->block * net->m), sizeof(real));
    b.words = vb_carve(arena, 1, w->block * net->m + LANES, sizeof(uint32_t));
    b.latest = vb_carve(arena, w->rule->replicates, padded(net->m), sizeof(uint32_t));
    b.terms = vb_carve(arena, 1, w->block, sizeof(lane_terms));
    return b;
}

INLINE span first_span(const wave *w, int64_t first_pair, int64_t pairs) {
    int64_t draw = first_pair % w->n_draws;
    return (span){first_pair / w->n_draws, draw, 0, smaller(pairs, w->n_draws - draw)};
}

INLINE span next_span(const wave *w, span s, int64_t pairs) {
    int64_t offset = s.offset + s.count;
    return (span){s.row + 1, 0, offset, smaller(pairs - offset, w->n_draws)};
}

/* Loads the block's rows, and leaves z on the tape. */
static void draw_latents(const wave *w, draw_block b, int64_t first_pair) {
    const vb_network *net = w->net;
    const int64_t m = net->m, pairs = b.tape.rows, stride = b.tape.stride;
    const span start = first_span(w, first_pair, pairs);
    for (span s = start; s.count; s = next_span(w, s, pairs)) {
        real *x = b.x + (s.row - start.row) * padded(net->d);
        row_facts facts = load_row(net, w->x, w->first_row + s.row, true, x);
        if (s.draw == 0) {
            w->facts[s.row] = facts;
        }
        draw_words(net, w->rule, row_key(facts, w->rule->seed), w->first_draw + s.draw, s.count,
                   b.latest, b.words + s.offset * m);
    }
    *(words *)(b.words + pairs * m) = (words){0};
    normals_from(b.words, b.eps, pairs * m);
    for (span s = start; s.count; s = next_span(w, s, pairs)) {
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

/* Decodes features first .. first + count - 1, and adds their log-likelihood to each pair's. */
static void add_strip(const wave *w, draw_block b, int64_t first_pair, int64_t first,
                      int64_t count) {
    const vb_network *net = w->net;
    const stack *decoder = &net->decoder;
    const int64_t mean_at = mean_head(decoder)->column, scale_at = mean_at + strip_width(net);
    const int64_t pairs = b.tape.rows, stride = b.tape.stride;
    const bool bernoulli = is_bernoulli(net), has_head = scale_head(decoder);
    forward_part(mean_head(decoder), b.tape, first, count, mean_at);
    if (has_head) {
        forward_scale(decoder, b.tape, first, count, scale_at);
    }
    const span start = first_span(w, first_pair, pairs);
    for (span s = start; s.count; s = next_span(w, s, pairs)) {
        const real *x = b.x + (s.row - start.row) * padded(net->d) + first;
        for (int64_t i = s.offset; i < s.offset + s.count; i++) {
            const real *row = b.tape.value + i * stride;
            if (bernoulli) {
                b.terms[i] = bernoulli_strip(x, row + mean_at, count, NULL);
            } else {
                const real *logvar = has_head ? row + scale_at : net->fixed_logvar + first;
                b.terms[i].linear = gaussian_strip(x, row + mean_at, logvar, count, NULL, NULL);
            }
        }
    }
    /* Summing the lanes of many pairs at once takes a fraction of the shuffles. */
    for (int64_t i = 0; i < pairs; i += LANES) {
        vec square[LANES];
        for (int k = 0; k < LANES; k++) {
            const lane_terms *terms = &b.terms[smaller(i + k, pairs - 1)];
            square[k] = bernoulli ? lane_values(*terms) : terms->linear;
        }
        real sums[LANES];
        store(sums, lane_sums(square));
        for (int64_t k = 0; k < smaller(LANES, pairs - i); k++) {
            w->log_p[first_pair + i + k] += sums[k];
        }
    }
}

static void draws_task(void *context, int64_t task, int thread) {
    const wave *w = context;
    const vb_network *net = w->net;
    vb_arena arena = vb_scratch_of(w->scratch, thread);
    draw_block b = carve_draws(&arena, w);
    int64_t first_pair = task * w->block;
    b.tape.rows = smaller(w->block, w->rows * w->n_draws - first_pair);
    draw_latents(w, b, first_pair);
    forward_layers(&net->decoder, b.tape, net->decoder.hidden);
    for (int64_t i = 0; i < b.tape.rows; i++) {
        w->log_p[first_pair + i] = net->log_constant;
    }
    for (int64_t first = 0; first < net->d; first += FEATURE_STRIP) {
        add_strip(w, b, first_pair, first, smaller(FEATURE_STRIP, net->d - first));
    }
}

#endif
