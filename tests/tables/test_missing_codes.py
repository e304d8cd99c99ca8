"""Codes for "missing", in drafts and in a site's check. The rows are generated."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from typer.testing import CliRunner

from flower_secure.cli.main import app
from flower_secure.errors import FileError
from flower_secure.tables.drafting import describe_draft, draft_schema
from flower_secure.tables.schema import load_schema, parse_schema, schema_text
from flower_secure.tables.table import Reading, read_columns, read_table

ROWS, RNG = 600, np.random.default_rng(0)
COLUMNS = {
    "ph": RNG.normal(7.38, 0.08, ROWS).round(2),
    "crp": RNG.lognormal(2, 1, ROWS).round(1),
    "age": RNG.integers(18, 90, ROWS),
    "chol": RNG.normal(240, 40, ROWS).round(),
    "dose": RNG.normal(240, 40, ROWS).round(),
    "weight": 2 * RNG.normal(43, 7, ROWS).round(),
    "excess": RNG.normal(0, 4, ROWS).round(),
    "visits": RNG.poisson(2, ROWS),
    "grade": RNG.integers(1, 5, ROWS),
    "smoker": RNG.integers(0, 2, ROWS),
    "race": RNG.choice(["Asian", "Black", "White"], ROWS),
}


def coded(name, code, rows=60):
    values = COLUMNS[name].astype(object)
    values[:rows] = code
    return pd.DataFrame({"sex": ["F", "M"] * (ROWS // 2), name: values})


def answered(schema, choice):
    """Put the question's first or second answer in its place, as a user would."""
    (asked,) = (column.undecided for column in schema.columns if column.undecided)
    answer = re.findall(r"write ((?:\w+ = (?:\[.*?\]|\"\w+\"|\d+)(?: and )?)+)", asked)[choice]
    *above, own = schema_text(schema).split("[[columns]]")
    lines = answer.split(" and ")
    for key in ("undecided", *(line.split()[0] for line in lines)):
        own = re.sub(rf"\n{key} = .*", "", own)
    return parse_schema("[[columns]]".join([*above, own + "\n".join(lines)]))


def values_of(path, schema, name):
    column, table = schema.column(name), read_columns(path, schema, Reading([name]))
    if column.type == "number":
        return table.numbers(name)
    return np.array([*map(float, column.levels), np.nan])[table.codes(name)]


@pytest.mark.parametrize(
    ("name", "code", "rows"),
    [
        ("ph", -1, 400),
        ("ph", -1, 1),
        ("crp", -1, 60),
        ("crp", -9999, 1),
        ("crp", 99999, 5),
        ("crp", "NASK", 400),
        ("crp", "[Not Available]", 60),
        ("crp", "Not done", 200),
        ("age", 999, 20),
        ("excess", -999, 20),
        ("visits", -9, 20),
        ("grade", 99, 20),
        ("chol", 0, 100),
        ("smoker", "UNK", 200),
        ("smoker", "None", 20),
        ("race", "Unknown", 3),
        ("race", "9 - Unknown", 60),
    ],
)
def test_a_clear_code_reads_as_an_empty_cell_and_the_draft_says_so(write, name, code, rows):
    path, blank = write(coded(name, code, rows)), write(coded(name, "", rows), "blank.csv")
    schema, expected = draft_schema([path]), draft_schema([blank])
    assert schema.column(name).model_copy(update={"missing": ()}) == expected.column(name)
    table = read_table(path, schema)
    assert table.values().equals(read_table(blank, expected).values())
    for said in (describe_draft(schema), "".join(table.notes)):
        assert f"{name!r}: the draft takes '{code}' for missing".lower() in said.lower()


@pytest.mark.parametrize(
    ("name", "code"),
    [("dose", 0), ("weight", 99), ("grade", 9), ("smoker", -1), ("visits", -1), ("crp", 5000)],
)
def test_a_doubtful_code_stops_until_either_answer_is_written(write, name, code):
    schema = draft_schema([path := write(coded(name, code, 200))])
    with pytest.raises(FileError, match=f"undecided on column '{name}': '{code}' may be a code"):
        read_table(path, schema)
    assert len(read_columns(path, schema, Reading(["sex"]))) == ROWS
    for choice, value in enumerate([np.nan, code]):
        settled, expected = answered(schema, choice), [value] * 200 + [*COLUMNS[name][200:]]
        np.testing.assert_array_equal(values_of(path, settled, name), expected)
    column = settled.column(name)
    assert column.type == "category" or column.range[0] <= code <= column.range[1]


def test_the_command_writes_the_draft_and_then_stops(write, tmp_path):
    words = ["schema", str(write(coded("dose", 0))), "--out", str(out := tmp_path / "schema.toml")]
    with pytest.raises(FileError, match=r'write missing = \["0"\]'):
        CliRunner().invoke(app, words, catch_exceptions=False)
    assert "\nundecided = " in out.read_text("utf-8")


def test_a_word_among_numbers_never_makes_them_categories(write):
    schema = draft_schema([path := write(coded("crp", "ND", 300))])
    assert np.nanmean(values_of(path, answered(schema, 0), "crp")) == pytest.approx(
        COLUMNS["crp"][300:].mean()
    )


@pytest.mark.parametrize(("cap", "read_as"), [(300, 90), (300 + RNG.random(30), 90), ("> 89", 89)])
def test_a_cap_stops_and_is_never_missing(write, cap, read_as):
    frame = coded("age", cap, 30)
    frame.loc[30:39, "age"] = 999
    schema = draft_schema([path := write(frame)])
    assert schema.column("age").missing == ("999",)
    with pytest.raises(FileError, match="undecided on column 'age'"):
        read_table(path, schema)
    expected = [read_as] * 30 + [np.nan] * 10 + [*COLUMNS["age"][40:]]
    np.testing.assert_array_equal(values_of(path, answered(schema, 0), "age"), expected)


def test_real_zeros_negatives_and_nines_survive_beside_a_files_codes(write):
    real = {
        "excess": COLUMNS["excess"],
        "visits": COLUMNS["visits"],
        "cost": COLUMNS["crp"] * COLUMNS["smoker"],
        "diastolic": coded("weight", 0).weight.astype(int),
        "side": 2 * COLUMNS["smoker"] - 1,
        "opinion": COLUMNS["grade"] - 3,
        "saturation": 100 - COLUMNS["visits"],
        "pain": np.arange(ROWS) % 10,
        "tail": np.append(np.random.default_rng(1).normal(55, 18, ROWS - 1).round().clip(1), -1),
    }
    frame = pd.DataFrame(real).assign(ph=coded("ph", -1).ph, crp=coded("crp", -1).crp)
    frame["children"] = np.where(COLUMNS["smoker"], COLUMNS["grade"], "None")
    schema = draft_schema([path := write(frame.assign(eyes=coded("grade", -1).grade))])
    assert [c.name for c in schema.columns if c.missing or c.undecided] == ["ph", "crp", "eyes"]
    for name, values in real.items():
        np.testing.assert_array_equal(values_of(path, schema, name), values)


def test_a_packages_labels_tell_codes_that_no_gap_would(tmp_path):
    frame = pd.DataFrame({name: COLUMNS[name] for name in ("weight", "grade")}, dtype=float)
    frame["income"] = coded("crp", 99999, 20).crp.astype(float)
    labels = {
        "weight": {88: "Don't know"},
        "grade": {1: "Low", 2: "Middle", 3: "High", 4: "Not recorded"},
        "income": {99999: "More than 500"},
    }
    pyreadstat.write_sav(frame, path := tmp_path / "a.sav", variable_value_labels=labels)
    schema = draft_schema([path])
    table = read_columns(path, schema, Reading(["weight", "grade"]))
    assert (np.isnan(table.numbers("weight")) == (frame.weight == 88)).all()
    assert ((table.codes("grade") == -1) == (frame.grade == 4)).all()
    assert "as cap" in schema.column("income").undecided
    with pytest.raises(FileError, match="column 'weight': '88' may be a code"):
        read_table(path, by_hand("weight", "range = [30, 200]"))


def by_hand(name, keys, kind="number"):
    return parse_schema(f'format = 1\n[[columns]]\nname = "{name}"\ntype = "{kind}"\n{keys}')


@pytest.mark.parametrize(
    ("name", "code", "rows", "kept", "keys"),
    [
        ("ph", -1, 400, ROWS, "range = [6.5, 8]"),
        ("ph", -1, 1, ROWS, "range = [-2, 9]"),
        ("ph", -1, 5, 5, "range = [6.5, 8]"),
        ("age", 999, 1, 8, "range = [0, 110]"),
        ("chol", 0, 50, 50, "range = [0, 600]\ncentre = 240\nspread = 50"),
        ("dose", 0, 60, ROWS, "range = [0, 600]"),
        ("race", "UNK", 2, ROWS, 'categories = ["Black", "White"]\nother = true'),
        ("grade", -9, 20, ROWS, 'categories = ["1", "2", "3"]\nother = true'),
    ],
)
def test_a_code_stops_the_check_against_a_schema_from_elsewhere(
    write, name, code, rows, kept, keys
):
    path, kind = write(coded(name, code, rows)[:kept]), "number" if "range" in keys else "category"
    with pytest.raises(FileError, match=rf"row 2.*column '{name}': .* missing = \[\"{code}\"\]"):
        read_table(path, by_hand(name, keys, kind))
    assert (
        read_table(path, by_hand(name, f'{keys}\nmissing = ["{code}"]', kind)).is_blank().sum()
        == rows
    )


def test_a_capped_age_stops_the_check_and_a_small_sites_chance_gaps_do_not(write):
    schema = by_hand("age", "range = [0, 110]")
    with pytest.raises(FileError, match=r"row 2, column 'age': .* cap = 90"):
        read_table(write(coded("age", 300, 1)), schema)
    for ages in ([31, 33, 35, 88, 88, 88], [0, 0, 0, 71, 72, 75], [99], [1, 2, 9]):
        path = write(pd.DataFrame({"age": ages, "sex": "F"}))
        assert read_table(path, schema).numbers("age").tolist() == ages


def test_the_check_offers_a_cap_only_where_one_settles_the_code(write):
    plain, capped = (by_hand("dose", f"range = [0, 400]\n{cap}") for cap in ("", "cap = 390"))
    with pytest.raises(FileError, match="as cap"):
        read_table(path := write(coded("dose", 888)), plain)
    assert read_table(path, capped).numbers("dose").max() == 390
    for schema in (plain, capped):
        with pytest.raises(FileError, match=r"'999' may be a code(?!.*as cap)"):
            read_table(write(coded("dose", 999)), schema)


def test_scoring_stops_only_where_the_file_can_be_mended(write):
    with pytest.raises(FileError, match=r"column 'ph': .* empty the cell"):
        read_table(write(coded("ph", -1)), by_hand("ph", "range = [6.5, 8]"), labelled=False)
    table = read_table(write(coded("dose", 0)), by_hand("dose", "range = [0, 600]"), labelled=False)
    assert "may be a code" in "".join(table.notes)


def test_the_keys_for_codes_enter_a_digest_only_if_they_are_set():
    plain = by_hand("age", "range = [0, 110]")
    assert not {"valid", "cap", "undecided"} & plain.model_dump()["columns"][0].keys()
    for line in ('valid = ["99"]', "cap = 90"):
        assert by_hand("age", f"range = [0, 110]\n{line}").digest != plain.digest


def test_a_stored_schema_with_those_keys_opens():
    age, dose, grade = load_schema(Path(__file__).parents[1] / "formats/3/codes.toml").columns
    assert (age.cap, dose.valid, grade.undecided) == (90, ("0",), "'9' may be a code")
