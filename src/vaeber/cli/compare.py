"""Compare two models on the same rows and the same noise.

The difference is A's mean score less B's, so a positive one favours A.

example:
  vaeber compare small.safetensors large.safetensors held-out.parquet
"""

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from vaeber.batch.inputs import steps_for
from vaeber.cli import arguments as shared
from vaeber.cli.display import aligned, cautions, counted, number
from vaeber.estimate.compare import compare
from vaeber.estimate.driver import policy_for
from vaeber.vae import load


def configure(parser: ArgumentParser) -> None:
    shared.add_model(parser, "a")
    shared.add_model(parser, "b")
    shared.add_data(parser)
    shared.add_draws(parser)


def run(arguments: Namespace) -> dict[str, Any]:
    a, b = load(arguments.a), load(arguments.b)
    arguments.nan_policy = policy_for(b if a.takes_gaps else a, arguments.nan_policy, "omit")
    inputs = shared.open_inputs(arguments, a if b.feature_names else b)
    if steps_for(a, inputs.options) == steps_for(b, inputs.options):  # or else `compare` refuses
        a, b = a.with_input_steps(None), b.with_input_steps(None)  # the inputs apply the steps
    options = shared.picked(arguments, "nan_policy") | shared.draws(arguments)
    weighted, count = options.pop("log_likelihood"), options.pop("log_likelihood_samples")
    if weighted or count is not None:
        options |= {"n_samples": count, "metric": "log_likelihood"}
    result = compare(a, b, shared.chunks(inputs, arguments), **options)
    fields = {key: value for key, value in result.items() if key != "difference_per_point"}
    return fields | inputs.notes | {"models": [arguments.a, arguments.b]}


def describe(result: dict[str, Any]) -> Iterator[str]:
    (a, b), (low, high) = result["models"], result["interval"]
    yield f"Mean {result['metric']} over {counted(result['n'] - result['n_missing'], 'row')}:"
    interval = f"95% interval {number(low, 4)} to {number(high, 4)}"
    table = [["A", number(result["a"]), a], ["B", number(result["b"]), b]]
    yield from aligned([*table, ["A - B", number(result["difference"]), interval]])
    yield from cautions(result)
    if low > 0 or high < 0:
        yield f"{a if low > 0 else b} scores higher."
    elif not math.isnan(low):
        yield "These rows show no clear difference."
