#define _DEFAULT_SOURCE
#include "runtime/arena.h"

#include <stdlib.h>
#include <sys/mman.h>

/* Under AddressSanitizer, a poisoned gap follows each array. */
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
enum { GAP = 4 * VB_CACHE_LINE };
#else
#define ASAN_POISON_MEMORY_REGION(start, size) ((void)(start), (void)(size))
#define ASAN_UNPOISON_MEMORY_REGION ASAN_POISON_MEMORY_REGION
enum { GAP };
#endif

enum { PAGE = 4096, HUGE_PAGE = 1 << 21 };

/* Sizes saturate here, far above any allocation that can succeed and far below overflow. */
static const size_t TOO_LARGE = SIZE_MAX >> 12;

static size_t round_up(size_t size, size_t unit) {
    return (size + unit - 1) / unit * unit;
}

static char *allocate(size_t size, size_t alignment) {
    const bool large = size >= 2 * HUGE_PAGE;
    void *memory = NULL;
    if (size >= TOO_LARGE || posix_memalign(&memory, large ? PAGE : alignment, size)) {
        return NULL;
    }
#ifdef MADV_HUGEPAGE
    /* Faulting in small pages would take longer than filling them. */
    if (large) {
        madvise(memory, size / PAGE * PAGE, MADV_HUGEPAGE);
    }
#endif
    return memory;
}

void *vb_carve(vb_arena *arena, int64_t rows, int64_t columns, size_t item_size) {
    char *start = arena->base ? arena->base + arena->used : NULL;
    double size = (double)rows * (double)columns * (double)item_size;
    bool fits = (double)arena->used + size < (double)TOO_LARGE;
    arena->used = fits ? arena->used + round_up((size_t)size + GAP, VB_CACHE_LINE) : TOO_LARGE;
    if (start) {
        ASAN_UNPOISON_MEMORY_REGION(start, (size_t)size);
        ASAN_POISON_MEMORY_REGION(start + (size_t)size, GAP);
    }
    return start;
}

bool vb_reserve(vb_arena *arena) {
    *arena = (vb_arena){allocate(arena->used, VB_CACHE_LINE), 0};
    return arena->base != NULL;
}

vb_scratch vb_reserve_scratch(vb_team *team, vb_arena measured) {
    size_t unit = team->size > 1 ? PAGE : VB_CACHE_LINE;
    size_t stride = round_up(measured.used + 1, unit);
    vb_scratch scratch = {allocate(stride * (size_t)team->size, unit), stride};
    if (!scratch.base) {
        team->status = VB_NO_MEMORY;
    }
    return scratch;
}

void vb_release(void *memory) {
    free(memory);
}
