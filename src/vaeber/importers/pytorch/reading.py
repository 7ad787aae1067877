"""What one forward pass did: it gives a model's nodes, or the numbers to check them against."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from vaeber import backends
from vaeber.data import Array
from vaeber.importers.pytorch import links
from vaeber.importers.pytorch.outputs import Reader
from vaeber.importers.pytorch.returned import SIGMA, Returned, normalised
from vaeber.importers.pytorch.scaling import Affine, behind_scaler
from vaeber.importers.pytorch.soundness import require_own_densities, require_plain_posterior
from vaeber.importers.pytorch.trace import Trace, as_array
from vaeber.importers.pytorch.wiring import Network, tidied
from vaeber.model import plain
from vaeber.model.families import Categorical
from vaeber.model.graph import Graph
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

    def nodes(self, prior: Prior, dtype: Any, inverse: Affine | None = None) -> list[Node]:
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
        nodes, names, terms = [*head, *before, z, *decoder.nodes], iter(decoder.outputs), []
        for index, ((_, family, given), outputs) in enumerate(self.terms):
            location, size = next(names), len(outputs[0].columns)
            own = given | {key: next(names) for key in family.extras if key not in given}
            label = f"_{index}" * (len(self.terms) > 1)
            terms.append(plain.term(nodes, label, family, location, size, own))
        return tidied(nodes + terms, prior, dtype)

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

    @np.errstate(all="ignore")
    def check(self, network: Graph, in_eval: list[Returned] | None) -> None:
        """Raises unless the network gives the module's numbers to half the digits of its dtype."""
        tolerance = math.sqrt(np.finfo(network.dtype).eps)
        wide, n = network.astype(np.float64), self.sheet.n
        x = self.inputs.get("x", np.zeros((n, network.n_features)))
        rows = np.hstack([x, self.inputs.get("covariates", x[:, :0])])
        engine, seen = backends.engine(wide, "python"), self.z.tensors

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
            for group, outputs in self.terms:
                for output in outputs:
                    theirs = normalised(group, output.form, output.form.theirs(numbers(output)))
                    errors.append(error(output.form.ours(next(ours)), theirs))
            return max(errors)

        errors = {}
        if network.posterior:
            mu, logvar = engine.encode(rows, 0)
            errors = {
                "mu": error(mu, seen["mu"]),
                "sigma": error(SIGMA.ours(logvar), SIGMA.theirs(seen["sigma"])),
            }
        errors["output"] = decoded(seen["z"] if seen else self.inputs["z"], self.reader.numbers)
        if in_eval is not None:
            # It may return other values there, so any run of them may match. MONAI adds sigma.
            sources = sorted({output.source[0] for term in self.terms for output in term.outputs})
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
                raise ValueError(
                    f"the imported model's {name} differs from the module's by {found:.3g} of its "
                    "size on the probe rows: the module does something that torch's operators do "
                    "not show"
                )
        values = [self.reader.values[outputs[0].source[0]] for _, outputs in self.terms]

        def like(index: int, cells: Array) -> Any:
            first = values[index].tensors[0]
            is_label = self.terms[index].group.family is Categorical
            return first.new_tensor(cells).reshape(first.shape[: -1 if is_label else None])

        if all(count == n for count in self.reader.counts.values()):
            z = np.hstack([seen["z"] if seen else self.inputs["z"], wide.context(rows)])
            require_own_densities(wide, engine.decode(z, 0), [v.foreign for v in values], like)
