"""Jobs beside other programs: inputs that change, rival jobs, failed writes and odd names."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from jobs import NAMES, columns_of, write_csv, write_table

import vaeber
from vaeber.batch import outputs, score_files
from vaeber.batch.inputs import Inputs
from vaeber.batch.job import Job
from vaeber.batch.parts import Parts

pytest.importorskip("pyarrow")
pytestmark = pytest.mark.usefixtures("small_blocks")
WRITERS = {"npy": np.save, "csv": write_csv, "parquet": write_table}


@pytest.fixture
def before(monkeypatch):
    """Calls `action` once, when a method is next called."""

    def arrange(owner, name, action):
        method = getattr(owner, name)

        def patched(*arguments, **options):
            monkeypatch.setattr(owner, name, method)
            action()
            return method(*arguments, **options)

        monkeypatch.setattr(owner, name, patched)

    return arrange


@pytest.mark.usefixtures("model")
@pytest.mark.parametrize("rows", [50, 2], ids=["as long", "shorter"])
@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize(
    "line",
    [
        "score m.safetensors",
        "score m.safetensors -o out.csv",
        "report m.safetensors -o out.html",
        "compare m.safetensors m.safetensors",
        "fit -o out",
        "elbo",
    ],
)
def test_an_input_that_is_rewritten_is_refused(cli, x, before, monkeypatch, line, kind, rows):
    monkeypatch.setattr("vaeber.batch.inputs._BLOCK_CELLS", 24)
    WRITERS[kind](f"in.{kind}", x)
    os.utime(f"in.{kind}", (0, 0))
    WRITERS[kind](f"new.{kind}", x[:rows] + 1)
    before(Inputs, "_ids", lambda: shutil.copyfile(f"new.{kind}", f"in.{kind}"))
    assert f"in.{kind}: an input changed" in cli(f"{line} in.{kind}", 1).err
    assert not list(Path().glob("out*"))


def test_rows_outlive_a_file_that_shrinks(model, cli, before):
    """A map of the file would end the process here."""
    x = np.random.default_rng(0).normal(size=(5000, 3))
    np.save("x.npy", x)
    before(Job, "_run_here", lambda: os.truncate("x.npy", 0))
    with pytest.raises(ValueError, match="changed while"):
        score_files(model, "x.npy")
    np.save("x.npy", x)
    before(vaeber.training.loop.Loop, "run", lambda: os.truncate("x.npy", 0))
    cli("fit x.npy --epochs 1 -o new")
    assert np.array_equal(vaeber.load("new").flatten(), vaeber.fit(x, epochs=1).model.flatten())


def test_an_input_that_changes_after_its_last_row_is_refused(model, x, before):
    np.save("x.npy", x[:5])
    before(vaeber.batch.worst.Worst, "add", lambda: os.remove("x.npy"))
    with pytest.raises(ValueError, match="changed while"):
        score_files(model, "x.npy")


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX locks")
@pytest.mark.parametrize("flags", [{}, {"overwrite": True}, {"resume": True}])
def test_a_second_job_on_one_output_is_refused(model, x, before, flags):
    def rival():
        held = sorted(os.listdir("out.npy.parts"))
        with pytest.raises(FileExistsError, match=r"another job is writing .*out\.npy"):
            score_files(model, "x.npy", "./out.npy", seed=1, **flags)
        assert sorted(os.listdir("out.npy.parts")) == held

    before(outputs, "_id_schema", rival)
    score_files(model, "x.npy", "out.npy")
    assert np.load("out.npy")["elbo"] == pytest.approx(model.elbo(x).elbo_per_point)
    assert not Path("out.npy.parts").exists()


@pytest.mark.usefixtures("x")
@pytest.mark.parametrize("kind", [ValueError, TypeError, OSError])
def test_parts_outlive_a_failed_write(model, before, kind):
    def fail():
        raise kind

    before(outputs, "_id_schema", fail)
    with pytest.raises(kind, match="`resume=True` completes"):
        score_files(model, "x.npy", "out.npy")
    assert score_files(model, "x.npy", "out.npy", resume=True).n_resumed == 50


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
@pytest.mark.usefixtures("x")
@pytest.mark.parametrize("kind", WRITERS)
def test_the_parts_of_a_private_output_are_private(model, monkeypatch, kind):
    Path(f"out.{kind}").touch(0o600)
    modes, rows = set(), Parts.rows

    def watching(self, *arguments):
        for part in rows(self, *arguments):
            files = [*self.folder.glob("*.npz"), *self.folder.glob(".*")]
            modes.update((path.suffix, path.stat().st_mode & 0o777) for path in files)
            yield part

    monkeypatch.setattr(Parts, "rows", watching)
    score_files(model, "x.npy", f"out.{kind}", overwrite=True)
    assert modes == {(".npz", 0o600), (".tmp", 0o600)}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse some of these names")
@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize(
    "stem",
    ["day-12:00", "s3:x", "~/x", "~root", "a[1]*%20#?", os.fsdecode(b"caf\xe9/\xff"), "数" * 82],
    ids=lambda stem: ascii(stem[:9]),
)
def test_a_name_means_the_local_file(model, x, cli, monkeypatch, stem, kind):
    monkeypatch.setenv("HOME", str(Path("elsewhere").absolute()))
    Path(stem).parent.mkdir(exist_ok=True)
    WRITERS[kind](f"plain.{kind}", x)
    os.rename(f"plain.{kind}", f"{stem}.{kind}")
    model.save(f"{stem}.m")
    cli(f"score {stem}.m {stem}.{kind} -o {stem}o.{kind} --top 1")
    cli(f"report {stem}.m {stem}.{kind} -o {stem}.html")
    os.rename(f"{stem}o.{kind}", f"out.{kind}")
    assert columns_of(f"out.{kind}")["elbo"] == pytest.approx(model.elbo(x).elbo_per_point)


@pytest.mark.usefixtures("model")
@pytest.mark.parametrize("flag", ["--id", "--ignore"])
@pytest.mark.parametrize("name", ["age", "AGE"])
def test_a_feature_is_no_id_and_cannot_be_ignored(cli, x, flag, name):
    write_csv("x.csv", x, map(str.title, NAMES))
    error = cli(f"score m.safetensors x.csv {flag} {name}", 1).err
    assert f"{flag} names '{name}', which is a feature of the model" in error
