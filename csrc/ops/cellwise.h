/* Ops whose output in a column comes from that column of their inputs and constants. Each gives its
 * value, and its slope in each input. Its constants are padded rows. */
#ifndef VB_OPS_CELLWISE_H
#define VB_OPS_CELLWISE_H

#include "ops/tape.h"

#define EACH_CELLWISE(X)                                                                           \
    X(copy, 1)                                                                                     \
    X(add, 2)                                                                                      \
    X(multiply, 2)                                                                                 \
    X(affine, 1)                                                                                   \
    X(floor, 1)                                                                                    \
    X(prelu, 1)

typedef struct {
    vec value, slopes[VB_MAX_INPUTS];
} cell_result;

typedef struct {
    vec u, v;
    const real *constants;
    int64_t column, constants_row;
} cell_inputs;

#define CELLWISE(name) INLINE cell_result name##_cell(cell_inputs c)

INLINE vec constant_cells(cell_inputs c, int row) {
    return load(c.constants + row * c.constants_row + c.column);
}

/* So that functions or a likelihood can have a value to themselves. */
CELLWISE(copy) {
    return (cell_result){c.u, {splat(1)}};
}

CELLWISE(add) {
    return (cell_result){c.u + c.v, {splat(1), splat(1)}};
}

CELLWISE(multiply) {
    return (cell_result){c.u * c.v, {c.v, c.u}};
}

CELLWISE(affine) {
    vec gain = constant_cells(c, 0);
    return (cell_result){fmadd(c.u, gain, constant_cells(c, 1)), {gain}};
}

CELLWISE(floor) {
    bits below = WHERE(c.u < constant_cells(c, 0));
    return (cell_result){choose(below, constant_cells(c, 0), c.u),
                         {choose(below, splat(0), splat(1))}};
}

CELLWISE(prelu) {
    vec slope = choose(WHERE(c.u > 0), splat(1), constant_cells(c, 0));
    return (cell_result){c.u * slope, {slope}};
}

/* Goes over columns first .. first + count - 1. With an input's number, it passes the delta back to
 * that input instead. */
INLINE void run_cellwise(cell_result (*op)(cell_inputs), int n_inputs, const vb_stage *stage,
                         const layer *l, tape t, int64_t first, int64_t count, int input) {
    const int64_t u = stage->inputs[0].column, v = stage->inputs[n_inputs - 1].column;
    const int64_t own = stage->column, back = stage->inputs[input > 0].column;
    const bool add = stage->inputs[input > 0].delta == VB_ADD;
    cell_inputs c = {.constants = l ? l->constants : NULL, .constants_row = padded(stage->width)};
    for (int64_t at = 0; at < t.rows * t.stride; at += t.stride) {
        for (int64_t j = 0; j < count; j += LANES) {
            c.column = first + j;
            c.u = load(t.value + at + u + c.column);
            c.v = load(t.value + at + v + c.column);
            if (input < 0) {
                store(t.value + at + own + j, op(c).value);
                continue;
            }
            vec before = add ? load(t.delta + at + back + j) : splat(0);
            store(t.delta + at + back + j,
                  before + load(t.delta + at + own + j) * op(c).slopes[input]);
        }
    }
}

#define DEFINE_CELLWISE(name, n_inputs)                                                            \
    STRIP_FORWARD(name) {                                                                          \
        run_cellwise(name##_cell, n_inputs, s, l, t, first, count, -1);                            \
    }                                                                                              \
    BACKWARD(name) {                                                                               \
        UNROLLED for (int k = 0; k < n_inputs; k++) {                                              \
            if (s->inputs[k].delta) {                                                              \
                run_cellwise(name##_cell, n_inputs, s, l, t, 0, s->width, k);                      \
            }                                                                                      \
        }                                                                                          \
    }
EACH_CELLWISE(DEFINE_CELLWISE)

#endif
