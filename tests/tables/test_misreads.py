"""Files that a careless reader would take for other values or fewer patients, without a word."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pyreadstat
import pytest

from flower_secure.errors import FileError
from flower_secure.tables.schema import Schema
from flower_secure.tables.table import Reading, read_columns

ID = {"name": "id", "type": "unused", "tier": "identifier"}


def read(path, decimal=None, **keys):
    """Read the column x, which is a number unless it is given categories."""
    kind = {"type": "category"} if "categories" in keys else {"type": "number", "range": (0, 200)}
    schema = Schema(columns=[ID, {"name": "x"} | kind | keys], patient_column="id", decimal=decimal)
    return read_columns(path, schema, Reading(["x"]))


def labelled(tmp_path, labels):
    frame = pd.DataFrame({"id": range(len(labels)), "x": range(1, len(labels) + 1)})
    words = {"x": dict(enumerate(labels, 1))}
    pyreadstat.write_dta(frame, path := tmp_path / "a.dta", variable_value_labels=words)
    return path


@pytest.mark.parametrize(
    "text",
    [
        'id\tnote\tx\n1\tok\t50\n2\t"\t51\n3\tok\t52\n\n4\t"\t53\n',
        'id,x,note\r\n1,50,ok\r\n2,51,"cut off\r\n3,52,a wound of 2"\r\n',
    ],
)
def test_stray_quotation_marks_swallow_no_rows(write, text):
    with pytest.raises(FileError, match="row 3: a quotation mark joins lines"):
        read(write(text))


def test_a_cell_may_have_several_lines(write):
    text = 'id,x,note\n1,50,"fever, cough\nrash, itch, pain"\n2,51,"well\n"\n3,52,"a\n\nb"\n'
    assert read(write(text)).numbers("x").tolist() == [50, 51, 52]


@pytest.mark.parametrize("text", ["10⁵", "12.5¹", "1 ²³⁴"])
def test_raised_digits_make_no_other_number(write, text):
    with pytest.raises(FileError, match="row 3, column 'x': not a number"):
        read(write(f"id,x\n1,50\n2,{text}\n"))


def test_a_unit_with_raised_digits_keeps_its_plain_spelling(write):
    table = read(write("id,x\n1,10⁹/L\n2,10⁵\n3,105\n"), categories=["109/L", "10⁵", "105"])
    assert table.codes("x").tolist() == [0, 1, 2]


@pytest.mark.parametrize("word", ["#REF!", "#NAME?", "UNKNOWN", "None", "-", r"\N"])
def test_rows_without_an_id_are_not_one_patient(write, word):
    assert read(write(f"id,x\n1-UNK,50\n1-UNK,50\nDK,5\nDK,5\n{word},51\n")).count_patients() == 3
    with pytest.raises(FileError, match="row 3 and 1 more, column 'id': the patient is missing"):
        read(write(f"id,x\n1,50\n{word},51\n{word},52\n"))


@pytest.mark.parametrize(
    ("name", "kind", "limit"),
    [("a.xlsx", "i8", 10**15), ("a.parquet", "f8", 2**53), ("a.parquet", "f4", 2**24)],
)
def test_ids_that_the_file_may_have_rounded_are_refused(write, name, kind, limit):
    def with_ids(ids):
        return read(write(pd.DataFrame({"id": ids, "x": 50}), name))

    assert with_ids(np.array([limit - 2, limit - 1], kind)).count_patients() == 2
    assert with_ids([str(limit), str(limit + 1)]).count_patients() == 2
    with pytest.raises(FileError, match=r"row [23], column 'id': the id has more digits"):
        with_ids(np.array([limit - 1, limit + 1], kind))


def test_so_are_ids_that_were_written_out_as_floats(write):
    assert len(read(write("id,x\n1e+05,50\n"))) == 1
    with pytest.raises(FileError, match="rounded the id"):
        read(write("id,x\n1.10101199003071e+17,50\n"))


@pytest.mark.parametrize(
    ("categories", "expected"),
    [
        (["0", "1", "2", "3+"], [0, 1, 2, 3]),
        (["1", "2", "3+"], [3, 0, 1, 2]),
        (["1", "2", "3", "4"], [0, 1, 2, 3]),
    ],
)
def test_a_category_goes_by_labels_or_by_codes_and_never_by_both(tmp_path, categories, expected):
    table = read(labelled(tmp_path, ["0", "1", "2", "3+"]), categories=categories, other=True)
    assert table.codes("x").tolist() == expected


def test_a_code_is_not_taken_for_the_number_that_it_stands_for(tmp_path):
    assert read(labelled(tmp_path, ["1.0", "some", "3"])).numbers("x").tolist() == [1, 2, 3]
    with pytest.raises(FileError, match="value label is another number"):
        read(labelled(tmp_path, ["18", "19", "25"]))


def test_a_month_of_spss_is_its_number(tmp_path):
    frame = pd.DataFrame({"id": [1, 2], "x": [5, 12]})
    pyreadstat.write_sav(frame, path := tmp_path / "a.sav", variable_format={"x": "MONTH9"})
    assert read(path, categories=["5", "12"], other=True).codes("x").tolist() == [0, 1]


def test_one_cell_of_bytes_leaves_the_others_their_text(write):
    path = write(pd.DataFrame({"id": [1, 2, 3], "x": [b"low", b"high", b"h\xf6g"]}), "a.parquet")
    assert read(path, categories=["low", "high"], other=True).codes("x").tolist() == [0, 1, 2]


def test_a_labs_limit_is_no_code_for_missing(write):
    table = read(write("id,x\n1,>99\n2,99\n3,50\n"), censored="limit", missing=["99"])
    np.testing.assert_array_equal(table.numbers("x"), [99, np.nan, 50])


def test_a_mean_above_other_summaries_is_no_patient(write):
    with pytest.raises(FileError, match="row 5: it seems to be a row of totals"):
        read(write("id,x\n1,50\n2,60\n,\nMean,55\nSD,7\n"))


def test_a_date_of_digits_alone_needs_them_all(write):
    def days(text):
        schema = Schema(columns=[ID, {"name": "x", "type": "unused"}], date_format="%d%m%Y")
        return read_columns(write(f"id,x\n1,{text}\n"), schema, Reading([], ["x"])).numbers("x")

    assert days("01121970") == 334
    with pytest.raises(FileError, match="not a date that can be read for sure"):
        days("1121970")


@pytest.mark.parametrize(
    ("cell", "decimal", "keys", "code"),
    [
        ("1,000", ",", {"categories": ["1", "1000"]}, 0),
        ("1.000", ".", {"categories": ["1", "1000"]}, 0),
        ("1,125", ",", {"categories": ["1.125", "2"]}, 0),
        ("1,000", None, {"categories": ["500", "1,000"]}, 1),
        ("1,000", None, {"categories": ["1", "1,000"], "as_text": True}, 1),
        ("9,999", None, {"categories": ["1", "2"], "missing": ["9,999"]}, -1),
        ("<1,000", None, {"categories": ["<1,000", "more"]}, 0),
        ("1,000", None, {"categories": ["500", "1"]}, None),
        ("1,000", ".", {"categories": ["1", "1000"], "similar": "same"}, None),
        ("1.000", ",", {"categories": ["1", "1000"]}, None),
        ("1.000", None, {"categories": ["500", "1000"], "other": True}, None),
        ("1,000", ".", {"categories": ["2", "1000"], "missing": ["1"]}, None),
        ("1", None, {"categories": ["500", "1,000"]}, None),
        ("1", ".", {"missing": ["1,000"]}, None),
        ("9,999", ".", {"missing": ["9,999"]}, None),
        ("9.999", ",", {"missing": ["9.999"]}, None),
    ],
)
def test_a_thousand_is_not_taken_for_one(write, cell, decimal, keys, code):
    doubt = pytest.raises(FileError, match=r"row 2, column 'x': .* decimal or thousands")
    with doubt if code is None else nullcontext():
        assert read(write(f"id;x\n1;{cell}\n"), decimal, **keys).codes("x").tolist() == [code]


def test_a_value_label_of_a_thousand_is_not_taken_for_one(tmp_path):
    path = labelled(tmp_path, ["500", "5,000"])
    for categories in (["500", "5,000"], ["1", "2"]):
        assert read(path, categories=categories).codes("x").tolist() == [0, 1]
    with pytest.raises(FileError, match="decimal or thousands"):
        read(path, categories=["500", "5"])


def test_a_single_row_that_is_wider_than_the_header_may_be_shifted(write):
    with pytest.raises(FileError, match="row 2: it has 4 fields, and row 1 has 3"):
        read(write("id,x,note\n1,70,5,\n"))


@pytest.mark.parametrize(
    "text", ["id,note,x,\n1,a,50\n2,b,3,51\n3,c,52\n", "id,note,x\n1,a,50,\n2,51,\n3,c,52,\n"]
)
def test_a_separator_at_the_end_of_other_rows_hides_no_shifted_row(write, text):
    with pytest.raises(FileError, match=r"row 3: it has \d fields, and row 2 has"):
        read(write(text))
    lines = text.splitlines()
    assert read(write("\n".join(lines[:2] + lines[3:]))).numbers("x").tolist() == [50, 52]


def test_the_first_row_of_a_file_without_a_header_may_be_the_shifted_one(write):
    columns = [
        ID,
        {"name": "note", "type": "unused"},
        {"name": "x", "type": "number", "range": (0, 200)},
    ]
    with pytest.raises(FileError, match="row 1: it has 3 fields, and row 2 has 4"):
        read_columns(
            write("2,51,\n1,a,50,\n3,c,52,\n"), Schema(columns=columns, header=False), None
        )


@pytest.mark.parametrize("layout", ["%m/%d/%y", "%x"])
def test_a_year_of_two_digits_makes_no_date_in_the_future_or_of_a_placeholder(write, layout):
    def days(last):
        schema = Schema(columns=[ID, {"name": "x", "type": "unused"}], patient_column="id")
        path = write(f"id,x\n1,01/02/70\n2,{last}\n")
        return read_columns(path, schema, Reading(["x"], ["x"], layout)).numbers("x").tolist()

    assert (days("01/01/01"), days("2150-03-04")) == ([1, 11323], [1, 65806])
    with pytest.raises(FileError, match=r"row 3, column 'x': .* four digits"):
        days("01/01/68")
    for placeholder in ("12/31/99", "01/01/00"):
        with pytest.raises(FileError, match=r"row 3, column 'x': .* an open end"):
            days(placeholder)
