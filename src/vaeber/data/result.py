"""The base of every result: a read-only mapping whose keys are also attributes."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NoReturn

import numpy as np


class Result(Mapping[str, Any]):
    """Subclasses annotate their fields. The first field is the headline value, `float(result)`."""

    _shown: ClassVar[str]
    """What the repr holds, as a format of the fields."""

    def __init__(self, **fields: Any) -> None:
        object.__setattr__(self, "__dict__", fields)

    def __getitem__(self, key: str) -> Any:
        return self.__dict__[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.__dict__)

    def __len__(self) -> int:
        return len(self.__dict__)

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is read-only")

    __delattr__ = __setattr__

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._shown.format_map(self)})"

    def __float__(self) -> float:
        return float(next(iter(self.values())))

    def __eq__(self, other: object) -> bool:
        return _same(self, other) if isinstance(other, Mapping) else NotImplemented

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain numbers, strings and lists, ready for `json.dumps`."""
        return dict(plain(self))


class Mean(Result):
    """A mean over rows of an estimate from draws. Its repr can show both `{errors}`."""

    mc_error: float
    """Half the width of a 95% interval for the draws' noise. It does not cover bias."""
    standard_error: float
    """Of the mean over rows, as a sample from a larger population."""
    n: int
    n_missing: int

    def __repr__(self) -> str:
        few = " (one replicate gives no error bar)" * (self.get("replicates") == 1)
        errors = f"mc_error={self.mc_error:.3g}{few}, standard_error={self.standard_error:.3g}"
        return f"{type(self).__name__}({self._shown.format(errors=errors, **self)})"


def plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: plain(entry) for key, entry in value.items()}
    return value.tolist() if isinstance(value, (np.ndarray, np.generic)) else value


def _same(left: Any, right: Any) -> bool:
    if isinstance(left, Mapping) and isinstance(right, Mapping):
        return left.keys() == right.keys() and all(_same(left[key], right[key]) for key in left)
    floats = all(np.asarray(side).dtype.kind == "f" for side in (left, right))
    return np.array_equal(left, right, equal_nan=floats)
