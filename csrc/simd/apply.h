/* One vector function over a whole array. */
#ifndef VB_SIMD_APPLY_H
#define VB_SIMD_APPLY_H

#include "runtime/parallel.h"
#include "simd/gamma.h"
#include "simd/ndtri.h"

enum {
    APPLY_TASK = 8192,
    FUNCTION_COST = 200 /* in multiply-adds, for deciding whether threads are worth it */
};

INLINE void map_array(vec (*function)(vec), const real *in, real *out, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) {
        store_some(out + i, function(load_some(in + i, count - i)), count - i);
    }
}

static void ndtri_array(const real *in, real *out, int64_t count) {
    map_array(ndtri, in, out, count);
}

INLINE vec stirling_value(vec a) {
    return stirling_error(a).value;
}

typedef struct {
    vb_function function;
    const real *in;
    real *out;
    int64_t count;
} apply_job;

static void apply_task(void *context, int64_t task, int thread) {
    (void)thread;
    const apply_job *job = context;
    int64_t first = task * APPLY_TASK, count = smaller(APPLY_TASK, job->count - first);
    const real *in = job->in + first;
    real *out = job->out + first;
    switch (job->function) {
    case VB_NDTRI:
        ndtri_array(in, out, count);
        break;
    case VB_EXP:
        map_array(exp_vec, in, out, count);
        break;
    case VB_EXPM1:
        map_array(expm1_vec, in, out, count);
        break;
    case VB_EXP_EXCESS:
        map_array(exp_excess, in, out, count);
        break;
    case VB_LOG:
        map_array(log_vec, in, out, count);
        break;
    case VB_LOG1P:
        map_array(log1p_vec, in, out, count);
        break;
    case VB_STIRLING:
        map_array(stirling_value, in, out, count);
        break;
    }
}

static vb_status apply(const vb_call *call, vb_function function, const void *in, void *out,
                       int64_t count) {
    vb_team team = vb_team_for(call, (double)count * FUNCTION_COST, VB_KEEP_DENORMALS);
    apply_job job = {function, in, out, count};
    vb_run(&team, ceil_div(count, APPLY_TASK), apply_task, &job);
    return team.status;
}

#endif
