/* Columns of a tape times packed weights: blocking for the caches, around the tile's product. */
#ifndef VB_OPS_PRODUCT_H
#define VB_OPS_PRODUCT_H

#include "ops/tape.h"
#include "simd/sparse.h"

/* Longer products are cut into runs, so that a run's weights and inputs stay in the L2 cache. */
#define DEPTH_RUN (3328 / (int64_t)sizeof(real))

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

/* One run of a packed product's depth, for one panel. */
typedef struct {
    product product;
    target target;
    int64_t width;
} panel_run;

INLINE panel_run run_of(const packed_product *job, int64_t k, int64_t depth, int64_t column) {
    const int64_t stride = job->tape->stride, width = panel_width(job->matrix, job->first + column);
    const real *b = packed_cell(job->matrix, k, job->first + column);
    real *c = job->c + column;
    target t = k || job->start == job->c ? accumulate(c, stride)
               : job->start              ? (target){c, stride, job->start + column, 0}
                                         : overwrite(c, stride);
    return (panel_run){{job->a + k, stride, 1, b, width, depth}, t, width};
}

/* The same run of the next panel, to be fetched during `steps` steps of each tile. */
INLINE lookahead next_panel(const packed_product *job, panel_run run, int64_t steps) {
    uintptr_t row_bytes = (uintptr_t)run.width * sizeof(real);
    uintptr_t next = (uintptr_t)run.product.b + (uintptr_t)padded(job->matrix.depth) * row_bytes;
    /* A single tile makes one pass over the weights, and has no time to look ahead. */
    int64_t bytes = job->tape->rows > TILE_ROWS ? run.product.depth * (int64_t)row_bytes : 0;
    return look_ahead(next, bytes, job->tape->rows, steps);
}

static void multiply_sparse_run(const packed_product *job, int64_t k, int64_t depth, int64_t from,
                                int64_t to) {
    enum { TILES = 16 };
    const int64_t rows = job->tape->rows, stride = job->tape->stride;
    for (int64_t top = 0; top < rows; top += TILES * TILE_ROWS) {
        step_list lists[TILES];
        int64_t end = smaller(rows, top + TILES * TILE_ROWS);
        for (int64_t row = top; row < end; row += TILE_ROWS) {
            product p = {job->a + row * stride + k, stride, 1, NULL, 0, depth};
            list_steps(p, end - row, &lists[(row - top) / TILE_ROWS]);
        }
        for (int64_t column = from; column < to; column += PANEL) {
            panel_run run = run_of(job, k, depth, column);
            lookahead ahead = next_panel(job, run, lists[0].count);
            for (int64_t row = top; row < end; row += TILE_ROWS) {
                product p = run.product;
                target t = run.target;
                p.a += row * stride;
                t.c += row * stride;
                t.start += row * t.start_row;
                multiply_listed(end - row, run.width, p, t, &lists[(row - top) / TILE_ROWS],
                                &ahead);
            }
        }
    }
}

/* Only the panels in columns `from` .. `to` - 1 of c. */
static void multiply_panels(const packed_product *job, int64_t from, int64_t to) {
    const int64_t rows = job->tape->rows, whole = job->matrix.depth;
    int64_t run_depth = whole <= DEPTH_RUN ? whole : ceil_div(whole, ceil_div(whole, DEPTH_RUN));
    for (int64_t k = 0; k < larger(1, whole); k += larger(1, run_depth)) {
        int64_t depth = smaller(run_depth, whole - k);
        if (to - from > PANEL && looks_sparse(run_of(job, k, depth, from).product, rows)) {
            multiply_sparse_run(job, k, depth, from, to);
            continue;
        }
        for (int64_t column = from; column < to; column += PANEL) {
            panel_run run = run_of(job, k, depth, column);
            lookahead ahead = next_panel(job, run, depth);
            multiply_with(rows, run.width, run.product, run.target, NULL, &ahead);
        }
    }
}

static void panel_task(void *job, int64_t panel, int thread) {
    (void)thread;
    multiply_panels(job, panel * PANEL, panel * PANEL + 1);
}

static void multiply_packed(packed_product job) {
    enum { SHARED_WEIGHTS = 1 << 16 };
    int64_t tiles = ceil_div(job.tape->rows, TILE_ROWS);
    if (job.tape->helpers && tiles * job.matrix.depth * job.columns >= SHARED_WEIGHTS) {
        vb_run(job.tape->helpers, ceil_div(job.columns, PANEL), panel_task, &job);
    } else {
        multiply_panels(&job, 0, job.columns);
    }
}

#endif
