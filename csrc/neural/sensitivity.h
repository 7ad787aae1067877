/* How far a rounded layer's errors can move log p(x | z) near a row's centre. A backward pass gives
 * that, so it allows for the row's residuals, its likelihood's sharpness, and all that later layers
 * do to an error. */
#ifndef VB_NEURAL_SENSITIVITY_H
#define VB_NEURAL_SENSITIVITY_H

#include "neural/noise.h"
#include "neural/program.h"
#include "ops/offsets.h"

/* What is flat at the centre may not be so for a draw. */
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

/* This and the next take one row, just after a stage's backward pass. A chain of n FMAs errs by
 * about epsilon sqrt(n / 24) of its partial sums, which wander from the bias to the output. */
static real float_variance(const vb_network *net, const vb_stage *s, tape t, const real *outputs) {
    const layer *l = layer_of(net, s);
    const int64_t channels = l->weights.columns;
    const real *delta = t.delta + s->column;
    real sizes = scaled_squares(delta, outputs + s->column, 0, 1, s->width) +
                 scaled_squares(delta, l->bias, 0, s->width / channels, channels);
    if (s->rounded >= 0) {
        const rounded_layer r = rounded_layer_of(s, net->layers);
        const int64_t in = s->inputs[0].column;
        sizes += scaled_squares(t.delta + in, t.value + in, 0, 1, r.pixels * r.channels) / 3;
    }
    return sizes / 2 * (real)l->weights.depth * (FLT_EPSILON * FLT_EPSILON / 24);
}

/* Rounding to a step of 1 gives an error of variance 1 / 12. */
static sensitivity sensitivity_of(const vb_network *net, const vb_stage *s, tape t) {
    const rounded_layer r = rounded_layer_of(s, net->layers);
    const int64_t channels = r.layer->weights.columns, pixels = r.layer->table[0];
    const real *back = t.delta + s->inputs[0].column;
    const real *inverse = r.balance + padded(r.channels);
    real *delta = t.delta + s->column;
    sensitivity found;
    found.offsets = scaled_squares(back, inverse, 0, r.pixels, r.channels) / 12;
    /* What it would be on average, in case the arbitrary signs happen to cancel. */
    const real usual = scaled_squares(delta, r.layer->bias, 0, pixels, channels) * 0x1p32f / 12;
    found.offsets = usual / r.taps > found.offsets ? usual / r.taps : found.offsets;
    found.weights = smoothest_squares(delta, r.layer->bias, pixels, channels) / 12;
    found.weights *= r.taps / (real)r.pixels;
    /* An output's gradient moves along each latent in its own way. Further back, they merge. */
    found.aligned =
        found.weights / (s < net->programs[VB_DECODE_KEPT].outputs ? 1 : sqrtf((real)net->m));
    return found;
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

#endif
