"""From the caller's rows and options to the rows that train, and the model that they start from."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from vaeber.backends.protocol import require_backward
from vaeber.data.covariates import covariate_table
from vaeber.data.images import flattened
from vaeber.data.input_steps import InputSteps, Preparer
from vaeber.model.families import Family
from vaeber.model.likelihood import covering, groups_of
from vaeber.training import survey, wild
from vaeber.training.architecture import Architecture, going_on_from
from vaeber.training.columns import Columns
from vaeber.training.rows import Rows, as_rows, beside, model_rows
from vaeber.vae import VAE


class Start(NamedTuple):
    model: VAE
    rows: Rows
    """As the model takes them."""
    tame: Rows
    """The same, with gaps for wild cells."""
    options: dict[str, Any]
    left_out: dict[Any, int]


def chooses_families(options: Mapping[str, Any]) -> bool:
    """Whether these options of `fit` leave the family of each column of a table open."""
    likelihood, scaler, scale = (
        options.get(key, "auto") for key in ("likelihood", "scaler", "scale")
    )
    alike = any(options.get(key) for key in ("preset", "binarize", "input_steps", "output"))
    named = isinstance(likelihood, Mapping)
    free = not alike and isinstance(scaler, str) and (scale is None or isinstance(scale, str))
    if named and not free:
        raise ValueError(
            "a `likelihood` by column cannot be set beside a preset, binarize, input steps, "
            "output, a scaler or a fixed scale"
        )
    return named or (free and isinstance(likelihood, str) and likelihood == "auto")


def new_model(
    x: Any,
    covariates: Any,
    architecture: Architecture,
    steps: InputSteps | None,
    seed: int,
    recipe: Mapping[str, Any],
    surveys: bool,
) -> Start:
    """`recipe` has the options `preset` and `binarize`. Unless it `surveys`, columns are alike."""
    given = None if covariates is None else covariate_table(covariates)
    others, shape = given.names if given else None, tuple(getattr(x, "shape", ()))[1:]
    c, likelihood, paper = given.d if given else 0, architecture.likelihood, bool(recipe["preset"])
    by_name = isinstance(likelihood, Mapping)
    chooses = chooses_families({**recipe, **architecture._asdict(), "input_steps": steps})
    coding = survey.coding_for(likelihood) if chooses and surveys else None
    prepare, names = Preparer(steps) if steps else None, architecture.feature_names
    rows = beside(as_rows(flattened(x, "x"), "x", None, names, prepare, others, coding), given)
    if by_name and not (rows.coding and surveys):
        raise ValueError("a `likelihood` by column needs a table whose columns have names")

    if coding and rows.coding:
        table = survey.typed(rows, names or rows.names or (), likelihood)
        architecture = architecture._replace(likelihood=table.likelihood, feature_names=None)
    else:
        alike = paper or not surveys
        table = survey.Typed(rows, likelihood, images=alike or survey.are_images(rows, rows.d - c))
    tabular = not table.images
    rows = table.rows.gathered()
    columns = Columns(rows, c, table.steps)
    gaps = any(np.isnan(block).any() for _, block in rows.blocks()) if len(columns.gaps) else False
    tame, found = rows, wild.Found()
    if tabular and isinstance(architecture.scaler, str):
        groups = covering(
            groups_of(architecture.family(columns, bool(recipe["binarize"]))), columns.d
        )
        unbounded = np.repeat([_unbounded(g.family) for g in groups], [g.columns for g in groups])
        tame, found = wild.without_wild(
            rows, wild.limits_for(rows.sample(), unbounded, table.steps)
        )
    columns = Columns(tame := tame.gathered(), c, table.steps) if found else columns
    columns.require_values()
    architecture = architecture.completed(columns, paper, bool(recipe["binarize"]), tabular)
    model = architecture.build(columns, paper, seed, shape, others, gaps).with_input_steps(steps)
    columns.require_support(model)
    model = model.changed(schema=table.schema) if table.schema else model
    notes = survey.left_out(table.schema, found, model.feature_names)
    return Start(model, rows, tame, architecture._asdict(), notes)


def given_model(
    x: Any, covariates: Any, architecture: Architecture, model: VAE, surveys: bool
) -> Start:
    model = going_on_from(model, architecture)
    require_backward(model, "parameters")
    options, rows = {"model": model}, model_rows(model, x, "x", covariates).gathered()
    columns, tame, found = Columns(rows, model.n_covariates, model.column_steps), rows, wild.Found()
    columns.require_support(model)
    if surveys and not survey.are_images(rows, columns.d):
        terms = model.terms
        unbounded = np.repeat([_unbounded(t.family) for t in terms], [t.width for t in terms])
        unbounded &= ~model.indispensable[model.order]
        limits = wild.limits_for(rows.sample(), unbounded, model.column_steps)
        tame, found = wild.without_wild(rows, limits)
    if not model.takes_gaps and any(np.isnan(block).any() for _, block in rows.blocks()):
        model = model.taking_gaps()
    notes = survey.left_out(None, found, model.feature_names)
    return Start(model.with_parameters({}), rows, tame.gathered(), options, notes)


def _unbounded(family: type[Family]) -> bool:
    return family.support[1] == np.inf and not family.takes_total
