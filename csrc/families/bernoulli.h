/* x l - max(l, 0) - log(1 + e^-|l|), for a logit l. */
#ifndef VB_FAMILIES_BERNOULLI_H
#define VB_FAMILIES_BERNOULLI_H

#include "families/family.h"

NOTHING_KNOWN(bernoulli)

FAMILY(bernoulli) {
    vec logit = outputs[0], small = exp_of_negative(-magnitude(logit));
    sum->linear += fmadd(x, logit, -at_least(logit, 0));
    sum->excess = multiply_up(sum->excess, small);
    dual chance = sigmoid_from(logit, small);
    derivatives[0] = x - chance.value;
    fisher[0] = chance.slope;
}

#endif
