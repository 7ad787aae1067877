/* A negative binomial, or with some chance a zero. The outputs are log mean, the logit of that
 * chance, and log theta. */
#ifndef VB_FAMILIES_ZINB_H
#define VB_FAMILIES_ZINB_H

#include "families/negative_binomial.h"

KNOWN(zinb) {
    return negative_binomial_known(x, last, total);
}

FAMILY(zinb) {
    const vec logit = outputs[1], counts[] = {outputs[0], outputs[2]};
    const bits counted = WHERE(x > 0);
    vec slopes[2], weights[2];
    lane_totals plain = {splat(0), splat(0)};
    negative_binomial_cells(x, k, counts, &plain, slopes, weights);
    vec small = exp_of_negative(-magnitude(logit)), lead = plain.linear - logit;
    vec lesser = exp_of_negative(-magnitude(lead));
    vec either = choose(WHERE(lead < 0), logit, plain.linear) + log1p_vec(lesser);
    sum->linear += choose(counted, plain.linear, either) - at_least(logit, 0);
    sum->excess = fmadd(sum->excess, small, sum->excess + small);

    vec chance = sigmoid_from(logit, small).value;
    vec own = choose(counted, splat(1), sigmoid_from(lead, lesser).value);
    derivatives[0] = own * slopes[0];
    derivatives[1] = 1 - own - chance;
    derivatives[2] = own * slopes[1];
    vec log_zero = -k.shape * softplus(outputs[0] - outputs[2]).value;
    vec zero = exp_of_negative(log_zero), inflated = sigmoid(logit - log_zero).value;
    fisher[0] = at_least((1 - chance) * weights[0] * (1 - weights[0] * zero * inflated), 0);
    fisher[1] = chance * (1 - chance) * (1 - zero) * inflated;
    fisher[2] = (1 - chance) * weights[1];
}

#endif
