/* Every op, by the name that the planner knows it by. */
#ifndef VB_OPS_TABLE_H
#define VB_OPS_TABLE_H

#include "ops/call.h"
#include "ops/cellwise.h"
#include "ops/convolution.h"
#include "ops/dense.h"
#include "ops/gather.h"
#include "ops/groups.h"

#define LIST_CELLWISE(name, n_inputs) {#name, name##_forward, name##_backward, false},

static const struct {
    const char *name;
    void (*forward)(const vb_stage *, const layer *, tape, int64_t first, int64_t count);
    void (*backward)(const vb_stage *, const layer *, tape);
    bool applies_functions;
} OPS[] = {{"dense", dense_forward, dense_backward, false},
           {"convolution", convolution_forward, convolution_backward, true},
           {"gather", gather_forward, gather_backward, false},
           {"gather_max", gather_max_forward, NULL, false},
           {"sum", sum_forward, NULL, false},
           {"normalize", normalize_forward, NULL, false},
           {"log_softmax", log_softmax_forward, log_softmax_backward, false},
           {"call", call_forward, NULL, false},
           EACH_CELLWISE(LIST_CELLWISE)};

#endif
