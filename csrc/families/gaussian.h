/* -(logvar + (x - mean)^2 / variance) / 2. */
#ifndef VB_FAMILIES_GAUSSIAN_H
#define VB_FAMILIES_GAUSSIAN_H

#include "families/family.h"

KNOWN(gaussian) {
    return (known){.factor = exp_saturating(last * -0.5f)};
}

FAMILY(gaussian) {
    vec standard = (x - outputs[0]) * k.factor;
    sum->linear = fmadd(fmadd(standard, standard, outputs[1]), splat(-0.5f), sum->linear);
    derivatives[0] = standard * k.factor;
    derivatives[1] = fmadd(standard, standard, splat(-1)) * 0.5f;
    fisher[0] = k.factor * k.factor;
    fisher[1] = splat(0.5f);
}

#endif
