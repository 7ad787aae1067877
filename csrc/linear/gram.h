/* The lower triangle of A^T A for a tall A, with bits that do not depend on the thread count. */
#ifndef VB_LINEAR_GRAM_H
#define VB_LINEAR_GRAM_H

#include "runtime/parallel.h"
#include "simd/tile.h"

enum { GRAM_BAND = 8 * TILE_ROWS, GRAM_DEPTH = 256, GRAM_WAVE_CELLS = 1 << 19 };

/* A small matrix has too few bands for all threads, so A's rows are dealt out in runs of GRAM_DEPTH
 * to several slices, each with sums of its own. */
typedef struct {
    int64_t size, stride, slices;
    double *sums; /* slices x size x stride, starting at zero */
    const double *a;
    int64_t count;
} gram;

static int64_t gram_slices(int64_t stride, int64_t rows) {
    int64_t affordable = GRAM_WAVE_CELLS / 8 / stride / stride;
    return larger(1, smaller(smaller(affordable, 128), rows / GRAM_DEPTH));
}

/* The rows that one parallel wave takes. */
static int64_t gram_wave(int64_t stride) {
    return larger(1, GRAM_WAVE_CELLS / GRAM_DEPTH / stride) * GRAM_DEPTH;
}

static void gram_task(void *context, int64_t task, int thread) {
    (void)thread;
    const gram *g = context;
    int64_t slice = task % g->slices, top = task / g->slices * GRAM_BAND;
    int64_t rows = smaller(GRAM_BAND, g->size - top), columns = padded(top + rows);
    double *sums = g->sums + (slice * g->size + top) * g->stride;
    for (int64_t k = slice * GRAM_DEPTH; k < g->count; k += g->slices * GRAM_DEPTH) {
        const double *a = g->a + k * g->stride;
        for (int64_t j = 0; j < columns; j += PANEL) {
            /* Each run is summed apart, which keeps the rounding small over 2^31 rows. */
            double run[GRAM_BAND][PANEL];
            int64_t width = smaller(PANEL, columns - j);
            product p = {a + top, 1,         g->stride,
                         a + j,   g->stride, smaller(GRAM_DEPTH, g->count - k)};
            multiply(rows, width, p, overwrite(run[0], PANEL));
            for (int64_t i = 0; i < rows; i++) {
                for (int64_t v = 0; v < width; v += LANES) {
                    double *sum = sums + i * g->stride + j + v;
                    store(sum, load(sum) + load(run[i] + v));
                }
            }
        }
    }
}

/* Adds the products of `count` more rows. */
static void gram_add(vb_team *team, gram *g, const double *a, int64_t count) {
    int64_t wave = gram_wave(g->stride);
    for (int64_t done = 0; done < count; done += wave) {
        g->a = a + done * g->stride;
        g->count = smaller(wave, count - done);
        vb_run(team, ceil_div(g->size, GRAM_BAND) * g->slices, gram_task, g);
    }
}

static double gram_cell(const gram *g, int64_t i, int64_t j) {
    double sum = 0;
    for (int64_t slice = 0; slice < g->slices; slice++) {
        sum += g->sums[(slice * g->size + i) * g->stride + j];
    }
    return sum;
}

#endif
