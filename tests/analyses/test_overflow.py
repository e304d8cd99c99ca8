"""A site whose total is too large must not leave the others' in the open. Rows are generated."""

import numpy as np
import pytest

from flower_secure.sums.bounded.inquiry import Execution
from flower_secure.tables.table import read_columns
from tests.analyses.test_survival import COX, cohort
from tests.engine import Federation
from tests.studies import asks_of, load


def opened(study, sites, ask):
    respondents = [study.respondent(site) for site in sites]
    federation, first = Federation("secret-share"), asks_of(study, sites[:3])[0]
    # A site answers a later step only after the first.
    for each in [first] * (ask.step > 0) + [ask]:
        (total,) = federation.add_up(respondents, study, Execution(number=1), [each])
    return total.values


def last_ask(study, sites, part):
    return [ask for ask in asks_of(study, sites) if ask.part.startswith(part)][-1]


def test_a_centre_that_only_large_sites_overflow_does_not_open_the_small_ones_sums(tmp_path):
    describe = {"kind": "describe", "by": "arm", "columns": ["age"]}
    study, sites = load(tmp_path, cohort(), describe, site_column="site")
    ask = last_ask(study, sites, "moments")
    assert np.isfinite(opened(study, sites, ask)).all()
    unit = study.analyses["a0"].queries[-1].read(ask)["unit"]
    ask.parameters[-1] = unit * (2.0**62 / 4) ** 0.5
    assert np.isnan(opened(study, sites, ask)).all()


@pytest.mark.parametrize(
    ("analysis", "part", "coefficient"),
    [
        (COX, "moments", 25.0),
        ({"kind": "regression", "family": "poisson", "outcome": "died"}, "point", 45.0),
    ],
    ids=["cox", "poisson"],
)
def test_nor_does_a_coefficient(tmp_path, analysis, part, coefficient):
    frame = cohort()
    frame.loc[frame.site == 2, "age"] = 59.0
    analysis = analysis | {"covariates": ["age"]}
    study, sites = load(tmp_path, frame, analysis, site_column="site")
    ask = last_ask(study, sites, part)
    assert np.isfinite(opened(study, sites, ask)).all()
    ask.parameters[-1] = coefficient
    own = [study.respondent(site).total(ask, study.shape(ask)) for site in sites]
    assert sorted(bool(np.isfinite(total).all()) for total in own) == [False, False, True]
    assert np.isnan(opened(study, sites, ask)).all()


def test_no_weights_make_a_site_decline_its_likelihood(tmp_path, monkeypatch):
    # As if a site had nearly half of the patients that the scale allows for.
    monkeypatch.setattr("flower_secure.sums.bounded.layout.MOST_PATIENTS", 256)
    risk = {"kind": "prediction", "outcome": "died", "covariates": ["age"]}
    study, sites = load(tmp_path, cohort(), risk, site_column="site")
    ask = last_ask(study, sites, "likelihood")
    ask.parameters[0] = 200
    own = [study.respondent(site).total(ask, study.shape(ask))[0] for site in sites]
    assert -min(own) > 2 * 4 * 256
    assert opened(study, sites, ask)[0] == pytest.approx(sum(own))


def test_an_outlier_spoils_the_whole_of_a_regressions_first_sum(tmp_path):
    linear = {"kind": "regression", "family": "linear", "outcome": "months", "covariates": ["age"]}
    study, sites = load(tmp_path, cohort(), linear, site_column="site")
    ask = next(ask for ask in asks_of(study, sites) if ask.part == "rough")
    assert np.isfinite(opened(study, sites, ask)).all()
    frame = cohort()
    frame.loc[0, "months"] = 1e30
    frame[frame.site == frame.site[0]].to_csv(tmp_path / "odd.csv", index=False)
    odd = read_columns(tmp_path / "odd.csv", study.schema, study.reading)
    assert np.isnan(opened(study, [*sites, odd], ask)).all()
