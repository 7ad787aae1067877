"""Missing cells and overflow."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from vaeber import Vaeber, vae_elbo

X = np.random.default_rng(0).normal(size=(40, 3))
MEANS = ("elbo", "kl", "recon", "recon_analytic", "elbo_analytic")
HOLE = np.arange(X.size).reshape(X.shape) == 35 * 3 + 1
WITH_NONE = np.where(HOLE, None, X)
MISSING = {
    "nan": np.where(HOLE, np.nan, X),
    "inf": np.where(HOLE, -np.inf, X),
    "masked": np.ma.array(X, mask=HOLE),
    "masked rows": list(np.ma.array(X, mask=HOLE)),
    "none": WITH_NONE.tolist(),
    "pandas": pd.DataFrame(WITH_NONE).astype("Float64"),
    "polars": pl.DataFrame(WITH_NONE.T.tolist(), orient="col"),
    "arrow": pa.table(WITH_NONE.T.tolist(), list("abc")),
}


@pytest.mark.parametrize("form", MISSING)
def test_policies(backend, form):
    x, clean = MISSING[form], Vaeber(np.delete(X, 35, axis=0), backend=backend)
    with pytest.raises(ValueError, match=r"x holds \S+ at row 35, column 1"):
        Vaeber(x, backend=backend)
    spread, omitted = (
        Vaeber(x, nan_policy=name, backend=backend) for name in ("propagate", "omit")
    )
    for key in ("mu", "logvar", "elbo_per_point", "kl_per_point", "recon_per_point"):
        np.testing.assert_allclose(
            spread[key], np.insert(clean[key], 35, np.nan, axis=0), atol=1e-14
        )
        np.testing.assert_array_equal(omitted[key], spread[key])
    assert all(np.isnan(spread[key]) for key in MEANS)
    assert [omitted[key] for key in MEANS] == pytest.approx([clean[key] for key in MEANS])


@pytest.mark.parametrize("key", ["mu", "logvar"])
def test_missing_cells_of_the_encoder(backend, key):
    encoder = {"mu": X, "logvar": X, key: MISSING["inf"]}
    with pytest.raises(ValueError, match=f"encoder {key} holds -inf at row 35, column 1"):
        Vaeber(iter([X[:30], X[30:]]), encoder, backend=backend)
    result = Vaeber(X, encoder, nan_policy="omit", backend=backend)
    assert np.flatnonzero(np.isnan(result.elbo_per_point)).tolist() == [35]


def test_a_missing_cell_at_the_end_of_a_long_row(backend):
    x = np.zeros((2, 10_000))
    x[0, -1] = np.nan
    result = Vaeber(x, nan_policy="omit", backend=backend)
    assert result.elbo == pytest.approx(Vaeber(x[1:], backend=backend).elbo)


def test_nothing_left_to_average(backend):
    assert np.isnan(Vaeber([np.nan], nan_policy="omit", backend=backend).elbo)


def test_vae_elbo_propagates(backend):
    assert np.isnan(vae_elbo(MISSING["nan"], backend=backend).elbo)
    spoiled = vae_elbo(X, decoder={"W": X[:2], "b": [0, np.nan, 0]}, backend=backend)
    assert np.isnan([spoiled.elbo, spoiled.recon_analytic, *spoiled.elbo_per_point]).all()


@pytest.mark.parametrize("policy", ["raise", "propagate", "omit"])
@pytest.mark.parametrize("source", ["logvar", "pixels"])
def test_overflow(backend, policy, source):
    if source == "logvar":
        arguments = {"x": X, "encoder": {"mu": X, "logvar": np.where(HOLE, 1500, X)}}
        intact = Vaeber(X, {"mu": X, "logvar": X}, backend=backend)
    else:
        arguments = {"x": np.where(HOLE.any(axis=1, keepdims=True), 65535 * np.eye(3)[0], X)}
        intact = Vaeber(X, backend=backend)
    with pytest.warns(RuntimeWarning, match="row 35") as caught:
        result = Vaeber(**arguments, nan_policy=policy, backend=backend)
    assert [warning.filename for warning in caught] == [__file__]
    for key, value in (("kl", np.inf), ("recon", -np.inf), ("elbo", -np.inf)):
        expected = np.where(HOLE.any(axis=1), value, intact[f"{key}_per_point"])
        np.testing.assert_allclose(result[f"{key}_per_point"], expected, rtol=1e-13)
        assert result[key] == value
    assert result.elbo_analytic == -np.inf
    assert np.isnan(result.mc_error)
