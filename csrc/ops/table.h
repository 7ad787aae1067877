/* Every op, by the name that the planner knows it by. */
#ifndef VB_OPS_TABLE_H
#define VB_OPS_TABLE_H

#include "ops/copy.h"
#include "ops/dense.h"

static const struct {
    const char *name;
    /* Computes outputs first .. first + count - 1, and writes them from the stage's column on. */
    void (*forward)(const vb_stage *, const layer *, tape, int64_t first, int64_t count);
    /* From the stage's delta to those of its inputs. */
    void (*backward)(const vb_stage *, const layer *, tape);
} OPS[] = {
    {"copy", copy_forward, copy_backward},
    {"dense", dense_forward, dense_backward},
};

#endif
