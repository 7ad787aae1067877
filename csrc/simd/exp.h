/* The exponential and its relatives. Error bounds, here and in the other vector functions, are
 * relative, in units of the dtype's epsilon, for normal results; tests enforce them. */
#ifndef VB_SIMD_EXP_H
#define VB_SIMD_EXP_H

#include "simd/vector.h"

/* ln 2 in two parts; the first has so few bits that its product with an exponent is exact. */
#define LN2_HIGH BY_DTYPE(0.693359375f, 0x1.62e42feep-1)
#define LN2_LOW BY_DTYPE(-2.12194440e-4f, 0x1.a39ef35793c76p-33)
#define LN2 ((real)0.69314718055994531)
#define EXPONENT_BIAS BY_DTYPE(127, 1023)
#define LOG_SQRT_2PI 0.91893853320467274
/* Adding this rounds to an integer, and leaves that integer in the low bits. */
#define ROUNDER BY_DTYPE(0x1.8p23f, 0x1.8p52)
/* Beyond this, e^x is 0 or infinite. */
#define EXP_LIMIT BY_DTYPE(105.0f, 746.0)

/* x = n ln 2 + r with |r| <= ln(2) / 2, and e^r = 1 + r + r^2 quotient. `power` is 2^n
 * where that is normal, and zero for the next n below. */
typedef struct {
    vec n, r, quotient, power;
} exp_parts;

INLINE exp_parts split_exp(vec x) {
    /* A Chebyshev fit to (e^r - 1 - r) / r^2. */
#if VB_BITS == 32
    static const real c[] = {0.5f, 0.166665767f, 0.0416665542f, 8.36323288e-3f, 1.39262508e-3f};
#else
    static const real c[] = {0.5,
                             0.16666666666666671,
                             0.04166666666666667,
                             8.3333333333260831e-3,
                             1.3888888888883711e-3,
                             1.9841269875002279e-4,
                             2.4801587325677462e-5,
                             2.7557255170000887e-6,
                             2.755727347871858e-7,
                             2.5105312729622102e-8,
                             2.0914755325893202e-9};
#endif
    vec biased = fmadd(x, splat((real)1.4426950408889634), splat(ROUNDER + EXPONENT_BIAS));
    vec n = biased - (ROUNDER + EXPONENT_BIAS);
    vec r = fmadd(n, splat(-LN2_LOW), fmadd(n, splat(-LN2_HIGH), x));
    return (exp_parts){n, r, POLYNOMIAL(r, c), (vec)((bits)biased << MANTISSA_BITS)};
}

/* 2^n for a whole n that gives a normal number. */
INLINE vec power_of_two(vec n) {
    return (vec)((bits)(n + (ROUNDER + EXPONENT_BIAS)) << MANTISSA_BITS);
}

/* v 2^n for a whole n up to twice that range, with one rounding. */
INLINE vec times_power_of_two(vec v, vec n) {
#ifdef __AVX512F__
    return X86(scalef)(v, n);
#else
    vec half = fmadd(n, splat(0.5f), splat(ROUNDER)) - ROUNDER;
    return v * power_of_two(half) * power_of_two(n - half);
#endif
}

INLINE vec exp_of_rest(exp_parts p) {
    return fmadd(fmadd(p.quotient, p.r, splat(1)), p.r, splat(1));
}

/* e^x for x <= 0, or zero where that is under 2^-126.5. */
INLINE vec exp_of_negative(vec x) {
    exp_parts p = split_exp(at_least(x, -EXPONENT_BIAS * LN2));
    return exp_of_rest(p) * p.power;
}

/* The same for any x, up to the largest power of two. */
INLINE vec exp_saturating(vec x) {
    return exp_of_negative(at_most(x, EXPONENT_BIAS * LN2));
}

/* Error: 1.5. */
INLINE vec exp_vec(vec x) {
    exp_parts p = split_exp(at_most(at_least(x, -EXP_LIMIT), EXP_LIMIT));
    return times_power_of_two(exp_of_rest(p), p.n);
}

/* e^x - c = 2^n (e^r - 1) + (2^n - c), for c of 0 or 1 and an e^x that is normal. */
INLINE vec exp_less(vec x, vec c) {
    exp_parts p = split_exp(x);
    return fmadd(p.power, fmadd(p.r * p.r, p.quotient, p.r), p.power - c);
}

/* e^x - 1, for |x| <= 80. */
INLINE vec expm1_bounded(vec x) {
    return exp_less(x, splat(1));
}

/* Error: 2.5. */
INLINE vec expm1_vec(vec x) {
    return choose(WHERE(x > 80), exp_vec(x), expm1_bounded(at_most(at_least(x, -80), 80)));
}

/* e^x - 1 - x, the variance term of a Gaussian KL. Never negative. Error: 12. */
INLINE vec exp_excess(vec x) {
    exp_parts p = split_exp(x);
    return choose(WHERE(p.n == 0), x * x * p.quotient, expm1_vec(x) - x);
}

#endif
