"""Write one self-contained HTML page about a model's scores on some files.

The page has the bound and its error bars, any drift from the training data, the
histogram of scores, the latents that have collapsed, and the rarest rows with
the cells that are to blame.

example:
  vaeber report model.safetensors today.csv --id serial -o report.html
"""

import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from vaeber.batch.outputs import check_output
from vaeber.batch.scores import job_requests
from vaeber.batch.scoring import Scoring
from vaeber.cli import arguments as shared
from vaeber.cli import score
from vaeber.cli.page import render
from vaeber.data import Floats
from vaeber.data.files import atomic_path
from vaeber.vae import load

_BINS, _SAMPLE, _BLOCK = 60, 100_000, 2**20


def configure(parser: ArgumentParser) -> None:
    shared.add_model(parser)
    shared.add_data(parser)
    shared.add_output(parser, "FILE.html", "the page")
    parser.add_argument("--top", type=int, default=20, metavar="K", help="list K rows (default 20)")
    shared.add_draws(parser)


def run(arguments: Namespace) -> dict[str, Any]:
    check_output(arguments.output, [arguments.model, *arguments.data], arguments.overwrite)
    model = load(arguments.model)
    requests = job_requests(model, **shared.draws(arguments))
    own = arguments.data, shared.read_options(arguments), arguments.nan_policy, arguments.top
    progress = shared.shows_progress(arguments)
    scoring = Scoring(model, requests, *own, progress=progress, **shared.picked(arguments, ""))
    with tempfile.TemporaryFile(dir=Path(arguments.output).resolve().parent) as file:
        summary = scoring.run(None, watch=lambda scores: file.write(scores.data))
        file.flush()
        histogram = _histogram(np.memmap(file, np.float64, "r"))
    result = {**summary, "histogram": histogram, "output": arguments.output}
    page = render(result, f"{arguments.model}: {model!r}", str(scoring.inputs))
    check_output(arguments.output, arguments.data, arguments.overwrite)  # it may exist by now
    with atomic_path(arguments.output) as temporary:
        temporary.write_text(page, "utf-8", "backslashreplace")
    return result


def describe(result: dict[str, Any]) -> Iterator[str]:
    return score.describe(result | {"top": []})


def _histogram(scores: Floats) -> dict[str, Any] | None:
    """Exact counts. Rows far below the bulk are counted apart, or one would flatten the rest."""
    sample = scores[:: 1 + len(scores) // _SAMPLE]
    sample = sample[np.isfinite(sample)]
    if not len(sample):
        return None
    low, high = np.quantile(sample, [0.05, 0.95])
    low, high = max(float(sample.min()), low - 3 * (high - low)), float(np.nanmax(scores))
    margin = max(0.5, 1e-9 * abs(high)) if high - low <= 1e-9 * abs(high) else 0.0
    edges = np.linspace(low - margin, high + margin, _BINS + 1)
    counts, below = np.zeros(_BINS, np.int64), 0
    for start in range(0, len(scores), _BLOCK):
        block = scores[start : start + _BLOCK]
        counts += np.histogram(block, _BINS, (edges[0], edges[-1]))[0]
        below += int(np.count_nonzero(block < edges[0]))
    return {"edges": edges, "counts": counts, "below": below}
