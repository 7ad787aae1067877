"""The report as HTML with inline SVG. It has no script and fetches nothing."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import numpy as np

import vaeber
from vaeber.cli.charts import Bar, bar_chart
from vaeber.cli.display import cautions, counted, number, worst_rows
from vaeber.estimate.results import ACTIVE_VARIANCE

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>vaeber report</title>
<style>
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 900px; margin: 2em auto; padding: 0 1em; }
h2 { margin: 1.8em 0 .4em; font-size: 1.2em; }
p { margin: .5em 0; overflow-wrap: anywhere; }
.note { opacity: .75; }
.caution { border-left: 4px solid #d9730d; padding-left: .7em; }
.table { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { text-align: left; vertical-align: top; padding: .3em 1em .3em 0; white-space: pre;
  border-bottom: 1px solid #8884; }
svg { width: 100%; font-size: 13px; fill: currentColor; }
svg line { stroke: #8885; }
rect { fill: #3b7dd8; }
rect.marked { fill: #d9730d; }
</style>
<h1>vaeber report</h1>"""


def render(result: Mapping[str, Any], model: str, data: str) -> str:
    """The page for the result of `vaeber report`."""
    rows = counted(result["n"], "row")
    draws = f"estimator {result['estimator']}, {result['n_samples']:,} draws, seed {result['seed']}"
    return "\n".join(
        [
            _HEAD,
            _text(f"Model: {model}"),
            _text(f"Data: {data}, {rows}"),
            *(_text(caution, "caution") for caution in cautions(result)),
            *_bound(result),
            *(_scores(result["histogram"]) if result["histogram"] else ()),
            *(_latents(result) if result["n"] > result["n_missing"] else ()),
            *(_worst(result["top"]) if result["top"] else ()),
            _text(f"vaeber {vaeber.__version__}; {draws}.", "note"),
            "</html>\n",
        ]
    )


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
        table.append(["log-likelihood (biased low)", number(result["log_likelihood"]), noise, ""])
    note = "Nats per row; higher is better. The ELBO is the reconstruction term less the KL."
    return ["<h2>The bound</h2>", _text(note, "note"), _table(table)]


def _scores(histogram: Mapping[str, Any]) -> list[str]:
    edges, below = histogram["edges"], histogram["below"]
    bars = [
        Bar(count, f"{counted(count, 'row')} from {low:.5g} to {high:.5g}")
        for count, low, high in zip(histogram["counts"].tolist(), edges, edges[1:], strict=False)
    ]
    shift = 2 if below else 0
    digits = 3 + max(0, int(math.log10(abs(edges).max() / (edges[-1] - edges[0]))))
    ticks = {float(shift + i): number(edges[i], digits) for i in range(0, len(edges), 10)}
    html = ["<h2>Scores</h2>"]
    if below:
        far = f"{counted(below, 'row')} below {edges[0]:.5g}"
        bars[:0] = [Bar(below, far, marked=True), Bar(0, "")]
        html.append(_text(f"The orange bar holds the {far}.", "note"))
    return [*html, bar_chart(bars, ticks, "ELBO of a row", "rows")]


def _latents(result: Mapping[str, Any]) -> list[str]:
    variance, kl = result["mu_variance"], result["kl_per_latent"]
    heights, label = (variance, "variance of the mean") if kl is None else (kl, "KL, nats")
    if not np.isfinite([heights, variance]).all():
        return ["<h2>Latents</h2>", _text("Rows that overflowed hide the latents' statistics.")]
    collapsed = np.flatnonzero(variance <= ACTIVE_VARIANCE).tolist()
    bars = [
        Bar(height, f"latent {j}: {height:.3g}", j in collapsed) for j, height in enumerate(heights)
    ]
    ticks = {j + 0.5: str(j) for j in range(0, len(bars), 1 + len(bars) // 25)}
    verdict = f"Collapsed, in orange: {', '.join(map(str, collapsed))}." if collapsed else ""
    note = (
        f"A latent has collapsed when the variance of its posterior mean over these rows is at "
        f"most {ACTIVE_VARIANCE}: it tells the decoder next to nothing about a row."
    )
    return [
        "<h2>Latents</h2>",
        _text(f"Active: {result['active_units']} of {len(bars)}. {verdict}"),
        _text(note, "note"),
        bar_chart(bars, ticks, "latent", label),
    ]


def _worst(top: Sequence[Mapping[str, Any]]) -> list[str]:
    note = (
        "Rows count from 0. A feature's cost is what it loses, on average over the row's "
        "posterior, against a decoder that predicts it exactly."
    )
    return ["<h2>Lowest-scoring rows</h2>", _text(note, "note"), _table(worst_rows(top, "\n"))]


def _text(text: str, kind: str = "") -> str:
    return f'<p class="{kind}">{escape(text)}</p>'


def _table(rows: Sequence[Sequence[str]]) -> str:
    lines = (
        "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
        for row, tag in zip(rows, ["th"] + ["td"] * len(rows), strict=False)
    )
    return '<div class="table"><table>\n' + "\n".join(lines) + "\n</table></div>"
