"""Files that the first release wrote open whole, and its checkpoints resume."""

import json
from pathlib import Path
from shutil import copy
from types import SimpleNamespace

import numpy as np
import pytest
from builders import random_model
from data.version1.make import COMMANDS, FOLDER, RUNS, fit_command, models

import vaeber
from vaeber import backends
from vaeber.backends.python import noise

EXPECTED = json.loads((FOLDER / "expected.json").read_text())
DRAWN_UNDER_A_SCALER = ["aevb", "given-parts", "full-vb"]


@pytest.fixture
def first_noise(monkeypatch):
    """That release took a row's noise from its values before the scaler. The twin can do so too."""
    keys, twin = noise.row_keys, backends.select("python")
    monkeypatch.setattr(
        noise, "row_keys", lambda _, *rest: keys(SimpleNamespace(standardised=np.asarray), *rest)
    )
    monkeypatch.setattr(backends, "_load", lambda name: twin)


def rows(name):
    return np.load(FOLDER / f"{name}.npy")


def assert_expected(got, name):
    np.testing.assert_allclose(got, EXPECTED[name], rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize(("name", "built"), dict(models()).items())
@pytest.mark.usefixtures("first_noise")
def test_a_model_is_the_one_that_was_saved(tmp_path, name, built):
    model = vaeber.load(FOLDER / f"{name}.model")
    x = rows("binary" if name.startswith("bernoulli") else "real")[:4]
    result = model.elbo(x, mu=x[:, :2], logvar=x[:, 1:], noise="sobol")
    assert_expected(result.elbo_per_point, name)
    if built.encoder:
        assert_expected(model.encode(x), f"{name} encoded")
    model.save(tmp_path / "loaded")
    built.save(tmp_path / "built")
    assert (tmp_path / "loaded").read_bytes() == (tmp_path / "built").read_bytes()


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_opens_and_resumes(request, tmp_path, name):
    if name in DRAWN_UNDER_A_SCALER:
        request.getfixturevalue("first_noise")
    kind, options = RUNS[name]
    path = Path(copy(FOLDER / f"{name}.checkpoint", tmp_path))
    assert vaeber.load(path).flatten().tolist() == EXPECTED[f"{name} saved"]
    with pytest.raises(ValueError, match="x has changed"):
        vaeber.fit(rows(kind)[::-1], epochs=4, checkpoint=path, resume=True, **options)
    epochs = []
    run = vaeber.fit(
        rows(kind),
        epochs=4,
        checkpoint=path,
        resume=True,
        callback=lambda run: epochs.append(run.history[-1].epoch),
        **options,
    )
    assert epochs == [3, 4]
    assert [record.epoch for record in run.history] == [1, 2, 3, 4]
    got, resumed = run.model.flatten(), EXPECTED[f"{name} resumed"]
    if name == "wake-sleep":  # its dreams' noise follows the last bits of the decoder's outputs
        moved = np.subtract(resumed, EXPECTED[f"{name} saved"])
        assert np.linalg.norm(got - resumed) < np.linalg.norm(moved) / 10
    else:
        assert_expected(got, f"{name} resumed")


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.usefixtures("first_noise")
def test_the_command_resumes_its_checkpoint(tmp_path, name):
    copy(FOLDER / f"command-{name}.checkpoint", tmp_path)
    model = vaeber.load(fit_command(name, 4, tmp_path))
    assert_expected(model.flatten(), f"command-{name} resumed")


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.usefixtures("first_noise")
def test_a_model_from_the_command_applies_its_flags_as_the_command_did(name):
    model, x = vaeber.load(FOLDER / f"command-{name}.model"), rows(COMMANDS[name][0])
    assert_expected(model.elbo(x, noise="sobol").elbo_per_point[:8], f"command-{name}")


def test_a_checkpoint_does_not_resume_as_another_model(tmp_path):
    path = copy(FOLDER / "given-model.checkpoint", tmp_path)
    other = random_model(3, (4,), 2, "head", activation="relu")
    with pytest.raises(ValueError, match="shape has changed"):
        vaeber.fit(rows("real"), epochs=4, checkpoint=path, resume=True, model=other, batch_size=20)


@pytest.mark.parametrize("name", DRAWN_UNDER_A_SCALER)
def test_a_checkpoint_resumes_on_the_default_backend(tmp_path, name):
    (kind, options), path = RUNS[name], copy(FOLDER / f"{name}.checkpoint", tmp_path)
    got = vaeber.fit(rows(kind), epochs=4, checkpoint=path, resume=True, **options).model.flatten()
    saved, resumed = (np.array(EXPECTED[f"{name} {when}"]) for when in ("saved", "resumed"))
    assert np.linalg.norm(got - resumed) < np.linalg.norm(saved - resumed) / 2


def test_without_a_scaler_sobol_noise_gives_the_first_releases_values(backend):
    model, x = vaeber.load(FOLDER / "command-binarize.model"), rows(COMMANDS["binarize"][0])
    result = model.elbo(x, noise="sobol", backend=backend)
    assert_expected(result.elbo_per_point[:8], "command-binarize")
