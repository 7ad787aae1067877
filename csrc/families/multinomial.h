/* Poisson counts with the rates total x probability, given that they add up to the total. The
 * output has passed through a log-softmax. Each cell bears its share of the total's own density. */
#ifndef VB_FAMILIES_MULTINOMIAL_H
#define VB_FAMILIES_MULTINOMIAL_H

#include "families/poisson.h"

KNOWN(multinomial) {
    vec all = at_least(splat(total), 1), peak = poisson_peak(x) - x / all * poisson_peak(all);
    return (known){.peak = peak, .centre = log_anywhere(at_least(x, 1) / total)};
}

FAMILY(multinomial) {
    poisson_cells(x, k, outputs, sum, derivatives, fisher);
}

#endif
