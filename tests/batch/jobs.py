"""What the tests of batch jobs share."""

import csv

import numpy as np
import pytest
from builders import random_model

from vaeber.batch import ReadOptions
from vaeber.batch.inputs import Inputs
from vaeber.cli.display import with_flags

NAMES = ("height", "weight", "age")


def small_model(names=NAMES, likelihood="fixed", **options):
    return random_model(3, likelihood=likelihood, dtype=np.float32, feature_names=names, **options)


def read(path, model=None, **options):
    """All rows of some files. An error has the command's flags."""
    try:
        blocks = list(Inputs(path, ReadOptions(**options), model).blocks())
    except ValueError as error:
        raise ValueError(with_flags(str(error))) from None
    return np.concatenate([block.x for block in blocks])


def write_csv(path, x, header=NAMES):
    np.savetxt(path, x, "%.17g", ",", header=",".join(header), comments="")
    return path


def write_table(path, x, **others):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    table = pa.table(others | dict(zip(NAMES, x.T, strict=True)))
    parquet.write_table(table, path, row_group_size=10)
    return path


def columns_of(path):
    """An output's columns as lists, with None for an empty score and "" for no reason."""
    if path.endswith(".npy"):
        rows = np.load(path)
        table = {
            name: [v if v == v else None for v in rows[name].tolist()] for name in rows.dtype.names
        }
    elif path.endswith(".parquet"):
        table = pytest.importorskip("pyarrow.parquet").read_table(path).to_pydict()
    else:
        with open(path, newline="", encoding="utf-8") as file:
            table = {name: cells for name, *cells in zip(*csv.reader(file), strict=True)}
        for name in {"elbo", "recon", "kl", "log_likelihood", "pareto_k"} & set(table):
            table[name] = [float(cell) if cell else None for cell in table[name]]
    return table | {"reason": [reason or "" for reason in table["reason"]]}
