/* A network that the caller runs. The attribute says which. */
#ifndef VB_OPS_CALL_H
#define VB_OPS_CALL_H

#include "ops/tape.h"

WHOLE_FORWARD(call) {
    vb_external work = {(int64_t)s->op.attributes[0], t.rows, t.stride, t.value + s->column, {0}};
    for (int k = 0; k < VB_MAX_INPUTS; k++) {
        work.inputs[k] = t.value + s->inputs[k].column;
    }
    vb_call_back(t.helpers, &work);
}

#endif
