/* peak - x (e^v - 1 - v), for v = log rate - log x; or -rate for x = 0. Unlike the terms of
 * x log rate - rate - log x!, these never cancel (Loader 2000). */
#ifndef VB_FAMILIES_POISSON_H
#define VB_FAMILIES_POISSON_H

#include "families/family.h"

/* log p(x | rate = x). */
INLINE vec poisson_peak(vec x) {
    vec count = at_least(x, 1);
    vec fall = fmadd(log_vec(count), splat(0.5f), stirling_error(count).value);
    return choose(WHERE(x > 0), -fall - (real)LOG_SQRT_2PI, splat(0));
}

KNOWN(poisson) {
    return (known){.peak = poisson_peak(x), .centre = log_vec(at_least(x, 1))};
}

FAMILY(poisson) {
    vec v = outputs[0] - k.centre, ratio = exp_vec(v);
    sum->linear += k.peak - choose(WHERE(x > 0), x * exp_excess(v), ratio);
    fisher[0] = at_least(x, 1) * ratio;
    derivatives[0] = x - fisher[0];
}

#endif
