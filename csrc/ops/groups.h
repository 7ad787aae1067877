/* Ops on groups of a row's cells. Cell j is in group j / size % groups, so a row is some pixels of
 * groups x size channels. The stage has two spare padded rows of channels after its own columns. */
#ifndef VB_OPS_GROUPS_H
#define VB_OPS_GROUPS_H

#include "ops/tape.h"
#include "simd/log.h"

typedef struct {
    int64_t groups, size, channels, cells;
    real *first, *second; /* the spare rows */
} grouping;

/* The attributes are the groups, the size and the cells of the input. */
INLINE grouping grouping_of(const vb_stage *s, real *own) {
    const double *a = s->op.attributes;
    int64_t groups = (int64_t)a[0], size = (int64_t)a[1], channels = groups * size;
    real *spare = own + padded(s->width) + LANES;
    return (grouping){groups, size, channels, (int64_t)a[2], spare, spare + padded(channels)};
}

typedef enum { OF_CELLS, OF_SQUARES, OF_EXPONENTIALS, LARGEST } statistic;

/* For each channel, over the pixels. The middle two are taken of u less the first spare row. */
INLINE void by_channel(statistic kind, grouping g, const real *u, real *results) {
    enum { RUN = 64 }; /* pixels that are summed on their own, which bounds the rounding */
    for (int64_t top = 0; top < g.cells; top += RUN * g.channels) {
        const int64_t end = smaller(g.cells, top + RUN * g.channels);
        for (int64_t c = 0; c < g.channels; c += LANES) {
            vec result = splat(kind == LARGEST ? -INFINITY : 0);
            for (int64_t j = top + c; j < end + c; j += g.channels) {
                vec v = load(u + j), offset = v - load(g.first + c);
                result = kind == LARGEST           ? largest_of(result, v)
                         : kind == OF_SQUARES      ? fmadd(offset, offset, result)
                         : kind == OF_EXPONENTIALS ? result + exp_of_negative(offset)
                                                   : result + v;
            }
            vec before = load(results + c);
            store(results + c, !top              ? result
                               : kind == LARGEST ? largest_of(before, result)
                                                 : before + result);
        }
    }
}

/* The sum or the largest of one group's channels. */
INLINE real of_group(statistic kind, const real *channels, int64_t size) {
    const real none = kind == LARGEST ? -INFINITY : 0;
    vec lanes = splat(none);
    for (int64_t c = 0; c < size; c += LANES) {
        vec v = load_some(channels + c, size - c);
        v = size - c < LANES ? keep_first(v, size - c, none) : v;
        lanes = kind == LARGEST ? largest_of(lanes, v) : lanes + v;
    }
    UNROLLED for (int left = LANES; kind == LARGEST && left > 1; left /= 2) {
        lanes = largest_of(SHUFFLE(lanes, lanes, ZIP_LOW), SHUFFLE(lanes, lanes, ZIP_HIGH));
    }
    return kind == LARGEST ? lanes[0] : (real)lane_sum(lanes);
}

/* Gives each channel its group's statistic times `gain`, or for exponentials its logarithm. */
INLINE void by_group(statistic kind, grouping g, const real *u, real gain, real *results) {
    by_channel(kind, g, u, results);
    for (real *group = results; group < results + g.channels; group += g.size) {
        vec result = splat(of_group(kind, group, g.size) * gain);
        result = kind == OF_EXPONENTIALS ? log_anywhere(result) : result;
        for (int64_t c = 0; c < g.size; c += LANES) {
            store_some(group + c, result, g.size - c);
        }
    }
}

#define EACH_ROW(row) for (real *row = t.value; row < t.value + t.rows * t.stride; row += t.stride)
/* A vector overruns into the next pixel, which is written later. */
#define EACH_VECTOR(g, j, c)                                                                       \
    for (int64_t pixel = 0; pixel < g.cells; pixel += g.channels)                                  \
        for (int64_t c = 0, j = pixel; c < g.channels; c += LANES, j += LANES)

WHOLE_FORWARD(sum) {
    EACH_ROW(row) {
        grouping g = grouping_of(s, row + s->column);
        by_channel(OF_CELLS, g, row + s->inputs[0].column, g.second);
        for (int64_t group = 0; group < g.groups; group++) {
            row[s->column + group] = of_group(OF_CELLS, g.second + group * g.size, g.size);
        }
    }
}

/* (u - mean) / sqrt(variance + epsilon), where epsilon is the fourth attribute. */
WHOLE_FORWARD(normalize) {
    EACH_ROW(row) {
        const real *u = row + s->inputs[0].column;
        grouping g = grouping_of(s, row + s->column);
        const real share = (real)g.groups / (real)g.cells;
        by_group(OF_CELLS, g, u, share, g.first);
        by_group(OF_SQUARES, g, u, share, g.second);
        for (int64_t c = 0; c < g.channels; c += LANES) {
            store(g.second + c, 1 / square_root(load(g.second + c) + (real)s->op.attributes[3]));
        }
        EACH_VECTOR(g, j, c) {
            store(row + s->column + j, (load(u + j) - load(g.first + c)) * load(g.second + c));
        }
    }
}

WHOLE_FORWARD(log_softmax) {
    EACH_ROW(row) {
        const real *u = row + s->inputs[0].column;
        grouping g = grouping_of(s, row + s->column);
        by_group(LARGEST, g, u, 1, g.first);
        by_group(OF_EXPONENTIALS, g, u, 1, g.second);
        EACH_VECTOR(g, j, c) {
            store(row + s->column + j, load(u + j) - load(g.first + c) - load(g.second + c));
        }
    }
}

/* delta - softmax * (the sum of the group's deltas). No function is fused to it, so the stage still
 * holds its own value. */
BACKWARD(log_softmax) {
    EACH_ROW(row) {
        real *deltas = t.delta + (row - t.value), *to = deltas + s->inputs[0].column;
        grouping g = grouping_of(s, row + s->column);
        by_group(OF_CELLS, g, deltas + s->column, 1, g.second);
        EACH_VECTOR(g, j, c) {
            vec share = exp_of_negative(load(row + s->column + j)) * load(g.second + c);
            vec before = s->inputs[0].delta == VB_ADD ? load(to + j) : splat(0);
            store_some(to + j, before + load(deltas + s->column + j) - share, g.channels - c);
        }
    }
}

#endif
