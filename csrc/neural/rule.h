/* A rule's standard normal points for one row, first as 32-bit words and then through AS 241. */
#ifndef VB_NEURAL_RULE_H
#define VB_NEURAL_RULE_H

#include "neural/network.h"
#include "neural/noise.h"
#include "simd/ndtri.h"

/* Sobol' point `index`: the XOR of the network's steps at the set bits of its Gray code. */
INLINE words sobol_point(const vb_network *net, uint32_t index, int64_t first) {
    words point = {0};
    for (uint32_t gray = index ^ index >> 1; gray; gray &= gray - 1) {
        point ^=
            *(const words *)(net->sobol_steps + __builtin_ctz(gray) * net->sobol_stride + first);
    }
    return point;
}

/* The words of a row's draws first .. first + count - 1, as count x width, overrunning by less than
 * a vector. Draw l is Sobol' point l / replicates under the shift of replicate l % replicates, or
 * else random. `latest` is scratch for replicates x padded(width). */
static void draw_words(const vb_network *net, const vb_rule *rule, int64_t width, uint64_t key,
                       int64_t first, int64_t count, uint32_t *latest, uint32_t *out) {
    const int64_t stride = padded(width), replicates = rule->replicates;
    const bool sobol = rule->noise == VB_SOBOL;
    int64_t replicate = first % replicates;
    uint32_t point = (uint32_t)(first / replicates);
    for (int64_t l = 0; l < count; l++, out += width) {
        uint32_t *state = latest + replicate * stride;
        if (sobol && l >= replicates) {
            const uint32_t *step = net->sobol_steps + __builtin_ctz(point) * net->sobol_stride;
            for (int64_t j = 0; j < width; j += LANES) {
                *(words *)(out + j) = *(words *)(state + j) ^= *(const words *)(step + j);
            }
        } else {
            uint64_t shift = derive(key, (uint64_t)(sobol ? replicate : first + l));
            for (int64_t j = 0; j < width; j += LANES) {
                words word = random_words(shift, j) ^ sobol_point(net, sobol ? point : 0, j);
                *(words *)(out + j) = *(words *)(state + j) = word;
            }
        }
        if (++replicate == replicates) {
            replicate = 0;
            point++;
        }
    }
}

/* AS 241 of (word + 1/2) / 2^32. The centre and the tail are each formed from the integer, so
 * float32 loses nothing at either end. Both arrays are padded to whole vectors. In one loop, the
 * chain of operations would be too long for the CPU to overlap several vectors. */
static void normals_from(const uint32_t *from, real *eps, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) {
        words word = *(const words *)(from + i);
        words folded = word ^ (words)((signed_words)word >> 31);
        store(eps + i, tail_distance(fmadd(as_reals(folded), splat(0x1p-32f), splat(0x1p-33f))));
    }
    for (int64_t i = 0; i < count; i += LANES) {
        words word = *(const words *)(from + i) ^ UINT32_C(0x80000000);
        vec q = fmadd(as_reals(word), splat(0x1p-32f), splat(0x1p-33f));
        store(eps + i, normal_quantile(q, load(eps + i)));
    }
}

/* The log of the quantile of the rule's chi distribution that has this normal score: Clenshaw's
 * sum of the series from src/vaeber/backends/radii.py. */
INLINE vec log_radius(const vb_rule *rule, vec score) {
    vec t = score * (real)(1 / 6.4), next = splat(0), after = splat(0);
    for (int k = VB_RADIUS_TERMS - 1; k > 0; k--) {
        vec sum = fmadd(t + t, next, (real)rule->log_radius[k] - after);
        after = next;
        next = sum;
    }
    return fmadd(t, next, (real)rule->log_radius[0] - after);
}

#endif
