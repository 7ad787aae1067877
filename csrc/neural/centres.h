/* The centres that draws are offset from, in floats, and how far a rounded layer's errors can move
 * log p(x | z) near each. A backward pass gives that, so it allows for the row's residuals, its
 * likelihood's sharpness, and all that later layers do to an error. */
#ifndef VB_NEURAL_CENTRES_H
#define VB_NEURAL_CENTRES_H

#include "neural/input.h"
#include "neural/program.h"
#include "ops/offsets.h"

#define LEAST_SLOPE 0.1f
#define LEAST_FISHER 0.0025f

/* The variance of a draw's error in nats, for a step of 1 in its offsets and for squares of 1.
 * `aligned` is the part of `weights` that counts where the gradient moves with the offsets. */
typedef struct {
    real offsets, weights, aligned;
} sensitivity;

typedef struct {
    double log_p;
    real cells;     /* how many share the Fisher information, in effect */
    real roundings; /* the variance of log p from the floats' own rounding */
} centre_facts;

/* A thread's latest centres: `held[1]` rows from row `held[0]` on. */
typedef struct {
    int64_t *held;
    tape tape;
    real *outputs; /* a tape of the rounded stages' outputs before their functions */
    real *x;
    centre_facts *facts;
    sensitivity *sensitivities; /* for each row and layer */
} centre_set;

static centre_set carve_centres(vb_arena *arena, const vb_network *net, int64_t rows) {
    centre_set c;
    c.held = vb_carve(arena, 1, 2, sizeof(int64_t));
    c.tape = carve_tape(arena, net->programs[VB_DECODE_KEPT].stride, rows, true);
    c.outputs = vb_carve(arena, rows, c.tape.stride, sizeof(real));
    c.x = vb_carve(arena, rows, net->row_cells, sizeof(real));
    c.facts = vb_carve(arena, rows, 1, sizeof(centre_facts));
    c.sensitivities = vb_carve(arena, rows, net->n_layers, sizeof(sensitivity));
    return c;
}

/* The stage of the centres' program that has this rounded layer. */
INLINE const vb_stage *centre_stage(const vb_network *net, int64_t rounded) {
    const vb_stage *s = net->programs[VB_DECODE_KEPT].stages;
    while (s->rounded != rounded) {
        s++;
    }
    return s;
}

/* A centre that fits x perfectly has no gradient, though its draws have. So each output's delta
 * gains its Fisher weight in the square, and where that is the larger part an arbitrary sign. Gives
 * `centre_facts.cells`. */
static real add_typical_gradient(const vb_network *net, const real *x, tape t, int64_t row) {
    const vb_stage *outputs = net->programs[VB_DECODE_KEPT].outputs;
    vec sum = splat(0), squares = splat(0);
    for (const vb_term *term = net->terms; term < net->terms + net->n_terms; term++) {
        for (int64_t first = 0; first < term->width; first += STRIP_WIDTH) {
            const int64_t at = row * t.stride + first;
            const strip s = strip_of(net, term, outputs, x, first, t.value + at, 0);
            real weights[VB_MAX_OUTPUTS * STRIP_WIDTH];
            FAMILIES[term->family].fisher(&s, 1, weights);
            for (int k = 0; k < VB_MAX_OUTPUTS; k++) {
                for (int64_t j = 0; term->outputs[k] >= 0 && j < s.count; j += LANES) {
                    const int64_t column = outputs[term->outputs[k]].column + j;
                    vec weight = at_least(load(weights + k * STRIP_WIDTH + j), LEAST_FISHER);
                    weight = choose(observed_lanes(&s, j), weight, splat(0));
                    vec own = load(t.delta + at + column);
                    vec size = square_root(fmadd(own, own, weight));
                    vec arbitrary = as_reals(random_words(0, first + column));
                    vec sign = choose(WHERE(own * own > weight), own, arbitrary);
                    store(t.delta + at + column, (vec)((bits)size | sign_of(sign)));
                    sum += weight;
                    squares = fmadd(weight, weight, squares);
                }
            }
        }
    }
    return (real)fmax(1, pow(lane_sum(sum), 2) / lane_sum(squares));
}

/* The sum over pixels and channels of (cell times its channel's factor)^2, where the factors of one
 * pixel are `apart` cells before the next one's. */
static real scaled_squares(const real *cells, const real *factors, int64_t apart, int64_t pixels,
                           int64_t channels) {
    vec squares = splat(0);
    for (int64_t pixel = 0; pixel < pixels; pixel++, cells += channels, factors += apart) {
        for (int64_t j = 0; j < channels; j += LANES) {
            vec v = keep_first(load(cells + j) * load(factors + j), channels - j, 0);
            squares = fmadd(v, v, squares);
        }
    }
    return (real)lane_sum(squares);
}

/* Pixels share their weights, and so those errors, which add up where the delta is smooth. This is
 * the largest `scaled_squares` of its sums over runs of 1, 4, 16, ... pixels. It spoils the delta.
 */
static real smoothest_squares(real *delta, const real *steps, int64_t pixels, int64_t channels) {
    enum { RUN = 4 };
    real most = scaled_squares(delta, steps, 0, pixels, channels);
    for (; pixels > 1; pixels = ceil_div(pixels, RUN)) {
        for (int64_t run = 0; run * RUN < pixels; run++) {
            for (int64_t j = 0; j < channels; j += LANES) {
                vec sum = splat(0);
                for (int64_t pixel = run * RUN; pixel < smaller(pixels, run * RUN + RUN); pixel++) {
                    sum += load(delta + pixel * channels + j);
                }
                store_some(delta + run * channels + j, sum, channels - j);
            }
        }
        real squares = scaled_squares(delta, steps, 0, ceil_div(pixels, RUN), channels);
        most = squares > most ? squares : most;
    }
    return most;
}

/* Both run just after a stage's backward pass. A chain of n FMAs errs by about epsilon sqrt(n / 24)
 * of its partial sums, which wander from the bias to the output. */
static real float_variance(const vb_network *net, const vb_stage *s, centre_set c, int64_t row) {
    const layer *l = layer_of(net, s);
    const int64_t at = row * c.tape.stride, channels = l->weights.columns;
    const real *delta = c.tape.delta + at + s->column;
    real sizes = scaled_squares(delta, c.outputs + at + s->column, 0, 1, s->width) +
                 scaled_squares(delta, l->bias, 0, s->width / channels, channels);
    if (s->rounded >= 0) {
        const rounded_layer r = rounded_layer_of(s, net->layers);
        const int64_t in = at + s->inputs[0].column;
        sizes +=
            scaled_squares(c.tape.delta + in, c.tape.value + in, 0, 1, r.pixels * r.channels) / 3;
    }
    return sizes / 2 * (real)l->weights.depth * (FLT_EPSILON * FLT_EPSILON / 24);
}

/* Rounding to a step of 1 gives an error of variance 1 / 12. */
static void weigh_errors(const vb_network *net, const vb_stage *s, centre_set c, int64_t row) {
    const rounded_layer r = rounded_layer_of(s, net->layers);
    const int64_t channels = r.layer->weights.columns, pixels = r.layer->table[0];
    const real *back = c.tape.delta + row * c.tape.stride + s->inputs[0].column;
    const real *inverse = r.layer->constants + padded(r.channels);
    real *delta = c.tape.delta + row * c.tape.stride + s->column;
    sensitivity *to = c.sensitivities + row * net->n_layers + s->rounded;
    to->offsets = scaled_squares(back, inverse, 0, r.pixels, r.channels) / 12;
    /* What it would be on average, in case the arbitrary signs happen to cancel. */
    const real usual = scaled_squares(delta, r.layer->bias, 0, pixels, channels) * 0x1p32f / 12;
    to->offsets = usual / r.taps > to->offsets ? usual / r.taps : to->offsets;
    to->weights = smoothest_squares(delta, r.layer->bias, pixels, channels) / 12;
    to->weights *= r.taps / (real)r.pixels;
    /* An output's gradient moves along each latent in its own way. Further back, they merge. */
    to->aligned =
        to->weights / (s < net->programs[VB_DECODE_KEPT].outputs ? 1 : sqrtf((real)net->m));
}

/* A unit that is dead or saturated at the centre may not be so for a draw. With a least slope, one
 * whose weights are out of all proportion still counts. */
static void wake_units(const vb_stage *s, tape t) {
    for (real *row = t.slope + s->column; t.rows--; row += t.stride) {
        for (int64_t j = 0; j < s->width; j += LANES) {
            vec slope = load(row + j);
            store(row + j,
                  choose(WHERE(magnitude(slope) < LEAST_SLOPE), splat(LEAST_SLOPE), slope));
        }
    }
}

/* Whether it has weights, and is rounded or follows a stage that is. */
INLINE bool multiplies_errors(const vb_network *net, const vb_stage *s) {
    return s->inputs[0].delta && s->layer >= 0 && layer_of(net, s)->weights.depth;
}

/* For the rows of x that are `held`, whose z is on the tape. */
static void decode_centres(const vb_network *net, const vb_matrix *x, centre_set c) {
    const program *p = &net->programs[VB_DECODE_KEPT];
    const tape t = c.tape;
    for (int64_t i = 0; i < t.rows; i++) {
        load_row(net, x, c.held[0] + i, false, c.x + i * net->row_cells);
        load_context(net, c.x + i * net->row_cells, t, i, 1);
    }
    for (const vb_stage *s = p->stages; s < p->end; s++) {
        vb_stage op_alone = *s;
        op_alone.n_functions = 0;
        run_stage(net, &op_alone, t, 0, s->width);
        if (multiplies_errors(net, s)) {
            copy_rows(c.outputs + s->column, t.stride, t.value + s->column, t.stride, t.rows,
                      s->width);
        }
        apply_functions(s, t, 0, s->width);
        if (s->n_functions) {
            wake_units(s, t);
        }
    }
    for (int64_t i = 0; i < t.rows; i++) {
        const real *row = c.x + i * net->row_cells;
        c.facts[i] = (centre_facts){.log_p = likelihood_gradient(net, row, t, i)};
        c.facts[i].cells = add_typical_gradient(net, row, t, i);
    }
    for (const vb_stage *s = p->end; s > p->stages;) {
        backward_stage(net, --s, t);
        for (int64_t i = 0; multiplies_errors(net, s) && i < t.rows; i++) {
            c.facts[i].roundings += float_variance(net, s, c, i);
            if (s->rounded >= 0) {
                weigh_errors(net, s, c, i);
            }
        }
    }
}

#endif
