"""A model from named weights and the caller's account of how they connect."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

from vaeber.data import checks
from vaeber.importers.assembly import Paths, assemble, family_named
from vaeber.importers.paths import constant, dense
from vaeber.importers.weights import Weights, refuse_unused
from vaeber.model.graph import Graph
from vaeber.model.layers import ACTIVATIONS, SCALE_KINDS, Scaler
from vaeber.model.ops import OPS, Node
from vaeber.model.plain import with_inputs
from vaeber.model.prior import Prior

Model = TypeVar("Model", bound=Graph)
Steps: TypeAlias = str | Sequence[str | Sequence[Any]]

_SLICED = re.compile(r"(.+)\[ *(-?\d+)? *: *(-?\d+)? *(?:: *([1-9]\d*) *)?\]")


def from_state_dict(
    cls: type[Model],
    weights: Mapping[Any, Any],
    *,
    encoder: Steps | None = None,
    mean: Steps | None = None,
    logvar: Steps | None = None,
    log_sigma: Steps | None = None,
    softplus_sigma: Steps | None = None,
    clip: tuple[float, float] | None = None,
    decoder: Steps,
    likelihood: str,
    scale: Any = None,
    decoder_logvar: Steps | None = None,
    decoder_log_sigma: Steps | None = None,
    decoder_softplus_sigma: Steps | None = None,
    decoder_clip: tuple[float, float] | None = None,
    layout: Literal["out_in", "in_out"] | None = None,
    prior: Prior | None = None,
    scaler: Scaler | None = None,
    feature_names: Sequence[str] | None = None,
    ignore: Sequence[str] = (),
) -> Model:
    """A model from a flat or nested mapping of NumPy, PyTorch, Keras or JAX weights.

    A step is a layer's prefix ("fc1"), some of its outputs ("fc2[:20]"), an activation ("tanh"),
    ("leaky_relu", slope), ("elu", alpha) or ("batch_norm", prefix, epsilon). "gelu" is the exact
    function and "gelu_tanh" its approximation. Leave dropout out.

    Args:
        weights: Keys join with "." or "/"; "module", "_orig_mod", "params" and "batch_stats" in
            them are skipped. The model is float64 if any weight is, and else float32.
        encoder: The steps from x to the last hidden layer. Without `mean`, there is no encoder.
        mean: The head that gives mu: a step, or a list of steps.
        logvar: The scale head, if it gives log sigma^2.
        log_sigma: The scale head, if it gives log sigma.
        softplus_sigma: The scale head, if sigma is the softplus of what it gives.
        clip: Limits (low, high) on the scale head's output.
        decoder: The steps from z to logits (Bernoulli) or to the mean (Gaussian).
        likelihood: "bernoulli", or "gaussian" with `scale` or a decoder scale head.
        scale: A fixed standard deviation, or one for each feature.
        decoder_logvar: A head beside the decoder's last layer, or the name of a learned vector.
            `decoder_log_sigma`, `decoder_softplus_sigma` and `decoder_clip` are likewise.
        layout: "out_in" (PyTorch, and the default for its keys) or "in_out" (Keras, Flax).
        prior: As in `VAE`, like `scaler` and `feature_names`.
        ignore: Keys or prefixes that are no part of the model. Other unused weights are refused.
    """
    source = Weights(weights, layout)
    hidden = [] if encoder is None else _path(source, encoder)
    spread = _scale(source, hidden, (logvar, log_sigma, softplus_sigma), clip, "")
    if (mean is None) != (not spread) or (mean is None and encoder is not None):
        raise ValueError(
            "an encoder needs `mean`, and one of `logvar`, `log_sigma` and `softplus_sigma` "
            "to say what its scale head gives"
        )
    encoding = None if mean is None else Paths(hidden + _path(source, mean), *spread)

    steps = _listed(decoder)
    last = max((i for i, step in enumerate(steps) if _names_layer(step)), default=0)
    hidden = _path(source, steps[:last])
    heads = (decoder_logvar, decoder_log_sigma, decoder_softplus_sigma)
    spread = _scale(source, hidden, heads, decoder_clip, "decoder_")
    decoding = Paths(hidden + _path(source, steps[last:]), *spread)

    nodes = assemble(encoding, decoding, family_named(likelihood), scale, source.dtype, prior)
    refuse_unused(source.unused, ignore)
    return cls.of(with_inputs(nodes, None, scaler), feature_names)


def _scale(
    source: Weights, hidden: list[Node], heads: tuple[Steps | None, ...], clip: Any, prefix: str
) -> tuple[Any, ...]:
    """The path to a scale head and its kind, or nothing."""
    given = [(k, head) for k, head in zip(SCALE_KINDS, heads, strict=True) if head is not None]
    options = f"{prefix}logvar, {prefix}log_sigma and {prefix}softplus_sigma"
    if len(given) > 1:
        raise ValueError(f"pass only one of {options}")
    if not given:
        if clip is not None:
            raise ValueError(f"{prefix}clip needs a scale head: one of {options}")
        return ()
    ((kind, head),) = given
    vector = source.tensor(head) if isinstance(head, str) else None
    path = hidden + _path(source, head) if vector is None else [constant(repr(head), vector)]
    if clip is not None:
        if not isinstance(clip, (list, tuple)) or len(clip) != 2:
            raise ValueError(f"{prefix}clip must be (low, high), got {clip!r:.60}")
        low, high = (checks.real(end, f"{prefix}clip") for end in clip)
        path.append(Node(f"{prefix}clip", "clip", (), {"low": low, "high": high}))
    return path, kind


def _listed(steps: Steps) -> Sequence[Any]:
    return steps if isinstance(steps, (list, tuple)) else [steps]


def _names_layer(step: Any) -> bool:
    return isinstance(step, str) and step.lower() not in ACTIVATIONS


def _path(source: Weights, steps: Steps) -> list[Node]:
    return [part for step in _listed(steps) for part in _parse(source, step)]


def _parse(source: Weights, step: Any) -> list[Node]:
    if _names_layer(step):
        sliced = _SLICED.fullmatch(step)
        if sliced is None:
            return [source.linear(step)]
        name, *ends = sliced.groups()
        whole, columns = source.linear(name).tensors, slice(*(end and int(end) for end in ends))
        if not len(whole["bias"][columns]):
            raise ValueError(f"{step!r} selects none of the {len(whole['bias'])} outputs")
        return [dense(repr(step), whole["weight"][:, columns], whole["bias"][columns])]
    match step.lower() if isinstance(step, str) else step:
        case "identity":
            return []
        case "leaky_relu":
            raise ValueError("weights do not record the leaky slope: write ('leaky_relu', slope)")
        case str(function):
            return [Node(repr(step), function, (), dict.fromkeys(OPS[function].attributes, 1.0))]
        case [str(function), alpha] if function in ACTIVATIONS[1:] and OPS[function].attributes:
            attributes = {"alpha": checks.non_negative(alpha, function)}
            return [Node(repr(function), function, (), attributes)]
        case ["batch_norm", str(name), epsilon]:
            return [source.batch_norm(name, epsilon)]
    raise ValueError(
        "a step is a layer's prefix, an activation, ('leaky_relu', slope), ('elu', alpha) or "
        f"('batch_norm', prefix, epsilon); got {step!r:.80}"
    )
