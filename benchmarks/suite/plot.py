"""One picture: speed over the fastest peer's at equal work, and the ELBO's error against time."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.suite.report import Results, conditions, workloads

_AHEAD, _BEHIND, _MUTED = "#1f6fb2", "#c8552b", "#555555"


def draw(results: Results, path: Path) -> None:
    """Writes nothing if no headline workload was timed beside a peer."""
    bars = []
    for workload in workloads(results):
        entries = workload["entries"]
        rivals = [(r["seconds"], name) for name, r in entries.items() if r["role"] == "peer"]
        if workload["headline"] and rivals and "vaeber" in entries:
            seconds, rival = min(rivals)
            bars.append((workload["name"], seconds / entries["vaeber"]["seconds"], rival))
    if not bars:
        return
    curves = results["curve"]["workloads"] if "curve" in results else []
    height = max(4, 1.3 + 0.28 * len(bars))
    figure = Figure(figsize=(7.5 + 4 * len(curves), height), layout="constrained")
    panels = figure.subplots(1, 1 + len(curves), squeeze=False)[0]
    _speeds(panels[0], *zip(*bars, strict=True))
    for axes, workload in zip(panels[1:], curves, strict=True):
        _errors(axes, workload["entries"])
    figure.supxlabel("\n".join(conditions(results)), fontsize="small", color=_MUTED)
    figure.savefig(path, dpi=130)


def _speeds(axes: Any, names: Any, ratios: Any, rivals: Any) -> None:
    drawn = axes.barh(names, ratios, 0.68, color=[_AHEAD if r >= 1 else _BEHIND for r in ratios])
    labels = [
        f"{ratio:.{1 + (ratio < 1.1)}f}x {rival}"
        for ratio, rival in zip(ratios, rivals, strict=True)
    ]
    axes.bar_label(drawn, labels, padding=4, fontsize="small")
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set(xlim=(0, 1.55 * max(1, *ratios)), ylim=(len(names) - 0.4, -0.6))
    axes.set_title("Speed over the fastest peer, at equal work", fontweight="bold")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)


def _errors(axes: Any, entries: dict[str, Any]) -> None:
    lines = defaultdict(list)
    for name, record in entries.items():
        lines[name.partition(":")[0]].append((record["seconds"] * 1e3, record["RMS error"]))
    for (name, points), color in zip(lines.items(), (_AHEAD, _BEHIND, _MUTED), strict=False):
        axes.loglog(*zip(*points, strict=True), "o-", color=color, label=name)
    axes.set(xlabel="milliseconds a row", ylabel="RMS error of a row's ELBO, nats")
    axes.set_title("Error against time, MNIST", fontweight="bold")
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
