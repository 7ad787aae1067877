/* Everything about a linear model that is the same for all rows.
 *
 * With e the mean of the draws, C their covariance and G = W W^T, the mean over draws of the
 * squared residual is |x - b - (mu + sigma e) W|^2 + sigma^T (G * C) sigma, so the draws are
 * visited once here and never by a row. And |x - b - z W|^2 = |x - b|^2 - 2 z W (x - b) + z^T G z,
 * so one product of x with [A B W^T] serves every z, where those terms do not cancel. */
#ifndef VB_LINEAR_PREPARE_H
#define VB_LINEAR_PREPARE_H

#include "linear/gram.h"
#include "linear/stream.h"
#include "runtime/arena.h"

enum { WEIGHT_TASK_CELLS = 4096, NOISE_TASK_CELLS = 4096, FEWEST_EXPANDED = 16 };

struct vb_linear {
    int64_t d, m;
    int64_t stride; /* of rows of m numbers, with room for one more */
    /* Residuals are scaled by `unit`, a power of two near 1 / s, so that any s is safe while
     * W / s can be squared. recon = constant + gain |scaled residual|^2. */
    double unit, constant, gain;
    bool encodes; /* or else mu and logvar are given */
    /* Rows of d numbers for x to be multiplied by: the columns of A and of B if it encodes, and
     * then the rows of -unit W if there is a `gram`. The rows of a tile are interleaved. */
    int64_t n_factors;
    double *factors;
    double *decoder; /* d x stride: -unit W^T */
    double *bias;
    double *norms; /* the diagonal of G */
    /* G as `quadratic` holds G * C; NULL where rows are too narrow for it to save work. */
    double *gram;
    /* -unit W b and unit |b|, where x is multiplied before b is taken off. */
    double *shift, bias_norm;
    /* Usually one centre, e, and the lower triangle of G * C with its off-diagonal doubled. Where
     * m x m numbers would dwarf the job, the centres are the draws themselves and there is none. */
    int64_t n_centres;
    double *centres, *quadratic;
};

typedef struct {
    const vb_linear_model *model;
    vb_linear *plan;
    int64_t weight_rows; /* features in a task */
    gram weights, noise;
    double *draws; /* a wave of them, less the first draw, with a 1 in column m */
    int64_t first_draw, n_draws, draws_per_task;
    vb_scratch scratch;
} preparation;

INLINE double *factor_cell(const vb_linear *plan, int64_t row, int64_t column) {
    return plan->factors + (row / TILE_ROWS * plan->d + column) * TILE_ROWS + row % TILE_ROWS;
}

static bool sums_literally(const vb_linear_model *model) {
    int64_t m = model->m, draws = model->n_samples;
    return m > 1024 && draws <= m / 4 && model->d <= 16 * m / draws;
}

static void carve_plan(vb_arena *arena, const vb_linear_model *model, vb_linear *plan) {
    int64_t d = model->d, m = model->m;
    bool literal = sums_literally(model);
    vb_carve(arena, 1, 1, sizeof *plan);
    *plan = (vb_linear){.d = d, .m = m, .stride = padded(m + 1)};
    plan->n_centres = literal ? model->n_samples : 1;
    const bool expands = !literal && d >= 2 * m + FEWEST_EXPANDED;
    plan->encodes = model->default_encoder;
    plan->n_factors = (2 * plan->encodes + expands) * m;
    plan->factors =
        vb_carve(arena, ceil_div(plan->n_factors, TILE_ROWS) * TILE_ROWS, d, sizeof(double));
    plan->gram = expands ? vb_carve(arena, m, plan->stride, sizeof(double)) : NULL;
    plan->shift = vb_carve(arena, 1, m, sizeof(double));
    plan->decoder = vb_carve(arena, d, plan->stride, sizeof(double));
    plan->bias = vb_carve(arena, 1, d, sizeof(double));
    plan->norms = vb_carve(arena, 1, m, sizeof(double));
    plan->centres = vb_carve(arena, plan->n_centres, m, sizeof(double));
    plan->quadratic = literal ? NULL : vb_carve(arena, m, plan->stride, sizeof(double));
}

static void weights_task(void *context, int64_t task, int thread) {
    (void)thread;
    const preparation *job = context;
    const vb_linear_model *model = job->model;
    const vb_linear *plan = job->plan;
    int64_t d = plan->d, m = plan->m;
    int64_t first = task * job->weight_rows, count = smaller(job->weight_rows, d - first);
    for (int64_t j = 0; plan->encodes && j < 2 * m; j++) {
        double drawn[WEIGHT_TASK_CELLS], *to = factor_cell(plan, j, first);
        fill_stream(drawn, count, model->skip + (j / m * d + first) * m + j % m, m,
                    (j < m ? 1 : 0.1) / sqrt((double)d));
        for (int64_t c = 0; c < count; c++) {
            to[c * TILE_ROWS] = drawn[c];
        }
    }
    for (int64_t c = first; c < first + count; c++) {
        double *row = plan->decoder + c * plan->stride;
        store(row + plan->stride - LANES, splat(0));
        if (model->weights) {
            for (int64_t j = 0; j < m; j++) {
                row[j] = -plan->unit * model->weights[j * d + c];
            }
        } else {
            fill_stream(row, m, model->skip + 2 * d * m + c, d, -plan->unit / sqrt((double)m));
        }
        plan->bias[c] = model->bias ? model->bias[c] : 0;
    }
    for (int64_t j = 0; plan->gram && j < m; j++) {
        double *row = factor_cell(plan, plan->n_factors - m + j, 0);
        for (int64_t c = first; c < first + count; c++) {
            row[c * TILE_ROWS] = plan->decoder[c * plan->stride + j];
        }
    }
}

static void fill_draws(const vb_linear_model *model, double *out, int64_t first, int64_t count,
                       uint64_t *words) {
    int64_t m = model->m, t0 = model->skip + 3 * model->d * m;
    if (model->directions) {
        fill_sobol(out, count, (uint64_t)(t0 + first + 1), model->directions, m, words);
    } else {
        fill_stream(out, count * m, t0 + first * m, 1, 1);
    }
}

typedef struct {
    double *draws;
    uint64_t *words;
} noise_scratch;

static noise_scratch carve_noise(vb_arena *arena, const preparation *job) {
    noise_scratch s;
    s.draws = vb_carve(arena, job->draws_per_task, job->plan->m, sizeof(double));
    s.words = vb_carve(arena, 1, job->plan->m, sizeof(uint64_t));
    return s;
}

static void centre_task(void *context, int64_t draw, int thread) {
    const preparation *job = context;
    vb_arena arena = vb_scratch_of(job->scratch, thread);
    double *centre = job->plan->centres + draw * job->plan->m;
    fill_draws(job->model, centre, draw, 1, carve_noise(&arena, job).words);
}

/* Moments are taken about the first draw, so that a covariance near zero keeps its digits. */
static void noise_task(void *context, int64_t task, int thread) {
    const preparation *job = context;
    const vb_linear *plan = job->plan;
    vb_arena arena = vb_scratch_of(job->scratch, thread);
    noise_scratch s = carve_noise(&arena, job);
    int64_t m = plan->m, first = task * job->draws_per_task;
    int64_t count = smaller(job->draws_per_task, job->n_draws - first);
    fill_draws(job->model, s.draws, job->first_draw + first, count, s.words);
    for (int64_t l = 0; l < count; l++) {
        double *row = job->draws + (first + l) * plan->stride;
        for (int64_t j = 0; j <= m; j += LANES) {
            vec draw = load_some(s.draws + l * m + j, m - j);
            store(row + j, keep_first(draw - load_some(plan->centres + j, m - j), m - j, 1));
        }
    }
}

static void combine_task(void *context, int64_t i, int thread) {
    (void)thread;
    const preparation *job = context;
    const vb_linear *plan = job->plan;
    double draws = (double)job->model->n_samples, *row = plan->quadratic + i * plan->stride;
    const double *mean = job->draws;
    for (int64_t j = 0; j < smaller(i + 1 + TILE_ROWS, plan->m); j++) {
        double weights = j > i ? 0 : (i == j ? 1 : 2) * gram_cell(&job->weights, i, j);
        row[j] = j > i ? 0 : weights * (gram_cell(&job->noise, i, j) / draws - mean[i] * mean[j]);
        if (plan->gram) {
            plan->gram[i * plan->stride + j] = weights;
        }
    }
    plan->shift[i] = 0;
    for (int64_t c = 0; plan->gram && plan->bias_norm != 0 && c < plan->d; c++) {
        plan->shift[i] += plan->decoder[c * plan->stride + i] * plan->bias[c];
    }
    plan->norms[i] = gram_cell(&job->weights, i, i);
}

static gram carve_gram(vb_arena *arena, int64_t size, int64_t stride, int64_t rows) {
    gram g = {.size = size, .stride = stride, .slices = gram_slices(stride, rows)};
    g.sums = vb_carve(arena, g.slices * size, stride, sizeof(double));
    if (g.sums) {
        memset(g.sums, 0, (size_t)(g.slices * size * stride) * sizeof(double));
    }
    return g;
}

static void carve_moments(vb_arena *arena, preparation *job) {
    int64_t m = job->plan->m, stride = job->plan->stride, draws = job->model->n_samples;
    job->weights = carve_gram(arena, m, stride, job->plan->d);
    job->noise = carve_gram(arena, m + 1, stride, draws);
    job->draws = vb_carve(arena, smaller(draws, gram_wave(stride)), stride, sizeof(double));
}

static void collapse_draws(vb_team *team, preparation *job) {
    vb_linear *plan = job->plan;
    vb_arena arena = {0};
    carve_moments(&arena, job);
    if (!vb_reserve(&arena)) {
        team->status = VB_NO_MEMORY;
        return;
    }
    carve_moments(&arena, job);
    gram_add(team, &job->weights, plan->decoder, plan->d);
    int64_t draws = job->model->n_samples, wave = gram_wave(plan->stride);
    for (; job->first_draw < draws && team->status == VB_OK; job->first_draw += wave) {
        job->n_draws = smaller(wave, draws - job->first_draw);
        vb_run(team, ceil_div(job->n_draws, job->draws_per_task), noise_task, job);
        gram_add(team, &job->noise, job->draws, job->n_draws);
    }
    for (int64_t j = 0; j < plan->m && team->status == VB_OK; j++) {
        job->draws[j] = gram_cell(&job->noise, plan->m, j) / (double)draws;
        plan->centres[j] += job->draws[j];
    }
    vb_run(team, plan->m, combine_task, job);
    vb_release(arena.base);
}

static void norm_task(void *context, int64_t task, int thread) {
    (void)thread;
    const vb_linear *plan = ((const preparation *)context)->plan;
    vec sum = splat(0);
    for (int64_t c = 0; c < plan->d; c++) {
        vec weights = load(plan->decoder + c * plan->stride + task * LANES);
        sum = fmadd(weights, weights, sum);
    }
    store_some(plan->norms + task * LANES, sum, plan->m - task * LANES);
}

static vb_status create_linear(const vb_call *call, const vb_linear_model *model,
                               vb_linear **created) {
    vb_linear plan;
    vb_arena arena = {0};
    carve_plan(&arena, model, &plan);
    if (!vb_reserve(&arena)) {
        return VB_NO_MEMORY;
    }
    carve_plan(&arena, model, &plan);
    int64_t d = model->d, m = model->m;
    plan.unit = ldexp(1, (int)smaller(larger(-ilogb(model->scale), -1000), 1000));
    plan.gain = -0.5 / (model->scale * plan.unit) / (model->scale * plan.unit);
    plan.constant = -(double)d * (LOG_SQRT_2PI + log(model->scale));
    for (int64_t c = 0; plan.encodes && model->bias && c < d; c++) {
        plan.bias_norm = hypot(plan.bias_norm, plan.unit * model->bias[c]);
    }

    double draws = (double)model->n_samples,
           matrices = 2 * model->default_encoder + !model->weights;
    double cost = (matrices * (double)d + draws) * FUNCTION_COST + ((double)d + draws) * (double)m;
    vb_team team = vb_team_for(call, cost * (double)m, VB_KEEP_DENORMALS);
    preparation job = {.model = model, .plan = &plan};
    job.weight_rows = padded(ceil_div(WEIGHT_TASK_CELLS / 3, m));
    job.draws_per_task = smaller(model->n_samples, ceil_div(NOISE_TASK_CELLS, m));
    vb_arena measured = {0};
    carve_noise(&measured, &job);
    job.scratch = vb_reserve_scratch(&team, measured);
    vb_run(&team, ceil_div(d, job.weight_rows), weights_task, &job);
    vb_run(&team, plan.n_centres, centre_task, &job);
    if (plan.quadratic) {
        collapse_draws(&team, &job);
    } else {
        vb_run(&team, ceil_div(m, LANES), norm_task, &job);
    }
    vb_release(job.scratch.base);
    if (team.status != VB_OK) {
        vb_release(arena.base);
        return team.status;
    }
    *created = memcpy(arena.base, &plan, sizeof plan);
    return VB_OK;
}

#endif
