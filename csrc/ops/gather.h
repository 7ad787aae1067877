/* Each output is the sum, or the largest, of some cells of the inputs. That moves, pads, repeats,
 * joins and pools them, and gives their backward passes. src/vaeber/backends/tables.py writes the
 * table, in which neighbouring outputs with neighbouring sources make one run. */
#ifndef VB_OPS_GATHER_H
#define VB_OPS_GATHER_H

#include "ops/tape.h"

/* Outputs from `to` on. Each of its taps, from number `taps` on, is twice the place of its first
 * source, plus that source's input. With `repeats`, all the outputs have the same sources. */
typedef struct {
    int32_t to, taps, repeats;
} gather_run;

typedef struct {
    const layer *layer; /* its constants, if it has any, start the sums */
    const real *from[VB_MAX_INPUTS];
    real *to;
    int64_t stride, rows;
} gathering;

typedef enum { GATHER_SUM, GATHER_MAX, GATHER_SET_DELTA, GATHER_ADD_DELTA } gather_kind;

/* NaN if either is. */
INLINE vec highest(vec a, vec b) {
    return choose(WHERE(a != a), a, larger_of(a, b));
}

/* A vector of a run, in a tile of rows. Going forwards, it overruns into the outputs of later runs,
 * and at the end into the stage's spare columns. A `lone` cell is moved on its own, since vectors
 * would often straddle cache lines. */
INLINE void gather_vector(gather_kind kind, bool lone, gathering g, const int64_t at[TILE_ROWS],
                          const gather_run *run, const int32_t *taps, int64_t j) {
    real *to = g.to + run->to + j;
    vec start = g.layer->constants ? load(g.layer->constants + run->to + j)
                                   : splat(kind == GATHER_MAX ? -INFINITY : 0);
    vec cells[TILE_ROWS];
    UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
        cells[i] = kind == GATHER_ADD_DELTA ? load(to + at[i]) : start;
    }
    for (const int32_t *tap = taps + run->taps; tap < taps + run[1].taps; tap++) {
        const real *from = (*tap & 1 ? g.from[1] : g.from[0]) + (*tap >> 1);
        UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
            vec v = lone || run->repeats ? splat(from[at[i]]) : load(from + j + at[i]);
            cells[i] = kind == GATHER_MAX ? highest(cells[i], v) : cells[i] + v;
        }
    }
    UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
        if (lone) {
            to[at[i]] = cells[i][0];
        } else {
            store_some(to + at[i], cells[i], kind <= GATHER_MAX ? LANES : run[1].to - run->to - j);
        }
    }
}

/* In a last tile, the last row stands in for any that are missing. */
INLINE void gather_cells(gather_kind kind, gathering g) {
    const gather_run *runs = (const gather_run *)(g.layer->table + 1);
    const gather_run *end = runs + g.layer->table[0];
    const int32_t *taps = (const int32_t *)(end + 1);
    for (int64_t top = 0; top < g.rows; top += TILE_ROWS) {
        int64_t at[TILE_ROWS];
        UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
            at[i] = smaller(top + i, g.rows - 1) * g.stride;
        }
        for (const gather_run *run = runs; run < end; run++) {
            const int64_t count = run[1].to - run->to;
            if (count == 1) {
                gather_vector(kind, true, g, at, run, taps, 0);
                continue;
            }
            for (int64_t j = 0; j < count; j += LANES) {
                gather_vector(kind, false, g, at, run, taps, j);
            }
        }
    }
}

INLINE gathering gathering_of(const vb_stage *s, const layer *l, tape t) {
    const real *first = t.value + s->inputs[0].column, *second = t.value + s->inputs[1].column;
    return (gathering){l, {first, second}, t.value + s->column, t.stride, t.rows};
}

WHOLE_FORWARD(gather) {
    gather_cells(GATHER_SUM, gathering_of(s, l, t));
}

WHOLE_FORWARD(gather_max) {
    gather_cells(GATHER_MAX, gathering_of(s, l, t));
}

BACKWARD(gather) {
    for (int k = 0; k < VB_MAX_INPUTS; k++) {
        const real *delta = t.delta + s->column;
        gathering g = {l + 1 + k, {delta, delta}, t.delta + s->inputs[k].column, t.stride, t.rows};
        if (s->inputs[k].delta == VB_SET) {
            gather_cells(GATHER_SET_DELTA, g);
        } else if (s->inputs[k].delta == VB_ADD) {
            gather_cells(GATHER_ADD_DELTA, g);
        }
    }
}

#endif
