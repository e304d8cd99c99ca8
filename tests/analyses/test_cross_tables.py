"""A reader of one fit tries to work out how many patients share levels of its categories.

The reader knows what the report prints beside each level. All rows are generated.
"""

from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from scipy.stats import linregress

from flower_secure.analyses.study.results import StudyResult
from tests.studies import load, pooled

SCHEMA = """
format = 1
columns = [
    { name = "id", type = "unused", tier = "identifier" },
    { name = "a", type = "category", categories = ["0", "1"] },
    { name = "b", type = "category", categories = ["0", "1"] },
    { name = "c", type = "category", categories = ["0", "1"] },
    { name = "died", type = "category", categories = ["0", "1"] },
    { name = "x", type = "number", range = [-9, 9] },
    { name = "y", type = "number", range = [-9, 9] },
    { name = "days", type = "number", range = [0, 900] },
]
"""
ODDS = {"kind": "regression", "outcome": "died", "covariates": ["a", "b"]}
LINEAR = ODDS | {"family": "linear", "outcome": "y"}
HAZARDS = {"kind": "survival", "time": "days", "event": "died", "horizon": 800}
WITH_X = {"covariates": ["a", "b", "x"]}
FEWS = range(1, 10)


def crossed(both, margins=(100, 60), size=200, seed=0):
    """Give patients of whom `both` have a and b. No level's patients or events depend on that."""
    rng, (with_a, with_b) = np.random.default_rng(seed), margins
    sizes = [size - with_a - with_b + both, with_b - both, with_a - both, both]
    events = [round(0.3 * (size - with_a - with_b)) + 1, with_b // 2, round(0.4 * with_a), 0]
    a, b = np.divmod(np.repeat(range(4), sizes), 2)
    died = np.concatenate([np.arange(n) < k for n, k in zip(sizes, events, strict=True)])
    x, noise = rng.normal(size=(2, size))
    columns = {"id": range(size), "a": a, "b": b, "c": rng.integers(2, size=size), "died": died * 1}
    return pd.DataFrame(
        columns | {"x": x, "y": (a + b + x) / 2 + noise, "days": rng.integers(1, 900, size)}
    )


def published(folder, frame, analysis, **keys):
    (folder / "schema.toml").write_text(SCHEMA)
    study, sites = load(folder, frame, analysis, schema="schema.toml", hospitals=2, **keys)
    return StudyResult(study, pooled(study, sites), 1, len(sites)).as_json()["analyses"]["a0"]


def figures(terms):
    return np.array([[term["estimate"], term["se"]] for term in terms]).T


def is_rounded(terms):
    return all(term["se"] == round(term["se"], 5) for term in terms)


def linear_readers(found, frame):
    """Solve by the errors, by crude less adjusted estimates, and by any covariance."""
    size, means = len(frame), frame[["a", "b"]].mean().to_numpy()
    (values, errors), (crude, crude_errors) = figures(found["terms"][1:]), figures(found["crude"])
    # Each crude fit has the outcome's sum of squares over its own term's.
    ratios, known = crude**2 + (size - 2) * crude_errors**2, size * means * (1 - means)
    whole = known[0] * ratios[0]
    squares = np.append(known, whole / ratios[2:])
    variance = (whole - values @ (crude * squares)) / (size - len(values) - 1)
    products = [-np.sqrt(max(0, 1 - variance / (known[0] * errors[0] ** 2)) * known.prod())]
    pairs = [*combinations(range(len(values)), 2)]
    equations = np.zeros((len(values), len(pairs)))
    for at, (one, other) in enumerate(pairs):
        equations[[one, other], at] = values[[other, one]]
    products.append(np.linalg.lstsq(equations, squares * (crude - values), rcond=None)[0][0])
    if found["covariance"]:
        products.append(variance * np.linalg.inv(np.array(found["covariance"])[1:, 1:])[0, 1])
    return np.rint(np.array(products) + size * means.prod())


@pytest.mark.parametrize("analysis", [LINEAR, LINEAR | WITH_X], ids=["alone", "with a number"])
def test_a_linear_fit_does_not_give_a_small_cell(tmp_path, analysis):
    frame = crossed(4)
    whole = published(tmp_path, frame, analysis, min_cell=4)
    assert linear_readers(whole, frame).tolist() == [4, 4, 4]
    right = []
    for both in FEWS:
        found = published(tmp_path, frame := crossed(both, seed=both), analysis)
        assert "crude" not in found
        # Other analyses of the plan could give them.
        slopes = (linregress(frame[name], frame.y) for name in analysis["covariates"])
        found["crude"] = [{"estimate": each.slope, "se": each.stderr} for each in slopes]
        right.append(linear_readers(found, frame) == both)
    assert np.sum(right, axis=0).max() <= 4


def test_large_effects_are_rounded_by_more_than_a_few_patients_shift_the_crude_ones(tmp_path):
    """Each patient shifts them by 4.5 / 500, and without that the step would be 0.02."""
    frame = crossed(4, (1000, 500), 2000).eval("y = y + 4 * (a + b)")
    values = figures(published(tmp_path, frame, LINEAR)["terms"])[0]
    assert values == pytest.approx(np.rint(values * 20) / 20)


def logistic_reader(found, frame):
    """The levels' totals and one count decide the fit, so try each count for the nearest."""
    terms, with_a, with_b = (
        np.array([[1, *c] for c in product((0, 1), (0, 1))]),
        *frame[["a", "b"]].sum(),
    )
    events, (values, errors) = (
        frame.died @ frame.assign(one=1)[["one", "a", "b"]],
        figures(found["terms"]),
    )

    def distance(both):
        sizes = np.array([len(frame) - with_a - with_b + both, with_b - both, with_a - both, both])
        fit = np.zeros(3)
        for _ in range(8):
            risks = expit(terms @ fit)
            inverse = np.linalg.inv(terms.T * sizes * risks * (1 - risks) @ terms)
            fit += inverse @ (events.to_numpy() - sizes * risks @ terms)
        return np.square([fit - values, np.diag(inverse) ** 0.5 - errors]).sum()

    return min(FEWS, key=distance)


@pytest.mark.parametrize("margins", [(100, 60), (90, 90)], ids=["loose", "nearly collinear"])
def test_a_logistic_fit_of_categories_does_not_give_a_small_cell(tmp_path, margins):
    frame = crossed(4, margins)
    assert logistic_reader(published(tmp_path, frame, ODDS, min_cell=4), frame) == 4
    runs = [published(tmp_path, crossed(both, margins), ODDS) for both in FEWS]
    assert sum(logistic_reader(run, frame) == n for run, n in zip(runs, FEWS, strict=True)) <= 4
    assert len({figures(run["terms"]).tobytes() for run in runs}) <= 5


def test_a_number_with_no_effect_does_not_hide_the_cell_by_itself(tmp_path):
    def solved(both, **keys):
        frame = crossed(both, (1000, 40), 2000, both)
        found = published(tmp_path, frame, ODDS | WITH_X, **keys)
        return logistic_reader({"terms": found["terms"][:3]}, frame)

    assert [solved(both, min_cell=3) for both in (3, 5, 7)] == [3, 5, 7]
    assert sum(solved(both) == both for both in (3, 5, 7)) <= 1


@pytest.mark.parametrize("analysis", [ODDS | WITH_X, HAZARDS | WITH_X], ids=["odds", "hazards"])
def test_hazards_and_odds_with_a_clear_number_lose_only_their_covariance(tmp_path, analysis):
    frame = crossed(4).eval("x = x + 1.5 * died")
    found, whole = (published(tmp_path, frame, analysis, min_cell=n) for n in (10, 4))
    assert (found["terms"], found["crude"]) == (whole["terms"], whole["crude"])
    assert (found["covariance"] is None, whole["covariance"] is None) == (True, False)
    assert sum("no covariance" in line for line in found["warnings"]) == 1


@pytest.mark.parametrize("both", [0, 10])
@pytest.mark.parametrize("analysis", [ODDS, LINEAR, HAZARDS | WITH_X])
def test_an_empty_or_large_cell_changes_nothing(tmp_path, analysis, both):
    found = published(tmp_path, crossed(both), analysis)
    assert found["covariance"]
    assert not is_rounded(found["terms"])


def test_a_cell_counts_patients_and_not_rows(tmp_path):
    frame = pd.concat([crossed(4)] * 3, ignore_index=True)
    assert is_rounded(published(tmp_path, frame, LINEAR, patient_column="id")["terms"])


def test_a_cell_of_three_categories_counts_where_the_fit_gives_it(tmp_path):
    frame = crossed(30)
    frame.loc[170:, "c"] = (np.arange(30) < 4) * 1
    three = {"covariates": ["a", "b", "c"]}
    products = {"covariates": ["a", "b", "c", {"product": ["a", "b"]}]}
    plans = ODDS | three, LINEAR | products, LINEAR | three
    assert [is_rounded(published(tmp_path, frame, p)["terms"]) for p in plans] == [1, 1, 0]


def test_robust_errors_of_categories_would_give_a_cell_s_events(tmp_path):
    frame = crossed(30)
    frame.loc[170:173, "died"] = 1
    plans = ODDS | {"robust": True}, ODDS
    assert [is_rounded(published(tmp_path, frame, p)["terms"]) for p in plans] == [1, 0]


def test_a_small_cell_of_a_subgroup_s_column_rounds_only_the_subgroups(tmp_path):
    split = LINEAR | {"covariates": ["c", "a", "x"], "subgroups": {"of": "c", "by": ["b"]}}
    found = published(tmp_path, crossed(4), split)
    assert is_rounded(found["subgroups"]["b"]["terms"])
    assert not is_rounded(found["terms"])


def test_the_balance_does_not_give_the_few_treated_of_a_level(tmp_path):
    weighted = LINEAR | {
        "covariates": ["a"],
        "weights": {"treatment": "a", "covariates": ["b", "x"]},
    }
    for both in (9, 10):
        balance = published(tmp_path, crossed(both), weighted)["weights"]["balance"]
        assert (balance["b: 1"]["before"] is None) == (both == 9)
        assert None not in (balance["b: 1"]["after"], balance["x"]["before"])


def test_weights_of_categories_alone_give_no_effective_sizes_beside_a_small_cell(tmp_path):
    weighted = LINEAR | {"covariates": ["a"], "weights": {"treatment": "a", "covariates": ["b"]}}
    sizes = published(tmp_path, crossed(4), weighted, min_cell=4)["weights"]["effective_sizes"]
    assert (
        min(FEWS, key=lambda n: abs(200**2 / (60**2 / n + 140**2 / (100 - n)) - sizes["treated"]))
        == 4
    )
    assert (
        published(tmp_path, crossed(4), weighted)["weights"]["effective_sizes"]["treated"] is None
    )
