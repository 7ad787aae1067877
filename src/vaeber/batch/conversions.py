"""The jobs that give rows in place of scores: latents, imputed rows and samples."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from vaeber.backends.keys import side_seed
from vaeber.backends.protocol import Scores
from vaeber.batch.blocks import Block
from vaeber.batch.inputs import Inputs, steps_for
from vaeber.batch.job import Job
from vaeber.batch.parts import Output
from vaeber.data import Array, NanPolicy, checks
from vaeber.data.extras import require
from vaeber.data.formats.options import ReadOptions
from vaeber.data.formats.source import place_name
from vaeber.data.input_steps import InputSteps
from vaeber.estimate.coders import Coders
from vaeber.estimate.driver import Part, Task, policy_for
from vaeber.vae import VAE

_SAMPLE_CELLS = 2**21


def encoding(
    model: VAE, paths: Any, read: ReadOptions, nan_policy: NanPolicy | None, **running: Any
) -> Job:
    """It writes any ids, and then mu0, mu1, ..., logvar0, logvar1, ..."""
    inputs = Inputs(paths, read, model, policy := policy_for(model, nan_policy, "omit"))
    task = Coders(model.with_input_steps(None), **running).encoding(policy)
    names = [f"{part}{j}" for part in ("mu", "logvar") for j in range(model.latent_dim)]

    def present(block: Block, part: Part) -> Output:
        values = np.hstack([part.columns["mu"], part.columns["logvar"]], dtype=float)
        return Output(dict(zip(names, values.T, strict=True)), block.ids)

    task, columns = task._replace(nan_policy="omit"), [*read.ids, *names]
    return Job(model, task, inputs, columns, present, ["encode", policy])


def imputing(model: VAE, paths: Any, read: ReadOptions, **running: Any) -> Job:
    """It writes the first file's columns, in raw units."""
    model = model.with_input_steps(steps_for(model, read) or None)
    inputs = Inputs(paths, replace(read, scale=None, binarize=None), model.with_input_steps(None))
    columns = inputs.pass_others()
    task = Coders(model, **running).imputation()._replace(nan_policy="omit")

    def present(block: Block, part: Part) -> Output:
        cells = np.hstack([part.columns["x"], block.x[:, model.n_features :]], dtype=float)
        return _as_table(model, inputs.labels, block, cells, part.columns["gaps"])

    return Job(model, task, inputs, columns, present, ["impute"])


def sampling(
    model: VAE, n: int, seed: int, given: Sequence[float], total: int, **running: Any
) -> Job:
    """Its first block is what `VAE.sample` gives. `given` has the covariates of all rows."""
    size, seed = max(1, _SAMPLE_CELLS // model.n_features), checks.seed(seed)
    names = model.feature_names or list(map(place_name, range(model.n_features)))
    if len(given) != model.n_covariates:
        raise ValueError(f"the model takes {model.n_covariates} covariates: `given` must list them")

    def work(numbers: Array) -> Scores:
        own = side_seed(seed, index) if (index := int(numbers[0, 0]) // size) else seed
        covariates = [given] if given else None
        rows = model.sample(len(numbers), own, covariates=covariates, total=total, **running)
        return Scores({"x": rows}, np.zeros(len(rows), np.uint8), {})

    def present(block: Block, part: Part) -> Output:
        return _as_table(model, names, block, part.columns["x"].astype(float), None)

    options = ["sample", n, seed, given, total]
    return Job(model, Task(work, None, size, None), _RowNumbers(n), names, present, options)


class _RowNumbers(Inputs):
    """In place of files."""

    def __init__(self, n: int) -> None:
        self.n, self.options = checks.count(n, "the number of rows", 1, 2**40), ReadOptions()
        self.paths, self.sources, self.stamps, self.steps = [], [], [], InputSteps()

    def blocks(self, most: int | None = None) -> Iterator[Block]:
        n, size = self.n or 0, most or 1
        for first in range(0, n, size):
            yield Block(Path(), first, np.arange(first, min(n, first + size))[:, None], None, None)


def _as_table(model: VAE, names: Sequence[str], block: Block, rows: Array, gaps: Any) -> Output:
    """Categories become text, beside the ids. Text that was read stays as it was."""
    numbers = dict(zip(names, rows.T, strict=True))
    if not (model.schema and model.coding):
        return Output(numbers, block.ids)
    pa, compute = require("pyarrow", "tables"), require("pyarrow.compute", "tables")
    texts = {} if block.ids is None else dict(zip(block.ids.schema.names, block.ids, strict=True))
    for at in model.coding.vocabularies:
        made = pa.array(model.schema.columns[at].spelled(numbers.pop(names[at])), "string")
        read = block.texts[at].cast("string") if block.texts else None
        texts[names[at]] = made if read is None else compute.if_else(gaps[:, at], made, read)
    return Output(numbers, pa.record_batch(texts))
