/* Runs a block's rounded stages on its draws' offsets from their rows' centres. */
#ifndef VB_NEURAL_ROUNDED_H
#define VB_NEURAL_ROUNDED_H

#include "neural/doubts.h"

/* mu, or the centre of a mixture's heaviest component. */
static const real *centre_of(const wave *w, int64_t row) {
    if (!w->mixture.components) {
        return w->mu + row * w->net->m;
    }
    const mixture q = later_mixture(w->mixture, row);
    int64_t best = 0;
    for (int64_t c = 1; c < q.components; c++) {
        best = q.weights[c] > q.weights[best] ? c : best;
    }
    return q.centres + best * q.m;
}

/* Unless the thread holds the block's centres, decodes them and those of the next rows. */
static void begin_rounded(const wave *w, const pair_block *b) {
    centre_set c = b->centres;
    const int64_t first = w->first_row + b->stretches->row, last = w->first_row + b->end[-1].row;
    if (first < c.held[0] || last >= c.held[0] + c.held[1]) {
        c.held[0] = first;
        c.held[1] = c.tape.rows = smaller(w->centres, w->x->rows - first);
        for (int64_t i = 0; i < c.tape.rows; i++) {
            load_latents(tape_rows(c.tape, i, 1), centre_of(w, first + i), w->net->m, 0);
        }
        decode_centres(w->net, w->x, c);
    }
    memset(b->errors, 0, (size_t)b->tape.rows * sizeof *b->errors);
}

INLINE int64_t centre_row(const wave *w, const pair_block *b, const stretch *s) {
    return w->first_row + s->row - b->centres.held[0];
}

/* Rounds the offsets of the draws that have any, and still have hope. */
static void round_stage(const wave *w, const pair_block *b, const vb_stage *stage,
                        rounded_offsets *offsets) {
    const rounded_layer r = rounded_layer_of(stage, w->net->layers);
    const vb_stage *kept = centre_stage(w->net, stage->rounded);
    const centre_set c = b->centres;
    offsets->count = 0;
    for (const stretch *s = b->stretches; s < b->end; s++) {
        const int64_t row = centre_row(w, b, s);
        const real *h0 = c.tape.value + row * c.tape.stride + kept->inputs[0].column;
        const real *y0 = c.outputs + row * c.tape.stride + kept->column;
        const real room = room_for(c.facts[row]);
        const sensitivity per_unit = c.sensitivities[row * w->net->n_layers + stage->rounded];
        for (int64_t i = s->offset; i < s->offset + s->count; i++) {
            real *values = b->tape.value + i * b->tape.stride;
            const real *h = values + stage->inputs[0].column;
            const offset_sizes sizes = measure_offsets(r, h, h0);
            add_errors(b->errors + i, sizes, per_unit);
            if (has_hope(w, b->errors + i, room) && !sizes.zero) {
                round_offsets(r, h, h0, sizes.step, *offsets);
                offsets->draws[offsets->count++] =
                    (moving_draw){values + stage->column, y0, sizes.step};
            }
        }
    }
}

/* run_stage(), where the outputs from 0 on come first. Any other draw gets the centre's. */
static void run_rounded_stage(const wave *w, const pair_block *b, const vb_stage *stage,
                              rounded_offsets *offsets, int64_t first, int64_t count) {
    const layer *l = w->net->layers + stage->rounded;
    if (first == 0) {
        round_stage(w, b, stage, offsets);
    }
    const real *outputs = b->centres.outputs + centre_stage(w->net, stage->rounded)->column + first;
    const moving_draw *next = offsets->draws, *end = next + offsets->count;
    for (const stretch *s = b->stretches; offsets->count < b->tape.rows && s < b->end; s++) {
        for (int64_t i = s->offset; i < s->offset + s->count; i++) {
            real *to = b->tape.value + i * b->tape.stride + stage->column;
            if (next < end && next->to == to) {
                next++;
            } else {
                copy_rows(to, 0, outputs + centre_row(w, b, s) * b->centres.tape.stride, 0, 1,
                          count);
            }
        }
    }
    const int64_t chunk = chunk_pixels(l, b->tape.rows) * l->weights.columns;
    for (int64_t done = 0; done < count; done += chunk) {
        const int64_t cells = smaller(chunk, count - done);
        multiply_offsets(l, *offsets, first, first + done, first + done + cells);
        apply_functions(stage, b->tape, done, cells);
    }
}

static bool any_hope(const wave *w, const pair_block *b) {
    for (const stretch *s = b->stretches; s < b->end; s++) {
        const real room = room_for(b->centres.facts[centre_row(w, b, s)]);
        for (int64_t i = s->offset; i < s->offset + s->count; i++) {
            if (has_hope(w, b->errors + i, room)) {
                return true;
            }
        }
    }
    return false;
}

/* Gives each pair its doubt, once the block has their log p(x | z). */
static void end_rounded(const wave *w, const pair_block *b) {
    for (const stretch *s = b->stretches; s < b->end; s++) {
        const centre_facts centre = b->centres.facts[centre_row(w, b, s)];
        const real room = room_for(centre);
        doubt *doubts = w->doubts + first_pair_of(w, s);
        for (int64_t l = 0, i = s->offset; l < s->count; l++, i++) {
            doubts[l] = doubt_of(w, b->errors + i, centre, room, b->log_p[i]);
        }
    }
}

#endif
