"""A model from named weights and the caller's account of how they connect."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

from vaeber.data import checks
from vaeber.importers.assembly import Model, Paths, assemble, narrowed, with_scale
from vaeber.importers.paths import constant, dense
from vaeber.importers.weights import Weights, refuse_unused
from vaeber.model.layers import ACTIVATIONS, SCALE_KINDS, Scaler
from vaeber.model.likelihood import groups_of
from vaeber.model.ops import OPS, Node
from vaeber.model.plain import with_inputs
from vaeber.model.prior import Prior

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
    sigma: Steps | None = None,
    clip: tuple[float, float] | None = None,
    floor: float = 0,
    decoder: Steps,
    likelihood: Any,
    scale: Any = None,
    decoder_logvar: Steps | None = None,
    decoder_log_sigma: Steps | None = None,
    decoder_softplus_sigma: Steps | None = None,
    decoder_sigma: Steps | None = None,
    decoder_clip: tuple[float, float] | None = None,
    decoder_floor: float = 0,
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
            them are skipped. The model is float64 if any weight is, or if it must centre rows
            that lie far from zero, and else float32.
        encoder: The steps from x to the last hidden layer. Without `mean`, there is no encoder.
        mean: The head that gives mu: a step, or a list of steps.
        logvar: The scale head, if it gives log sigma^2.
        log_sigma: The scale head, if it gives log sigma.
        softplus_sigma: The scale head, if sigma is the softplus of what it gives.
        sigma: The scale head, if it gives sigma itself, of either sign.
        clip: Limits (low, high) on the scale head's output.
        floor: Is added to sigma, as in softplus(head) + 1e-4; or with `logvar` to the variance.
        decoder: The steps from z to the likelihood's locations: logits, means or log means.
        likelihood: A family or its name, or a list of (number of columns, either). "gaussian"
            needs `scale` or a decoder scale head.
        scale: A fixed standard deviation, or one for each feature.
        decoder_logvar: A head beside the decoder's last layer, or the name of a learned vector.
            The other `decoder_` options are likewise those of the encoder.
        layout: "out_in" (PyTorch, and the default for its keys) or "in_out" (Keras, Flax).
        prior: As in `VAE`, like `scaler` and `feature_names`.
        ignore: Keys or prefixes that are no part of the model. Other unused weights are refused.
    """
    source = Weights(weights, layout)
    hidden = [] if encoder is None else _path(source, encoder)
    spread = _scale(source, hidden, (logvar, log_sigma, softplus_sigma, sigma), clip, floor, "")
    if (mean is None) != (not spread) or (mean is None and encoder is not None):
        raise ValueError(
            "an encoder needs `mean`, and one of `logvar`, `log_sigma`, `softplus_sigma` and "
            "`sigma` to say what its scale head gives"
        )
    encoding = None if mean is None else Paths(hidden + _path(source, mean), *spread)

    steps = _listed(decoder)
    last = max((i for i, step in enumerate(steps) if _names_layer(step)), default=0)
    hidden = _path(source, steps[:last])
    heads = (decoder_logvar, decoder_log_sigma, decoder_softplus_sigma, decoder_sigma)
    spread = _scale(source, hidden, heads, decoder_clip, decoder_floor, "decoder_")
    decoding = Paths(hidden + _path(source, steps[last:]), *spread)

    groups = with_scale(groups_of(likelihood), scale)
    nodes = narrowed(assemble(encoding, decoding, groups, prior), source.dtype)
    refuse_unused(source.unused, ignore)
    return cls.of(with_inputs(nodes, None, scaler), feature_names)


def _scale(
    source: Weights,
    hidden: list[Node],
    heads: tuple[Steps | None, ...],
    clip: Any,
    floor: Any,
    prefix: str,
) -> tuple[Any, ...]:
    """The path to a scale head and its kind, or nothing."""
    given = [(k, head) for k, head in zip(SCALE_KINDS, heads, strict=True) if head is not None]
    options = f"{prefix}logvar, {prefix}log_sigma, {prefix}softplus_sigma and {prefix}sigma"
    if len(given) > 1:
        raise ValueError(f"pass only one of {options}")
    if not given:
        if clip is not None or floor:
            option = "floor" if floor else "clip"
            raise ValueError(f"{prefix}{option} needs a scale head: one of {options}")
        return ()
    ((kind, head),) = given
    vector = source.tensor(head) if isinstance(head, str) else None
    path = hidden + _path(source, head) if vector is None else [constant(repr(head), vector)]
    if clip is not None:
        if not isinstance(clip, (list, tuple)) or len(clip) != 2:
            raise ValueError(f"{prefix}clip must be (low, high), got {clip!r:.60}")
        low, high = (checks.real(end, f"{prefix}clip") for end in clip)
        path.append(Node(f"{prefix}clip", "clip", (), {"low": low, "high": high}))
    return path, kind, checks.non_negative(floor, f"{prefix}floor")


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
