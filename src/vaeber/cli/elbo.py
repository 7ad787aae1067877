"""Evaluate the ELBO under a linear Gaussian decoder: the Vaeber call.

Without --encoder and --decoder the weights are fixed and untrained. elbo is an
estimate from draws, elbo_analytic is the exact bound, and mc_error is their gap.

example:
  vaeber elbo rows.csv --latent-dim 4 --n-samples 4096
"""

import zipfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np

from vaeber.cli import arguments as shared
from vaeber.cli.display import aligned, cautions, counted, number
from vaeber.data import Array
from vaeber.linear.bound import Vaeber


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--encoder", metavar="FILE.npz", help="arrays mu and logvar, each n x m")
    add("--decoder", metavar="FILE.npz", help="arrays W (m x d) and b (d)")
    add("--latent-dim", type=int, default=2, metavar="M", help="default: 2")
    add("--n-samples", type=int, default=64, metavar="L", help="draws (default: 64)")
    add("--decoder-scale", type=float, default=1.0, metavar="S", help="its sigma (default: 1)")
    add("--skip", type=int, default=0, metavar="T", help="where the stream starts (default: 0)")
    text = "sobol (the default) converges; interleaved gives the numbers of morie and rmorie"
    add("--stream", choices=("sobol", "interleaved"), default="sobol", help=text)
    add("--check", action="store_true", help="recompute some rows on the Python backend")
    add("--per-point", action="store_true", help="with --json, add each row's values")
    shared.add_data(parser)


def run(arguments: Namespace) -> dict[str, Any]:
    if arguments.covariates:
        raise ValueError("a linear model takes no `covariates`")
    arguments.nan_policy = arguments.nan_policy or "omit"
    inputs = shared.open_inputs(arguments)
    options = "latent_dim n_samples decoder_scale skip stream nan_policy check"
    weights = _arrays(arguments.encoder), _arrays(arguments.decoder)
    result = Vaeber(shared.chunks(inputs, arguments), *weights, **shared.picked(arguments, options))
    return {
        **{key: v for key, v in result.items() if arguments.per_point or not np.ndim(v)},
        "untrained": [part for part in ("encoder", "decoder") if getattr(arguments, part) is None],
        "n_missing": int(np.isnan(result.kl_per_point).sum()),
        **inputs.notes,
    }


def describe(result: dict[str, Any]) -> Iterator[str]:
    rows = counted(result["n"] - result["n_missing"], "row")
    yield f"Means over {rows} of {counted(result['d'], 'feature')}, in nats:"
    remarks = {
        "elbo": f"estimated from {counted(result['n_samples'], 'draw')}",
        "elbo_analytic": "exact",
        "mc_error": "their gap",
        "recon": "",
        "kl": "",
    }
    yield from aligned([[name, number(result[name]), text] for name, text in remarks.items()])
    yield from cautions(result)
    if parts := result["untrained"]:
        flags = " and ".join(f"--{part}" for part in parts)
        yield f"The {' and the '.join(parts)} had default weights, which are untrained."
        yield f"To learn how well a model fits these rows, pass {flags}, or use vaeber fit."


def _arrays(path: str | None) -> dict[str, Array] | None:
    if path is None:
        return None
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            return dict(arrays)
    except (ValueError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not an .npz file of plain arrays ({error})") from None
