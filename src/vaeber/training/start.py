"""From the caller's rows and options to the rows that train, and the model that they start from."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from vaeber.backends.reach import require_backward
from vaeber.data.covariates import covariate_table
from vaeber.data.images import flattened
from vaeber.data.input_steps import InputSteps, Preparer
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
    """`recipe` has `preset`, `binarize` and `keep_wild`. Unless it `surveys`, columns are alike."""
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
    rows, binarize = table.rows.gathered(), bool(recipe["binarize"])
    columns, tame, found = Columns(rows, c, table.steps), rows, wild.Found()
    if not (table.images or recipe["keep_wild"]):
        groups = covering(groups_of(architecture.family(columns, binarize)), columns.d)
        families = [group.family for group in groups for _ in range(group.columns)]
        tame, found = wild.without_wild(rows, families, table.steps)
    gaps = _has_gaps(columns, found)
    columns = Columns(tame, c, table.steps) if found else columns
    columns.require_values()
    architecture = architecture.completed(columns, paper, binarize, not table.images)
    model = architecture.build(columns, paper, seed, shape, others, gaps).with_input_steps(steps)
    columns.require_support(model)
    options = architecture._asdict()
    if schema := table.schema:
        model = model.changed(schema=schema)
        if table.steps or schema.set_aside:  # the model's own groups are in another order
            chosen = {column.name: column.family for column in schema.columns}
            options["likelihood"] = chosen | dict.fromkeys(schema.set_aside, "ignore")
    return Start(model, rows, tame, options, survey.left_out(schema, found, model.feature_names))


def given_model(
    x: Any, covariates: Any, architecture: Architecture, model: VAE, keep_wild: bool
) -> Start:
    model = going_on_from(model, architecture)
    require_backward(model, "parameters")
    options, rows = {"model": model}, model_rows(model, x, "x", covariates).gathered()
    columns, tame, found = Columns(rows, model.n_covariates, model.column_steps), rows, wild.Found()
    columns.require_support(model)
    if not (keep_wild or model.takes_totals or survey.are_images(rows, columns.d)):
        families = [term.family for term in model.terms for _ in range(term.width)]
        tame, found = wild.without_wild(rows, families, model.column_steps)
    if not model.takes_gaps and _has_gaps(columns, found):
        model = model.taking_gaps()
    notes = survey.left_out(None, found, model.feature_names)
    return Start(model.with_parameters({}), rows, tame, options, notes)


def _has_gaps(columns: Columns, found: wild.Found) -> bool:
    """Missing cells, or so many wild ones that they must stand for such."""
    rows = columns.rows
    common = any(count > 2 * wild.TAIL * rows.n for count, _ in found.values())
    return common or bool(len(columns.gaps) and any(np.isnan(x).any() for _, x in rows.blocks()))
