"""What one forward pass did: it gives a model's nodes, in float64."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from vaeber.data import Array
from vaeber.importers.assembly import terms_of
from vaeber.importers.pytorch import links
from vaeber.importers.pytorch.outputs import Reader
from vaeber.importers.pytorch.returned import Returned
from vaeber.importers.pytorch.scaling import Affine, behind_scaler
from vaeber.importers.pytorch.soundness import require_plain_posterior
from vaeber.importers.pytorch.trace import Trace, as_array
from vaeber.importers.pytorch.wiring import Network, tidied
from vaeber.model.layers import Scaler
from vaeber.model.likelihood import Group
from vaeber.model.ops import Node
from vaeber.model.prior import Prior


class Reading:
    def __init__(
        self,
        trace: Trace,
        values: list[Returned],
        inputs: Mapping[str, Any],
        groups: list[Group] | None,
    ) -> None:
        self.sheet, self.shape = (
            trace.sheet,
            tuple(inputs["x"].shape[1:]) if "x" in inputs else None,
        )
        self.inputs = {
            key: as_array(value).reshape(len(value), -1) for key, value in inputs.items()
        }
        self.reader = Reader(trace, values, self.shape)
        self.terms, self.used = self.reader.terms(groups), self.reader.used
        columns = [output.columns for term in self.terms for output in term.outputs]
        behind = self.sheet.behind(columns, lambda value: value.op == "z")
        self.z, *others = (value for value in behind if value.op == "z")
        if others:
            raise ValueError("the decoder reads several draws: draw all latents in one tensor")
        require_plain_posterior(self.sheet, self.z, columns, self.reader.others)

    def nodes(self, prior: Prior, inverse: Affine | None = None) -> list[Node]:
        """Of a model that takes its rows as the module does, or else after the `inverse`."""
        sheet, d = self.sheet, sum(term.group.columns for term in self.terms)
        shape = {"shape": np.array(self.shape)} if len(self.shape or ()) > 1 else {}
        width = self.inputs["x"].shape[1] if self.shape else d
        head, before, posterior = (
            [Node("x", "input", (), {"width": width}, shape)],
            [],
            tuple[str, ...](),
        )
        for value in (value for value in sheet.values if value.op == "covariates"):
            classes = [sheet.classes.get(value.first + at, 0) for at in range(value.width)]
            head.append(Node("covariates", "covariates", (), {}, {"classes": np.array(classes)}))
        if self.shape:
            if inverse:
                before.append(
                    Node(
                        "encoder.raw",
                        "affine",
                        ("x",),
                        {},
                        {"gain": inverse.gain, "shift": inverse.shift},
                    )
                )
            mu, sigma = self.z.operands
            sources = {"x": before[0].name if before else "x", "covariates": "covariates"}
            encoder = Network(sheet, "encoder", sources, [mu, links.logvar(sheet, sigma)])
            before, posterior = before + encoder.nodes, tuple(encoder.outputs)
        sources = {name: name for name in ("z", "covariates", "total")}
        decoder = Network(sheet, "decoder", sources, list(self._linked()))
        if "total" in decoder.names.values():
            head.append(Node("total", "total"))
        z = Node("z", "latent", posterior, {"width": self.z.width}, prior._fields())
        nodes = [*head, *before, z, *decoder.nodes]
        terms = terms_of(nodes, [term.group for term in self.terms], decoder.outputs)
        return tidied(nodes + terms, prior)

    def _linked(self) -> Iterator[Array]:
        for group, outputs in self.terms:
            for output in outputs:
                columns = output.form.link(self.sheet, output.columns)
                if group.family.location == "log-probabilities":
                    classes = group.given.get("classes", len(columns))
                    columns = links.unnormalised(self.sheet, columns, classes)
                yield columns

    def scaling(self, scaler: Scaler | None) -> Affine | None:
        """What brings the scaler's output back to the rows that the module takes, if anything."""
        if not self.shape:
            return None
        means = None
        if all(term.group.family.location == "means" for term in self.terms):
            means = np.concatenate([term.outputs[0].columns for term in self.terms])
        inverse = behind_scaler(self.sheet, self.z.operands, means, scaler)
        outputs = [output.columns for term in self.terms for output in term.outputs]
        if inverse and any("total" in v.reads for each in outputs for v in self.sheet.owners(each)):
            raise ValueError("the decoder reads the total of raw rows, so it takes no `scaler`")
        return inverse
