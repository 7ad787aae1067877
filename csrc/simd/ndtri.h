/* The inverse normal CDF: Wichura (1988), Algorithm AS 241, PPND7 in float32 and PPND16 in float64.
 * It is a rational function of q^2 in the centre, and of sqrt(-log p) in two tail ranges. */
#ifndef VB_SIMD_NDTRI_H
#define VB_SIMD_NDTRI_H

#include "simd/log.h"

#if VB_BITS == 32
static const real CENTRE_TOP[] = {3.3871327179f, 5.0434271938e1f, 1.5929113202e2f, 5.910937472e1f};
static const real CENTRE_BOTTOM[] = {1, 1.7895169469e1f, 7.8757757664e1f, 6.71875636e1f};
static const real NEAR_TOP[] = {1.4234372777f, 2.75681539f, 1.3067284816f, 1.7023821103e-1f};
static const real NEAR_BOTTOM[] = {1, 7.370016425e-1f, 1.2021132975e-1f};
static const real FAR_TOP[] = {6.657905115f, 3.081226386f, 4.2868294337e-1f, 1.7337203997e-2f};
static const real FAR_BOTTOM[] = {1, 2.4197894225e-1f, 1.2258202635e-2f};
#else
/* clang-format off */
static const real CENTRE_TOP[] = {
    3.3871328727963666080, 1.3314166789178437745e2, 1.9715909503065514427e3,
    1.3731693765509461125e4, 4.5921953931549871457e4, 6.7265770927008700853e4,
    3.3430575583588128105e4, 2.5090809287301226727e3};
static const real CENTRE_BOTTOM[] = {
    1, 4.2313330701600911252e1, 6.8718700749205790830e2, 5.3941960214247511077e3,
    2.1213794301586595867e4, 3.9307895800092710610e4, 2.8729085735721942674e4,
    5.2264952788528545610e3};
static const real NEAR_TOP[] = {
    1.42343711074968357734, 4.63033784615654529590, 5.76949722146069140550,
    3.64784832476320460504, 1.27045825245236838258, 2.41780725177450611770e-1,
    2.27238449892691845833e-2, 7.74545014278341407640e-4};
static const real NEAR_BOTTOM[] = {
    1, 2.05319162663775882187, 1.67638483018380384940, 6.89767334985100004550e-1,
    1.48103976427480074590e-1, 1.51986665636164571966e-2, 5.47593808499534494600e-4,
    1.05075007164441684324e-9};
static const real FAR_TOP[] = {
    6.65790464350110377720, 5.46378491116411436990, 1.78482653991729133580,
    2.96560571828504891230e-1, 2.65321895265761230930e-2, 1.24266094738807843860e-3,
    2.71155556874348757815e-5, 2.01033439929228813265e-7};
static const real FAR_BOTTOM[] = {
    1, 5.99832206555887937690e-1, 1.36929880922735805310e-1, 1.48753612908506148525e-2,
    7.86869131145613259100e-4, 1.84631831751005468180e-5, 1.42151175831644588870e-7,
    2.04426310338993978564e-15};
/* clang-format on */
#endif

/* e^-25, where the far tail starts. */
#define FAR_TAIL ((real)1.3887943864964021e-11)

/* For a tail probability of FAR_TAIL or more. */
INLINE vec tail_distance(vec tail) {
    return square_root(-log_vec(tail)) - (real)1.6;
}

/* The quantile of 1/2 + q, given also the `tail_distance` of 1/2 - |q|. Branch-free: most vectors
 * of uniform numbers have a lane in the tail. */
INLINE vec normal_quantile(vec q, vec near) {
    vec centre = fmadd(-q, q, splat((real)0.180625));
    bits central = WHERE(magnitude(q) <= (real)0.425);
    vec signed_top = (vec)((bits)POLYNOMIAL(near, NEAR_TOP) | sign_of(q));
    return choose(central, q * POLYNOMIAL(centre, CENTRE_TOP), signed_top) /
           choose(central, POLYNOMIAL(centre, CENTRE_BOTTOM), POLYNOMIAL(near, NEAR_BOTTOM));
}

/* -inf at 0, +inf at 1, NaN outside. Error: 4. */
INLINE vec ndtri(vec p) {
    vec q = p - 0.5f, tail = choose(WHERE(q < 0), p, 1 - p);
    bits rare = ~WHERE(tail >= FAR_TAIL);
    vec quantile = normal_quantile(q, tail_distance(tail));
    if (any(rare)) {
        /* Scaled by 2^64, since log_vec takes no denormals. */
        vec far = square_root((real)44.361419555836500 - log_vec(tail * 0x1p64f)) - 5;
        vec size = POLYNOMIAL(far, FAR_TOP) / POLYNOMIAL(far, FAR_BOTTOM);
        size = choose(WHERE(tail > 0), size, choose(WHERE(tail == 0), splat(INFINITY), splat(NAN)));
        quantile = choose(rare, (vec)((bits)size | sign_of(q)), quantile);
    }
    return quantile;
}

#endif
