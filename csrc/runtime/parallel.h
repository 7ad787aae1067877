/* Runs numbered tasks on a team of threads. All use of OpenMP is behind this header. */
#ifndef VB_RUNTIME_PARALLEL_H
#define VB_RUNTIME_PARALLEL_H

#include "vaeber.h"

/* Denormals slow neural networks badly; the linear model keeps them for accuracy. */
typedef enum { VB_KEEP_DENORMALS, VB_FLUSH_DENORMALS } vb_denormals;

/* The threads of one call, and the call's status so far. */
typedef struct {
    int size;
    vb_denormals denormals;
    vb_call call;
    double next_poll;
    uint64_t callers_mode; /* of floating point, for the caller's functions to run in */
    vb_status status;
} vb_team;

/* `thread` is below the team's size. A task should take well under 50 ms. */
typedef void vb_task(void *job, int64_t task, int thread);

/* One thread for a job of few multiply-adds, else all that the call allows. */
vb_team vb_team_for(const vb_call *, double multiply_adds, vb_denormals);

/* Runs tasks 0 .. count - 1 in any order, rounding to nearest. Does nothing once the team's status
 * is not VB_OK, and returns whether it still is. If count is 1, the task may call vb_run too. */
bool vb_run(vb_team *, int64_t count, vb_task *, void *job);

/* Has the caller run one of its networks, unless that has failed already. */
void vb_call_back(vb_team *, const vb_external *);

#endif
