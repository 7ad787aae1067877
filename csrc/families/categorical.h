/* The log-probability of a class. Its cells are the classes, with x = 1 for the one that was seen,
 * and its output has passed through a log-softmax. */
#ifndef VB_FAMILIES_CATEGORICAL_H
#define VB_FAMILIES_CATEGORICAL_H

#include "families/family.h"

NOTHING_KNOWN(categorical)

FAMILY(categorical) {
    sum->linear += choose(WHERE(x > 0), outputs[0], splat(0));
    derivatives[0] = x;
    fisher[0] = exp_of_negative(outputs[0]);
}

#endif
