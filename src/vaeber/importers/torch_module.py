"""A model from a live PyTorch module, read off its forward pass and checked against it."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from vaeber import backends
from vaeber.data import Array, checks
from vaeber.data.arrays import is_instance
from vaeber.importers.assembly import Paths, assemble, family_named
from vaeber.importers.paths import Path, weight_array
from vaeber.importers.scaling import behind_scaler
from vaeber.importers.state_dict import Model
from vaeber.importers.torch_steps import UnsupportedError
from vaeber.importers.torch_trace import Refused, Trace, Traced, leaves
from vaeber.importers.weights import refuse_unused
from vaeber.model.functions import sigmoid
from vaeber.model.graph import Graph
from vaeber.model.layers import ScaleKind, Scaler
from vaeber.model.plain import with_inputs
from vaeber.model.prior import Prior

_PROBE_ROWS = 13  # a prime, so that rows of a wrong width seldom reshape to the right one

_Source: TypeAlias = Literal["draw", "mean", "input"]
"""What a pass decodes: a z that it draws, the encoder's mean, or its own input."""


class _ForwardError(ValueError):
    """The module's own code raised."""


class _NoDrawError(ValueError):
    """Nothing that the module returns comes from a drawn z."""


class _Output(NamedTuple):
    """A returned tensor. A Normal adds its sigma, and a Bernoulli says what the tensor holds."""

    tensor: Any
    sigma: Any = None
    holds: Literal["logits", "probs"] | None = None


class _Reading(NamedTuple):
    """What one forward pass did. `values` are the module's own numbers, by name."""

    encoder: Paths | None
    decoder: Paths
    values: dict[str, Any]
    parameters: frozenset[str]


def from_torch(
    cls: type[Model],
    module: Any,
    probe: Any = None,
    *,
    likelihood: str,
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
    makes. The model is then checked against a second pass, on other rows. If z is drawn only in
    training mode, the draw is read there, and the model must also give the eval mode's output.

    Args:
        module: Holds the weights. The model is float64 if they are, and else float32.
        probe: A few rows as the forward pass takes them. By default, random flat rows.
        likelihood: "bernoulli", where a final sigmoid marks probabilities, or "gaussian".
        scale: A Gaussian's fixed standard deviation, or one for each feature.
        forward: By default the module itself. It takes x, draws z = mu + sigma * noise, and
            returns the decoder's output, alone or among other values. A decoder with a learned
            scale returns `torch.distributions.Normal(mean, sigma)`.
        latent_dim: Imports a decoder alone: `forward` then takes z of this width.
        prior: As in `VAE`, like `feature_names`.
        scaler: As in `VAE`: the decoder's output models (x - shift) / scale, whether that step is
            done outside the module or by it. A module that scales its input, and does not undo
            that in its output, needs one; `Scaler()` says that the output models raw x.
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
    width = None if latent_dim is None else checks.count(latent_dim, "latent_dim")
    family, is_bernoulli = family_named(likelihood), likelihood == "bernoulli"
    probes = _random_rows(torch, module, width, is_bernoulli) if probe is None else [probe]

    def read(rows: Any, source: _Source, training: bool = False) -> _Reading:
        with _mode(module, training):
            trace = Trace(torch, module, rows.clone(), training)
            return _read(trace, forward or module, source, is_bernoulli)

    def passes(rows: Any) -> tuple[_Reading, list[dict[str, Any]]]:
        """A reading, and values on other rows, which expose whatever only looked constant."""
        source: _Source = "draw" if width is None else "input"
        try:
            return read(rows / 2, source), [read(rows, source).values]
        except _NoDrawError:
            first, second = read(rows / 2, source, True), read(rows, source, True).values
            return first, [second, read(rows, "mean").values | {"z": second["mu"]}]

    failures = []
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for candidate in probes:
            rows = torch.tensor(weight_array(candidate, "probe")).to(weight)
            if rows.ndim < 2 or not rows.numel():
                raise ValueError(f"probe must be a batch of rows, got shape {tuple(rows.shape)}")
            try:
                first, others = passes(rows)
                break
            except _ForwardError as error:
                failures.append(error)
        else:
            raise failures[0]
    dtype = np.float64 if weight.dtype == torch.float64 else np.float32
    nodes = assemble(first.encoder, first.decoder, family, scale, dtype, prior)
    Graph(with_inputs(nodes, None, scaler))  # checks the scaler's width
    for values in others:
        _check(Graph(nodes), rows, values, torch.finfo(weight.dtype))
    if first.encoder is not None:
        encoder = behind_scaler(first.encoder, first.decoder, scaler, family.discrete)
        nodes = assemble(encoder, first.decoder, family, scale, dtype, prior)
    unused = (name for name, _ in module.named_parameters() if name not in first.parameters)
    refuse_unused(unused, ignore)
    return cls.of(with_inputs(nodes, None, scaler), feature_names)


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
def _mode(module: Any, training: bool) -> Iterator[None]:
    """Sets the mode of all but torch's own layers, which evaluate. Restores modes and buffers."""
    modes = [(part, part.training) for part in module.modules()]
    buffers = [
        (part, name, buffer, buffer.clone())
        for part in (module.modules() if training else ())
        for name, buffer in part.named_buffers(recurse=False)
    ]
    try:
        for part, _ in modes:
            part.training = training and not type(part).__module__.startswith("torch.")
        yield
    finally:
        for part, mode in modes:
            part.training = mode
        for part, name, buffer, saved in buffers:
            setattr(part, name, buffer if buffer.equal(saved) else buffer.copy_(saved))


def _read(trace: Trace, forward: Callable[..., Any], source: _Source, bernoulli: bool) -> _Reading:
    try:
        returned = trace.run(forward)
    except Exception as error:
        where = f" in {trace.failed_call}" if trace.failed_call else ""
        raise _ForwardError(
            f"the forward pass failed{where} on rows of shape {tuple(trace.alive[0].shape)}: "
            f"{error}. `probe` sets the rows, and `forward` how the module is called"
        ) from error
    mean, sigma, holds = _decoder_output(trace, returned, source)
    origin = trace.origin(mean)
    assert isinstance(origin, Traced)
    path: Path = origin.steps
    values = {"output": mean}
    if holds and not bernoulli:
        raise ValueError("the forward pass returns a Bernoulli: pass likelihood='bernoulli'")
    if holds and (holds == "probs") != _ends_in(path, "sigmoid"):
        raise ValueError(
            f"the forward pass returns Bernoulli({holds}=...) of an output that ends in "
            f"{path[-1].name}; probs must come from a final sigmoid, and logits must not"
        )
    if bernoulli and _ends_in(path, "sigmoid"):
        path, values = path[:-1], {"probability": mean}
    encoder, spread = None, tuple[Any, ...]()
    if sigma is not None:
        _require_supported(trace.origin(sigma))
        try:
            spread = _scale(trace.sigma_steps(sigma, tuple(mean.shape)), "decoder")
        except UnsupportedError as error:
            raise ValueError(f"vaeber does not support a Normal {error}") from None
        values["decoder's sigma"] = sigma
    if origin.draw is not None:
        encoder = Paths(origin.draw.mean, *_scale(origin.draw.sigma, "encoder"))
        values |= dict(zip(("mu", "sigma", "z"), origin.draw.values, strict=True))
    return _Reading(encoder, Paths(path, *spread), values, trace.parameters_of(mean, sigma))


def _outputs(torch: Any, returned: Any) -> Iterator[_Output]:
    for leaf in leaves(returned):
        while isinstance(leaf, torch.distributions.Independent):
            leaf = leaf.base_dist
        if isinstance(leaf, torch.distributions.Normal):
            yield _Output(leaf.loc, leaf.scale)
        elif isinstance(leaf, torch.distributions.Bernoulli):
            given = leaf._param  # the other of the two is computed on demand
            yield _Output(given, holds="probs" if given is vars(leaf).get("probs") else "logits")
        elif isinstance(leaf, torch.Tensor):
            yield _Output(leaf)


def _decoder_output(trace: Trace, returned: Any, source: _Source) -> _Output:
    """The one returned value that the decoder computed."""

    def depth(output: _Output) -> int:
        origin = trace.origin(output.tensor)
        if not isinstance(origin, Traced) or (origin.draw is not None) != (source == "draw"):
            return 0
        return sum(step.op == "dense" for step in origin.steps)

    outputs = list(_outputs(trace.torch, returned))
    decoded = [output for output in outputs if depth(output)]
    if decoded and (len(decoded) == 1 or source == "mean"):
        return max(decoded, key=depth)  # without a draw, mu and logvar differ only by their depth
    if decoded:
        raise ValueError(
            f"the forward pass returns {len(decoded)} outputs of the decoder; pass a `forward` "
            "that returns one, or Normal(mean, sigma)"
        )
    if outputs:
        largest = max((output.tensor for output in outputs), key=trace.torch.numel)
        _require_supported(trace.origin(largest))
    if source != "draw":
        raise ValueError("the forward pass returns nothing decoded from its input")
    raise _NoDrawError(
        "the forward pass returns nothing decoded from z = mu + sigma * noise. Pass a `forward` "
        "that takes x, finds mu and logvar, and returns "
        "decode(mu + (logvar / 2).exp() * torch.randn_like(mu))"
    )


def _require_supported(origin: object) -> None:
    if isinstance(origin, Refused):
        raise ValueError(
            f"the module calls {origin.call}, which vaeber does not support. If that is in the "
            "encoder, import the decoder alone with `latent_dim`, and pass mu and logvar to `elbo`"
        )


def _ends_in(path: Path, function: str) -> bool:
    return bool(path) and path[-1].op == function


def _scale(path: Path, network: str) -> tuple[Path, ScaleKind]:
    """The head behind the steps to a standard deviation."""
    if _ends_in(path, "softplus"):
        return path[:-1], "softplus"
    if _ends_in(path, "sqrt") and _ends_in(path[:-1], "exp"):
        return path[:-2], "logvar"
    if not _ends_in(path, "exp"):
        calls = ", ".join(step.name for step in path[-3:])
        raise ValueError(
            f"the {network}'s sigma must be exp(head / 2), exp(head) or softplus(head), "
            f"but its last steps are {calls}"
        )
    before = path[-2].tensors if _ends_in(path[:-1], "affine") else None
    if before and (before["gain"] == 0.5).all() and not before["shift"].any():
        return path[:-2], "logvar"
    return path[:-1], "log_sigma"


@np.errstate(all="ignore")
def _check(network: Graph, rows: Any, values: dict[str, Any], precision: Any) -> None:
    """Raises unless the network gives the module's numbers to half the digits of its dtype."""

    def matrix(tensor: Any) -> Array:
        array = np.asarray(tensor.double().cpu().numpy())
        return array.reshape(len(rows), -1) if array.ndim > 1 and len(array) > 1 else array.ravel()

    engine = backends.engine(network.astype(np.float64), "python")
    latents = matrix(values.pop("z", rows)).reshape(len(rows), -1)
    output, *logvar = engine.decode(latents, 0)
    ours = {"output": output, "probability": sigmoid(output)}
    ours |= dict(zip(["decoder's sigma"], logvar, strict=False))
    if network.posterior:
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
