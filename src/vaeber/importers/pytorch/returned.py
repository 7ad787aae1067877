"""The tensors and distributions that a forward pass returns, and the forms of their values."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from vaeber.data import Array
from vaeber.importers.pytorch import links
from vaeber.importers.pytorch.sheet import Sheet
from vaeber.importers.pytorch.trace import Trace, leaves
from vaeber.model.families import FAMILIES, Family
from vaeber.model.functions import log_sum_exp, sigmoid
from vaeber.model.likelihood import Group


class Form(NamedTuple):
    """How a module gives one of a family's outputs."""

    link: Callable[[Sheet, Array], Array]
    ours: Callable[[Array], Array]
    theirs: Callable[[Array], Array] = np.asarray
    """The last two bring the family's output and the module's tensor to the same form."""


AS_IS = Form(lambda sheet, columns: columns, np.asarray)
POSITIVE, CHANCE = Form(links.log, np.exp), Form(links.logit, sigmoid)
_LOG_RANGE = 170  # of a float32 sigma, squared
SIGMA = Form(
    links.logvar,
    lambda logvar: logvar.clip(-_LOG_RANGE, _LOG_RANGE),
    lambda sigma: (2 * np.log(np.abs(sigma))).clip(-_LOG_RANGE, _LOG_RANGE),
)
# For each of torch's distributions, the family, and the attributes that hold its outputs.
_DISTRIBUTIONS: dict[str, tuple[str, dict[str, Form]]] = {
    "Normal": ("gaussian", {"loc": AS_IS, "scale": SIGMA}),
    "Laplace": ("laplace", {"loc": AS_IS, "scale": SIGMA}),
    "StudentT": ("student_t", {"loc": AS_IS, "scale": SIGMA, "df": POSITIVE}),
    "Poisson": ("poisson", {"rate": POSITIVE}),
    "NegativeBinomial": ("negative_binomial", {"mean": POSITIVE, "total_count": POSITIVE}),
    "Bernoulli": ("bernoulli", {}),
    "ContinuousBernoulli": ("continuous_bernoulli", {}),
    "Categorical": ("categorical", {}),
    "OneHotCategorical": ("multinomial", {}),
    "Multinomial": ("multinomial", {}),
}


class Returned(NamedTuple):
    """A tensor, or a distribution with a tensor for each of its family's outputs."""

    family: type[Family] | None
    tensors: Sequence[Any]
    forms: Sequence[Form] = ()
    foreign: Any = None
    """The object, if it has a log_prob that is not torch's own."""


def returned_values(trace: Trace, returned: Any) -> list[Returned]:
    """Call it within the trace, since a distribution computes some attributes on demand."""
    found = {id(leaf): _described(trace.torch, leaf) for leaf in leaves(returned)}
    values = [value for value in found.values() if value]
    others = [
        leaf for leaf in leaves(returned) if not found[id(leaf)] and hasattr(leaf, "log_prob")
    ]
    # Only x's size can show that the values that were read are all of the decoder's output.
    has_x = any(value.op == "x" for value in trace.sheet.values)
    settled = has_x and any(trace.is_decoded(*value.tensors) for value in values)
    for other in others:
        if not values or (not settled and any(map(trace.is_decoded, _held(other)))):
            kinds = ", ".join(_DISTRIBUTIONS)
            raise TypeError(f"it returns a {type(other).__name__}, and vaeber reads only {kinds}")
    return values


def _held(distribution: Any) -> Iterator[Any]:
    """Its attributes, and those of the distributions that it wraps."""
    for leaf in leaves(getattr(distribution, "__dict__", {})):
        yield from _held(leaf) if hasattr(leaf, "log_prob") else [leaf]


def _described(torch: Any, leaf: Any) -> Returned | None:
    if isinstance(leaf, torch.Tensor):
        return Returned(None, [leaf])
    while isinstance(leaf, torch.distributions.Independent):
        leaf = leaf.base_dist
    names = [kind.__name__ for kind in type(leaf).__mro__ if kind.__module__.startswith("torch.")]
    if hasattr(leaf, "mu") and hasattr(leaf, "theta"):  # as scvi-tools names them
        inflated = hasattr(leaf, "zi_logits")
        name, forms = "zinb" if inflated else "negative_binomial", {"mu": POSITIVE}
        forms |= {"zi_logits": AS_IS, "theta": POSITIVE} if inflated else {"theta": POSITIVE}
    elif known := [name for name in names if name in _DISTRIBUTIONS]:
        name, forms = _DISTRIBUTIONS[known[0]]
    else:
        return None
    foreign = (
        leaf
        if not type(leaf).__module__.startswith("torch.") and hasattr(leaf, "log_prob")
        else None
    )
    unread = [
        key for key, value in vars(leaf).items() if torch.is_tensor(value) and key not in forms
    ]
    if unread and not hasattr(leaf, "log_prob"):
        raise TypeError(f"it returns an object with mu and theta, but also {', '.join(unread)}")
    if not forms:
        leaf = getattr(leaf, "_categorical", leaf)
        given = leaf._param is vars(leaf).get("probs")  # the other is computed on demand
        chance = CHANCE if FAMILIES[name].location == "logits" else POSITIVE
        forms = {"_param": chance if given else AS_IS}
    tensors = torch.broadcast_tensors(*(torch.as_tensor(getattr(leaf, key)) for key in forms))
    return Returned(FAMILIES[name], tensors, list(forms.values()), foreign)


def normalised(group: Group, form: Form, numbers: Array) -> Array:
    """A module's first output as the family has it, where that passes through a log-softmax."""
    if group.family.location != "log-probabilities":
        return numbers
    each = numbers.reshape(len(numbers), -1, group.given.get("classes") or numbers.shape[1])
    if form is AS_IS:
        return np.asarray(each - log_sum_exp(each)[..., None]).reshape(numbers.shape)
    return np.asarray(each / each.sum(axis=-1, keepdims=True)).reshape(numbers.shape)
