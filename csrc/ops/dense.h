/* inputs @ weights + bias. With no input, it is the bias alone. */
#ifndef VB_OPS_DENSE_H
#define VB_OPS_DENSE_H

#include "ops/product.h"

STRIP_FORWARD(dense) {
    multiply_packed((packed_product){t.value + s->inputs[0].column, l->weights, first, count,
                                     l->bias + first, t.value + s->column, &t});
}

BACKWARD(dense) {
    real *to = t.delta + s->inputs[0].column, *start = s->inputs[0].delta == VB_ADD ? to : NULL;
    multiply_packed((packed_product){t.delta + s->column, l->transposed, 0, l->transposed.columns,
                                     start, to, &t});
}

#endif
