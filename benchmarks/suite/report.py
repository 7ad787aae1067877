"""Merges the groups in an output folder, and writes them as Markdown."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from benchmarks.groups import GROUPS
from benchmarks.suite.workload import Record

Results: TypeAlias = dict[str, Any]
"""By group: its "machine", "inputs", "gate" and "workloads"."""

_COLUMNS = (
    "role",
    "setting",
    "rows",
    "seconds",
    "GFLOP/s",
    "share of FMA peak",
    "share of roofline",
)


def merge(folder: Path) -> Results:
    files = {name: folder / f"{name}.json" for name in GROUPS}
    return {name: json.loads(f.read_text())["run"] for name, f in files.items() if f.exists()}


def conditions(results: Results) -> list[str]:
    """The machine, and whatever makes these figures unlike those of a full run on real inputs."""
    lines = []
    for run in results.values():
        machine, inputs = run["machine"], run["inputs"]
        lines.append(
            f"{machine['cpu']}, {machine['threads']} threads, {machine['instruction_set']}"
        )
        lines += ["Synthetic rows in place of MNIST and Frey Face"] * (not inputs["data"])
        lines += ["Random weights in place of trained models"] * (not inputs["models"])
        lines += ["Quick run: a tenth of the work"] * inputs["quick"]
    return list(dict.fromkeys(lines))


def summary(results: Results) -> str:
    """The machine, the gate, and the main figures."""
    last = max(results.values(), key=lambda run: run["started"])
    machine = last["machine"]
    rows = [
        (workload["name"], label, value or "not measured")
        for workload in workloads(results)
        for label, value in workload.get("figures", ())
    ]
    absent = {
        f"{name} ({reason})"
        for workload in workloads(results)
        for name, reason in workload["absent"].items()
    }
    parts = [
        "# Benchmarks",
        " ".join(f"{line}." for line in conditions(results)),
        ", ".join(f"{name} {version}" for name, version in machine["versions"].items()) + ".",
        "## Machine",
        _table(
            ("FMA peak, GFLOP/s", "float32", "float64"),
            (
                (level, *(f"{flops / 1e9:,.0f}" for flops in peaks.values()))
                for level, peaks in machine["peak"].items()
            ),
        ),
        f"Reads from memory: {machine['bandwidth'] / 1e9:.0f} GB/s.",
        "## Correctness",
        "The native and the Python backend agree, and so does each timed peer.",
        gate_table(last["gate"]) if last["gate"] else "No golden values were given.",
        "## Results",
        _table(("Work", "Measure", "Result"), rows),
        f"Not timed: {'; '.join(sorted(absent))}." if absent else "",
        "## Roofline",
        _table(("Work", "vaeber, µs a row", *_COLUMNS[4:]), _roofline_rows(results)),
    ]
    return "\n\n".join(filter(None, parts))


def gate_table(checks: list[Record]) -> str:
    rows = ((c["model"], c["check"], f"{c['error']:.2g}", f"{c['limit']:g}") for c in checks)
    return _table(("Model", "Against the golden values", "Error", "Limit"), rows)


def details(results: Results) -> str:
    """Every timing, sweeps included."""
    header = ("Work", "Entry", "Rows", "µs a row", "Share of roofline", "Notes")
    parts = ["## All timings"]
    for group, run in results.items():
        rows = (
            (
                workload["name"],
                name,
                f"{record['rows']:,}",
                _microseconds(record),
                f"{record['share of roofline']:.0%}" if "share of roofline" in record else "",
                _notes(record),
            )
            for workload in run["workloads"]
            for name, record in workload["entries"].items()
        )
        parts += [f"### {GROUPS[group].title}", _table(header, rows)]
    return "\n\n".join(parts)


def comparison(results: Results, saved: Results) -> str:
    """vaeber's entries that both runs timed."""
    before = {(work, name): record for work, name, record in _ours(saved)}
    rows = []
    for work, name, now in _ours(results):
        if then := before.get((work, name)):
            gain = then["seconds"] / now["seconds"]
            rows.append((work, name, *map(_microseconds, (then, now)), f"{gain:.2f}x"))
    table = _table(("Work", "Entry", "Saved, µs a row", "Now", "Speed"), rows)
    return f"## Against the saved run\n\nSaved: {'. '.join(conditions(saved))}.\n\n{table}"


def workloads(results: Results) -> Iterator[dict[str, Any]]:
    return (workload for run in results.values() for workload in run["workloads"])


def _ours(results: Results) -> Iterator[tuple[str, str, Record]]:
    for workload in workloads(results):
        for name, record in workload["entries"].items():
            if record["role"] == "ours":
                yield workload["name"], name, record


def _roofline_rows(results: Results) -> Iterator[tuple[str, ...]]:
    for work, name, record in _ours(results):
        if name == "vaeber" and "GFLOP/s" in record:
            shares = (f"{record[key]:.0%}" for key in _COLUMNS[5:])
            yield work, _microseconds(record), f"{record['GFLOP/s']:,.1f}", *shares


def _microseconds(record: Record) -> str:
    value = record["seconds"] * 1e6
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _notes(record: Record) -> str:
    facts = (f"{key} {value:.4g}" for key, value in record.items() if key not in _COLUMNS)
    return "; ".join(filter(None, (record["setting"], *facts)))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
