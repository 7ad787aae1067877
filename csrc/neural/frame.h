/* The points of randomised cubature (after Genz and Monahan 1998). A frame is the m rows of a
 * Haar-random orthogonal matrix, each with a radius whose square is chi-square with m + 2 degrees
 * of freedom. Point 0 is the centre, and points 2 t + 1 and 2 t + 2 lie either way along direction
 * t % m of frame t / m. src/vaeber/backends/python/noise.py is the twin. */
#ifndef VB_NEURAL_FRAME_H
#define VB_NEURAL_FRAME_H

#include "neural/rule.h"

/* Small frames are made in sets of up to this many directions, which fill the lanes. */
enum { SET_DIRECTIONS = 32, REFLECTED_VECTORS = 4 };

/* A nearer point would multiply the rounding of its value by more than 4,096 m. */
#define LEAST_RADIUS 0x1p-6f

/* The latest set of frames that a thread has made. */
typedef struct {
    uint64_t *key;    /* 0 while there is none */
    real *directions; /* padded rows */
    real *radii, *tails, *normals;
    uint32_t *words;
} frame_set;

INLINE int64_t frames_in_set(int64_t m) {
    return larger(1, SET_DIRECTIONS / m);
}

INLINE int64_t normals_in_frame(int64_t m) {
    return m * (m + 1) / 2;
}

static frame_set carve_frames(vb_arena *arena, int64_t m) {
    int64_t frames = frames_in_set(m), normals = padded(frames * normals_in_frame(m));
    frame_set set;
    set.key = vb_carve(arena, 1, 1, sizeof(uint64_t));
    set.directions = vb_carve(arena, frames * m, padded(m), sizeof(real));
    set.radii = vb_carve(arena, 1, padded(frames * m), sizeof(real));
    set.tails = vb_carve(arena, 1, padded(frames * m), sizeof(real));
    set.normals = vb_carve(arena, 1, normals, sizeof(real));
    set.words = vb_carve(arena, 1, normals, sizeof(uint32_t));
    return set;
}

/* rows -= gain v (v^T rows), in a constant number of vectors of `count` rows. */
INLINE void reflect(real *rows, int64_t stride, const real *v, int64_t count, real gain,
                    int vectors) {
    vec along[REFLECTED_VECTORS] = {{0}};
    for (int64_t i = 0; i < count; i++) {
        UNROLLED for (int k = 0; k < vectors; k++) {
            along[k] = fmadd(splat(v[i]), load(rows + i * stride + k * LANES), along[k]);
        }
    }
    for (int64_t i = 0; i < count; i++) {
        vec factor = splat(-gain * v[i]);
        UNROLLED for (int k = 0; k < vectors; k++) {
            real *cells = rows + i * stride + k * LANES;
            store(cells, fmadd(factor, along[k], load(cells)));
        }
    }
}

/* A Haar-random orthogonal matrix as a product of reflections (Stewart 1980). Reflection k takes
 * axis k to a uniform direction in the last m - k axes. It uses up a frame's normals. */
static void rotation_from(real *normals, int64_t m, real *q) {
    const int64_t stride = padded(m);
    for (int64_t cell = 0; cell < m * stride; cell += LANES) {
        store(q + cell, splat(0));
    }
    for (int64_t k = m - 1, size = 1; k >= 0; k--, normals += size++) {
        real *v = normals, *rows = q + k * stride, squares = 0;
        for (int64_t i = 0; i < size; i++) {
            squares += v[i] * v[i];
        }
        real length = BY_DTYPE(copysignf(sqrtf(squares), v[0]), copysign(sqrt(squares), v[0]));
        rows[k] = v[0] < 0 ? 1 : -1;
        v[0] += length;
        real gain = 1 / (length * v[0]);
        int64_t j = k / LANES * LANES;
        for (; j + REFLECTED_VECTORS * LANES <= stride; j += REFLECTED_VECTORS * LANES) {
            reflect(rows + j, stride, v, size, gain, REFLECTED_VECTORS);
        }
        for (; j < stride; j += LANES) {
            reflect(rows + j, stride, v, size, gain, 1);
        }
    }
}

/* The directions of a key's first `frames` frames. */
static void draw_directions(frame_set set, int64_t m, uint64_t key, int64_t frames) {
    int64_t count = frames * normals_in_frame(m);
    for (int64_t j = 0; j < count; j += LANES) {
        *(words *)(set.words + j) = random_words(key, j);
    }
    normals_from(set.words, set.normals, count);
    for (int64_t f = 0; f < frames; f++) {
        rotation_from(set.normals + f * normals_in_frame(m), m, set.directions + f * m * padded(m));
    }
}

/* Frame f belongs to replicate f % replicates, whose directions take one stratum of radii each. */
static void draw_radii(frame_set set, int64_t m, const vb_rule *rule, uint64_t key, int64_t first,
                       int64_t frames) {
    const int64_t count = frames * m, all = rule->n_samples / (2 * m), runs = rule->replicates;
    for (int64_t j = 0; j < count; j += LANES) {
        *(words *)(set.words + j) = random_words(key, j);
    }
    store(set.radii + padded(count) - LANES, splat(0));
    store(set.tails + padded(count) - LANES, splat(0.5f));
    for (int64_t f = first, t = 0; f < first + frames; f++) {
        int64_t turn = runs == 1 ? f : f / runs;
        double strata = (double)(m * (runs == 1 ? all : ceil_div(all - f % runs, runs)));
        for (int64_t stratum = turn * m; stratum < turn * m + m; stratum++, t++) {
            double u = ((double)stratum + (set.words[t] + 0.5) * 0x1p-32) / strata;
            set.radii[t] = (real)(u - 0.5);
            set.tails[t] = (real)(u < 0.5 ? u : 1 - u);
        }
    }
    for (int64_t t = 0; t < count; t += LANES) {
        vec near = tail_distance(at_least(load(set.tails + t), 0x1p-33f));
        vec score = normal_quantile(load(set.radii + t), near);
        store(set.radii + t, at_least(exp_vec(log_radius(rule, score)), LEAST_RADIUS));
    }
}

/* A row's points first .. first + count - 1, as count x m, overrunning by less than a vector, and
 * the weight m / r^2 of each. */
static void draw_frames(frame_set set, int64_t m, const vb_rule *rule, uint64_t row_key,
                        int64_t first, int64_t count, real *eps, real *weights) {
    const int64_t per_set = frames_in_set(m), points = 2 * m * per_set, end = first + count;
    if (first == 0) {
        memset(eps, 0, (size_t)m * sizeof *eps);
        *weights++ = 0;
        eps += m;
        first++;
    }
    for (int64_t index = (first - 1) / points; first < end; index++) {
        uint64_t key = derive(row_key, (uint64_t)index);
        if (*set.key != (key | 1)) {
            int64_t frames = smaller(per_set, rule->n_samples / (2 * m) - index * per_set);
            draw_directions(set, m, key, frames);
            draw_radii(set, m, rule, mix64(key), index * per_set, frames);
            *set.key = key | 1;
        }
        for (int64_t l = first - 1 - index * points; l < points && first < end; l++, first++) {
            real radius = l & 1 ? -set.radii[l / 2] : set.radii[l / 2];
            for (int64_t j = 0; j < m; j += LANES) {
                store(eps + j, load(set.directions + l / 2 * padded(m) + j) * radius);
            }
            *weights++ = (real)m / (radius * radius);
            eps += m;
        }
    }
}

#endif
