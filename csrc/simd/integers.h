/* Products of int16, on the instruction sets where they outrun float32.
 *
 * Two neighbouring int16 along a product's depth make one *couple*, which has the size of a real
 * and is moved as one. So they share the float tile's shape and its packed weights. Sums are exact
 * in int32 unless they overflow, which callers rule out. */
#ifndef VB_SIMD_INTEGERS_H
#define VB_SIMD_INTEGERS_H

#include "simd/tile.h"

#if VB_BITS == 32 && defined(__AVX2__)
#define HAS_INTEGERS 1

typedef int32_t integers __attribute__((vector_size(VECTOR_BITS / 8)));

/* AVX-512 VNNI multiplies and adds in one instruction. Without it, a Xeon needs as many
 * instructions for a product of int16 as for one of floats. */
enum { FUSED = VECTOR_BITS == 512 };

/* Each lane of sums gains the dot product of its couple in `line` with that at `cell`. This is
 * assembly because the tile leaves two spare registers, and compilers spill. */
INLINE void add_couples(bool fused, vec *sums, int vectors, const real *cell, const vec *line) {
    UNROLLED for (int v = 0; v < vectors; v++) {
        vec first, second;
        if (fused) {
            __asm__("vpdpwssd %2, %1, %0" : "+v"(sums[v]) : "v"(X86(set1)(*cell)), "v"(line[v]));
        } else if (v % 2) {
            __asm__ volatile("vbroadcastss %4, %3; vpmaddwd %5, %3, %2; vpmaddwd %6, %3, %3;"
                             "vpaddd %2, %0, %0; vpaddd %3, %1, %1"
                             : "+v"(sums[v - 1]), "+v"(sums[v]), "=&v"(first), "=&v"(second)
                             : "m"(*cell), "v"(line[v - 1]), "v"(line[v]));
        } else if (v + 1 == vectors) {
            __asm__("vbroadcastss %2, %1; vpmaddwd %3, %1, %1; vpaddd %1, %0, %0"
                    : "+v"(sums[v]), "=&v"(first)
                    : "m"(*cell), "v"(line[v]));
        }
    }
}

/* A tile's rows of A take turns, with the couples of one vector each, so one pointer serves all. */
enum { TURN = LANES / 2 };

INLINE void tile_add_couples(bool fused, tile sums, int rows, int vectors, const real *a,
                             const real *b, int64_t depth) {
    for (const real *end = a + depth * TILE_ROWS; a < end; a += TILE_ROWS * TURN) {
        PRAGMA(GCC unroll 4) for (int k = 0; k < TURN; k++, b += vectors * LANES) {
            vec line[TILE_VECTORS];
            UNROLLED for (int v = 0; v < vectors; v++) {
                line[v] = load(b + v * LANES);
            }
            UNROLLED for (int i = 0; i < rows; i++) {
                add_couples(fused, sums[i], vectors, a + i * TURN + k, line);
            }
        }
    }
}

INLINE vec sums_as_reals(vec sums) {
    return __builtin_convertvector((integers)sums, vec);
}

/* Writes the nearest int16 of each lane, as TURN couples. */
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
    enum { CELLS = 2 * TURN * PANEL };
    real a[CELLS / 2], b[CELLS / 2];
    for (int j = 0; j < CELLS; j += LANES) {
        vec share = ((vec){LANE_NUMBERS} + (real)j) / (CELLS - 1);
        store_rounded(a + j / 2, 32767 - share * 65534 * PANEL / TILE_ROWS);
        store_rounded(b + j / 2, share * 65534 - 32767);
    }
    tile fused = {{{0}}}, plain = {{{0}}};
    tile_add_couples(FUSED, fused, TILE_ROWS, TILE_VECTORS, a, b, TURN);
    tile_add_couples(false, plain, TILE_ROWS, TILE_VECTORS, a, b, TURN);
    return !memcmp(fused, plain, sizeof plain);
}
#else
#define HAS_INTEGERS 0

static bool has_integers(void) {
    return false;
}
#endif

#endif
