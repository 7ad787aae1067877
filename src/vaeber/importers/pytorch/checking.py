"""Checks an imported model against the numbers of a forward pass."""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from vaeber import backends
from vaeber.data import Array
from vaeber.importers.pytorch.reading import Reading
from vaeber.importers.pytorch.returned import SIGMA, Returned, normalised
from vaeber.importers.pytorch.soundness import require_own_densities
from vaeber.importers.pytorch.trace import as_array
from vaeber.model.families import Categorical
from vaeber.model.graph import Graph


@np.errstate(all="ignore")
def require_same_numbers(
    reading: Reading, wide: Graph, dtype: Any, in_eval: list[Returned] | None
) -> None:
    """Raises unless the float64 model gives the module's numbers to half of `dtype`'s digits."""
    tolerance = math.sqrt(np.finfo(dtype).eps)
    n = reading.sheet.n
    x = reading.inputs.get("x", np.zeros((n, wide.n_features)))
    rows = np.hstack([x, reading.inputs.get("covariates", x[:, :0])])
    engine, seen = backends.engine(wide, "python"), reading.z.tensors

    def error(ours: Array, theirs: Array) -> float:
        """Relative to the tolerance."""
        if ours.size != theirs.size:
            return math.inf
        theirs = theirs.reshape(ours.shape)
        gaps = np.where(ours == theirs, 0, np.abs(ours - theirs))
        size = np.abs(theirs).max(initial=0, where=np.isfinite(theirs))
        return float(np.nan_to_num(gaps.max() / (1 + size), nan=math.inf))

    def decoded(z: Array, numbers: Any) -> float:
        """`numbers(output)` gives the module's."""
        ours = iter(engine.decode(np.hstack([z, wide.context(rows)]), 0))
        errors = []
        for group, outputs in reading.terms:
            for output in outputs:
                theirs = normalised(group, output.form, output.form.theirs(numbers(output)))
                errors.append(error(output.form.ours(next(ours)), theirs))
        return max(errors)

    errors = {}
    if wide.posterior:
        mu, logvar = engine.encode(rows, 0)
        errors = {
            "mu": error(mu, seen["mu"]),
            "sigma": error(SIGMA.ours(logvar), SIGMA.theirs(seen["sigma"])),
        }
    errors["output"] = decoded(seen["z"] if seen else reading.inputs["z"], reading.reader.numbers)
    if in_eval is not None:
        # It may return other values there, so any run of them may match. MONAI adds sigma.
        sources = sorted({output.source[0] for term in reading.terms for output in term.outputs})
        errors["output in eval mode"] = math.inf
        for start in range(len(in_eval) - sources[-1] + sources[0]):

            def numbers(output: Any, start: int = start) -> Array:
                value, tensor = output.source
                array = as_array(in_eval[start + value - sources[0]].tensors[tensor])
                return array.reshape(n, -1)[:, output.cells]

            for z in seen["mu"], seen["mu"] + np.abs(seen["sigma"]):
                with suppress(IndexError, ValueError):
                    errors["output in eval mode"] = min(
                        errors["output in eval mode"], decoded(z, numbers)
                    )
    for name, found in errors.items():
        if not found <= tolerance:
            cause = "the module does something that torch's operators do not show"
            if name == "output in eval mode":
                cause = "it draws or decodes otherwise there, so choose one way with `forward`"
            raise ValueError(
                f"the imported model's {name} differs from the module's by {found:.3g} of its "
                f"size on the probe rows: {cause}"
            )
    values = [reading.reader.values[outputs[0].source[0]] for _, outputs in reading.terms]

    def like(index: int, cells: Array) -> Any:
        first = values[index].tensors[0]
        is_label = reading.terms[index].group.family is Categorical
        return first.new_tensor(cells).reshape(first.shape[: -1 if is_label else None])

    if all(count == n for count in reading.reader.counts.values()):
        z = np.hstack([seen["z"] if seen else reading.inputs["z"], wide.context(rows)])
        require_own_densities(wide, engine.decode(z, 0), [v.foreign for v in values], like)
