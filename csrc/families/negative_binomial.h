/* The outputs are log mean and log theta, for a variance of mean + mean^2 / theta.
 *
 * For x > 0 it is peak + a u - (x + theta) log(1 + a (e^u - 1) / (x + theta)), where a is the
 * smaller of x and theta, and u is log mean - log x, or minus that if a is theta. Nothing larger
 * than sqrt(a) cancels there. For x = 0 it is -theta log(1 + e^u), with u = log mean - log theta.
 */
#ifndef VB_FAMILIES_NEGATIVE_BINOMIAL_H
#define VB_FAMILIES_NEGATIVE_BINOMIAL_H

#include "families/poisson.h"

KNOWN(negative_binomial) {
    vec log_theta = limited_log_shape(last), theta = exp_vec(log_theta), both = x + theta;
    known k = {splat(0), log_theta, splat(1), theta};
    bits counted = WHERE(x > 0);
    if (any(counted)) {
        vec errors = stirling_error(both).value - stirling_error(theta).value;
        vec peak = poisson_peak(x) + errors +
                   fmadd(log_vec(theta / both), splat(0.5f), at_most(last - log_theta, 0));
        k.peak = choose(counted, peak, k.peak);
        k.centre = choose(counted, log_vec(at_least(x, 1)), k.centre);
        k.factor = choose(counted, choose(WHERE(x > theta), theta, x) / both, k.factor);
    }
    return k;
}

FAMILY(negative_binomial) {
    const real reach = BY_DTYPE(69, 600); /* past it, the logarithm grows as u does */
    const vec theta = k.shape, v = outputs[0] - k.centre;
    const bits counted = WHERE(x > 0), above = WHERE(x > theta);
    vec u = choose(above, -v, v), near = at_most(at_least(u, -BY_DTYPE(80, 600)), reach);
    vec grown = exp_less(near, choose(counted, splat(1), splat(0)));
    vec logarithm = log1p_vec(k.factor * grown) + at_least(u - reach, 0);
    vec linear = choose(counted, choose(above, theta, x) * u, splat(0));
    sum->linear += k.peak + fmadd(-(x + theta), logarithm, linear);

    vec fall = -choose(above, logarithm + v, logarithm); /* log((theta + x) / (theta + mean)) */
    vec share = x / (x + theta), odds = sigmoid(outputs[0] - outputs[1]).value;
    vec errors = stirling_error(x + theta).slope * (1 - share) - stirling_error(theta).slope;
    derivatives[0] = theta * expm1_vec(fall);
    derivatives[1] = errors + share / 2 - theta * exp_excess(fall);
    fisher[0] = theta * odds;
    fisher[1] = odds * odds / 2; /* that of a normal with the same variance */
}

#endif
