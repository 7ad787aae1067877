/* peak - log scale - (df + 1) / 2 log(1 + s^2 / df), for s = (x - location) / scale. The outputs
 * are the location, 2 log scale and log df. The peak, which a normal would have at 0, is h log(1 +
 * 1 / df) - 1/2 + e(h + 1/2) - e(h), for h = df / 2 and the Stirling error e. */
#ifndef VB_FAMILIES_STUDENT_T_H
#define VB_FAMILIES_STUDENT_T_H

#include "families/family.h"

KNOWN(student_t) {
    vec log_df = limited_log_shape(last), df = exp_vec(log_df), half = df / 2;
    vec errors = stirling_error(half + 0.5f).value - stirling_error(half).value;
    vec peak = fmadd(half, log1p_vec(1 / df), errors - 0.5f) + at_most(last - log_df, 0) / 2;
    return (known){.peak = peak, .factor = exp_vec(log_df * -0.5f), .shape = df};
}

FAMILY(student_t) {
    vec df = k.shape, half = df / 2, weight = half + 0.5f;
    vec unit = exp_vec(outputs[1] * -0.5f) * k.factor, t = (x - outputs[0]) * unit;
    vec square = at_most(t * t, 0x1p100f), fall = log1p_vec(square);
    bits far = WHERE(square == 0x1p100f);
    if (any(far)) {
        fall = choose(far, 2 * log_anywhere(magnitude(t)), fall);
    }
    sum->linear += k.peak - fmadd(weight, fall, outputs[1] * 0.5f);
    vec share = square / (square + 1);
    derivatives[0] = 2 * weight * unit * choose(far, 1 / t, t / (square + 1));
    derivatives[1] = fmadd(weight, share, splat(-0.5f));
    vec errors = stirling_error(weight).slope * half / weight - stirling_error(half).slope;
    derivatives[2] = half * (log1p_vec(1 / df) - 1 / (df + 1) - fall) + errors + weight * share;
    fisher[0] = unit * unit * df * ((df + 1) / (df + 3));
    fisher[1] = half / (df + 3);
    fisher[2] = 3.5f / fmadd(df, df + 3.5f, splat(3.5f)); /* within 3% */
}

#endif
