"""Checkpoints: a broken run ends on the bits of an unbroken one."""

import subprocess
import sys

import numpy as np
import pytest
from builders import random_model
from training_data import METHODS, bits, digits, factor_rows

import vaeber
from vaeber.model import storage
from vaeber.training import checkpoint, loop
from vaeber.training.api import METHODS as CLASSES


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.mark.parametrize("method", METHODS)
def test_ctrl_c_in_the_middle_of_an_epoch(method, backend, path, monkeypatch):
    monkeypatch.setattr(loop, "_SLICE_ROWS", 40)
    monkeypatch.setattr(checkpoint, "_MOST_UNSAVED_SECONDS", 0)
    x = digits()[:90] / 16
    options = {"epochs": 3, "batch_size": 20, "binarize": True, "method": method}
    options |= {"latent_dim": 2, "hidden": 8, "backend": backend}
    unbroken = vaeber.fit(x, **options)
    advance, taken = CLASSES[method].advance, []

    def interrupted(self, steps):
        total = advance(self, steps)
        taken.append(steps.start)
        if len(taken) == 5:
            raise KeyboardInterrupt
        return total

    monkeypatch.setattr(CLASSES[method], "advance", interrupted)
    with pytest.raises(KeyboardInterrupt):
        vaeber.fit(x, checkpoint=path, **options)
    assert bits(vaeber.fit(x, checkpoint=path, resume=True, **options)) == bits(unbroken)
    assert taken == [0, 2, 4, 5, 7, 7, 9, 10, 12, 14]


@pytest.mark.parametrize("ending", ["os._exit(9)", "signal.raise_signal(signal.SIGINT)"])
def test_a_process_that_dies(ending, path, tmp_path):
    x = factor_rows(300)
    np.save(tmp_path / "x.npy", x)
    script = (
        "import os, signal, numpy, vaeber\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "vaeber.fit(numpy.load('x.npy'), epochs=30, validation=0.2, checkpoint='run.safetensors',\n"
        f"           callback=lambda run: len(run.history) == 17 and {ending})"
    )
    ended = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert ended.returncode
    assert path.exists(), ended.stderr
    seen, options = [], {"epochs": 30, "validation": 0.2}
    run = vaeber.fit(x, checkpoint=path, resume=True, callback=seen.append, **options)
    assert 13 <= len(seen) < 30
    assert bits(run) == bits(vaeber.fit(x, **options))


def test_early_stopping_survives_a_resume(path):
    x = digits()[:60]
    options = {"hidden": 64, "epochs": 400, "validation": 0.3, "patience": 8, "learning_rate": 0.01}
    unbroken = vaeber.fit(x, **options)
    assert unbroken.stopped_by == "early stopping"

    def while_waiting(run):
        return run.history[-1].epoch == unbroken.epoch + 3

    options |= {"checkpoint": path, "resume": True}
    assert vaeber.fit(x, callback=while_waiting, **options).stopped_by == "callback"
    for _ in range(2):  # the second time, there is nothing left to do
        assert bits(vaeber.fit(x, **options)) == bits(unbroken)
    assert np.array_equal(vaeber.load(path).flatten(), unbroken.model.flatten())


def test_a_finished_run_can_be_extended_but_not_shortened(path):
    x = factor_rows(120)
    vaeber.fit(x, epochs=2, checkpoint=path)
    longer = vaeber.fit(np.asfortranarray(x), epochs=5, checkpoint=path, resume=True, n_threads=1)
    assert bits(longer) == bits(vaeber.fit(x, epochs=5))
    with pytest.raises(ValueError, match="already past epochs=3"):
        vaeber.fit(x, epochs=3, checkpoint=path, resume=True)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x", factor_rows(40)[::-1]),
        ("validation", 0.2),
        ("seed", 1),
        ("hidden", 9),
        ("learning_rate", 0.002),
        ("method", "mcem"),
        ("prior", vaeber.Prior(0, 2)),
        ("scaler", None),
        ("dtype", "float64"),
        ("model", random_model(6, likelihood="head")),
    ],
)
def test_resume_names_what_has_changed(name, value, path):
    options = {"x": factor_rows(40), "epochs": 1, "checkpoint": path, "resume": True}
    vaeber.fit(**options)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"{name} has changed"):
        vaeber.fit(**options | {name: value})
    assert path.read_bytes() == before


def test_no_file_is_overwritten_unasked(path):
    x = factor_rows(40)
    vaeber.fit(x, epochs=1).model.save(path)
    before = path.read_bytes()
    with pytest.raises(FileExistsError, match="resume=True"):
        vaeber.fit(x, epochs=1, checkpoint=path)
    with pytest.raises(ValueError, match="not a checkpoint"):
        vaeber.fit(x, epochs=1, checkpoint=path, resume=True)
    assert path.read_bytes() == before
    with pytest.raises(FileNotFoundError, match="folder"):
        vaeber.fit(x, checkpoint=path.parent / "absent" / "run")


@pytest.mark.parametrize("lost", ["parameters", "history", "step"])
def test_a_checkpoint_that_lacks_a_part_is_refused(tmp_path, lost):
    x, path = np.random.default_rng(0).normal(size=(20, 3)), tmp_path / "run"
    vaeber.fit(x, epochs=1, checkpoint=path)
    model, *extras = storage.read(path, vaeber.VAE)
    storage.write(path, model, *({k: v for k, v in part.items() if k != lost} for part in extras))
    with pytest.raises(ValueError, match=f"damaged checkpoint.*{lost}"):
        vaeber.fit(x, epochs=2, checkpoint=path, resume=True)
