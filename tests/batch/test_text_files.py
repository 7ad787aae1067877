"""CSV and TSV files as people save them give the right rows, or an error that names the cause."""

import csv
import gzip
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from builders import random_model
from jobs import NAMES, read, small_model

from vaeber.batch import ReadOptions
from vaeber.batch.inputs import Inputs
from vaeber.cli.display import cautions

pytest.importorskip("pyarrow")
pytest.importorskip("duckdb")

ROWS = [[1.5, 70, -3], [1.234, 55.25, 4], [2, 1e-3, 5]]
HEADER, BODY = "height,weight,age\n", "1.5,70,-3\n1.234,55.25,4\n2,1e-3,5\n"
CLEAN = HEADER + BODY
ALIGNED = "".join("{:>8}{:>9}{:>7}\n".format(*line.split(",")) for line in CLEAN.splitlines())
NAN = np.nan


def european(text):
    return text.replace(",", ";").replace(".", ",")


def numbered(header, first=0):
    return header + "".join(f"{first + i},{line}" for i, line in enumerate(BODY.splitlines(True)))


@pytest.fixture
def parse(tmp_path):
    def run(text, model=None, **options):
        path = tmp_path / "data.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read(path, model, **options)

    return run


@pytest.fixture
def tiny_batches(monkeypatch):
    monkeypatch.setattr("vaeber.data.formats.delimited._BLOCK_BYTES", 256)


SAME = {
    "clean": CLEAN,
    "no header": BODY,
    "byte-order mark": "\ufeff" + CLEAN,
    "byte-order mark, no header": "\ufeff" + BODY,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": european(CLEAN),
    "decimal commas, no header": european(BODY),
    "decimal commas and tabs": european(BODY).replace(";", "\t"),
    "decimal commas under a title": "Survey, 2024\r\n\r\n" + european(CLEAN),
    "blank lines": "\n\n" + CLEAN.replace("\n", "\n\n"),
    "blank lines, no header": "\n  \n" + BODY,
    "a line of spaces": CLEAN.replace("-3\n", "-3\n   \n"),
    "title": "Survey\n\n" + CLEAN,
    "title, no header": "Survey of 2024\n" + BODY,
    "padded title": "Survey,,\n,,\n" + CLEAN,
    "title of two lines": '"Survey\nof 2024",,\n' + CLEAN,
    "comments": "# exported 2024-01-02\n# by hand\n" + CLEAN,
    "comments, no header": "# exported 2024-01-02\n# by hand\n" + BODY,
    "numpy.savetxt": "# " + CLEAN,
    "sep line, no header": "sep=,\n" + BODY,
    "sep line": "sep=;\n" + european(CLEAN),
    "pandas index": numbered("," + HEADER),
    "pandas index, read and saved again": numbered("Unnamed: 0," + HEADER),
    "R write.csv": numbered('"","height","weight","age"\n', 1),
    "R write.table": numbered(HEADER, 1).replace(",", "\t"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": HEADER + BODY.replace("\n", ",\n"),
    "trailing separator in the header": HEADER.replace("\n", ",\n") + BODY,
    "separator rows at the end": CLEAN + ",,\n,,\n",
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "spaces": CLEAN.replace(",", ", "),
    "letter case": CLEAN.upper(),
    "units": HEADER + "m,kg,years\n" + BODY,
    "some units, under a title": "Survey\n" + HEADER + "[m],[kg],\n\n" + BODY,
    "single spaces": CLEAN.replace(",", " "),
    "aligned": ALIGNED,
    "aligned, no header": ALIGNED.partition("\n")[2],
    "aligned, with units": ALIGNED.replace("age\n", "age\n  m  kg  years\n\n"),
    "aligned by spaces and tabs": ALIGNED.replace("\n  ", "\n\t"),
    "numpy.savetxt with spaces": "# " + CLEAN.replace(",", " "),
    "aligned, under a comment": "# my results\n" + ALIGNED,
    "aligned, under a comment, no header": "# my results\n" + BODY.replace(",", " "),
    "R write.table with spaces": '"height" "weight" "age"\n' + numbered("").replace(",", " "),
    "units with a digit": HEADER + "1/s,10^9/L,\n" + BODY,
    "pandas to_string": numbered(HEADER).replace(",", "   "),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("names", [NAMES, None])
@pytest.mark.parametrize("form", SAME)
def test_same_rows_as_the_clean_file(parse, form, names):
    assert parse(SAME[form], small_model(names)).tolist() == ROWS


@pytest.mark.parametrize(
    ("text", "message", "options"),
    [
        ("0,1,2\n" + BODY, "counts 0, 1.*--header or --no-header", {"header": True}),
        (numbered(",0,1,2\n"), "counts 0, 1", {"header": True}),
        ("height,2023,2024\n" + BODY, "with the text 'height'", {"header": True}),
        ("Survey,,\n" + BODY, "--skip-rows 1", {"skip_rows": 1}),
        ("2019,2020,2021\n" + BODY, "run of years.*--header or --no-header", {"header": True}),
        (numbered(",2010,2000,1990\n"), "run of years", {"header": True}),
        (CLEAN.encode("utf-16"), "--encoding", {"encoding": "utf-16"}),
        (("Größe\n" + CLEAN).encode("cp1252"), "--encoding", {"encoding": "cp1252"}),
        (CLEAN.replace(",", ":"), "--delimiter", {"delimiter": ":"}),
        (numbered("name," + HEADER).replace("\n0", "\nx"), "--id or --ignore", {"ignore": "name"}),
    ],
)
def test_the_flag_that_the_error_names_settles_it(parse, text, message, options):
    with pytest.raises(ValueError, match=f"data.csv: .*{message}"):
        parse(text)
    assert parse(text, **options).tolist() == ROWS


def test_counting_first_row_can_be_data_or_the_names_of_the_model(parse):
    assert parse("0,1,2\n" + BODY, header=False).tolist() == [[0, 1, 2], *ROWS]
    assert parse("0,1,2\n" + BODY, small_model(("0", "1", "2"))).tolist() == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "1,tall,3\n", r"row 3 \(counting from 0\), column 'weight' holds 'tall'"),
        (CLEAN + "1,2,x\ny,2,3\n", "row 3 .* column 'age'"),
        (CLEAN + "1,2\n" + BODY, "row 3 .* has 2 fields"),
        (CLEAN + "\n1,2,3,4\n" + BODY, "row 3 .* has 4 fields"),
        ("Survey\n\n" + CLEAN + "1,2\n", "row 3 .* has 2 fields"),
        ("1,2\n" + BODY, "row 0 .* has 2 fields"),
        ("7\n" + BODY, "row 0 .* has 1 fields"),
        ("oops,2\n" + BODY, "line 1"),
        ("oops,2,3\n" + BODY, "line 1 could be a header or data"),
        ("1,2\n" + CLEAN, "row 0"),
        (BODY + CLEAN, "row 3 .* holds 'height'"),
        (CLEAN + '"1,234.5",2,3\n', "--thousands ,"),
        (ALIGNED + "  1    3\n", "row 3 .* has 2 fields between spaces"),
        (ALIGNED + '1 2 "3\n4" 5 6\n', "row 3 .* opens a quote"),
        (HEADER + "tall,,\n" + BODY, "row 0 .* holds 'tall'"),
        (HEADER + "<0.5,<0.1,x\n" + BODY, "row 0 .* holds '<0.5'"),
        (HEADER + "m kg\n" + BODY, "row 0 .* has 1 fields"),
        ("mass    len\n3 750   39.1\n4 800   39.5\n", "may hold a space"),
        ("   Model Year   mpg\n0          70  18.5\n1          71  15.5\n", "may hold a space"),
        (HEADER + "m,kg,1\n" + BODY, "row 0 .* holds 'm'"),
        ("a\n1 234\n2 345\n", "--thousands ' '"),
        (european(CLEAN) + "1.234;2;3\n", "'1.234'.*--thousands ."),
        (CLEAN + "0x10,2,3\n", "holds '0x10'"),
        ("a\n1,5\n2,5\n", "--delimiter ';'"),
        ("a,a,b\n" + BODY, "more than one column is named 'a'"),
        (HEADER, "no rows"),
        ("\n \n", "no rows"),
        ("", "empty"),
    ],
)
def test_refusals(parse, text, message):
    with pytest.raises(ValueError, match=f"data.csv: .*{message}"):
        parse(text)


@pytest.mark.parametrize(("mark", "other"), [".,", ",."])
def test_a_mark_that_could_group_thousands_needs_the_flag(parse, mark, other):
    text = f"a;b\n1{mark}234;5\n12{mark}000;6\n"
    with pytest.raises(ValueError, match="group thousands: pass --decimal"):
        parse(text)
    assert parse(text, decimal=mark).tolist() == [[1.234, 5], [12, 6]]
    assert parse(text, thousands=mark).tolist() == [[1234, 5], [12000, 6]]
    with pytest.raises(ValueError, match=rf"--thousands \{mark}"):
        parse(text, decimal=other)


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize(
    ("line", "mark"),
    [
        ('"3,750","-1,234,567.5"', ","),
        ('"3,750","-12,34,567.5"', ","),
        ("3.750;-1.234.567,5", "."),
        ("3 750;-1\xa0234\u202f567,5", " "),
        ("3'750;-1\u2019234'567.5", "'"),
    ],
)
def test_thousands(parse, line, mark, header):
    text = ("a;b\n" if ";" in line else "a,b\n") * header + f"{line}\n" * 2
    assert parse(text, thousands=mark).tolist() == [[3750, -1234567.5]] * 2
    with pytest.raises(ValueError, match=re.escape(f"--thousands {shlex.quote(mark)}")):
        parse(text)


@pytest.mark.parametrize("cell", ["1,5", "0,125", "1234,567", "1.234,567"])
def test_a_separator_out_of_place_is_never_dropped(parse, cell):
    with pytest.raises(ValueError, match=f"row 1 .* holds '{cell}'"):
        parse(f"a;b\n1;2\n{cell};3\n", thousands=",")


def test_aligned_text_with_a_quoted_name_after_a_tab(parse):
    text = '18.0   8   ?\t"ford  torino"\n15.0   6   165.0\t"buick 320"\n' * 2
    rows = parse(text, ignore="column3")
    np.testing.assert_array_equal(rows, [[18, 8, NAN], [15, 6, 165]] * 2)


def test_aligned_text_with_decimal_commas(parse):
    assert parse(european(ALIGNED), delimiter="spaces").tolist() == ROWS


def test_spaces_within_cells_part_nothing(parse):
    assert parse("room\ta\nRoom 1\t5\nRoom 2\t6\n", ignore="room").tolist() == [[5], [6]]
    np.testing.assert_array_equal(parse("1  3\n4 5 6\n", delimiter=" "), [[1, NAN, 3], [4, 5, 6]])


def test_rows_without_values_stay_rows(parse):
    np.testing.assert_array_equal(parse("id\tx\nRoom 1\t\nRoom 2\t\n", ids="id"), [[NAN]] * 2)
    np.testing.assert_array_equal(parse("id,x\nctrl,NA\n1,2.5\n", ids="id"), [[NAN], [2.5]])
    np.testing.assert_array_equal(parse("Sensor 1\nNA\n2.5\n"), [[NAN], [2.5]])


def test_commas_within_the_numbers_of_one_column(parse):
    assert parse("1,234.5\n2,345\n17\n", thousands=",").tolist() == [[1234.5], [2345], [17]]
    assert parse("mass\n1.234,5\n2.345,5\n", thousands=".").tolist() == [[1234.5], [2345.5]]
    with pytest.raises(ValueError, match="has 2 fields and the rows have 3"):
        parse("mass,len\n1,234,5.5\n2,345,6.5\n", thousands=",")


def test_skipped_units_are_reported():
    Path("u.csv").write_text(HEADER + "m,kg,\n" + BODY)
    lines = list(cautions(Inputs("u.csv", ReadOptions()).notes))
    assert lines == ["Skipped as units, under the header of u.csv: m, kg."]


@pytest.mark.parametrize("first", ["1990,2004", "2020,2020,2020", "1999,2000,2005", "7,8,9"])
def test_other_first_rows_of_whole_numbers_are_data(parse, first):
    assert len(parse(f"{first}\n{first}\n")) == 2


def test_further_missing_values(parse):
    text = "n.D.,-9999,1\n-,-9999.0,2.5\n3,4,\xc9\n"
    rows = parse(text, na_values=["N.d.", "-", -9999, "\xe9"])
    np.testing.assert_array_equal(rows, [[NAN, NAN, 1], [NAN, NAN, 2.5], [3, 4, NAN]])
    with pytest.raises(ValueError, match="--na-values"):
        parse("a,b,c\n1,2,3\n" + text)


@pytest.mark.parametrize(("dtype", "code"), [("f4", -99.9), ("f8", -99.9), ("i2", -9999)])
def test_a_number_means_missing_in_any_format(dtype, code):
    np.save("x.npy", np.array([[1, code], [-99, 4]], dtype))
    np.testing.assert_array_equal(read("x.npy", na_values=code), [[1, NAN], [-99, 4]])


@pytest.mark.usefixtures("tiny_batches")
def test_values_change_their_look_late_in_the_file(parse):
    whole = "a;b\n" + "1;2\n" * 500
    assert parse(whole + "0,5;1e3\n")[-2:].tolist() == [[1, 2], [0.5, 1000]]
    for late, message in [
        ("1.234;2", "--decimal . or --thousands"),
        ("1;x", "'x'"),
        ("1", "1 fields"),
    ]:
        with pytest.raises(ValueError, match=f"row 500 .*{message}"):
            parse(f"{whole}{late}\n")
    with pytest.raises(ValueError, match=r"row 500 .* has no header"):
        parse("1,2,\n" * 500 + "1,2,3\n")


def test_missing_values_and_truth_values(parse):
    rows = parse("NA,,n/a\nTrue,FALSE,-Inf\n#N/A, NaN ,null\n?,#DIV/0!,#REF!\n")
    np.testing.assert_array_equal(rows, [[NAN] * 3, [1, 0, -np.inf], *[[NAN] * 3] * 2])


@pytest.mark.parametrize(("header", "full", "empty"), [("a,b", "1,1", ","), ("a", "1", "")])
@pytest.mark.usefixtures("tiny_batches")
def test_empty_rows_keep_their_place_except_at_the_end(header, full, empty):
    Path("e.csv").write_text("\n".join([header, empty, full, *[empty] * 600, full, empty, ""]))
    kept = [NAN, 1, *[NAN] * 600, 1]
    for policy, expected in {None: kept, "keep": [*kept, NAN], "skip": [1, 1]}.items():
        inputs = Inputs("e.csv", ReadOptions(empty_rows=policy))
        np.testing.assert_array_equal(np.vstack([b.x for b in inputs.blocks()])[:, 0], expected)
        assert inputs.notes["empty_rows_skipped"] == 604 - len(expected)


def test_columns_are_matched_by_name(parse):
    text = "age,note,weight,height\n3,x,2,1\n"
    assert parse(text, small_model()).tolist() == [[1, 2, 3]]
    with pytest.raises(ValueError, match=r"data\.csv: no column is named 'age'"):
        parse(text.replace("age", "years"), small_model())
    with pytest.raises(ValueError, match="3 features are needed, but it has 4"):
        parse(text, small_model(None))


def test_spaces_and_underscores_in_a_name_are_alike(parse):
    model = small_model(["model_year", "a b", "A_B"])
    assert parse("A_B,Model  Year,a b\n3,1,2\n", model).tolist() == [[1, 2, 3]]
    with pytest.raises(ValueError, match="more than one column is named 'model_year'"):
        parse("A_B,Model Year,a b,model year\n3,1,2,4\n", model)
    with pytest.raises(ValueError, match="no column is named 'A_B'"):
        parse("Model Year,a b\n1,2\n", model)


def test_later_files_follow_the_first_header():
    Path("a.csv").write_text("a,b\n1,2\n")
    Path("b [copy].csv").write_text("B;A\n4;3\n")
    assert read(["a.csv", "b [copy].csv"]).tolist() == [[1, 2], [3, 4]]


def test_an_id_column_without_a_header(parse):
    assert parse("x,1,2\ny,3,4\n", ids="column0").tolist() == [[1, 2], [3, 4]]


def test_a_stray_quote_cannot_swallow_rows(parse):
    assert parse('a,note\n1,"two\nlines"\n2,5" nail\n', ignore="note").tolist() == [[1], [2]]
    with pytest.raises(ValueError, match="quote"):
        parse('a,note\n1,ok\n2,"open\n3,lost\n4,lost\n', ignore="note", delimiter=",")


def test_a_row_of_totals_is_refused(parse):
    with pytest.raises(ValueError, match="last row is labelled 'Total'"):
        parse("id,a\nx,1\ny,2\nTotal,3\n", ids="id")


def test_text_gives_back_every_bit(parse):
    random = np.random.default_rng(0)
    x = random.normal(size=(300, 4)) * 10.0 ** random.integers(-300, 300, (300, 4))
    text = "\n".join(",".join(map(repr, row)) for row in x.tolist())
    assert parse(text).tolist() == parse(european(text)).tolist() == x.tolist()


def test_a_first_row_of_missing_values_is_no_header():
    Path("r.csv").write_text('"","a","b"\n"first",NA,NA\n"second",1,2\n')
    np.testing.assert_array_equal(read("r.csv"), [[np.nan, np.nan], [1, 2]])


@pytest.mark.parametrize("rows", ["0.5,2,0\n1.5,5,1\n", "7,2,0\n7,5,1\n"])
def test_a_header_that_lacks_its_last_name_shifts_no_column(rows):
    Path("short.csv").write_text("a,b\n" + rows)
    with pytest.raises(ValueError, match="add the missing name"):
        read("short.csv")


@pytest.mark.parametrize("row", [0, 3, 300])
@pytest.mark.parametrize("text", ["x" * 200_000, 'a, "b"\n' * 30_000], ids=["a line", "many lines"])
def test_a_long_cell(text, row):
    rows = [[text if index == row else "note", index, 2] for index in range(400)]
    with open("long.csv", "w", newline="") as file:
        csv.writer(file).writerows([["note", "a", "b"], *rows])
    assert read("long.csv", ignore="note").tolist() == [cells[1:] for cells in rows]


def test_a_header_of_numbers_that_data_could_hold_is_in_doubt():
    Path("r.csv").write_text("3,1,2\n1,1,3\n2,5,3\n")
    model = small_model(["1", "2", "3"])
    with pytest.raises(ValueError, match=r"line 1 could be a header or data.*--no-header"):
        read("r.csv", model)
    assert read("r.csv", model, header=True).tolist() == [[1, 3, 1], [5, 3, 2]]
    assert len(read("r.csv", model, header=False)) == 3


def test_two_years_are_a_header_for_a_model_that_has_them():
    Path("y.csv").write_text("2021,2020\n1,2\n")
    model = random_model(2, likelihood="fixed", feature_names=["2020", "2021"])
    assert read("y.csv", model).tolist() == [[2, 1]]
