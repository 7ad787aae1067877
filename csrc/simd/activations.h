/* Activation functions, each with its slope. A slope that is not used is not computed. */
#ifndef VB_SIMD_ACTIVATIONS_H
#define VB_SIMD_ACTIVATIONS_H

#include "simd/log.h"
#include "vaeber.h"

typedef struct {
    vec value, slope;
} dual;

/* In float32 a rational fit up to where tanh rounds to 1, and else (e^2u - 1) / (e^2u + 1).
 * Error: 3.5. */
INLINE dual tanh_vec(vec u) {
#if VB_BITS == 32
    static const real top[] = {1, 0.133826852f, 3.49745713e-3f, 2.06358127e-5f, 1.33842768e-8f};
    static const real low[] = {1, 0.467160076f, 0.0258843563f, 3.28851631e-4f, 7.79024504e-7f};
    vec square = at_most(u * u, 81.36f);
    vec value = at_most(at_least(u * POLYNOMIAL(square, top) / POLYNOMIAL(square, low), -1), 1);
#else
    vec grown = expm1_bounded(at_most(at_least(u + u, -40), 40));
    vec value = grown / (grown + 2);
#endif
    return (dual){value, fmadd(-value, value, splat(1))};
}

/* The logistic function of u, given small = e^-|u|. */
INLINE dual sigmoid_from(vec u, vec small) {
    vec large = 1 / (small + 1);
    return (dual){choose(WHERE(u < 0), small, splat(1)) * large, small * large * large};
}

/* Error: 3. */
INLINE dual sigmoid(vec u) {
    return sigmoid_from(u, exp_of_negative(-magnitude(u)));
}

/* log(1 + e^u) = max(u, 0) + log(1 + e^-|u|). Error: 3. */
INLINE dual softplus(vec u) {
    vec small = exp_of_negative(-magnitude(u));
    return (dual){at_least(u, 0) + log1p_vec(small), sigmoid_from(u, small).value};
}

/* The normal CDF. Its tail at a = |u| is e^(-a^2 / 2) P(t) / (a + 4), t = (a - 4) / (a + 4), where
 * P is a Chebyshev fit. Error: 5 + u^2 / 2 for u < 0, from rounding the square; else 5. */
INLINE dual normal_cdf(vec u) {
#if VB_BITS == 32
    static const real c[] = {0.755285139f,   -0.607896594f,   0.387136683f,    -0.186523307f,
                             0.0604061855f,  -7.52540242e-3f, -3.52097282e-3f, 1.56688169e-3f,
                             1.88996519e-4f, -1.25558386e-4f};
#else
    static const real c[] = {0.75528513041575153,    -0.60789664197189085,   0.38713740074220451,
                             -0.18652185795978692,   0.060396574891366597,   -7.5401889627454121e-3,
                             -3.479692374093425e-3,  1.6308184012054895e-3,  1.3334435888957091e-4,
                             -2.3109449502025509e-4, -1.9083833918911289e-6, 3.5142622827763733e-5,
                             7.1646936023436911e-7,  -5.9141532077690857e-6, -6.2737157875147046e-7,
                             1.0106593524647589e-6,  2.6488374333670939e-7,  -1.4340795532318193e-7,
                             -7.5038215381793959e-8, 7.3518990040142761e-9,  1.1627945885955582e-8,
                             2.1373040012816807e-9};
#endif
    vec a = at_most(magnitude(u), BY_DTYPE(15, 40));
    vec bell = exp_of_negative(a * a * -0.5f), inverse = 1 / (a + 4);
    vec tail = bell * POLYNOMIAL((a - 4) * inverse, c) * inverse;
    return (dual){choose(WHERE(u < 0), tail, 1 - tail), bell * (real)0.39894228040143268};
}

/* u gate(u). */
INLINE dual gated(vec u, dual gate) {
    return (dual){u * gate.value, fmadd(u, gate.slope, gate.value)};
}

/* The gate of GELU's tanh form: (1 + tanh y) / 2 = sigmoid(2 y). Error: 4 + 4 |y| for u < 0. */
INLINE dual cubic_gate(vec u) {
    const real gain = (real)1.5957691216057307, cubic = (real)(1.5957691216057307 * 0.044715);
    vec square = at_most(u * u, 1e4f);
    dual gate = sigmoid(u * fmadd(square, splat(cubic), splat(gain)));
    return (dual){gate.value, gate.slope * fmadd(square, splat(3 * cubic), splat(gain))};
}

#endif
