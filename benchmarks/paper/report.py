"""Draws the figures, and tabulates our results beside the paper's at equal rows seen."""

import csv
import re
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

from benchmarks.paper.experiments import FIGURE_2, FIGURE_3, Experiment, Study, experiments
from vaeber import plots

Curves = dict[tuple[str, str, str], np.ndarray]
"""Rows seen and nats, by panel, method and split."""

_METHODS = {"aevb": ("AEVB", "C3"), "wake-sleep": ("Wake-sleep", "C2"), "mcem": ("MCEM", "C0")}
_TABLE = re.compile(r"^\| Figure \d \|.*\n(?:\|.*\n)+", re.MULTILINE)
_SPLITS = {"train": "-", "test": "--"}
_DATASETS = {"mnist": "MNIST", "frey": "Frey Face"}


def write(study: Study) -> None:
    published = _published(study.data / "paper_curves.csv")
    _save(_figure_2(study, published), study.out / "paper_figure2.png")
    _save(_figure_3(study, published), study.out / "paper_figure3.png")
    _save(_figure_4(study), study.out / "paper_figure4.png", colours=16)
    _save(_figure_5(study), study.out / "paper_figure5.png", colours=16)
    (study.out / "tables.md").write_text("\n".join(_table(study, published, n) for n in (2, 3)))


def publish(study: Study, docs: Path) -> None:
    """Copies the written figures into the manual, and replaces the tables of its page."""
    for picture in study.out.glob("paper_figure*.png"):
        shutil.copy(picture, docs / "images")
    tables = iter(_TABLE.findall((study.out / "tables.md").read_text()))
    page = docs / "paper.md"
    page.write_text(_TABLE.sub(lambda _: next(tables), page.read_text()))


def _published(path: Path) -> Curves:
    """The paper's curves, if the data folder has them."""
    points = defaultdict(list)
    for row in csv.DictReader(path.read_text().splitlines() if path.exists() else []):
        key = row["panel"], row["method"], row["split"]
        points[key].append((float(row["samples"]), float(row["nats"])))
    return {key: np.array(sorted(curve)).T for key, curve in points.items()}


def _title(run: Experiment) -> str:
    if run.figure == 3:
        return f"N = {run.n_train:,}"
    return f"{_DATASETS[run.dataset]}, {run.latents} latents"


def _panel(ax: Axes, study: Study, published: Curves, panel: str) -> None:
    for run in (run for run in experiments() if run.panel == panel):
        colour, points = _METHODS[run.method][1], study.best(run)[1]
        for split, style in _SPLITS.items():
            ours = [[point[key] for point in points] for key in ("rows", split)]
            ax.plot(*ours, style, color=colour, marker=".")
            if (theirs := published.get((panel, run.method, split))) is not None:
                ax.plot(*theirs, style, color=colour, alpha=0.3, linewidth=2.5, zorder=1)
        ax.set(title=_title(run), xscale="log", xlabel="training rows seen")
    ax.grid(alpha=0.25)


def _legend(methods: list[str], published: Curves) -> list[Line2D]:
    lines = [Line2D([], [], color=_METHODS[key][1], label=_METHODS[key][0]) for key in methods]
    lines += [Line2D([], [], color="k", linestyle=s, label=split) for split, s in _SPLITS.items()]
    if published:
        lines.append(Line2D([], [], color="k", marker=".", label="vaeber"))
        lines.append(Line2D([], [], color="k", alpha=0.3, linewidth=2.5, label="the paper"))
    return lines


def _figure_2(study: Study, published: Curves) -> Figure:
    figure = Figure((13, 6), layout="constrained")
    grid = figure.subplots(2, 5, sharey="row")
    limits = {"mnist": (-160, -95), "frey": (400, 1600)}
    for axes, (dataset, sizes) in zip(grid, FIGURE_2.items(), strict=True):
        for ax, m in zip(axes, sizes, strict=False):
            _panel(ax, study, published, f"{dataset}_z{m}")
            ax.set(xlim=(5e4, 1e8))
        axes[0].set(ylabel="ELBO (nats per row)", ylim=limits[dataset])
    grid[1, 4].set_axis_off()
    grid[1, 4].legend(handles=_legend(["aevb", "wake-sleep"], published), loc="center")
    return figure


def _figure_3(study: Study, published: Curves) -> Figure:
    figure = Figure((10, 4), layout="constrained")
    for ax, n, top in zip(figure.subplots(1, 2), FIGURE_3, (-100, -120), strict=True):
        _panel(ax, study, published, f"n{n}")
        ax.set(xlim=(5e4, 1e8), ylim=(-175, top), ylabel="log p(x) (nats per row)")
    figure.legend(handles=_legend(list(_METHODS), published), loc="outside right center")
    return figure


def _aevb(panel: str) -> Experiment:
    return next(run for run in experiments() if (run.panel, run.method) == (panel, "aevb"))


def _figure_4(study: Study) -> Figure:
    figure = Figure((11, 6.2), layout="constrained")
    axes = figure.subplots(1, 2, width_ratios=(20, 28))
    for ax, panel, n, width in zip(axes, ("frey_z2", "mnist_z2"), (10, 20), (20, 28), strict=True):
        plots.manifold(study.model(_aevb(panel)), n, shape=(28, width), ax=ax)
        ax.set_title(_title(_aevb(panel)))
    return figure


def _figure_5(study: Study) -> Figure:
    figure = Figure((12, 3.3), layout="constrained")
    for ax, m in zip(figure.subplots(1, 4), (2, 5, 10, 20), strict=True):
        plots.samples(study.model(_aevb(f"mnist_z{m}")), ax=ax)
        ax.set_title(f"{m} latents")
    return figure


def _save(figure: Figure, path: Path, colours: int = 64) -> None:
    """With a small palette, which makes the file several times smaller."""
    figure.savefig(path, dpi=90)
    with Image.open(path) as image:
        small = image.convert("RGB").quantize(colours, Image.Quantize.MAXCOVERAGE)
    small.save(path, optimize=True)


def _table(study: Study, published: Curves, figure: int) -> str:
    lines = [
        f"| Figure {figure} | Method | Step | Rows seen | Ours, train / test | The paper's |",
        "|---|---|---|---|---|---|",
    ]
    runs = [run for run in experiments() if run.figure == figure]
    for run in sorted(runs, key=lambda r: (r.dataset == "frey", r.latents, r.n_train, r.method)):
        rate, (*_, last) = study.best(run)
        ours = [last[split] for split in _SPLITS]
        curves = [published.get((run.panel, run.method, split)) for split in _SPLITS]
        theirs = [np.interp(last["rows"], *c, np.nan, np.nan) for c in curves if c is not None]
        cells = [_title(run), _METHODS[run.method][0], rate, f"{last['rows']:,}"]
        cells += [_pair(values, run.dataset) for values in (ours, theirs)]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines) + "\n"


def _pair(values: list[float], dataset: str) -> str:
    digits = int(dataset == "mnist")
    return " / ".join("none" if np.isnan(v) else f"{v:.{digits}f}" for v in values) or "none"
