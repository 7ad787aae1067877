/* A negative binomial, or with some chance a zero. The outputs are log mean, the logit of that
 * chance, and log theta. */
#ifndef VB_FAMILIES_ZINB_H
#define VB_FAMILIES_ZINB_H

#include "families/negative_binomial.h"

/* e^-|u|, but never less than e^-80, which spares the steps for an underflow. */
INLINE vec decay(vec u) {
    return exp_less(at_least(-magnitude(u), -80), splat(0));
}

KNOWN(zinb) {
    return negative_binomial_known(x, last, total);
}

FAMILY(zinb) {
    const vec logit = outputs[1], counts[] = {outputs[0], outputs[2]};
    const bits counted = WHERE(x > 0);
    vec slopes[2], weights[2];
    running_sum plain = {0};
    negative_binomial_cells(x, k, counts, &plain, slopes, weights);
    vec small = decay(logit), lead = plain.linear - logit;
    vec lesser = decay(lead);
    sum->linear += choose(~counted & WHERE(lead < 0), logit, plain.linear) - at_least(logit, 0);
    sum->surplus = multiply_up(sum->surplus, choose(counted, splat(0), lesser));
    sum->excess = multiply_up(sum->excess, small);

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
