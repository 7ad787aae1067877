/* Dense layers and stacks of them, forwards and backwards, on rows of a tape. */
#ifndef VB_NEURAL_DENSE_H
#define VB_NEURAL_DENSE_H

#include "neural/network.h"
#include "simd/activations.h"

/* Longer products are cut into runs, so that a run's weights and inputs stay in the L2 cache. */
#define DEPTH_RUN (3328 / (int64_t)sizeof(real))

/* Three matrices of one shape. Evaluation has only values. `delta` is the objective's gradient in
 * a value, and after the backward pass in its pre-activation. */
typedef struct {
    real *value, *slope, *delta;
    int64_t stride, rows;
    vb_team *helpers; /* to share out columns, where a whole job has too few rows to share */
} tape;

static tape carve_tape(vb_arena *arena, int64_t stride, int64_t rows, bool backward) {
    tape t = {.stride = stride, .rows = rows};
    t.value = vb_carve(arena, rows, stride, sizeof(real));
    t.slope = backward ? vb_carve(arena, rows, stride, sizeof(real)) : NULL;
    t.delta = backward ? vb_carve(arena, rows, stride, sizeof(real)) : NULL;
    return t;
}

/* Some rows of a tape that can be run backwards. */
static tape tape_rows(tape t, int64_t first, int64_t rows) {
    int64_t skip = first * t.stride;
    return (tape){t.value + skip, t.slope + skip, t.delta + skip, t.stride, rows, NULL};
}

/* c = start + a matrix[:, first .. first + columns), where a and c are columns of a tape. `start`
 * is one row, c itself, or NULL for zeros. */
typedef struct {
    const real *a;
    packed matrix;
    int64_t first, columns;
    const real *start;
    real *c;
    const tape *tape;
} packed_product;

/* Only the panels in columns `from` .. `to` - 1 of c. */
static void multiply_panels(const packed_product *job, int64_t from, int64_t to) {
    const packed matrix = job->matrix;
    const int64_t rows = job->tape->rows, stride = job->tape->stride;
    int64_t runs = larger(1, ceil_div(matrix.depth, DEPTH_RUN));
    for (int64_t run = 0; run < runs; run++) {
        int64_t k = matrix.depth * run / runs, depth = matrix.depth * (run + 1) / runs - k;
        for (int64_t j = from; j < to; j += PANEL) {
            int64_t width = panel_width(matrix, job->first + j);
            product p = {job->a + k, stride, 1, packed_cell(matrix, k, job->first + j),
                         width,      depth};
            real *c = job->c + j;
            target t = run || job->start == job->c ? accumulate(c, stride)
                       : job->start                ? (target){c, stride, job->start + j, 0}
                                                   : overwrite(c, stride);
            if (rows <= TILE_ROWS) {
                multiply(rows, width, p, t); /* one pass over the weights: no time to look ahead */
                continue;
            }
            const real *next = p.b + padded(matrix.depth) * width;
            lookahead ahead = look_ahead(next, depth * width * (int64_t)sizeof(real), rows, depth);
            multiply_with(rows, width, p, t, &ahead);
        }
    }
}

static void panel_task(void *job, int64_t panel, int thread) {
    (void)thread;
    multiply_panels(job, panel * PANEL, panel * PANEL + 1);
}

static void multiply_packed(packed_product job) {
    enum { SHARED_WEIGHTS = 1 << 16 };
    if (job.tape->helpers && job.matrix.depth * job.columns >= SHARED_WEIGHTS) {
        vb_run(job.tape->helpers, ceil_div(job.columns, PANEL), panel_task, &job);
    } else {
        multiply_panels(&job, 0, job.columns);
    }
}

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
