/* Products of int16, on the instruction sets where they outrun float32.
 *
 * Two neighbouring int16 along a product's depth make one *couple*, which has the size of a real
 * and is moved as one. So they share the float tile, its strides and its packed weights, and only
 * the step differs. Sums are exact in int32 unless they overflow, which callers rule out. */
#ifndef VB_SIMD_INTEGERS_H
#define VB_SIMD_INTEGERS_H

#include "simd/tile.h"

#if VB_BITS == 32 && defined(__AVX2__)
#define HAS_INTEGERS 1

typedef int32_t integers __attribute__((vector_size(VECTOR_BITS / 8)));

/* AVX-512 VNNI multiplies and adds in one instruction. Without it, a Xeon needs as many
 * instructions for a product of int16 as for one of floats. */
enum { FUSED = VECTOR_BITS == 512 };

/* Each lane of sums gains the dot product of its couples. The order is pinned: on Zen 3, two
 * products and then two sums keep the most pipes busy, and need one spare register. */
INLINE void add_couples(bool fused, vec *sums, int vectors, vec cell, const vec *line) {
    if (fused) {
        UNROLLED for (int v = 0; v < vectors; v++) {
            __asm__("vpdpwssd %2, %1, %0" : "+v"(sums[v]) : "v"(cell), "v"(line[v]));
        }
        return;
    }
    UNROLLED for (int v = 0; v < vectors; v += 2) {
        const int count = v + 1 < vectors ? 2 : 1;
        vec products[2];
        UNROLLED for (int k = 0; k < count; k++) {
            __asm__ volatile("vpmaddwd %2, %1, %0"
                             : "=v"(products[k])
                             : "v"(cell), "v"(line[v + k]));
        }
        UNROLLED for (int k = 0; k < count; k++) {
            __asm__ volatile("vpaddd %1, %0, %0" : "+v"(sums[v + k]) : "v"(products[k]));
        }
    }
}

/* tile_add() for couples. */
INLINE void tile_add_couples(bool fused, tile sums, int rows, int vectors, product p) {
    for (int64_t k = 0; k < p.depth; k++) {
        vec line[TILE_VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++) {
            line[v] = load(p.b + k * p.b_step + v * LANES);
        }
        UNROLLED for (int i = 0; i < rows; i++) {
            add_couples(fused, sums[i], vectors, X86(set1)(p.a[i * p.a_row + k]), line);
        }
    }
}

INLINE vec sums_as_reals(vec sums) {
    return __builtin_convertvector((integers)sums, vec);
}

/* Writes the nearest int16 of each lane, as LANES / 2 couples. */
INLINE void store_rounded(void *to, vec v) {
#ifdef __AVX512F__
    _mm256_storeu_si256(to, _mm512_cvtsepi32_epi16(_mm512_cvtps_epi32(v)));
#else
    __m256i whole = _mm256_cvtps_epi32(v);
    _mm_storeu_si128(
        to, _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1)));
#endif
}

/* VNNI must give the plain instructions' sums, on cells of either sign up to the largest. */
static bool has_integers(void) {
    if (!FUSED || !__builtin_cpu_supports("avx512vnni")) {
        return !FUSED;
    }
    enum { DEPTH = 4 };
    real a[DEPTH * PANEL], b[DEPTH * PANEL];
    for (int j = 0; j < DEPTH * PANEL; j += LANES) {
        vec numbers = (vec){LANE_NUMBERS} + (real)j;
        store_rounded(a + j / 2, 32767 - numbers * 255);
        store_rounded(b + j / 2, numbers * 257 - 32767);
    }
    tile fused = {{{0}}}, plain = {{{0}}};
    const product p = {a, 21, 1, b, PANEL, DEPTH / 2};
    tile_add_couples(FUSED, fused, TILE_ROWS, TILE_VECTORS, p);
    tile_add_couples(false, plain, TILE_ROWS, TILE_VECTORS, p);
    return !memcmp(fused, plain, sizeof plain);
}
#else
#define HAS_INTEGERS 0

static bool has_integers(void) {
    return false;
}
#endif

#endif
