"""`vae_elbo`: `Vaeber` with the plain floats and lists that callers of morie expect."""

import gc
import operator
from collections.abc import Callable
from numbers import Real
from typing import Any

from vaeber.data.types import BackendName, NanPolicy, Stream
from vaeber.linear.bound import Vaeber

_ARRAYS = ("mu", "logvar", "elbo_per_point", "kl_per_point", "recon_per_point")
_Method = Callable[["ElboDict", Any], Any]


def _as_number(operation: Callable[[Any, Any], Any], reflected: bool = False) -> _Method:
    def method(self: "ElboDict", other: Any) -> Any:
        operand = float(other) if isinstance(other, ElboDict) else other
        return operation(operand, float(self)) if reflected else operation(float(self), operand)

    return method


class ElboDict(dict[str, Any]):
    """The fields of `VaeberResult` in a dict, which acts as its ELBO in arithmetic and ordering."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def to_dict(self) -> dict[str, Any]:
        return dict(self)

    def summary(self) -> str:
        """The scalar fields, one a line."""
        return "\n".join(f"{key:<15} {value}" for key, value in self.items() if key not in _ARRAYS)

    def __repr__(self) -> str:
        return self.summary()

    def __eq__(self, other: object) -> bool:
        return float(self) == other if isinstance(other, Real) else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __int__(self) -> int:
        return int(float(self))

    def __float__(self) -> float:
        return float(self["elbo"])

    def __format__(self, spec: str) -> str:
        return format(float(self), spec) if spec else str(self)

    def __round__(self, digits: int | None = None) -> float:
        return round(float(self), digits)

    def __abs__(self) -> float:
        return abs(float(self))

    def __pos__(self) -> float:
        return float(self)

    def __neg__(self) -> float:
        return -float(self)

    __add__, __radd__ = _as_number(operator.add), _as_number(operator.add, reflected=True)
    __sub__, __rsub__ = _as_number(operator.sub), _as_number(operator.sub, reflected=True)
    __mul__, __rmul__ = _as_number(operator.mul), _as_number(operator.mul, reflected=True)
    __truediv__ = _as_number(operator.truediv)
    __rtruediv__ = _as_number(operator.truediv, reflected=True)
    __lt__, __le__ = _as_number(operator.lt), _as_number(operator.le)
    __gt__, __ge__ = _as_number(operator.gt), _as_number(operator.ge)


def vae_elbo(
    x: Any,
    encoder: Any = None,
    decoder: Any = None,
    latent_dim: int = 2,
    n_samples: int = 64,
    decoder_scale: float = 1,
    skip: int = 0,
    *,
    stream: Stream = "sobol",
    nan_policy: NanPolicy = "propagate",
    backend: BackendName = "auto",
    n_threads: int | None = None,
    check: bool = False,
) -> ElboDict:
    """`Vaeber`, as a dict of floats and lists. `stream="interleaved"` gives morie's numbers."""
    fields = ElboDict(vars(Vaeber(**locals())))
    # Millions of new lists hold no cycles, but would set off collections that triple the time.
    collecting = gc.isenabled()
    try:
        if collecting:
            gc.disable()
        for key in _ARRAYS:
            fields[key] = fields[key].tolist()
    finally:
        if collecting:
            gc.enable()
    return fields
