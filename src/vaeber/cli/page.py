"""The report as HTML with inline SVG. It has no script and fetches nothing."""

from collections.abc import Callable, Mapping, Sequence
from html import escape
from importlib.util import find_spec
from io import StringIO
from typing import Any

import numpy as np

import vaeber
from vaeber import plots
from vaeber.cli.display import cautions, counted, number, proposal_note, rarity, worst_rows
from vaeber.estimate.results import ACTIVE_VARIANCE

_NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>vaeber report</title>
<style>
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1000px; margin: 2em auto; padding: 0 1em; }
h2 { margin: 1.8em 0 .4em; font-size: 1.2em; }
p { margin: .5em 0; overflow-wrap: anywhere; }
.note { opacity: .75; }
.caution { border-left: 4px solid #d9730d; padding-left: .7em; }
.table { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { text-align: left; vertical-align: top; padding: .3em 1em .3em 0; white-space: pre;
  border-bottom: 1px solid #8884; }
td:last-child { white-space: pre-wrap; min-width: 14em; }
svg { max-width: 100%; height: auto; }
</style>
<h1>vaeber report</h1>"""


def render(result: Mapping[str, Any], model: str, data: str) -> str:
    """The page for the result of `vaeber report`."""
    rows = counted(result["n"], "row")
    draws = "estimator {estimator}, {n_samples:,} passes of {noise} noise, seed {seed}".format(
        **result
    )
    parts = [
        _HEAD,
        _text(f"Model: {model}"),
        _text(f"Data: {data}, {rows}"),
        _text(rarity(result)) if "rare_share" in result else "",
        *(_text(caution, "caution") for caution in cautions(result)),
        *(_worst(result["top"]) if result["top"] else ()),
        *_bound(result),
        *(_scores(result["histogram"], result["n_marginalized"]) if result["histogram"] else ()),
        *(_latents(result) if result["n"] > result["n_missing"] else ()),
        _text(f"vaeber {vaeber.__version__}; {draws}.", "note"),
    ]
    return "\n".join(parts) + "\n</html>\n"


def _bound(result: Mapping[str, Any]) -> list[str]:
    noise, spread = (f"± {number(result[key], 2)}" for key in ("mc_error", "standard_error"))
    table = [
        ["", "mean", "noise of the draws (95%)", "standard error over rows"],
        ["ELBO", number(result["elbo"]), noise, spread],
        ["reconstruction", number(result["recon"]), "", ""],
        ["KL", number(result["kl"]), "", ""],
    ]
    if "log_likelihood" in result:
        noise = f"± {number(result['log_likelihood_mc_error'], 2)}"
        label = f"log-likelihood ({proposal_note(result)})"
        table.append([label, number(result["log_likelihood"]), noise, ""])
    note = "Nats per row; higher is better. The ELBO is the reconstruction term less the KL."
    return ["<h2>The bound</h2>", _text(note, "note"), _table(table)]


def _scores(histogram: Mapping[str, Any], gaps: int) -> list[str]:
    edges, below = histogram["edges"], histogram["below"]
    far = _text(f"Left out of the chart: {counted(below, 'row')} below {edges[0]:.5g}.", "caution")
    chart = _chart(plots.histogram, edges, histogram["counts"])
    note = _text("Here, and in the order of rows, each gap holds a draw from the model.", "note")
    return ["<h2>Scores</h2>", far if below else "", note if gaps else "", chart]


def _latents(result: Mapping[str, Any]) -> list[str]:
    variance, kl = result["mu_variance"], result["kl_per_latent"]
    heights, label = (variance, "variance of the mean") if kl is None else (kl, "KL (nats per row)")
    if not np.isfinite([heights, variance]).all():
        return ["<h2>Latents</h2>", _text("Rows that overflowed hide the latents' statistics.")]
    collapsed = ", ".join(map(str, np.flatnonzero(variance <= ACTIVE_VARIANCE))) or "none"
    note = (
        f"A latent has collapsed when the variance of its posterior mean over these rows is at "
        f"most {ACTIVE_VARIANCE}: it tells the decoder next to nothing about a row."
    )
    counts = _text(f"Active: {result['active_units']} of {len(heights)}. Collapsed: {collapsed}.")
    chart = _chart(plots.latent_bars, heights, variance, label)
    return ["<h2>Latents</h2>", counts, _text(note, "note"), chart]


def _chart(draw: Callable[..., Any], *values: Any) -> str:
    if find_spec("matplotlib") is None:
        return _text("This chart needs vaeber's 'plot' extra.", "note")
    draw(*values, None).savefig(svg := StringIO(), format="svg", metadata=_NO_METADATA)
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def _worst(top: Sequence[Mapping[str, Any]]) -> list[str]:
    note = (
        "Rows count from 0. A feature's cost is what its row would gain if it held the value that "
        "the other cells lead the model to expect."
    )
    return ["<h2>Rarest rows</h2>", _text(note, "note"), _table(worst_rows(top, "\n"))]


def _text(text: str, kind: str = "") -> str:
    return f'<p class="{kind}">{escape(text)}</p>'


def _table(rows: Sequence[Sequence[str]]) -> str:
    lines = (
        "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
        for row, tag in zip(rows, ["th"] + ["td"] * len(rows), strict=False)
    )
    return '<div class="table"><table>\n' + "\n".join(lines) + "\n</table></div>"
