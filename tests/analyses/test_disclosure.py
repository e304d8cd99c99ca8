"""A reader of an exact study's folder tries to single out the few patients who lack a value.

To cover a new analysis or key, add a plan to `PLANS`. All rows are generated.
"""

import json
import re
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from jinja2 import Environment, FileSystemBytecodeCache
from scipy.optimize import brentq
from scipy.special import stdtrit

from flower_secure.analyses.disclosure import ESTIMATES, Disclosure
from flower_secure.analyses.overlap import Basis, Overlap
from flower_secure.analyses.registry import study_kinds
from flower_secure.analyses.study.results import StudyResult, write_results
from tests.studies import load, pooled, rehearse, write_model

SCHEMA = """
format = 1
columns = [
    { name = "id", type = "unused", tier = "identifier" },
    { name = "sex", type = "category", categories = ["f", "m"] },
    { name = "died", type = "category", categories = ["no", "yes"] },
    { name = "bmi", type = "number", range = [12, 60] },
    { name = "days", type = "number", range = [0, 900] },
    { name = "lab", type = "number", range = [0, 900] },
]
"""
SD = 80
TABLE = {"kind": "describe", "columns": ["lab", "sex", "died"]}
CRUDE = {"kind": "regression", "family": "linear", "outcome": "lab", "covariates": ["sex"]}
ADJUSTED = CRUDE | {"covariates": ["sex", "bmi"]}
WEIGHTS = {"treatment": "sex", "covariates": ["bmi"]}
CURVED = ["sex", {"spline": "bmi", "knots": [22, 27, 32]}, {"product": ["sex", "bmi"]}]
CURVE = {"kind": "survival", "time": "days", "event": "died", "horizon": 800}
RISK = {"kind": "prediction", "outcome": "died", "covariates": ["lab"], "held-out": 0.4}
SITES = (("sites", 10),)
FROZEN = {"kind": "validation", "model": "risk.safetensors"}


class Plan(NamedTuple):
    """The analyses differ by the patients who `lack` a column. With `has_totals`, both sum lab."""

    analyses: list
    lack: str
    has_totals: bool = False
    keys: tuple = ()


PLANS = {
    "table and model": Plan([TABLE, CRUDE], "sex", has_totals=True),
    "two models": Plan([CRUDE, ADJUSTED], "bmi", has_totals=True),
    "two models, with ids": Plan([ADJUSTED, CRUDE], "bmi", True, (("patient_column", "id"),)),
    "subgroups": Plan([CRUDE | {"subgroups": {"of": "sex", "by": ["died"]}}, TABLE], "sex"),
    "weights": Plan([CRUDE, CRUDE | {"weights": WEIGHTS}], "bmi"),
    "spline and product": Plan([CRUDE, CRUDE | {"covariates": CURVED}], "bmi"),
    "imputation": Plan([ADJUSTED, ADJUSTED | {"missing": "impute", "imputations": 5}], "bmi"),
    "random sites": Plan([CRUDE, ADJUSTED | {"site-effects": "random"}], "bmi", keys=SITES),
    "clustered": Plan([CRUDE, ADJUSTED | {"cluster": "site"}], "bmi", keys=SITES),
    "include and model": Plan([CRUDE], "sex", keys=(("include", {"bmi": ">0"}),)),
    "two tables": Plan([TABLE | {"by": "died"}, TABLE | {"by": "sex"}, CRUDE], "sex"),
    "table and curve": Plan([TABLE, CURVE], "days"),
    "two curves": Plan([CURVE, CURVE | {"by": "sex"}], "sex"),
    "model and hazards": Plan([CRUDE, CURVE | {"covariates": ["sex"]}], "days"),
    "competing events, entry and strata": Plan(
        [
            TABLE,
            CURVE | {"competing": ["no"], "at": [365], "covariates": ["sex"]},
            CURVE | {"covariates": ["lab"], "strata": ["sex"], "entry": "bmi", "at": [365]},
        ],
        "days",
    ),
    "weighted hazards": Plan(
        [
            TABLE,
            CURVE
            | {"covariates": ["sex"], "weights": WEIGHTS}
            | {"subgroups": {"of": "sex", "by": ["band"]}},
        ],
        "days",
        keys=(("derive", {"band": {"cut": "lab", "at": [400]}}),),
    ),
    "own include": Plan([CRUDE, CRUDE | {"include": {"bmi": ">0"}}], "bmi"),
    "own include of a table": Plan([TABLE, TABLE | {"include": {"bmi": ">0"}}], "bmi"),
    "derived column": Plan(
        [TABLE | {"columns": ["sex", "band"]}, CRUDE | {"covariates": ["band"]}],
        "bmi",
        keys=(("derive", {"band": {"cut": "bmi", "at": [27]}}),),
    ),
    "table and validation": Plan([TABLE, FROZEN | {"outcome": "died"}], "died"),
    "table and timed validation": Plan([TABLE, CURVE | FROZEN], "days"),
    "table and risks": Plan([TABLE, RISK], "died"),
}


def patients(seed, lack="bmi", few=0):
    rng = np.random.default_rng(seed)
    size = rng.integers(200, 260)
    frame = pd.DataFrame(
        {
            "id": np.arange(size),
            "sex": rng.choice(["f", "m"], size),
            "died": rng.choice(["no", "yes"], size),
            "bmi": rng.normal(27, 4, size).round(1),
            "days": rng.integers(1, 900, size).astype(float),
            "lab": rng.normal(400, SD, size).round(),
        }
    )
    frame.loc[: few - 1, lack] = None
    return frame


def prepare(folder, frame, *analyses, run=load, **keys):
    (folder / "schema.toml").write_text(SCHEMA)
    write_model(folder / FROZEN["model"], SCHEMA, ["lab"])
    return run(folder, frame, *analyses, schema="schema.toml", hospitals=2, **keys)


def published(folder, study, sites):
    """Give results.json, and the report's text, which has all that the CSV files have."""
    result = StudyResult(study, pooled(study, sites), 1, len(sites))
    if study.overlap is None:
        return result.as_json(), ""
    write_results(folder, result)
    page = re.sub(r"(?s)<(svg|style).*?</\1>|<.*?>", " ", (folder / "report.html").read_text())
    page += re.sub("<.*?>", " ", (folder / "left-out.svg").read_text())
    return json.loads((folder / "results.json").read_text()), page


def whole_numbers(value, path=()):
    if isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from whole_numbers(each, (*path, key))
    elif isinstance(value, int):
        yield path, value


def patients_by_freedom(terms):
    """Solve an interval's width for Student's degrees of freedom."""
    width = (terms[0]["high"] - terms[0]["estimate"]) / terms[0]["se"]
    if not stdtrit(1e4, 0.975) < width < stdtrit(3, 0.975):
        return 0
    return round(brentq(lambda freedom: stdtrit(freedom, 0.975) - width, 3, 1e4)) + len(terms)


def counts_in(results, page):
    """List by their places all that could be counts, and the sums of two of one analysis."""
    found = dict(whole_numbers(results))
    sizes = [path for path in found if path[-1] in ("n", "left_out") and len(path) <= 4]
    found |= {(a, b): found[a] + found[b] for a, b in combinations(sizes, 2) if a[:2] == b[:2]}
    for name, analysis in results["analyses"].items():
        if analysis.get("terms"):
            found[name, "freedom"] = patients_by_freedom(analysis["terms"])
    return found | dict(enumerate(map(int, re.findall(r"(?<![\d.])\d{1,4}(?![\d.])", page))))


def total_of_lab(analysis, found, frame):
    """Work out an analysis's sum of lab. The reader knows all the other columns of every row."""
    if "terms" not in found:
        return len(frame) * found["columns"]["lab"]["mean"]
    rows = frame.dropna(subset=analysis["covariates"])
    totals = {"(intercept)": len(rows), "sex: m": (rows.sex == "m").sum(), "bmi": rows.bmi.sum()}
    return sum(term["estimate"] * totals[term["term"]] for term in found["terms"])


@pytest.mark.parametrize("name", PLANS)
def test_no_count_or_value_follows_from_the_folder(tmp_path, monkeypatch, name):
    # Waiting for the disk and compiling the page anew would take a third of the time.
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    cached = partial(Environment, bytecode_cache=FileSystemBytecodeCache(str(tmp_path)))
    monkeypatch.setattr("flower_secure.report.page.Environment", cached)
    plan, fews = PLANS[name], np.arange(1, 10)
    counts, errors = {True: [], False: []}, {True: [], False: []}
    for few in fews:
        frame = patients(few, plan.lack, few)
        study, sites = prepare(tmp_path, frame, *plan.analyses, **dict(plan.keys))
        for is_checked in (True, False):
            study.overlap = study.overlap if is_checked else None
            results, page = published(tmp_path / "out", study, sites)
            counts[is_checked].append(counts_in(results, page))
            if plan.has_totals:
                pairs = zip(plan.analyses, results["analyses"].values(), strict=True)
                one, other = (total_of_lab(*pair, frame) for pair in pairs)
                errors[is_checked].append(abs(abs(one - other) - frame.lab[:few].sum()))

    def most_right(runs):
        """Count the runs in which the best difference of two places is the hidden count."""
        values = pd.DataFrame(runs).to_numpy(np.float32)
        return (values[:, :, None] - values[:, None] == fews[:, None, None]).sum(axis=0).max()

    # Without the check the same reader succeeds, so this test can fail.
    assert most_right(counts[False]) >= 8
    assert most_right(counts[True]) <= 5
    if plan.has_totals:
        assert np.median(errors[False]) < SD / 10 < SD / 2 < np.median(errors[True])


def test_every_kind_is_in_some_plan():
    assert {each["kind"] for plan in PLANS.values() for each in plan.analyses} == {*study_kinds()}


@pytest.mark.parametrize("size", range(195, 200))
def test_the_edge_of_the_rounding_gives_no_count(tmp_path, size):
    """The model's digits give its own count, so the table's must not move with the others."""
    whole = pd.concat([patients(0)[:size], patients(1, "sex", 9)[:9]], ignore_index=True)
    runs = (prepare(tmp_path, whole[: size + few].assign(id=""), TABLE, CRUDE) for few in (1, 9))
    assert {pooled(*run)["a0"].data["n"] for run in runs} == {5 * round(size / 5)}


@pytest.mark.parametrize("few", [0, 3, 40])
def test_only_the_later_of_two_close_fits_loses_digits_and_its_intervals_still_hold(tmp_path, few):
    frame = patients(0, "bmi", few)
    result = prepare(tmp_path, frame, CRUDE, ADJUSTED, run=rehearse, patient_column="id")
    for name, formula in {"a0": "lab ~ sex", "a1": "lab ~ sex + bmi"}.items():
        fit, found = smf.ols(formula, frame).fit(), result.analyses[name]
        terms, (low, high) = pd.DataFrame(found["terms"]), fit.conf_int().to_numpy().T
        is_coarse = (name, few) == ("a1", 3)
        assert np.allclose(terms.estimate, fit.params, rtol=1e-9) != is_coarse
        assert any("fewer digits" in line for line in found["warnings"]) == is_coarse
        assert (abs(terms.estimate - fit.params.to_numpy()) < terms.se / 3).all()
        assert (terms.low <= low + 1e-6).all()
        assert (terms.high >= high - 1e-6).all()
        assert abs(found["n"] - fit.nobs) <= (5 if few == 3 else 0)


def test_subgroups_that_lack_a_few_of_the_model_s_patients_lose_digits(tmp_path):
    analysis = CRUDE | {"subgroups": {"of": "sex", "by": ["died"]}}
    found = pooled(*prepare(tmp_path, patients(0, "died", 1), analysis))["a0"]
    assert found.data["covariance"] is None
    assert any("fewer digits" in line for line in found.warnings)


def test_a_close_curve_moves_by_less_than_its_step_with_any_one_patient(tmp_path):
    found = pooled(*prepare(tmp_path, patients(0, "sex", 1), *PLANS["two curves"].analyses))
    first, later = found["a0"].data["curves"]["all"], found["a1"].data["curves"]["f"]
    assert np.rint(1000 * np.array(first["survival"]) % 10).any()
    assert not (np.rint(1000 * np.array(later["survival"])) % 50).any()
    assert later["median"] is None
    assert (np.diff([later["low"], later["survival"], later["high"]], axis=0) >= 0).all()


def test_what_cannot_be_coarse_is_withheld_and_says_why(tmp_path):
    study, sites = prepare(tmp_path, patients(0), RISK, RISK)
    (basis,) = study.analyses["a0"].bases
    bases = {"a0": [basis], "a1": [replace(basis, rows=lambda table: table.rows > 3)]}
    study.overlap = Overlap(bases, 10, False, True)
    found = pooled(study, sites)
    assert not found["a0"].error
    assert "differ from those of 'a0'" in found["a1"].error


@pytest.mark.parametrize(
    ("has_ids", "sets", "is_close"),
    [
        (False, ["id >= 0", "id < 100", "id > 103"], True),
        (False, ["id >= 0", "id < 100", "id >= 100"], False),
        (False, ["id >= 0", "id < 100", "id > 130"], False),
        # Each patient has twelve rows.
        (True, ["id >= 0", "id < 100", "id > 100"], True),
        (True, ["id >= 0", "id < 100", "index > 0"], True),
        (True, ["id >= 0", "id < 100", "index % 12 < 6"], False),
    ],
)
def test_a_difference_among_three_or_of_some_rows_is_found(tmp_path, has_ids, sets, is_close):
    frame = patients(0).loc[np.repeat(np.arange(200), 12 if has_ids else 1)].reset_index(drop=True)
    keys = {"patient_column": "id"} if has_ids else {}
    _, sites = prepare(tmp_path, frame.assign(lab=frame.index / 4), TABLE, **keys)

    def basis(rule):
        return Basis(
            lambda t: frame.eval(rule).to_numpy()[(4 * t.numbers("lab")).astype(int)], ESTIMATES
        )

    overlap = Overlap({rule: [basis(rule)] for rule in sets}, 10, has_ids, True)
    disclosures = {rule: Disclosure(10) for rule in sets}
    overlap.settle(sum(overlap.query.rows(site).values for site in sites), disclosures)
    assert [ESTIMATES in each.gives_way for each in disclosures.values()] == [0, 0, is_close]


ODDS = {"kind": "regression", "outcome": "died", "covariates": ["sex"]}
WITH_BMI = {"include": {"bmi": ">0"}}


def in_cells(sizes, lacking):
    """Give women who lived and died, then men, and of each cell some more who lack bmi."""
    cell = np.repeat(np.tile(range(4), 2), [*sizes, *lacking])
    rng, has_bmi = np.random.default_rng(0), np.arange(len(cell)) < sum(sizes)
    columns = {"sex": np.where(cell < 2, "f", "m"), "died": np.where(cell % 2, "yes", "no")}
    columns |= {"bmi": np.where(has_bmi, rng.normal(27, 4, len(cell)).round(1), np.nan)}
    return pd.DataFrame(columns | {"id": "", "days": 1, "lab": rng.normal(400, SD, len(cell))})


def results_of(folder, frame, *analyses, **keys):
    study, sites = prepare(folder, frame, *analyses, **keys)
    return StudyResult(study, pooled(study, sites), 1, len(sites)).as_json()["analyses"]


def women_by_outcome(found):
    """Solve the intercept, log(died / lived), and its variance, 1 / died + 1 / lived."""
    odds, variance = np.exp(found["terms"][0]["estimate"]), found["terms"][0]["se"] ** 2
    return np.array([1 + 1 / odds, 1 + odds]) / variance


@pytest.mark.parametrize("cell", [0, 1], ids=["lived", "died"])
def test_two_fits_of_one_category_cannot_be_solved_for_a_small_count(tmp_path, cell):
    """Many lack bmi, in all and of each sex, but only a few of the women with one outcome."""
    right = []
    for few in (3, 6, 9, 10):
        lacking = np.where(np.arange(4) == cell, few, 20)
        frame = in_cells(np.array([83, 65, 72, 78]) - lacking, lacking)
        first, later = results_of(tmp_path, frame, ODDS, ODDS | WITH_BMI).values()
        assert women_by_outcome(first) == pytest.approx((83, 65))
        solved = women_by_outcome(first) - women_by_outcome(later)
        right.append(np.allclose(solved, lacking[:2], atol=0.1))
    assert right == [False, False, False, True]


@pytest.mark.parametrize("covariates", [["sex"], ["sex", "lab"]])
def test_a_later_fit_is_the_same_for_several_counts_of_a_rare_cell(tmp_path, covariates):
    """Four of the women who died lack bmi, and they are the reference."""
    later, seen = ODDS | WITH_BMI | {"covariates": covariates}, set()
    for died in (14, 15, 16):
        frame = in_cells((400, died, 200, 200), (20, 20 - died, 20, 20))
        found = results_of(tmp_path, frame, ODDS, later)["a1"]
        term = next(t for t in found.get("crude", found["terms"]) if t["term"] == "sex: m")
        seen.add((term["estimate"], term["se"]))
        # A fit that is adjusted for a number has no cells to be solved for.
        assert (found["covariance"] is None) == (covariates == ["sex"])
    assert len(seen) < 3


def test_the_cells_of_subgroups_are_compared_too(tmp_path):
    """Of those who lack bmi, only four are women with a high lab, and every margin is large."""
    frame = in_cells((80, 80, 80, 80), (20, 20, 40, 40))
    frame.loc[320:359, "lab"] = np.where(np.arange(40) % 10, 300, 500)
    table = TABLE | {"columns": ["band"], "by": "sex"}
    split = ODDS | {"subgroups": {"of": "sex", "by": ["band"]}}
    derive = {"band": {"cut": "lab", "at": [400]}}
    found = results_of(tmp_path, frame, table, split | WITH_BMI, derive=derive)
    assert any("Counts are rounded" in line for line in found["a0"]["warnings"])
    first, later = results_of(tmp_path, frame, split, split | WITH_BMI, derive=derive).values()
    assert later["covariance"] is not None
    for each, is_coarse in (first, False), (later, True):
        error = each["subgroups"]["band"]["terms"][1]["se"]
        assert (error == round(error, 3)) == is_coarse


def test_a_table_beside_a_fit_says_the_same_of_one_missing_value_as_of_nine(tmp_path):
    """The fit gives the 41 women who died, and 41 + 1 would be the only total that rounds to 40."""
    tables = []
    for few in (1, 9):
        frame = in_cells((61, 41, 72, 88), (0, few, 0, 0))
        frame.loc[frame.bmi.isna(), "sex"] = None
        found = results_of(tmp_path, frame, TABLE | {"columns": ["sex"], "by": "died"}, ODDS)
        assert women_by_outcome(found["a1"]) == pytest.approx((61, 41))
        tables.append(found["a0"])
    assert tables[0] == tables[1]
    assert tables[0]["groups"]["yes"]["columns"]["sex"]["smd"] == pytest.approx(0.3, abs=0.1)


@pytest.mark.parametrize("cell", range(4))
def test_a_table_and_a_fit_that_differ_in_any_one_cell_are_rounded(tmp_path, cell):
    frame = in_cells((61, 43, 52, 58), np.where(np.arange(4) == cell, 9, (10, 40, 40, 10)))
    table = TABLE | {"columns": ["sex"], "by": "died"}
    groups = results_of(tmp_path, frame, table, ODDS | WITH_BMI)["a0"]["groups"]
    level = groups[("no", "yes")[cell % 2]]["columns"]["sex"]["levels"]["fm"[cell // 2]]
    assert level["n"] == (60, 45, 50, 60)[cell]


def test_a_fit_of_two_categories_withholds_the_level_with_few_events(tmp_path):
    """Its covariance would give each cell's patients, and with the risks the level's events."""
    both = ODDS | {"covariates": ["sex", "band"]}
    derive = {"band": {"cut": "lab", "at": [400]}}
    found = results_of(tmp_path, in_cells((80, 80, 60, 4), [0] * 4), both, derive=derive)["a0"]
    assert [term["se"] is None for term in found["terms"]] == [False, True, False]
    assert found["covariance"] is None
