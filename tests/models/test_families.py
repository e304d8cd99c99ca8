"""A family is one class. All rows are generated."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import flower_secure
from flower_secure.models.families import FAMILIES, Family
from tests.studies import load, pooled, rehearse


class Geometric(Family):
    """η = log μ and ℓ = yη − (y + 1) log(1 + μ)."""

    title, measure, is_count, invalid = "geometric", "Rate ratio", True, "negative"

    def link(self, mean):
        return math.log(mean)

    def information(self, mean):
        return mean / (1 + mean)

    def is_valid(self, outcome):
        return outcome >= 0

    def derivatives(self, outcome, predicted):
        share = 1 / (1 + np.exp(-predicted))
        likelihood = outcome * predicted - (outcome + 1) * np.logaddexp(0, predicted)
        return likelihood, outcome - (outcome + 1) * share, (outcome + 1) * share * (1 - share)


def test_a_new_family_works_exactly_and_under_dp(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "geometric", Geometric())
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(6000, 2)).round(2), columns=["dose", "age"])
    frame["stay"] = rng.geometric(1 / (1 + np.exp(1 + 0.4 * frame.dose))) - 1
    terms = sm.add_constant(frame[["dose", "age"]])
    peer = sm.GLM(frame.stay, terms, sm.families.NegativeBinomial(alpha=1))
    peer = peer.fit(method="newton", tol=1e-12)
    plan = {"kind": "regression", "family": "geometric", "outcome": "stay"}
    plan |= {"covariates": ["dose", "age"], "robust": False}

    exact = pd.DataFrame(rehearse(tmp_path / "exact", frame, plan).analyses["a0"]["terms"])
    np.testing.assert_allclose(exact[["estimate", "se"]].T, [peer.params, peer.bse], atol=1e-7)

    found = pooled(*load(tmp_path / "noised", frame, plan, epsilon=3.0))["a0"]
    noised = pd.DataFrame(found.data["terms"])[1:]
    assert (noised.low < exact.estimate[1:]).all()
    assert (exact.estimate[1:] < noised.high).all()
    assert (noised.se < 3 * exact.se[1:]).all()


@pytest.mark.parametrize("name", FAMILIES)
def test_no_analysis_compares_a_family_s_name(name):
    for path in (Path(flower_secure.__file__).parent / "analyses").rglob("*.py"):
        assert not any(f'{sign} "{name}"' in path.read_text() for sign in ("==", "!=")), path
