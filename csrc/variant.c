/* The kernels as one translation unit, compiled once for each instruction set and dtype.
 * The build defines VB_VARIANT, the name of the table below, and VB_BITS, 32 or 64. */
#include "neural/coders.h"
#include "neural/fit.h"
#include "neural/score.h"
#include "neural/train.h"
#include "simd/apply.h"

#if VB_BITS == 64
#include "linear/score.h"
#endif

const vb_variant VB_VARIANT = {
    .apply = apply,
#if VB_BITS == 64
    .normal_stream = normal_stream,
    .create_linear = create_linear,
    .score_linear = score_linear,
#endif
    .lanes = LANES,
    .strip_width = STRIP_WIDTH,
    .has_integers = has_integers,
    .find_kernel = find_kernel,
    .create_network = create_network,
    .write = write_slot,
    .read = read_slot,
    .encode = encode,
    .decode = decode,
    .score = score,
    .fit = fit,
    .latent_gradient = latent_gradient,
    .gradient = gradient,
    .train = train,
};
