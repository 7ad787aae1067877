"""The one way to declare a benchmark: a `Workload` of `Entry`s, with `Figure`s."""

import timeit
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

Call: TypeAlias = Callable[[], Any]
Variants: TypeAlias = Mapping[str, Call]
Facts: TypeAlias = dict[str, float]
Record: TypeAlias = dict[str, Any]
"""What is saved of a timed entry: "role", "setting", "rows", "seconds" a row, and its facts."""


class UnsupportedError(Exception):
    """A peer cannot run this workload."""


class Cost(NamedTuple):
    """The work in one row, which places an entry under the roofline."""

    flops: int
    bytes: int
    dtype: str
    threads: int | None = None


@dataclass(frozen=True)
class Entry:
    """One contender on `rows` rows.

    `prepare` gives named ways to do the work, and the fastest is timed. `judge` raises if the
    answer is wrong, and may return facts about it. A `once` entry is too slow to be repeated, and
    is judged after its timing.
    """

    name: str
    rows: int
    prepare: Callable[[], Variants]
    judge: Callable[[Any], Facts | None] | None = None
    role: str = "ours"
    needs: Sequence[str] = ()
    cost: Cost | None = None
    once: bool = False


def just(call: Call) -> Callable[[], Variants]:
    """`Entry.prepare` for work that has one form and needs no preparation."""
    return lambda: {"": call}


class Trial(NamedTuple):
    seconds: float
    answer: Any


def trial(call: Call) -> Trial:
    """The best time of a few calls after one that compiles and warms up, and that one's answer."""
    answer, seconds = call(), []
    while sum(seconds) < 0.02 and len(seconds) < 20:
        seconds.append(timeit.timeit(call, number=1))
    return Trial(min(seconds), answer)


Figure: TypeAlias = Callable[[Mapping[str, Record]], tuple[str, str | None]]
"""Gives a label and a value for the report. The value is None if an entry was not run."""


def speedup(over: str = "peer", of: str = "vaeber") -> Figure:
    """The speed of entry `of`, per row, over that of the fastest with the name or role `over`."""

    def measure(records: Mapping[str, Record]) -> tuple[str, str | None]:
        rivals = [(r["seconds"], name) for name, r in records.items() if over in (name, r["role"])]
        if not rivals or of not in records:
            return f"{of} against {over}", None
        seconds, name = min(rivals)
        rival = name if name == over else f"the fastest {over} ({name})"
        ratio = seconds / records[of]["seconds"]
        return f"{of} against {rival}", f"{ratio:,.{0 if ratio >= 100 else 2}f}x"

    return measure


def fact(key: str, form: str, of: str = "vaeber") -> Figure:
    """A number that the judge or the harness recorded for entry `of`."""

    def measure(records: Mapping[str, Record]) -> tuple[str, str | None]:
        value = records.get(of, {}).get(key)
        label = key if of == "vaeber" else f"{of}: {key}"
        return label, None if value is None else form.format(value)

    return measure


PEAK_SHARE = fact("share of FMA peak", "{:.1%}")


@dataclass(frozen=True)
class Workload:
    """A timed round lasts at least `round_seconds`. A `headline` is drawn in the plot."""

    name: str
    entries: Sequence[Entry]
    figures: Sequence[Figure] = ()
    headline: bool = False
    round_seconds: float = 0.05
