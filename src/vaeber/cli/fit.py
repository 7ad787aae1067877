"""Train a model on the rows of some files.

With no options, each column of a table gets a family that suits it, ids, times
and free text are set aside, and rows train on the cells that they have. An array
or an image is Bernoulli if every value is 0 or 1, and else Gaussian. Training
stops when held-out rows stop gaining. The model finds its columns by name.
--scale and --binarize become part of it, so it takes raw rows everywhere.

examples:
  vaeber fit sensors.csv --id serial -o model.safetensors
  vaeber fit orders.csv --likelihood zip=categorical -o model.safetensors
  vaeber fit images-idx3-ubyte.gz --scale 255 --binarize 0.5 -o mnist.safetensors
"""

import warnings
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import vaeber
from vaeber.batch.outputs import check_output
from vaeber.batch.spool import usable_rows
from vaeber.cli import arguments as shared
from vaeber.cli.display import aligned, cautions, counted, number
from vaeber.data.formats.source import place_name
from vaeber.data.schema import Schema
from vaeber.data.tables import array_table
from vaeber.model.families import FAMILIES
from vaeber.model.layers import ACTIVATIONS
from vaeber.training.choices import OVERRIDES
from vaeber.training.rows import as_rows
from vaeber.training.start import chooses_families
from vaeber.training.survey import LeftOutWarning, coding_for


def _family(text: str) -> tuple[str, str]:
    column, _, name = text.rpartition("=")
    if name not in (OVERRIDES if column else ("auto", *FAMILIES)):
        raise ArgumentTypeError(f"invalid choice: {name!r}")
    return column, name


_LISTED = 40
_FAMILY = f"for all columns, or repeatably for one: {', '.join(OVERRIDES)} (default: auto)"
_HIDDEN = "the hidden layers, or none for a linear model (default: one, 64 to 500 wide)"
# Options of `vaeber.fit`. One that is not given keeps its default there.
_OPTIONS: dict[str, dict[str, Any]] = {
    "latent_dim": {"type": int, "metavar": "M", "help": "default: half the columns, from 2 to 20"},
    "hidden": {"type": int, "nargs": "*", "metavar": "WIDTH", "help": _HIDDEN},
    "likelihood": {
        "action": "append",
        "type": _family,
        "metavar": "[COLUMN=]NAME",
        "help": _FAMILY,
    },
    "activation": {"choices": ACTIVATIONS, "metavar": "NAME", "help": ", ".join(ACTIVATIONS)},
    "preset": {"choices": ("paper",), "help": "take the defaults of Kingma and Welling (2014)"},
    "keep_wild": {"action": "store_true", "help": "learn even far-out values, such as -9999"},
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
    given = {name: value for name in _OPTIONS if (value := getattr(arguments, name)) is not None}
    families = dict(given.get("likelihood", {"": "auto"}))
    if (alike := families.pop("", "auto")) != "auto" and families:
        raise ValueError("--likelihood names a family for all columns, or for some, but not both")
    given |= {"likelihood": families or alike, "input_steps": shared.read_options(arguments).steps}
    coding = coding_for(given["likelihood"]) if chooses_families(given) else None
    inputs, folder = (
        shared.open_inputs(arguments, None, coding),
        Path(arguments.output).resolve().parent,
    )
    with usable_rows(inputs, folder, arguments.nan_policy != "omit") as (x, missing):
        d = x.shape[1] - inputs.n_covariates
        if inputs.covariates:
            names = tuple(inputs.covariates) if inputs.names else None
            given["covariates"] = array_table(x[:, d:], "covariates", names)
        rows = as_rows(x[:, :d], f"{inputs} (less its incomplete rows)" if missing else str(inputs))
        given |= shared.picked(arguments, "") | {"progress": shared.shows_progress(arguments)}
        rows = replace(rows, coding=coding if coding and coding.settled else None)
        with warnings.catch_warnings(action="ignore", category=LeftOutWarning):  # it is printed
            run = vaeber.fit(rows, feature_names=inputs.names, **given)
    check_output(arguments.output, arguments.data, arguments.overwrite)  # it may exist by now
    run.model.save(arguments.output)
    schema = run.model.schema or Schema((), {})
    return {
        "output": arguments.output,
        "model": repr(run.model),
        "likelihood": run.likelihood,
        "feature_names": run.model.feature_names,
        "columns": [column._asdict() for column in schema.columns],
        "set_aside": schema.set_aside,
        "left_out": run.left_out,
        "takes_gaps": run.model.takes_gaps,
        "n_held_out": run.model.held_out.n if run.model.held_out else 0,
        "n_features": run.model.n_features,
        "n": len(x) + missing,
        "n_missing": missing,
        **inputs.notes,
        "epoch": run.epoch,
        "stopped_by": run.stopped_by,
        "history": [record._asdict() for record in run.history],
    }


def describe(result: dict[str, Any]) -> Iterator[str]:
    names = () if result["columns"] else result["feature_names"] or ()
    rows = counted(result["n"] - result["n_missing"], "row")
    features = counted(result["n_features"], "feature")
    yield f"Trained on {rows} of {features}{': ' * bool(names)}{_listed(names)}"
    yield from aligned([[kind, _listed(own)] for kind, own in _choices(result).items() if own])
    yield from cautions(result)
    yield result["model"]
    for record in result["history"]:
        if record["epoch"] == result["epoch"]:
            yield (
                f"ELBO at epoch {record['epoch']}: {number(record['train_bound'], 6)} in training, "
                f"{number(record['validation_bound'], 6)} held out; ended by {result['stopped_by']}"
            )
    if not result["n_held_out"]:
        yield "No rows were held out, so there are no p-values: for those, pass --validation 0.1."
    yield f"Wrote {result['output']}"


def _choices(result: dict[str, Any]) -> dict[str, list[str]]:
    table = defaultdict(list)
    for column in result["columns"]:
        levels = f" ({len(column['levels'])})" * bool(column["levels"])
        table[column["family"]].append(column["name"] + levels)
    table["set aside"] = [f"{name} ({why})" for name, why in result["set_aside"].items()]
    wild = ((place_name(k) if isinstance(k, int) else k, n) for k, n in result["left_out"].items())
    table["left out as wild"] = [f"{counted(count, 'value')} of {name}" for name, count in wild]
    return table


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_LISTED]) + f", and {len(names) - _LISTED:,} more" * (
        len(names) > _LISTED
    )
