/* Dense layers and stacks of them, forwards and backwards, on rows of a tape. */
#ifndef VB_NEURAL_DENSE_H
#define VB_NEURAL_DENSE_H

#include "neural/product.h"
#include "simd/activations.h"

INLINE void activate_as(vb_activation kind, real alpha, tape t, int64_t column, int64_t columns) {
    for (int64_t row = 0; row < t.rows; row++) {
        int64_t first = row * t.stride + column;
        for (int64_t j = first; j < first + columns; j += LANES) {
            dual activated = activation(kind, alpha, load(t.value + j));
            store(t.value + j, activated.value);
            if (t.slope) {
                store(t.slope + j, activated.slope);
            }
        }
    }
}

static void activate(const layer *l, tape t, int64_t column, int64_t columns) {
    /* Unrolling makes `kind` a constant in each copy of the loop. */
    UNROLLED for (vb_activation kind = VB_TANH; kind <= VB_SILU; kind++) {
        if (l->activation == kind) {
            activate_as(kind, l->alpha, t, column, columns);
        }
    }
}

/* Outputs first .. first + columns of a layer, written to the tape from `column` on. */
static void forward_part(const layer *l, tape t, int64_t first, int64_t columns, int64_t column) {
    multiply_packed((packed_product){t.value + l->input_column, l->weights, first, columns,
                                     l->bias + first, t.value + column, &t});
    activate(l, t, column, columns);
}

INLINE dual logvar_of(const stack *s, vec raw) {
    vec clipped = at_most(at_least(raw, s->clip_low), s->clip_high);
    vec inside = choose(WHERE(raw == clipped), splat(1), splat(0));
    if (s->scale_kind == VB_LOGVAR) {
        return (dual){clipped, inside};
    }
    if (s->scale_kind == VB_LOG_SIGMA) {
        return (dual){2 * clipped, 2 * inside};
    }
    /* Below -40, log softplus(s) is s to every digit, and softplus itself soon underflows. */
    dual sigma = softplus(at_least(clipped, -40));
    bits logarithm = WHERE(clipped >= -40) & WHERE(clipped <= REAL_MAX);
    return (dual){2 * choose(logarithm, log_vec(sigma.value), clipped),
                  2 * inside * sigma.slope / sigma.value};
}

/* forward_part for the scale head, whose outputs become logvars. */
static void forward_scale(const stack *s, tape t, int64_t first, int64_t columns, int64_t column) {
    const layer *head = scale_head(s);
    const stack settings = *s;
    forward_part(head, t, first, columns, column);
    for (int64_t row = 0; row < t.rows; row++) {
        int64_t start = row * t.stride + column;
        for (int64_t j = start; j < start + columns; j += LANES) {
            dual logvar = logvar_of(&settings, load(t.value + j));
            store(t.value + j, logvar.value);
            if (t.slope) {
                bool chained = head->activation != VB_IDENTITY;
                store(t.slope + j, chained ? logvar.slope * load(t.slope + j) : logvar.slope);
            }
        }
    }
}

static void forward_layers(const stack *s, tape t, int count) {
    for (const layer *l = s->layers; l < s->layers + count; l++) {
        forward_part(l, t, 0, l->weights.columns, l->column);
    }
}

static void forward(const stack *s, tape t) {
    forward_layers(s, t, s->hidden + 1);
    const layer *scale = scale_head(s);
    if (scale) {
        forward_scale(s, t, 0, scale->weights.columns, scale->column);
    }
}

/* From the deltas of the heads to those of every layer, and of the input where that is needed. */
static void backward(const stack *s, tape t) {
    const layer *scale = scale_head(s);
    bool started = false; /* whether the scale head has begun the sum that the mean head ends */
    for (int index = s->hidden + s->heads - 1; index >= 0; index--) {
        const layer *l = &s->layers[index];
        for (int64_t row = 0; row < t.rows && (l->activation != VB_IDENTITY || l == scale); row++) {
            int64_t first = row * t.stride + l->column;
            for (int64_t j = first; j < first + l->weights.columns; j += LANES) {
                store(t.delta + j, load(t.delta + j) * load(t.slope + j));
            }
        }
        if (l->transposed.cells) {
            real *inputs = t.delta + l->input_column;
            multiply_packed((packed_product){t.delta + l->column, l->transposed, 0,
                                             l->transposed.columns, started ? inputs : NULL, inputs,
                                             &t});
            started = l == scale;
        }
    }
}

#endif
