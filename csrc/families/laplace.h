/* -log scale - |x - location| / scale. The second output is 2 log scale. */
#ifndef VB_FAMILIES_LAPLACE_H
#define VB_FAMILIES_LAPLACE_H

#include "families/family.h"

KNOWN(laplace) {
    return (known){.factor = exp_vec(last * -0.5f)};
}

FAMILY(laplace) {
    vec gap = x - outputs[0], distance = magnitude(gap) * k.factor;
    sum->linear -= fmadd(outputs[1], splat(0.5f), distance);
    derivatives[0] = choose(WHERE(gap < 0), -k.factor, k.factor);
    derivatives[1] = (distance - 1) * 0.5f;
    fisher[0] = k.factor * k.factor;
    fisher[1] = splat(0.25f);
}

#endif
