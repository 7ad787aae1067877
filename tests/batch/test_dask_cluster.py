"""Dask, on a real cluster of worker processes."""

import os
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from jobs import NAMES, small_model

import vaeber.dask
from vaeber.batch import ReadOptions, score_files
from vaeber.batch.cluster import on_this_version
from vaeber.batch.parts import Parts
from vaeber.estimate import bound

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")
da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")
pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.native  # only there do a row's bits not depend on its chunk


@pytest.fixture(scope="module")
def client():
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
            silence_logs=50,
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def test_array(client, model, x):
    x[3, 1] = np.nan
    chunked = da.from_array(x, ((1,) * 40 + (0, 10), 2))
    lazy = vaeber.dask.score(model, chunked, 9, 5, log_likelihood_samples=20, nan_policy="omit")
    rows, summary = lazy.compute(scheduler=client)
    expected = model.elbo(x, 9, 5, nan_policy="omit")
    for name in ("elbo", "recon", "kl"):
        np.testing.assert_array_equal(rows[name], expected[f"{name}_per_point"])
    weighted = model.log_likelihood(x, 20, 5, nan_policy="omit")
    np.testing.assert_array_equal(rows["log_likelihood"], weighted.log_likelihood_per_point)
    for key in ("elbo", "standard_error", "n", "n_missing"):
        assert summary[key] == pytest.approx(expected[key], rel=1e-9)
    assert summary.mc_error == pytest.approx(expected.mc_error, rel=0.5)
    assert f"n_unreliable={weighted.n_unreliable}" in repr(summary)


def test_data_frame_keeps_its_index_and_matches_names(client, model, x):
    frame = pd.DataFrame(x, np.arange(50) * 2, NAMES).assign(note=range(50), text="x").iloc[:, ::-1]
    lazy = dd.from_pandas(frame, npartitions=5)
    scores = vaeber.dask.score(model, lazy[lazy.note >= 15])
    rows, summary = scores.compute(scheduler=client)
    expected = model.elbo(x[15:])
    assert rows.index.tolist() == frame.index[15:].tolist()
    assert rows["elbo"].tolist() == expected.elbo_per_point.tolist()
    assert summary.elbo == pytest.approx(expected.elbo, rel=1e-12)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: dd.from_dask_array(x, list(NAMES))])
def test_each_row_is_scored_lazily_once_and_on_one_thread(model, x, monkeypatch, wrap):
    calls, score = [], bound._Work.__call__

    def counting(work, block):
        calls.append((len(block), work.threads))
        return score(work, block)

    monkeypatch.setattr(bound._Work, "__call__", counting)
    lazy = vaeber.dask.score(model, wrap(da.from_array(x, (10, 3))))
    assert not calls
    lazy.compute(scheduler="sync")
    assert calls == [(10, 1)] * 5
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        da.compute(*lazy, scheduler="sync")
    assert calls == [(10, 1)] * 10


@pytest.mark.parametrize("divisions", [False, True])
def test_partitions_that_the_optimiser_fuses(model, x, divisions):
    x[7, 1] = np.nan
    frame = pd.DataFrame(x, columns=NAMES).assign(**dict.fromkeys("abcdefghi", 1.0))
    dd.from_pandas(frame, npartitions=8).to_parquet("parts", compute_kwargs={"scheduler": "sync"})
    lazy = dd.read_parquet("parts", calculate_divisions=divisions)[list(NAMES)].dropna()
    assert lazy.optimize().npartitions < lazy.npartitions
    scores, expected = vaeber.dask.score(model, lazy), model.elbo(frame.dropna()).elbo_per_point
    assert scores.compute(scheduler="sync")[0]["elbo"].tolist() == expected.tolist()
    assert scores.rows.loc[40:].compute(scheduler="sync")["elbo"].tolist() == expected[39:].tolist()


@pytest.fixture
def both_routes(client, model, x):
    """Calls that score on the cluster."""
    lazy = vaeber.dask.score(model, da.from_array(x, (10, 3)))
    return lambda: score_files(model, "x.npy", scheduler=client), lambda: lazy.compute(
        scheduler=client
    )


@pytest.mark.parametrize("joins_later", [False, True])
def test_a_worker_of_another_version_is_refused(client, both_routes, monkeypatch, joins_later):
    def set_version(version):
        vaeber.__version__ = version

    if joins_later:
        for module in (vaeber.dask, vaeber.batch.cluster):
            monkeypatch.setattr(module, "require_on_cluster", lambda client: None)
    who = "a Dask worker" if joins_later else "worker tcp://127.0.0.1:[0-9]+"
    client.run(set_version, "0.0.1")
    try:
        for call in both_routes:
            with pytest.raises(ImportError, match=rf"{who} has vaeber 0\.0\.1: install vaeber"):
                call()
    finally:
        client.run(set_version, vaeber.__version__)


def test_the_check_of_a_late_worker_needs_nothing_from_its_vaeber(monkeypatch):
    sent = distributed.protocol.pickle.dumps(on_this_version(len))
    monkeypatch.setitem(sys.modules, "vaeber.batch.cluster", None)
    assert distributed.protocol.pickle.loads(sent)("abc") == 3


def test_a_scheduler_without_vaeber_is_refused(client, model, x, both_routes, monkeypatch):
    with dask.config.set(scheduler=client):
        monkeypatch.setitem(sys.modules, "vaeber", None)  # the scheduler runs in this process
        for call in (*both_routes, lambda: vaeber.dask.score(model, da.from_array(x))):
            with pytest.raises(ImportError, match="the Dask scheduler has no vaeber"):
                call()


def test_unknown_chunk_sizes_and_errors(model, x):
    lazy = da.from_array(x, (10, 3))
    rows = vaeber.dask.score(model, lazy[lazy[:, 0] > 0]).rows.compute(scheduler="sync")
    assert rows["elbo"].tolist() == model.elbo(x[x[:, 0] > 0]).elbo_per_point.tolist()
    with pytest.raises(ValueError, match="n x 3"):
        vaeber.dask.score(model, lazy.T)
    with pytest.raises(TypeError, match="Dask array or DataFrame"):
        vaeber.dask.score(model, x)
    x[23, 1] = np.nan
    with pytest.raises(ValueError, match="chunk 2 of x holds nan at row 3, column 1"):
        vaeber.dask.score(model, da.from_array(x, (10, 3))).summary.compute(scheduler="sync")


@pytest.mark.usefixtures("x")
def test_an_error_on_a_worker_names_the_file(client):
    with pytest.raises(ValueError, match=r"x\.npy holds"):
        score_files(small_model(likelihood="bernoulli"), "x.npy", scheduler=client)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("way", ["scaled", "missing on the workers", "different on the workers"])
def test_rows_are_sent_where_workers_cannot_map_them(client, model, x, monkeypatch, way):
    if way == "missing on the workers":
        monkeypatch.setattr(Path, "absolute", lambda path: Path("elsewhere", path))
    elif way == "different on the workers":
        np.save("other.npy", x[1:])
        monkeypatch.setattr(Path, "absolute", lambda path: Path(os.getcwd(), "other.npy"))
    scale = 2 if way == "scaled" else None
    score_files(model, "x.npy", "out.npy", read=ReadOptions(scale=scale), scheduler=client)
    assert (
        np.load("out.npy")["elbo"].tolist() == model.elbo(x / (scale or 1)).elbo_per_point.tolist()
    )


@pytest.mark.usefixtures("small_blocks")
def test_the_command_gives_the_same_bytes_though_a_worker_is_killed(
    client, model, cli, monkeypatch
):
    np.save("x.npy", np.random.default_rng(0).normal(size=(400, 3)))
    score_files(model, "x.npy", "local.npy")
    before, save = set(client.run(os.getpid).values()), Parts.save

    def killing(self, index, *rest):
        if index == 10:
            os.kill(min(before), getattr(signal, "SIGKILL", signal.SIGTERM))
        save(self, index, *rest)

    monkeypatch.setattr(Parts, "save", killing)
    cli(f"score m.safetensors x.npy -o cluster.npy --scheduler {client.scheduler.address}")
    assert Path("cluster.npy").read_bytes() == Path("local.npy").read_bytes()
    assert min(before) not in client.run(os.getpid, on_error="ignore").values()
