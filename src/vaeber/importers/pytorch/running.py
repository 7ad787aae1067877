"""The rows that a module is run on, and the state that it is run in."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from vaeber.data import Array
from vaeber.data.arrays import real_array, require_finite
from vaeber.data.tables import is_sparse

# Primes, so that rows of a wrong width seldom reshape to the right one.
_RANDOM_ROWS, _PROBE_ROWS = 13, 5
_MOST_ROWS = 1024  # of a module with a fixed batch size


def probes(
    torch: Any, module: Any, probe: Any, covariates: Any, width: int | None, bounded: bool
) -> Iterator[list[Array]]:
    """Rows to try in turn, each with any covariates. Whole covariates stay whole."""
    others = [] if covariates is None else [_numbers(covariates, "covariates")]
    if probe is None:
        # Layers are registered in any order, so each one's width may be the input's.
        dense = [part.in_features for part in module.modules() if isinstance(part, torch.nn.Linear)]
        if not (width or (dense and not others)):
            raise ValueError("the module's layers do not show the shape of x: pass `probe`")
        random = np.random.default_rng(0)
        for columns in dict.fromkeys([width] if width else dense):
            shape = len(others[0]) if others else _RANDOM_ROWS, columns
            yield [random.random(shape) if bounded else 2 * random.standard_normal(shape), *others]
        return
    rows = probe.tocsr() if is_sparse(probe) else _numbers(probe, "probe")
    if rows.ndim < 2 or not all(rows.shape):
        raise ValueError(f"probe must be a batch of rows, got shape {rows.shape}")
    n, picked = rows.shape[0], np.arange(rows.shape[0])
    if others and others[0].shape[:1] != (n,):
        raise ValueError(f"probe has {n} rows, but covariates has shape {others[0].shape}")
    if others:  # different ones first, so that none can pass for a constant
        picked = np.r_[np.unique(others[0].reshape(n, -1), True, axis=0)[1], picked]
    for at in np.resize(picked, _PROBE_ROWS), *[np.arange(n)] * (n <= _MOST_ROWS):
        x = _numbers(rows[at].toarray(), "probe") if is_sparse(rows) else rows[at]
        require_finite(x, "probe")
        for form in x.astype(float), *[x] * (x.dtype.kind == "i"):
            yield [form, *(values[at] for values in others)]


def _numbers(value: Any, name: str) -> Array:
    array = real_array(value.cpu() if hasattr(value, "cpu") else value, name)
    return array if array.dtype.kind in "fb" else array.astype(np.int64)


@contextmanager
def prepared(torch: Any, module: Any) -> Iterator[None]:
    """In eval mode and at least float32, with a generator of its own. Leaves all as it was."""
    modes = [(part, part.training) for part in module.modules()]
    distribution = torch.distributions.Distribution
    with ExitStack() as undo:
        for context in torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([]):
            undo.enter_context(context)
        torch.default_generator.manual_seed(0)
        for part, mode in modes:
            undo.callback(setattr, part, "training", mode)
        undo.callback(distribution.set_default_validate_args, distribution._validate_args)
        distribution.set_default_validate_args(False)
        if any(mode for _, mode in modes):  # a module's own train() may do more than set flags
            undo.callback(module.train, module.training)
            module.eval()
        for tensor in (*module.parameters(), *module.buffers()):
            if tensor.is_floating_point() and tensor.element_size() < 4:
                undo.callback(setattr, tensor, "data", tensor.data)
                tensor.data = tensor.data.float()
        yield


@contextmanager
def one_pass(torch: Any, module: Any, training: bool) -> Iterator[None]:
    """Restores the buffers, counters that are parameters, and after `training` the weights and the
    attributes. That pass is run only to see z drawn, so torch's own layers still evaluate, and
    dropout is off."""

    def restore(part: Any, name: str, tensor: Any, saved: Any) -> None:
        setattr(part, name, tensor if tensor.equal(saved) else tensor.copy_(saved))

    def without_dropout(_: Any, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        drops = "dropout" in getattr(call, "__name__", "") and "training" in (kwargs or ())
        return call(*args, **(kwargs or {}) | ({"training": False} if drops else {}))

    with ExitStack() as undo:
        for part in module.modules():
            own = part.named_parameters(recurse=False)
            edited = [each for each in own if training or not each[1].is_floating_point()]
            for name, tensor in (*part.named_buffers(recurse=False), *edited):
                if tensor.layout == torch.strided:
                    undo.callback(restore, part, name, tensor, tensor.clone())
            homes = {kind.__module__ for kind in type(part).__mro__}
            layers = homes - {"torch.nn.modules.module", "torch.nn.modules.container"}
            if training and not any(home.startswith("torch.nn.") for home in layers):
                undo.callback(vars(part).update, vars(part).copy())
                part.training = True
        if training:
            base = torch.overrides.TorchFunctionMode
            undo.enter_context(
                type("NoDropout", (base,), {"__torch_function__": without_dropout})()
            )
        yield
