# The declarations of csrc/vaeber.h.
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t

cdef extern from "vaeber.h" nogil:
    ctypedef bint c_bool "bool"

    enum: VB_SOBOL_BITS, VB_RADIUS_TERMS, VB_MIXTURE_WORDS, VB_MAX_CURVE, VB_PROGRAMS
    enum: VB_MAX_INPUTS, VB_MAX_OUTPUTS

    ctypedef enum vb_status:
        VB_OK, VB_NO_MEMORY, VB_INTERRUPTED
    ctypedef enum vb_type:
        VB_F64, VB_F32, VB_U8, VB_I8, VB_U16, VB_I16, VB_U32, VB_I32, VB_U64, VB_I64

    # Enumerations whose members are numbered in the order of the Python names.
    ctypedef int vb_function
    ctypedef int vb_slot
    ctypedef int vb_estimator
    ctypedef int vb_noise
    ctypedef int vb_objective_kind

    ctypedef struct vb_external:
        int64_t network, rows, stride
        void *outputs
        const void *inputs[VB_MAX_INPUTS]

    ctypedef struct vb_call:
        int threads, cpu_quota
        c_bool (*interrupted)() noexcept
        c_bool (*external)(void *, const vb_external *) noexcept
        void *caller

    ctypedef struct vb_matrix:
        const char *data
        vb_type type
        int64_t rows, columns, row_stride, column_stride

    ctypedef struct vb_linear_model:
        int64_t d, m, n_samples, skip
        double scale
        c_bool default_encoder
        const uint64_t *directions
        const double *weights
        const double *bias

    ctypedef struct vb_linear_rows:
        double *mu
        double *logvar
        double *elbo
        double *kl
        double *recon
        uint8_t *flags

    ctypedef struct vb_linear_totals:
        double kl, recon, analytic

    # The planner packs these.
    ctypedef struct vb_stage:
        pass
    ctypedef struct vb_program:
        pass
    ctypedef struct vb_layer:
        pass
    ctypedef struct vb_range:
        pass
    ctypedef struct vb_term:
        pass
    ctypedef struct vb_sizes:
        pass

    ctypedef struct vb_column:
        pass

    ctypedef struct vb_plan:
        const vb_sizes *sizes
        const vb_stage *stages
        const vb_program *programs
        const vb_layer *layers
        const vb_range *ranges
        const vb_term *terms
        const void *constants
        const int32_t *tables
        const void *fixed
        const double *shift
        const double *divisor
        const vb_column *columns
        double log_constant
        const double *cell_constants
        int64_t components
        const void *prior_mean
        const void *prior_logvar
        const double *prior_log_norm
        const uint64_t *directions
        int64_t sobol_width
        c_bool trainable

    ctypedef struct vb_rule:
        vb_estimator estimator
        int64_t n_samples
        uint64_t seed
        vb_noise noise
        int replicates
        int64_t curve_end
        const double *log_radius

    ctypedef struct vb_mixture:
        int64_t components, degrees
        const double *weights
        const void *centres
        const void *factors

    ctypedef struct vb_proposal:
        const void *mu
        const void *logvar
        const vb_mixture *mixture
        const uint64_t *seeds

    ctypedef struct vb_fits:
        int64_t starts
        void *centres
        void *factors
        double *bounds
        int64_t *passes

    ctypedef struct vb_scores:
        double *value
        double *recon
        double *kl
        double *ess
        double *pareto_k
        double *spread
        double *without
        uint64_t *keys
        uint8_t *flags
        double *sums

    ctypedef struct vb_objective:
        vb_objective_kind kind
        vb_rule rule
        double kl_weight
        c_bool binarize
        const void *z
        const double *weights

    ctypedef struct vb_optimizer:
        c_bool adam
        double rate, decay, beta1, beta2, epsilon
        int64_t idle_steps

    ctypedef struct vb_schedule:
        int64_t batch_size, first_step, steps, kl_warmup_steps
        c_bool shuffle
        const int64_t *gaps
        int64_t n_gaps

    ctypedef struct vb_linear
    ctypedef struct vb_network

    ctypedef struct vb_variant:
        vb_status (*apply)(const vb_call *, vb_function, const void *, void *, int64_t) nogil
        vb_status (*normal_stream)(const vb_call *, int64_t, double *, int64_t) nogil
        vb_status (*create_linear)(const vb_call *, const vb_linear_model *, vb_linear **) nogil
        vb_status (*score_linear)(const vb_call *, const vb_linear *, const vb_matrix *,
                                  const vb_linear_rows *, vb_linear_totals *) nogil
        int64_t lanes, strip_width
        c_bool (*has_integers)()
        int (*find_kernel)(const char *)
        vb_status (*create_network)(const vb_plan *, vb_network **) nogil
        void (*write)(vb_network *, vb_slot, const void *) nogil
        void (*read)(const vb_network *, vb_slot, void *) nogil
        vb_status (*encode)(const vb_call *, const vb_network *, const vb_matrix *, c_bool,
                            void *) nogil
        vb_status (*decode)(const vb_call *, const vb_network *, const void *, int64_t, void *) nogil
        vb_status (*score)(const vb_call *, const vb_network *, const vb_matrix *,
                           const vb_proposal *, const vb_rule *, const vb_scores *) nogil
        vb_status (*fit)(const vb_call *, const vb_network *, const vb_matrix *, uint64_t,
                         const vb_fits *) nogil
        vb_status (*latent_gradient)(const vb_call *, const vb_network *, const vb_matrix *,
                                     const void *, int64_t, double *, void *) nogil
        vb_status (*gradient)(const vb_call *, const vb_network *, const vb_matrix *,
                              const vb_objective *, double *, void *) nogil
        vb_status (*train)(const vb_call *, vb_network *, const vb_matrix *, const vb_objective *,
                           const vb_optimizer *, const vb_schedule *, double *) nogil

    const char *vb_instruction_set(int)
    const vb_variant *vb_variant_for(int, c_bool)
    int vb_threads(const vb_call *)
    c_bool vb_has_openmp()
    void vb_release(void *)
