"""A model from named weights and the caller's account of how they connect."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

from vaeber.data import checks
from vaeber.importers.assembly import Outputs, Scale, assemble, constant
from vaeber.importers.steps import Apply, Clip, Select, Step
from vaeber.importers.weights import Weights, refuse_unused
from vaeber.model import ACTIVATIONS, SCALE_KINDS, Network, Prior, Scaler

Model = TypeVar("Model", bound=Network)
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
    likelihood: Literal["bernoulli", "gaussian"],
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
        decoder_log_sigma: Likewise, as `log_sigma`.
        decoder_softplus_sigma: Likewise, as `softplus_sigma`.
        decoder_clip: As `clip`, for the decoder's scale head.
        layout: "out_in" (PyTorch, and the default for its keys) or "in_out" (Keras, Flax).
        prior: As in `VAE`.
        scaler: As in `VAE`.
        feature_names: As in `VAE`.
        ignore: Keys or prefixes that are no part of the model. Other unused weights are refused.
    """
    source = Weights(weights, layout)
    hidden = [] if encoder is None else _path(source, encoder)
    spread = _scale(source, hidden, (logvar, log_sigma, softplus_sigma), clip, "")
    if (mean is None) != (spread is None) or (mean is None and encoder is not None):
        raise ValueError(
            "an encoder needs `mean`, and one of `logvar`, `log_sigma` and `softplus_sigma` "
            "to say what its scale head gives"
        )
    encoding = None if mean is None else Outputs(hidden + _path(source, mean), spread)

    steps = _listed(decoder)
    last = max((i for i, step in enumerate(steps) if _names_layer(step)), default=0)
    hidden = _path(source, steps[:last])
    heads = (decoder_logvar, decoder_log_sigma, decoder_softplus_sigma)
    spread = _scale(source, hidden, heads, decoder_clip, "decoder_")
    decoding = Outputs(hidden + _path(source, steps[last:]), spread)

    parts = assemble(encoding, decoding, likelihood, scale, source.dtype)
    refuse_unused(source.unused, ignore)
    return cls(*parts, Prior() if prior is None else prior, scaler, feature_names)


def _scale(
    source: Weights, hidden: list[Step], heads: tuple[Steps | None, ...], clip: Any, prefix: str
) -> Scale | None:
    given = [(k, head) for k, head in zip(SCALE_KINDS, heads, strict=True) if head is not None]
    options = f"{prefix}logvar, {prefix}log_sigma and {prefix}softplus_sigma"
    if len(given) > 1:
        raise ValueError(f"pass only one of {options}")
    if not given:
        if clip is not None:
            raise ValueError(f"{prefix}clip needs a scale head: one of {options}")
        return None
    ((kind, head),) = given
    vector = source.tensor(head) if isinstance(head, str) else None
    path: list[Step] = (
        hidden + _path(source, head) if vector is None else [constant(repr(head), vector)]
    )
    if clip is not None:
        if not isinstance(clip, (list, tuple)) or len(clip) != 2:
            raise ValueError(f"{prefix}clip must be (low, high), got {clip!r:.60}")
        path.append(Clip(f"{prefix}clip", *(checks.real(end, f"{prefix}clip") for end in clip)))
    return Scale(path, kind)


def _listed(steps: Steps) -> Sequence[Any]:
    return steps if isinstance(steps, (list, tuple)) else [steps]


def _names_layer(step: Any) -> bool:
    return isinstance(step, str) and step.lower() not in ACTIVATIONS


def _path(source: Weights, steps: Steps) -> list[Step]:
    return [part for step in _listed(steps) for part in _parse(source, step)]


def _parse(source: Weights, step: Any) -> list[Step]:
    if _names_layer(step):
        sliced = _SLICED.fullmatch(step)
        if sliced is None:
            return [source.linear(step)]
        name, *ends = sliced.groups()
        return [source.linear(name), Select(repr(step), slice(*(e and int(e) for e in ends)))]
    match step.lower() if isinstance(step, str) else step:
        case "identity":
            return []
        case "leaky_relu":
            raise ValueError("weights do not record the leaky slope: write ('leaky_relu', slope)")
        case str(function):
            return [Apply(repr(step), function)]
        case ["leaky_relu" | "elu" as function, alpha]:
            return [Apply(repr(function), function, checks.non_negative(alpha, function))]
        case ["batch_norm", str(name), epsilon]:
            return [source.batch_norm(name, epsilon)]
    raise ValueError(
        "a step is a layer's prefix, an activation, ('leaky_relu', slope), ('elu', alpha) or "
        f"('batch_norm', prefix, epsilon); got {step!r:.80}"
    )
