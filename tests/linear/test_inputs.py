"""Every form of input gives the result of a clean float64 array, or an error that names it."""

import datetime
import re
from collections import deque
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from vaeber import Vaeber

X = np.arange(15.0).reshape(5, 3) % 4
NAMES = ["a", "b", "c"]


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), offset=1).reshape(x.shape)


FORMS = {
    "list": np.ndarray.tolist,
    "tuples": lambda x: tuple(map(tuple, x)),
    "list of arrays": list,
    "generator": lambda x: (row for row in x.tolist()),
    "generator of generators": lambda x: ((cell for cell in row) for row in x),
    "deque": deque,
    "fractions": lambda x: [[Fraction(a), Decimal(b), int(c)] for a, b, c in x],
    "objects": lambda x: x.astype(object),
    "fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x[::-1], 2, axis=1)[::-1, ::2],
    "unaligned": unaligned,
    "matrix": lambda x: x.view(np.matrix),
    "unmasked": np.ma.masked_invalid,
    "memoryview": memoryview,
    "pandas": pd.DataFrame,
    "pandas, nullable": lambda x: pd.DataFrame(x, columns=NAMES).astype({"a": "Int8", "b": object}),
    "polars": lambda x: pl.DataFrame(x, NAMES).cast({"a": pl.Int8}),
    "arrow": lambda x: pa.table(list(x.T), NAMES),
    "csr": sparse.csr_array,
    "coo": sparse.coo_matrix,
}
FORMS |= {
    code: lambda x, code=code: x.astype(code)
    for code in [*"efgbBhHiIlLqQ", ">f8", ">f4", ">i2", ">u8"]
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_x(backend, form):
    assert Vaeber(FORMS[form](X), backend=backend) == Vaeber(X, backend=backend)


@pytest.mark.parametrize("code", "bhilq?")
def test_signs_and_booleans(backend, code):
    x = (X - 2).astype(code)
    assert Vaeber(x, backend=backend) == Vaeber(x.astype(float), backend=backend)


@pytest.mark.native
@pytest.mark.parametrize("code", ["f4", "f2", ">f8"])
def test_conversion_in_blocks_keeps_the_means(code):
    x = np.random.default_rng(0).normal(size=(9000, 300)).astype(code)
    assert Vaeber(x) == Vaeber(x.astype(float))


def test_memory_map(backend, tmp_path):
    np.save(tmp_path / "x.npy", X.astype(np.float32))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert Vaeber(mapped, backend=backend) == Vaeber(X, backend=backend)


def test_torch_tensors():
    torch = pytest.importorskip("torch")
    x = torch.tensor(X)
    for tensor in (x, x.bfloat16(), x.half(), x.float().requires_grad_(), x.to_sparse(), list(x)):
        assert Vaeber(tensor) == Vaeber(X)
    assert Vaeber(list(x[:, 0].bfloat16().requires_grad_())) == Vaeber(X[:, 0])


@pytest.mark.parametrize("form", [list, np.array, pd.Series, pl.Series, iter])
def test_a_flat_x_is_one_column(form):
    assert Vaeber(form([1.0, 2.0, 4.0])) == Vaeber([[1], [2], [4]])


@pytest.mark.parametrize("form", ["list", "fortran", "pandas", "polars", "arrow", "csr"])
def test_chunks_are_weighted_by_their_rows(backend, form):
    whole = Vaeber(X, backend=backend)
    chunks = (FORMS[form](X[rows]) for rows in (slice(0, 1), slice(1, 1), slice(1, 5)))
    result = Vaeber(chunks, whole, backend=backend)
    np.testing.assert_allclose(result.elbo_per_point, whole.elbo_per_point, rtol=1e-14)
    assert (result.n, result.elbo) == (5, pytest.approx(whole.elbo, rel=1e-14))


def test_later_chunks_are_matched_by_column_name():
    frame = pd.DataFrame(X, columns=NAMES)
    assert Vaeber(iter([frame[:2], frame[2:][NAMES[::-1]]])).elbo == pytest.approx(Vaeber(X).elbo)
    with pytest.raises(ValueError, match="no column named 'c'"):
        Vaeber(iter([frame, frame[NAMES[:2]]]))
    with pytest.raises(ValueError, match="unequal length"):
        Vaeber(iter([frame, frame.assign(d=1)]))


def test_encoder_and_decoder_forms(tmp_path):
    model = {"mu": X[:, :1], "logvar": -X[:, 1:2], "W": X[:1], "b": X[1], "other": 0}
    np.savez(tmp_path / "model.npz", **model)
    expected = Vaeber(X, model, model, latent_dim=9)
    assert expected.latent_dim == 1
    with np.load(tmp_path / "model.npz") as stored:
        assert Vaeber(X, stored, stored) == expected
    columns = pd.DataFrame({"mu": X[:, 0], "logvar": -X[:, 1]})
    assert Vaeber(X, columns, model | {"b": X[1:2].astype(int)}) == expected
    assert Vaeber(X, expected, model) == expected
    assert Vaeber([1, 2], decoder={"W": [3, 4], "b": 5}) == Vaeber(
        [[1], [2]], decoder={"W": [[3], [4]], "b": [5]}
    )


def test_whole_numbers_serve_as_counts():
    assert Vaeber(X, None, None, np.int8(3), 64.0, np.float32(2), np.array(7)) == Vaeber(
        X, None, None, 3, 64, 2, 7
    )


POSTERIOR = {"mu": X[:, :2], "logvar": X[:, :2]}
DECODER = {"W": X[:2], "b": X[0]}
ROW_COUNT = "encoder mu/logvar must have one row per observation"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": []}, "x is empty"),
        ({"x": [[], []]}, "x is empty"),
        ({"x": np.empty((0, 3))}, "x is empty: its shape is (0, 3)"),
        ({"x": iter([])}, "x is empty"),
        ({"x": pd.DataFrame()}, "x is empty"),
        (
            {"x": [[1, 2], [3]]},
            "rows of x have unequal length: row 0 has 2 columns and row 1 has 1",
        ),
        ({"x": [[1, 2], 3]}, "rows of x have unequal length"),
        ({"x": iter([X, X[:, :2]])}, "row 0 has 3 columns and row 5 has 2"),
        ({"x": np.zeros((2, 2, 2))}, "x must have one or two dimensions, got shape (2, 2, 2)"),
        ({"x": 3.0}, "x must have one or two dimensions"),
        ({"x": [[10**400]]}, "x holds a number too large for float64 at row 0, column 0"),
        ({"latent_dim": 0}, "latent_dim must be positive, got 0"),
        ({"latent_dim": 21_202}, "latent_dim must be at most 21,201"),
        ({"latent_dim": 10**12, "stream": "interleaved"}, "latent_dim is too large"),
        ({"n_samples": -1}, "n_samples must be positive, got -1"),
        ({"n_samples": 2.9}, "n_samples must be a whole number, got 2.9"),
        ({"n_samples": 2**31 + 1}, "n_samples must be at most"),
        ({"n_samples": 10**400}, "n_samples must be at most"),
        ({"decoder_scale": 0}, "decoder_scale must be positive"),
        ({"decoder_scale": np.nan}, "decoder_scale must be positive"),
        ({"skip": -1}, "skip must be non-negative, got -1"),
        ({"skip": 2**50 + 1}, "skip must be at most"),
        ({"n_threads": 0}, "n_threads must be positive"),
        ({"n_threads": 10**6}, "n_threads must be at most"),
        ({"stream": "halton"}, "stream must be one of"),
        ({"backend": "gpu"}, "backend must be one of"),
        ({"nan_policy": None}, "nan_policy must be one of"),
        ({"encoder": {"mu": X[:4], "logvar": X[:4]}}, ROW_COUNT),
        ({"encoder": {"mu": X, "logvar": X[:4]}}, ROW_COUNT),
        ({"encoder": {"mu": [], "logvar": []}}, ROW_COUNT),
        ({"x": X[:4], "encoder": POSTERIOR}, ROW_COUNT),
        ({"encoder": POSTERIOR | {"mu": X}}, "encoder mu/logvar must be n-by-m"),
        ({"encoder": POSTERIOR | {"mu": [[1, 2], [3]]}}, "encoder mu/logvar must be n-by-m"),
        ({"encoder": {"mu": X}}, "encoder has no 'logvar' entry"),
        (
            {"decoder": DECODER | {"W": X[:2].T}},
            "decoder W must be m-by-d, here 2-by-3; got 3-by-2",
        ),
        ({"decoder": DECODER | {"W": [[1, 2, 3], [4]]}}, "decoder W must be m-by-d"),
        ({"decoder": DECODER | {"b": [1]}}, "decoder b must have length d, here 3; got 1"),
        ({"decoder": DECODER | {"b": [0, np.inf, 0]}}, "decoder b holds inf at index 1"),
    ],
)
def test_bad_values(arguments, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Vaeber(**{"x": X} | arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"x": x}, f"x must be an array of real numbers, not {type(x).__name__}")
          for x in ("12", b"12", {1: 2}, {1, 2}, None)),
        ({"x": [[1, "2"]]}, "the str '2' at row 0, column 1"),
        ({"x": [b"12", b"34"]}, "row 0 of x must be an array of real numbers, not bytes"),
        ({"x": [{1: 2}]}, "row 0 of x must be"),
        ({"x": np.array([["1"]])}, "x must hold real numbers"),
        ({"x": X + 0j}, "x must hold real numbers, not complex numbers"),
        ({"x": X.astype("M8[D]")}, "x must hold real numbers, not dates"),
        ({"x": [datetime.date(2020, 1, 1)]}, "x must hold real numbers, but has the date"),
        ({"x": pd.DataFrame({"a": [1], "b": pd.to_datetime([0])})}, "column 'b' has type"),
        ({"x": pl.DataFrame({"a": [1], "b": ["2"]})}, "column 'b' has type String"),
        ({"x": pa.table({"a": [1], "b": ["2"]})}, "column 'b' has type string"),
        ({"n_samples": "64"}, "n_samples must be a real number"),
        ({"decoder_scale": 1j}, "decoder_scale must be a real number"),
        ({"encoder": X}, "encoder must be a mapping"),
    ],
)  # fmt: skip
def test_bad_types(arguments, message):
    with pytest.raises(TypeError, match=re.escape(message)):
        Vaeber(**{"x": X} | arguments)


@pytest.mark.parametrize("buffer", [np.empty(3), [0.0] * 3])
def test_a_generator_may_refill_one_buffer(buffer):
    def rows():
        for row in X:
            buffer[:] = row
            yield buffer

    assert Vaeber(rows()) == Vaeber(X)
    assert Vaeber(X, {"mu": rows(), "logvar": X}) == Vaeber(X, {"mu": X, "logvar": X})


@pytest.mark.native
def test_a_long_generator_of_rows_is_read_in_chunks():
    x = np.random.default_rng(0).normal(size=(300, 5000))
    assert Vaeber(iter(x)) == Vaeber(x)
    assert Vaeber(iter([list(x[:2]), list(x[2:5])])).n == 5
    with pytest.raises(ValueError, match="row 300 has 2"):
        Vaeber(iter([*x, [1, 2]]))


def test_numpy_complex_scalars_are_refused():
    with pytest.raises(TypeError, match="complex64"):
        Vaeber(np.array([1.0, np.complex64(1j)], object))
    with pytest.raises(TypeError, match="decoder_scale"):
        Vaeber(X, decoder_scale=np.clongdouble(1))
