"""Runs one formula, written once, on NumPy, PyTorch, JAX or ONNX Runtime.

A formula is ``formula(ops, weights, x) -> tuple of per-row arrays``. A runner gives one call
for each way to split the rows into chunks, and the harness times the fastest.
"""

import io
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy.linalg
import scipy.special
from threadpoolctl import ThreadpoolController

import vaeber
from benchmarks.suite.inputs import Array
from benchmarks.suite.workload import Call, UnsupportedError, Variants, trial

Formula: TypeAlias = Callable[["Ops", Any, Any], tuple[Any, ...]]
Weights: TypeAlias = dict[str, Array]

THREADS: int = vaeber.info()["threads"]
UNIFORM_BITS = 23
BLAS = ThreadpoolController().select(user_api="blas")  # NumPy's, and SciPy's, which Numba calls.
_POOL = ThreadPoolExecutor(THREADS)


class Ops:
    """What formulas need beyond operators and `xp`, in the fastest form found for the library."""

    xp: Any
    ndtri: Callable[..., Any]

    def dense(self, inputs: Any, weight: Any, bias: Any, activation: str = "identity") -> Any:
        return self.activate(inputs @ weight + bias, activation)

    def flat(self, values: Any, width: int) -> Any:
        """Rows with their channels last, from rows or from the library's images."""
        return values.reshape(-1, width)

    def convolve(self, u: Any, kernel: Any, bias: Any, transposed: bool, *sizes: int) -> Any:
        """On square images. The sizes are the sides before and after, the stride and the pad."""
        raise NotImplementedError

    def activate(self, values: Any, activation: str, alpha: float = 0) -> Any:
        if activation.endswith("relu"):
            return self.relu(values, alpha)
        if activation == "sigmoid":
            return self.sigmoid(values)
        return values if activation == "identity" else getattr(self.xp, activation)(values)

    def relu(self, values: Any, alpha: float) -> Any:
        return self.xp.maximum(values, alpha * values if alpha else 0)

    def sigmoid(self, values: Any) -> Any:
        return 1 / (1 + self.xp.exp(-values))

    def bernoulli(self, x: Any, logits: Any) -> Any:
        """log p(x | z) for x of n x d and logits of n x L x d."""
        softplus = self.xp.maximum(logits, 0) + self.xp.log1p(self.xp.exp(-abs(logits)))
        return (x[:, None] * logits - softplus).sum(-1)

    def squares(self, values: Any) -> Any:
        return (values * values).sum(-1)

    def logsumexp(self, values: Any) -> Any:
        top = self.xp.amax(values, -1)
        return top + self.xp.log(self.xp.exp(values - top[..., None]).sum(-1))

    def normal(self, like: Any, draws: int) -> Any:
        """Pseudo-random noise of n x draws x m, for `like` of n x m."""
        raise NotImplementedError

    def bits(self, like: Any) -> Any:
        """Random integers of UNIFORM_BITS bits, shaped as `like`."""
        raise NotImplementedError


class NumpyOps(Ops):
    xp, ndtri = np, scipy.special.ndtri

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def dense(self, inputs: Any, weight: Any, bias: Any, activation: str = "identity") -> Any:
        outputs = inputs @ weight
        outputs += bias
        return self.activate(outputs, activation)

    def bernoulli(self, x: Any, logits: Any) -> Any:
        # x l - softplus(l) = (x - 1/2) l - |l| / 2 - log(1 + exp(-|l|)), mostly in place.
        total = (logits @ (x - 0.5)[..., None])[..., 0]
        total -= np.abs(logits, out=logits).sum(-1) / 2
        np.exp(np.negative(logits, out=logits), out=logits)
        return total - np.log1p(logits, out=logits).sum(-1)

    def squares(self, values: Any) -> Any:
        return np.einsum("...i,...i", values, values)

    def normal(self, like: Any, draws: int) -> Any:
        shape = (len(like), draws, like.shape[1])
        return np.random.default_rng(self.seed).standard_normal(shape, like.dtype)

    def bits(self, like: Any) -> Any:
        return np.random.default_rng(self.seed).integers(2**UNIFORM_BITS, size=like.shape)


class TorchOps(Ops):
    def __init__(self, onednn: bool = False) -> None:
        import torch

        self.xp, self.ndtri, self.onednn = torch, torch.special.ndtri, onednn

    def dense(self, inputs: Any, weight: Any, bias: Any, activation: str = "identity") -> Any:
        if self.onednn:  # The compiler's fused kernel. On AMD it is far ahead of the default, MKL.
            fused = "none" if activation == "identity" else activation
            return self.xp.ops.mkldnn._linear_pointwise(inputs, weight.T, bias, fused, [], "")
        return self.activate(self.xp.addmm(bias, inputs, weight), activation)

    def flat(self, values: Any, width: int) -> Any:
        return (values.permute(0, 2, 3, 1) if values.ndim == 4 else values).reshape(-1, width)

    def convolve(self, u: Any, kernel: Any, bias: Any, transposed: bool, *sizes: int) -> Any:
        (before, after, stride, pad), length = sizes, kernel.shape[0]
        if u.ndim == 2:
            u = u.reshape(-1, before, before, kernel.shape[2]).permute(0, 3, 1, 2)
        functional = self.xp.nn.functional
        if transposed:
            extra = after - ((before - 1) * stride + length - 2 * pad)
            u = functional.conv_transpose2d(
                u, kernel.permute(2, 3, 0, 1), bias, stride, pad, max(0, extra)
            )
            return u[..., :after, :after] if extra < 0 else u
        if (extra := (after - 1) * stride + length - 2 * pad - before) > 0:
            u = functional.pad(u, (0, extra, 0, extra))
        return functional.conv2d(u, kernel.permute(3, 2, 0, 1), bias, stride, pad)

    def relu(self, values: Any, alpha: float) -> Any:
        return self.xp.nn.functional.leaky_relu_(values, alpha) if alpha else values.relu_()

    def sigmoid(self, values: Any) -> Any:
        return values.sigmoid()

    def bernoulli(self, x: Any, logits: Any) -> Any:
        softplus = self.xp.nn.functional.softplus(logits)
        if self.xp.compiler.is_compiling():
            return (x[:, None] * logits - softplus).sum(-1)
        return (x[:, None] @ logits.transpose(1, 2))[:, 0] - softplus.sum(-1)

    def normal(self, like: Any, draws: int) -> Any:
        return self.xp.randn(like.shape[0], draws, like.shape[1], dtype=like.dtype)

    def bits(self, like: Any) -> Any:
        return self.xp.randint(2**UNIFORM_BITS, like.shape, dtype=self.xp.int32)


class OnnxOps(TorchOps):
    def bernoulli(self, x: Any, logits: Any) -> Any:
        # ONNX Runtime's Softplus is not vectorised, and its Sigmoid is.
        softplus = logits.relu() - logits.abs().sigmoid().log()
        return (logits @ x[..., None])[..., 0] - softplus.sum(-1)


class JaxOps(Ops):
    def __init__(self, key: Any) -> None:
        import jax

        self.xp, self.ndtri, self.random = jax.numpy, jax.scipy.special.ndtri, jax.random
        self.key, self.lax = key, jax.lax

    def convolve(self, u: Any, kernel: Any, bias: Any, transposed: bool, *sizes: int) -> Any:
        (before, after, stride, pad), length = sizes, kernel.shape[0]
        step, spread = (1, stride) if transposed else (stride, 1)
        kernel, low = (kernel[::-1, ::-1], length - 1 - pad) if transposed else (kernel, pad)
        high = (after - 1) * step + length - low - ((before - 1) * spread + 1)
        u, axes = u.reshape(-1, before, before, kernel.shape[2]), ("NHWC", "HWIO", "NHWC")
        arguments = [step] * 2, [(low, high)] * 2, [spread] * 2, None, axes
        return self.lax.conv_general_dilated(u, kernel, *arguments) + bias

    def normal(self, like: Any, draws: int) -> Any:
        return self.random.normal(self.key, (len(like), draws, like.shape[1]), like.dtype)

    def bits(self, like: Any) -> Any:
        return self.random.randint(self.key, like.shape, 0, 2**UNIFORM_BITS, np.int32)


def chunk_sizes(n: int, wanted: Sequence[float]) -> list[int]:
    """The divisors of n nearest to `wanted`, so that compilers see one shape."""
    divisors = np.flatnonzero(n % np.arange(1, n + 1) == 0) + 1
    return sorted({int(divisors[np.abs(np.log(divisors / size)).argmin()]) for size in wanted})


def _by_chunk(function: Callable[..., Any], x: Any, size: int, join: Any, pooled: bool) -> Any:
    """Calls function(chunk, first row) in turn, or with `pooled` one chunk a thread."""
    if size == len(x):
        return function(x, 0)
    starts = range(0, len(x), size)
    chunks = [x[start : start + size] for start in starts]
    if pooled:
        with BLAS.limit(limits=1):
            parts = list(_POOL.map(function, chunks, starts))
    else:
        parts = list(map(function, chunks, starts))
    return tuple(join(field) for field in zip(*parts, strict=True))


def run_numpy(formula: Formula, weights: Weights, x: Array, sizes: list[int]) -> Variants:
    def function(chunk: Array, start: int) -> Any:
        return formula(NumpyOps(start), weights, chunk)

    return {
        f"chunks of {size}": partial(_by_chunk, function, x, size, np.concatenate, True)
        for size in sizes
    }


def tensors_of(weights: Weights) -> dict[str, Any]:
    import torch

    torch.manual_seed(0)

    def stored(name: str, array: Array) -> Any:
        """Layers are outputs x inputs, as in `torch.nn.Linear`, and kernels have channels last."""
        if name.endswith(".kernel"):
            order = (2, 0, 1, 3) if "transpose" in name else (3, 0, 1, 2)
            return torch.tensor(array.transpose(order).copy()).permute(*np.argsort(order))
        return torch.tensor(array.T.copy()).T if name.endswith(".weight") else torch.tensor(array)

    return {name: stored(name, array) for name, array in weights.items()}


def _module(formula: Formula, ops: Ops, weights: Weights) -> Any:
    """Compilers and exporters treat a module's parameters as constants."""
    import torch

    class Module(torch.nn.Module):
        def forward(self, rows: Any) -> Any:
            return formula(ops, dict(zip(weights, self.tensors, strict=True)), rows)

    module = Module()
    constant = partial(torch.nn.Parameter, requires_grad=False)
    module.tensors = torch.nn.ParameterList(map(constant, tensors_of(weights).values()))
    return module


def _torch_kernels(x: Array) -> dict[str, Ops]:
    import torch

    onednn = x.dtype == np.float32 and torch.backends.mkldnn.is_available()
    return {"": TorchOps()} | ({", oneDNN": TorchOps(onednn=True)} if onednn else {})


def torch_call(function: Callable[[Any], Any], x: Array, size: int) -> Call:
    import torch

    arguments = lambda chunk, _: function(chunk), torch.from_numpy(x), size, torch.cat, False
    return partial(torch.no_grad()(_by_chunk), *arguments)


def run_torch(formula: Formula, weights: Weights, x: Array, sizes: list[int]) -> Variants:
    tensors = tensors_of(weights)
    return {
        f"chunks of {size}{name}": torch_call(partial(formula, ops, tensors), x, size)
        for size in sizes
        for name, ops in _torch_kernels(x).items()
    }


def run_compiled(formula: Formula, weights: Weights, x: Array, sizes: list[int]) -> Variants:
    """Compiling is slow, so it gets two chunk sizes and the kernel that is faster eagerly."""
    import torch
    from torch._inductor import config

    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 999
    config.freezing = config.fallback_random = True  # The eager generator is the faster one.
    sizes = sizes[1:3] or sizes
    modules = {name: _module(formula, ops, weights) for name, ops in _torch_kernels(x).items()}
    eager = {name: torch_call(module, x[: sizes[0]], sizes[0]) for name, module in modules.items()}
    name = min(eager, key=lambda name: trial(eager[name]).seconds)
    compiled = torch.compile(modules[name], dynamic=False)
    return {f"chunks of {size}{name}": torch_call(compiled, x, size) for size in sizes}


def run_jax(formula: Formula, weights: Weights, x: Array, sizes: list[int]) -> Variants:
    import jax

    jax.config.update("jax_enable_x64", x.dtype == np.float64)

    @jax.jit
    def function(weights: Any, chunks: Any) -> Any:
        keys = jax.random.split(jax.random.key(0), len(chunks))
        fields = jax.lax.map(
            lambda part: formula(JaxOps(part[0]), weights, part[1]), (keys, chunks)
        )
        return [field.reshape(-1, *field.shape[2:]) for field in fields]

    def call(weights: Any, chunks: Any) -> Any:
        return jax.block_until_ready(function(weights, chunks))

    return {
        f"chunks of {size}": partial(
            call, *jax.device_put((weights, x.reshape(-1, size, x.shape[1])))
        )
        for size in sizes
    }


def run_onnx(
    formula: Formula,
    weights: Weights,
    x: Array,
    sizes: list[int],
    convert: Callable[[bytes], bytes] = bytes,
) -> Variants:
    import onnxruntime
    import torch

    if x.dtype != np.float32:
        raise UnsupportedError("it has no float64 kernels for some operators")
    module, graph = _module(formula, OnnxOps(), weights), io.BytesIO()
    example, axes = (torch.from_numpy(x[:2]),), {"x": {0: "rows"}}
    torch.onnx.export(module, example, graph, input_names=["x"], dynamic_axes=axes, dynamo=False)
    exported = convert(graph.getvalue())

    def runner(threads: int) -> Callable[..., Any]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(exported, options, ["CPUExecutionProvider"])
        return lambda chunk, _: session.run(None, {"x": chunk})

    # One chunk a thread, where there are enough, also spreads the operators that it runs serially.
    runners = {True: runner(1), False: runner(THREADS)}
    pooled = {size: len(x) >= size * THREADS for size in sizes}
    return {
        f"chunks of {size}": partial(_by_chunk, runners[many], x, size, np.concatenate, many)
        for size, many in pooled.items()
    }


class Library(NamedTuple):
    run: Callable[[Formula, Weights, Array, list[int]], Variants]
    needs: tuple[str, ...]


Libraries: TypeAlias = dict[str, Library]

LIBRARIES = {
    "NumPy": Library(run_numpy, ()),
    "PyTorch": Library(run_torch, ("torch",)),
    "torch.compile": Library(run_compiled, ("torch",)),
    "JAX": Library(run_jax, ("jax",)),
    "ONNX Runtime": Library(run_onnx, ("onnxruntime", "onnx", "torch")),
}


def without(*names: str) -> Libraries:
    return {name: library for name, library in LIBRARIES.items() if name not in names}
