/* The deterministic normal numbers of the linear model, reached by index in O(1). */
#ifndef VB_LINEAR_STREAM_H
#define VB_LINEAR_STREAM_H

#include "simd/apply.h"

/* A 52-bit word as a fraction in [0, 1). */
INLINE vec fraction_of(bits word) {
    return (vec)(word | (bits)splat(1)) - 1;
}

/* The base-2 radical inverse: the index's bits, mirrored about the binary point. */
INLINE vec radical_inverse(bits index) {
    uint64_t mask = ~UINT64_C(0);
    UNROLLED for (int width = 32; width > 0; width /= 2) {
        mask ^= mask << width;
        index = (index >> width & mask) | (index & mask) << width;
    }
    return fraction_of(index >> (64 - VB_SOBOL_BITS));
}

/* out[i] = factor N(first + i stride), where N(t) is AS 241 of the radical inverse of t + 1. */
static void fill_stream(double *out, int64_t count, int64_t first, int64_t stride, double factor) {
    bits index = (bits){LANE_NUMBERS} * (uint64_t)stride + (uint64_t)(first + 1);
    for (int64_t i = 0; i < count; i += LANES, index += (uint64_t)stride * LANES) {
        store_some(out + i, ndtri(radical_inverse(index)) * factor, count - i);
    }
}

/* AS 241 of `count` Sobol' points in natural order from point `first` on, as count x m. `words`
 * is scratch for m. */
static void fill_sobol(double *out, int64_t count, uint64_t first, const uint64_t *directions,
                       int64_t m, uint64_t *restrict words) {
    memset(words, 0, (size_t)m * sizeof *words);
    uint64_t previous = 0;
    for (int64_t l = 0; l < count; l++) {
        uint64_t index = first + (uint64_t)l;
        for (uint64_t changed = index ^ previous; changed; changed &= changed - 1) {
            const uint64_t *direction = directions + __builtin_ctzll(changed) * m;
            for (int64_t j = 0; j < m; j++) {
                words[j] ^= direction[j];
            }
        }
        for (int64_t j = 0; j < m; j++) {
            out[l * m + j] = (double)(int64_t)words[j] * 0x1p-52;
        }
        previous = index;
    }
    ndtri_array(out, out, count * m);
}

typedef struct {
    double *out;
    int64_t first, count;
} stream_job;

static void stream_task(void *context, int64_t task, int thread) {
    (void)thread;
    const stream_job *job = context;
    int64_t done = task * APPLY_TASK;
    fill_stream(job->out + done, smaller(APPLY_TASK, job->count - done), job->first + done, 1, 1);
}

static vb_status normal_stream(const vb_call *call, int64_t first, double *out, int64_t count) {
    vb_team team = vb_team_for(call, (double)count * FUNCTION_COST, VB_KEEP_DENORMALS);
    stream_job job = {out, first, count};
    vb_run(&team, ceil_div(count, APPLY_TASK), stream_task, &job);
    return team.status;
}

#endif
