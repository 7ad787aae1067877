/* The C core of vaeber. It knows nothing of Python.
 *
 * One source is compiled for each instruction set and dtype (variant.c); vb_variant_for() gives
 * its entry points. src/vaeber/backends/protocol.py says what each computes. Within a variant,
 * a row's results do not depend on the thread count or on the other rows, and sums over rows are
 * merged in index order. Callers check all arguments.
 *
 * The core's terms:
 *
 *   team     the threads of one call
 *   task     a numbered share of the work, which one thread runs
 *   block    the rows, or the pairs, of one task
 *   pair     a row and one of its draws
 *   wave     the tasks of one parallel run, whose results fit a buffer of fixed size
 *   stretch  neighbouring draws of one row in a block
 *   lane     one number of a vector
 *   tile     the cells of a matrix product that are held in registers
 *   panel    the columns of a matrix that one tile spans
 *   patch    the rows and columns of a layer's weights that one task updates
 *   strip    as many columns of a wide row as are handled at once
 *   stage    an op of the graph with the functions fused to it
 *   program  the stages of the encoder or the decoder, each with its columns on a tape
 *   tape     a program's values, side by side, with a row for each of a block's rows or pairs
 *   delta    the gradient of the objective in a value
 *   frame    m orthogonal directions, with a point either way along each
 *   centre   the z of a row that its draws lie around
 *   offset   a draw's value less the centre's
 *   couple   two int16 that lie side by side, in the place of one float
 *   doubt    an estimate of what rounding to integers has done to a pair's value
 *   term     a family of likelihoods on a range of x's columns
 *   context  what the decoder reads of a row: its covariates, and perhaps the total of its x
 *   gap      a cell of x that the likelihood skips
 */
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

enum { VB_SOBOL_BITS = 52, VB_MAX_REPLICATES = 32, VB_MAX_CURVE = 32, VB_RADIUS_TERMS = 24 };
enum { VB_MIXTURE_WORDS = 2 }; /* that a draw from a mixture takes beside one for each latent */

typedef enum { VB_OK, VB_NO_MEMORY, VB_INTERRUPTED } vb_status;

enum { VB_MAX_INPUTS = 2, VB_MAX_OUTPUTS = 3, VB_MAX_FUNCTIONS = 4, VB_MAX_ATTRIBUTES = 4 };

/* Some rows for one of the caller's own networks, `stride` cells apart. */
typedef struct {
    int64_t network, rows, stride;
    void *outputs;
    const void *inputs[VB_MAX_INPUTS];
} vb_external;

/* How one call may use the machine. */
typedef struct {
    int threads;   /* 0: what OpenMP, the affinity mask and cpu_quota allow */
    int cpu_quota; /* 0: none */
    /* Asked about every 50 ms on the calling thread; true ends the call. May be NULL. */
    bool (*interrupted)(void);
    /* Runs the "call" op; false ends the call. With it, the core keeps to the calling thread. */
    bool (*external)(void *caller, const vb_external *);
    void *caller;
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

typedef enum {
    VB_NDTRI,
    VB_EXP,
    VB_EXPM1,
    VB_EXP_EXCESS,
    VB_LOG,
    VB_LOG1P,
    VB_STIRLING
} vb_function;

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
    uint8_t *flags;
} vb_linear_rows;

typedef struct {
    double kl, recon, analytic;
} vb_linear_totals;

typedef struct vb_linear vb_linear;

/* ---- Neural models. A void pointer is an array of the variant's dtype. ---- */

/* The structs up to vb_plan hold only 8-byte fields: src/vaeber/backends/planner.py fills them. */

typedef struct {
    int64_t index; /* from find_kernel() */
    double attributes[VB_MAX_ATTRIBUTES];
} vb_kernel;

enum { VB_SKIP, VB_SET, VB_ADD };

typedef struct {
    int64_t column;
    int64_t delta; /* what the backward pass does to this input's delta */
} vb_operand;

/* An op, and then element-wise functions on its output. */
typedef struct {
    vb_kernel op;
    int64_t layer;   /* -1 for an op that keeps nothing */
    int64_t rounded; /* the same layer in integers, or -1 */
    int64_t column, width;
    int64_t varies; /* between the draws of a row */
    vb_operand inputs[VB_MAX_INPUTS];
    int64_t n_functions;
    vb_kernel functions[VB_MAX_FUNCTIONS];
} vb_stage;

/* Some of the plan's stages. They read x or z at column 0, and the last `outputs` of them give mu
 * and logvar, or each term's outputs in turn. Those read and write only the first `front` columns.
 * `cost` is that of a row, in multiply-adds. */
typedef struct {
    int64_t first, count, outputs, columns, front, cost;
} vb_program;

/* VB_SCORE is the decoder with room for only a strip of each output. A kept program overwrites no
 * value, so that it can run backwards. */
enum { VB_ENCODE, VB_DECODE, VB_SCORE, VB_ENCODE_KEPT, VB_DECODE_KEPT, VB_PROGRAMS };

/* What an op keeps: any weights, and the places of its constants and its table, or -1. */
typedef struct {
    int64_t inputs, outputs, transposed, constants, table;
} vb_layer;

/* A loaded row holds x, its context, what else the encoder and the terms need, and VB_ROW_NOTES
 * cells for the core. A range is some of its first cells, with their limits, and the flag that a
 * fraction in them raises. Unless `to` is -1, it gives the cells from there on: for each of its own
 * `classes` zeros and ones, or else what one of these names. */
enum { VB_SUM = 0, VB_IS_GAP = -1, VB_ROW_NOTES = 2 };
typedef struct {
    int64_t first, count, fraction, classes, to;
    double low, high;
} vb_range;

/* A family on cells first .. first + width - 1 of a loaded row, whose sum is cell `total`. Each of
 * its outputs is one of the program's, or else -1, and then in the plan's `fixed`. */
typedef struct {
    int64_t family, first, width, total, outputs[VB_MAX_OUTPUTS];
} vb_term;

typedef struct {
    int64_t d, covariates, context, row_width, m;
    int64_t block; /* the rows that a "call" op takes at once; 0 without one */
    int64_t n_layers, n_ranges, n_terms, n_constants, n_table;
} vb_sizes;

/* A column of x as src/vaeber/model/column_steps.py describes it. */
typedef struct {
    double source, low, high, whole, logged, offset, penalty;
} vb_column;

typedef struct {
    const vb_sizes *sizes;
    const vb_stage *stages;
    const vb_program *programs; /* VB_PROGRAMS */
    const vb_layer *layers;     /* in the order of the flat parameter vector */
    const vb_range *ranges;
    const vb_term *terms;
    const void *constants;
    const int32_t *tables;
    const void *fixed;             /* d for each output but the first */
    const double *shift, *divisor; /* d + covariates; NULL without a scaler */
    const vb_column *columns;      /* d, or NULL */
    double log_constant;
    const double *cell_constants; /* each column's share of that */
    int64_t components;
    const void *prior_mean, *prior_logvar; /* components x m */
    const double *prior_log_norm;
    const uint64_t *directions; /* VB_SOBOL_BITS x sobol_width */
    int64_t sobol_width;        /* at most m + VB_MIXTURE_WORDS */
    bool trainable;             /* whether it keeps an optimiser's moments */
} vb_plan;

typedef enum { VB_PARAMETERS, VB_FIRST_MOMENT, VB_SECOND_MOMENT, VB_SLOTS } vb_slot;
typedef enum { VB_ESTIMATOR_A, VB_ESTIMATOR_B, VB_IMPORTANCE } vb_estimator;
typedef enum { VB_RANDOM, VB_SOBOL, VB_CUBATURE } vb_noise;
enum { VB_MISSING = 1, VB_OUTSIDE = 2, VB_FRACTIONAL = 4, VB_OVERFLOW = 8, VB_IMPOSSIBLE = 16 };

typedef struct {
    vb_estimator estimator;
    int64_t n_samples;
    uint64_t seed;
    vb_noise noise;
    int replicates;
    int64_t curve_end;
    const double *log_radius; /* VB_RADIUS_TERMS, for cubature or a mixture */
} vb_rule;

typedef struct {
    int64_t components, degrees;
    const double *weights;         /* n x (components + 1), where the last is the prior's */
    const void *centres, *factors; /* n x components, of m and of m x m */
} vb_mixture;

typedef struct {
    const void *mu, *logvar;   /* n x m. A row with gaps is scored unless its mu is NaN. */
    const vb_mixture *mixture; /* NULL to draw from those */
    const uint64_t *seeds;     /* n, in place of the rule's; or NULL */
} vb_proposal;

typedef struct {
    int64_t starts;
    void *centres, *factors; /* for each row and start, m and m x m: the start, and then its fit */
    double *bounds;
    int64_t *passes;
} vb_fits;

typedef struct {
    double *value, *recon, *kl;
    double *ess, *pareto_k; /* under VB_IMPORTANCE */
    double *spread;         /* under the others */
    double *without;        /* n x replicates, if there are several */
    uint64_t *keys;
    uint8_t *flags;
    double *sums; /* 3 x m latent sums, and VB_MAX_CURVE curve sums */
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

    /* What a plan must allow for: columns are multiples of `lanes`. */
    int64_t lanes, strip_width;
    /* Whether it may have rounded layers, which `score` then uses. They need VB_DECODE_KEPT. */
    bool (*has_integers)(void);
    /* The index of the op, function or family of this name, or -1. */
    int (*find_kernel)(const char *name);
    vb_status (*create_network)(const vb_plan *, vb_network **);
    void (*write)(vb_network *, vb_slot, const void *flat);
    void (*read)(const vb_network *, vb_slot, void *flat);
    /* Both write a contiguous matrix for each of the program's outputs, one after another. Here
     * each z is followed by its context, and everywhere each x by its covariates. */
    vb_status (*encode)(const vb_call *, const vb_network *, const vb_matrix *x, bool marginal,
                        void *outputs);
    vb_status (*decode)(const vb_call *, const vb_network *, const void *z, int64_t n,
                        void *outputs);
    vb_status (*score)(const vb_call *, const vb_network *, const vb_matrix *x, const vb_proposal *,
                       const vb_rule *, const vb_scores *);

    vb_status (*fit)(const vb_call *, const vb_network *, const vb_matrix *x, uint64_t seed,
                     const vb_fits *);

    /* These need the kept programs, and the last a trainable network. */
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
