/* Vectors of `real` for the instruction set being compiled: GCC's vector extensions, with
 * intrinsics only where those cannot name an instruction.
 *
 * Contraction is off, so an FMA is only where fmadd() stands, and no specialisation of a loop can
 * change its bits. */
#ifndef VB_SIMD_VECTOR_H
#define VB_SIMD_VECTOR_H

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
/* For a hot loop that needs every register, and would spill some inside a large caller. */
#define ALONE static __attribute__((noinline))
#define UNUSED __attribute__((unused))
#define PRAGMA(text) _Pragma(#text)
#define UNROLLED PRAGMA(GCC unroll 32)

#if VB_BITS == 64
typedef double real;
typedef uint64_t real_bits;
#define BY_DTYPE(float32, float64) float64
#else
typedef float real;
typedef uint32_t real_bits;
#define BY_DTYPE(float32, float64) float32
#endif

#if defined(__AVX512F__)
#include <immintrin.h>
#define VECTOR_BITS 512
#define REGISTERS 32
#define X86(name) BY_DTYPE(_mm512_##name##_ps, _mm512_##name##_pd)
#elif defined(__AVX2__)
#include <immintrin.h>
#define VECTOR_BITS 256
#define REGISTERS 16
#define X86(name) BY_DTYPE(_mm256_##name##_ps, _mm256_##name##_pd)
#elif defined(__x86_64__)
#include <emmintrin.h>
#define VECTOR_BITS 128
#define REGISTERS 16
#define X86(name) BY_DTYPE(_mm_##name##_ps, _mm_##name##_pd)
#elif defined(__aarch64__)
#include <arm_neon.h>
#define VECTOR_BITS 128
#define REGISTERS 32
#define NEON(name) BY_DTYPE(name##_f32, name##_f64)
#else
#define VECTOR_BITS 128
#define REGISTERS 16
#endif

#define LANES (VECTOR_BITS / VB_BITS)
#define MANTISSA_BITS BY_DTYPE(23, 52)
#define REAL_MAX BY_DTYPE(FLT_MAX, DBL_MAX)

typedef real vec __attribute__((vector_size(VECTOR_BITS / 8)));
typedef real_bits bits __attribute__((vector_size(VECTOR_BITS / 8)));

#if LANES == 2
#define LANE_NUMBERS 0, 1
#define ZIP_LOW 0, 2
#define ZIP_HIGH 1, 3
#elif LANES == 4
#define LANE_NUMBERS 0, 1, 2, 3
#define ZIP_LOW 0, 4, 1, 5
#define ZIP_HIGH 2, 6, 3, 7
#elif LANES == 8
#define LANE_NUMBERS 0, 1, 2, 3, 4, 5, 6, 7
#define ZIP_LOW 0, 8, 1, 9, 2, 10, 3, 11
#define ZIP_HIGH 4, 12, 5, 13, 6, 14, 7, 15
#else
#define LANE_NUMBERS 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
#define ZIP_LOW 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define ZIP_HIGH 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#endif

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (bits){__VA_ARGS__})
#endif

INLINE int64_t smaller(int64_t a, int64_t b) {
    return a < b ? a : b;
}

INLINE int64_t larger(int64_t a, int64_t b) {
    return a > b ? a : b;
}

INLINE int64_t ceil_div(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}

/* `count` rounded up to whole vectors. */
INLINE int64_t padded(int64_t count) {
    return ceil_div(count, LANES) * LANES;
}

INLINE vec splat(real value) {
    return value - (vec){0};
}

INLINE vec load(const void *from) {
    vec v;
    memcpy(&v, from, sizeof v);
    return v;
}

/* Not memcpy: a store through characters would make the compiler reload every pointer. */
INLINE void store(real *to, vec v) {
    typedef vec unaligned __attribute__((aligned(sizeof(real))));
    *(unaligned *)to = v;
}

/* A comparison as a mask of all ones or all zeros in each lane. */
#define WHERE(comparison) ((bits)(comparison))

INLINE bits first_lanes(int64_t count) {
    return WHERE((vec){LANE_NUMBERS} < (real)count);
}

/* The first `count` lanes, or all if there are fewer lanes. The others load as zero. */
INLINE vec load_some(const real *from, int64_t count) {
    if (count >= LANES) {
        return load(from);
    }
#ifdef __AVX512F__
    return X86(maskz_loadu)((1u << count) - 1, from);
#elif defined(__AVX2__)
    return X86(maskload)(from, (__m256i)first_lanes(count));
#else
    vec v = {0};
    memcpy(&v, from, (size_t)count * sizeof(real));
    return v;
#endif
}

INLINE void store_some(real *to, vec v, int64_t count) {
    if (count >= LANES) {
        store(to, v);
        return;
    }
#ifdef __AVX512F__
    X86(mask_storeu)(to, (1u << count) - 1, v);
#else
    memcpy(to, &v, (size_t)count * sizeof(real));
#endif
}

INLINE vec choose(bits mask, vec yes, vec no) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    return X86(blendv)(no, yes, (vec)mask);
#else
    return (vec)((mask & (bits)yes) | (~mask & (bits)no));
#endif
}

/* v in the first `count` lanes, and `rest` in the others. */
INLINE vec keep_first(vec v, int64_t count, real rest) {
    return choose(first_lanes(count), v, splat(rest));
}

INLINE bool any(bits mask) {
#if defined(__AVX512F__)
    return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif defined(X86)
    return X86(movemask)((vec)mask);
#else
    real_bits found = 0;
    for (int lane = 0; lane < LANES; lane++) {
        found |= mask[lane];
    }
    return found;
#endif
}

/* a b + c, rounded once where the CPU can. */
INLINE vec fmadd(vec a, vec b, vec c) {
#if defined(__AVX2__)
    return X86(fmadd)(a, b, c);
#elif defined(NEON)
    return NEON(vfmaq)(c, a, b);
#else
    return a * b + c;
#endif
}

/* Both limits let a NaN in v through, so that an overflow upstream is never hidden. */
INLINE vec at_least(vec v, real low) {
#ifdef X86
    return X86(max)(splat(low), v);
#else
    return choose(WHERE(v < low), splat(low), v);
#endif
}

INLINE vec at_most(vec v, real high) {
#ifdef X86
    return X86(min)(splat(high), v);
#else
    return choose(WHERE(v > high), splat(high), v);
#endif
}

/* b if either is NaN. */
INLINE vec larger_of(vec a, vec b) {
#ifdef X86
    return X86(max)(a, b);
#else
    return choose(WHERE(a > b), a, b);
#endif
}

INLINE bits sign_of(vec v) {
    return (bits)v & (bits)splat((real)-0.0);
}

INLINE vec magnitude(vec v) {
    return (vec)((bits)v & ~(bits)splat((real)-0.0));
}

INLINE bits is_finite(vec v) {
    return WHERE(magnitude(v) <= REAL_MAX);
}

INLINE vec square_root(vec v) {
#ifdef X86
    return X86(sqrt)(v);
#else
    for (int lane = 0; lane < LANES; lane++) {
        v[lane] = BY_DTYPE(sqrtf, sqrt)(v[lane]);
    }
    return v;
#endif
}

/* The pairwise sum of the lanes. */
INLINE double lane_sum(vec v) {
#ifdef __AVX512F__
    return X86(reduce_add)(v);
#else
    UNROLLED for (int lanes = LANES; lanes > 1; lanes /= 2) {
        v = SHUFFLE(v, v, ZIP_LOW) + SHUFFLE(v, v, ZIP_HIGH);
    }
    return v[0];
#endif
}

/* Lane i is the pairwise sum of the lanes of square[i], which is overwritten. */
INLINE vec lane_sums(vec square[LANES]) {
    UNROLLED for (int half = LANES / 2; half > 0; half /= 2) {
        UNROLLED for (int i = 0; i < half; i++) {
            vec a = square[i], b = square[i + half];
            square[i] = SHUFFLE(a, b, ZIP_LOW) + SHUFFLE(a, b, ZIP_HIGH);
        }
    }
    return square[0];
}

/* Transposes a square of vectors in registers. */
INLINE void transpose(vec square[LANES]) {
    UNROLLED for (int lanes = LANES; lanes > 1; lanes /= 2) {
        vec zipped[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = SHUFFLE(square[i], square[i + LANES / 2], ZIP_LOW);
            zipped[2 * i + 1] = SHUFFLE(square[i], square[i + LANES / 2], ZIP_HIGH);
        }
        UNROLLED for (int i = 0; i < LANES; i++) {
            square[i] = zipped[i];
        }
    }
}

/* c[0] + c[1] x + ..., by Horner's rule. */
INLINE vec horner(vec x, const real *c, int terms) {
    vec sum = splat(c[terms - 1]);
    UNROLLED for (int k = terms - 2; k >= 0; k--) {
        sum = fmadd(sum, x, splat(c[k]));
    }
    return sum;
}

#define POLYNOMIAL(x, coefficients) horner(x, coefficients, sizeof(coefficients) / sizeof(real))

#endif
