"""A model from a live PyTorch module, read off its forward pass and checked against it."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import numpy as np

from vaeber import _checks, backends
from vaeber._arrays import is_instance
from vaeber._types import Array
from vaeber.backends.python.functions import sigmoid
from vaeber.model.importers.assembly import Outputs, Scale, assemble
from vaeber.model.importers.state_dict import Model
from vaeber.model.importers.steps import Affine, Apply, Linear, Path, weight_array
from vaeber.model.importers.torch_steps import UnsupportedError
from vaeber.model.importers.torch_trace import Refused, Trace, Traced, leaves
from vaeber.model.importers.weights import refuse_unused
from vaeber.network import Network, Prior, Scaler

_PROBE_ROWS = 13  # a prime, so that rows of a wrong width seldom reshape to the right one
_ADVICE = "see `forward` in the documentation of VAE.from_torch"


class _ForwardError(ValueError):
    """The module's own code raised."""


class _Reading(NamedTuple):
    """What one forward pass did. `values` are the module's own numbers, by name."""

    encoder: Outputs | None
    decoder: Outputs
    values: dict[str, Any]
    parameters: frozenset[str]


def from_torch(
    cls: type[Model],
    module: Any,
    probe: Any = None,
    *,
    likelihood: Literal["bernoulli", "gaussian"],
    scale: Any = None,
    forward: Callable[[Any], Any] | None = None,
    latent_dim: int | None = None,
    prior: Prior | None = None,
    scaler: Scaler | None = None,
    feature_names: Sequence[str] | None = None,
    ignore: Sequence[str] = (),
) -> Model:
    """A model that computes what a `torch.nn.Module` does in eval mode. The module is unchanged.

    The layers, and the meaning of the scale head, are read from the calls that a forward pass
    makes. The model is then checked against a second pass, on other rows.

    Args:
        module: Holds the weights. The model is float64 if they are, and else float32.
        probe: A few rows as the forward pass takes them. By default, random flat rows.
        likelihood: "bernoulli", where a final sigmoid marks probabilities, or "gaussian".
        scale: A Gaussian's fixed standard deviation, or one for each feature.
        forward: By default the module itself. It takes x, draws z = mu + sigma * noise, and
            returns the decoder's output, alone or among other values. A decoder with a learned
            scale returns `torch.distributions.Normal(mean, sigma)`.
        latent_dim: Imports a decoder alone: `forward` then takes z of this width.
        prior: As in `VAE`.
        scaler: As in `VAE`, for scaling that was done outside the module.
        feature_names: As in `VAE`.
        ignore: Parameters or prefixes that are no part of the model. Other unused ones are refused.
    """
    if not is_instance(module, "torch.nn", "Module"):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    torch = sys.modules["torch"]
    module = getattr(module, "_orig_mod", module)
    module = module.module if isinstance(module, torch.nn.DataParallel) else module
    weight = next(module.parameters(), None)
    if weight is None or isinstance(module, torch.jit.ScriptModule):
        raise ValueError("module is scripted or has no parameters: use VAE.from_state_dict")
    width = None if latent_dim is None else _checks.count(latent_dim, "latent_dim")
    is_bernoulli = likelihood == "bernoulli"
    probes = _random_rows(torch, module, width, is_bernoulli) if probe is None else [probe]

    def read(rows: Any) -> _Reading:
        return _read(Trace(torch, module, rows), forward or module, width is None, is_bernoulli)

    failures = []
    with _evaluating(torch, module):
        for candidate in probes:
            rows = torch.tensor(weight_array(candidate, "probe")).to(weight)
            if rows.ndim < 2 or not rows.numel():
                raise ValueError(f"probe must be a batch of rows, got shape {tuple(rows.shape)}")
            try:
                # The check's other rows expose whatever came from the first and looked constant.
                first, second = read(rows / 2), read(rows.clone())
                break
            except _ForwardError as error:
                failures.append(error)
        else:
            raise failures[0]
    dtype = np.float64 if weight.dtype == torch.float64 else np.float32
    parts = assemble(first.encoder, first.decoder, likelihood, scale, dtype)
    _check(Network(*parts), rows, second.values, torch.finfo(weight.dtype))
    unused = (name for name, _ in module.named_parameters() if name not in first.parameters)
    refuse_unused(unused, ignore)
    return cls(*parts, Prior() if prior is None else prior, scaler, feature_names)


def _random_rows(torch: Any, module: Any, width: int | None, bernoulli: bool) -> list[Array]:
    """A probe for each width that the input may have: layers are registered in any order."""
    dense = [layer.in_features for layer in module.modules() if isinstance(layer, torch.nn.Linear)]
    if not (width or dense):
        raise ValueError("module has no Linear layer to show the width of x: pass `probe`")
    random = np.random.default_rng(0)
    shapes = [(_PROBE_ROWS, columns) for columns in dict.fromkeys([width] if width else dense)]
    if bernoulli and width is None:
        return [random.random(shape) for shape in shapes]
    return [2 * random.standard_normal(shape) for shape in shapes]


@contextmanager
def _evaluating(torch: Any, module: Any) -> Iterator[None]:
    """Eval mode and seeded noise, leaving each submodule's mode and torch's generator as found."""
    modes = [(part, part.training) for part in module.modules()]
    try:
        for part, _ in modes:
            part.training = False
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        for part, mode in modes:
            part.training = mode


def _read(trace: Trace, forward: Callable[[Any], Any], encodes: bool, bernoulli: bool) -> _Reading:
    try:
        returned = trace.run(forward)
    except Exception as error:
        where = f" in {trace.failed_call}" if trace.failed_call else ""
        raise _ForwardError(
            f"the forward pass failed{where} on rows of shape {tuple(trace.alive[0].shape)}: "
            f"{error}. `probe` sets the rows, and `forward` how the module is called"
        ) from error
    mean, sigma = _decoder_output(trace, returned, encodes)
    origin = trace.origin(mean)
    assert isinstance(origin, Traced)
    path: Path = origin.steps
    values = {"output": mean}
    if bernoulli and _ends_in(path, "sigmoid"):
        path, values = path[:-1], {"probability": mean}
    encoder = spread = None
    if sigma is not None:
        _require_supported(trace.origin(sigma))
        try:
            spread = _scale(trace.sigma_steps(sigma, tuple(mean.shape)), "decoder")
        except UnsupportedError as error:
            raise ValueError(f"vaeber does not support a Normal {error}") from None
        values["decoder's sigma"] = sigma
    if origin.draw is not None:
        encoder = Outputs(origin.draw.mean, _scale(origin.draw.sigma, "encoder"))
        values |= dict(zip(("mu", "sigma", "z"), origin.draw.values, strict=True))
    return _Reading(encoder, Outputs(path, spread), values, trace.parameters_of(mean, sigma))


def _decoder_output(trace: Trace, returned: Any, encodes: bool) -> tuple[Any, Any]:
    """The one returned tensor that the decoder computed, and its sigma if it came in a Normal."""
    torch = trace.torch
    outputs = []
    for leaf in leaves(returned):
        while isinstance(leaf, torch.distributions.Independent):
            leaf = leaf.base_dist
        if isinstance(leaf, torch.distributions.Normal):
            outputs.append((leaf.loc, leaf.scale))
        elif isinstance(leaf, torch.distributions.Bernoulli):
            outputs.append((leaf._param, None))  # the logits or the probabilities, as given
        elif isinstance(leaf, torch.Tensor):
            outputs.append((leaf, None))
    decoded = [
        output
        for output in outputs
        if isinstance(origin := trace.origin(output[0]), Traced)
        and (origin.draw is not None) == encodes
        and any(isinstance(step, Linear) for step in origin.steps)
    ]
    if len(decoded) == 1:
        return decoded[0]
    if decoded:
        raise ValueError(
            f"the forward pass returns {len(decoded)} outputs of the decoder; it must return "
            f"one, or Normal(mean, sigma): {_ADVICE}"
        )
    if outputs:
        _require_supported(trace.origin(max((mean for mean, _ in outputs), key=torch.numel)))
    wanted = "z = mu + sigma * noise (in eval mode)" if encodes else "its input"
    raise ValueError(f"the forward pass returns nothing decoded from {wanted}: {_ADVICE}")


def _require_supported(origin: object) -> None:
    if isinstance(origin, Refused):
        raise ValueError(
            f"the module calls {origin.call}, which vaeber does not support. If that is in the "
            "encoder, import the decoder alone with `latent_dim`, and pass mu and logvar to `elbo`"
        )


def _ends_in(path: Path, function: str) -> bool:
    return bool(path) and isinstance(path[-1], Apply) and path[-1].function == function


def _scale(path: Path, network: str) -> Scale:
    """The head behind the steps to a standard deviation."""
    if _ends_in(path, "softplus"):
        return Scale(path[:-1], "softplus")
    if _ends_in(path, "sqrt") and _ends_in(path[:-1], "exp"):
        return Scale(path[:-2], "logvar")
    if not _ends_in(path, "exp"):
        calls = ", ".join(step.name for step in path[-3:])
        raise ValueError(
            f"the {network}'s sigma must be exp(head / 2), exp(head) or softplus(head), "
            f"but its last steps are {calls}"
        )
    before = path[-2] if len(path) > 1 else None
    if isinstance(before, Affine) and (before.gain == 0.5).all() and not before.shift.any():
        return Scale(path[:-2], "logvar")
    return Scale(path[:-1], "log_sigma")


@np.errstate(all="ignore")
def _check(network: Network, rows: Any, values: dict[str, Any], precision: Any) -> None:
    """Raises unless the network gives the module's numbers to half the digits of its dtype."""

    def matrix(tensor: Any) -> Array:
        array = np.asarray(tensor.double().cpu().numpy())
        return array.reshape(len(rows), -1) if array.ndim > 1 and len(array) > 1 else array.ravel()

    engine = backends.select("python").engine(network.astype(np.float64))
    latents = matrix(values.pop("z", rows)).reshape(len(rows), -1)
    output, logvar = engine.decode(latents, 0)
    ours = {"output": output, "probability": sigmoid(output), "decoder's sigma": logvar}
    if network.encoder is not None:
        ours["mu"], ours["sigma"] = engine.encode(matrix(rows).reshape(len(rows), -1), 0)
    for name, tensor in values.items():
        expected, actual = matrix(tensor), np.asarray(ours[name])
        if name.endswith("sigma"):  # as logvar, within the range of the module's dtype
            ends = 2 * math.log(precision.tiny), 2 * math.log(precision.max)
            expected, actual = np.clip(2 * np.log(expected), *ends), np.clip(actual, *ends)
        error = np.abs(actual - expected).max()
        if not error / (1 + np.abs(expected).max()) <= math.sqrt(precision.eps):
            raise ValueError(
                f"the imported model's {name} differs from the module's by {error:.3g} on the "
                "probe rows: the module does something that its calls to torch do not show"
            )
