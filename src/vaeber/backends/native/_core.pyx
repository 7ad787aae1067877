# cython: language_level=3, auto_pickle=False, binding=False, freethreading_compatible=True
"""Passes arrays to the C core and releases the GIL. It holds no mathematics.

Every array is checked here against the size and type that the core will assume, so that a mistake
above this layer is an exception and not a crash.
"""

cimport cython
from cpython.buffer cimport *
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t, uintptr_t
from libc.string cimport strchr, strlen

from vaeber.backends.native.vaeber_c cimport *

from threading import get_ident, main_thread

import numpy as np

from vaeber.backends import radii, sobol
from vaeber.backends.protocol import Fits, Proposal, Scores

cdef extern from "Python.h":
    int check_signals "PyErr_CheckSignals"()

cdef object empty = np.empty, BYTE = np.dtype(np.uint8), KEY = np.dtype(np.uint64)

FUNCTIONS = ("ndtri", "exp", "expm1", "exp_excess", "log", "log1p", "stirling_error")
SLOTS = ("parameters", "first_moment", "second_moment")
ESTIMATORS = ("A", "B", "importance")
NOISES = ("random", "sobol", "cubature")
OBJECTIVES = ("bound", "decoder", "encoder")

cdef enum:
    MAX_VIEWS = 24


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


cdef int raise_pending(int failed) except -1:
    return failed


@cython.final
cdef class Views:
    """The buffers of one call, held until it ends, and the arrays that it has `made`."""

    cdef Py_buffer held[MAX_VIEWS]
    cdef int count
    cdef list made
    cdef object model, error  # for the model's own networks

    def __cinit__(self):
        self.made = []

    def __dealloc__(self):
        for index in range(self.count):
            PyBuffer_Release(&self.held[index])

    cdef Py_buffer *hold(self, array, int flags) except NULL:
        assert self.count < MAX_VIEWS
        PyObject_GetBuffer(array, &self.held[self.count], flags)
        self.count += 1
        return &self.held[self.count - 1]

    cdef void *cells(self, array, int64_t count, int size=8) except? NULL:
        """`count` contiguous items of `size` bytes, or NULL for None."""
        if array is None:
            return NULL
        view = self.hold(array, PyBUF_C_CONTIGUOUS)
        if view.itemsize != size or view.len != count * size or <uintptr_t>view.buf % size:
            raise ValueError(f"the native core needs {count} aligned items of {size} bytes")
        return view.buf

    cdef void *structs(self, bytes packed, size_t size) except NULL:
        if len(packed) % size:
            raise ValueError(f"the native core needs structs of {size} bytes")
        return self.cells(np.frombuffer(packed, np.int64), len(packed) // 8)

    cdef void *new(self, shape, dtype=None) except? NULL:
        """An array for the core to fill, by default of float64."""
        self.made.append(empty(shape, dtype))
        return self.hold(self.made[-1], PyBUF_WRITABLE).buf

    cdef list finish(self, vb_status status):
        if status == VB_NO_MEMORY:
            raise MemoryError("vaeber cannot allocate the memory that these sizes need")
        if self.error is not None:
            raise self.error
        raise_pending(-1 if status == VB_INTERRUPTED else 0)
        return self.made

    cdef object rows(self, const void *first, const vb_external *work, int64_t width):
        """Some columns of the core's tape."""
        cdef int64_t size = self.model.dtype.itemsize, step = work.stride * size
        memory = PyMemoryView_FromMemory(<char *>first, (work.rows - 1) * step + width * size, PyBUF_WRITE)
        return np.ndarray((work.rows, width), self.model.dtype, memory, strides=(step, size))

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


cdef c_bool run_external(void *caller, const vb_external *work) noexcept with gil:
    cdef Views views = <Views>caller
    try:
        node, widths = views.model.calls[work.network], views.model.widths
        inputs = []  # copies, since a function may keep or change what it gets
        for k in range(len(node.inputs)):
            inputs.append(views.rows(work.inputs[k], work, widths[node.inputs[k]]).copy())
        outputs = node.attributes["function"](*inputs)
        views.rows(work.outputs, work, widths[node.name])[:] = outputs
    except BaseException as error:
        views.error = error
    return views.error is None


cdef class Core:
    """The kernels of one instruction set, under a CPU quota (0 for none)."""

    cdef const vb_variant *float32
    cdef const vb_variant *float64
    cdef int cpu_quota

    def __init__(self, str instruction_set, int cpu_quota):
        index = instruction_sets().index(instruction_set)
        self.float32, self.float64 = vb_variant_for(index, False), vb_variant_for(index, True)
        self.cpu_quota = cpu_quota

    cdef vb_call call(self, int threads) except *:
        # Only the main thread handles signals, so no other need take the GIL during a call.
        cdef vb_call call = vb_call(threads, self.cpu_quota, NULL, NULL, NULL)
        if main_thread().ident == get_ident():
            call.interrupted = interrupted
        return call

    def threads(self):
        call = self.call(0)
        return vb_threads(&call)

    def ndtri(self, p, int threads):
        return self.apply("ndtri", p, threads)

    def apply(self, str function, values, int threads):
        cdef Views views = Views()
        cdef vb_function which = FUNCTIONS.index(function)
        cdef int64_t count = len(values)
        cdef int size = 4 if values.dtype == np.float32 else 8
        variant, call = self.float32 if size == 4 else self.float64, self.call(threads)
        source, target = views.cells(values, count, size), views.new(count, values.dtype)
        with nogil:
            status = variant.apply(&call, which, source, target, count)
        return views.finish(status)[0]

    def normal_stream(self, int64_t start, int64_t count, int threads):
        cdef Views views = Views()
        target, call = <double *>views.new(count), self.call(threads)
        with nogil:
            status = self.float64.normal_stream(&call, start, target, count)
        return views.finish(status)[0]

    def prepare(self, model, int threads):
        return Prepared(self, model, threads)

    def linear_engine(self, prepared, int threads):
        return Linear(self, prepared, threads)

    def network(self, model, plan, gradients):
        return Network(self, model, plan, gradients)

    def layout(self, int itemsize):
        variant = self.float32 if itemsize == 4 else self.float64
        return variant.lanes, variant.strip_width

    def has_integers(self):
        return self.float32.has_integers()

    def find_kernel(self, str name):
        if (index := self.float64.find_kernel(name.encode())) < 0:
            raise ValueError(f"the native backend has no kernel for {name!r}")
        return index


@cython.final
cdef class Prepared:
    """What all rows of a linear model share. Nothing changes it."""

    cdef vb_linear *plan
    cdef int64_t d, m

    def __cinit__(self, Core core not None, model, int threads):
        cdef Views views = Views()
        cdef vb_linear_model c
        c.d, c.m, c.n_samples, c.scale, c.skip, stream, c.default_encoder, weights, bias = model
        self.d, self.m = c.d, c.m
        directions = sobol.directions(c.m) if stream == "sobol" else None
        c.directions = <uint64_t *>views.cells(directions, VB_SOBOL_BITS * c.m)
        c.weights = <double *>views.cells(weights, c.m * c.d)
        c.bias, call = <double *>views.cells(bias, c.d), core.call(threads)
        with nogil:
            status = core.float64.create_linear(&call, &c, &self.plan)
        views.finish(status)

    def __dealloc__(self):
        vb_release(self.plan)


@cython.final
cdef class Linear:
    """A `LinearEngine`."""

    cdef const vb_variant *variant
    cdef Prepared prepared
    cdef vb_call call
    cdef vb_linear_totals running

    def __cinit__(self, Core core not None, Prepared prepared not None, int threads):
        self.variant, self.call, self.prepared = core.float64, core.call(threads), prepared

    def score(self, x, *given):
        cdef Views views = Views()
        cdef vb_linear_rows out
        matrix, plan = views.matrix(x, self.prepared.d), self.prepared.plan
        cdef int64_t n = matrix.rows, m = self.prepared.m
        out.mu, out.logvar = <double *>views.new((n, m)), <double *>views.new((n, m))
        out.elbo, out.kl = <double *>views.new(n), <double *>views.new(n)
        out.recon, out.flags = <double *>views.new(n), <uint8_t *>views.new(n, BYTE)
        mu, logvar, elbo, kl, recon, flags = views.made
        if given:
            mu[:], logvar[:] = given
        with nogil:
            status = self.variant.score_linear(&self.call, plan, &matrix, &out, &self.running)
        views.finish(status)
        return Scores(dict(mu=mu, logvar=logvar, elbo=elbo, kl=kl, recon=recon), flags, {})

    def totals(self):
        return self.running.kl, self.running.recon, self.running.analytic


cdef vb_rule rule_of(rule) except *:
    estimator, count, seed, noise, replicates, curve_end = rule
    kind, points = ESTIMATORS.index(estimator), NOISES.index(noise)
    return vb_rule(kind, count, seed, points, replicates, curve_end or count, NULL)


@cython.final
cdef class Network:
    """An `Engine`, and with gradients a `Learner`."""

    cdef Core core
    cdef const vb_variant *variant
    cdef vb_network *net
    cdef object model, dtype, widths, gradients
    cdef int64_t d, m, n_context, n_parameters
    cdef int size
    cdef bint calls

    def __cinit__(self, Core core not None, model, plan, gradients):
        cdef Views views = Views()
        cdef vb_plan c
        self.core, self.model, self.dtype, self.gradients = core, model, model.dtype, gradients
        self.size, self.calls = model.dtype.itemsize, bool(model.calls)
        self.variant = core.float32 if self.size == 4 else core.float64
        self.widths = [model.widths[name] for name in model.terms.outputs]
        self.n_parameters, c.log_constant = model.n_parameters, model.log_constant
        self.d, self.m, self.n_context = model.n_columns, model.latent_dim, model.n_context
        cdef int64_t m = self.m
        c.trainable = gradients == "parameters"
        c.sizes = <vb_sizes *>views.structs(plan.sizes, sizeof(vb_sizes))
        c.stages = <vb_stage *>views.structs(plan.stages, sizeof(vb_stage))
        c.programs = <vb_program *>views.structs(plan.programs, VB_PROGRAMS * sizeof(vb_program))
        c.layers = <vb_layer *>views.structs(plan.layers, sizeof(vb_layer))
        c.ranges = <vb_range *>views.structs(plan.ranges, sizeof(vb_range))
        c.terms = <vb_term *>views.structs(plan.terms, sizeof(vb_term))
        c.constants = views.cells(plan.constants, len(plan.constants), self.size)
        c.tables = <int32_t *>views.cells(plan.tables, len(plan.tables), 4)
        c.fixed = views.cells(plan.fixed, (VB_MAX_OUTPUTS - 1) * model.n_features, self.size)
        mean, logvar, log_norm = model.prior.tables(m, self.dtype)
        c.components, c.shift, c.divisor = len(log_norm), NULL, NULL
        if model.row_scaler is not None:
            c.shift = <double *>views.cells(np.full(self.d, model.row_scaler.shift), self.d)
            c.divisor = <double *>views.cells(np.full(self.d, model.row_scaler.scale), self.d)
        c.cell_constants = <double *>views.cells(model.cell_constants, model.n_features)
        steps = model.column_steps and np.stack(model.column_steps, axis=1)
        c.columns = <vb_column *>views.cells(steps, model.n_features * sizeof(vb_column) // 8)
        c.prior_mean = views.cells(mean, c.components * m, self.size)
        c.prior_logvar = views.cells(logvar, c.components * m, self.size)
        c.prior_log_norm = <double *>views.cells(log_norm, c.components)
        c.sobol_width = min(m + VB_MIXTURE_WORDS, sobol.MAX_DIMENSIONS)
        directions = sobol.directions(c.sobol_width)
        c.directions = <uint64_t *>views.cells(directions, VB_SOBOL_BITS * c.sobol_width)
        views.finish(self.variant.create_network(&c, &self.net))
        weights = model.flatten() if plan.weights is None else plan.weights
        self.variant.write(self.net, 0, views.cells(weights, len(weights), self.size))

    def __dealloc__(self):
        vb_release(self.net)

    cdef vb_call call(self, Views views, int threads) except *:
        call = self.core.call(threads)
        if self.calls:
            views.model, call.external, call.caller = self.model, run_external, <void *>views
        return call

    cdef Views learning(self, wanted="parameters"):
        if self.gradients not in (wanted, "parameters"):
            raise TypeError("this engine is not a learner")
        return Views()

    def encode(self, x, int threads, c_bool marginal=False):
        cdef Views views = Views()
        self.model.require_encoder()
        matrix, call = views.matrix(x, self.d), self.call(views, threads)
        outputs = views.new((2, matrix.rows, self.m), self.dtype)
        with nogil:
            status = self.variant.encode(&call, self.net, &matrix, marginal, outputs)
        both = views.finish(status)[0]
        return Proposal(both[0], both[1])

    def decode(self, z, int threads):
        cdef Views views = Views()
        cdef int64_t n = len(z)
        c_z, call = views.cells(z, n * (self.m + self.n_context), self.size), self.call(views, threads)
        outputs = views.new(n * sum(self.widths), self.dtype)
        with nogil:
            status = self.variant.decode(&call, self.net, c_z, n, outputs)
        flat, matrices = views.finish(status)[0], []
        for width in self.widths:
            matrices.append(flat[: n * width].reshape(n, width))
            flat = flat[n * width :]
        return matrices

    def score(self, x, proposal, rule, int threads, mixture=None, seeds=None):
        cdef Views views = Views()
        cdef vb_scores out
        cdef vb_proposal q
        cdef vb_mixture t
        matrix, c_rule, call = views.matrix(x, self.d), rule_of(rule), self.call(views, threads)
        cdef int64_t n = matrix.rows, m = self.m, degrees = 0
        cdef bint weighted = rule.estimator == "importance"
        q.mu = views.cells(proposal[0], n * m, self.size)
        q.logvar, q.mixture = views.cells(proposal[1], n * m, self.size), NULL
        q.seeds = <uint64_t *>views.cells(seeds, n)
        if rule.noise == "cubature":
            if weighted or rule.n_samples % (2 * m) != 1 or rule.n_samples < 2 * m * rule.replicates:
                raise ValueError("cubature needs the ELBO, and whole frames for each replicate")
            degrees = m + 2
        if mixture is not None:
            if rule.estimator == "B" or degrees:
                raise ValueError("a mixture needs draws, and an estimator that samples the KL")
            t.components, t.degrees, q.mixture = mixture.centres.shape[1], mixture.degrees, &t
            t.weights, degrees = <double *>views.cells(mixture[0], n * t.components + n), t.degrees
            t.centres = views.cells(mixture[1], n * t.components * m, self.size)
            t.factors = views.cells(mixture[2], n * t.components * m * m, self.size)
        if degrees:
            c_rule.log_radius = <double *>views.cells(radii.log_radius(degrees), VB_RADIUS_TERMS)
        out.flags, out.sums = <uint8_t *>views.new(n, BYTE), <double *>views.new(3 * m + VB_MAX_CURVE)
        out.value, out.recon = <double *>views.new(n), <double *>views.new(n)
        out.kl, out.keys = <double *>views.new(n), <uint64_t *>views.new(n, KEY)
        if weighted:
            out.ess, out.pareto_k = <double *>views.new(n), <double *>views.new(n)
        else:
            out.spread = <double *>views.new(n)
        if c_rule.replicates > 1:
            out.without = <double *>views.new((n, c_rule.replicates))
        with nogil:
            status = self.variant.score(&call, self.net, &matrix, &q, &c_rule, &out)
        flags, sums, *columns = views.finish(status)
        names = [rule.metric, "recon", "kl", "key", *(["ess", "pareto_k"] if weighted else ["spread"])]
        named = {"latent": sums[: 3 * m].reshape(3, -1)}
        if weighted:
            named["curve"] = sums[3 * m :][: len(rule.curve_draws)]
        return Scores(dict(zip([*names, "without"], columns)), flags, named)

    def fit(self, x, centres, factors, uint64_t seed, int threads):
        cdef Views views = Views()
        cdef vb_fits out
        matrix, call = views.matrix(x, self.d), self.call(views, threads)
        out.starts = centres.shape[1]
        shape = matrix.rows, out.starts
        out.centres = views.new((*shape, self.m), self.dtype)
        out.factors = views.new((*shape, self.m, self.m), self.dtype)
        out.bounds, out.passes = <double *>views.new(shape), <int64_t *>views.new(shape, np.int64)
        views.made[0][:], views.made[1][:] = centres, factors
        with nogil:
            status = self.variant.fit(&call, self.net, &matrix, seed, &out)
        return Fits(*views.finish(status))

    def read(self, slot):
        views = self.learning()
        self.variant.read(self.net, SLOTS.index(slot), views.new(self.n_parameters, self.dtype))
        return views.made[0]

    def write(self, slot, values):
        views, values = self.learning(), np.require(values, self.dtype, "CA")
        flat = views.cells(values, self.n_parameters, self.size)
        self.variant.write(self.net, SLOTS.index(slot), flat)

    def latent_gradient(self, x, z, int threads):
        cdef int64_t chains = z.shape[1]
        views, call = self.learning("latents"), self.core.call(threads)
        matrix = views.matrix(x, self.d)
        c_z = views.cells(z, matrix.rows * chains * self.m, self.size)
        log_p, d_z = <double *>views.new((matrix.rows, chains)), views.new(z.shape, self.dtype)
        with nogil:
            status = self.variant.latent_gradient(&call, self.net, &matrix, c_z, chains, log_p, d_z)
        return tuple(views.finish(status))

    cdef vb_objective objective_of(self, Views views, objective, int64_t n) except *:
        kind, rule, kl_weight, binarize, z, weights = objective
        if kind != "decoder":
            self.model.require_encoder()
        if (z is None) != (kind == "bound"):
            raise ValueError("z goes with the decoder's and the encoder's objective, and only them")
        c_z, c_w = views.cells(z, n * self.m, self.size), <double *>views.cells(weights, n)
        return vb_objective(OBJECTIVES.index(kind), rule_of(rule), kl_weight, binarize, c_z, c_w)

    def gradient(self, x, objective, int threads):
        views, call = self.learning(), self.core.call(threads)
        matrix = views.matrix(x, self.d)
        goal = self.objective_of(views, objective, matrix.rows)
        values, flat = <double *>views.new(matrix.rows), views.new(self.n_parameters, self.dtype)
        if goal.z != NULL:  # the other network's part is not written
            views.made[1].fill(0)
        with nogil:
            status = self.variant.gradient(&call, self.net, &matrix, &goal, values, flat)
        return tuple(views.finish(status))

    def train(self, x, objective, optimizer, schedule, int threads):
        cdef vb_optimizer c
        cdef double total = 0
        views, call = self.learning(), self.core.call(threads)
        matrix = views.matrix(x, self.d)
        goal = self.objective_of(views, objective, matrix.rows)
        size, first_step, count, warmup, gaps, shuffle = schedule
        if size < 1 or len(gaps) >= len(x):
            raise ValueError("training needs at least one row a step")
        c_gaps = <int64_t *>views.cells(np.asarray(gaps, np.int64), len(gaps))
        steps = vb_schedule(size, first_step, count, warmup, shuffle, c_gaps, len(gaps))
        kind, c.rate, c.decay, c.idle_steps, c.beta1, c.beta2, c.epsilon = optimizer
        c.adam = kind == "adam"
        with nogil:
            status = self.variant.train(&call, self.net, &matrix, &goal, &c, &steps, &total)
        views.finish(status)
        return total
