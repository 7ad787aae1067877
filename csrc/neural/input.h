/* Turns one of the caller's rows into what the networks see. */
#ifndef VB_NEURAL_INPUT_H
#define VB_NEURAL_INPUT_H

#include "neural/noise.h"
#include "simd/rows.h"

enum { INPUT_RUN = 512 };

typedef struct {
    uint64_t digest; /* of the raw values rounded to float32, with -0 as 0 */
    uint8_t flags;
} row_facts;

INLINE uint64_t row_key(row_facts facts, uint64_t seed) {
    return derive(mix64(seed), facts.digest);
}

/* Denormals count as zero too, so that flushing them cannot change it. */
INLINE uint32_t digest_of(double cell, int64_t column) {
    float rounded = (float)cell;
    uint32_t word;
    memcpy(&word, &rounded, sizeof word);
    word = (word & UINT32_C(0x7F800000) ? word : 0) + (uint32_t)column * GOLDEN_32;
    MIX32(word);
    return word;
}

static uint8_t bernoulli_flags(const real *p, int64_t count) {
    bits outside = {0}, fractional = {0};
    for (int64_t j = 0; j < count; j += LANES) {
        vec v = load(p + j);
        outside |= WHERE(v < 0) | WHERE(v > 1);
        fractional |= WHERE(v > 0) & WHERE(v < 1);
    }
    return any(outside) ? VB_OUTSIDE : any(fractional) ? VB_FRACTIONAL : 0;
}

/* Writes the scaled row, padded with zeros. Without `inspect`, only VB_MISSING is looked for. */
static row_facts load_row(const vb_network *net, const vb_matrix *x, int64_t row, bool inspect,
                          real *restrict to) {
    row_facts facts = {0};
    uint64_t missing = 0;
    store(to + padded(net->d) - LANES, splat(0));
    for (int64_t first = 0; first < net->d; first += INPUT_RUN) {
        double widened[INPUT_RUN];
        int64_t count = smaller(INPUT_RUN, net->d - first);
        const double *cells = read_cells(x, row, first, count, widened);
        for (int64_t j = 0; j < count; j++) {
            missing |= !(fabs(cells[j]) <= DBL_MAX);
        }
        for (int64_t j = 0; inspect && j < count; j++) {
            facts.digest += digest_of(cells[j], first + j);
        }
        if (net->scale) {
            const double *shift = net->shift + first, *scale = net->scale + first;
            for (int64_t j = 0; j < count; j++) {
                to[first + j] = (real)((cells[j] - shift[j]) / scale[j]);
            }
        } else {
            for (int64_t j = 0; j < count; j++) {
                to[first + j] = (real)cells[j];
            }
        }
    }
    facts.flags = missing                        ? VB_MISSING
                  : inspect && is_bernoulli(net) ? bernoulli_flags(to, net->d)
                                                 : 0;
    return facts;
}

#endif
