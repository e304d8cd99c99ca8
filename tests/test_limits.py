"""The manual lists the code's limits, and a plan that is past one is refused without any rows."""

import csv
import re
from pathlib import Path

import pytest
import tomli_w

from flower_secure.analyses import analysis, rehearse_study
from flower_secure.analyses.describe import analysis as describe
from flower_secure.analyses.prediction import model as risk_model
from flower_secure.analyses.study import plan, study
from flower_secure.consortium.running import read_job
from flower_secure.errors import FileError, FlowerSecureError
from flower_secure.files import parsing
from flower_secure.protocol import messages, wire
from flower_secure.protocol.paillier import MAX_HOLDERS
from flower_secure.sums import messages as replies
from flower_secure.sums.bounded.layout import MOST_ASKS
from flower_secure.tables import limits, schema
from flower_secure.training import settings
from flower_secure.training.images import backbone, collection, reading
from flower_secure.trust.documents import read
from flower_secure.trust.roster import Roster

ROOT = Path(__file__).parents[1]
ROSTER = read(ROOT / "tests/formats/2/consortium/roster.json", Roster)
LIMITS = {
    "A plan": [parsing.MOST_BYTES],
    "A schema": [schema.MOST_BYTES],
    "Keys": [parsing.MOST_KEYS],
    "Parts": [parsing.MOST_KEY_PARTS],
    "Lists": [parsing.MOST_DEPTH],
    "Digits": [parsing.MOST_DIGITS],
    "Rows": [limits.ROWS],
    "Columns": [limits.COLUMNS],
    "Levels of a": [schema.MOST_LEVELS],
    "Cells": [limits.CELLS, limits.WORKBOOK_CELLS],
    "Size": [limits.BYTES, limits.WORKBOOK_BYTES],
    "A line": [limits.LINE_BYTES, csv.field_size_limit()],
    "Rows times": [limits.FEATURE_VALUES],
    "Virtual": [limits.VIRTUAL_SITES],
    "Analyses": [plan.MOST_ANALYSES],
    "Values that": [plan.MOST_INCLUDED_VALUES],
    "Terms of a regression": [analysis.MOST_TERMS],
    "Terms of a prediction": [risk_model.MOST_TERMS],
    "Levels of `by`": [analysis.MOST_GROUPS],
    "Counts": [describe.MOST_CELLS],
    "Means": [describe.MOST_MEANS],
    "Values and parts": [study.MOST_VALUES, MOST_ASKS],
    "Pixels": [collection.MOST_PIXELS],
    "An image's": [backbone.MOST_ELONGATION],
    "`image-side`": [settings.MOST_IMAGE_SIDE],
    "Classes": [collection.MOST_CLASSES],
    "An `.npz`": [reading.MOST_BYTES],
    "Rounds": [settings.MOST_ROUNDS],
    "Sites": [messages.MAX_SITES],
    "Holders": [MAX_HOLDERS],
    "Values in a sum": [messages.MAX_VALUES],
    "A message": [wire.MAX_FRAME_BYTES, wire.MAX_HEADER_BYTES],
    "Metrics": [replies.MAX_METRICS, replies.MAX_METRIC_LENGTH, replies.MAX_NAME_LENGTH],
}


def test_the_manual_lists_the_codes_limits():
    section = (ROOT / "docs/reference/files.md").read_text().partition("## Limits")[2]
    rows = re.findall(r"^\| (.*) \| (\d.*) \|$", section, re.MULTILINE)
    units = {"": 1, " MiB": 2**20, " GiB": 2**30}
    for (what, cell), (start, values) in zip(rows, LIMITS.items(), strict=True):
        found = re.findall(r"(\d+)( [MG]iB)?", cell.replace(",", ""))
        assert what.startswith(start)
        assert [int(number) * units[unit] for number, unit in found] == values, what
    listed = {value for values in LIMITS.values() for value in values}
    assert {value for name, value in vars(limits).items() if name.isupper()} <= listed


def write_plan(folder, levels, numbers, **keys):
    columns = [
        {"name": "c", "type": "category", "categories": [f"L{at}" for at in range(levels)]},
        {"name": "y", "type": "category", "categories": ["0", "1"]},
        *({"name": f"x{at}", "type": "number", "range": [0, 9]} for at in range(numbers)),
    ]
    (folder / "schema.toml").write_text(tomli_w.dumps({"format": 1, "columns": columns}))
    fields = {"format": 1, "schema": "schema.toml", "epsilon": "exact", **keys}
    (folder / "plan.toml").write_text(tomli_w.dumps(fields))
    return folder / "plan.toml"


REGRESSION = {"kind": "regression", "outcome": "y", "covariates": ["c"]}
CURVES = {"kind": "survival", "time": "x0", "event": "y", "horizon": 5.0}
COX, DESCRIBE = CURVES | {"covariates": ["c"]}, {"kind": "describe"}


def copies(analysis, count=1):
    return [{"name": f"a{at}", **analysis} for at in range(count)]


@pytest.mark.parametrize(
    ("levels", "numbers", "keys", "cause"),
    [
        (5000, 1, {"analysis": copies(REGRESSION)}, "a0: .*terms = 4999 .* at most 500"),
        (1000, 1, {"analysis": copies(REGRESSION | {"kind": "prediction"})}, "at most 1,000"),
        (502, 1, {"analysis": copies(COX | {"strata": "site"})}, "at most 500"),
        (1001, 1, {"analysis": copies(CURVES | {"by": "c"})}, "groups = 1001"),
        (1001, 0, {"analysis": copies(DESCRIBE | {"by": "c"})}, "groups = 1001"),
        (500, 2, {"analysis": copies(DESCRIBE | {"by": "c"})}, "means = 1002"),
        (500, 1, {"analysis": copies(REGRESSION, 3)}, "values in one sum"),
        (2, 30, {"analysis": copies(DESCRIBE, 100)}, "parts of one sum"),
        (2, 1, {"analysis": copies(DESCRIBE, 101)}, "at most 100 items"),
        (2, 4999, {"analysis": copies(DESCRIBE)}, "at most 5000 items"),
        (2, 1, {"analysis": copies(DESCRIBE), "include": {"x0": [1] * 10_001}}, "10,000 values"),
        (2, 1, {"analysis": copies(DESCRIBE), "sites": 1001}, "'sites' is wrong"),
        (2, 1, {"analysis": copies(DESCRIBE), "schema": "data\new.toml"}, "/ between folders"),
    ],
)
def test_a_rehearsal_and_a_consortium_refuse_alike(tmp_path, levels, numbers, keys, cause):
    path = write_plan(tmp_path, levels, numbers, **keys)
    with pytest.raises(FlowerSecureError, match=cause):
        rehearse_study(path, [tmp_path / "absent.csv"])
    with pytest.raises(FlowerSecureError, match=cause):
        read_job(path, ROSTER)


def test_rows_times_terms_are_refused_before_a_sum_or_an_approval(tmp_path, monkeypatch):
    path = write_plan(tmp_path, 3, 0, analysis=copies(REGRESSION, 2), sites=2)
    (data := tmp_path / "d.csv").write_text("c,y\n" + "L0,1\n" * 10)
    monkeypatch.setattr(limits, "FEATURE_VALUES", 2 * 3 * 10 - 1)
    with pytest.raises(FileError, match="59 values in the plan's models"):
        rehearse_study(path, [data])
    with pytest.raises(FileError, match="59 values in the plan's models"):
        read_job(path, ROSTER).check_data(data)


def test_a_training_of_endless_rounds_is_refused(tmp_path):
    path = write_plan(tmp_path, 2, 1, epsilon=1.0, training={"label": "y", "rounds": 10**9})
    with pytest.raises(FileError, match=r"rounds .* from 1 to 100000"):
        read_job(path, ROSTER)
