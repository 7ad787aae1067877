/* A convolution of any kind, or its backward pass, from a table of the inputs and weights behind
 * each output pixel. A tile holds one pixel of several rows, so borders cost nothing and no
 * inserted zero is multiplied. src/vaeber/backends/tables.py writes the table. */
#ifndef VB_OPS_CONVOLUTION_H
#define VB_OPS_CONVOLUTION_H

#include "ops/elementwise.h"

/* The outputs of each row of a tile that are computed, and then pass through the functions, while
 * in cache. */
enum { CHUNK_CELLS = 2048 };

/* `depth` inputs from `input` on, times as many rows of the weights. In a depthwise convolution,
 * which the stage's attribute marks, each of those inputs is a whole pixel. */
typedef struct {
    int32_t input, weight, depth;
} segment;

/* The table holds the number of pixels, where each one's segments start, and then those. */
INLINE const segment *first_segment(const layer *l, int64_t pixel) {
    return (const segment *)(l->table + l->table[0] + 2) + l->table[1 + pixel];
}

typedef struct {
    const layer *layer;
    const real *from;
    real *to;
    bool add, depthwise;
    tape tape;
    const vb_stage *stage; /* NULL to apply no functions */
    int64_t chunk;         /* in pixels */
} convolution;

/* One pixel and one panel, of which `count` channels are real. */
typedef struct {
    const segment *segments, *end;
    const real *from, *weights, *bias;
    real *to;
    int64_t stride, count, channels;
    bool add;
} pixel_product;

/* Each channel times its own weight. */
INLINE void tile_add_depthwise(tile sums, int rows, int vectors, product p) {
    for (int64_t k = 0; k < p.depth; k++) {
        UNROLLED for (int v = 0; v < vectors; v++) {
            vec weight = load(p.b + k * p.b_step + v * LANES);
            UNROLLED for (int i = 0; i < rows; i++) {
                vec cells = load(p.a + i * p.a_row + k * p.a_step + v * LANES);
                sums[i][v] = fmadd(cells, weight, sums[i][v]);
            }
        }
    }
}

INLINE void convolve_tile(int rows, int vectors, bool depthwise, pixel_product p) {
    const int64_t last = p.count - (vectors - 1) * LANES;
    tile sums;
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int v = 0; v < vectors; v++) {
            sums[i][v] = load(p.add ? p.to + i * p.stride + v * LANES : p.bias + v * LANES);
        }
    }
    for (const segment *s = p.segments; s < p.end; s++) {
        const real *weights = p.weights + (int64_t)s->weight * vectors * LANES;
        const int64_t step = depthwise ? p.channels : 1;
        product part = {p.from + s->input, p.stride, step, weights, vectors * LANES, s->depth};
        if (depthwise) {
            tile_add_depthwise(sums, rows, vectors, part);
        } else {
            tile_add(sums, rows, vectors, part, NULL, NULL);
        }
    }
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int v = 0; v < vectors; v++) {
            store_some(p.to + v * LANES, sums[i][v], v + 1 < vectors ? LANES : last);
        }
        ADVANCE(p.to, p.stride);
    }
}

/* Pixels first .. end - 1 of a panel, in some rows. */
INLINE void convolve_pixels(int rows, int vectors, bool depthwise, pixel_product p, const layer *l,
                            int64_t first, int64_t end) {
    p.to += first * p.channels;
    for (int64_t pixel = first; pixel < end; pixel++, p.to += p.channels) {
        p.segments = first_segment(l, pixel);
        p.end = first_segment(l, pixel + 1);
        convolve_tile(rows, vectors, depthwise, p);
    }
}

INLINE void convolve_panel(int64_t rows, bool depthwise, pixel_product p, const layer *l,
                           int64_t first, int64_t end) {
    UNROLLED for (int vectors = 1; vectors <= TILE_VECTORS; vectors++) {
        UNROLLED for (int height = 1; height <= TILE_ROWS; height++) {
            if (padded(p.count) == vectors * LANES && smaller(rows, TILE_ROWS) == height) {
                convolve_pixels(height, vectors, depthwise, p, l, first, end);
            }
        }
    }
}

static void convolve_chunk(void *context, int64_t chunk, int thread) {
    (void)thread;
    const convolution *job = context;
    const layer *l = job->layer;
    const int64_t channels = l->weights.columns, stride = job->tape.stride;
    const int64_t first = chunk * job->chunk, end = smaller(first + job->chunk, l->table[0]);
    for (int64_t column = 0; column < channels; column += PANEL) {
        for (int64_t row = 0; row < job->tape.rows; row += TILE_ROWS) {
            pixel_product p = {.from = job->from + row * stride + column * job->depthwise,
                               .weights = packed_cell(l->weights, 0, column),
                               .bias = l->bias + column,
                               .to = job->to + row * stride + column,
                               .stride = stride,
                               .count = smaller(PANEL, channels - column),
                               .channels = channels,
                               .add = job->add};
            if (job->depthwise) {
                convolve_panel(job->tape.rows - row, true, p, l, first, end);
            } else {
                convolve_panel(job->tape.rows - row, false, p, l, first, end);
            }
        }
    }
    if (job->stage) {
        apply_functions(job->stage, job->tape, first * channels, (end - first) * channels);
    }
}

/* Whole vectors, so that the functions of one chunk never touch the next. */
INLINE int64_t chunk_pixels(const layer *l, int64_t rows) {
    return padded(ceil_div(CHUNK_CELLS, l->weights.columns * ceil_div(rows, TILE_ROWS)));
}

static void convolve(convolution job) {
    job.chunk = chunk_pixels(job.layer, job.tape.rows);
    int64_t chunks = ceil_div(job.layer->table[0], job.chunk);
    if (job.tape.helpers) {
        vb_run(job.tape.helpers, chunks, convolve_chunk, &job);
    }
    for (int64_t chunk = 0; !job.tape.helpers && chunk < chunks; chunk++) {
        convolve_chunk(&job, chunk, 0);
    }
}

WHOLE_FORWARD(convolution) {
    const real *from = t.value + s->inputs[0].column;
    convolve((convolution){l, from, t.value + s->column, false, s->op.attributes[0] != 0, t, s, 0});
}

BACKWARD(convolution) {
    bool add = s->inputs[0].delta == VB_ADD, depthwise = s->op.attributes[0] != 0;
    real *to = t.delta + s->inputs[0].column;
    convolve((convolution){l + 1, t.delta + s->column, to, add, depthwise, t, NULL, 0});
}

#endif
