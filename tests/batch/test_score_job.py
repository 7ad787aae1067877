"""`score_files`: its outputs, and that nothing is lost."""

import csv
import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from jobs import columns_of, small_model, write_csv

from vaeber import VAE, Bernoulli, Dense, Encoder, Gaussian, ScaleHead, Scaler
from vaeber.batch import ReadOptions, score_files
from vaeber.batch.parts import Parts

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
pytestmark = pytest.mark.usefixtures("small_blocks")

OUTPUTS = ("out.csv", "out.parquet", "out.npy")


@pytest.mark.native
@pytest.mark.parametrize("output", OUTPUTS)
def test_files_of_every_kind_give_the_bits_of_the_python_call(model, x, output):
    write_csv("x.csv", x[:, ::-1], model.feature_names[::-1])
    pq.write_table(pa.table(list(x.T), model.feature_names), "x.parquet", row_group_size=13)
    files = ["x.npy", "x.csv", "x.parquet"]
    summary = score_files(model, files, output, seed=3, log_likelihood=True)
    rows = np.tile(x, (3, 1))
    bound, weighted = model.elbo(rows, seed=3), model.log_likelihood(rows, seed=3)
    assert columns_of(output) == {
        "elbo": bound.elbo_per_point.tolist(),
        "recon": bound.recon_per_point.tolist(),
        "kl": bound.kl_per_point.tolist(),
        "log_likelihood": weighted.log_likelihood_per_point.tolist(),
        "pareto_k": weighted.pareto_k_per_point.tolist(),
        "reason": [""] * 150,
    }
    for key in ("elbo", "kl", "standard_error", "kl_per_latent", "n"):
        assert summary[key] == pytest.approx(bound[key], rel=1e-9)
    assert summary.mc_error == pytest.approx(bound.mc_error, rel=0.5)
    assert summary.n_unreliable == weighted.n_unreliable
    assert summary.log_likelihood == pytest.approx(weighted.log_likelihood, rel=1e-12)
    assert summary.log_likelihood_mc_error == pytest.approx(weighted.mc_error, rel=0.5)
    assert sorted(os.listdir()) == sorted([*files, output, "m.safetensors"])


@pytest.mark.parametrize("output", OUTPUTS)
def test_bad_rows_get_an_empty_score_and_a_reason(model, x, output, backend):
    x[9, 1], x[30, 2], x[31] = np.nan, np.inf, 1e30
    np.save("x.npy", x)
    summary = score_files(model, "x.npy", output, backend=backend, top=1)
    table = columns_of(output)
    assert {row: (table["elbo"][row], why) for row, why in enumerate(table["reason"]) if why} == {
        9: (None, "missing: weight"),
        30: (None, "infinite: age"),
        31: (-np.inf, "overflow"),
    }
    assert (summary.n, summary.n_missing, summary.n_overflowed) == (50, 2, 1)
    assert summary.top[0]["row"] == 31


def test_raising_names_the_cell_and_leaves_nothing(model, x):
    x[29, 1] = np.nan
    np.save("x.npy", x)
    with pytest.raises(ValueError, match=r"x\.npy: row 29 .* column 'weight' is missing"):
        score_files(model, "x.npy", "out.csv", nan_policy="raise")
    assert sorted(os.listdir()) == ["m.safetensors", "x.npy"]


def test_csv_without_pyarrow_holds_the_same_values(model, x, monkeypatch):
    x[3, 0] = np.nan
    np.save("x.npy", x)
    score_files(model, "x.npy", "arrow.csv")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    score_files(model, "x.npy", "plain.csv")
    assert columns_of("plain.csv") == columns_of("arrow.csv")
    with pytest.raises(ImportError, match="'tables' extra"):
        score_files(model, write_csv("x.csv", x))


@pytest.mark.parametrize("output", OUTPUTS)
def test_ids_pass_through_as_text_and_never_as_formulas(model, output):
    ids = ["007", "NA", "", "-5", 'a,"b"', "1e3", "two\nlines", "é", "a rather longer one"]
    formulas = ["=1+1", "+SUM(A1)", "-2+3", "@x"]
    with open("x.csv", "w", newline="", encoding="utf-8") as file:
        rows = [[text, 1, 2, 3] for text in ids + formulas]
        csv.writer(file).writerows([["=id", *model.feature_names], *rows])
    score_files(model, "x.csv", output, read=ReadOptions(ids=["=id"]))
    guard = "'" * output.endswith(".csv")
    assert columns_of(output)[guard + "=id"] == ids + [guard + text for text in formulas]


@pytest.mark.parametrize("output", ["out.parquet", "out.npy"])
def test_ids_keep_their_type_unless_files_differ(model, output):
    features = {name: [0.5] for name in model.feature_names}
    pq.write_table(pa.table({"id": [2**60 + 1], **features}), "a.parquet")
    pq.write_table(pa.table({"id": pa.array(["b"]).dictionary_encode(), **features}), "b.parquet")
    options = {"read": ReadOptions(ids="id"), "overwrite": True}
    score_files(model, "a.parquet", output, **options)
    assert columns_of(output)["id"] == [2**60 + 1]
    score_files(model, ["a.parquet", "b.parquet"], output, **options)
    assert columns_of(output)["id"] == [str(2**60 + 1), "b"]


def constant_model(likelihood, bias, **fields):
    def layer(inputs, bias):
        return Dense(np.zeros((inputs, len(bias))), bias)

    encoder = Encoder([], layer(3, [0]), ScaleHead(layer(3, [0]), "logvar"))
    return VAE(encoder, [layer(1, bias)], likelihood, **fields)


def test_top_rows_and_the_cost_of_their_features(x):
    model = constant_model(Gaussian(0.5), [0, 0, 0], scaler=Scaler([0, 10, 0], [1, 100, 1]))
    x[17], x[40] = [9, 110, 0], [0, 10, -6]
    np.save("x.npy", x)
    top = score_files(model, "x.npy", top=5).top
    assert [row["row"] for row in top] == np.argsort(model.elbo(x).elbo_per_point)[:5].tolist()
    assert [tuple(feature.values()) for feature in top[0]["features"]] == [
        ("column0", 9, 0, pytest.approx(162)),
        ("column1", 110, 10, pytest.approx(2)),
        ("column2", 0, 0, 0),
    ]


def test_costs_are_those_of_explain(model, x):
    x[5, 1] = 12
    np.save("x.npy", x)
    (row,) = score_files(model, "x.npy", top=1).top
    assert (row["row"], row["features"][0]["name"]) == (5, "weight")
    assert [feature["cost"] for feature in row["features"]] == sorted(model.explain(x)[5])[::-1]


def test_cost_of_bernoulli_features():
    np.save("x.npy", [[1, 0, 0.5]])
    (row,) = score_files(constant_model(Bernoulli(), [0, 200, 0]), "x.npy", top=9).top
    assert [feature["cost"] for feature in row["features"]] == pytest.approx([200, 0, 0], abs=1e-3)


@pytest.mark.usefixtures("x")
def test_existing_files_are_safe(model):
    Path("out.csv").write_text("precious")
    os.link("x.npy", "hard.npy")
    os.symlink("x.npy", "soft.npy")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        score_files(model, "x.npy", "out.csv", resume=True)
    for alias in ("x.npy", "hard.npy", "soft.npy"):
        with pytest.raises(ValueError, match="also an input"):
            score_files(model, "x.npy", alias, overwrite=True)
    assert Path("out.csv").read_text() == "precious"
    Path("out.csv.parts").mkdir()
    Path("out.csv.parts/mine.txt").write_text("precious")
    score_files(model, "x.npy", "out.csv", overwrite=True)
    assert len(columns_of("out.csv")["elbo"]) == 50
    assert os.listdir("out.csv.parts") == ["mine.txt"]


@pytest.fixture
def fill_disk(monkeypatch):
    """Runs a job whose disk fills at its fourth part."""
    save = Parts.save

    def failing(self, index, *rest):
        if index == 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(self, index, *rest)

    def run(*arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(Parts, "save", failing)
            with pytest.raises(OSError, match="`resume=True` completes"):
                score_files(*arguments, **options)

    return run


@pytest.mark.parametrize("output", OUTPUTS)
def test_resume_ends_on_the_same_bytes(model, x, fill_disk, output):
    x[2, 0] = np.nan
    write_csv("x.csv", np.c_[np.arange(50), x], ["id", *model.feature_names])
    options = {"read": ReadOptions(ids="id"), "top": 9, "log_likelihood_samples": 8}
    unbroken = score_files(model, "x.csv", "whole-" + output, **options)
    fill_disk(model, "x.csv", output, **options)
    assert not Path(output).exists()
    with pytest.raises(FileExistsError, match="resume=True"):
        score_files(model, "x.csv", output, **options)
    resumed = score_files(model, "x.csv", output, resume=True, n_threads=1, **options)
    assert resumed == {**unbroken, "n_resumed": 24}
    assert Path(output).read_bytes() == Path("whole-" + output).read_bytes()
    assert not Path(output + ".parts").exists()


@pytest.mark.usefixtures("x")
def test_damaged_parts_are_scored_again(model, fill_disk):
    score_files(model, "x.npy", "whole.npy")
    fill_disk(model, "x.npy", "out.npy")
    cut, flipped, _ = sorted(Path("out.npy.parts").glob("*.npz"))
    cut.write_bytes(cut.read_bytes()[:100])
    score = np.load("whole.npy")["elbo"][9].tobytes()
    flipped.write_bytes(flipped.read_bytes().replace(score, bytes(8)))
    assert score_files(model, "x.npy", "out.npy", resume=True).n_resumed == 8
    assert Path("out.npy").read_bytes() == Path("whole.npy").read_bytes()


def test_resume_refuses_another_job_and_keeps_the_parts(model, x, fill_disk):
    fill_disk(model, "x.npy", "out.npy")
    stamp = os.stat("x.npy").st_mtime_ns

    def refused(what, model=model, **options):
        with pytest.raises(ValueError, match=f"cannot resume: the {what}"):
            score_files(model, "x.npy", "out.npy", resume=True, **options)
        assert len(os.listdir("out.npy.parts")) == 4

    refused("model", small_model(seed=1))
    refused("model", small_model(activation="relu"))
    refused("options", seed=1)
    refused("options", read=ReadOptions(scale=2))
    x[10, 0] += 1
    np.save("x.npy", x)
    os.utime("x.npy", ns=(stamp, stamp + 10**9))
    refused("input")
    os.utime("x.npy", ns=(stamp, stamp))
    refused("content of x.npy")
    assert score_files(model, "x.npy", "out.npy", overwrite=True).n_resumed == 0


STOPPED_JOB = """
import os, resource, signal, sys
import vaeber.estimate.bound
from vaeber.batch.job import Job
from vaeber.cli import main

vaeber.estimate.bound._BLOCK_ROWS = 8
score = Job._run_here

def stopping(self, block):
    if block.first_row == 80:
        {stop}
    return score(self, block)

Job._run_here = stopping
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(main("score m.safetensors x.npy -o out.csv".split()))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")
@pytest.mark.parametrize(
    ("stop", "status", "message"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", -9, ""),
        ("signal.raise_signal(signal.SIGINT)", 128 + signal.SIGINT, "interrupted; finished parts"),
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))", 1, "too large; finished parts"),
    ],
    ids=["killed", "Ctrl-C", "no room for the output"],
)
def test_a_real_process_is_stopped_and_resumed(model, x, cli, stop, status, message):
    np.save("x.npy", np.tile(x, (4, 1)))
    script = STOPPED_JOB.format(stop=stop)
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, Path("out.csv").exists()) == (status, False)
    assert message in process.stderr
    assert "Traceback" not in process.stderr
    assert cli("score m.safetensors x.npy -o out.csv --resume --json").json["n_resumed"] >= 72
    score_files(model, "x.npy", "whole.csv")
    assert Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()
    assert sorted(os.listdir()) == ["m.safetensors", "out.csv", "whole.csv", "x.npy"]
