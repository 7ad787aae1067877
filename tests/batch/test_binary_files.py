""".npy, IDX and Parquet input."""

import gzip
import os
import pickle
import struct
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from jobs import NAMES, read, small_model

IMAGES = np.arange(5 * 2 * 3, dtype=np.uint8).reshape(5, 2, 3)


def idx(shape, code=8, values=b""):
    return struct.pack(f">HBB{len(shape)}I", 0, code, len(shape), *shape) + values


GOOD = idx(IMAGES.shape, values=IMAGES.tobytes())
ZIPPED = gzip.compress(GOOD, mtime=0)


def read_bytes(content, **options):
    Path("data").write_bytes(content)
    return read("data", **options)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("code", "dtype"), [(8, "u1"), (9, "i1"), (11, ">i2"), (12, ">i4"), (13, ">f4"), (14, ">f8")]
)
def test_idx_of_every_type(code, dtype, pack):
    content = pack(idx(IMAGES.shape, code, IMAGES.astype(dtype).tobytes()))
    assert read_bytes(content).tolist() == IMAGES.reshape(5, 6).tolist()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (GOOD[:3], "cut short"),
        (GOOD[:9], "cut short"),
        (GOOD[:-1], "cut short"),
        (GOOD + b"\0", "goes on after the 5 rows"),
        (idx((5, 2), code=7), "type 0x07 is unknown"),
        (idx(()), "no rows"),
        (idx((0, 3)), "no rows"),
        (idx((3, 0)), "no rows"),
        (idx((2**32 - 1, 28, 28)), "cut short"),
        (idx((1, 2**32 - 1, 2**32 - 1)), "the limit is"),
        (idx((2**32 - 1,) * 255), "the limit is"),
        (ZIPPED[:2], "damaged"),
        (ZIPPED[:-12], "damaged"),
        (ZIPPED[:-8] + bytes(8), "damaged"),
        (ZIPPED[:10] + b"\xff" * 30, "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_idx(content, message):
    with pytest.raises(ValueError, match=f"^data: .*{message}") as error:
        read_bytes(content)
    assert len(str(error.value)) < 200


def test_idx_with_random_damage_is_read_or_refused_by_name():
    random, messages = np.random.default_rng(0), []
    for trial in range(300):
        content = bytearray([GOOD, ZIPPED][trial % 2])
        content[random.integers(2, len(content))] = random.integers(256)
        try:
            assert read_bytes(content).size == IMAGES.size
        except ValueError as error:
            messages.append(str(error))
    assert len(messages) > 100
    assert all(message.startswith("data: ") for message in messages)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["u1", "f2", ">f4", "i8"])
def test_images_are_flattened(dtype, order, monkeypatch):
    monkeypatch.setattr("vaeber.batch.inputs._BLOCK_CELLS", 12)  # two rows at a time
    np.save("images.npy", IMAGES.astype(dtype, order=order))
    assert read("images.npy").tolist() == IMAGES.reshape(5, 6).tolist()


def test_scaling_then_binarising_keeps_missing_values():
    np.save("p.npy", [[0, 127, 128, 255, np.nan]])
    np.testing.assert_array_equal(read("p.npy", scale=255), np.load("p.npy") / 255)
    np.testing.assert_array_equal(read("p.npy", scale=255, binarize=0.5), [[0, 0, 1, 1, np.nan]])


class MakesFolder:
    def __reduce__(self):
        return Path("unpickled").mkdir, ()


def test_nothing_is_unpickled():
    np.save("objects.npy", np.array([MakesFolder()]))
    with pytest.raises(ValueError, match=r"objects\.npy: it is not a whole"):
        read("objects.npy")
    with pytest.raises(ValueError, match="pickle"):
        read_bytes(pickle.dumps(MakesFolder()))
    assert not Path("unpickled").exists()


def test_other_arrays_are_refused():
    np.save("a.npy", np.ones((9, 2), complex))
    np.savez("a.npz", x=IMAGES)
    with pytest.raises(ValueError, match="real numbers, not complex128"):
        read("a.npy")
    with pytest.raises(ValueError, match="not a whole"):
        read_bytes(Path("a.npy").read_bytes()[:-1])
    with pytest.raises(ValueError, match="zip archive"):
        read("a.npz")
    with pytest.raises(ValueError, match="a pipe or a device"):
        read(os.devnull)


def write_parquet(**columns):
    pytest.importorskip("pyarrow.parquet").write_table(
        pytest.importorskip("pyarrow").table(columns), "t.parquet", row_group_size=1
    )
    return "t.parquet"


def test_parquet_columns_of_any_numeric_type():
    path = write_parquet(
        a=[1, None], b=[True, None], c=[Decimal("0.1"), None], d=np.float32([1, 2]), e=["3.5", None]
    )
    np.testing.assert_array_equal(read(path), [[1, 1, 0.1, 1, 3.5], [*[np.nan] * 3, 2, np.nan]])


def test_parquet_by_name_and_its_errors():
    path = write_parquet(age=[3, 6], tags=[[1], [2, 3]], weight=[2, 5], height=[1, 4])
    assert read(path, small_model()).tolist() == [[1, 2, 3], [4, 5, 6]]
    with pytest.raises(ValueError, match="'tags' has type list"):
        read(path)
    with pytest.raises(ValueError, match=r"^data: "):
        read_bytes(Path(path).read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"t\.parquet: row 1 .* column 'a' holds 'x'"):
        read(write_parquet(a=["1", "x"]))


@pytest.mark.parametrize("name", [None, "serial"])
def test_the_index_of_pandas_is_no_feature(name):
    pandas = pytest.importorskip("pandas")
    pytest.importorskip("pyarrow")
    index = pandas.Index([7, 3, 4], name=name)
    pandas.DataFrame(np.eye(3), index, NAMES).to_parquet("t.parquet")
    assert read("t.parquet").tolist() == np.eye(3).tolist()
