"""The `vaeber` command."""

import os
import subprocess
import sys
import tracemalloc
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from jobs import NAMES, small_model, write_csv

import vaeber
from vaeber import backends
from vaeber.batch import ReadOptions
from vaeber.batch.inputs import Inputs
from vaeber.batch.spool import usable_rows

pytest.importorskip("pyarrow")


@pytest.mark.parametrize("name", ["score", "fit", "report", "compare", "elbo", "demo", "info"])
def test_help(cli, name):
    assert name in cli("--help").out
    assert "--json" in cli(f"{name} --help").out


@pytest.mark.usefixtures("model", "x")
@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 2, "COMMAND"),
        ("score m.safetensors", 2, "DATA"),
        ("score m.safetensors x.npy --top many", 2, "--top"),
        ("score m.safetensors x.npy --top 99999", 1, "top must be at most"),
        ("score m.safetensors none.npy", 1, "none.npy: No such file"),
        ("score x.npy m.safetensors", 1, "x.npy"),
        ("score m.safetensors x.npy -o out.xlsx", 1, ".csv, .parquet or .npy"),
        ("score m.safetensors x.npy -o none/out.csv", 1, "folder does not exist"),
        ("score m.safetensors x.npy --resume", 1, "--resume needs the output"),
        ("score m.safetensors x.npy --scale 0", 1, "scale must be positive"),
        ("score m.safetensors x.npy --encoding none", 1, "encoding 'none'"),
        ("fit x.npy -o m.safetensors", 1, "--overwrite"),
        ("fit x.npy -o x.npy --overwrite", 1, "also an input"),
        ("fit x.npy -o new --checkpoint x.npy", 1, "also an input"),
        ("fit x.npy -o new --checkpoint m.safetensors", 1, "pass --resume"),
        ("fit x.npy -o new --likelihood bernoulli", 1, "x.npy holds"),
        ("report m.safetensors x.npy -o m.safetensors --overwrite", 1, "also an input"),
        ("elbo x.npy --decoder x.npy", 1, "x.npy is not an .npz"),
    ],
)
def test_errors_are_one_line_and_change_no_file(cli, line, status, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in cli(line, status).err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_unscaled_pixels_name_the_flag(cli):
    model = small_model(None, "bernoulli")
    model.save("m.safetensors")
    np.save("p.npy", np.uint8([[0, 0, 0], [0, 255, 100]]))
    error = cli("score m.safetensors p.npy", 1).err
    assert "p.npy holds 255 at row 1, column 1" in error
    assert "--scale 255" in error
    result = cli("score m.safetensors p.npy --scale 255 --binarize 0.5 --json").json
    assert result["elbo"] == model.elbo([[0, 0, 0], [0, 1, 0]]).elbo


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
@pytest.mark.usefixtures("model", "x")
def test_a_private_output_stays_private(cli):
    Path("s.npy").touch(0o600)
    cli("score m.safetensors x.npy -o s.npy --overwrite")
    assert Path("s.npy").stat().st_mode & 0o777 == 0o600


@pytest.mark.usefixtures("model", "x")
@pytest.mark.parametrize("line", ["fit x.npy --epochs 1", "report m.safetensors x.npy"])
def test_an_output_that_appears_meanwhile_is_kept(cli, monkeypatch, line):
    blocks = Inputs.blocks

    def write_first(*arguments):
        Path("out").write_text("another job's")
        return blocks(*arguments)

    monkeypatch.setattr(Inputs, "blocks", write_first)
    assert "--overwrite" in cli(f"{line} -o out", 1).err
    assert Path("out").read_text() == "another job's"


@pytest.mark.usefixtures("model", "small_blocks")
def test_ids_with_a_late_gap_have_one_spelling_in_npy(cli):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    ids = {"day": pa.array([0] * 19 + [None], pa.date32()), "ok": [True] * 19 + [None]}
    parquet.write_table(pa.table(ids | dict.fromkeys(NAMES, np.zeros(20))), "x.parquet")
    cli("score m.safetensors x.parquet --id day --id ok -o s.npy")
    assert np.load("s.npy")[["day", "ok"]].tolist() == [("1970-01-01", "true")] * 19 + [("", "")]


def test_score_tells_what_it_left_out(cli, model):
    Path("x.csv").write_text("id,height,weight,age\n\x1b[2J,1,90,3\nb,1,,3\nc,0,0,0\n,,,\n")
    out = cli("score m.safetensors x.csv --id id --top 1 --log-likelihood-samples 9").out
    assert f"{model.elbo([[1, 90, 3], [0, 0, 0]]).elbo:.7g}" in out
    for words in ["infinite value: 1 row", "Skipped as empty", "weight = 90", r"\x1b[2J", "fitted"]:
        assert words in out


def test_the_flags_for_accuracy_reach_every_command(cli, model, x):
    options = {"tolerance": 0.05, "noise": "random", "seed": 2}
    flags = "--tolerance 0.05 --noise random --seed 2 --json"
    bound, weighted = model.elbo(x, **options), model.log_likelihood(x, **options)
    for command in "score", "report -o r.html":
        got = cli(f"{command} m.safetensors x.npy {flags} --log-likelihood").json
        assert (got["elbo"], got["passes"]) == pytest.approx((bound.elbo, bound.passes), rel=1e-12)
        assert got["log_likelihood"] == pytest.approx(weighted.log_likelihood, rel=1e-12)
        assert got["log_likelihood_passes"] == pytest.approx(weighted.passes)
    got = cli(f"compare m.safetensors m.safetensors x.npy {flags} --log-likelihood").json
    assert got["a"] == pytest.approx(weighted.log_likelihood, rel=1e-12)

    papers = model.log_likelihood(x, 100, proposal="encoder")
    assert papers.n_unreliable > 0
    for command in "score", "compare m.safetensors":
        out = cli(
            f"{command} m.safetensors x.npy --proposal encoder --log-likelihood-samples 100"
        ).out
        assert f"{papers.log_likelihood:.7g}" in out
        assert f"high): {papers.n_unreliable} row" in out
    assert "log_likelihood" in cli("score m.safetensors x.npy --proposal fitted").out
    assert "Capped" in cli("score m.safetensors x.npy --noise random --tolerance 1e-6").out


def test_elbo_is_the_vaeber_call(cli, x):
    decoder = {"W": np.ones((4, 3)), "b": np.arange(3)}
    np.savez("d.npz", **decoder)
    line = "elbo x.npy --decoder d.npz --latent-dim 4 --n-samples 9 --decoder-scale 2 --skip 5"
    expected = vaeber.Vaeber(x, None, decoder, 4, 9, 2, 5, stream="interleaved").to_dict()
    assert expected.items() <= cli(f"{line} --stream interleaved --per-point --json").json.items()
    assert f"{expected['elbo_analytic']:.7g}" in cli(line).out


def test_elbo_says_which_weights_are_untrained(cli, x):
    np.savez("w.npz", W=np.ones((2, 3)), b=np.zeros(3), mu=x[:, :2], logvar=x[:, 1:])
    assert (
        "encoder and the decoder had default weights, which are untrained" in cli("elbo x.npy").out
    )
    assert cli("elbo x.npy --decoder w.npz --json").json["untrained"] == ["encoder"]
    assert "untrained" not in cli("elbo x.npy --encoder w.npz --decoder w.npz").out


def test_json_has_null_for_values_that_are_not_finite(cli):
    np.save("x.npy", [[1e9, -1e9], [-1e9, 1e9], [np.nan, 0]])
    run = cli("elbo x.npy --json")
    assert (run.json["elbo"], run.json["mc_error"], run.json["n_missing"]) == (None, None, 1)
    assert "vaeber: warning: the bound overflowed" in run.err


def test_fit_is_the_python_call_on_the_complete_rows(cli, x):
    rows = np.c_[np.arange(51), np.insert(x, 7, np.nan, axis=0)]
    write_csv("x.csv", rows, ["id", *NAMES])
    out = cli("fit x.csv --id id -o m --epochs 2 --hidden 4 5 --latent-dim 1 --seed 3").out
    assert "50 rows of 3 features\n  gaussian  height, weight, age" in out
    assert "infinite value: 1 row" in out
    model, expected = vaeber.load("m"), vaeber.fit(x, 1, (4, 5), epochs=2, seed=3).model
    assert model.feature_names == NAMES
    np.testing.assert_array_equal(model.flatten(), expected.flatten())
    assert len(cli("fit x.npy -o n --epochs 2 --json").json["history"]) >= 2


@pytest.mark.parametrize("options", [{}, {"scale": 255}, {"binarize": 1}])
def test_training_rows_are_not_held_in_memory(monkeypatch, options):
    monkeypatch.setattr("vaeber.batch.inputs._BLOCK_CELLS", 2**12)
    images = np.random.default_rng(0).integers(0, 4, (20_000, 8, 8), np.uint8)
    np.save("images.npy", images)
    inputs = Inputs("images.npy", ReadOptions(**options))
    tracemalloc.start()
    with usable_rows(inputs, Path(), True) as (rows, _):
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        expected = images > 1 if "binarize" in options else images / options.get("scale", 1)
        np.testing.assert_array_equal(rows, expected.reshape(-1, 64))
    assert peak < images.nbytes / 4


def test_compare(cli, model, x):
    other = small_model(NAMES[::-1], seed=1)
    other.save("b")
    write_csv("x.csv", x[:, ::-1], NAMES[::-1])
    expected = vaeber.compare(model, other, pytest.importorskip("pyarrow").table(list(x.T), NAMES))
    result = cli("compare m.safetensors b x.csv --json").json
    assert result["interval"] == pytest.approx(expected.interval)
    assert "no clear difference" in cli("compare b b x.npy --log-likelihood-samples 9").out
    assert "x.npy needs named columns" in cli("compare m.safetensors b x.npy", 1).err
    small_model(None).save("unnamed")
    assert "no feature names" in cli("compare m.safetensors unnamed x.csv", 1).err
    assert cli("compare b unnamed x.csv --json").json["n"] == len(x)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, text):
        self.text += text


def test_report(cli, x):
    names = ("<img src=x>", "b", "c")
    model = small_model(names)
    weight = model.parameters["encoder.mean.weight"] * [1, 0, 1]
    model = model.with_parameters({"encoder.mean.weight": weight})
    model.save("m")
    x[4, 0] = 300
    lines = [",".join(["<script>", *map(repr, row)]) for row in x.tolist()]
    Path("<b>.csv").write_text("\n".join(["id," + ",".join(names), *lines]))
    histogram = cli("report m <b>.csv --id id -o r.html --json").json["histogram"]
    result, page = model.elbo(x), Page("r.html")
    assert histogram["below"] == 1
    assert (
        histogram["counts"] == np.histogram(result.elbo_per_point, histogram["edges"])[0].tolist()
    )
    assert "svg" in page.tags
    assert not {"script", "img", "b", "link"} & page.tags
    assert not {"src", "href"} & page.attributes
    for words in [f"{result.elbo:.7g}", "Collapsed: 1.", "<script>", "<img src=x> = 300"]:
        assert words in page.text


@pytest.mark.usefixtures("model")
@pytest.mark.parametrize("value", [0.5, np.nan, 1e18, 1e30])
def test_report_of_one_odd_row(cli, value):
    np.save("x.npy", np.full((1, 3), value))
    cli("report m.safetensors x.npy -o r.html")
    assert "1 row" in Page("r.html").text


def test_info(cli):
    result = cli("info --json").json
    assert vaeber.info().items() <= result.items()
    assert set(result["self_check"].values()) == {"ok"}


def test_the_self_check_notices_a_wrong_backend(cli, monkeypatch):
    engine = type(backends.engine(small_model(), "auto"))
    score = engine.score

    def wrong(*arguments):
        scores = score(*arguments)
        scores.columns["elbo"] += 0.01
        return scores

    monkeypatch.setattr(engine, "score", wrong)
    run = cli("info", 1)
    assert "FAILED" in run.out
    assert "the self-check failed: neural bound" in run.err


@pytest.mark.native
def test_demo(cli):
    from vaeber.cli import demo

    result = cli("demo --json").json
    errors = [row["mc_error"] for row in result["convergence"]]
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] < 0.003 * abs(result["convergence"][-1]["elbo_analytic"])
    assert result["speed"]["gap"] < 1e-9
    run = result["training"]
    assert run["elbo_upside_down"] < run["elbo"] < run["log_likelihood"]
    assert run["elbo"] > -22  # independent pixels reach -25
    cubature, drawn, fitted, encoder = run["estimators"]
    assert cubature["noise"] < drawn["noise"] / 3
    assert fitted["passes"] < encoder["passes"] / 4
    assert "times as fast" in "".join(demo.describe(result))


@pytest.mark.usefixtures("model", "x")
def test_arrays_need_no_extras():
    script = """
import sys
sys.modules.update(dict.fromkeys(["pyarrow", "duckdb", "tqdm", "dask", "pandas", "scipy"]))
sys.modules["matplotlib"] = None
from vaeber.cli import main
lines = ["info", "score m.safetensors x.npy -o s.csv", "report m.safetensors x.npy -o r.html"]
sys.exit(sum(main(line.split()) for line in lines))
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
    assert len(Path("s.csv").read_text().splitlines()) == 51
    assert "needs vaeber's 'plot' extra" in Page("r.html").text


@pytest.mark.usefixtures("model", "x")
def test_progress_shows_only_on_a_terminal(cli, monkeypatch):
    pytest.importorskip("tqdm")
    assert "rows/s" not in cli("score m.safetensors x.npy").err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "100%" in cli("score m.safetensors x.npy").err
    assert "rows/s" not in cli("score m.safetensors x.npy --no-progress").err


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX pipes")
@pytest.mark.usefixtures("x")
def test_a_closed_pipe_ends_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "vaeber", "elbo", "x.npy", "--backend", "python"]
    process = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (process.returncode, process.stderr) == (141, b"")
