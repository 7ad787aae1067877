/* Fits a normal with a full covariance to a row's posterior by Gauss-Newton, from passes of the
 * decoder alone. The normal is z = c + e R, with R lower triangular. A round decodes the 2 m points
 * e = +-sqrt(m) q_j of one frame and then c, takes central differences, and works in the units of
 * e, where a settled fit has the curvature I. src/vaeber/backends/python/fit.py is the twin. */
#ifndef VB_NEURAL_FIT_H
#define VB_NEURAL_FIT_H

#include "neural/blocks.h"
#include "neural/frame.h"
#include "neural/input.h"
#include "neural/prior.h"
#include "neural/program.h"

enum { MOST_ROUNDS = 50 };
static const double SETTLED = 0.025; /* nats for each latent that a further round could gain */
static const double SLACK = 1;       /* nats that a round may lose and still be kept */

/* Between rounds, the next centre is a share `damping` of the step from the last one kept. */
typedef struct {
    double damping, gain;
    bool settled;
} progress;

typedef struct {
    const vb_network *net;
    const vb_matrix *x;
    const vb_fits *out;
    uint64_t seed;
    int64_t *moving; /* the fits of this round: row times starts, plus start */
    progress *progress;
    real *kept; /* for each fit, that centre and its step */
    vb_team *helpers;
    vb_scratch scratch;
} fit_job;

/* `factor`, `curvature` and `work` have m padded rows, and `differences` one for each column.
 * `tape` has the frame's points. Where all of their columns would be too many, it has only the
 * program's front, and the inner stages run on a few of them at a time in `inner`. */
typedef struct {
    tape tape, inner;
    frame_set frame;
    real *x, *factor, *curvature, *work, *differences, *weights, *pull;
    lane_totals *totals;
    double *log_p;
} fit_block;

static fit_block carve_fit(vb_arena *arena, const vb_network *net) {
    const int64_t m = net->m, strip = larger(STRIP_WIDTH, padded(m));
    const program *decoder = &net->programs[VB_SCORE];
    const int64_t points = 2 * m + 1, whole = decoder->stride, front = tape_stride(decoder->front);
    const bool split = net->block || (whole > 2 * front && points * whole > BLOCK_CELLS);
    int64_t rows = block_rows(net, &(vb_team){.size = 1}, points, whole, decoder->cost);
    fit_block b;
    b.tape = carve_tape(arena, split ? front : whole, points, false);
    b.inner = carve_tape(arena, whole, split ? rows : 0, false);
    b.frame = carve_frames(arena, m);
    b.x = vb_carve(arena, 1, net->row_cells, sizeof(real));
    b.factor = vb_carve(arena, m, padded(m), sizeof(real));
    b.curvature = vb_carve(arena, m, padded(m), sizeof(real));
    b.work = vb_carve(arena, m, padded(m), sizeof(real));
    b.differences = vb_carve(arena, strip, padded(m), sizeof(real));
    b.weights = vb_carve(arena, VB_MAX_OUTPUTS, strip, sizeof(real));
    b.pull = vb_carve(arena, 2, padded(m), sizeof(real));
    b.totals = vb_carve(arena, 1, b.tape.rows, sizeof(lane_totals));
    b.log_p = vb_carve(arena, 1, b.tape.rows, sizeof(double));
    return b;
}

/* `rows` rows of c = p, or c += p, where c and p's second matrix have rows of padded(m) cells. */
static void multiply_latents(int64_t m, int64_t rows, product p, real *c, bool add) {
    for (int64_t j = 0, stride = padded(m); j < m; j += PANEL, p.b += PANEL) {
        target t = add ? accumulate(c + j, stride) : overwrite(c + j, stride);
        multiply(rows, smaller(PANEL, stride - j), p, t);
    }
}

/* curvature += J diag(weights) J^T, for the Jacobian J of `count` columns of the tape. */
static void add_curvature(int64_t m, fit_block b, int64_t column, int64_t count,
                          const real *weights) {
    const int64_t stride = padded(m), apart = m * b.tape.stride;
    for (int64_t i = 0; i < count; i += LANES) {
        vec root = square_root(load(weights + i) / (real)(4 * m));
        for (int64_t j = 0; j < m; j += LANES) {
            vec square[LANES];
            UNROLLED for (int k = 0; k < LANES; k++) {
                const real *plus = b.tape.value + smaller(j + k, m - 1) * b.tape.stride + column;
                square[k] = (load(plus + i) - load(plus + apart + i)) * root;
            }
            transpose(square);
            UNROLLED for (int k = 0; k < LANES; k++) {
                store(b.differences + (i + k) * stride + j, square[k]);
            }
        }
    }
    product p = {b.differences, 1, stride, b.differences, stride, count};
    multiply_latents(m, m, p, b.curvature, true);
}

/* Puts the frame's points on the tape, with the prior's density and curvature there. */
static void place_frame(const vb_network *net, fit_block b, const real *centre) {
    const int64_t m = net->m, stride = padded(m);
    const real reach = (real)sqrt((double)m);
    multiply_latents(m, m, (product){b.frame.directions, stride, 1, b.factor, stride, m}, b.work,
                     false);
    for (int64_t l = 0; l <= 2 * m; l++) {
        real *z = b.tape.value + l * b.tape.stride;
        vec along = splat(l < m ? reach : l < 2 * m ? -reach : 0);
        for (int64_t j = 0; j < m; j += LANES) {
            vec c = load_some(centre + j, m - j);
            store(z + j, fmadd(load(b.work + l % m * stride + j), along, c));
        }
        b.log_p[l] = row_constant(net, b.x) + log_prior(net, z);
    }
    load_context(net, b.x, b.tape, 0, b.tape.rows);
    prior_precision(net, b.tape.value + 2 * m * b.tape.stride, b.weights);
    memset(b.curvature, 0, (size_t)(m * stride) * sizeof(real));
    add_curvature(m, b, 0, m, b.weights);
}

static void run_inner_stages(const vb_network *net, fit_block b) {
    const program *decoder = &net->programs[VB_SCORE];
    if (!b.inner.rows) {
        run_stages(net, decoder->stages, decoder->outputs, b.tape);
    }
    for (int64_t top = 0; b.inner.rows && top < b.tape.rows; top += b.inner.rows) {
        real *front = b.tape.value + top * b.tape.stride;
        tape t = b.inner;
        t.rows = smaller(t.rows, b.tape.rows - top);
        copy_rows(t.value, t.stride, front, b.tape.stride, t.rows, padded(net->m) + net->context);
        run_stages(net, decoder->stages, decoder->outputs, t);
        copy_rows(front, b.tape.stride, t.value, t.stride, t.rows, decoder->front);
    }
}

/* Adds the likelihood to the density of each point and to the curvature. */
static void decode_frame(const vb_network *net, fit_block b) {
    const vb_stage *outputs = net->programs[VB_SCORE].outputs;
    run_inner_stages(net, b);
    for (const vb_term *term = net->terms; term < net->terms + net->n_terms; term++) {
        for (int64_t first = 0; first < term->width; first += STRIP_WIDTH) {
            for (int k = 0; k < VB_MAX_OUTPUTS; k++) {
                if (term->outputs[k] >= 0) {
                    run_stage(net, outputs + term->outputs[k], b.tape, first,
                              smaller(STRIP_WIDTH, term->width - first));
                }
            }
            strip cells = strip_of(net, term, outputs, b.x, first, b.tape.value, b.tape.stride);
            FAMILIES[term->family].values(&cells, b.tape.rows, b.totals);
            add_totals(b.totals, b.tape.rows, b.log_p);
            FAMILIES[term->family].fisher(&cells, b.tape.rows, b.weights);
            for (int k = 0; k < VB_MAX_OUTPUTS; k++) {
                if (cells.strides[k]) {
                    add_curvature(net->m, b, outputs[term->outputs[k]].column, cells.count,
                                  b.weights + k * STRIP_WIDTH);
                }
            }
        }
    }
}

/* The bound that the normal gives, by the frame's points. */
static double frame_bound(int64_t m, fit_block b) {
    double sum = 0, log_volume = 0;
    for (int64_t j = 0; j < m; j++) {
        sum += b.log_p[j] + b.log_p[m + j];
        log_volume += log(b.factor[j * padded(m) + j]);
    }
    return sum / (double)(2 * m) + log_volume + (double)m / 2;
}

/* row -= gain other, in the vectors that hold cells `first` .. `end` - 1. */
INLINE void subtract_row(real *row, const real *other, real gain, int64_t first, int64_t end) {
    for (int64_t j = first / LANES * LANES; j < end; j += LANES) {
        store(row + j, fmadd(load(other + j), splat(-gain), load(row + j)));
    }
}

/* With the curvature L L^T, turns the factor into L^-1 R and leaves Newton's step for c in the
 * first row of `work`. Gives the KL from the old normal to the new, or NaN if there is none. */
static double newton_step(int64_t m, fit_block b) {
    const int64_t stride = padded(m);
    const real *q = b.frame.directions;
    real *h = b.curvature, *slopes = b.pull + stride, *g = b.pull;
    for (int64_t j = 0; j < m; j++) {
        slopes[j] = (real)((b.log_p[j] - b.log_p[m + j]) / sqrt((double)(4 * m)));
        /* Gauss-Newton leaves out the residuals, which bend a wild row's density most. Half of the
         * second difference is a floor that the noise of an ordinary row's seldom reaches. */
        double bend = (2 * b.log_p[2 * m] - b.log_p[j] - b.log_p[m + j]) / (double)m;
        h[j * stride + j] = (real)(bend / 2 > h[j * stride + j] ? bend / 2 : h[j * stride + j]);
    }
    multiply_latents(m, 1, (product){slopes, 0, 1, q, stride, m}, g, false);
    multiply_latents(m, m, (product){h, stride, 1, q, stride, m}, b.work, false);
    multiply_latents(m, m, (product){q, 1, stride, b.work, stride, m}, h, false);
    double trace = 0;
    for (int64_t k = 0; k < m; k++) {
        trace += h[k * stride + k];
    }
    /* This outweighs the rounding of h. It narrows a wide direction, which later rounds undo. */
    const real ridge = (real)(8 * BY_DTYPE(FLT_EPSILON, DBL_EPSILON) * trace);
    double gain = (trace - (double)m) / 2;
    for (int64_t k = 0; k < m; k++) {
        real *row = h + k * stride, *direction = b.factor + k * stride, pivot = row[k] + ridge;
        for (int64_t i = k + 1; i < m; i++) {
            real share = row[i] / pivot;
            subtract_row(h + i * stride, row, share, i, m);
            subtract_row(b.factor + i * stride, direction, share, 0, k + 1);
            g[i] -= share * g[k];
        }
        real shrink = (real)(1 / sqrt(pivot));
        for (int64_t j = 0; j <= k; j += LANES) {
            store(direction + j, load(direction + j) * shrink);
        }
        g[k] *= shrink;
        gain += (double)g[k] * g[k] / 2 + (direction[k] > 0 ? log(shrink) : NAN);
    }
    multiply_latents(m, 1, (product){g, 0, 1, b.factor, stride, m}, b.work, false);
    return gain;
}

static void round_task(void *context, int64_t task, int thread) {
    const fit_job *job = context;
    const vb_network *net = job->net;
    const int64_t m = net->m, index = job->moving[task], starts = job->out->starts;
    real *centre = (real *)job->out->centres + index * m, *kept = job->kept + index * 2 * m;
    real *factor = (real *)job->out->factors + index * m * m, *step = kept + m;
    double *best = &job->out->bounds[index];
    progress *p = &job->progress[index];
    vb_arena arena = vb_scratch_of(job->scratch, thread);
    fit_block b = carve_fit(&arena, net);
    b.tape.helpers = b.inner.helpers = job->helpers;

    /* Each start keeps one frame, so that its rounds differ by no noise. */
    uint64_t key = row_key(load_row(net, job->x, index / starts, true, b.x), job->seed);
    draw_directions(b.frame, m, derive(key, (uint64_t)(index % starts)), 1);
    load_latents((tape){.value = b.factor, .stride = padded(m), .rows = m}, factor, m, m);
    place_frame(net, b, centre);
    decode_frame(net, b);
    job->out->passes[index] += 2 * m + 1;

    double bound = frame_bound(m, b), gain = bound > *best - SLACK ? newton_step(m, b) : NAN;
    bool usable = isfinite(gain + bound);
    p->damping = usable && bound > *best ? fmin(1, 2 * p->damping) : p->damping / 4;
    if (usable) {
        *best = bound;
        p->gain = gain;
        copy_rows(kept, 0, centre, 0, 1, m);
        copy_rows(step, 0, b.work, 0, 1, m);
        copy_rows(factor, m, b.factor, padded(m), m, m);
    }
    for (int64_t j = 0; *best > -INFINITY && j < m; j++) {
        centre[j] = kept[j] + (real)p->damping * step[j];
    }
    p->settled = p->damping * p->gain < SETTLED * (double)m;
}

/* A fit gets no bound if an earlier one of its row has a centre within 1 of its own, in its e. */
static void drop_repeats(void *context, int64_t row, int thread) {
    const fit_job *job = context;
    const int64_t m = job->net->m, first = row * job->out->starts;
    const real *centres = job->out->centres, *factors = job->out->factors;
    double *bounds = job->out->bounds;
    vb_arena arena = vb_scratch_of(job->scratch, thread);
    real *offset = carve_fit(&arena, job->net).pull;
    for (int64_t own = first + 1; own < first + job->out->starts; own++) {
        for (int64_t other = first; other < own && bounds[own] > -INFINITY; other++) {
            real squares = 0;
            for (int64_t j = 0; j < m; j++) {
                offset[j] = centres[other * m + j] - centres[own * m + j];
            }
            for (int64_t j = m - 1; j >= 0; j--) {
                const real *direction = factors + (own * m + j) * m, e = offset[j] / direction[j];
                for (int64_t i = 0; i < j; i++) {
                    offset[i] -= e * direction[i];
                }
                squares += e * e;
            }
            if (squares < 1 && bounds[other] > bounds[own] - SLACK) {
                bounds[own] = -INFINITY;
            }
        }
    }
}

static void carve_fit_job(vb_arena *arena, fit_job *job, int64_t count) {
    job->moving = vb_carve(arena, count, 1, sizeof(int64_t));
    job->progress = vb_carve(arena, count, 1, sizeof(progress));
    job->kept = vb_carve(arena, count, 2 * job->net->m, sizeof(real));
}

static vb_status fit(const vb_call *call, const vb_network *net, const vb_matrix *x, uint64_t seed,
                     const vb_fits *out) {
    int64_t count = x->rows * out->starts;
    vb_team team = team_for_rows(call, (double)(2 * net->m * count), net->programs[VB_SCORE].cost);
    fit_job job = {.net = net, .x = x, .out = out, .seed = seed};
    vb_arena shared = {0}, measured = {0};
    carve_fit_job(&shared, &job, count);
    if (!vb_reserve(&shared)) {
        return VB_NO_MEMORY;
    }
    carve_fit_job(&shared, &job, count);
    carve_fit(&measured, net);
    job.scratch = vb_reserve_scratch(&team, measured);
    for (int64_t index = 0; index < count; index++) {
        job.moving[index] = index;
        job.progress[index] = (progress){.damping = 1};
        out->bounds[index] = -INFINITY;
        out->passes[index] = 0;
    }
    for (int round = 0; round < MOST_ROUNDS && count; round++) {
        job.helpers = helpers_for(&team, count, 1);
        int64_t ran = vb_run(&team, count, round_task, &job) ? count : 0;
        count = 0;
        for (int64_t k = 0; k < ran; k++) {
            job.moving[count] = job.moving[k];
            count += !job.progress[job.moving[k]].settled;
        }
    }
    if (out->starts > 1) {
        vb_run(&team, x->rows, drop_repeats, &job);
    }
    vb_release(job.scratch.base);
    vb_release(shared.base);
    return team.status;
}

#endif
