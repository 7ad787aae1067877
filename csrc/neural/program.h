/* Runs a program forwards and backwards, and the likelihood on its outputs. */
#ifndef VB_NEURAL_PROGRAM_H
#define VB_NEURAL_PROGRAM_H

#include "families/table.h"
#include "neural/network.h"
#include "ops/elementwise.h"
#include "ops/table.h"

#define FIND(table, wanted)                                                                        \
    for (size_t index = 0; index < sizeof table / sizeof *table; index++) {                        \
        if (!strcmp(table[index].name, wanted)) {                                                  \
            return (int)index;                                                                     \
        }                                                                                          \
    }

static int find_kernel(const char *name) {
    FIND(OPS, name)
    FIND(FUNCTIONS, name)
    FIND(FAMILIES, name)
    return -1;
}

INLINE const layer *layer_of(const vb_network *net, const vb_stage *s) {
    return s->layer < 0 ? NULL : &net->layers[s->layer];
}

/* Outputs first .. first + count - 1 of a stage, written from its column on. */
static void run_stage(const vb_network *net, const vb_stage *s, tape t, int64_t first,
                      int64_t count) {
    OPS[s->op.index].forward(s, layer_of(net, s), t, first, count);
    if (!OPS[s->op.index].applies_functions) {
        apply_functions(s, t, 0, count);
    }
}

static void run_stages(const vb_network *net, const vb_stage *s, const vb_stage *end, tape t) {
    for (; s < end; s++) {
        run_stage(net, s, t, 0, s->width);
    }
}

static void forward(const vb_network *net, const program *p, tape t) {
    run_stages(net, p->stages, p->end, t);
}

static void backward_stage(const vb_network *net, const vb_stage *s, tape t) {
    for (int64_t row = 0; s->n_functions && row < t.rows; row++) {
        int64_t first = row * t.stride + s->column;
        for (int64_t j = first, end = first + s->width; j < end; j += LANES) {
            store(t.delta + j, load(t.delta + j) * load(t.slope + j));
        }
    }
    if (s->inputs[0].delta || s->inputs[1].delta) {
        OPS[s->op.index].backward(s, layer_of(net, s), t);
    }
}

/* From the deltas of the outputs to those of every stage, and of the source where it is z. */
static void backward(const vb_network *net, const program *p, tape t) {
    for (const vb_stage *s = p->end; s > p->stages;) {
        backward_stage(net, --s, t);
    }
}

/* The strip of a term that starts at its column `first`, for a loaded row x. The outputs for it are
 * at `values` plus their stages' columns. */
INLINE strip strip_of(const vb_network *net, const vb_term *term, const vb_stage *outputs,
                      const real *x, int64_t first, const real *values, int64_t stride) {
    strip s = {.x = x + term->first + first, .count = smaller(STRIP_WIDTH, term->width - first)};
    s.total = x[term->total];
    s.gaps = has_gaps(net, x);
    for (int k = 0; k < VB_MAX_OUTPUTS; k++) {
        if (term->outputs[k] >= 0) {
            s.outputs[k] = values + outputs[term->outputs[k]].column;
            s.strides[k] = outputs[term->outputs[k]].varies ? stride : 0;
        } else if (term->first < net->d) {
            s.outputs[k] = net->fixed + (k - 1) * (net->d + LANES) + term->first + first;
        }
    }
    return s;
}

/* log p(x | z) for one row of the decoder's tape, with its gradient left in the outputs' deltas. */
static double likelihood_gradient(const vb_network *net, const real *x, tape t, int64_t row) {
    const vb_stage *outputs = net->programs[VB_DECODE_KEPT].outputs;
    double log_p = row_constant(net, x);
    for (const vb_term *term = net->terms; term < net->terms + net->n_terms; term++) {
        for (int64_t first = 0; first < term->width; first += STRIP_WIDTH) {
            int64_t at = row * t.stride + first;
            strip s = strip_of(net, term, outputs, x, first, t.value + at, 0);
            real *deltas[VB_MAX_OUTPUTS];
            for (int k = 0; k < VB_MAX_OUTPUTS; k++) {
                int64_t output = term->outputs[k];
                deltas[k] = output < 0 ? NULL : t.delta + at + outputs[output].column;
            }
            log_p += FAMILIES[term->family].gradient(&s, deltas);
        }
    }
    return log_p;
}

#endif
