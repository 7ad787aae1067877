"""The commands on a table with text, times and gaps."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from jobs import small_model
from tables.made_up import holed, orders

import vaeber
from vaeber.batch import score_files

pytest.importorskip("duckdb")
pytestmark = pytest.mark.filterwarnings("ignore:fit (set aside|left out)")


@pytest.fixture(scope="module")
def fitted():
    return vaeber.fit(holed(orders(), 0.03), epochs=60, learning_rate=0.01, validation=0.2).model


@pytest.fixture
def today(fitted):
    """Also saved as today.csv, beside the model as m."""
    rows = orders(200, 1).astype({"items": float})
    rows.loc[3, "box"], rows.loc[5, "price"], rows.loc[7, "items"] = "=crate()<b>", -4, 2.5
    rows.loc[9, "height"], rows.loc[11, "weight"] = rows.height[9] * 10, np.inf
    rows.loc[20:60, "price"], rows.loc[40:80, "box"] = np.nan, None
    rows.to_csv("today.csv", index=False)
    fitted.save("m")
    return rows


def test_fit_needs_no_flag_and_prints_its_choices(cli):
    rows = holed(orders(100), 0.03)
    rows.loc[4, "weight"] = -9999
    expected = vaeber.fit(rows, epochs=2).model
    rows.to_csv("a.csv", index=False)
    rows.to_csv("b.csv", sep=";", decimal=",", na_rep="NA")
    rows.assign(placed=pd.to_datetime(rows.placed)).to_parquet("c.parquet")
    for name in "a.csv", "b.csv", "c.parquet":
        run = cli(f"fit {name} --epochs 2 -o {name}.model")
        np.testing.assert_array_equal(vaeber.load(f"{name}.model").flatten(), expected.flatten())
        assert not run.err
    for line in (
        "Trained on 100 rows of 7 features",
        "categorical        box (3), floor",
        "set aside          id (ids), placed (times), note (ids, free text",
        "left out as wild   1 value of weight",
        "pass --validation 0.1",
    ):
        assert line in run.out
    result = cli(
        "fit a.csv --epochs 1 -o m --likelihood items=categorical --ignore spare --json"
    ).json
    assert result["columns"][4]["levels"][:2] == ["0.0", "1.0"]
    whole = cli("fit a.csv --epochs 1 -o n --nan-policy omit --ignore spare --json").json
    assert (whole["takes_gaps"], whole["n_missing"] > 9) == (False, True)
    cli("fit a.csv -o o --likelihood items=gamma", status=2)


def test_a_stray_word_among_numbers_is_an_error_and_not_a_category(cli):
    rows = orders(100).astype({"height": object})
    rows.loc[50:, "height"] = "n.d."
    rows.to_csv("a.csv", index=False)
    assert "column 'height' holds 'n.d.'" in cli("fit a.csv -o m --epochs 1", status=1).err
    assert cli("fit a.csv -o m --epochs 1 --na-values n.d. --json").json["takes_gaps"]


def test_codes_with_leading_zeros_are_text_and_any_file_can_show_a_kind(cli):
    rows = orders(60).assign(
        zip=["02134", "10001", "94110"] * 20, share=[f"{k}%" for k in range(20)] * 3
    )
    rows.assign(box=None).to_csv("a.csv", index=False)
    rows.to_csv("b.csv", index=False)
    result = cli("fit a.csv b.csv -o m --epochs 1 --ignore note --json").json
    assert [len(column["levels"]) for column in result["columns"]] == [0, 3, 0, 0, 0, 0, 0, 3]
    assert result["set_aside"]["share"] == "numbers with a unit, such as 0%"


def test_a_file_of_text_alone_and_one_without_a_header(cli):
    orders(50)[["box", "box"]].set_axis(["a", "b"], axis=1).to_csv("text.csv", index=False)
    orders(50).drop(columns="spare").to_csv("bare.csv", index=False, header=False)
    for name in "text.csv", "bare.csv --no-header":
        cli(f"fit {name} -o m --overwrite --epochs 1")
        result = cli(f"score m {name} --json").json
        assert (result["n"], result["n_missing"], result["n_impossible"]) == (50, 0, 0)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "npy"])
def test_score_gives_reasons_counts_and_p_values(cli, fitted, today, suffix):
    result = cli(f"score m today.csv --id id -o s.{suffix} --top 4 --json").json
    read = {"csv": pd.read_csv, "parquet": pd.read_parquet, "npy": np.load}[suffix]
    scores = pd.DataFrame(read(f"s.{suffix}"))
    assert list(scores) == ["id", "elbo", "recon", "kl", "reason", "n_observed", "p_value"]
    assert scores.reason.replace("", None).dropna().to_dict() == {
        3: "unseen: box",
        5: "impossible: price",
        7: "impossible: items",
        11: "infinite: weight",
    }
    assert scores.n_observed[[0, 20, 50]].tolist() == [7, 6, 5]
    np.testing.assert_allclose(scores.p_value.drop(11), fitted.p_value(today.drop(11)))
    np.testing.assert_allclose(scores.elbo.drop(11), fitted.elbo(today.drop(11)).elbo_per_point)
    blamed = {row["row"]: row["features"][0] for row in result["top"]}
    assert {row: cell["name"] for row, cell in blamed.items()} == {
        3: "box",
        5: "price",
        7: "items",
        9: "height",
    }
    assert blamed[3]["value"] == "=crate()<b>"
    assert blamed[9]["expected"] == pytest.approx(today.height[9] / 10, abs=8)
    counts = [result[key] for key in ("n_impossible", "n_marginalized", "n_missing", "drifted")]
    assert counts == [3, 61, 1, False]
    assert result["gaps"] == {"box": 41, "price": 41}
    assert result["impossible"] == {"box": 1, "price": 1, "items": 1}


@pytest.mark.usefixtures("today")
def test_few_draws_and_a_resumed_job_change_no_p_value(fitted, monkeypatch):
    monkeypatch.setattr("vaeber.estimate.bound._BLOCK_ROWS", 64)
    whole = score_files(fitted, "today.csv", "a.npy", top=9)
    score_files(fitted, "today.csv", "b.npy", n_samples=9)
    np.testing.assert_array_equal(np.load("b.npy")["p_value"], np.load("a.npy")["p_value"])
    with monkeypatch.context() as patch:
        patch.setattr("vaeber.batch.outputs._start_npy", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            score_files(fitted, "today.csv", "c.npy")
    resumed = score_files(fitted, "today.csv", "c.npy", top=9, resume=True)
    assert (resumed.n_resumed, resumed.top, resumed.rare_share) == (
        200,
        whole.top,
        whole.rare_share,
    )
    assert Path("c.npy").read_bytes() == Path("a.npy").read_bytes()


def test_top_goes_by_rarity_and_not_by_the_cells_that_a_row_has(cli):
    """Every cell costs 20 nats, so the row with one cell has the highest score."""
    small_model(scaler=vaeber.Scaler(0, 3e8)).save("m")
    x = np.random.default_rng(0).normal(0, 1e8, (30, 3))
    x[17] = np.nan, 2e9, np.nan
    np.save("x.npy", x)
    result = cli("score m x.npy -o s.npy --nan-policy marginalize --top 1 --json").json
    assert result["top"][0]["row"] == 17
    assert np.load("s.npy")["elbo"].argmax() == 17


def test_drift_is_said_and_text_stays_text(cli, today):
    today.assign(height=today.height + 8).to_csv("later.csv", index=False)
    assert "drifted" not in cli("score m today.csv").out
    assert "have drifted from the training data" in cli("score m later.csv").out
    cli("report m later.csv -o r.html")
    page = Path("r.html").read_text()
    assert "have drifted" in page
    assert "=crate()&lt;b&gt;" in page
    assert "<b>" not in page


def test_impute_fills_gaps_and_keeps_all_else(cli, fitted, today):
    assert "Left with empty cells" in cli("impute m today.csv -o f.parquet").out
    filled = pd.read_parquet("f.parquet")
    assert list(filled) == list(today)
    assert filled.note.tolist() == today.note.tolist()
    expected = fitted.impute(today.drop(11))
    for name in fitted.feature_names:
        assert filled[name].drop(11).tolist() == expected[name].tolist()
    today.assign(key=2**60 + today.id).to_csv("more.csv")
    assert "41 in price" in cli("impute m more.csv --ignore note -o f.csv").out
    filled = pd.read_csv("f.csv")
    assert list(filled) == ["row_name", *today.drop(columns="note"), "key"]
    assert (filled.box[3], filled.key[1]) == ("'=crate()<b>", 2**60 + 1001)


def test_encode_keeps_ids(cli, fitted, today):
    cli("encode m today.csv --id id -o z.csv")
    cli("encode m today.csv -o z.npy")
    latents, expected = pd.read_csv("z.csv", index_col="id"), np.hstack(fitted.encode(today))
    assert latents.index.tolist() == today.id.tolist()
    assert list(latents)[3:5] == ["mu3", "logvar0"]
    np.testing.assert_allclose(latents, expected)
    np.testing.assert_array_equal(np.load("z.npy"), expected)
    assert np.flatnonzero(np.isnan(expected[:, 0])).tolist() == [11]


@pytest.mark.usefixtures("today")
def test_sample_writes_categories_as_text_in_blocks_that_differ(cli, fitted, monkeypatch):
    monkeypatch.setattr("vaeber.batch.conversions._SAMPLE_CELLS", 70)
    cli("sample m -n 25 --seed 4 -o s.csv")
    rows = pd.read_csv("s.csv")
    expected = pd.DataFrame(fitted.schema.spelled(fitted.sample(10, 4)))
    pd.testing.assert_frame_equal(rows[:10], expected, check_dtype=False)
    assert len(rows.drop_duplicates()) == 25
    assert "also an input" in cli("sample m -o m --overwrite", status=1).err
    assert "must be positive" in cli("sample m -n 0 -o t.csv", status=1).err


def test_dask_scores_a_mixed_frame(fitted, today):
    frames, lazy = pytest.importorskip("dask.dataframe"), pytest.importorskip("vaeber.dask")
    rows = today.drop(11)
    scores, summary = lazy.score(fitted, frames.from_pandas(rows, 2)).compute(scheduler="sync")
    np.testing.assert_array_equal(scores.p_value, fitted.p_value(rows))
    assert summary.rare_share == (scores.p_value <= 0.05).mean()
