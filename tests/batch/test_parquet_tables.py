"""Parquet as other programs write it: folders of parts, checksums, and ids of every type."""

from decimal import Decimal
from pathlib import Path
from uuid import UUID

import numpy as np
import pytest
from jobs import NAMES, columns_of, read, small_model, write_table

from vaeber.batch import ReadOptions, score_files
from vaeber.batch.inputs import Inputs
from vaeber.batch.job import Job
from vaeber.batch.spool import usable_rows

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
SOME_UUID = UUID("f81d4fae-7dec-11d0-a765-00a0c91e6bf6")
BY_ID = ReadOptions(ids="id")


def test_a_damaged_page_is_refused(x):
    options = {"compression": "none", "use_dictionary": False, "write_page_checksum": True}
    pq.write_table(pa.table(list(x.T), NAMES), "x.parquet", **options)
    assert np.array_equal(read("x.parquet"), x)
    cell, path = x[20, 1].tobytes(), Path("x.parquet")
    path.write_bytes(path.read_bytes().replace(cell, cell[:-1] + b"\0"))
    with pytest.raises(ValueError, match=r"x\.parquet: it is damaged .*checksum"):
        read(path)


def test_a_folder_from_dask_gives_its_parts_in_order(x):
    frame = pytest.importorskip("pandas").DataFrame(x, columns=NAMES)
    frame[:10] = np.nan  # which leaves empty parts
    kept = pytest.importorskip("dask.dataframe").from_pandas(frame, npartitions=12).dropna()
    kept.to_parquet("parts", write_metadata_file=True, compute_kwargs={"scheduler": "sync"})
    assert np.array_equal(read("parts"), x[10:])


def test_a_folder_from_spark_gives_its_keys_as_columns(model, x):
    days = {"day=2": "2", "day=10%3A30": "10:30", "day=__HIVE_DEFAULT_PARTITION__": None}
    for row, day in enumerate(days):
        folder = Path("table", day, f"age={row}")
        folder.mkdir(parents=True)
        pq.write_table(pa.table(list(x[[row], :2].T), NAMES[:2]), folder / "part-00000.parquet")
        (folder / ".part-00000.parquet.crc").write_text("crc")
    Path("table/_SUCCESS").touch()
    score_files(model, "table", "out.parquet", read=ReadOptions(ids="day"))
    table = columns_of("out.parquet")
    assert table["day"] == list(days.values())
    assert table["elbo"] == pytest.approx(model.elbo(np.c_[x[:3, :2], :3]).elbo_per_point)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("notes.txt", r"notes\.txt: it is not Parquet"),
        ("old/part", "the folder 'old'"),
        ("_delta_log/0.json", "Delta table"),
        ("_temporary/0", "still being written"),
    ],
)
def test_a_folder_with_other_things_is_refused(x, entry, message):
    Path("parts", entry).parent.mkdir(parents=True)
    Path("parts", entry).write_text("1,2,3\n")
    write_table("parts/part.0.parquet", x)
    with pytest.raises(ValueError, match=message):
        read("parts")


@pytest.mark.usefixtures("model")
@pytest.mark.parametrize("line", ["score m.safetensors", "fit", "report m.safetensors"])
@pytest.mark.parametrize("name", ["part.parquet", "new.parquet"])
def test_no_output_goes_into_an_input_folder(cli, x, line, name):
    Path("parts").mkdir()
    assert "without Parquet parts" in cli(f"{line} parts -o out.csv", 1).err
    write_table("parts/part.parquet", x)
    assert "part of the input" in cli(f"{line} parts -o parts/{name} --overwrite", 1).err


@pytest.mark.parametrize("output", ["out.csv", "out.npy"])
@pytest.mark.parametrize(
    ("column", "text"),
    [
        (pa.array([SOME_UUID.bytes], pa.uuid()), str(SOME_UUID)),
        (pa.array([SOME_UUID.bytes], pa.binary(16)), str(SOME_UUID)),
        (pa.array(["é"], pa.string_view()), "é"),
        (pa.array([3_600_000_000_001], pa.time64("ns")), "01:00:00.000000001"),
        (pa.array([1], pa.time64("us")), "00:00:00.000001"),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_ids_that_become_text(model, x, column, text, output):
    write_table("x.parquet", x[:1], id=column)
    score_files(model, "x.parquet", output, read=BY_ID, top=1)
    assert columns_of(output)["id"] == [text]


def test_a_listed_row_may_have_a_date_that_python_cannot_hold(model, x):
    write_table("x.parquet", x[:1], id=pa.array([3_000_000], pa.date32()))
    assert score_files(model, "x.parquet", read=BY_ID, top=1).top[0]["ids"] == {"id": "10183-09-21"}


def test_features_may_be_views_of_text():
    pq.write_table(pa.table({"a": pa.array(["1.5", None], pa.string_view())}), "x.parquet")
    np.testing.assert_array_equal(read("x.parquet"), [[1.5], [np.nan]])


@pytest.mark.parametrize("name", ["Część", "größe", "名前"])
def test_npy_holds_any_name(model, x, name):
    write_table("x.parquet", x, **{name: range(50)})
    score_files(model, "x.parquet", "out.npy", read=ReadOptions(ids=name))
    assert np.load("out.npy")[name].tolist() == list(range(50))


@pytest.mark.parametrize(
    "column",
    [[[1]], [b"\xff"], pa.array([0], pa.timestamp("s", "No/Where"))],
    ids=["list", "bytes", "zone"],
)
def test_an_id_that_no_output_holds_is_refused_before_any_work(model, x, monkeypatch, column):
    monkeypatch.setattr(Job, "_run_here", lambda *block: pytest.fail("a row was scored"))
    files = [write_table("a.parquet", x, id=range(50)), write_table("b.parquet", x[:1], id=column)]
    with pytest.raises(ValueError, match=r"b\.parquet: column 'id' .* no id"):
        score_files(model, files, "out.npy", read=BY_ID)


@pytest.mark.parametrize("kind", [pa.list_(pa.float32(), 2), pa.list_(pa.float64())])
def test_lists_of_one_length_are_features(kind):
    lists = pa.array([None, [1, 2], [3, None], *[[4, 5]] * 100], kind)
    pq.write_table(pa.table({"v": lists, "a": np.arange(103, dtype=np.float32)}), "v.parquet")
    rows = read("v.parquet")
    assert rows.dtype == kind.value_type.to_pandas_dtype()
    np.testing.assert_array_equal(rows[:4, :2], [[np.nan] * 2, [1, 2], [3, np.nan], [4, 5]])
    assert read("v.parquet", ignore="V").tolist() == [[row] for row in range(103)]
    pq.write_table(pq.read_table("v.parquet")[:0], "empty.parquet")
    model = small_model(["a", "v[1]", "v[0]"])
    assert read(["empty.parquet", "v.parquet"], model)[-1].tolist() == [102, 5, 4]
    with pytest.raises(ValueError, match="lists of 2 values, not of 1"):
        read("v.parquet", small_model(["a", "b", "v[0]"]))


def test_the_flags_for_text_respect_a_columns_type():
    exact = pa.array([Decimal("1.234"), None], pa.decimal128(8, 3))
    pq.write_table(
        pa.table([exact, np.float32([-99.9, 1]), [10**9, 999999999]], NAMES), "t.parquet"
    )
    rows = read("t.parquet", thousands=".", na_values=[-99.9, 999999999])
    np.testing.assert_array_equal(rows, [[1.234, np.nan, 1e9], [np.nan, 1, np.nan]])


@pytest.mark.parametrize("row", [0, 9])
def test_fit_copies_blocks_of_unlike_types(row, monkeypatch):
    monkeypatch.setattr("vaeber.batch.inputs._BLOCK_CELLS", 4)
    flags = [None if at == row else at % 3 == 0 for at in range(10)]
    pq.write_table(pa.table({"flag": flags}), "f.parquet")
    np.save("f.npy", np.int16([[-9 if flag is None else flag] for flag in flags]))
    for inputs in Inputs("f.parquet", ReadOptions()), Inputs("f.npy", ReadOptions(na_values=-9)):
        with usable_rows(inputs, Path(), True) as (rows, missing):
            assert (rows[:, 0].tolist(), missing) == ([f for f in flags if f is not None], 1)


@pytest.mark.parametrize(
    ("before", "message"), [(1, "column 'v' has type list"), (99, "row 99 .* has 1 values, not 2")]
)
def test_lists_of_several_lengths_are_refused(before, message):
    pq.write_table(pa.table({"v": [[1.0, 2.0]] * before + [[3.0]]}), "v.parquet")
    with pytest.raises(ValueError, match=message):
        read("v.parquet")
