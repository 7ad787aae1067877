"""Score every row of some files with a model.

The output has a row for each input row, in order: any --id columns, then elbo,
recon, kl, log_likelihood and pareto_k on request, the reason for an empty or
penalised score, n_observed if rows may have gaps, and p_value if the model has
them. Memory does not grow with the input. --resume completes a job cut short.

examples:
  vaeber score model.safetensors day1.csv day2.csv -o scores.csv --id serial
  vaeber score model.safetensors images-idx3-ubyte.gz --top 10
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from vaeber.batch import score_files
from vaeber.cli import arguments as shared
from vaeber.cli.display import aligned, cautions, counted, number, proposal_note, rarity, worst_rows


def configure(parser: ArgumentParser) -> None:
    shared.add_model(parser)
    shared.add_data(parser)
    shared.add_output(parser, "OUT", "a .csv, .parquet or .npy file for the scores", required=False)
    shared.add_resume(parser)
    add = parser.add_argument
    add("--top", type=int, default=0, metavar="K", help="list and explain the K rarest rows")
    add("--scheduler", metavar="ADDRESS", help="score on the Dask cluster at this address")
    shared.add_draws(parser)


def run(arguments: Namespace) -> dict[str, Any]:
    summary = score_files(
        arguments.model,
        arguments.data,
        arguments.output,
        read=shared.read_options(arguments),
        progress=shared.shows_progress(arguments),
        **shared.draws(arguments),
        **shared.picked(arguments, "top nan_policy resume overwrite scheduler"),
    )
    return {**summary, "output": arguments.output}


def describe(result: dict[str, Any]) -> Iterator[str]:
    yield f"Means over {counted(result['n'] - result['n_missing'], 'row')}, in nats:"
    noise, spread = (number(result[key], 2) for key in ("mc_error", "standard_error"))
    table = [["elbo", number(result["elbo"]), f"mc_error {noise}, standard error {spread}"]]
    table += [[name, number(result[name]), ""] for name in ("recon", "kl")]
    if "log_likelihood" in result:
        remark = f"mc_error {number(result['log_likelihood_mc_error'], 2)}, {proposal_note(result)}"
        table.append(["log_likelihood", number(result["log_likelihood"]), remark])
    yield from aligned(table)
    if "rare_share" in result:
        yield rarity(result)
    yield from cautions(result)
    if result["top"]:
        yield from ["", "Rarest rows, counting from 0:"]
        yield from aligned(worst_rows(result["top"]))
    if result["output"]:
        yield f"Wrote {result['output']}"
