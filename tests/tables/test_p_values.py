"""p-values, and the outlier detector that stands on them."""

import numpy as np
import pandas as pd
import pytest
from made_up import QUICK, holed, linear_model, orders, orders_model, sensors
from scipy import stats

import vaeber
from vaeber.model.quantiles import Quantiles
from vaeber.sklearn import VAEDensity, VAEOutlierDetector

pytestmark = [pytest.mark.native, pytest.mark.filterwarnings("ignore:fit set aside")]


def test_quantiles_count_ranks_exactly_in_the_tail_and_stay_small():
    scores = np.arange(100_000.0)
    held_out = Quantiles.of(scores[::-1], 0 * scores, np.zeros((1, 3)))
    assert len(held_out.scores) < 1000
    assert held_out.p_values(np.array([-1, 0, 6.5, 1e9])).tolist() == [
        k / 100_001 for k in (1, 2, 8, 100_001)
    ]
    np.testing.assert_allclose(held_out.p_values(scores), (scores + 2) / 100_001, rtol=0.03)
    flagged = held_out.p_values(scores) <= 0.05
    assert (flagged == (scores < held_out.threshold(0.05))).all()


def test_a_normal_models_p_values_are_those_of_chi_square():
    model, mean, covariance = linear_model()
    x = model.sample(3000)
    model = vaeber.fit(x, 2, (), epochs=100, learning_rate=0.01).model.calibrated(
        model.sample(4000, 1)
    )
    squares = np.vecdot(x - mean, np.linalg.solve(covariance, (x - mean).T).T)
    assert (model.p_value(x) - stats.chi2(6).sf(squares)).std() < 0.06


def test_new_rows_are_rare_one_time_in_twenty_from_200_rows_and_with_gaps():
    shares = []
    for seed in range(3):
        run = vaeber.fit(orders(200, seed), seed=seed, validation=0.1, **QUICK)
        assert sorted(np.concatenate([fold.rows for fold in run.folds])) == list(range(200))
        new = orders(800, seed + 9)
        shares.append([(run.model.p_value(holed(new, s)) <= 0.05).mean() for s in (0, 0.2, 0.5)])
    assert (abs(np.mean(shares, axis=0) - 0.055) < 0.025).all(), shares


def test_gaps_hide_no_fault_and_an_empty_row_is_not_rare():
    model, rows = orders_model(), orders(40, 1)
    rows["height"] += 30
    rows[["box", "items"]] = np.nan
    assert model.p_value(rows).max() < 0.02
    assert model.p_value(np.full((1, 7), np.nan)) == pytest.approx(0.5, abs=0.1)


def test_where_new_categories_are_routine_they_count_and_bury_no_typo():
    rows, new = orders(300), orders(50, 1)
    rows.loc[:14, "box"] = [f"crate {k}" for k in range(15)]
    model = vaeber.fit(rows, epochs=3, validation=0.1).model
    assert model.p_value(new.assign(box="barrel")).max() == pytest.approx(0.05, abs=0.01)
    assert model.p_value(new.assign(height=1700)).max() < 0.005


def test_penalties_among_held_out_rows_shift_no_row_with_gaps():
    held_out = orders(500, 2)
    held_out.loc[:29, "box"] = "crate"
    p = orders_model().calibrated(held_out).p_value(holed(orders(500, 3), 0.4))
    assert p.min() > 0.06
    assert 0.02 < (p <= 0.11).mean() < 0.1


def test_a_model_without_held_out_rows_says_how_to_get_p_values():
    x = sensors(50)
    with pytest.raises(ValueError, match=r"validation=0.1.*calibrated"):
        vaeber.fit(x, epochs=1).model.p_value(x)
    model = vaeber.fit(x, epochs=1, validation=x[:9]).model
    assert model.held_out.n == 9
    assert model.with_parameters({}).held_out is None
    assert vaeber.fit(x, model=model, epochs=1).model.held_out is None


@pytest.mark.parametrize("scoring", ["elbo", "log_likelihood"])
@pytest.mark.filterwarnings("ignore:the log-likelihood")
def test_the_detector_keeps_its_promise_though_it_overfits(scoring):
    random = np.random.default_rng(0)
    train, new = random.normal(size=(178, 13)), random.normal(size=(1000, 13))
    options = {"epochs": 250, "learning_rate": 0.02, "weight_decay": 0, "latent_dim": 2}
    options |= {"scoring": scoring, "n_samples": 32 if scoring != "elbo" else None}
    detector = VAEOutlierDetector(contamination=0.05, random_state=0, **options).fit(train)
    assert 0.02 < (detector.predict(new) == -1).mean() < 0.08
    assert (
        detector.score_samples(new) < np.quantile(detector.score_samples(train), 0.05)
    ).mean() > 0.09


def test_a_contamination_of_zero_flags_no_training_row():
    detector, x = VAEOutlierDetector(contamination=0, epochs=5, random_state=0), sensors(100)
    assert (detector.fit_predict(x) == 1).all()
    assert (detector.predict(x + 50) == -1).all()


def test_the_detector_wraps_a_saved_model(tmp_path):
    model, rows = orders_model(), holed(orders(300, 1), 0.1)
    model.save(tmp_path / "m")
    flagged = VAEOutlierDetector(model=tmp_path / "m", contamination=0.2).fit().predict(rows) == -1
    assert flagged.tolist() == (model.p_value(rows) <= 0.2).tolist()
    bare = VAEOutlierDetector(model=model.with_parameters({}), contamination=0.2)
    with pytest.raises(ValueError, match="needs rows that it has not seen"):
        bare.fit()
    assert (bare.fit(rows).predict(rows) == -1).sum() == pytest.approx(60, abs=2)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_estimators_take_a_mixed_frame():
    rows = holed(orders(100), 0.05)
    density = VAEDensity(epochs=2, random_state=0).fit(rows)
    assert np.isfinite(density.transform(rows)).all()
    np.testing.assert_array_equal(
        density.score_samples(rows.to_numpy()), density.score_samples(rows)
    )
    detector = VAEOutlierDetector(epochs=2, random_state=0).fit(rows)
    assert (detector.predict(pd.concat([rows[:5].assign(box="crate")])) == -1).all()
