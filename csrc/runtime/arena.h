/* Many arrays in one allocation.
 *
 * A function that carves its arrays from an arena runs twice: first on an empty arena, which only
 * measures, and then on the memory that vb_reserve() or vb_reserve_scratch() provides. */
#ifndef VB_RUNTIME_ARENA_H
#define VB_RUNTIME_ARENA_H

#include "runtime/parallel.h"

#include <stddef.h>

enum { VB_CACHE_LINE = 64 };

typedef struct {
    char *base;
    size_t used;
} vb_arena;

/* A cache-aligned array of rows x columns items, not cleared; NULL while measuring. */
void *vb_carve(vb_arena *, int64_t rows, int64_t columns, size_t item_size);

/* Allocates what was measured and rewinds the arena. vb_release() frees its base. */
bool vb_reserve(vb_arena *);

/* One arena of the measured size for each thread, on pages that only that thread touches. */
typedef struct {
    char *base;
    size_t stride;
} vb_scratch;

/* On failure the team's status becomes VB_NO_MEMORY. vb_release() frees its base. */
vb_scratch vb_reserve_scratch(vb_team *, vb_arena measured);

static inline vb_arena vb_scratch_of(vb_scratch scratch, int thread) {
    return (vb_arena){scratch.base + scratch.stride * (size_t)thread, 0};
}

#endif
