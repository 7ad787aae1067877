# cython: language_level=3, auto_pickle=False, binding=False, freethreading_compatible=True
"""Passes arrays to the C core and releases the GIL. It holds no mathematics.

Every array is checked here against the size and type that the core will assume, so that a mistake
above this layer is an exception and not a crash.
"""

cimport cython
from cpython.buffer cimport (
    PyBUF_C_CONTIGUOUS, PyBUF_RECORDS_RO, PyBUF_WRITABLE, PyBuffer_Release,
    PyObject_GetBuffer,
)
from libc.stdint cimport int64_t, uint8_t, uint64_t, uintptr_t
from libc.string cimport strchr, strlen

from vaeber.backends.native.vaeber_c cimport *

from threading import get_ident, main_thread

import numpy as np

from vaeber.backends.protocol import Proposal, Scores

cdef extern from "Python.h":
    int check_signals "PyErr_CheckSignals"()

cdef object empty = np.empty

FUNCTIONS = ("ndtri", "exp", "expm1", "exp_excess", "log", "log1p")
SLOTS = ("parameters", "first_moment", "second_moment")
ESTIMATORS = ("A", "B", "importance")
OBJECTIVES = ("bound", "decoder", "encoder")

cdef enum:
    MAX_VIEWS = 12


def instruction_sets():
    names = []
    while vb_instruction_set(len(names)) != NULL:
        names.append(vb_instruction_set(len(names)).decode("ascii"))
    return names


def has_openmp():
    return bool(vb_has_openmp())


cdef c_bool interrupted() noexcept nogil:
    """Runs Python's signal handlers. What one raises stays pending until `finish`."""
    with gil:
        return check_signals() != 0


cdef int finish(vb_status status) except -1:
    if status == VB_NO_MEMORY:
        raise MemoryError("vaeber cannot allocate the memory that these sizes need")
    return -1 if status == VB_INTERRUPTED else 0


@cython.final
cdef class Views:
    """The buffers of one call, held until it ends."""

    cdef Py_buffer held[MAX_VIEWS]
    cdef int count

    def __dealloc__(self):
        for index in range(self.count):
            PyBuffer_Release(&self.held[index])

    cdef Py_buffer *hold(self, array, int flags) except NULL:
        assert self.count < MAX_VIEWS
        PyObject_GetBuffer(array, &self.held[self.count], flags)
        self.count += 1
        return &self.held[self.count - 1]

    cdef void *cells(self, array, int64_t count, int size, bint writable) except? NULL:
        """`count` contiguous items of `size` bytes, or NULL for None."""
        if array is None:
            return NULL
        view = self.hold(array, PyBUF_C_CONTIGUOUS | (PyBUF_WRITABLE if writable else 0))
        if view.itemsize != size or view.len != count * size or <uintptr_t>view.buf % size:
            raise ValueError(f"the native core needs {count} aligned items of {size} bytes")
        return view.buf

    cdef void *structs(self, bytes packed, size_t size) except NULL:
        if len(packed) % size:
            raise ValueError(f"the native core needs structs of {size} bytes")
        return self.cells(np.frombuffer(packed, np.int64), len(packed) // 8, 8, False)

    cdef vb_matrix matrix(self, x, int64_t columns) except *:
        cdef vb_type kind
        view = self.hold(x, PyBUF_RECORDS_RO)
        if view.ndim != 2 or not view.shape[0] or view.shape[1] != columns:
            raise ValueError(f"the native core needs some rows of {columns} columns")
        code = view.format[strlen(view.format) - 1]
        if code == c'd' or code == c'f':
            kind = VB_F64 if code == c'd' else VB_F32
        elif strchr("?BHILQbhilq", code):
            size = view.itemsize
            kind = VB_U8 if size == 1 else VB_U16 if size == 2 else VB_U32 if size == 4 else VB_U64
            kind = <vb_type>(kind + (code >= c'a'))
        else:
            raise TypeError(f"the native core cannot read {x.dtype}")
        return vb_matrix(
            <const char *>view.buf, kind, view.shape[0], columns, view.strides[0], view.strides[1]
        )


@cython.final
cdef class Core:
    """The kernels of one instruction set, under a CPU quota (0 for none)."""

    cdef const vb_variant *float32
    cdef const vb_variant *float64
    cdef int cpu_quota

    def __cinit__(self, str instruction_set, int cpu_quota):
        index = instruction_sets().index(instruction_set)
        self.float32, self.float64 = vb_variant_for(index, False), vb_variant_for(index, True)
        self.cpu_quota = cpu_quota

    cdef vb_call call(self, int threads) except *:
        # Only the main thread handles signals, so no other need take the GIL during a call.
        cdef vb_call call = vb_call(threads, self.cpu_quota, NULL)
        if main_thread().ident == get_ident():
            call.interrupted = interrupted
        return call

    def threads(self):
        call = self.call(0)
        return vb_threads(&call)

    def apply(self, str function, values, int threads):
        cdef Views views = Views()
        cdef vb_function which = FUNCTIONS.index(function)
        cdef int64_t count = len(values)
        cdef int size = 4 if values.dtype == np.float32 else 8
        variant = self.float32 if size == 4 else self.float64
        out = np.empty_like(values)
        source = views.cells(values, count, size, False)
        target = views.cells(out, count, size, True)
        call = self.call(threads)
        with nogil:
            status = variant.apply(&call, which, source, target, count)
        finish(status)
        return out

    def normal_stream(self, int64_t start, int64_t count, int threads):
        cdef Views views = Views()
        out = np.empty(count)
        target = <double *>views.cells(out, count, 8, True)
        call = self.call(threads)
        with nogil:
            status = self.float64.normal_stream(&call, start, target, count)
        finish(status)
        return out

    def linear(self, model, directions, int threads):
        return Linear(self, model, directions, threads)

    def engine(self, plan, bint trainable):
        return Network(self, plan, trainable)

    def layout(self, int itemsize):
        variant = self.float32 if itemsize == 4 else self.float64
        return variant.lanes, variant.strip_width

    def find_kernel(self, str name):
        return self.float64.find_kernel(name.encode())


@cython.final
cdef class Linear:
    """A `LinearEngine`."""

    cdef const vb_variant *variant
    cdef vb_linear *plan
    cdef vb_call call
    cdef vb_linear_totals running
    cdef int64_t d, m

    def __cinit__(self, Core core not None, model, directions, int threads):
        cdef Views views = Views()
        cdef vb_linear_model c
        c.d, c.m, c.n_samples, c.scale, c.skip, _, c.default_encoder, weights, bias = model
        c.directions = <uint64_t *>views.cells(directions, VB_SOBOL_BITS * c.m, 8, False)
        c.weights = <double *>views.cells(weights, c.m * c.d, 8, False)
        c.bias = <double *>views.cells(bias, c.d, 8, False)
        self.variant, self.call, self.d, self.m = core.float64, core.call(threads), c.d, c.m
        with nogil:
            status = self.variant.create_linear(&self.call, &c, &self.plan)
        finish(status)

    def __dealloc__(self):
        vb_release(self.plan)

    def score(self, x, mu=None, logvar=None):
        cdef Views views = Views()
        cdef vb_linear_rows rows
        matrix = views.matrix(x, self.d)
        cdef int64_t n = matrix.rows
        if mu is None:
            mu, logvar = empty((n, self.m)), empty((n, self.m))
        else:
            mu, logvar = np.array(mu, np.float64, order="C"), np.array(logvar, np.float64, order="C")
        elbo, kl, recon, flags = empty(n), empty(n), empty(n), np.zeros(n, np.uint8)
        rows.mu = <double *>views.cells(mu, n * self.m, 8, True)
        rows.logvar = <double *>views.cells(logvar, n * self.m, 8, True)
        rows.elbo = <double *>views.cells(elbo, n, 8, True)
        rows.kl = <double *>views.cells(kl, n, 8, True)
        rows.recon = <double *>views.cells(recon, n, 8, True)
        rows.flags = <uint8_t *>views.cells(flags, n, 1, True)
        with nogil:
            status = self.variant.score_linear(&self.call, self.plan, &matrix, &rows, &self.running)
        finish(status)
        columns = {"mu": mu, "logvar": logvar, "elbo": elbo, "kl": kl, "recon": recon}
        return Scores(columns, flags, {})

    def totals(self):
        return self.running.kl, self.running.recon, self.running.analytic


cdef vb_rule rule_of(rule) except *:
    estimator, n_samples, seed, noise, replicates = rule
    return vb_rule(ESTIMATORS.index(estimator), n_samples, seed, noise == "sobol", replicates)


@cython.final
cdef class Network:
    """An `Engine`, and if trainable a `Learner`."""

    cdef Core core
    cdef const vb_variant *variant
    cdef vb_network *net
    cdef object model, dtype, widths
    cdef int64_t d, m, n_parameters
    cdef int size
    cdef bint trainable

    def __cinit__(self, Core core not None, plan, bint trainable):
        cdef Views views = Views()
        cdef vb_plan c
        model = self.model = plan.graph
        self.core, self.dtype, self.size = core, model.dtype, model.dtype.itemsize
        self.variant = core.float32 if self.size == 4 else core.float64
        self.widths = [model.structure.widths[name] for name in model.terms.outputs]
        self.n_parameters, c.log_constant = model.n_parameters, model.log_constant
        self.d = c.d = model.n_features
        self.m = c.m = model.latent_dim
        self.trainable = c.trainable = trainable
        c.stages = <vb_stage *>views.structs(plan.stages, sizeof(vb_stage))
        c.programs = <vb_program *>views.structs(plan.programs, VB_PROGRAMS * sizeof(vb_program))
        c.layers = <vb_layer *>views.structs(plan.layers, sizeof(vb_layer))
        c.terms = <vb_term *>views.structs(plan.terms, sizeof(vb_term))
        mean, logvar, log_norm = plan.prior
        c.n_layers = len(plan.layers) // sizeof(vb_layer)
        c.n_terms, c.components = len(model.terms), len(log_norm)
        c.fixed = views.cells(plan.fixed, c.d, self.size, False)
        c.shift = <double *>views.cells(plan.shift, c.d, 8, False)
        c.divisor = <double *>views.cells(plan.divisor, c.d, 8, False)
        c.prior_mean = views.cells(mean, c.components * c.m, self.size, False)
        c.prior_logvar = views.cells(logvar, c.components * c.m, self.size, False)
        c.prior_log_norm = <double *>views.cells(log_norm, c.components, 8, False)
        c.directions = <uint64_t *>views.cells(plan.directions, VB_SOBOL_BITS * c.m, 8, False)
        finish(self.variant.create_network(&c, &self.net))
        self.variant.write(self.net, 0, self.flat(views, model.flatten(), False))

    def __dealloc__(self):
        vb_release(self.net)

    cdef void *flat(self, Views views, values, bint writable) except? NULL:
        return views.cells(values, self.n_parameters, self.size, writable)

    cdef void *latents(self, Views views, values, int64_t rows, bint writable) except? NULL:
        return views.cells(values, rows * self.m, self.size, writable)

    cdef int require_learner(self) except -1:
        if not self.trainable:
            raise TypeError("this engine is not a learner")

    def encode(self, x, int threads):
        cdef Views views = Views()
        self.model.require_encoder()
        matrix = views.matrix(x, self.d)
        both = empty((2, matrix.rows, self.m), self.dtype)
        outputs = self.latents(views, both, 2 * matrix.rows, True)
        call = self.core.call(threads)
        with nogil:
            status = self.variant.encode(&call, self.net, &matrix, outputs)
        finish(status)
        return Proposal(both[0], both[1])

    def decode(self, z, int threads):
        cdef Views views = Views()
        cdef int64_t n = len(z)
        flat, matrices = empty(n * sum(self.widths), self.dtype), []
        c_z, outputs = self.latents(views, z, n, False), views.cells(flat, len(flat), self.size, True)
        call = self.core.call(threads)
        with nogil:
            status = self.variant.decode(&call, self.net, c_z, n, outputs)
        finish(status)
        for width in self.widths:
            matrices.append(flat[: n * width].reshape(n, width))
            flat = flat[n * width :]
        return matrices

    def score(self, x, proposal, rule, int threads):
        cdef Views views = Views()
        cdef vb_scores out
        cdef vb_proposal c_proposal
        matrix, c_rule = views.matrix(x, self.d), rule_of(rule)
        cdef int64_t n = matrix.rows, curve_at = 3 * self.m, buckets_at = curve_at + VB_MAX_CURVE
        cdef int64_t n_sums = buckets_at + VB_BUCKETS * c_rule.replicates
        value, recon, kl, flags, sums = empty(n), empty(n), empty(n), empty(n, "u1"), np.zeros(n_sums)
        metric, ess = rule.metric, empty(n) if rule.estimator == "importance" else None
        out.value = <double *>views.cells(value, n, 8, True)
        out.recon = <double *>views.cells(recon, n, 8, True)
        out.kl = <double *>views.cells(kl, n, 8, True)
        out.ess = <double *>views.cells(ess, n, 8, True)
        out.flags = <uint8_t *>views.cells(flags, n, 1, True)
        out.sums = <double *>views.cells(sums, n_sums, 8, True)
        c_proposal.mu = self.latents(views, proposal[0], n, False)
        c_proposal.logvar = self.latents(views, proposal[1], n, False)
        call = self.core.call(threads)
        with nogil:
            status = self.variant.score(&call, self.net, &matrix, &c_proposal, &c_rule, &out)
        finish(status)
        columns = {metric: value, "recon": recon, "kl": kl}
        named = {"latent": sums[:curve_at].reshape(3, -1)}
        named[f"{metric} buckets"] = sums[buckets_at:].reshape(VB_BUCKETS, -1)
        if ess is not None:
            columns["ess"], named["curve"] = ess, sums[curve_at:][: len(rule.curve_draws)]
        return Scores(columns, flags, named)

    def read(self, slot):
        cdef Views views = Views()
        self.require_learner()
        values = np.empty(self.n_parameters, self.dtype)
        self.variant.read(self.net, SLOTS.index(slot), self.flat(views, values, True))
        return values

    def write(self, slot, values):
        cdef Views views = Views()
        self.require_learner()
        values = np.require(values, self.dtype, "CA")
        self.variant.write(self.net, SLOTS.index(slot), self.flat(views, values, False))

    def latent_gradient(self, x, z, int threads):
        cdef Views views = Views()
        cdef int64_t chains = z.shape[1]
        self.require_learner()
        matrix = views.matrix(x, self.d)
        log_p, gradient = np.empty((matrix.rows, chains)), np.empty(z.shape, self.dtype)
        c_z = self.latents(views, z, matrix.rows * chains, False)
        c_gradient = self.latents(views, gradient, matrix.rows * chains, True)
        c_log_p = <double *>views.cells(log_p, matrix.rows * chains, 8, True)
        call = self.core.call(threads)
        with nogil:
            status = self.variant.latent_gradient(
                &call, self.net, &matrix, c_z, chains, c_log_p, c_gradient
            )
        finish(status)
        return log_p, gradient

    cdef vb_objective objective_of(self, Views views, objective, int64_t n) except *:
        kind, rule, kl_weight, binarize, z, weights = objective
        self.require_learner()
        if kind != "decoder":
            self.model.require_encoder()
        if (z is None) != (kind == "bound"):
            raise ValueError("z goes with the decoder's and the encoder's objective, and only them")
        return vb_objective(
            OBJECTIVES.index(kind), rule_of(rule), kl_weight, binarize,
            self.latents(views, z, n, False), <double *>views.cells(weights, n, 8, False),
        )

    def gradient(self, x, objective, int threads):
        cdef Views views = Views()
        matrix = views.matrix(x, self.d)
        c_objective = self.objective_of(views, objective, matrix.rows)
        values, gradient = np.empty(matrix.rows), np.zeros(self.n_parameters, self.dtype)
        c_values = <double *>views.cells(values, matrix.rows, 8, True)
        c_gradient = self.flat(views, gradient, True)
        call = self.core.call(threads)
        with nogil:
            status = self.variant.gradient(
                &call, self.net, &matrix, &c_objective, c_values, c_gradient
            )
        finish(status)
        return values, gradient

    def train(self, x, objective, optimizer, schedule, int threads):
        cdef Views views = Views()
        size, first_step, steps, warmup, gaps, shuffle = schedule
        gaps = np.asarray(gaps, np.int64)
        if size < 1 or len(gaps) >= len(x):
            raise ValueError("training needs at least one row a step")
        c_gaps = <int64_t *>views.cells(gaps, len(gaps), 8, False)
        c_schedule = vb_schedule(size, first_step, steps, warmup, shuffle, c_gaps, len(gaps))
        cdef vb_optimizer c
        cdef double total = 0
        matrix = views.matrix(x, self.d)
        c_objective = self.objective_of(views, objective, matrix.rows)
        kind, c.rate, c.decay, c.idle_steps, c.beta1, c.beta2, c.epsilon = optimizer
        c.adam = kind == "adam"
        call = self.core.call(threads)
        with nogil:
            status = self.variant.train(
                &call, self.net, &matrix, &c_objective, &c, &c_schedule, &total
            )
        finish(status)
        return total
