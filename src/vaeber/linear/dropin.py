"""`vae_elbo`: `Vaeber` with the plain floats and lists that callers of morie expect."""

import gc
import operator
from collections.abc import Callable
from numbers import Real
from typing import Any

from vaeber.data import BackendName, NanPolicy, Stream
from vaeber.linear.bound import Vaeber

_ARRAYS = ("mu", "logvar", "elbo_per_point", "kl_per_point", "recon_per_point")


def _as_number(operation: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        numbers = [float(each) if isinstance(each, ElboDict) else each for each in operands]
        return operation(*numbers[:: -1 if reflected else 1])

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

    __repr__ = summary

    def __eq__(self, other: object) -> bool:
        return float(self) == other if isinstance(other, Real) else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __float__(self) -> float:
        return float(self["elbo"])

    def __format__(self, spec: str) -> str:
        return format(float(self), spec) if spec else str(self)

    __int__, __round__, __abs__ = _as_number(int), _as_number(round), _as_number(abs)
    __pos__, __neg__ = _as_number(operator.pos), _as_number(operator.neg)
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
    result = Vaeber(
        x, encoder, decoder, latent_dim, n_samples, decoder_scale, skip,
        stream=stream, nan_policy=nan_policy, backend=backend, n_threads=n_threads, check=check,
    )  # fmt: skip
    fields = ElboDict(vars(result))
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
