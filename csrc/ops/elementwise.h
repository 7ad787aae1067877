/* The functions that a stage applies to its op's output, in place. Each gives its value and slope
 * at u; `a` holds its attributes. src/vaeber/model/ops/elementwise.py has their twins. */
#ifndef VB_OPS_ELEMENTWISE_H
#define VB_OPS_ELEMENTWISE_H

#include "ops/tape.h"
#include "simd/activations.h"

#define EACH_FUNCTION(X)                                                                           \
    X(tanh)                                                                                        \
    X(relu)                                                                                        \
    X(leaky_relu)                                                                                  \
    X(elu)                                                                                         \
    X(softplus)                                                                                    \
    X(sigmoid)                                                                                     \
    X(gelu)                                                                                        \
    X(gelu_tanh)                                                                                   \
    X(silu)                                                                                        \
    X(exp)                                                                                         \
    X(log)                                                                                         \
    X(log1p)                                                                                       \
    X(sqrt)                                                                                        \
    X(square)                                                                                      \
    X(reciprocal)                                                                                  \
    X(abs)                                                                                         \
    X(is_zero)                                                                                     \
    X(scale_shift)                                                                                 \
    X(sigma_to_logvar)                                                                             \
    X(clip)                                                                                        \
    X(log_sigma_to_logvar)                                                                         \
    X(softplus_to_logvar)

#define FUNCTION(name) INLINE dual name##_function(vec u, UNUSED const real *a)

FUNCTION(tanh) {
    return tanh_vec(u);
}

FUNCTION(relu) {
    return (dual){at_least(u, 0), choose(WHERE(u > 0), splat(1), splat(0))};
}

FUNCTION(leaky_relu) {
    vec slope = choose(WHERE(u > 0), splat(1), splat(a[0]));
    return (dual){u * slope, slope};
}

FUNCTION(elu) {
    vec below = a[0] * expm1_bounded(at_most(at_least(u, -80), 0));
    return (dual){choose(WHERE(u > 0), u, below), choose(WHERE(u > 0), splat(1), below + a[0])};
}

FUNCTION(softplus) {
    return softplus(u);
}

FUNCTION(sigmoid) {
    return sigmoid(u);
}

FUNCTION(gelu) {
    return gated(u, normal_cdf(u));
}

FUNCTION(gelu_tanh) {
    return gated(u, cubic_gate(u));
}

FUNCTION(silu) {
    return gated(u, sigmoid(u));
}

FUNCTION(exp) {
    vec value = exp_vec(u);
    return (dual){value, value};
}

FUNCTION(log) {
    return (dual){log_anywhere(u), 1 / u};
}

FUNCTION(log1p) {
    bits near = WHERE(u >= -0.5f) & WHERE(u <= 0x1p100f);
    return (dual){any(~near) ? choose(near, log1p_vec(u), log_anywhere(1 + u)) : log1p_vec(u),
                  1 / (1 + u)};
}

FUNCTION(sqrt) {
    vec root = square_root(u);
    return (dual){root, 0.5f / root};
}

FUNCTION(square) {
    return (dual){u * u, u + u};
}

FUNCTION(reciprocal) {
    vec inverse = 1 / u;
    return (dual){inverse, -inverse * inverse};
}

FUNCTION(abs) {
    return (dual){magnitude(u), choose(WHERE(u < 0), splat(-1), splat(1))};
}

FUNCTION(is_zero) {
    return (dual){choose(WHERE(u == 0), splat(1), splat(0)), splat(0)};
}

FUNCTION(scale_shift) {
    return (dual){fmadd(u, splat(a[0]), splat(a[1])), splat(a[0])};
}

FUNCTION(sigma_to_logvar) {
    return (dual){2 * log_anywhere(magnitude(u)), 2 / u};
}

FUNCTION(clip) {
    vec clipped = at_most(at_least(u, a[0]), a[1]);
    return (dual){clipped, choose(WHERE(u == clipped), splat(1), splat(0))};
}

FUNCTION(log_sigma_to_logvar) {
    return (dual){2 * u, splat(2)};
}

/* Below -40, log softplus(u) is u to every digit, and softplus itself soon underflows. */
FUNCTION(softplus_to_logvar) {
    dual sigma = softplus(at_least(u, -40));
    bits logarithm = WHERE(u >= -40) & WHERE(u <= REAL_MAX);
    return (dual){2 * choose(logarithm, log_vec(sigma.value), u), 2 * sigma.slope / sigma.value};
}

/* Applies f to `count` of a stage's columns. After the stage's first function, slopes multiply. */
INLINE void apply_function(dual (*f)(vec, const real *), const vb_stage *s, int64_t index, tape t,
                           int64_t count) {
    real a[VB_MAX_ATTRIBUTES];
    for (int k = 0; k < VB_MAX_ATTRIBUTES; k++) {
        a[k] = (real)s->functions[index].attributes[k];
    }
    for (int64_t row = 0, first = s->column; row < t.rows; row++, first += t.stride) {
        for (int64_t j = first; j < first + count; j += LANES) {
            dual result = f(load(t.value + j), a);
            store(t.value + j, result.value);
            if (t.slope) {
                store(t.slope + j, index ? result.slope * load(t.slope + j) : result.slope);
            }
        }
    }
}

#define DEFINE_FUNCTION(name)                                                                      \
    static void apply_##name(const vb_stage *s, int64_t index, tape t, int64_t count) {            \
        apply_function(name##_function, s, index, t, count);                                       \
    }
EACH_FUNCTION(DEFINE_FUNCTION)

#define LIST_FUNCTION(name) {#name, apply_##name},
static const struct {
    const char *name;
    void (*apply)(const vb_stage *, int64_t index, tape, int64_t count);
} FUNCTIONS[] = {EACH_FUNCTION(LIST_FUNCTION)};

/* All of a stage's functions, on `count` of its columns after the first `skipped`. */
static void apply_functions(const vb_stage *s, tape t, int64_t skipped, int64_t count) {
    t.value += skipped;
    t.slope = t.slope ? t.slope + skipped : NULL;
    for (int64_t k = 0; k < s->n_functions; k++) {
        FUNCTIONS[s->functions[k].index].apply(s, k, t, count);
    }
}

#endif
