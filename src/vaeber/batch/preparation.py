"""The scaling and binarising that a model's rows had in training, kept in the model's file."""

from dataclasses import replace
from typing import Any

from vaeber.data.files import PathLike
from vaeber.data.formats.options import ReadOptions
from vaeber.model import Network, storage

STEPS = ("scale", "binarize")
_KEY = "preparation"


def steps_of(options: ReadOptions) -> dict[str, Any]:
    """The options that change values, where they are set."""
    return {name: value for name in STEPS if (value := getattr(options, name)) is not None}


def as_flags(steps: dict[str, Any]) -> str:
    return " ".join(f"--{name} {steps[name]:.15g}" for name in STEPS if name in steps)


def save_prepared(path: PathLike, model: Network, options: ReadOptions) -> None:
    """`VAE.save`, for a model whose rows were read with `options`."""
    steps = steps_of(options)
    storage.write(path, model, extra_metadata={_KEY: steps} if steps else None)


def as_fitted(options: ReadOptions, *models: PathLike) -> ReadOptions:
    """`options` with the steps that the models' files hold, unless it has its own for them all."""
    given = steps_of(options)
    fitted = [storage.read(path)[2].get(_KEY, {}) for path in models]
    if not given:
        if any(steps != fitted[0] for steps in fitted):
            ways = " and with ".join(as_flags(steps) or "neither" for steps in fitted)
            raise ValueError(
                f"the models differ in --scale or --binarize, being fitted with {ways}: "
                "if the same values suit both, pass the flags that give those"
            )
        return replace(options, **fitted[0])
    for path, steps in zip(models, fitted, strict=True):
        # A threshold means something else after another scale, so the two are never mixed.
        if steps.keys() - given.keys():
            raise ValueError(
                f"{path} was fitted with {as_flags(steps)}: pass neither --scale nor --binarize "
                "to do the same, or a value for each flag that it had"
            )
    return options
