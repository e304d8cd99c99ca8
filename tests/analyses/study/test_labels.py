"""What a report calls things, on generated patients."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from flower_secure.analyses import rehearse_study
from flower_secure.analyses.study.labels import Labels
from flower_secure.errors import FileError, SettingError
from flower_secure.tables.drafting import draft_schema
from flower_secure.tables.schema import Column, load_schema, parse_schema, schema_text
from tests.studies import write_study

SAMPLE = Path(__file__).parents[2] / "formats/3/labels.toml"
COLUMNS = [*load_schema(SAMPLE).columns, Column(name="time", type="unused", label="Follow-up")]
COLUMNS += [Column(name="wt_1", type="unused", label="Weight")]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("age", "Age (years)"),
        ("age (per 10)", "Age (per 10 years)"),
        ("age, mean (SD)", "Age (years), mean (SD)"),
        ("male: 1 × age", "Sex: Man × Age (years)"),
        ("male: 10", "Sex: 10"),
        ("Not: male is 0 or 1", "Not: Sex is Female or Man"),
        (
            "It was taken as time, on time bins, at a time.",
            "It was taken as Follow-up, on time bins, at a time.",
        ),
        ("stage, age_band", "stage, age_band"),
        ("The mean of wt_1 rose, but not wt_12.", "The mean of Weight rose, but not wt_12."),
    ],
)
def test_a_name_is_labelled_and_a_word_like_it_is_not(text, shown):
    assert Labels(COLUMNS, {"male: 1": "Man"}, {}).text(text, has_units=True) == shown


def test_a_label_for_nothing_is_refused():
    for labels, units in [({"male: 2": "?"}, {}), ({}, {"agee": "years"})]:
        with pytest.raises(SettingError, match="as the schema spells it"):
            Labels(COLUMNS, labels, units)
    with pytest.raises(FileError, match="labels may name only its categories"):
        parse_schema(SAMPLE.read_text().replace('"1" =', '"2" ='))


def test_a_schema_with_labels_is_written_as_it_was_read():
    assert schema_text(load_schema(SAMPLE)) == SAMPLE.read_text()


@pytest.mark.parametrize(("ending", "writer"), [("dta", "dta"), ("sav", "sav"), ("xpt", "xport")])
def test_a_draft_takes_a_packages_own_labels(tmp_path, ending, writer):
    write = getattr(pytest.importorskip("pyreadstat"), f"write_{writer}")
    frame = pd.DataFrame({"sbp": np.arange(100.0, 160), "bmi": np.linspace(18, 40, 60)})
    write(frame, path := tmp_path / f"a.{ending}", column_labels=["Systolic pressure", None])
    assert [column.label for column in draft_schema([path]).columns] == ["Systolic pressure", ""]


def test_the_page_and_its_files_show_labels_as_text_and_results_json_keeps_names(tmp_path):
    rng, odd = np.random.default_rng(0), "=<script>&\x01"
    frame = pd.DataFrame({name: rng.integers(0, 2, 400) for name in ("male", "died")})
    frame["age"] = np.r_[[5] * 30, rng.integers(20, 90, 370)]
    table = {"kind": "describe", "by": "died", "columns": ["male"]}
    odds = {"kind": "regression", "outcome": "died", "positive": ["1"], "covariates": ["male"]}
    labels = {"male": odd, "male: 1": "Male", "died: 1": "Dead", "age": "Age"}
    keys = {"labels": labels, "include": {"age": ">=18"}}
    written = write_study(tmp_path, frame, table, odds | {"title": "Odds <i>"}, **keys)
    result = rehearse_study(*written, out=(out := tmp_path / "out"))
    assert result.analyses["a1"]["terms"][1]["term"] == "male: 1"
    page, one = (out / "report.html").read_text(), pd.read_csv(out / "a0.csv")
    assert "<h2>Odds &lt;i&gt;</h2>" in page
    assert "<script" not in page
    assert list(one.iloc[:, 0]) == [f"'{odd}, n (%)", "\u20030", "\u2003Male"]
    assert one.columns[-1] == "SMD, Dead v 0"
    assert "=<script>& : Male" in ElementTree.parse(out / "a1.figure-1.svg").getroot().itertext()
    flow = [*ElementTree.parse(out / "left-out.svg").getroot().itertext()]
    assert flow[1:5] == [
        "Left out",
        "Did not meet “Age >=18”: 30",
        "Included in the study",
        "n = 370",
    ]
    for name in ("left-out.svg", "a1.figure-1.svg"):
        (out / name).write_text("retouched")
        with pytest.raises(FileError, match=f"{name} was changed"):
            rehearse_study(*written, out=out)
        (out / name).unlink()
