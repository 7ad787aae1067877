"""Compare two models on the same rows and the same noise.

The difference is A's mean score less B's, so a positive one favours A.

example:
  vaeber compare small.safetensors large.safetensors held-out.parquet
"""

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from vaeber.batch.preparation import steps_of
from vaeber.batch.runners import in_file_terms
from vaeber.cli import arguments as shared
from vaeber.cli.display import aligned, cautions, counted, number
from vaeber.estimate.compare import compare, in_order_of
from vaeber.vae import load


def configure(parser: ArgumentParser) -> None:
    shared.add_model(parser, "a")
    shared.add_model(parser, "b")
    shared.add_data(parser)
    shared.add_draws(parser)


def run(arguments: Namespace) -> dict[str, Any]:
    a, b = load(arguments.a), load(arguments.b)
    names = a.feature_names or b.feature_names
    inputs = shared.open_inputs(arguments, a if b.feature_names else b, arguments.a, arguments.b)
    if names and inputs.names and tuple(inputs.names) != names:
        raise ValueError(
            f"{inputs}: one model has no feature names and takes the columns as they stand, "
            "so they must be the other model's features, in its order"
        )
    if set(a.feature_names or ()) == set(b.feature_names or ()):
        unnamed = [source.path for source in inputs.sources if not source.named]
        if unnamed and a.feature_names != b.feature_names:
            raise ValueError(
                f"{unnamed[0]}: the models have their features in different orders, "
                "so its columns need names"
            )
        b = in_order_of(a, b)  # the rows reach `compare` in a's order, without their names
    weighted = shared.log_likelihood_samples(arguments)
    try:
        result = compare(
            a,
            b,
            shared.chunks(inputs, arguments),
            arguments.n_samples if weighted is None else weighted,
            arguments.seed,
            metric="elbo" if weighted is None else "log_likelihood",
            nan_policy=arguments.nan_policy,
            backend=arguments.backend,
            n_threads=arguments.threads,
        )
    except ValueError as error:
        raise in_file_terms(error, str(inputs)) from None
    return {
        **{key: value for key, value in result.items() if key != "difference_per_point"},
        "models": [arguments.a, arguments.b],
        "preparation": steps_of(inputs.options),
        "empty_rows_skipped": inputs.empty_rows_skipped,
    }


def describe(result: dict[str, Any]) -> Iterator[str]:
    (a, b), (low, high) = result["models"], result["interval"]
    yield f"Mean {result['metric']} over {counted(result['n'] - result['n_missing'], 'row')}:"
    interval = f"95% interval {number(low, 4)} to {number(high, 4)}"
    table = [["A", number(result["a"]), a], ["B", number(result["b"]), b]]
    table.append(["A - B", number(result["difference"]), interval])
    yield from ("  " + line for line in aligned(table))
    yield from cautions(result)
    if low > 0 or high < 0:
        yield f"{a if low > 0 else b} scores higher."
    elif not math.isnan(low):
        yield "These rows show no clear difference."
