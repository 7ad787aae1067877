"""Finds the likelihood in what a forward pass returns."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from vaeber.data import Array
from vaeber.data.images import require_shape
from vaeber.importers.assembly import require_classes_last, require_extras, require_one_span
from vaeber.importers.pytorch import links
from vaeber.importers.pytorch.returned import AS_IS, CHANCE, POSITIVE, Form, Returned
from vaeber.importers.pytorch.sheet import Cells, Value
from vaeber.importers.pytorch.trace import Trace, as_array
from vaeber.model.families import Categorical, Family
from vaeber.model.likelihood import Group, covering

_GUARD = 1e-6  # A shift this small only keeps a logarithm finite.
_LABELS = (
    ". A categorical column of x holds one label, and its classes lie along the output's last "
    "axis, as after .movedim(1, -1). For one-hot codes, flatten x and list a 'multinomial' for each"
)


class Output(NamedTuple):
    columns: Array
    form: Form
    source: tuple[int, int]
    """The numbers of the returned value and of its tensor."""
    cells: slice
    """Of a row of that tensor."""


class Term(NamedTuple):
    group: Group
    outputs: list[Output]


class NoDrawError(ValueError):
    """Nothing that the module returns comes from a drawn z."""


class Reader:
    """`shape` is that of x's rows, or None where only a decoder is imported."""

    def __init__(self, trace: Trace, values: list[Returned], shape: tuple[int, ...] | None) -> None:
        self.trace, self.sheet, self.values, self.shape = trace, trace.sheet, values, shape
        self.picked = [at for at, value in enumerate(values) if trace.is_decoded(*value.tensors)]
        for aside in "x", "sample":  # losses, and draws from the output
            kept = [at for at in self.picked if aside not in trace.reads(*values[at].tensors)]
            self.picked = kept or self.picked
        # With no draw in eval mode, a loss's own noise may have passed for z. Live dropout must be
        # named now, since the pass in training mode has none.
        drawn = any(value.op == "z" or value.label == "bernoulli" for value in self.sheet.values)
        if not (self.picked and (drawn or trace.training)):
            tensors = sorted((value.tensors[0] for value in values), key=lambda t: t.numel())
            if shape is None or trace.training:
                require_supported(trace.owners(tensors[-1]) if tensors else [])
            if shape is None:
                raise ValueError("the forward pass returns nothing decoded from its input")
            raise NoDrawError(
                "the forward pass returns nothing decoded from z = mu + sigma * noise. Pass a "
                "`forward` that takes x, finds mu and logvar, and returns "
                "decode(mu + (logvar / 2).exp() * torch.randn_like(mu)), as a tensor or as a "
                "distribution that vaeber has"
            )
        # Where a pass returns a distribution, its other values are beside the point.
        self.picked = [at for at in self.picked if values[at].family] or self.picked
        self.counts = {at: self._count(values[at].tensors[0]) for at in self.picked}

    def terms(self, groups: list[Group] | None) -> list[Term]:
        d = self.shape and math.prod(self.shape)
        sizes = {at: self._size(at, groups) for at in self.picked}
        picked, listed = self.picked, self.values[self.picked[0]].family is not None
        if not listed or (d and sum(sizes.values()) != d):
            picked = [at for at in picked if sizes[at] == (d or sizes[at]) and sizes[at]]
            picked = picked or [max(self.picked, key=sizes.__getitem__)]
            if len(picked) > 1:
                raise ValueError(
                    f"the forward pass returns {len(picked)} outputs of the decoder; pass a "
                    "`forward` that returns one, or a distribution such as Normal(mean, sigma)"
                )
        tensors = [tensor for at in picked for tensor in self.values[at].tensors]
        require_supported([value for tensor in tensors for value in self.trace.owners(tensor)])
        self.used = self.trace.parameters_of(*tensors)
        self.others = [
            self.trace.cells(value.tensors[0]).columns
            for at, value in enumerate(self.values)
            if at not in picked and self.trace.reads(*value.tensors)
        ]
        if len(picked) == 1 and not (groups and len(groups) > 1):
            self._require_shape(picked[0], groups)
        if not listed:
            return list(self._from_tensor(picked[0], groups, d or sizes[picked[0]]))
        terms = [self._from_distribution(at) for at in picked]
        found = [term.group.family for term in terms]
        if groups and found != [group.family for group in groups]:
            names = " and ".join(family.__name__ for family in found)
            raise ValueError(f"the forward pass returns a {names}: leave out `likelihood`")
        if groups and any(group.given.keys() - {"classes"} for group in groups):
            raise ValueError("the forward pass returns a distribution: leave out `scale`")
        return terms

    def numbers(self, output: Output) -> Array:
        """The module's own, for each row."""
        value, tensor = output.source
        entries = as_array(self.values[value].tensors[tensor]).reshape(self.counts[value], -1)
        return entries[self._rows(value), output.cells]

    def _size(self, at: int, groups: list[Group] | None) -> float:
        """The columns of x that a returned value would cover."""
        family, (tensor, *_), *_ = self.values[at]
        cells = tensor.numel() / self.counts[at] * (tensor.ndim > (not family))
        if family is Categorical:
            return float(cells / tensor.shape[-1])
        if family or not groups:
            return float(cells)
        if len(groups) == 1 and groups[0].family is Categorical:
            return float(cells / groups[0].given.get("classes", tensor.shape[-1] if cells else 1))
        return float(cells - sum(g.columns * (g.given.get("classes", 1) - 1) for g in groups))

    def _require_shape(self, at: int, groups: list[Group] | None) -> None:
        family, (tensor, *_), *_ = self.values[at]
        shape = tuple(
            tensor.shape[: -1 if (family or (groups and groups[0].family)) is Categorical else None]
        )
        if (
            self.shape
            and len(self.shape) > 1
            and len(shape) == len(self.shape) + 1
            and self.counts[at] == len(tensor)
        ):
            require_shape(shape[1:], self.shape, "the decoder's output")

    def _count(self, tensor: Any) -> int:
        """Of the draws that it has decoded, for all rows together."""
        rows = self.trace.cells(tensor).rows
        return max(self.sheet.n, len(np.unique(rows[rows >= 0])))

    def _entries(self, at: int) -> list[Cells]:
        tensors, count = self.values[at].tensors, self.counts[at]
        if tensors[0].numel() % count:
            shape = tuple(tensors[0].shape)
            raise ValueError(f"the decoder's output of shape {shape} has no {count} rows")
        return [self.trace.cells(each).moved(lambda a: a.reshape(count, -1)) for each in tensors]

    def _rows(self, at: int) -> Array:
        """The entries that hold each row's first draw."""
        entries = self._entries(at)
        rows = np.hstack([each.rows for each in entries])
        own, n = rows.max(axis=1, keepdims=True), self.sheet.n
        first = np.flatnonzero(own < n)
        mixed = ((rows >= 0) & (rows != own) & (rows != own % n)).any()
        if mixed or not np.array_equal(own[first, 0], np.arange(n)):
            raise ValueError("the module moves cells across rows, so rows have no score alone")
        if any((each.columns != each.columns[0]).any() for each in entries):
            raise ValueError("the module uses a value that differs between rows; pass `covariates`")
        return first

    def _from_distribution(self, at: int) -> Term:
        family, tensors, forms, _ = self.values[at]
        assert family is not None
        self._rows(at)
        columns = [each.columns[0] for each in self._entries(at)]
        if (
            family.location == "logits"
            and forms[0] is AS_IS
            and links.last_step(self.sheet, columns[0]).op == "sigmoid"
        ):
            raise ValueError(
                f"the forward pass returns {family.__name__}(logits=...) of an output that ends in "
                "sigmoid: pass it as probs"
            )
        given = {"classes": tensors[0].shape[-1]} if family is Categorical else {}
        require_one_span(family, _by_last_axis(tensors[0], len(columns[0])))
        group = Group(len(columns[0]) // given.get("classes", 1), family, given)
        outputs = [
            Output(c, f, (at, k), slice(None))
            for k, (c, f) in enumerate(zip(columns, forms, strict=True))
        ]
        return Term(group, outputs)

    def _from_tensor(self, at: int, groups: list[Group] | None, d: float) -> Iterator[Term]:
        if groups is None:
            raise ValueError(
                "the forward pass returns no distribution, so say what its output means: pass "
                "`likelihood`, such as 'bernoulli', or 'gaussian' with `scale`"
            )
        self._rows(at)
        tensor, cells = self.values[at].tensors[0], slice(0, 0)
        columns = self._entries(at)[0].columns[0]
        if len(groups) == 1 and groups[0].family is Categorical:
            groups = [groups[0]._replace(given={"classes": tensor.shape[-1]} | groups[0].given)]
            require_classes_last(tensor.shape, groups[0].given["classes"])
        if len(groups) == 1:
            require_one_span(groups[0].family, _by_last_axis(tensor, len(columns)))
        spans = links.softmax_spans(self.sheet, columns)
        for group in covering(groups, int(d)):
            require_extras(group.family, group.given)
            cells = slice(cells.stop, cells.stop + group.columns * group.given.get("classes", 1))
            if cells.stop > len(columns) or (len(groups) == 1 and cells.stop < len(columns)):
                raise ValueError(
                    f"the decoder gives {len(columns)} outputs, but x has {d:g} features"
                    + _LABELS * (group.family is Categorical)
                )
            if group.family.location == "log-probabilities":
                classes = group.given.get("classes", group.columns)
                _require_own_spans(spans, cells, classes)
            form = self._form(group.family, columns[cells], spans[cells])
            yield Term(group, [Output(columns[cells], form, (at, 0), cells)])
        if cells.stop != len(columns):
            raise ValueError(
                f"the decoder gives {len(columns)} outputs, but `likelihood` takes {cells.stop}"
            )

    def _form(self, family: type[Family], columns: Array, spans: Array) -> Form:
        """A last sigmoid marks probabilities, and a last exp, softplus or softmax marks means."""
        ends = links.last_functions(self.sheet, columns)
        marks = {"sigmoid"} if family.location == "logits" else {"exp", "softplus"}
        least, most = links.limits(self.sheet, columns)
        if "" in ends and (least >= 0).any():
            ends |= {"clamp"}
        if family.location == "logits" and spans.any():
            ends |= {"softmax"}
        if ends & marks and (least < -_GUARD).any():
            ends |= {"a step that allows negative values"}
        if ends & marks and family.location == "logits" and (most > 1 + _GUARD).any():
            ends |= {"a step that allows values above 1"}
        if family.location == "means" or ends <= (
            {""} if family.location == "logits" else {"", "log"}
        ):
            return AS_IS
        if ends - {""} <= marks and (family.location != "logits" or ends == marks):
            return CHANCE if family.location == "logits" else POSITIVE
        raise ValueError(
            f"the decoder's output ends in {', '.join(sorted(ends - {''}))}, so it may or may not "
            f"hold {family.location}: return a torch distribution of it, as in Bernoulli(probs=...)"
        )


def _require_own_spans(spans: Array, cells: slice, classes: int) -> None:
    """Each set of classes in these cells must be just one span of any softmax that gives it."""
    sets = spans[cells].reshape(-1, classes)
    named = sets[sets[:, 0] > 0, 0]
    if np.ptp(sets, axis=1).any() or np.isin(spans, named).sum() != classes * len({*named}):
        raise ValueError(
            f"`likelihood` takes {classes} neighbouring outputs as one set of classes, but the "
            "decoder's last softmax spans others. List each span, as in [(3, 'multinomial'), "
            "(5, 'multinomial')], or move the classes last, as with .movedim(1, -1)"
        )


def _by_last_axis(tensor: Any, cells: int) -> tuple[int, int]:
    """The shape of a row's cells, by the tensor's last axis."""
    return cells // tensor.shape[-1], tensor.shape[-1]


def require_supported(values: Sequence[Value]) -> None:
    if calls := list(dict.fromkeys(call for value in values for call in value.refused)):
        raise ValueError(
            f"the module calls {'; '.join(calls)}, which vaeber does not support. Let PyTorch run "
            "the networks instead:\n"
            "    VAE.from_functions(encode, decode, likelihood=..., latent_dim=...)\n"
            "where encode(x) returns (mu, logvar) and decode(z) returns logits or means, each for "
            "a NumPy array, as in\n"
            "    decode = torch.no_grad()(lambda z: module.decoder(torch.from_numpy(z)))"
        )
