"""Which model a run with held-out rows returns."""

import numpy as np
import pytest

import vaeber

pytestmark = pytest.mark.native


def curved_rows(n, seed):
    mixing, random = np.random.default_rng(0).normal(size=(2, 8)), np.random.default_rng(seed)
    return np.tanh(random.normal(size=(n, 2)) @ mixing) + 0.1 * random.normal(size=(n, 8))


TRAIN, HELD_OUT, TEST = curved_rows(600, 1), curved_rows(100, 2), curved_rows(300, 3)
QUICK = {"epochs": 150, "learning_rate": 0.005, "report_every": 5}


def test_one_far_out_row_does_not_end_training():
    odd = HELD_OUT.copy()
    odd[0, 0] = 30
    clean, spoiled = (vaeber.fit(TRAIN, validation=rows, **QUICK) for rows in (HELD_OUT, odd))
    assert spoiled.history[-1].validation_bound < spoiled.history[0].validation_bound
    assert spoiled.model.elbo(TEST).elbo > clean.model.elbo(TEST).elbo - 0.5


@pytest.mark.parametrize(
    "objective", [{"estimator": "importance", "n_samples": 16}, {"kl_weight": 0.01}]
)
def test_the_objective_decides_and_not_the_elbo(objective):
    options = {"epochs": 80, "report_every": 8, "scale": "head", "min_scale": 0.1}
    run = vaeber.fit(TRAIN, validation=HELD_OUT, **options, **objective)
    best_elbo = max(run.history, key=lambda record: record.validation_bound)
    assert run.epoch > 2 * best_elbo.epoch


def test_a_given_model_is_not_replaced_by_a_worse_one():
    good = vaeber.fit(TRAIN, **QUICK).model
    run = vaeber.fit(TRAIN, model=good, validation=HELD_OUT, epochs=3, learning_rate=0.1)
    assert run.epoch == 0
    assert np.array_equal(run.model.flatten(), good.flatten())


def test_a_default_run_resumes_with_epochs(tmp_path):
    path = tmp_path / "run.safetensors"
    first = vaeber.fit(TRAIN, checkpoint=path, callback=lambda run: True)
    last = 3 * first.history[-1].epoch
    resumed = vaeber.fit(TRAIN, epochs=last, checkpoint=path, resume=True)
    unbroken = vaeber.fit(TRAIN, callback=lambda run: run.history[-1].epoch == last)
    assert np.array_equal(resumed.model.flatten(), unbroken.model.flatten())


def test_held_out_rows_are_skipped_in_place(backend):
    """Byte-swapped rows are gathered in Python, and plain ones by the backend."""
    options = {"epochs": 2, "validation": 0.3, "backend": backend}
    plain, swapped = (vaeber.fit(TRAIN.astype(code), **options) for code in ("f8", ">f8"))
    assert np.array_equal(plain.model.flatten(), swapped.model.flatten())
