/* The input again, so that functions or a likelihood can have a value to themselves. */
#ifndef VB_OPS_COPY_H
#define VB_OPS_COPY_H

#include "ops/tape.h"

static void copy_forward(const vb_stage *s, const layer *l, tape t, int64_t first, int64_t count) {
    (void)l;
    copy_rows(t.value + s->column, t.stride, t.value + s->inputs[0].column + first, t.stride,
              t.rows, padded(count));
}

static void copy_backward(const vb_stage *s, const layer *l, tape t) {
    (void)l;
    for (real *row = t.delta; row < t.delta + t.rows * t.stride; row += t.stride) {
        real *to = row + s->inputs[0].column;
        for (int64_t j = 0; j < s->width; j += LANES) {
            vec before = s->inputs[0].delta == VB_ADD ? load(to + j) : splat(0);
            store(to + j, before + load(row + s->column + j));
        }
    }
}

#endif
