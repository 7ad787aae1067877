"""Refuses modules that could be copied faithfully, but whose bound would be another model's."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vaeber.data import Array
from vaeber.importers.pytorch.sheet import LAYERS, Sheet, Value, within
from vaeber.model.families import Outputs
from vaeber.model.graph import Graph


def require_plain_posterior(
    sheet: Sheet, z: Value, outputs: Sequence[Array], returned: Sequence[Array]
) -> None:
    """A flow would pass for the decoder's first layers. It shows as a later form of z, as wide as
    z, that the pass also returns or uses in its loss."""
    if z.operands and not any(value.op in LAYERS for value in sheet.behind(z.operands[:1])):
        raise ValueError("the noise that the decoder reads is added to no output of an encoder")
    decoder = {value.first: value for value in sheet.behind(outputs, lambda value: value is z)}
    last = max((first for first, value in decoder.items() if value.op in LAYERS), default=0)
    aside = (v for v in sheet.values if v.first > z.first and v.first not in decoder)
    aside = (value for value in aside if "by-product" not in value.attributes)
    for columns in (*returned, *(operand for value in aside for operand in value.operands)):
        moved = [
            value.first in decoder and z.first < value.first < last
            and value.reads & {"x", "z"} == {"z"} and ("layer" in value.reads or value.op == "add")
            for value in sheet.owners(columns)
        ]  # fmt: skip
        if z.operands and any(moved) and len(np.unique(columns)) == z.width:
            raise ValueError(
                "the module transforms z before it decodes it, and uses the result elsewhere too, "
                "as a normalising flow does. vaeber's posterior is one diagonal normal, so its "
                "bound would be another model's. If those steps belong to the decoder, pass a "
                "`forward` that only encodes, draws and decodes"
            )


def require_inputs_followed(sheet: Sheet, model: Graph) -> None:
    if model.n_covariates and not any("covariates" in node.inputs for node in model.nodes):
        raise ValueError(
            "no operator of torch's brings the covariates to the networks: the module ignores "
            "them, or reads them as Python numbers. Use tensor operations, such as one_hot"
        )
    for x in (value for value in sheet.values if value.op == "x"):
        columns = np.array([*sheet.classes], int)
        for column in columns[within(x, columns)] - x.first:
            if not model.terms.discrete[column]:
                raise ValueError(
                    f"the module takes column {column} of x as a whole number, but its likelihood "
                    "is a density"
                )


def require_own_densities(model: Graph, outputs: Outputs, leaves: Sequence[Any], like: Any) -> None:
    """An object may have a family's attributes, and yet another density. A leaf is None where the
    pass returned no such object, and `like(index, cells)` gives cells as that leaf takes them."""
    if not any(leaf is not None for leaf in leaves):
        return
    x = model.terms.sample(outputs, np.random.default_rng(0), 3)
    cells = model.terms.log_density(x, outputs)
    for index, (term, leaf) in enumerate(zip(model.terms, leaves, strict=True)):
        if leaf is not None:
            theirs = leaf.log_prob(like(index, x[:, term.columns])).detach().cpu().double().numpy()
            ours = (cells[:, term.columns] + term.family.constant).sum(axis=1)
            if not np.allclose(
                theirs.reshape(len(x), -1).sum(axis=1), ours, 2e-3, 1e-4 * term.width
            ):
                raise ValueError(
                    f"the returned {type(leaf).__name__} has the attributes of a "
                    f"{term.family.__name__}, but another log_prob. A zero-inflated negative "
                    "binomial is an object with mu, theta and zi_logits"
                )
