/* Counter-based noise: a function of the seed and a row's values, and never of its position.
 * src/vaeber/backends/keys.py and python/noise.py compute the same words. */
#ifndef VB_NEURAL_NOISE_H
#define VB_NEURAL_NOISE_H

#include "simd/vector.h"

#define GOLDEN_32 UINT32_C(0x9E3779B9)
#define GOLDEN_64 UINT64_C(0x9E3779B97F4A7C15)

typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t signed_words __attribute__((vector_size(4 * LANES)));

/* Wellons's lowbias32, in place on a word or on a vector of them. */
#define MIX32(word)                                                                                \
    do {                                                                                           \
        word = (word ^ word >> 16) * UINT32_C(0x7FEB352D);                                         \
        word = (word ^ word >> 15) * UINT32_C(0x846CA68B);                                         \
        word ^= word >> 16;                                                                        \
    } while (0)

/* The SplitMix64 finaliser. */
INLINE uint64_t mix64(uint64_t word) {
    word = (word ^ word >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
    word = (word ^ word >> 27) * UINT64_C(0x94D049BB133111EB);
    return word ^ word >> 31;
}

/* An independent key for each index. */
INLINE uint64_t derive(uint64_t key, uint64_t index) {
    return mix64(key + (index + 1) * GOLDEN_64);
}

/* A key's random words for coordinates first .. first + LANES - 1. */
INLINE words random_words(uint64_t key, int64_t first) {
    words word = ((words){LANE_NUMBERS} + (uint32_t)first) * GOLDEN_32 + (uint32_t)key;
    MIX32(word);
    word ^= (uint32_t)(key >> 32);
    MIX32(word);
    return word;
}

INLINE vec as_reals(words word) {
    return __builtin_convertvector((signed_words)word, vec);
}

/* Replaces each p by a Bernoulli(p) draw. */
static void binarize(real *p, int64_t count, uint64_t key) {
    uint64_t stream = mix64(key);
    for (int64_t j = 0; j < count; j += LANES) {
        vec uniform = as_reals(random_words(stream, j) >> 8) * 0x1p-24f, chance = load(p + j);
        vec drawn = choose(WHERE(uniform < chance), splat(1), splat(0));
        store_some(p + j, choose(WHERE(chance == chance), drawn, chance), count - j);
    }
}

INLINE uint64_t step_seed(uint64_t seed, int64_t step) {
    return derive(mix64(seed), 2 * (uint64_t)step);
}

INLINE uint64_t feistel(uint64_t word, int half, uint64_t key) {
    enum { ROUNDS = 6 };
    uint64_t mask = (UINT64_C(1) << half) - 1, left = word >> half, right = word & mask;
    UNROLLED for (uint64_t turn = 0; turn < ROUNDS; turn++) {
        uint64_t mixed = left ^ (derive(key, right * ROUNDS + turn) & mask);
        left = right;
        right = mixed;
    }
    return left << half | right;
}

/* Turns positions in an epoch's order into rows: a Feistel network, walked until it lands below n.
 * All of them walk together, so that their steps overlap. `walking` is scratch for `count`. */
static void shuffle(int64_t *rows, int64_t count, int64_t n, uint64_t seed, int64_t epoch,
                    int64_t *walking) {
    uint64_t key = derive(mix64(seed), 2 * (uint64_t)epoch + 1);
    int half = (65 - __builtin_clzll((uint64_t)(n - 1) | 63)) / 2;
    for (int64_t i = 0; i < count; i++) {
        walking[i] = i;
    }
    while (count) {
        int64_t outside = 0;
        for (int64_t k = 0; k < count; k++) {
            int64_t i = walking[outside] = walking[k];
            rows[i] = (int64_t)feistel((uint64_t)rows[i], half, key);
            outside += rows[i] >= n;
        }
        count = outside;
    }
}

#endif
