import gzip
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from flower_secure.errors import FileError, SettingError
from flower_secure.tables import limits
from flower_secure.tables.drafting import draft_schema
from flower_secure.tables.features import digest
from flower_secure.tables.table import read_table


def text(frame, **options):
    return frame.to_csv(index=False, **options)


def with_cell(frame, column, value):
    """Change the cell in row 7 of the file."""
    frame = frame.astype({column: object})
    frame.loc[5, column] = value
    return frame


SAME_TABLE = {
    "semicolons": lambda f: text(f, sep=";"),
    "comments": lambda f: "#Who,Age,Cost,Sex,Test,Stage,Outcome\n#1,1,1,1,1,1,1\n" + text(f),
    "thousands": lambda f: text(f.assign(cost=f.cost.map("{:,.2f}".format))),
    "tabs": lambda f: text(f, sep="\t"),
    "title": lambda f: "Export, May\n\nBy,Someone\n" + text(f),
    "group names": lambda f: "Who,,Money,Clinic,More,Extra,\n" + text(f),
    "empty rows": lambda f: text(f).replace("\n", "\n\n,,,,,,\n  \n", 3),
    "windows": lambda f: "\ufeff" + text(f).replace("\n", "\r\n"),
    "upper case": lambda f: text(f).upper(),
    "spaces": lambda f: text(f).replace(",", " , "),
    "combining accent": lambda f: text(f).replace("è", "e\u0300", 3),
    "codes as floats": lambda f: text(f.astype({"stage": float, "patient_id": float})),
    "reversed columns": lambda f: text(f.iloc[:, ::-1]),
    "extra column": lambda f: text(f.assign(extra="a\nb")),
    "trailing separator": lambda f: text(f).replace("\n", ",\n"),
}


@pytest.mark.parametrize("rewrite", SAME_TABLE.values(), ids=SAME_TABLE)
def test_other_spellings_give_the_same_table(frame, schema, write, rewrite):
    clean = digest(read_table(write(frame), schema))
    path = write(rewrite(frame))
    assert digest(read_table(path, schema)) == clean
    redrafted = draft_schema([path], label="outcome", patient_column="patient_id")
    assert redrafted.column("cost").range == schema.column("cost").range


@pytest.mark.parametrize(
    "above", ["#The key\tYears\tKilos\n#1\t1\t1\n", "# a, b\n# c, d\n" * 20, "#"]
)
def test_a_draft_looks_past_comments(frame, write, above):
    path = write(above + text(frame[["patient_id", "age", "cost"]].head(25), sep="\t"))
    schema = draft_schema([path])
    assert [column.name for column in schema.columns[1:]] == ["age", "cost"]
    assert read_table(path, schema).numbers("age").tolist() == frame.age[:25].tolist()


@pytest.mark.parametrize("separator", [";", ","])
def test_a_draft_writes_a_decimal_comma_down(frame, schema, write, separator):
    path = write(text(frame, sep=separator, decimal=","))
    with pytest.raises(FileError, match=r"row 2 and \d+ more, column 'cost'.*decimal = \",\""):
        read_table(path, schema)
    drafted = draft_schema([path], label="outcome", patient_column="patient_id")
    assert (schema.decimal, drafted.decimal) == (None, ",")
    assert digest(read_table(path, drafted)) == digest(read_table(write(frame), schema))


def test_one_comma_decides_nothing_for_a_draft_or_another_column(frame, write):
    frame = with_cell(frame.assign(cost=(frame.cost / 500 + 2).map("{:.3f}".format)), "age", "70,5")
    path = write(frame, sep="\t")
    with pytest.raises(FileError, match=r"column 'cost'.*--decimal"):
        draft_schema([path])
    with pytest.raises(
        FileError, match="row 7, column 'age': the schema's decimal mark is a point"
    ):
        read_table(path, draft_schema([path], decimal="."))


@pytest.mark.parametrize("name", ["a.csv.gz", "a.xlsx", "a.parquet"])
def test_other_formats_give_the_same_table(frame, schema, write, name):
    frame.loc[3, ["cost", "sex"]] = None
    table = read_table(write(frame, name), schema)
    assert table.name == "a"
    assert digest(table) == digest(read_table(write(frame), schema))


def test_a_workbook_may_have_a_cover_sheet_and_numbers_as_text(frame, schema, write, tmp_path):
    frame.loc[:1, "cost"] = [1234, 1.234]
    german = frame.cost.map("{:,.2f}".format).str.translate(str.maketrans(".,", ",."))
    typed = frame.assign(cost=german.astype(object).where(frame.index % 2 == 0, frame.cost))
    typed.loc[0, "cost"] = "1.234"
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        pd.DataFrame({"Column": list(frame)}).to_excel(book, sheet_name="Cover")
        typed.to_excel(book, sheet_name="Data", startrow=2, startcol=1, index=False)
    table = read_table(tmp_path / "book.xlsx", schema.model_copy(update={"decimal": ","}))
    assert digest(table) == digest(read_table(write(frame), schema))
    assert len(draft_schema([tmp_path / "book.xlsx"]).columns) == 7


def test_files_without_a_header_are_read_by_position(frame, write):
    path = write(with_cell(frame, "age", "?"), header=False)
    schema = draft_schema([path], label="column_7")
    table = read_table(path, schema)
    assert len(table) == len(frame)
    assert np.flatnonzero(np.isnan(table.numbers("column_2"))).tolist() == [5]
    unlabelled = write(frame.drop(columns="outcome"), header=False)
    assert len(read_table(unlabelled, schema, labelled=False)) == len(frame)
    with pytest.raises(FileError, match="6 columns and no header"):
        read_table(unlabelled, schema)
    with pytest.raises(FileError, match="row 1: it seems to be a title"):
        read_table(write("Export,,,,,,\n" + text(frame, header=False)), schema)
    assert digest(read_table(write(frame, header=False, sep=";"), schema)) == digest(
        read_table(write(frame, header=False), schema)
    )


def test_a_column_without_a_name_goes_by_its_place(write):
    schema = draft_schema([write("a,,\n" + "x,,1\ny,,2\n" * 20)], wanted={"a": "any"})
    assert read_table(write("a,,\nx,2,1\ny,,2\n"), schema).codes("column_3").tolist() == [0, 1]


@pytest.mark.parametrize(
    ("column", "value", "problem"),
    [
        ("sex", "Secret", "not one of the schema's categories"),
        ("outcome", "Secret", "not one of the schema's categories"),
        ("age", "Secret 12", "not a number"),
        ("age", "inf", "not a number"),
        ("cost", "12,5", "the schema's decimal mark is a point"),
        ("cost", "1,250", "the mark may be decimal or thousands"),
        ("patient_id", "1.23457E+11", "a spreadsheet has rounded the id"),
        ("patient_id", "", "the patient is missing"),
    ],
)
def test_a_bad_cell_is_located_and_not_quoted(frame, schema, write, column, value, problem):
    path = write(with_cell(frame, column, value))
    with pytest.raises(FileError) as caught:
        read_table(path, schema)
    assert str(caught.value).startswith(f"{path}, row 7, column {column!r}: {problem}")
    assert "secret" not in str(caught.value).lower()


@pytest.mark.parametrize(
    ("rewrite", "problem"),
    [
        (lambda f: text(f.drop(columns="age")), "column 'age': there is no such column"),
        (lambda f: text(f.assign(AGE=1)), "column 'age': more than one"),
        (lambda f: text(f) + "1,50,10\n", "row 402: it has 3 fields, and row 1 has 7"),
        (lambda f: text(f) + "1,50,10,5,Male,None,1,no\n", "row 402: it has 8 fields"),
        (lambda f: text(f) + '1,"50\n', "row 402: a quotation mark"),
        (lambda f: text(f) + "Total,1,1,,,1,\n", "row 402: it seems to be a row of totals"),
        (lambda f: text(f) + "Source: ward 4,,,,,,\n", "row 402: it seems to be a footnote"),
        (lambda f: text(f, header=False), "row 1: it is not a header"),
        (lambda f: "1,50,10,Male,None,1,no\n" + text(f), "row 1: it looks like a patient"),
        (lambda f: text(f.head(0)), "no rows below its header"),
        (lambda f: "", "has no rows"),
        (lambda f: text(f.assign(age=f.age * 365)), "column 'age': outside .* check the unit"),
    ],
)
def test_a_bad_file_is_refused(frame, schema, write, rewrite, problem):
    with pytest.raises(FileError, match=problem):
        read_table(write(rewrite(frame)), schema)


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.xlsx", "a.parquet", "a.xls"])
def test_a_damaged_or_absent_file_is_refused(schema, tmp_path, name):
    with pytest.raises(FileError, match="cannot be read"):
        read_table(tmp_path / name, schema)
    (tmp_path / name).write_bytes(b"age\n\xff\xfe")
    with pytest.raises(FileError, match=name):
        read_table(tmp_path / name, schema)


@pytest.mark.parametrize(("decimal", "value"), [(".", 1.234), (",", 1234)])
def test_the_schema_settles_an_ambiguous_mark(frame, schema, write, decimal, value):
    path = write(with_cell(frame.assign(cost=900), "cost", "1.234"), sep=";")
    with pytest.raises(FileError, match=r"row 7, column 'cost'.*decimal or thousands"):
        read_table(path, schema)
    settled = schema.model_copy(update={"decimal": decimal})
    assert read_table(path, settled).numbers("cost")[5] == value


def test_a_point_is_decimal_beside_semicolons_if_the_range_allows_no_other(frame, schema, write):
    assert (
        read_table(write(with_cell(frame, "age", "7.125"), sep=";"), schema).numbers("age")[5] < 8
    )


def test_a_stray_mark_does_not_send_a_category_to_other(frame, schema, write, edit):
    schema = edit(schema, "sex", other=True, shares=())
    assert read_table(write(with_cell(frame, "sex", "Else.")), schema).codes("sex")[5] == 2
    with pytest.raises(FileError, match="row 7, column 'sex': it is a category with a stray mark"):
        read_table(write(with_cell(frame, "sex", "Male.")), schema)


def test_a_value_out_of_range_is_clipped_with_a_note(frame, schema, write):
    path = write(with_cell(frame, "age", 150))
    table = read_table(path, schema)
    assert table.numbers("age")[5] == schema.column("age").range[1]
    assert any(note.startswith(f"{path}, row 7, column 'age': outside") for note in table.notes)


def test_a_row_without_a_label_is_left_out_with_a_note(frame, schema, write):
    table = read_table(write(with_cell(frame, "outcome", "")), schema)
    assert table.rows[4:6].tolist() == [6, 8]
    assert any("row 7, column 'outcome': left out" in note for note in table.notes)


def test_columns_are_typed_and_identifiers_are_out_of_reach(frame, schema, write):
    table = read_table(write(frame), schema)
    assert table.numbers("AGE").tolist() == frame.age.tolist()
    assert [schema.column("test").levels[code] for code in table.codes("test")] == list(frame.test)
    assert len(table.first_rows()) == frame.patient_id.nunique()
    for read in (table.numbers, table.codes):
        with pytest.raises(SettingError):
            read("patient_id")


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.xlsx", "a.parquet"])
def test_too_many_rows_are_refused(frame, schema, write, monkeypatch, name):
    monkeypatch.setattr(limits, "ROWS", 20)
    with pytest.raises(FileError, match="more than 20 rows"):
        read_table(write(frame.head(30), name), schema)


def test_small_files_that_unpack_to_large_ones_are_refused(schema, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BYTES", 2**21)
    monkeypatch.setattr(limits, "WORKBOOK_BYTES", 2**21)
    (tmp_path / "rows.gz").write_bytes(gzip.compress((b"0" * 1023 + b"\n") * 2**12))
    (tmp_path / "line.gz").write_bytes(gzip.compress(b"," * 2**22))
    with zipfile.ZipFile(tmp_path / "packed.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", b" " * 2**22)
    book = openpyxl.Workbook()
    book.active["ZZ100000"] = 1
    book.save(tmp_path / "far.xlsx")
    for name in ("rows.gz", "line.gz", "packed.xlsx", "far.xlsx"):
        with pytest.raises(FileError, match="which is the limit"):
            read_table(tmp_path / name, schema)
