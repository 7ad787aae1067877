"""What a new model's networks read, where that is more than x and z as they stand."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vaeber.model.families import Categorical
from vaeber.model.frozen import frozen_array
from vaeber.model.likelihood import Group
from vaeber.model.ops import Node
from vaeber.model.plain import Feeds
from vaeber.training.columns import Columns


def feeds_for(groups: Sequence[Group], columns: Columns, m: int, gaps: bool) -> tuple[Feeds, int]:
    """Counts become centred logarithms, classes zeros and ones, and covariates are standardised.
    With `gaps`, the encoder is also told which cells are missing.

    Also gives the width of the encoder's input.
    """
    d, c, counts = columns.d, columns.rows.d - columns.d, [group.columns for group in groups]
    whole = np.repeat([group.family.whole for group in groups], counts)
    classes = np.repeat([group.given.get("classes", 0) for group in groups], counts)
    if not (c or gaps or whole.any()):
        return Feeds(), d
    nodes, parts = list[Node](), dict[str, int]()

    def add(name: str, op: str, *inputs: str, **tensors: Any) -> str:
        frozen = {key: frozen_array(values, key, float) for key, values in tensors.items()}
        nodes.append(Node(name, op, inputs, {}, frozen))
        return name

    if c:
        units = {"shift": columns.mean[d:], "scale": columns.spread[d:]}
        parts[add("covariates", "covariates", classes=np.zeros(c), **units)] = c
    if gaps:
        nodes.append(Node("missing", "missing", (), {"width": d}))
        parts[add("encoder.gaps", "select", "missing", columns=columns.gaps)] = len(columns.gaps)
    if len(picked := np.flatnonzero(~whole)):
        parts[
            "x" if len(picked) == d else add("encoder.numbers", "select", "x", columns=picked)
        ] = len(picked)
    if len(picked := np.flatnonzero(whole & (classes == 0))):
        logs = add(
            "encoder.counts.log", "log1p", add("encoder.counts", "select", "x", columns=picked)
        )
        centre = np.log1p(np.maximum(columns.mean[picked], 0))
        parts[add("encoder.counts.centred", "affine", logs, gain=1, shift=-centre)] = len(picked)
    if any(group.family is Categorical for group in groups):
        labels = add("encoder.labels", "select", "x", columns=np.arange(d).repeat(classes))
        each = np.concatenate([np.arange(count) for count in classes])
        offsets = add("encoder.labels.offsets", "affine", labels, gain=1, shift=-each)
        parts[add("encoder.labels.one_hot", "is_zero", offsets)] = len(each)
    (whole_input, width), *others = parts.items()
    for name, more in others:
        width += more
        whole_input = add(f"{name}.joined", "select", whole_input, name, columns=np.arange(width))
    first = len(nodes)
    if c:
        add("decoder.input", "select", "z", "covariates", columns=np.arange(m + c))
    return Feeds(m, nodes[:first], nodes[first:]), width
