"""A schema, plans and results with the keys that release 0.2.0 added. Never write them again."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from flower_secure.analyses import rehearse_study
from flower_secure.consortium.running import read_job
from flower_secure.tables.schema import load_schema
from flower_secure.training.output import read_summary
from flower_secure.trust.documents import read
from flower_secure.trust.roster import Roster

SAMPLES = Path(__file__).parent / "3" / "study"
ROSTER = SAMPLES.with_name("site-of-0.1.0") / "roster.json"


def write_patients(path, seed, count=400):
    """The rows are generated."""
    rng = np.random.default_rng(seed)
    age = rng.normal(60, 12, count).clip(20, 100).round()
    rows = pd.DataFrame({"mrn": seed * count + np.arange(count), "age": age})
    for name, limits in {"dose": (1, 50), "entered": (0, 30), "days": (31, 900)}.items():
        rows[name] = rng.integers(*limits, count)
    rows["arm"], rows["grade"] = rng.choice(["A", "B"], count), rng.integers(1, 4, count)
    is_ill = rng.logistic(size=count) < (age - 60) / 15
    rows["ended"] = np.where(is_ill, rng.choice(["relapse", "death"], count), "well")
    rows.to_csv(path, index=False)
    return path


def test_the_schema_keeps_its_rules_for_rows():
    schema = load_schema(SAMPLES / "schema.toml")
    assert schema.at_several_sites == "first"
    assert (schema.read_hidden_rows, schema.fill_merged_cells) == (True, True)
    assert [each.merge for each in schema.columns if each.merge] == ["min", "last", "max", "first"]


@pytest.mark.parametrize(
    ("name", "job"), [("plan.toml", "3ec987b0a654c8be"), ("training.toml", "fd58863ff8573bac")]
)
def test_a_plan_is_the_job_that_it_was(name, job):
    terms = read_job(SAMPLES / name, read(ROSTER, Roster)).terms
    assert (terms.job[:16], terms.members) == (job, ("north", "south", "west"))


def test_the_plan_runs_and_its_results_keep_their_keys(tmp_path):
    files = [write_patients(tmp_path / f"{seed}.csv", seed) for seed in range(3)]
    rehearse_study(SAMPLES / "plan.toml", files, out=tmp_path)
    for name in ("private/outside-epsilon.json", "results.json"):
        then, now = (json.loads((folder / name).read_bytes()) for folder in (SAMPLES, tmp_path))
        assert then["format"] == now["format"]
        assert then.keys() <= now.keys()
    assert then["plan"] == now["plan"]
    for name, result in then["analyses"].items():
        assert result.keys() <= now["analyses"][name].keys()


def test_a_trainings_summary_opens():
    summary = read_summary(SAMPLES)
    assert (summary["rounds"], len(summary["sites"])) == (2, 3)
    assert summary["epsilon"] < summary["epsilon_at_two_sites"]
