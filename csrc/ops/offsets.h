/* A dense or convolutional layer for draws that lie close to a centre, whose input h0 and output y0
 * are known: y = y0 + (h - h0) W, with the product in int16.
 *
 * src/vaeber/backends/rounding.py balances the input channels and rounds W, so that the 2-norms of
 * the taps behind any output sum to at most 2^16. Each draw's offsets are scaled so that no pixel's
 * 2-norm exceeds 2^15 - 1 once rounded. By Cauchy-Schwarz, no int32 sum can then overflow. A dense
 * layer is one pixel with one tap. */
#ifndef VB_OPS_OFFSETS_H
#define VB_OPS_OFFSETS_H

#include "ops/convolution.h"
#include "simd/integers.h"

/* It leaves room for half a step in each of 2^16 channels, and for the rounding of their norm. */
#define PIXEL_NORM 32500.0f

/* A rounded layer's weights are couples, and its bias holds each output's step. Its constants are
 * each input channel's balance, and then its inverse. */
typedef struct {
    const layer *layer;
    const real *balance;
    int64_t channels, pixels; /* of its input */
    real taps;                /* the most behind an output */
} rounded_layer;

INLINE rounded_layer rounded_layer_of(const vb_stage *s, const layer *layers) {
    const double *a = s->op.attributes;
    const layer *l = layers + s->rounded;
    return (rounded_layer){l, l->constants, (int64_t)a[1], (int64_t)a[2], (real)a[3]};
}

/* Of a draw's balanced offsets. */
typedef struct {
    vec sketch;   /* their sum in each lane, under arbitrary signs */
    real squares; /* of all of them, which is never too low, even if they underflow */
    real step;    /* the unit to which they are rounded */
    bool zero;
} offset_sizes;

INLINE vec offsets_at(rounded_layer r, const real *h, const real *h0, int64_t j) {
    return (load(h + j) - load(h0 + j)) * load(r.balance + j);
}

/* The lanes' largest sums over pixels add up to no less than any one pixel's. */
INLINE offset_sizes measure_offsets(rounded_layer r, const real *h, const real *h0) {
    const int64_t last = padded(r.channels) - LANES;
    const bits inside = first_lanes(r.channels - last);
    vec all = splat(0), largest = splat(0), sketch = splat(0);
    for (uint32_t pixel = 0; pixel < r.pixels; pixel++, h += r.channels, h0 += r.channels) {
        vec sum = (vec)((bits)offsets_at(r, h, h0, last) & inside);
        vec squares = sum * sum, others = splat(0);
        int64_t j = 0;
        for (; j + LANES < last; j += 2 * LANES) {
            vec a = offsets_at(r, h, h0, j), b = offsets_at(r, h, h0, j + LANES);
            sum += a + b;
            squares = fmadd(a, a, squares);
            others = fmadd(b, b, others);
        }
        if (j < last) {
            vec a = offsets_at(r, h, h0, j);
            sum += a;
            others = fmadd(a, a, others);
        }
        squares += others;
        all += squares;
        largest = larger_of(largest, squares);
        sketch += (vec)((bits)sum ^ (pixel * pixel * UINT32_C(0x9E3779B9) & UINT32_C(1) << 31));
    }
    const real lost = (real)(r.channels * r.pixels) * FLT_MIN, peak = (real)lane_sum(largest);
    const real squares = r.pixels == 1 ? peak : (real)lane_sum(all);
    const bool zero = !squares && !any(WHERE(sketch != 0));
    return (offset_sizes){sketch, squares + lost, sqrtf(peak + lost) * (1 / PIXEL_NORM), zero};
}

/* A draw that goes through the product. */
typedef struct {
    real *to;
    const real *centre; /* y0 */
    real step;
} moving_draw;

/* The draws' rounded offsets, `stride` couples each, in whole tiles. */
typedef struct {
    real *couples;
    moving_draw *draws;
    int64_t stride, count;
} rounded_offsets;

#if HAS_INTEGERS
/* As the next of the offsets' draws, with each pixel padded to whole turns. */
INLINE void round_offsets(rounded_layer r, const real *h, const real *h0, real step,
                          rounded_offsets offsets) {
    const int64_t place = offsets.count % TILE_ROWS;
    real *to = offsets.couples + (offsets.count - place) * offsets.stride + place * TURN;
    const int64_t last = padded(r.channels) - LANES;
    const bits inside = first_lanes(r.channels - last);
    const real scale = 1 / step;
    for (int64_t pixel = 0; pixel < r.pixels; pixel++, h += r.channels, h0 += r.channels) {
        for (int64_t j = 0; j < last; j += LANES, to += TILE_ROWS * TURN) {
            store_rounded(to, offsets_at(r, h, h0, j) * scale);
        }
        store_rounded(to, (vec)((bits)offsets_at(r, h, h0, last) & inside) * scale);
        to += TILE_ROWS * TURN;
    }
}

/* Some pixels of one panel, for one tile of draws. */
typedef struct {
    const layer *layer;
    rounded_offsets offsets;
    int64_t column, count; /* of the layer's channels */
    int64_t first;         /* the output that a draw's `to` stands for */
    int64_t pixel, end;
} offset_product;

INLINE void offset_pixels(int rows, int vectors, const offset_product *p) {
    const layer *l = p->layer;
    const real *weights = packed_cell(l->weights, 0, p->column), *steps = l->bias + p->column;
    const int64_t last = p->count - (vectors - 1) * LANES;
    for (int64_t pixel = p->pixel; pixel < p->end; pixel++) {
        tile sums = {{{0}}};
        for (const segment *s = first_segment(l, pixel), *end = first_segment(l, pixel + 1);
             s < end; s++) {
            tile_add_couples(FUSED, sums, rows, vectors,
                             p->offsets.couples + (int64_t)s->input * TILE_ROWS,
                             weights + (int64_t)s->weight * vectors * LANES, s->depth);
        }
        const int64_t at = pixel * l->weights.columns + p->column;
        UNROLLED for (int i = 0; i < rows; i++) {
            if (i < p->offsets.count) {
                const moving_draw d = p->offsets.draws[i];
                UNROLLED for (int v = 0; v < vectors; v++) {
                    vec moved = sums_as_reals(sums[i][v]) * load(steps + v * LANES);
                    vec y = fmadd(moved, splat(d.step), load(d.centre + at + v * LANES));
                    store_some(d.to + at - p->first + v * LANES, y, v + 1 < vectors ? LANES : last);
                }
            }
        }
    }
}

ALONE void offset_tile(const offset_product *p) {
    UNROLLED for (int vectors = 1; vectors <= TILE_VECTORS; vectors++) {
        if (padded(p->count) == vectors * LANES && p->offsets.count > TILE_ROWS / 2) {
            offset_pixels(TILE_ROWS, vectors, p);
        } else if (padded(p->count) == vectors * LANES) {
            offset_pixels(TILE_ROWS / 2, vectors, p);
        }
    }
}

/* Outputs from .. end - 1, which are whole pixels, or whole panels of the only pixel. A draw's `to`
 * stands for output `first`. */
static void multiply_offsets(const layer *l, rounded_offsets offsets, int64_t first, int64_t from,
                             int64_t end) {
    const int64_t channels = l->weights.columns, stop = smaller(end, channels);
    offset_product p = {l, .first = first, .pixel = from / channels};
    p.end = ceil_div(end, channels);
    for (p.column = from % channels; p.column < stop; p.column += PANEL) {
        p.count = smaller(PANEL, stop - p.column);
        for (p.offsets = offsets; p.offsets.count > 0; p.offsets.count -= TILE_ROWS) {
            offset_tile(&p);
            p.offsets.couples += TILE_ROWS * offsets.stride;
            p.offsets.draws += TILE_ROWS;
        }
    }
}
#else
#define round_offsets(...) __builtin_trap()
#define multiply_offsets(...) __builtin_trap()
#endif

#endif
