"""One picture: vaeber's speed over the fastest peer's, for each headline workload."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.suite.report import Results, conditions, workloads

_AHEAD, _BEHIND, _MUTED = "#1f6fb2", "#c8552b", "#555555"


def draw(results: Results, path: Path) -> None:
    """Writes nothing if no headline workload was timed beside a peer."""
    bars = []
    for workload in workloads(results):
        entries = workload["entries"]
        rivals = [(r["seconds"], name) for name, r in entries.items() if r["role"] != "ours"]
        if workload["headline"] and rivals and "vaeber" in entries:
            seconds, rival = min(rivals)
            bars.append((workload["name"], seconds / entries["vaeber"]["seconds"], rival))
    if not bars:
        return
    names, ratios, rivals = zip(*bars, strict=True)
    figure = Figure(figsize=(8.5, 1.3 + 0.34 * len(bars)), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(names, ratios, 0.68, color=[_AHEAD if r >= 1 else _BEHIND for r in ratios])
    labels = [
        f"{ratio:.{1 + (ratio < 1.1)}f}x {rival}"
        for ratio, rival in zip(ratios, rivals, strict=True)
    ]
    axes.bar_label(drawn, labels, padding=4)
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set(xlim=(0, 1.35 * max(1, *ratios)), ylim=(len(bars) - 0.4, -0.6))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    figure.suptitle("vaeber's speed over the fastest peer (dashed line: equal)", fontweight="bold")
    figure.supxlabel("\n".join(conditions(results)), fontsize="small", color=_MUTED)
    figure.savefig(path, dpi=130)
