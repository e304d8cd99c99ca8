"""Differences between sites and imputation, beside statsmodels. All rows are generated."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.optimize import approx_fprime
from scipy.special import expit, log_expit, logsumexp
from statsmodels.stats.meta_analysis import combine_effects

from flower_secure.errors import SettingError
from tests.studies import asks_of, load, pooled, rehearse

ODDS = {"kind": "regression", "outcome": "died", "covariates": ["arm", "age"]}
GAIN = ODDS | {"family": "linear", "outcome": "gain"}
RANDOM, CLUSTER, IMPUTE = {"site-effects": "random"}, {"cluster": "site"}, {"missing": "impute"}


def cohort(sites=12, rows=900, spread=0.7, seed=0):
    rng = np.random.default_rng(seed)
    site, treated = rng.integers(sites, size=rows), rng.random(rows) < 0.5
    age = rng.normal(60 + 5 * treated, 10).round()
    effects = rng.normal(0, spread, (2, sites))[:, site]
    risk = 0.06 * (age - 60) + (effects[0] / 2 - 0.7) * treated + effects[1]
    return pd.DataFrame(
        {
            "site": [f"h{each}" for each in site],
            "arm": np.where(treated, "B", "A"),
            "age": age,
            "died": 1 * (rng.random(rows) < expit(risk - 0.5)),
            "gain": (3 * risk + rng.normal(0, 2, rows)).round(2),
        }
    )


def found(folder, frame, analysis, **keys):
    return pooled(*load(folder, frame, analysis, site_column="site", **keys))["a0"]


def figures(findings):
    assert findings.error is None
    return np.array([(term["estimate"], term["se"]) for term in findings.data["terms"]]).T


def test_a_linear_model_s_random_intercepts_are_those_of_statsmodels(tmp_path):
    findings = found(tmp_path, frame := cohort(), GAIN | RANDOM)
    peer = smf.mixedlm("gain ~ arm + age", frame, groups="site").fit(reml=False, gtol=1e-10)
    np.testing.assert_allclose(figures(findings), [peer.fe_params, peer.bse_fe], atol=1e-6)
    spread = findings.data["sites"]["spread"]
    assert spread["estimate"] == pytest.approx(peer.cov_re.iloc[0, 0] ** 0.5, abs=1e-6)
    assert 0 < spread["low"] < spread["estimate"] < spread["high"]
    assert findings.data["log_likelihood"] == pytest.approx(peer.llf)


def test_a_logistic_one_maximises_the_plain_integral(tmp_path):
    findings = found(tmp_path, frame := cohort(), ODDS | RANDOM)
    terms, grid = np.c_[np.ones(len(frame)), frame.arm == "B", frame.age], np.linspace(-8, 8, 401)
    signs, members = 2 * frame.died.to_numpy() - 1, pd.get_dummies(frame.site).to_numpy(float)

    def likelihood(at):
        logs = log_expit(signs * (terms @ at[:3] + at[3] * grid[:, None])) @ members
        return logsumexp(logs.T - grid**2 / 2, axis=1, b=0.04 / (2 * np.pi) ** 0.5).sum()

    estimates, errors = figures(findings)
    best = np.append(estimates, findings.data["sites"]["spread"]["estimate"])
    steps = np.append(errors, 0.2) * 1e-4
    assert findings.data["log_likelihood"] == pytest.approx(likelihood(best), abs=1e-7)
    for step in np.diag(steps):
        assert likelihood(best + step) == pytest.approx(likelihood(best - step), abs=1e-9)
    curvature = approx_fprime(best, lambda at: approx_fprime(at, likelihood, steps), steps)
    np.testing.assert_allclose(np.diag(np.linalg.inv(-curvature))[:3] ** 0.5, errors, rtol=0.01)


def test_sites_that_are_alike_have_no_spread_and_the_plain_fit(tmp_path):
    one = cohort(1, 80)
    frame = pd.concat([one.assign(site=f"h{each}") for each in range(5)])
    findings, peer = found(tmp_path, frame, ODDS | RANDOM), smf.logit("died ~ arm + age", frame)
    np.testing.assert_allclose(figures(findings)[0], peer.fit(disp=0).params, atol=1e-6)
    assert findings.data["sites"]["spread"]["estimate"] == pytest.approx(0, abs=1e-6)
    assert findings.data["sites"]["heterogeneity"]["i_squared"] == 0


@pytest.mark.parametrize(("analysis", "model"), [(ODDS, smf.logit), (GAIN, smf.ols)])
def test_clustered_errors_and_i_squared_are_those_of_statsmodels(tmp_path, analysis, model):
    findings = found(tmp_path, frame := cohort(spread=1.2, rows=1500), analysis | CLUSTER)
    formula, groups = f"{analysis['outcome']} ~ arm + age", {"groups": frame.site.factorize()[0]}
    quiet = {"disp": 0} if analysis is ODDS else {}
    peer = model(formula, frame).fit(cov_type="cluster", cov_kwds=groups, use_t=True, **quiet)
    np.testing.assert_allclose(figures(findings), [peer.params, peer.bse], atol=1e-7)
    np.testing.assert_allclose([t["low"] for t in findings.data["terms"]], peer.conf_int()[0], 1e-5)
    fits = [model(formula, rows).fit(**quiet) for _, rows in frame.groupby("site")]
    meta = combine_effects(*np.array([(f.params.iloc[1], f.bse.iloc[1] ** 2) for f in fits]).T)
    assert findings.data["sites"]["heterogeneity"] == {
        "term": "arm: B",
        "sites": 12,
        "i_squared": round(meta.i2, 2),
        "p": float(f"{meta.test_homogeneity().pvalue:.2g}"),
    }


@pytest.mark.parametrize(
    ("sites", "keys", "why"),
    [(9, CLUSTER, "need 10 sites"), (4, RANDOM, "need 5"), (9, RANDOM | {"robust": True}, "10")],
)
def test_too_few_sites_give_no_figure(tmp_path, sites, keys, why):
    assert why in found(tmp_path, cohort(sites), ODDS | keys).error


def test_a_level_of_few_sites_gets_no_clustered_error(tmp_path):
    frame = cohort().assign(arm=lambda rows: np.where(rows.site == "h0", "B", "A"))
    assert "each level at 5" in found(tmp_path, frame, ODDS | CLUSTER).error


def test_i_squared_of_few_sites_is_withheld(tmp_path):
    frame = cohort()
    frame = frame[(frame.site < "h2") | (frame.groupby("site").cumcount() < 9)]
    assert found(tmp_path, frame, GAIN | CLUSTER).data["sites"]["heterogeneity"] is None


def with_gaps(frame, share=0.5):
    """Lose ages mostly where the outcome is high, which biases the complete rows' fit."""
    lots = np.random.default_rng(1).random((2, len(frame)))
    is_lost = lots[0] < share * 2 * expit(frame.gain - frame.gain.mean()) * 0.9
    return frame.assign(age=frame.age.mask(is_lost), arm=frame.arm.mask(lots[1] < share / 3))


@pytest.mark.parametrize("keys", [{}, RANDOM])
def test_imputation_undoes_the_bias_of_the_complete_rows(tmp_path, keys):
    frame = cohort(6, 3000, spread=0.7 * bool(keys))
    whole, errors = figures(found(tmp_path, frame, GAIN | keys))[:, 1:]
    findings = found(tmp_path, with_gaps(frame), GAIN | keys | IMPUTE | {"imputations": 10})
    estimates, wider = figures(findings)[:, 1:]
    assert (abs(estimates - whole) < 1.5 * wider).all()
    assert (wider > 1.1 * errors).all()
    assert (findings.data["n"], findings.data["imputed"]["columns"]) == (3000, ["arm", "age"])
    complete = figures(found(tmp_path, with_gaps(frame), GAIN | keys))[0, 1:]
    assert (abs(complete - whole) > 2 * wider).any()


def test_a_middle_level_is_drawn_where_it_is_likely(tmp_path):
    """A model of one level against all the others would miss that, and blur the levels' effects."""
    rng, frame = np.random.default_rng(2), cohort(2, 4000)
    grade = np.digitize(frame.age + rng.normal(0, 4, len(frame)), [57, 68])
    frame = frame.assign(arm=np.array([*"ABC"])[grade], gain=grade + rng.normal(0, 1, len(frame)))
    whole = figures(found(tmp_path, frame, GAIN))[0]
    frame["arm"] = frame.arm.mask(rng.random(len(frame)) < 0.4)
    estimates, errors = figures(found(tmp_path, frame, GAIN | IMPUTE | {"imputations": 10}))
    assert (abs(estimates - whole) < 1.5 * errors).all()


def test_without_gaps_imputation_changes_nothing(tmp_path):
    plain, imputed = (figures(found(tmp_path, cohort(3), ODDS | keys)) for keys in ({}, IMPUTE))
    np.testing.assert_allclose(imputed, plain, rtol=1e-12)


def test_draws_follow_from_the_ask_alone_and_the_protocol_gives_the_same_fit(tmp_path):
    frame, plan = with_gaps(cohort(5, 300), 0.2), ODDS | RANDOM | IMPUTE | {"imputations": 5}
    study, sites = load(tmp_path, frame, plan, site_column="site")
    asks, (fresh, same) = asks_of(study, sites), load(tmp_path, frame, plan, site_column="site")
    first, second = study.respondent(sites[0]), fresh.respondent(same[0])
    totals = [first.total(ask, study.shape(ask)) for ask in asks]
    for ask, total in zip(asks[::-1], totals[::-1], strict=True):
        np.testing.assert_array_equal(second.total(ask, fresh.shape(ask)), total)
    result = rehearse(tmp_path, frame, plan, site_column="site")
    expected = figures(pooled(study, sites)["a0"])
    np.testing.assert_allclose(figures(result.findings["a0"]), expected, rtol=1e-6)
    assert result.sums <= study.most_sums <= 60
    assert "random draws" in study.analyses["a0"].releases


@pytest.mark.parametrize(
    ("keys", "epsilon", "why"),
    [
        *((keys, 1.0, "exact") for keys in (RANDOM, CLUSTER, IMPUTE)),
        (CLUSTER | {"weights": {"treatment": "arm", "covariates": ["age"]}}, "exact", "weights"),
        (CLUSTER | {"robust": False}, "exact", "with cluster"),
        (IMPUTE | {"subgroups": {"of": "age", "by": ["arm"]}}, "exact", "subgroups"),
        (RANDOM | {"family": "negative-binomial"}, "exact", "this family"),
        ({"imputations": 10}, "exact", "impute"),
    ],
)
def test_what_does_not_work_is_refused_with_the_plan(tmp_path, keys, epsilon, why):
    with pytest.raises(SettingError, match=why):
        load(tmp_path, cohort(rows=200), ODDS | keys, epsilon=epsilon)
