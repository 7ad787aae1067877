"""Train a model on the rows of some files.

With no options, the likelihood is Bernoulli if every value is 0 or 1 and else
Gaussian on standardised columns, and training stops when held-out rows stop
gaining. The model remembers a header's names, and finds its columns by them.
--scale and --binarize become part of it, so it takes raw rows everywhere.

examples:
  vaeber fit sensors.csv --id serial -o model.safetensors
  vaeber fit images-idx3-ubyte.gz --scale 255 --binarize 0.5 -o mnist.safetensors
"""

import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import vaeber
from vaeber.batch.inputs import Inputs
from vaeber.batch.outputs import check_output
from vaeber.cli import arguments as shared
from vaeber.cli.display import cautions, counted, number
from vaeber.data import Array
from vaeber.data.tables import array_table
from vaeber.model.families import FAMILIES
from vaeber.model.layers import ACTIVATIONS
from vaeber.training.rows import as_rows

_HIDDEN = "the hidden layers, or none for a linear model (default: one, 64 to 500 wide)"
# Options of `vaeber.fit`. One that is not given keeps its default there.
_OPTIONS: dict[str, dict[str, Any]] = {
    "latent_dim": {"type": int, "metavar": "M", "help": "default: half the columns, from 2 to 20"},
    "hidden": {"type": int, "nargs": "*", "metavar": "WIDTH", "help": _HIDDEN},
    "likelihood": {"choices": ("auto", *FAMILIES), "help": "default: auto"},
    "activation": {"choices": ACTIVATIONS, "metavar": "NAME", "help": ", ".join(ACTIVATIONS)},
    "preset": {"choices": ("paper",), "help": "take the defaults of Kingma and Welling (2014)"},
    "epochs": {"type": int, "metavar": "N", "help": "default: until held-out rows stop gaining"},
    "batch_size": {"type": int, "metavar": "N", "help": "rows in a minibatch (default: 100)"},
    "optimizer": {"choices": ("adam", "adagrad"), "help": "default: adam"},
    "learning_rate": {"type": float, "metavar": "RATE", "help": "default: the optimizer's own"},
    "validation": {"type": float, "metavar": "SHARE", "help": "the share of rows to hold out"},
    "seed": {"type": int, "help": "fixes the whole run (default: 0)"},
    "checkpoint": {"metavar": "FILE", "help": "keep the state of training in this file"},
    "resume": {"action": "store_true", "help": "go on from the checkpoint"},
}


def configure(parser: ArgumentParser) -> None:
    shared.add_output(parser, "MODEL", "the model's file, in the safetensors format")
    group = parser.add_argument_group("model and training")
    for name, settings in _OPTIONS.items():
        group.add_argument("--" + name.replace("_", "-"), **settings)
    shared.add_data(parser)


def run(arguments: Namespace) -> dict[str, Any]:
    check_output(arguments.output, arguments.data, arguments.overwrite)
    if arguments.checkpoint is not None:
        check_output(arguments.checkpoint, arguments.data, overwrite=True)
        if Path(arguments.checkpoint).resolve() == Path(arguments.output).resolve():
            raise ValueError("--checkpoint and --output must be different files")
    inputs = shared.open_inputs(arguments)
    given = {name: value for name in _OPTIONS if (value := getattr(arguments, name)) is not None}
    with complete_rows(inputs, Path(arguments.output).resolve().parent) as (x, missing):
        d = x.shape[1] - inputs.n_covariates
        if inputs.covariates:
            names = tuple(inputs.covariates) if inputs.names else None
            given["covariates"] = array_table(x[:, d:], "covariates", names)
        rows = as_rows(x[:, :d], f"{inputs} (less its incomplete rows)" if missing else str(inputs))
        given |= shared.picked(arguments, "") | {"progress": shared.shows_progress(arguments)}
        run = vaeber.fit(rows, input_steps=inputs.steps, feature_names=inputs.names, **given)
    check_output(arguments.output, arguments.data, arguments.overwrite)  # it may exist by now
    run.model.save(arguments.output)
    return {
        "output": arguments.output,
        "model": repr(run.model),
        "likelihood": run.likelihood,
        "feature_names": inputs.names,
        "n_features": run.model.n_features,
        "n": len(x) + missing,
        "n_missing": missing,
        **inputs.notes,
        "epoch": run.epoch,
        "stopped_by": run.stopped_by,
        "history": [record._asdict() for record in run.history],
    }


def describe(result: dict[str, Any]) -> Iterator[str]:
    names = result["feature_names"] or ()
    listed = f": {', '.join(names[:12])}{', ...' * (len(names) > 12)}" if names else ""
    rows = counted(result["n"] - result["n_missing"], "row")
    yield f"Trained on {rows} of {counted(result['n_features'], 'feature')}{listed}"
    yield from cautions(result)
    yield result["model"]
    for record in result["history"]:
        if record["epoch"] == result["epoch"]:
            yield (
                f"ELBO at epoch {record['epoch']}: {number(record['train_bound'], 6)} in training, "
                f"{number(record['validation_bound'], 6)} held out; ended by {result['stopped_by']}"
            )
    yield f"Wrote {result['output']}"


@contextmanager
def complete_rows(inputs: Inputs, folder: Path) -> Iterator[tuple[Array, int]]:
    """A memory map of the rows without missing values, and the number of other rows.

    The rows are copied to a nameless file in `folder`, which nothing can change during training.
    """
    kept = missing = 0
    binary = inputs.steps.binarize is not None and not inputs.covariates
    dtype = np.dtype(np.uint8 if binary else np.float64)
    with tempfile.TemporaryFile(dir=folder) as file:
        for block in inputs.blocks():
            if len(inputs.sources) == 1 and not binary and not kept:
                dtype = block.x.dtype
            rows = np.ascontiguousarray(block.x[np.isfinite(block.x).all(axis=1)], dtype)
            file.write(rows.ravel().data)
            kept, missing = kept + len(rows), missing + len(block.x) - len(rows)
        if not kept:
            raise ValueError(f"{inputs}: every row has a missing value; `ignore` empty columns")
        file.flush()
        yield np.memmap(file, dtype, "r", shape=(kept, len(inputs.labels))), missing
