"""Files as hospitals' systems write them. The rows are generated."""

from zipfile import ZipFile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
from openpyxl.styles import PatternFill

from flower_secure.errors import FileError, SettingError
from flower_secure.tables import limits
from flower_secure.tables.drafting import GIVES_AWAY, draft_schema
from flower_secure.tables.features import digest
from flower_secure.tables.schema import parse_schema, schema_text
from flower_secure.tables.table import read_table

ROLES = {"label": "outcome", "patient_column": "patient_id"}


def read(path, **options):
    schema = parse_schema(schema_text(draft_schema([path], **ROLES | options)))
    return read_table(path, schema)


@pytest.mark.parametrize("ending", ["dta", "sav"])
def test_a_packages_file_goes_by_its_labels_or_its_codes(frame, write, draft, tmp_path, ending):
    frame.loc[:29, "cost"] = np.nan
    coded = frame.assign(sex=np.where(frame["sex"] == "Male", 1, 2))
    path, options = (
        tmp_path / f"a.{ending}",
        {"variable_value_labels": {"sex": {1: "Male", 2: "Female"}}},
    )
    if ending == "sav":
        pyreadstat.write_sav(coded.fillna(9999), path, missing_ranges={"cost": [9999]}, **options)
    else:
        marked = coded.astype({"cost": object}).fillna("a")
        pyreadstat.write_dta(marked, path, missing_user_values={"cost": ["a"]}, **options)
    assert digest(read(path)) == digest(read(write(frame)))
    assert digest(read_table(path, draft(coded))) == digest(read(write(coded)))


def test_a_sas_transport_file_is_read_and_a_damaged_one_named(frame, write, tmp_path):
    pyreadstat.write_xport(frame, path := tmp_path / "a.xpt")
    assert digest(read(path)) == digest(read(write(frame)))
    with pytest.raises(FileError, match=r"a\.sas7bdat is damaged"):
        read(path.rename(tmp_path / "a.sas7bdat"))


@pytest.mark.parametrize("mark", [".", ".a", ".Z", "._", "#NULL!"])
def test_a_packages_missing_value_in_a_csv_is_missing(frame, write, mark):
    def with_gaps(value):
        gapped = frame.astype(object)
        gapped.loc[:39, "outcome"] = gapped.loc[50:89, "cost"] = gapped.loc[90:119, "sex"] = value
        return read(write(gapped), positive=["yes"])

    assert digest(marked := with_gaps(mark)) == digest(with_gaps(""))
    assert any("want of a label" in note for note in marked.notes)


def test_a_stored_draft_that_lists_a_dot_as_a_label_no_longer_counts_it_as_negative(
    frame, write, draft
):
    text = schema_text(draft(frame)).replace('["no", "yes"]', '[".", "no", "yes"]')
    frame.loc[:39, "outcome"] = "."
    assert len(read_table(write(frame), parse_schema(text))) == 360


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "gb18030"])
def test_an_encoding_is_named_and_never_guessed(frame, write, encoding):
    path = write(frame, "other.csv", encoding=encoding)
    with pytest.raises(FileError, match="--encoding"):
        read(path)
    assert digest(read(path, encoding=encoding)) == digest(read(write(frame)))


@pytest.mark.parametrize("encoding", ["klingon", "hex"])
def test_an_unknown_encoding_is_a_settings_fault(frame, write, encoding):
    with pytest.raises(SettingError, match="encoding"):
        read(write(frame), encoding=encoding)


@pytest.mark.parametrize(
    "layout",
    [
        "%d%b%Y",
        "%d%b%y:%H:%M:%S",
        "%d-%b-%y",
        "%B %d, %Y",
        "%d. %B %Y",
        "%a, %d %b %Y",
        "%d.%m.%Y",
        "%Y年%m月%d日",
    ],
)
def test_no_date_enters_a_draft(frame, draft, layout):
    days = pd.Series(pd.date_range("2020-01-05", periods=5).strftime(layout))[
        frame.index % 5
    ].to_numpy()
    frame = frame.assign(seen=days, ward=np.where(frame.index % 3, frame["sex"], days))
    for wanted in (None, {"seen": "category", "ward": "any"}):
        schema = draft(frame, wanted=wanted)
        assert "dates" in schema.column("seen").note
        assert schema.column("ward").categories == ("Female", "Male")


def test_a_censored_value_is_a_number_by_the_schemas_rule(frame, write, draft):
    frame["crp"] = ["<5", "≤ 5", ">40", *(f"{5 + at / 12:.1f}" for at in range(397))]
    frame.loc[100:250, "crp"] = "<5"
    text, path = schema_text(draft(frame)), write(frame)
    for rule, values in (("half", [2.5, 2.5, 40]), ("limit", [5, 5, 40])):
        table = read_table(
            path, parse_schema(text.replace('censored = "half"', f'censored = "{rule}"'))
        )
        assert table.numbers("crp")[:3].tolist() == values
        assert any("beyond what was measured" in note for note in table.notes)
    with pytest.raises(FileError, match='give the column censored = "half"'):
        read_table(path, parse_schema(text.replace('\ncensored = "half"', "")))


def test_codes_keep_their_zeros(frame, write, draft, edit):
    frame["icd"] = np.array(["038.9", "38.9", "250.1", "250.10"])[frame.index % 4]
    path = write(frame)
    assert len(set(read(path).codes("icd"))) == 4
    as_numbers = draft(frame.assign(icd=frame["icd"].astype(float)), wanted={"icd": "category"})
    with pytest.raises(FileError, match=r"row 2 and 199 more, column 'icd'.*as_text = true"):
        read_table(path, as_numbers)
    assert len(set(read_table(path, edit(as_numbers, "icd", similar="same")).codes("icd"))) == 2


def test_redcaps_events_become_one_row_on_request_and_are_an_error_otherwise(frame, write):
    frame["patient_id"] = frame.index
    events = [frame.drop(columns="outcome"), frame[["patient_id", "outcome"]]]
    long = pd.concat([each.assign(redcap_event_name=f"e{at}") for at, each in enumerate(events)])
    long = long.sort_values("patient_id", kind="stable")
    with pytest.raises(FileError, match="one_row_a_patient"):
        read(write(long))
    assert digest(read(write(long), one_row_a_patient=True)) == digest(read(write(frame)))


def test_a_patients_rows_that_differ_need_a_rule(frame, draft, write, edit):
    schema = edit(draft(frame.assign(site="a"), site_column="site"), one_row_a_patient=True)
    schema = edit(schema, "age", missing=["-1"])
    rows = frame.iloc[[0] * 5].assign(age=[-1, 50, 70, 30, 40], site=["", "a", "a", "a", ""])
    with pytest.raises(FileError, match=r"row 4 and 2 more, column 'age'.*merge = .*'outcome'"):
        read_table(write(rows.assign(outcome=["no"] * 4 + ["yes"])), schema)
    for rule, age in {"first": 50, "last": 40, "min": 30, "max": 70}.items():
        table = read_table(write(rows), edit(schema, "age", merge=rule))
        assert (table.numbers("age").tolist(), list(table.sites)) == ([age], ["a"])


def test_a_checkbox_is_ticked_if_it_is_at_any_event(frame, write):
    frame = frame.assign(patient_id=frame.index, illness___1=1 * (frame["age"] > 50))
    events = pd.concat([frame.assign(illness___1=0), frame, frame.assign(illness___1=0)])
    assert digest(read(write(events), one_row_a_patient=True)) == digest(read(write(frame)))


def test_unused_columns_may_share_a_name(frame, write):
    twice = pd.concat([frame, *[pd.Series(2, frame.index, name="Complete?")] * 2], axis=1)
    assert digest(read(write(twice))) == digest(read(write(frame)))


def test_a_draft_leaves_out_just_the_columns_that_give_the_label_away(frame, draft):
    rng, died = np.random.default_rng(0), frame.index % 5 == 0
    frame["outcome"] = np.where(died, "yes", "no")
    frame["cause"] = np.where(
        died & (frame.index % 4 > 0), rng.choice(["heart", "cancer"], 400), ""
    )
    frame["days_to_death"] = np.where(died, rng.normal(100, 30, 400).round(1), np.nan)
    frame["last_pulse"] = np.where(died, 0.5, rng.normal(70, 9, 400).round(1))
    frame["risk_score"] = (died + rng.normal(size=400)).round(2)
    frame["strong_marker"] = (3.5 * died + rng.normal(size=400)).round(2)
    frame["hba1c"] = rng.uniform(5, 6.5, 400).round(2) + 1.5 * died
    for name in ("futime", "Follow-up (days)", "OS_MONTHS", "protime", "time_to_treatment"):
        frame[name] = rng.exponential(np.where(died, 300, 900)).round(1)
    drafted = draft(frame)
    left_out = [c.name for c in drafted.columns if GIVES_AWAY in c.note and not c.is_read]
    assert left_out == [
        *("cause", "days_to_death", "last_pulse", "hba1c"),
        *("futime", "Follow-up (days)", "OS_MONTHS"),
    ]
    text = schema_text(drafted).replace('"hba1c"\ntype = "unused"', '"hba1c"\ntype = "number"')
    assert parse_schema(text).column("hba1c").is_read


def changed_workbook(path, change):
    book = openpyxl.load_workbook(path)
    change(book.active)
    book.save(path)
    return path


@pytest.mark.parametrize(
    ("change", "problem", "key"),
    [
        (lambda s: s.cell(2, 3, "=10*3"), "row 2, column 'cost': a formula has no", None),
        (lambda s: s.merge_cells("B4:C4"), "row 4, column 'cost': the cell is merged", None),
        (lambda s: s.merge_cells("B4:B6"), "row 5 and 1 more, column 'age'", "fill_merged_cells"),
        (lambda s: s.row_dimensions.group(9, hidden=True), "row 9, .*hidden", "read_hidden_rows"),
        (lambda s: s.parent.copy_worksheet(s), "the columns in several sheets", None),
    ],
)
def test_what_a_workbooks_values_do_not_show_stops_it(
    frame, write, schema, edit, change, problem, key
):
    frame.loc[3:4, "age"] = frame["age"][2]
    path = changed_workbook(write(frame := frame.head(10), "a.xlsx"), change)
    with pytest.raises(FileError, match=problem):
        read_table(path, schema)
    if key:
        table = read_table(path, edit(schema, **{key: True}))
        assert digest(table) == digest(read_table(write(frame), schema))


def test_what_is_not_read_in_a_workbook_does_not_stop_it(frame, write, schema):
    def change(sheet):
        sheet.cell(900_000, 9000).fill = PatternFill("solid", fgColor="FFFF00")
        sheet["A1"], sheet["H2"], sheet["H3"] = "Export", "spare", "=10*3"
        sheet.merge_cells("A1:G1")
        sheet.merge_cells("H4:H6")

    path = changed_workbook(write(frame.head(10), "a.xlsx", startrow=1), change)
    assert digest(read_table(path, schema)) == digest(read_table(write(frame.head(10)), schema))


@pytest.mark.parametrize(
    ("ending", "problem"),
    [
        (b'<row r="2000000000"></row></sheetData>', "rows, which is the limit"),
        (b'</sheetData><mergeCells><mergeCell ref="C:C"/></mergeCells>', "is damaged"),
        (b"</sheetData>" + b'<mergeCell ref="A1:XFD999999"/>' * 99, "merged cells, which is the"),
    ],
    ids=["far row", "endless merge", "many merges"],
)
def test_an_impossible_workbook_is_refused(frame, write, schema, monkeypatch, ending, problem):
    monkeypatch.setattr(limits, "WORKBOOK_CELLS", 1000)
    path = write(frame.head(10), "a.xlsx")
    with ZipFile(path) as sound, ZipFile(odd := path.with_stem("b"), "w") as written:
        for name in sound.namelist():
            written.writestr(name, sound.read(name).replace(b"</sheetData>", ending))
    with pytest.raises(FileError, match=problem):
        read_table(odd, schema)


def test_parquet_may_hold_bytes(frame, write, schema, tmp_path):
    ids = [bytes([200]) + int(each).to_bytes(15) for each in frame["patient_id"]]
    pq.write_table(
        pa.table({**frame, "patient_id": ids, "photo": [b"\xff\xd8"] * 400}), tmp_path / "a.pq"
    )
    assert digest(read_table(tmp_path / "a.pq", schema)) == digest(read_table(write(frame), schema))
