/* A neural model in the layout that its kernels read, in one allocation.
 *
 * Features lie along vectors, padded with zeros to whole ones. A pass through a stack writes to a
 * tape: one row for each input row, holding the input and then every layer's outputs side by side.
 */
#ifndef VB_NEURAL_NETWORK_H
#define VB_NEURAL_NETWORK_H

#include "arena.h"
#include "simd/exp.h"
#include "simd/tile.h"

enum { WORD_BITS = 32 };

/* A depth x columns matrix cut into panels of PANEL columns, each contiguous, row by row. */
typedef struct {
    real *cells;
    int64_t depth, columns;
} packed;

INLINE int64_t panel_width(packed matrix, int64_t column) {
    return smaller(PANEL, padded(matrix.columns) - column / PANEL * PANEL);
}

INLINE real *packed_cell(packed matrix, int64_t row, int64_t column) {
    int64_t panel = column / PANEL * PANEL;
    return matrix.cells + panel * padded(matrix.depth) + row * panel_width(matrix, column) +
           column % PANEL;
}

typedef struct {
    vb_activation activation;
    real alpha;
    real *bias;
    packed weights;               /* inputs x outputs */
    packed transposed;            /* for the backward pass; no cells where none is needed */
    int64_t input_column, column; /* on the tape */
    int64_t flat;                 /* where the layer starts in the caller's parameter vector */
} layer;

typedef struct {
    layer *layers;
    int hidden, heads;
    vb_scale_kind scale_kind;
    real clip_low, clip_high;
    int64_t inputs;
    int64_t stride; /* of its tape */
    double cost;    /* of one row, in multiply-adds */
} stack;

struct vb_network {
    int64_t d, m;
    stack encoder, decoder;
    /* An optimiser's moment of a parameter lies `slot` times this far after the parameter. */
    int64_t slot_size;
    real *fixed_logvar;
    double *shift, *scale;
    double log_constant;
    int64_t components;
    real *prior_mean, *prior_logvar, *prior_precision; /* components x padded(m) */
    double *prior_log_norm;
    /* Row c is the XOR of directions 0 .. c, which leads from Sobol' point i - 1 to a point i that
     * has c trailing zeros. WORD_BITS x padded(m). */
    uint32_t *sobol_steps;
};

INLINE bool is_bernoulli(const vb_network *net) {
    return net->decoder.heads == 1 && !net->fixed_logvar;
}

INLINE const layer *mean_head(const stack *s) {
    return &s->layers[s->hidden];
}

INLINE const layer *scale_head(const stack *s) {
    return s->heads == 2 ? &s->layers[s->hidden + 1] : NULL;
}

/* An odd number of cache lines, so that the rows of a column fall into different cache sets. */
INLINE int64_t tape_stride(int64_t columns) {
    const int64_t line = VB_CACHE_LINE / sizeof(real);
    return (ceil_div(columns, line) | 1) * line;
}

/* ---- Building ---- */

enum { ELEMENT_COST = 40 }; /* of an activation or a likelihood term, in multiply-adds */

typedef struct {
    vb_arena *arena;
    vb_arena parameters;
    int64_t flat;
} builder;

static stack build_stack(builder *b, const vb_stack *from, bool backward, bool to_inputs) {
    int count = from->hidden + from->heads;
    stack s = {.hidden = from->hidden, .heads = from->heads, .scale_kind = from->scale_kind};
    s.clip_low = (real)from->clip_low;
    s.clip_high = (real)from->clip_high;
    s.layers = vb_carve(b->arena, 1, count, sizeof(layer));
    s.inputs = count ? from->layers[0].inputs : 0;
    int64_t input_column = 0, column = padded(s.inputs);
    for (int i = 0; i < count; i++) {
        int64_t inputs = from->layers[i].inputs, outputs = from->layers[i].outputs;
        layer l = {.activation = from->layers[i].activation,
                   .alpha = (real)from->layers[i].alpha,
                   .weights = {NULL, inputs, outputs},
                   .transposed = {NULL, outputs, inputs},
                   .input_column = input_column,
                   .column = column,
                   .flat = b->flat};
        l.bias = vb_carve(&b->parameters, 1, padded(outputs), sizeof(real));
        l.weights.cells = vb_carve(&b->parameters, padded(inputs), padded(outputs), sizeof(real));
        if (backward && inputs && (to_inputs || input_column)) {
            l.transposed.cells = vb_carve(b->arena, padded(outputs), padded(inputs), sizeof(real));
        }
        if (s.layers) {
            s.layers[i] = l;
        }
        input_column = i < s.hidden ? column : input_column;
        column += padded(outputs);
        b->flat += (inputs + 1) * outputs;
        s.cost += (double)(inputs + ELEMENT_COST) * (double)padded(outputs);
    }
    s.stride = tape_stride(column);
    return s;
}

/* A copy of rows x columns items with rows padded to whole vectors; NULL for NULL. */
static void *carve_copy(vb_arena *arena, const void *from, int64_t rows, int64_t columns,
                        size_t size) {
    char *copy = from ? vb_carve(arena, rows, padded(columns), size) : NULL;
    for (int64_t row = 0; copy && row < rows; row++) {
        memcpy(copy + (size_t)(row * padded(columns)) * size,
               (const char *)from + (size_t)(row * columns) * size, (size_t)columns * size);
    }
    return copy;
}

/* `slot_size` comes from the measuring run. */
static vb_network build_network(vb_arena *arena, const vb_network_model *model, int64_t slot_size) {
    int64_t slots = model->trainable ? VB_SLOTS : 1, components = model->components;
    int64_t m = model->decoder.layers[0].inputs;
    int64_t d = model->decoder.layers[model->decoder.hidden].outputs;
    vb_network net = {
        .d = d, .m = m, .log_constant = model->log_constant, .components = components};
    vb_carve(arena, 1, 1, sizeof net);
    builder b = {arena, {vb_carve(arena, slots, slot_size, sizeof(real)), 0}, 0};
    net.encoder = build_stack(&b, &model->encoder, model->trainable, false);
    net.decoder = build_stack(&b, &model->decoder, model->trainable, true);
    net.slot_size = (int64_t)(b.parameters.used / sizeof(real));
    net.fixed_logvar = carve_copy(arena, model->fixed_logvar, 1, d, sizeof(real));
    net.shift = carve_copy(arena, model->shift, 1, d, sizeof(double));
    net.scale = carve_copy(arena, model->scale, 1, d, sizeof(double));
    net.prior_mean = carve_copy(arena, model->prior_mean, components, m, sizeof(real));
    net.prior_logvar = carve_copy(arena, model->prior_logvar, components, m, sizeof(real));
    net.prior_precision = vb_carve(arena, components, padded(m), sizeof(real));
    net.prior_log_norm = carve_copy(arena, model->prior_log_norm, 1, components, sizeof(double));
    net.sobol_steps = vb_carve(arena, WORD_BITS, padded(m), sizeof(uint32_t));
    return net;
}

static vb_status create_network(const vb_network_model *model, vb_network **created) {
    vb_arena arena = {0};
    int64_t slot_size = build_network(&arena, model, 0).slot_size;
    arena.used = 0;
    build_network(&arena, model, slot_size);
    size_t bytes = arena.used;
    if (!vb_reserve(&arena)) {
        return VB_NO_MEMORY;
    }
    memset(arena.base, 0, bytes);
    vb_network net = build_network(&arena, model, slot_size);
    for (int64_t j = 0; j < net.components * padded(net.m); j += LANES) {
        store(net.prior_precision + j, exp_vec(-load(net.prior_logvar + j)));
    }
    for (int64_t j = 0; model->directions && j < net.m; j++) {
        uint32_t step = 0;
        for (int bit = 0; bit < WORD_BITS; bit++) {
            step ^= (uint32_t)(model->directions[bit * net.m + j] >> (VB_SOBOL_BITS - WORD_BITS));
            net.sobol_steps[bit * padded(net.m) + j] = step;
        }
    }
    *created = memcpy(arena.base, &net, sizeof net);
    return VB_OK;
}

#endif
