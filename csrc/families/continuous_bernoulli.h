/* x l - max(l, 0) - log((1 - e^-|l|) / |l|), for a logit l (Loaiza-Ganem and Cunningham 2019). */
#ifndef VB_FAMILIES_CONTINUOUS_BERNOULLI_H
#define VB_FAMILIES_CONTINUOUS_BERNOULLI_H

#include "families/family.h"

NOTHING_KNOWN(continuous_bernoulli)

FAMILY(continuous_bernoulli) {
    vec logit = outputs[0], size = at_least(magnitude(logit), BY_DTYPE(0x1p-30f, 0x1p-60));
    vec rise = -expm1_bounded(at_least(-size, -80));
    sum->linear += fmadd(x, logit, -at_least(logit, 0)) + log_anywhere(size / rise);
    vec upper = exp_excess(-size) / (size * rise), square = size * size;
    derivatives[0] = x - choose(WHERE(logit < 0), 1 - upper, upper);
    fisher[0] = choose(WHERE(size < 0.25f), (1 - square / 20) / 12,
                       1 / square - (1 - rise) / (rise * rise));
}

#endif
