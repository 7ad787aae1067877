/* Logarithms. */
#ifndef VB_SIMD_LOG_H
#define VB_SIMD_LOG_H

#include "simd/exp.h"

#define SQRT_HALF ((real)0.70710678118654752)

/* The whole n for which x / 2^n is in [sqrt(1/2), sqrt(2)), for a positive normal x. */
INLINE vec nearest_exponent(vec x) {
    bits shifted = (bits)x + ((bits)splat(1) - (bits)splat(SQRT_HALF));
    return (vec)(shifted >> MANTISSA_BITS | (bits)splat(ROUNDER)) - (ROUNDER + EXPONENT_BIAS);
}

/* n ln 2 + log(1 + f), by log(1 + f) = 2 atanh(s) = f - s (f - s^2 P(s^2)) for s = f / (2 + f). */
INLINE vec log_from(vec n, vec f) {
    /* A Chebyshev fit to (2 atanh(s) / s - 2) / s^2. */
#if VB_BITS == 32
    static const real c[] = {0.666666851f, 0.399887577f, 0.295809859f};
#else
    static const real c[] = {0.66666666666666697, 0.39999999999898891, 0.28571428626253838,
                             0.22222211089379496, 0.18182892432536871, 0.15331611722055008,
                             0.14617807153417325};
#endif
    vec s = f / (f + 2), square = s * s;
    vec reduced = fmadd(s, fmadd(square, POLYNOMIAL(square, c), -f), f);
    return fmadd(n, splat(LN2_HIGH), fmadd(n, splat(LN2_LOW), reduced));
}

/* For a positive, normal, finite x. Error: 1.5. */
INLINE vec log_vec(vec x) {
    const bits root = (bits)splat(SQRT_HALF), fraction = (((bits){0} + 1) << MANTISSA_BITS) - 1;
    return log_from(nearest_exponent(x), (vec)((((bits)x - root) & fraction) + root) - 1);
}

/* For any x, where a denormal counts as zero. */
INLINE vec log_anywhere(vec x) {
    bits ordinary = WHERE(x >= BY_DTYPE(FLT_MIN, DBL_MIN)) & WHERE(x <= REAL_MAX);
    vec other = choose(WHERE(x < 0), splat(NAN), choose(WHERE(x < 1), splat(-INFINITY), x));
    return choose(ordinary, log_vec(x), other);
}

/* log(1 + x) for -1/2 <= x <= 2^100, where 1 + x = 2^n (1 + f). Error: 1.5. */
INLINE vec log1p_vec(vec x) {
    vec n = nearest_exponent(x + 1), scale = power_of_two(-n);
    return log_from(n, fmadd(x, scale, scale - 1));
}

#endif
