/* The part of log Gamma that Stirling's formula leaves, in which nothing large cancels. */
#ifndef VB_SIMD_GAMMA_H
#define VB_SIMD_GAMMA_H

#include "simd/activations.h"

/* log Gamma(a) - (a - 1/2) log a + a - log sqrt(2 pi), with its slope in log a, for an a of at
 * least 1e-35. The series serves from SHIFT on, and Gamma's recurrence leads there. Error: 16,
 * relative to 1 plus the value. */
INLINE dual stirling_error(vec a) {
    enum { SHIFT = BY_DTYPE(4, 10), TERMS = BY_DTYPE(4, 8) };
    static const real values[] = {1 / 12.0,   -1 / 360.0,      1 / 1260.0, -1 / 1680.0,
                                  1 / 1188.0, -691 / 360360.0, 1 / 156.0,  -3617 / 122400.0};
    static const real slopes[] = {-1 / 12.0,  1 / 120.0,     -1 / 252.0, 1 / 240.0,
                                  -1 / 132.0, 691 / 32760.0, -1 / 12.0,  3617 / 8160.0};
    const bits small = WHERE(a < (real)SHIFT);
    vec low = at_most(a, SHIFT), high = low + (real)SHIFT, inverse = 1 / choose(small, high, a);
    vec value = inverse * horner(inverse * inverse, values, TERMS);
    vec slope = inverse * horner(inverse * inverse, slopes, TERMS) * (a * inverse);
    vec factors = splat(1), factors_slope = splat(0);
    UNROLLED for (int k = 1; k < SHIFT; k++) {
        factors_slope = fmadd(factors_slope, low + (real)k, factors);
        factors *= low + (real)k;
    }
    vec log_ratio = log_vec(high / low), power = splat(1);
    UNROLLED for (int k = 1; k < SHIFT; k++) {
        power *= high;
    }
    vec moved = fmadd(low + 0.5f, log_ratio, log_vec(power / factors) - (real)SHIFT);
    vec moved_slope = fmadd(low, log_ratio - inverse / 2 - factors_slope / factors, splat(-0.5f));
    return (dual){value + choose(small, moved, splat(0)),
                  slope + choose(small, moved_slope, splat(0))};
}

#endif
