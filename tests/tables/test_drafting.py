from pathlib import Path

import numpy as np
import pytest

from flower_secure.errors import FileError, SettingError
from flower_secure.tables.features import feature_names
from flower_secure.tables.schema import load_schema, parse_schema, schema_text
from flower_secure.tables.table import read_table


def test_a_draft_has_types_roles_and_its_flag(schema):
    assert schema.drafted
    assert {column.tier for column in schema.feature_columns} == {"sensitive"}
    assert schema.classes == ("not yes", "yes")
    assert [(column.name, column.type) for column in schema.feature_columns] == [
        ("age", "number"),
        ("cost", "number"),
        ("sex", "category"),
        ("test", "category"),
        ("stage", "category"),
    ]
    assert "None" in schema.column("test").categories
    assert parse_schema(schema_text(schema)) == schema


def test_identifiers_and_free_text_give_no_features(frame, draft, schema):
    rows = range(len(frame))
    risky = {
        "MRN": [row % 3 for row in rows],
        "encounterId": [row // 2 for row in rows],
        "a": [row * 7 for row in rows],
        "b": [f"Person{row}" for row in rows],
        "c": [f"2024-01-1{row % 5}" for row in rows],
        "d": [f"p{row % 5}@example.org" for row in rows],
    }
    drafted = draft(frame.assign(**risky, e=[f"seen on day {row} with pain" for row in rows]))
    assert {drafted.column(name).tier for name in risky} == {"identifier"}
    assert drafted.column("e").type == "text"
    assert feature_names(drafted) == feature_names(schema)


def test_rare_values_and_extremes_are_not_copied(frame, draft):
    frame.loc[:29, ["patient_id", "test"]] = [1, "One patient's"]
    frame.loc[40, ["cost", "sex"]] = [98765.43, "Rare"]
    drafted = draft(frame)
    for value in ("One patient", "Rare", "9876"):
        assert value not in schema_text(drafted)
    assert drafted.column("sex").other
    assert drafted.column("cost").range == (0, 3000)


def test_many_codes_are_cut_to_the_most_frequent(frame, draft):
    many = frame.loc[frame.index.repeat(10)]
    codes = np.random.default_rng(0).choice([*map(str, range(200)), "V57", "E888"], len(many))
    column = draft(many.assign(diagnosis=codes)).column("diagnosis")
    assert (column.type, len(column.categories), column.other) == ("category", 30, True)


def test_labels_may_be_multi_class_or_made_binary(frame, draft, write):
    def labels(**options):
        return read_table(write(frame), draft(frame, label="stage", **options)).labels().tolist()

    assert labels() == list(frame.stage - 1)
    assert labels(positive=[">1"]) == labels(positive=["2", "3.0"]) == list(frame.stage > 1)
    with pytest.raises(SettingError, match="positive"):
        labels(positive=["4"])
    frame["stage"] = frame.stage.map({1: "<30", 2: ">30", 3: "NO"})
    assert labels(positive=["<30"]) == list(frame.stage == "<30")


def test_an_unusable_label_is_refused(frame, draft):
    with pytest.raises(FileError, match="column 'outcome': the label has fewer than two classes"):
        draft(frame.assign(outcome="no"))
    with pytest.raises(FileError, match="column 'result': there is no such column"):
        draft(frame, label="result")
    frame.loc[5, "outcome"] = "yes."
    with pytest.raises(FileError, match="row 7, column 'outcome': fewer than 10 patients"):
        draft(frame)


def test_any_name_survives_the_schema_file(frame, draft):
    names = {"age": '<script>"\\', "cost": "=1+1", "sex": "\x1b[31m\x7f😀"}
    drafted = draft(frame.rename(columns=names))
    assert "\x1b" not in schema_text(drafted)
    assert [c.name for c in parse_schema(schema_text(drafted)).columns[1:4]] == [*names.values()]


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("format = 1", "format = 2", "upgrade"),
        ("format = 1", "format = ", "not valid TOML"),
        ("range = [0, 3000]", "range = [3000, 0]", "column 'cost': a number needs range"),
        ("range = [0, 3000]", "rang = [0, 3000]", "column 'cost': there is no key 'rang': did you"),
        ('"Female"', '"MALE"', "column 'sex': categories must"),
        ('"Female"', '"Female", "Unknown"', "column 'sex': shares needs"),
        ('tier = "identifier"', 'tier = "public"', "the patient column must"),
        ('label = "outcome"', 'label = "age"', "the label must be a category"),
        ('positive = ["yes"]', 'positive = ["maybe"]', "positive must"),
    ],
)
def test_a_mistake_in_a_schema_is_named(schema, old, new, problem):
    with pytest.raises(FileError, match=problem):
        parse_schema(schema_text(schema).replace(old, new))


@pytest.mark.parametrize("codes", [("AA", "Aa", "aa"), ("C/C", "C/c", "K"), ("DCe", "Dce", "dce")])
def test_codes_that_differ_only_in_case_stop_a_draft_until_it_is_answered(
    frame, draft, write, edit, codes
):
    frame["gene"] = np.resize([*codes, "NA"], len(frame))
    asked, path = draft(frame), write(frame)
    with pytest.raises(FileError, match=f"'gene': some values differ only in case.*{codes[1]}"):
        read_table(path, asked)
    apart = edit(asked, "gene", undecided="", similar="different", categories=codes)
    assert read_table(path, apart).codes("gene")[:4].tolist() == [0, 1, 2, -1]
    # A schema without the key, as 0.1.0 stored them, merges too.
    for similar in ("same", None):
        merged = read_table(path, edit(asked, "gene", undecided="", similar=similar)).codes("gene")
        assert merged[0] == merged[1] >= 0
    with pytest.raises(FileError, match="labels differ only in case"):
        draft(frame, label="gene")


def test_words_in_several_cases_are_one_category(frame, draft):
    frame["sex"] = np.resize(["Male", "MALE", "female", "Female"], len(frame))
    frame["smokes"] = np.resize(["Y", "y", "N", "n"], len(frame))
    for name in ("sex", "smokes"):
        column = draft(frame).column(name)
        assert (len(column.categories), column.undecided) == (2, "")


def test_a_stored_schema_keeps_its_genotypes_apart(write):
    schema = load_schema(Path(__file__).parents[1] / "formats" / "3" / "genotypes.toml")
    table = read_table(write("gene,x\naa,1\nAa,1\nAA,1\nUntyped,1\n"), schema, labelled=False)
    assert table.codes("gene").tolist() == [2, 1, 0, -1]
