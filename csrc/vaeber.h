/* The C core of vaeber. It knows nothing of Python.
 *
 * One source is compiled for each instruction set and dtype (variant.c); vb_variant_for() gives
 * its entry points. src/vaeber/backends/protocol.py says what each computes. Within a variant,
 * a row's results do not depend on the thread count or on the other rows, and sums over rows are
 * merged in index order. Callers check all arguments. */
#ifndef VAEBER_H
#define VAEBER_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

/* The kernels rely on each IEEE operation as it is written, and on NaN and infinity. */
#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__) ||     \
    __FINITE_MATH_ONLY__
#error "vaeber gives wrong values under fast math: remove -ffast-math, -Ofast and the like"
#endif
_Static_assert(sizeof(float_t) == sizeof(float) && sizeof(0.1) == sizeof(double),
               "vaeber needs IEEE arithmetic: remove -mfpmath=387 and -fsingle-precision-constant");

enum { VB_SOBOL_BITS = 52, VB_BUCKETS = 64, VB_MAX_REPLICATES = 32, VB_MAX_CURVE = 32 };

typedef enum { VB_OK, VB_NO_MEMORY, VB_INTERRUPTED } vb_status;

/* How one call may use the machine. */
typedef struct {
    int threads;   /* 0: what OpenMP, the affinity mask and cpu_quota allow */
    int cpu_quota; /* 0: none */
    /* Asked about every 50 ms on the calling thread; true ends the call. May be NULL. */
    bool (*interrupted)(void);
} vb_call;

typedef enum {
    VB_F64,
    VB_F32,
    VB_U8,
    VB_I8,
    VB_U16,
    VB_I16,
    VB_U32,
    VB_I32,
    VB_U64,
    VB_I64
} vb_type;

/* Input rows, read in place. Strides are in bytes, and cells need not be aligned. */
typedef struct {
    const char *data;
    vb_type type;
    int64_t rows, columns, row_stride, column_stride;
} vb_matrix;

typedef enum { VB_NDTRI, VB_EXP, VB_EXPM1, VB_EXP_EXCESS, VB_LOG, VB_LOG1P } vb_function;

/* ---- The linear Gaussian model, in float64 ---- */

typedef struct {
    int64_t d, m, n_samples, skip;
    double scale;
    bool default_encoder;
    const uint64_t *directions;   /* VB_SOBOL_BITS x m; NULL for the interleaved stream */
    const double *weights, *bias; /* m x d and d; NULL for the default decoder */
} vb_linear_model;

typedef struct {
    double *mu, *logvar; /* n x m; inputs unless the encoder is the default */
    double *elbo, *kl, *recon;
    uint8_t *flags; /* start at zero */
} vb_linear_rows;

typedef struct {
    double kl, recon, analytic;
} vb_linear_totals;

typedef struct vb_linear vb_linear;

/* ---- Neural models. A void pointer is an array of the variant's dtype. ---- */

typedef enum {
    VB_IDENTITY,
    VB_TANH,
    VB_RELU,
    VB_LEAKY_RELU,
    VB_ELU,
    VB_SOFTPLUS,
    VB_SIGMOID,
    VB_GELU,
    VB_GELU_TANH,
    VB_SILU
} vb_activation;

typedef enum { VB_LOGVAR, VB_LOG_SIGMA, VB_SOFTPLUS_SIGMA } vb_scale_kind;

typedef struct {
    int64_t inputs, outputs;
    vb_activation activation;
    double alpha;
} vb_layer;

/* Hidden layers, then a mean head, then perhaps a scale head. No heads: the stack is absent. */
typedef struct {
    const vb_layer *layers;
    int hidden, heads;
    vb_scale_kind scale_kind;
    double clip_low, clip_high;
} vb_stack;

typedef struct {
    vb_stack encoder, decoder;
    const void *fixed_logvar;    /* d; NULL for a Bernoulli likelihood or a scale head */
    const double *shift, *scale; /* d; NULL without a scaler */
    double log_constant;
    int64_t components;
    const void *prior_mean, *prior_logvar; /* components x m */
    const double *prior_log_norm;
    const uint64_t *directions; /* VB_SOBOL_BITS x m; NULL where only random noise is used */
    bool trainable;
} vb_network_model;

typedef enum { VB_PARAMETERS, VB_FIRST_MOMENT, VB_SECOND_MOMENT, VB_SLOTS } vb_slot;
typedef enum { VB_ESTIMATOR_A, VB_ESTIMATOR_B, VB_IMPORTANCE } vb_estimator;
enum { VB_MISSING = 1, VB_OUTSIDE = 2, VB_FRACTIONAL = 4, VB_OVERFLOW = 8 };

typedef struct {
    vb_estimator estimator;
    int64_t n_samples;
    uint64_t seed;
    bool sobol;
    int replicates;
} vb_rule;

typedef struct {
    const void *mu, *logvar; /* n x m */
} vb_proposal;

typedef struct {
    double *value, *recon, *kl, *ess;
    uint8_t *flags;
    /* Added to: 3 x m latent sums, VB_MAX_CURVE curve sums, VB_BUCKETS x replicates. */
    double *sums;
} vb_scores;

typedef enum { VB_BOUND, VB_DECODER, VB_ENCODER } vb_objective_kind;

typedef struct {
    vb_objective_kind kind;
    vb_rule rule;
    double kl_weight;
    bool binarize;
    const void *z;         /* n x m, unless the kind is VB_BOUND */
    const double *weights; /* n; NULL for ones */
} vb_objective;

typedef struct {
    bool adam;
    double rate, decay, beta1, beta2, epsilon;
    int64_t idle_steps;
} vb_optimizer;

typedef struct {
    int64_t batch_size, first_step, steps, kl_warmup_steps;
    bool shuffle;
    const int64_t *gaps; /* sorted: for each held-out row, the training rows before it */
    int64_t n_gaps;
} vb_schedule;

typedef struct vb_network vb_network;

/* ---- Entry points. What a create function gives is released with vb_release(). ---- */

typedef struct {
    vb_status (*apply)(const vb_call *, vb_function, const void *in, void *out, int64_t count);

    /* float64 only */
    vb_status (*normal_stream)(const vb_call *, int64_t first, double *out, int64_t count);
    vb_status (*create_linear)(const vb_call *, const vb_linear_model *, vb_linear **);
    vb_status (*score_linear)(const vb_call *, const vb_linear *, const vb_matrix *x,
                              const vb_linear_rows *, vb_linear_totals *running);

    vb_status (*create_network)(const vb_network_model *, vb_network **);
    void (*write)(vb_network *, vb_slot, const void *flat);
    void (*read)(const vb_network *, vb_slot, void *flat);
    vb_status (*encode)(const vb_call *, const vb_network *, const vb_matrix *x, void *mu,
                        void *logvar);
    vb_status (*decode)(const vb_call *, const vb_network *, const void *z, int64_t n, void *mean,
                        void *logvar);
    vb_status (*score)(const vb_call *, const vb_network *, const vb_matrix *x, const vb_proposal *,
                       const vb_rule *, const vb_scores *);

    /* These need a trainable network. */
    vb_status (*latent_gradient)(const vb_call *, const vb_network *, const vb_matrix *x,
                                 const void *z, int64_t chains, double *log_p, void *gradient);
    vb_status (*gradient)(const vb_call *, const vb_network *, const vb_matrix *x,
                          const vb_objective *, double *values, void *flat);
    vb_status (*train)(const vb_call *, vb_network *, const vb_matrix *x, const vb_objective *,
                       const vb_optimizer *, const vb_schedule *, double *total);
} vb_variant;

/* The name of the index-th instruction set that this CPU runs, slowest first; NULL past the end. */
const char *vb_instruction_set(int index);
const vb_variant *vb_variant_for(int index, bool float64);

/* The threads that a large job would get. */
int vb_threads(const vb_call *);
bool vb_has_openmp(void);
void vb_release(void *);

#endif
