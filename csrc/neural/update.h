/* The second half of a gradient: inputs^T delta for a patch of a layer's weights, summed over rows
 * in order, and handed to the caller or to the optimiser while it is in the L1 cache. */
#ifndef VB_NEURAL_UPDATE_H
#define VB_NEURAL_UPDATE_H

#include "neural/parameters.h"
#include "neural/program.h"

#define PATCH_INPUTS 192 /* whole tiles and whole vectors */
/* Whole panels, and wide enough on any instruction set to repay listing the inputs' zeros. */
#define PATCH_COLUMNS (256 / (int64_t)sizeof(real))

/* One step's constants: ascent = gain gradient - decay theta. */
typedef struct {
    bool adam;
    real gain, decay, rate, epsilon;
    real first_rate, second_rate, second_correction;
} step_constants;

static step_constants constants_for(const vb_optimizer *optimizer, int64_t step, int64_t rows) {
    double rate = step < optimizer->idle_steps ? 0 : optimizer->rate, count = (double)step + 1;
    if (optimizer->adam) {
        rate /= 1 - pow(optimizer->beta1, count);
    }
    return (step_constants){.adam = optimizer->adam,
                            .gain = (real)(1 / (double)rows),
                            .decay = (real)optimizer->decay,
                            .rate = (real)rate,
                            .epsilon = (real)optimizer->epsilon,
                            .first_rate = (real)(1 - optimizer->beta1),
                            .second_rate = (real)(1 - optimizer->beta2),
                            .second_correction = (real)(1 / (1 - pow(optimizer->beta2, count)))};
}

INLINE void ascend(step_constants constants, const real *gradient, real *theta, int64_t slot_size,
                   int64_t count) {
    real *firsts = theta + VB_FIRST_MOMENT * slot_size;
    real *seconds = theta + VB_SECOND_MOMENT * slot_size;
    for (int64_t j = 0; j < count; j += LANES) {
        vec value = load(theta + j), second = load(seconds + j);
        vec direction = fmadd(load(gradient + j), splat(constants.gain), value * -constants.decay),
            spread;
        if (constants.adam) {
            vec first = load(firsts + j);
            second =
                fmadd(fmadd(direction, direction, -second), splat(constants.second_rate), second);
            direction = fmadd(direction - first, splat(constants.first_rate), first);
            store(firsts + j, direction);
            spread = second * constants.second_correction;
        } else {
            spread = second = fmadd(direction, direction, second);
        }
        store(seconds + j, second);
        vec move = direction / (square_root(spread) + constants.epsilon);
        store(theta + j, fmadd(move, splat(constants.rate), value));
    }
}

typedef struct {
    const layer *layer;
    const vb_stage *stage;
    const tape *tape;
    int64_t first_input, column;
} patch;

typedef struct {
    patch *patches;
    int64_t count, slot_size;
    real *flat; /* receives the gradient; NULL to take a step instead */
    step_constants constants;
} update_job;

/* Lists a program's patches, or only counts them while the job has no list. */
static void list_patches(update_job *job, const vb_network *net, const program *p, const tape *t) {
    for (const vb_stage *s = p->stages; s < p->end; s++) {
        const layer *l = layer_of(net, s);
        for (int64_t column = 0; l && column < l->weights.columns; column += PATCH_COLUMNS) {
            for (int64_t input = 0; input < larger(1, l->weights.depth); input += PATCH_INPUTS) {
                if (job->patches) {
                    job->patches[job->count] = (patch){l, s, t, input, column};
                }
                job->count++;
            }
        }
    }
}

/* One tile of the gradient. With a list, only its steps of the sum are taken, and there is
 * nothing to fetch ahead. */
ALONE void sum_tile(int64_t rows, int64_t width, const product *sum, const step_list *list,
                    real *gradient) {
    const target to = overwrite(gradient, width);
    if (list) {
        multiply_listed(rows, width, *sum, to, list, &(lookahead){(uintptr_t)gradient, 0});
    } else {
        multiply_with(smaller(rows, TILE_ROWS), width, *sum, to, NULL, NULL);
    }
}

/* Rows `input` .. `input` + rows - 1 of one panel, where the bias counts as the last row. */
INLINE void update_rows(const update_job *job, const layer *l, int64_t input, int64_t rows,
                        int64_t column, product sum, const step_list *list, real *theta) {
    int64_t width = panel_width(l->weights, column), outputs = l->weights.columns;
    real gradient[TILE_ROWS * PANEL];
    for (int64_t j = 0; !job->flat && j < rows * width; j += VB_CACHE_LINE / sizeof(real)) {
        __builtin_prefetch(theta + j, 1);
        __builtin_prefetch(theta + VB_SECOND_MOMENT * job->slot_size + j, 1);
    }
    sum.b += column;
    sum_tile(rows, width, &sum, list, gradient);
    if (job->flat) {
        copy_rows(job->flat + l->flat + input * outputs + column, outputs, gradient, width, rows,
                  smaller(PANEL, outputs - column));
    } else {
        ascend(job->constants, gradient, theta, job->slot_size, rows * width);
    }
}

/* After the backward pass the transposed weights sit in other cores' caches, and writing them would
 * stall. So prefetch, for writing, what refresh_transposed() is about to change. A cache line spans
 * the inputs of a few tiles, and the first two of those fetch half of the lines each. */
INLINE void claim_transposed(const layer *l, int64_t input, int64_t column) {
    const int64_t line = VB_CACHE_LINE / sizeof(real), tile = input % line / TILE_ROWS;
    if (l->transposed.cells && tile < 2) {
        const real *to = packed_cell(l->transposed, column, input);
        int64_t width = panel_width(l->weights, column), step = panel_width(l->transposed, input);
        for (int64_t o = tile; o < width; o += 2) {
            __builtin_prefetch(to + o * step, 1);
        }
    }
}

static void update_task(void *context, int64_t task, int thread) {
    (void)thread;
    static const real one = 1;
    const update_job *job = context;
    const patch p = job->patches[task];
    const layer *l = p.layer;
    const tape t = *p.tape;
    const real *delta = t.delta + p.stage->column;
    const int64_t input_column = p.stage->inputs[0].column; /* 0 for x, which may be sparse */
    const int64_t end = smaller(p.first_input + PATCH_INPUTS, l->weights.depth);
    const int64_t end_column = smaller(p.column + PATCH_COLUMNS, l->weights.columns);
    for (int64_t input = p.first_input; input < end; input += TILE_ROWS) {
        int64_t rows = smaller(TILE_ROWS, end - input);
        product sum = {t.value + input_column + input, 1, t.stride, delta, t.stride, t.rows};
        step_list list;
        bool sparse = !input_column && looks_sparse(sum, rows);
        if (sparse) {
            list_steps(sum, rows, &list);
        }
        for (int64_t column = p.column; column < end_column; column += PANEL) {
            if (!job->flat) {
                claim_transposed(l, input, column);
            }
            update_rows(job, l, input, rows, column, sum, sparse ? &list : NULL,
                        packed_cell(l->weights, input, column));
        }
    }
    for (int64_t column = p.column; column < end_column; column += PANEL) {
        if (end == l->weights.depth) {
            product sum = {&one, 0, 0, delta, t.stride, t.rows};
            update_rows(job, l, end, 1, column, sum, NULL, l->bias + column);
        }
        if (!job->flat) {
            refresh_transposed(l, p.first_input, end - p.first_input, column);
        }
    }
}

#endif
