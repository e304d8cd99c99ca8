"""The one duty of every analysis under DP, and its guard against asks that it never makes.

A new kind needs sample plans here. All rows are generated.
"""

from dataclasses import fields, is_dataclass, replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

from flower_secure.analyses.registry import COHORT, KINDS
from flower_secure.analyses.statistics import STATISTICS, Question, of_question
from flower_secure.analyses.study.study import LEFT_OUT
from flower_secure.errors import AnalysisError, Refusal
from flower_secure.sums.bounded.inquiry import Ask, Sum
from flower_secure.tables.table import read_columns
from tests.studies import load, write_model

DIED = {"positive": ["yes"], "covariates": ["age", "crp", "arm"]}
SURVIVAL = {"time": "days", "event": "died", "horizon": 900, "by": "arm", "rows": "first", **DIED}
DERIVE = {
    "ln": {"log": "crp"},
    "rate": {"ratio": ["visits", "days"]},
    "band": {"cut": "age", "at": [55, 65]},
    "treated": {"merge": "arm", "levels": {"B or C": ["B", "C"]}},
    "poor": {"any": {"died": "yes", "visits": ">4"}},
}
DERIVED = {"derive": DERIVE, "include": {"age": ">=40"}}
FROZEN = {"model": "risk.safetensors", "rows": "first"}
SAMPLES = {
    COHORT: [{"include": {"age": ">=45", "arm": ["A", "B"]}}],
    STATISTICS: [{"by": "arm"}],
    "describe": [{"by": "band", "rows": "first", **DERIVED}, {"by": "arm", "rows": "first"}],
    "regression": [
        {"family": "logistic", "outcome": "died", **DIED},
        {"family": "linear", "outcome": "crp", "covariates": ["age", "arm"]},
        {
            "family": "poisson",
            "outcome": "visits",
            "exposure": "days",
            "covariates": ["age", "arm"],
        },
        {
            "family": "ordinal",
            "outcome": "arm",
            "covariates": ["died", {"spline": "age", "knots": [45, 60, 75]}],
        },
        {
            "family": "linear",
            "outcome": "crp",
            "covariates": ["died"],
            "weights": {"treatment": "died", "covariates": ["age"], "estimand": "overlap"},
            "subgroups": {"of": "died", "by": ["arm"]},
        },
    ],
    "survival": [
        SURVIVAL,
        SURVIVAL
        | {"event": "arm", "positive": ["A"], "competing": ["B"], "censored": ["C"], "by": "died"}
        | {"at": [365], "covariates": ["died", {"spline": "age", "knots": [45, 60, 75]}]}
        | {"weights": {"treatment": "died", "covariates": ["age"]}}
        | {"subgroups": {"of": "died", "by": ["band"]}, "derive": DERIVE},
    ],
    "validation": [
        {"outcome": "died", **FROZEN},
        {"time": "days", "event": "died", "horizon": 500, **FROZEN},
    ],
    "prediction": [
        {"outcome": "poor", "covariates": ["ln", "band", "treated"], **DERIVED},
        {"outcome": "died", "held-out": 0.25, **DIED},
        {"outcome": "died", "held-out": 0, "curves": True, **DIED},
    ],
}
SCHEMA = """
format = 1
columns = [
    { name = "id", type = "text", tier = "identifier" },
    { name = "arm", type = "category", categories = ["A", "B", "C"] },
    { name = "died", type = "category", categories = ["no", "yes"] },
    { name = "age", type = "number", range = [18, 100], centre = 60, spread = 12 },
    { name = "crp", type = "number", range = [0, 30], centre = 5, spread = 3 },
    { name = "days", type = "number", range = [0, 1000] },
    { name = "visits", type = "number", range = [0, 15], centre = 2, spread = 2 },
]
"""
# Little noise, so that every fit takes all its steps on few rows.
EPSILON, PATIENTS = 50.0, 600
WILD = [
    {"age": 1e300, "crp": -1e300},
    {"days": -5.0, "visits": -2.0},
    {"days": 1e12, "visits": 1e12, "crp": 1e6},
    {"days": 0.0, "visits": 2.5},
]
OFTEN_SEEN, ORDINARY = 10, 11
CASES = [(kind, at) for kind, samples in SAMPLES.items() for at in range(len(samples))]


def visits(wild):
    rng = np.random.default_rng(0)
    ids = np.concatenate([np.arange(PATIENTS), [OFTEN_SEEN] * 30, rng.integers(12, PATIENTS, 150)])
    age, size = rng.normal(60, 12, len(ids)), len(ids)
    frame = pd.DataFrame(
        {
            "id": ids,
            "arm": rng.choice(list("ABC"), size),
            "died": np.where(rng.logistic(size=size) < (age - 65) / 15, "yes", "no"),
            "age": age.round(),
            "crp": rng.lognormal(1.5, 0.5, size).round(1),
            "days": rng.integers(1, 1000, size).astype(float),
            "visits": rng.poisson(2, size).astype(float),
        }
    )
    for name in frame.columns[1:]:
        frame.loc[(rng.random(size) < 0.03) & (ids > ORDINARY), name] = None
    for row, values in enumerate(WILD if wild else ()):
        frame.loc[row, list(values)] = list(values.values())
    frame.loc[len(WILD), frame.columns[1:]] = None
    return pd.concat([frame, frame.tail(20)], ignore_index=True)


class Run:
    """A sample plan at one site, with every ask that it makes of the analysis under test."""

    def __init__(self, folder, kind, at, has_ids, epsilon):
        options, self.folder = SAMPLES[kind][at], folder
        # An exact study rightly stops at a negative duration.
        self.frame = visits(wild=epsilon != "exact")
        (folder / "schema.toml").write_text(SCHEMA)
        write_model(folder / FROZEN["model"], SCHEMA, ["age", "crp"], [0, 1, 0.5])
        options = dict(options)
        keys = {"schema": "schema.toml", "epsilon": epsilon, "derive": options.pop("derive", {})}
        keys |= {"patient_column": "id"} if has_ids else {}
        if kind in (COHORT, STATISTICS):
            analysis, keys = (
                {"kind": "describe", "rows": "first"},
                keys | (options if kind == COHORT else {}),
            )
        else:
            analysis = {"kind": kind, **options}
        study, _ = load(folder, self.frame.drop_duplicates("id"), analysis, hospitals=2, **keys)
        self.study, self.reading = study, study.reading
        if kind == STATISTICS:
            question = Question(**options, epsilon=(own := study.protection.epsilon), exact=not own)
            self.study, self.reading = of_question(question, study.schema), None
        self.table, self.asks = self.read(self.frame), []
        self.site, self._noise = self.study.respondent(self.table), np.random.default_rng(0)
        name = kind if kind in (COHORT, STATISTICS) else "a0"
        result = self.study.run(lambda asks: [self._add_up(ask) for ask in asks])[name]
        assert not isinstance(result, AnalysisError), result
        self.counts = [ask for ask in self.asks if ask.analysis == LEFT_OUT]
        self.asks = [ask for ask in self.asks if ask.analysis == name]
        assert self.asks

    def read(self, frame):
        frame.to_csv(self.folder / "site.csv", index=False)
        return read_columns(self.folder / "site.csv", self.study.schema, self.reading)

    def _add_up(self, ask):
        self.asks.append(ask)
        shape = self.study.shape(ask)
        deviation = self.study.protection.site_deviation(shape, 2)
        noise = self._noise.normal(0, deviation, shape.length)
        return Sum(self.site.total(ask, shape) + noise, deviation, 2)


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    return cache(lambda *case: Run(tmp_path_factory.mktemp("study"), *case))


def part_and_total(site, ask, shape):
    with np.errstate(all="ignore"):
        part = site.part(ask)
    return part, replace(site, part=lambda _: part).total(ask, shape)


def assert_same(one, other, where):
    if is_dataclass(one):
        for field in fields(one):
            assert_same(getattr(one, field.name), getattr(other, field.name), where)
    elif isinstance(one, list | tuple):
        for pair in zip(one, other, strict=True):
            assert_same(*pair, where)
    else:
        np.testing.assert_array_equal(one, other, where)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_has_a_sample_plan(kind):
    assert SAMPLES.get(kind)


@pytest.mark.parametrize("has_ids", [True, False])
@pytest.mark.parametrize(("kind", "at"), CASES)
def test_removing_a_patient_changes_no_other_part(run_of, kind, at, has_ids):
    run, largest = run_of(kind, at, has_ids, EPSILON), 0
    rows = [*range(len(WILD) + 1), OFTEN_SEEN, ORDINARY, len(run.frame) - 1]
    without = {
        gone: run.study.respondent(run.read(run.frame[run.table.patients != gone]))
        for gone in run.table.patients[rows]
    }
    for ask in run.asks + run.counts:
        where, shape = f"step {ask.step} {ask.part}", run.study.shape(ask)
        before, total = part_and_total(run.site, ask, shape)
        for gone, site in without.items():
            after, smaller = part_and_total(site, ask, shape)
            others = before.rows.take(np.flatnonzero(before.patients != gone))
            assert_same(others, after.rows.take(np.arange(len(after.patients))), where)
            moved = np.linalg.norm(total - smaller)
            assert moved <= shape.bound, where
            largest = max(largest, moved / shape.bound)
    assert largest > 0.1


@pytest.mark.parametrize(("kind", "at"), CASES)
def test_no_patient_is_asked_for_more_than_the_budget(run_of, kind, at):
    run = run_of(kind, at, True, EPSILON)
    shapes = [run.study.analyses[ask.analysis].shape(ask) for ask in run.asks]
    assert len({(ask.step, ask.part) for ask in run.asks}) == len(run.asks)
    for lot in {shape.among[0] for shape in shapes}:
        shares = [shape.share for shape in shapes if shape.among[0] <= lot < shape.among[1]]
        assert min(shares) > 0
        assert sum(shares) <= 1 + 1e-9
        whole = map(run.study.shape, run.asks + run.counts)
        assert sum(s.share for s in whole if s.among[0] <= lot < s.among[1]) <= 1 + 1e-9


@pytest.mark.parametrize("epsilon", [EPSILON, "exact"])
@pytest.mark.parametrize(("kind", "at"), CASES)
def test_an_ask_that_the_plan_does_not_make_is_refused(run_of, kind, at, epsilon):
    run, accepted = run_of(kind, at, True, epsilon), []
    for ask in run.asks:
        given, steps = (
            ask.parameters,
            getattr(run.study.analyses[ask.analysis], "most_steps", 1),
        )
        changes = {
            "unknown part": {"part": ask.part + "?"},
            "later step": {"step": steps},
            "one parameter more": {"parameters": np.append(given, 0.0)},
            "many parameters more": {"parameters": np.append(given, np.zeros(10_000))},
        }
        if len(given):
            changes["no parameters"] = {"parameters": given[:0]}
            for place in (0, -1):
                for huge in (1e300, -1e300):
                    changed = np.array(given, np.float64)
                    changed[place] = huge
                    changes[f"{huge} at {place}"] = {"parameters": changed}
        for fault, change in changes.items():
            try:
                run.study.shape(replace(ask, **change))
            except Refusal:
                continue
            accepted.append((ask.step, ask.part, fault))
    assert not accepted


@pytest.mark.parametrize("kind", ["regression", "survival", "prediction", "validation"])
def test_a_rows_place_in_the_table_changes_no_bit_of_its_part(run_of, kind):
    """Parameters that cancel would magnify a difference in rounding to the whole bound."""
    run = run_of(kind, 0, True, EPSILON)
    twins = pd.concat([run.frame.iloc[[ORDINARY]]] * 23).assign(id=range(23))
    many, one = (run.study.respondent(run.read(frame)) for frame in (twins, twins[:1]))
    for ask in run.asks:
        shape = run.study.shape(ask)
        rows, alone = (part_and_total(site, ask, shape)[0].rows for site in (many, one))
        for place in range(len(twins)):
            found = rows.take(np.array([place])).total(shape.length)
            np.testing.assert_array_equal(found, alone.total(shape.length), ask.part)


@pytest.mark.parametrize(
    ("kind", "epsilon", "ask"),
    [
        ("describe", "exact", Ask(0, "counts", analysis="other")),
        ("describe", "exact", Ask(0, "histograms 0", np.zeros(7), "a0")),
        ("categories", EPSILON, Ask(0, "moments", analysis="a0")),
        ("curves", EPSILON, None),
    ],
)
def test_nor_is_an_ask_of_a_plan_with_more_in_it(tmp_path, run_of, kind, epsilon, ask):
    analysis = {
        "describe": {"kind": "describe", "columns": ["age"]},
        "categories": {"kind": "describe", "columns": ["arm"]},
        "curves": {"kind": "survival", **SURVIVAL, "covariates": []},
    }[kind]
    (tmp_path / "schema.toml").write_text(SCHEMA)
    frame = visits(wild=False).drop_duplicates("id")
    study, _ = load(tmp_path, frame, analysis, epsilon=epsilon, schema="schema.toml")
    if ask is None:
        ask = run_of("survival", 0, True, EPSILON).asks[-1]
    with pytest.raises(Refusal):
        (study.analyses.get(ask.analysis) or study).shape(ask)
    with pytest.raises(Refusal):
        study.shape(ask)
