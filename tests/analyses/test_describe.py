"""Table 1, against pandas on the pooled rows. All rows are generated."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog

from flower_secure.analyses.describe.analysis import compare_figures
from flower_secure.analyses.describe.table import difference_of_shares
from flower_secure.analyses.disclosure import hide_small, pool_small
from flower_secure.analyses.study.rehearsal import forecast
from flower_secure.analyses.study.study import Study
from flower_secure.errors import Refusal, SettingError
from flower_secure.sums.bounded.inquiry import Ask, Protection, Sum
from tests.studies import load, pooled, rehearse

SCHEMA = """
format = 1
[[columns]]
name = "id"
type = "text"
tier = "identifier"
[[columns]]
name = "arm"
type = "category"
categories = ["A", "B", "C", "D"]
[[columns]]
name = "stage"
type = "category"
categories = ["I", "II", "III", "IV", "V"]
[[columns]]
name = "age"
type = "number"
range = [18, 100]
[[columns]]
name = "crp"
type = "number"
range = [0, 50]
[[columns]]
name = "visits"
type = "number"
range = [0, 12]
"""
NUMBERS = ("age", "crp", "visits")
BY_ARM = {"kind": "describe", "by": "arm"}
FIRST = BY_ARM | {"rows": "first"}


def patients(size, seed=0, arms=(0.5, 0.5, 0, 0), stages=(0.4, 0.3, 0.2, 0.1, 0), missing=0.1):
    rng = np.random.default_rng(seed)
    arm = rng.choice(list("ABCD"), size, p=arms)
    frame = pd.DataFrame(
        {
            "id": np.arange(size),
            "arm": arm,
            "stage": rng.choice(["I", "II", "III", "IV", "V"], size, p=stages),
            "age": np.rint(rng.normal(55 + 5 * (arm == "B"), 10)).clip(18, 100),
            "crp": rng.lognormal(1.5, 0.7, size).clip(
                0,
            ),
            "visits": rng.poisson(1.2, size).astype(float),
        }
    )
    for name in ("stage", "crp"):
        frame.loc[rng.random(size) < missing, name] = None
    return frame


def prepare(folder, frame, analysis=BY_ARM, schema=SCHEMA, run=load, **keys):
    (folder / "schema.toml").write_text(schema)
    return run(folder, frame, analysis, schema="schema.toml", patient_column="id", **keys)


def describe(*arguments, **keys):
    return pooled(*prepare(*arguments, **keys))["a0"]


def assert_matches(figures, values):
    """Each figure is right to its last digit, which is a tenth of the spread at most."""
    found = [figures[name] for name in ("mean", "sd", "q1", "median", "q3")]
    quartiles = values.quantile([0.25, 0.5, 0.75])
    spread = quartiles[0.75] - quartiles[0.25]
    assert found[:2] == pytest.approx([values.mean(), values.std()], abs=values.std() / 10)
    assert found[2:] == pytest.approx(quartiles, abs=spread / 100)


def test_the_real_protocol_prints_the_pooled_table(tmp_path):
    frame = patients(600)
    result = prepare(tmp_path, frame, run=rehearse)
    data, (listing,) = result.analyses["a0"], result.findings["a0"].listings
    a, b = (frame[frame.arm == arm] for arm in "AB")
    assert result.sums == 6
    assert list(data["groups"]) == ["A", "B"]
    for rows, group in [(frame, data), (a, data["groups"]["A"]), (b, data["groups"]["B"])]:
        for name in NUMBERS:
            assert_matches(group["columns"][name], rows[name])
    smd = (b.age.mean() - a.age.mean()) / ((a.age.var() + b.age.var()) / 2) ** 0.5
    assert data["groups"]["B"]["columns"]["age"]["smd"] == round(smd, 2)
    assert listing.header[1:] == [
        "Overall (n = 600)",
        f"arm: A (n = {len(a)})",
        f"arm: B (n = {len(b)})",
        "SMD, B v A",
    ]
    lines = {row[0].strip(): row[1:] for row in listing.rows}
    ages = [f"{rows.age.mean():.1f} ({rows.age.std():.1f})" for rows in (frame, a, b)]
    assert lines["age, mean (SD)"] == [*ages, f"{smd:.2f}"]
    assert lines["II"][1] == f"{(a.stage == 'II').sum()} ({100 * (a.stage == 'II').mean():.1f})"
    assert "V" not in lines


@pytest.mark.parametrize("seed", range(12))
def test_any_table_is_exact_and_prints_nothing_small(tmp_path, seed):
    rng = np.random.default_rng(seed)
    shares = rng.dirichlet([0.7] * 4), rng.dirichlet([0.5] * 5)
    frame = patients(rng.integers(25, 400), seed, *shares, missing=[0.02, 0.3, 0.9, 1][seed % 4])
    frame.loc[rng.random(len(frame)) < 0.01, "arm"] = None
    repeats = patients(len(frame), seed + 100).sample(frac=0.5, replace=True, random_state=seed)
    found = describe(tmp_path, pd.concat([frame, repeats]), FIRST, hospitals=[2, 12][seed % 3 == 0])
    json.dumps(found.data, allow_nan=False)
    arms = frame.arm.fillna("(missing)")
    groups = [(frame[arms.isin(k.split(" or "))], g) for k, g in found.data["groups"].items()]
    assert sum(len(rows) for rows, _ in groups) in (0, len(frame))
    for rows, group in [(frame, found.data), *groups]:
        assert group["n"] == len(rows) >= 10
        stage = group["columns"]["stage"]
        cells = [(cell, rows.stage == level) for level, cell in stage["levels"].items()]
        cells += [(each["missing"], rows[name].isna()) for name, each in group["columns"].items()]
        for cell, members in cells:
            assert cell["n"] is None or (cell["n"] == members.sum() and not 0 < cell["n"] < 10)
            assert (cell["n"] is None) == (cell["percent"] is None)
        assert stage.get("hidden", {"n": 10})["n"] >= 10
        for name in NUMBERS:
            figures, enough = group["columns"][name], rows[name].count() >= 10
            if figures["mean"] is not None or (enough and (rows is frame or name != "crp")):
                assert enough
                assert_matches(figures, rows[name])
            else:
                assert figures["sd"] is figures["median"] is None
        assert group["columns"]["age"]["q3"] == rows.age.quantile(0.75)
    unshown = [rows.crp.count() for rows, g in groups if g["columns"]["crp"]["mean"] is None]
    assert not 0 < sum(unshown) < 10 or found.data["columns"]["crp"]["mean"] is None


@pytest.mark.parametrize("seed", range(25))
def test_no_solver_narrows_down_a_small_cell_from_what_is_printed(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(2, 6), rng.integers(1, 5)
    counts = rng.choice([0, 0, 1, 4, 9, 10, 30, 200], shape).astype(float)
    counts[rng.integers(shape[0]), counts.sum(axis=0) < 10] += 10
    hidden = hide_small(counts, 10)
    cells, rows = np.eye(counts.size), np.kron(np.eye(shape[0]), np.ones(shape[1]))
    printed = np.vstack(
        [
            cells[~np.outer(hidden.values, hidden.groups).ravel()],
            rows[~hidden.totals],
            np.tile(np.eye(shape[1]), shape[0]),
        ]
    )
    for figure in [*cells, *rows]:
        if 0 < figure @ counts.ravel() < 10:
            ends = [
                linprog(k * figure, A_eq=printed, b_eq=printed @ counts.ravel()) for k in (1, -1)
            ]
            assert -ends[1].fun - ends[0].fun > 10 - 1e-6
    assert hidden.values.any() == ((counts > 0) & (counts < 10)).any()


def test_small_groups_are_pooled_until_the_pool_is_large():
    assert pool_small(np.array([50.0, 0, 3, 20]), 10).tolist() == [0, -1, 1, 1]
    assert pool_small(np.array([6.0, 50, 5, 20]), 10).tolist() == [2, 0, 2, 1]
    assert pool_small(np.array([6.0, 3]), 10).tolist() == [-1, -1]


def test_no_sum_is_opened_of_a_group_with_few_values(tmp_path):
    frame = patients(300, arms=(0.4, 0.3, 0.3, 0), missing=0)
    frame.loc[frame.index[frame.arm == "C"][3:], "crp"] = None
    study, sites = prepare(tmp_path, frame, BY_ARM | {"columns": ["crp"]})
    sizes = []

    def add_up(ask):
        values = sum(study.respondent(site).total(ask, study.shape(ask)) for site in sites)
        if (ask.step, ask.part) == (1, "histograms 0"):
            sizes.extend(values.reshape(-1, 6, 64)[:, 0].sum(axis=1))
        return Sum(values, 0, len(sites))

    groups = study.run(lambda asks: list(map(add_up, asks)))["a0"].data["groups"]
    assert len(sizes) == 3
    assert min(sizes) >= 10
    assert [groups[arm]["columns"]["crp"]["mean"] is None for arm in "ABC"] == [False, True, True]


def test_a_small_group_joins_another_and_the_reader_is_told(tmp_path):
    frame = patients(300, arms=(0.7, 0.3, 0, 0))
    frame.loc[:2, "arm"] = None
    found = describe(tmp_path, frame)
    assert list(found.data["groups"]) == ["A", "B or (missing)"]
    assert "B, (missing) are shown as one" in found.warnings[0]


def test_a_difference_of_categories_tells_nothing_of_hidden_counts(tmp_path):
    def table(small):
        stages = ["I"] * 60 + ["II"] * (20 - small) + ["III"] * small
        stages += ["I"] * 40 + ["II"] * (20 + small) + ["III"] * (20 - small)
        frame = patients(160).assign(arm=["A"] * 80 + ["B"] * 80, stage=stages)
        return describe(tmp_path, frame, BY_ARM | {"columns": ["stage"]})

    assert (found := table(2)) == table(7)
    assert found.data["groups"]["B"]["columns"]["stage"]["smd"] > 0
    assert [row[:4] for row in found.listings[0].rows[-2:]] == [
        ["\u2003III", "20 (12.5)", "†", "†"],
        ["\u2003II or III", "", "20 (25.0)", "40 (50.0)"],
    ]


@pytest.mark.parametrize(
    ("schema_range", "change"),
    [
        (
            "[0, 50]",
            lambda crp: crp.where(crp.index % 5 > 1, crp * 1e4),
        ),
        (
            "[0, 50]",
            lambda crp: crp.where(crp.index != 5, -1e9),
        ),
        (
            "[0, 2e9]",
            lambda crp: 3 + crp * 1e4,
        ),
        (
            "[1e9, 1.0001e9]",
            lambda crp: 1e9 + crp,
        ),
        ("[0, 1e15]", lambda crp: crp),
        (
            "[0, 1e-6]",
            lambda crp: crp * 1e-8,
        ),
    ],
)
def test_values_far_from_the_schema_stay_exact(tmp_path, schema_range, change):
    frame, schema = patients(200, missing=0), SCHEMA.replace("[0, 50]", schema_range)
    frame["crp"] = change(frame.crp)
    result = prepare(tmp_path, frame, {"kind": "describe", "columns": ["crp"]}, schema, rehearse)
    assert_matches(result.analyses["a0"]["columns"]["crp"], frame.crp)


def test_the_schemas_range_changes_no_exact_figure(tmp_path):
    frame, ranges = patients(300), ("[0, 50]", "[1, 15]", "[-1e12, 1e14]")
    first, *others = (
        describe(tmp_path, frame, schema=SCHEMA.replace("[0, 50]", r)) for r in ranges
    )
    assert others == [first, first]
    assert first.data["columns"]["crp"]["mean"] == round(frame.crp.mean(), 1)


def test_a_value_too_large_to_square_costs_only_its_mean(tmp_path):
    frame = patients(100, missing=0)
    frame.loc[7, "age"] = 1e200
    found = describe(tmp_path, frame)
    age = found.data["columns"]["age"]
    assert (age["mean"], age["sd"], age["median"]) == (None, None, frame.age.median())
    assert found.warnings[0].startswith("age has values too large")


def test_differences_of_categories_follow_yang_and_dalton():
    binary = 0.2 / ((0.3 * 0.7 + 0.5 * 0.5) / 2) ** 0.5
    assert difference_of_shares(np.array([[30.0, 0, 70], [100, 0, 100]])).value == pytest.approx(
        binary
    )
    counts = np.array([[30.0, 50, 20], [10, 10, 30]])
    one, other = (counts / counts.sum(axis=1, keepdims=True))[:, 1:]
    covariance = sum(np.diag(p) - np.outer(p, p) for p in (one, other)) / 2
    distance = ((one - other) @ np.linalg.solve(covariance, one - other)) ** 0.5
    assert difference_of_shares(counts).value == pytest.approx(distance)
    assert not difference_of_shares(np.array([[30.0, 0], [0, 20]])).is_known
    assert difference_of_shares(np.array([[30.0, 0], [20, 0]])).value == 0


def test_each_group_is_compared_with_the_reference(tmp_path):
    frame = patients(400, arms=(0.3, 0.3, 0.4, 0))
    found = describe(tmp_path, frame, BY_ARM | {"reference": "b"})
    assert found.listings[0].header[-2:] == ["SMD, A v B", "SMD, C v B"]
    assert found.data["groups"]["C"]["columns"]["age"]["smd"] < 0


@pytest.mark.parametrize(
    "keys",
    [
        {"by": "age"},
        {"columns": ["agee"]},
        {"columns": ["id"]},
        {"by": "arm", "columns": ["arm"]},
        {"by": "arm", "reference": "Z"},
        {"reference": "A"},
    ],
)
def test_a_wrong_key_is_named(tmp_path, keys):
    with pytest.raises(SettingError, match=f"a0: {list(keys)[-1]} = "):
        prepare(tmp_path, patients(30), {"kind": "describe", **keys})


@pytest.mark.parametrize(("epsilon", "cause"), [("exact", "fewer than 10"), (1.0, "from none")])
def test_too_few_patients_give_no_table(tmp_path, epsilon, cause):
    assert cause in describe(tmp_path, patients(9), epsilon=epsilon).error


def test_a_site_keeps_the_quartiles_to_their_grid_and_depth(tmp_path):
    study, _ = prepare(tmp_path, patients(30), {"kind": "describe"})
    ask = Ask(3, "histograms 0", np.array([0.0, 2, 1, *[2048] * 6]), "a0")
    assert study.shape(ask).length == 6 * 64
    for change in ({"step": 9}, {"parameters": np.array([0.0, 2, 1, *[2048.5] * 6])}):
        with pytest.raises(Refusal):
            study.shape(replace(ask, **change))


def test_margins_hold_the_exact_figures_and_are_not_idle(tmp_path):
    frame = patients(4000)
    study, sites = prepare(tmp_path, frame, epsilon=3.0)
    exact = pooled(Study(study.plan, study.given_schema, Protection()), sites)["a0"].data
    trials = [pooled(study, sites, seed)["a0"].data for seed in range(20)]
    figures = pd.DataFrame([each for trial in trials for each in compare_figures(exact, trial)])
    assert figures.noised.notna().groupby(figures.name).mean().min() > 0.6
    printed = figures.dropna(subset="noised")
    errors = ((printed.noised - printed.exact).abs() / printed.margin).groupby(printed.name)
    assert errors.quantile(0.92).max() <= 1
    assert errors.quantile(0.95).min() > 0.3


def test_noise_is_shown_and_what_it_swamps_is_not(tmp_path):
    frame = patients(4000, arms=(0.5, 0.498, 0.002, 0), stages=(0.5, 0.498, 0.002, 0, 0))
    found = describe(tmp_path, frame.assign(crp=None), epsilon=1.0)
    json.dumps(found.data, allow_nan=False)
    assert list(found.data["groups"]) == ["A", "B"]
    assert found.warnings[0].endswith("C, D.")
    columns, (listing,) = found.data["columns"], found.listings
    assert [columns["crp"][name] for name in ("mean", "sd", "median")] == [None] * 3
    rare = columns["stage"]["levels"]["III"]
    assert rare["n"] is None
    assert rare["at_most"] >= (frame.stage == "III").sum()
    alike = found.data["groups"]["B"]["columns"]["stage"]
    assert (alike["smd"], alike["smd_at_most"] > 0) == (None, True)
    cells = [*listing.header[1:4], *(cell for row in listing.rows for cell in row[1:] if cell)]
    assert all(cell == "‡" or "±" in cell or "≤" in cell for cell in cells)


@pytest.mark.parametrize("epsilon", ["exact", 100.0])
@pytest.mark.parametrize("change", [{"age": 18.0}, {"arm": "C"}])
def test_rows_that_differ_stop_the_table_until_the_plan_takes_the_first(tmp_path, epsilon, change):
    frame = patients(300)
    again = pd.concat([frame, frame.assign(**change)])
    assert f"rows differ in {min(change)!r}:" in describe(tmp_path, again, epsilon=epsilon).error
    alike = pd.concat([frame, frame.assign(crp=None, stage=None)])
    for rows, analysis in [(again, FIRST), (alike, BY_ARM)]:
        data = describe(tmp_path, rows, analysis, epsilon=epsilon).data
        assert (data["n"], list(data["groups"])) == (pytest.approx(300, abs=3), ["A", "B"])
        assert data["columns"]["age"]["mean"] == pytest.approx(frame.age.mean(), abs=1)


@pytest.mark.parametrize(("sign", "epsilon"), [(1, 3.0), (1, 8.0), (-1, 8.0)])
def test_a_tail_beyond_the_range_is_in_the_mean_or_its_margin(tmp_path, sign, epsilon):
    frame = patients(6000, missing=0)
    frame["crp"] = sign * np.random.default_rng(1).lognormal(2, 1.3, len(frame))
    schema = SCHEMA.replace("[0, 50]", f"{sorted([0, 50 * sign])}\ncentre = {15 * sign}")
    analysis = {"kind": "describe", "columns": ["crp"]}
    study, sites = prepare(tmp_path, frame, analysis, schema, epsilon=epsilon)
    found = pd.DataFrame(pooled(study, sites, s)["a0"].data["columns"]["crp"] for s in range(20))
    means = found.dropna(subset="mean")
    assert len(means) >= 15
    assert (abs(means["mean"] - frame.crp.mean()) <= means.mean_margin).mean() >= 0.9
    assert not (abs(found.sd.astype(float) - frame.crp.std()) > found.get("sd_margin", 0)).any()


def test_groups_that_share_no_level_have_no_difference_under_noise(tmp_path):
    frame = patients(6000, missing=0)
    frame["stage"] = frame.stage.replace("I", "II").where(frame.arm == "B", "I")
    study, sites = prepare(tmp_path, frame, BY_ARM | {"columns": ["stage"]}, epsilon=1.0)
    for seed in range(10):
        stage = pooled(study, sites, seed)["a0"].data["groups"]["B"]["columns"]["stage"]
        assert (stage["smd"], stage.get("smd_at_most")) == (None, None)


def test_the_forecast_gives_the_errors_and_the_remedy(tmp_path):
    good, _ = forecast(*prepare(tmp_path, patients(3000), epsilon=2.0))
    poor, _ = forecast(*prepare(tmp_path, patients(300), epsilon=0.5))
    assert "percentages within" in good[0]
    assert "fewer columns get less noise" in good[-1]
    assert ["say little" in " ".join(lines) for lines in (good, poor)] == [False, True]
