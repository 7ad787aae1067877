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

INLINE vec neutral(statistic kind) {
    return splat(kind == LARGEST ? -INFINITY : 0);
}

/* The middle two statistics are of v less a centre. A NaN that LARGEST skips shows in the next. */
INLINE vec take_in(statistic kind, vec so_far, vec v, vec centre) {
    return kind == LARGEST           ? larger_of(so_far, v)
           : kind == OF_SQUARES      ? fmadd(v - centre, v - centre, so_far)
           : kind == OF_EXPONENTIALS ? so_far + exp_less(at_least(v - centre, -80), splat(0))
                                     : so_far + v;
}

INLINE statistic of_parts(statistic kind) {
    return kind == LARGEST ? LARGEST : OF_CELLS;
}

/* For each channel, over the pixels, about the first spare row. */
INLINE void by_channel(statistic kind, grouping g, const real *u, real *results) {
    enum { RUN = 64 }; /* pixels that are summed on their own, which bounds the rounding */
    for (int64_t top = 0; top < g.cells; top += RUN * g.channels) {
        const int64_t end = smaller(g.cells, top + RUN * g.channels);
        for (int64_t c = 0; c < g.channels; c += LANES) {
            vec result = neutral(kind), before = top ? load(results + c) : result;
            for (int64_t j = top + c; j < end + c; j += g.channels) {
                result = take_in(kind, result, load(u + j), load(g.first + c));
            }
            store(results + c, take_in(of_parts(kind), before, result, result));
        }
    }
}

INLINE real of_run(statistic kind, const real *cells, int64_t count, real centre) {
    vec lanes = neutral(kind);
    int64_t j = 0;
    for (; j + LANES <= count; j += LANES) {
        lanes = take_in(kind, lanes, load(cells + j), splat(centre));
    }
    if (j < count) {
        vec more = take_in(kind, lanes, load_some(cells + j, count - j), splat(centre));
        lanes = choose(first_lanes(count - j), more, lanes);
    }
    UNROLLED for (int left = LANES; kind == LARGEST && left > 1; left /= 2) {
        lanes = larger_of(SHUFFLE(lanes, lanes, ZIP_LOW), SHUFFLE(lanes, lanes, ZIP_HIGH));
    }
    return kind == LARGEST ? lanes[0] : (real)lane_sum(lanes);
}

/* Gives each channel its group's statistic times `gain`, or for exponentials its logarithm. */
INLINE void by_group(statistic kind, grouping g, const real *u, real gain, real *results) {
    const bool one_pixel = g.cells == g.channels;
    if (!one_pixel) {
        by_channel(kind, g, u, results);
    }
    for (int64_t c = 0; c < g.channels; c += g.size) {
        vec result = splat(gain * (one_pixel ? of_run(kind, u + c, g.size, g.first[c])
                                             : of_run(of_parts(kind), results + c, g.size, 0)));
        result = kind == OF_EXPONENTIALS ? log_anywhere(result) : result;
        for (int64_t j = 0; j < g.size; j += LANES) {
            store_some(results + c + j, result, g.size - j);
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
        by_group(OF_CELLS, g, row + s->inputs[0].column, 1, g.second);
        for (int64_t group = 0; group < g.groups; group++) {
            row[s->column + group] = g.second[group * g.size];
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

/* Groups this small would leave most lanes idle, so each row takes a lane instead. */
enum { SMALL_GROUP = 24, CROSSED_COLUMNS = 4 * SMALL_GROUP };

/* In place, on whole groups of columns. */
static void log_softmax_of_columns(vec *columns, int64_t count, int64_t size) {
    for (vec *group = columns; group < columns + count; group += size) {
        vec largest = group[0], sum = splat(0);
        for (int64_t k = 1; k < size; k++) {
            largest = larger_of(largest, group[k]);
        }
        for (int64_t k = 0; k < size; k++) {
            sum = take_in(OF_EXPONENTIALS, sum, group[k], largest);
        }
        const vec logarithm = log_anywhere(sum);
        for (int64_t k = 0; k < size; k++) {
            group[k] = group[k] - largest - logarithm;
        }
    }
}

/* Of up to LANES rows from `top` on; the last stands in for any that are missing. */
static void log_softmax_across(const vb_stage *s, tape t, int64_t top, int64_t size) {
    const int64_t run = CROSSED_COLUMNS / size * size;
    real *rows[LANES];
    for (int i = 0; i < LANES; i++) {
        rows[i] = t.value + smaller(top + i, t.rows - 1) * t.stride;
    }
    for (int64_t first = 0; first < s->width; first += run) {
        const int64_t count = smaller(run, s->width - first);
        vec columns[CROSSED_COLUMNS], square[LANES];
        for (int64_t j = 0; j < count; j += LANES) {
            UNROLLED for (int i = 0; i < LANES; i++) {
                square[i] = load(rows[i] + s->inputs[0].column + first + j);
            }
            transpose(square);
            memcpy(columns + j, square, sizeof square);
        }
        log_softmax_of_columns(columns, count, size);
        for (int64_t j = 0; j < count; j += LANES) {
            memcpy(square, columns + j, sizeof square);
            transpose(square);
            UNROLLED for (int i = 0; i < LANES; i++) {
                store(rows[i] + s->column + first + j, square[i]);
            }
        }
    }
}

WHOLE_FORWARD(log_softmax) {
    const grouping shape = grouping_of(s, t.value);
    if (shape.cells == shape.channels && shape.size <= SMALL_GROUP) {
        for (int64_t top = 0; top < t.rows; top += LANES) {
            log_softmax_across(s, t, top, shape.size);
        }
        return;
    }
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
