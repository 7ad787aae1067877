/* What an op works on: a tape of values, and packed weights. */
#ifndef VB_OPS_TAPE_H
#define VB_OPS_TAPE_H

#include "runtime/arena.h"
#include "simd/tile.h"

/* Three matrices of one shape, of which evaluation has only the first. `slope` is the derivative of
 * a stage's functions. `delta` is the objective's gradient in a value; the backward pass multiplies
 * it by the slope, which makes it the gradient in the op's own output. */
typedef struct {
    real *value, *slope, *delta;
    int64_t stride, rows;
    /* To share out columns, where a whole call has too few rows to share; or to call back. */
    vb_team *helpers;
} tape;

/* An odd number of cache lines, so that the rows of a column fall into different cache sets. */
INLINE int64_t tape_stride(int64_t columns) {
    const int64_t line = VB_CACHE_LINE / sizeof(real);
    return (ceil_div(columns, line) | 1) * line;
}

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
    return (tape){t.value + skip, t.slope + skip, t.delta + skip, t.stride, rows, t.helpers};
}

/* `rows` rows of `count` cells, between any two strides. */
static void copy_rows(real *to, int64_t to_row, const real *from, int64_t from_row, int64_t rows,
                      int64_t count) {
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t j = 0; j < count; j += LANES) {
            vec cells = load_some(from + row * from_row + j, count - j);
            store_some(to + row * to_row + j, cells, count - j);
        }
    }
}

/* A depth x columns matrix cut into panels, each contiguous, row by row. */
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
    real *bias;
    packed weights;    /* inputs x outputs */
    packed transposed; /* for the backward pass; no cells where none is needed */
    int64_t flat;      /* where the layer starts in the caller's parameter vector */
    const real *constants;
    const int32_t *table;
} layer;

/* An op computes outputs first .. first + count - 1, and writes them from its stage's column on.
 * The planner asks the second kind for all of them at once. */
#define STRIP_FORWARD(name)                                                                        \
    static void name##_forward(const vb_stage *s, UNUSED const layer *l, tape t,                   \
                               UNUSED int64_t first, UNUSED int64_t count)
#define WHOLE_FORWARD STRIP_FORWARD

/* From the stage's delta to those of its inputs. Any tables for this are the next layers'. */
#define BACKWARD(name) static void name##_backward(const vb_stage *s, UNUSED const layer *l, tape t)

#endif
