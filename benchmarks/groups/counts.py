"""scVI on 2,000 genes of synthetic sparse counts, against scvi-tools' own estimators."""

import logging
import warnings
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
from scipy import sparse

from benchmarks.groups import neural
from benchmarks.suite.inputs import Inputs
from benchmarks.suite.workload import Entry, Workload, fact, just, speedup
from vaeber import VAE

_GENES, _BATCHES, _DRAWS = 2000, 3, 64
_BATCH_SIZES = (32, 128, 512)
_FEWER = "vaeber, 128 draws"
_ERROR = "RMS error of a row, nats"


def workloads(inputs: Inputs) -> Iterator[Workload]:
    if not find_spec("scvi"):
        yield Workload("scVI", [Entry("scvi-tools", 1, dict, role="peer", needs=["scvi"])])
        return
    import torch

    trained, x, batch = _trained(inputs.size(10_000), 20)
    module = trained.module
    model = VAE.from_torch(
        module,
        x,
        covariates=batch,
        forward=lambda x, c: module({"X": x, "batch": c, "labels": 0 * c}, compute_loss=False)[1][
            "px"
        ],
        ignore=["l_encoder", "decoder.px_r_decoder"],
    )

    def ours(method: Any, n: int, *arguments: Any, **options: Any) -> Any:
        return partial(method, x[:n], *arguments, covariates=batch[:n], **options)

    def theirs(method: Any, n: int, **options: Any) -> Any:
        call = partial(method, indices=np.arange(n), return_mean=False, **options)
        return lambda: {f"batches of {b}": partial(call, batch_size=b) for b in _BATCH_SIZES}

    @torch.inference_mode()
    def several_draws(indices: Any, batch_size: int, return_mean: bool) -> Any:
        """`get_elbo` takes one draw, so this is its loop with more."""
        values = []
        for tensors in trained._make_data_loader(trained.adata, indices, max(1, batch_size // 16)):
            loss = module(tensors, inference_kwargs={"n_samples": _DRAWS})[2]
            values.append(
                loss.reconstruction_loss["reconstruction_loss"].mean(0)
                + sum(loss.kl_local.values())
            )
        return -torch.cat(values)

    for draws, n, method in (
        (1, x.shape[0], trained.get_elbo),
        (_DRAWS, inputs.size(320), several_draws),
    ):
        agree = neural.noise_judge(
            lambda k=draws, **noise: ours(model.elbo, 32, k, **noise)().elbo_per_point
        )
        entries = [
            Entry("vaeber", n, just(ours(model.elbo, n, draws, noise="sobol", replicates=1))),
            Entry(
                "scvi-tools",
                n,
                theirs(method, n),
                lambda elbo, agree=agree: agree([elbo.numpy()]),
                "peer",
            ),
        ]
        yield Workload(f"ELBO, scVI, {_GENES:,} genes, L = {draws}", entries, [speedup()])

    n, warn = 8, warnings.catch_warnings(action="ignore")
    with warn:
        truth = ours(model.log_likelihood, n, 2**16, seed=1)().log_likelihood_per_point

    def error(values: Any) -> dict[str, float]:
        values = getattr(values, "log_likelihood_per_point", values)
        return {_ERROR: float(np.sqrt(np.mean((np.asarray(values) - truth) ** 2)))}

    marginal = partial(trained.get_marginal_ll, indices=np.arange(n), return_mean=False)
    passes = {f"{k} draws a pass": partial(marginal, n_mc_samples_per_pass=k) for k in (10, 50)}
    entries = [
        Entry("vaeber", n, just(ours(model.log_likelihood, n)), error),
        Entry(_FEWER, n, just(ours(model.log_likelihood, n, 128)), error),
        Entry("scvi-tools", n, lambda: passes, error, "peer"),
    ]
    figures = [speedup(), speedup(of=_FEWER), *(fact(_ERROR, "{:.3f}", e.name) for e in entries)]
    yield Workload(f"Log-likelihood, scVI, {_GENES:,} genes", entries, figures)


def _trained(n: int, epochs: int) -> tuple[Any, Any, Any]:
    """On negative binomial counts from eight latent factors, with an effect for each batch."""
    import anndata
    import scvi

    logging.disable(logging.INFO)
    scvi.settings.seed, random = 0, np.random.default_rng(0)
    batch = random.integers(_BATCHES, size=(n, 1))
    logs = random.normal(size=(n, 8)) @ random.normal(0, 0.3, (8, _GENES))
    logs += (
        random.normal(-2.5, 1.5, _GENES) + random.normal(0, 0.2, (_BATCHES, _GENES))[batch[:, 0]]
    )
    x = sparse.csr_matrix(random.poisson(random.gamma(2, np.exp(logs) / 2)).astype(np.float32))
    cells = anndata.AnnData(x, {"batch": batch[:, 0]})
    scvi.model.SCVI.setup_anndata(cells, batch_key="batch")
    trained = scvi.model.SCVI(cells)
    trained.train(epochs, enable_progress_bar=False, plan_kwargs={"n_epochs_kl_warmup": 2})
    return trained, x, batch
