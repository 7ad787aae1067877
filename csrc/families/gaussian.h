/* -(logvar + (x - mean)^2 / variance) / 2. */
#ifndef VB_FAMILIES_GAUSSIAN_H
#define VB_FAMILIES_GAUSSIAN_H

#include "families/family.h"

FAMILY(gaussian) {
    vec mean = outputs[0], logvar = outputs[1];
    vec inverse_sigma = exp_vec(logvar * -0.5f), standard = (x - mean) * inverse_sigma;
    sum->linear = fmadd(fmadd(standard, standard, logvar), splat(-0.5f), sum->linear);
    derivatives[0] = standard * inverse_sigma;
    derivatives[1] = fmadd(standard, standard, splat(-1)) * 0.5f;
    fisher[0] = inverse_sigma * inverse_sigma;
    fisher[1] = splat(0.5f);
}

#endif
