/* The activations of some rows in one pass through a stack. */
#ifndef VB_NEURAL_TAPE_H
#define VB_NEURAL_TAPE_H

#include "arena.h"
#include "simd/vector.h"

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
    return (tape){t.value + skip, t.slope + skip, t.delta + skip, t.stride, rows, t.helpers};
}

#endif
