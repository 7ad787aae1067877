"""The ELBO's error against its time on MNIST, for the chart's second panel."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.groups.neural import peers
from benchmarks.peers import neural
from benchmarks.peers.libraries import LIBRARIES
from benchmarks.suite.inputs import MNIST, Inputs
from benchmarks.suite.workload import Entry, Facts, Workload, just

_FRAMES, _DRAWS = (1, 3, 12), (16, 128, 1024)


def workloads(inputs: Inputs) -> Iterator[Workload]:
    """Each peer is the fastest at this shape that can make its kind of points."""
    model, x = inputs.model(MNIST), inputs.rows(MNIST)[: inputs.size(120)]
    reference = model.elbo(x, 8192, seed=1, replicates=1, precision="full").elbo_per_point

    def judge(answer: Any) -> Facts:
        values = getattr(answer, "elbo_per_point", None)
        errors = (np.asarray(answer[0]) if values is None else values) - reference
        return {"RMS error": float(np.sqrt(np.mean(errors**2)))}

    entries = [
        Entry(f"vaeber: {passes}", len(x), just(partial(model.elbo, x, passes)), judge)
        for passes in (1 + 2 * model.latent_dim * frames for frames in _FRAMES)
    ]
    for count in _DRAWS:
        for library, kind, points in (
            ("ONNX Runtime", "random draws", {}),
            ("JAX", "Sobol' points", neural.sobol_points(model, count)),
        ):
            weights, own = neural.weights_of(model) | points, {library: LIBRARIES[library]}
            [(_, prepare, needs)] = peers(own, neural.elbo(count), weights, x, count)
            entries.append(
                Entry(f"{library}, {kind}: {count}", len(x), prepare, judge, kind, needs)
            )
    yield Workload("ELBO, error against time", entries)
