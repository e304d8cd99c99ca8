"""The noise in the opened sum is at least what was accounted for."""

import math
from dataclasses import replace

import numpy as np
import pytest

from flower_secure.averaging.layout import Layout
from flower_secure.averaging.releasing import release_round
from flower_secure.errors import RoundError, SettingError
from flower_secure.privacy.accounting import GaussianEvent, spent_epsilon
from flower_secure.privacy.ledger import Ledger
from flower_secure.privacy.sum_noise import MODES, BatchCounts
from flower_secure.protocol import wire
from flower_secure.protocol.messages import Opening
from flower_secure.strategies import PatientNoise, SiteNoise
from flower_secure.sums import handoff
from flower_secure.sums.messages import Contribute
from flower_secure.sums.rules import SiteRules
from flower_secure.sums.site import Result
from tests.engine import Federation, refusal_code

NORM = 2.0


def site_noise(mode, **settings):
    return SiteNoise(mode=mode, **{"epsilon": 2, "rounds": 3, "clipping_norm": NORM, **settings})


def patient_noise(mode, **settings):
    unscaled = {"public_size": 4, "sample_rate": 0.25, "learning_rate": 1.0}
    return PatientNoise(mode=mode, epsilon=2, rounds=3, clipping_norm=NORM, **unscaled, **settings)


class Hospitals(Federation):
    """Releases each site's change as DPClient does its gradients, from `patients` patients."""

    patients = left_out = 0

    def work(self, site):
        (change,), offer = super().work(site).tensors.values(), handoff.current()
        bound = offer.terms.bound

        def total(chosen):
            return np.append(change, BatchCounts.entries(len(chosen), self.left_out, bound))

        offer.noised = release_round(
            offer, lambda sums: sums.add(self.patients, total, bound), [True], True
        )
        return Result(1)


def zeros(size=4):
    model = {"w": np.zeros(size)}
    return model, [Result(100 + site, model, {"loss": 0.5}) for site in range(5)]


@pytest.mark.parametrize(("protocol", "size"), [("secret-share", 200_000), ("packed", 1500)])
@pytest.mark.parametrize("lost", [set(), {1, 2}], ids=["all", "two lost"])
@pytest.mark.parametrize(
    "noise",
    [
        site_noise("local"),
        site_noise("distributed"),
        site_noise("central"),
        patient_noise("distributed", colluders=0),
        patient_noise("distributed"),
        patient_noise("central"),
    ],
    ids=lambda noise: f"{noise.unit}-{noise.mode}-{noise.colluders}",
)
def test_the_opened_sum_has_the_accounted_noise(protocol, size, lost, noise):
    federation = (Hospitals if noise.unit == "patient" else Federation)(protocol, noise=noise)
    federation.lose(lost, Contribute)
    mean = federation.average(*zeros(size))
    sites = 5 - len(lost)
    total = mean.tensors["w"] * (sites if noise.unit == "site" else 1)
    settings = federation.report.public[5]
    shares = {"local": sites, "central": 1, "distributed": sites / (3 - noise.colluders)}
    expected = (
        settings["dp-noise-multiplier"] * noise.terms(1).bound * math.sqrt(shares[noise.mode])
    )
    assert total.std() == pytest.approx(expected, rel=6 / math.sqrt(2 * size))
    assert np.mean(np.abs(total) > 2 * expected) == pytest.approx(0.0455, abs=1.3 / math.sqrt(size))
    event = GaussianEvent(settings["dp-noise-multiplier"], settings["dp-sample-rate"], 3)
    assert 1.98 < spent_epsilon([event], 1e-5) <= 2
    assert (mean.weight, mean.metrics) == (sites, {})


@pytest.mark.parametrize("settings", [{"bits": 8}, {"bits": 16}])
def test_few_bits_keep_the_distributed_noise(settings):
    federation = Federation("secret-share", noise=site_noise("distributed"), **settings)
    federation.lose({1, 2}, Contribute)
    total = 3 * federation.average(*zeros(200_000)).tensors["w"]
    assert total.std() > 0.99 * NORM * federation.report.public[5]["dp-noise-multiplier"]


def test_central_noise_covers_the_rounding(monkeypatch):
    asked = []
    monkeypatch.setattr(
        "flower_secure.privacy.noise.add_noise", lambda x, spread: asked.append(spread) or x
    )
    federation = Hospitals("secret-share", noise=patient_noise("central"))
    federation.average(*zeros(10_000))
    plan = federation.requests(Contribute)[0][1].plan
    layout = wire.decode(plan.layout, Layout)
    sensitivity = layout.noise.bound * plan.limit / layout.ranges[0] + math.sqrt(10_002)
    assert asked == [pytest.approx(layout.noise.noise_multiplier * sensitivity, rel=1e-12)] * 2


@pytest.mark.parametrize("mode", ["local", "distributed", "central"])
def test_a_whole_update_is_clipped_and_counters_stay_put(mode):
    federation = Federation("secret-share", noise=site_noise(mode, epsilon=40, rounds=1))
    model = {"a": np.zeros(1), "b": np.zeros((1, 1)), "steps": np.array(7)}
    huge = {"a": np.full(1, 3e9), "b": np.full((1, 1), -4e9), "steps": np.array(99)}
    mean = federation.average(model, [Result(1, huge)] * 30).tensors
    assert (mean["a"].item(), mean["b"].item()) == pytest.approx((1.2, -1.6), abs=0.4)
    assert mean["steps"] == 7


def test_public_ranges_need_no_sum_of_their_own_and_the_budget_ends():
    federation = Federation("secret-share", noise=site_noise("distributed"))
    for _ in range(3):
        federation.average(*zeros())
    assert {request.plan.sum_id.purpose for _, request, *_ in federation.requests(Opening)} == {
        "train"
    }
    assert 1.98 < federation.report.metrics()["dp-epsilon"] <= 2
    with pytest.raises(RoundError, match="5 × budget-spent"):
        federation.average(*zeros())


def test_no_sum_is_opened_below_the_sites_that_the_noise_is_sized_for():
    federation = Federation("secret-share", noise=site_noise("distributed"), min_sites=5)
    federation.lose({1}, Contribute)
    with pytest.raises(RoundError, match="4 sites took part and the sum needs 5"):
        federation.average(*zeros())


def test_patient_noise_needs_a_clipped_sum():
    with pytest.raises(RoundError, match="5 × noise-mismatch"):
        Federation("secret-share", noise=patient_noise("distributed")).average(*zeros())


@pytest.mark.parametrize(
    "change",
    [
        lambda layout: {"ranges": (layout.ranges[0] * 100,)},
        lambda layout: {"ranges": (layout.ranges[0] / 100,)},
        lambda layout: {"noise": layout.noise.model_copy(update={"sample_rate": 0.01})},
        lambda layout: {"noise": layout.noise.model_copy(update={"colluders": 3})},
        lambda layout: {"keep": 0.5},
        lambda layout: {"norm_bound": 1.0},
    ],
    ids=["coarse grid", "fine grid", "claimed sampling", "no honest site", "thinning", "norm"],
)
def test_a_site_refuses_terms_that_would_void_its_epsilon(change):
    federation = Federation("secret-share", noise=site_noise("distributed"))
    federation.average(*zeros())
    site, request, *_ = federation.requests(Contribute)[0]
    layout = wire.decode(request.plan.layout, Layout)
    changes = {
        "layout": wire.encode(layout.model_copy(update=change(layout))),
        "sum_id": request.plan.sum_id.model_copy(update={"round": 2}),
    }
    frame = wire.encode(
        request.model_copy(update={"plan": request.plan.model_copy(update=changes)})
    )
    assert refusal_code(frame, federation.deliver(site, frame)) == "unsafe-noise"


def with_ledgers(folder, noise, cap=3, **rules):
    unit = rules.pop("unit", getattr(noise, "unit", "patient"))
    federation = Federation("secret-share", noise=noise)
    for site in range(1, 6):
        ledger = Ledger(folder / f"{site}.db", "a", cap, unit=unit)
        federation.rules[site] = SiteRules(ledger=ledger, noise=MODES, **rules)
    return federation


def test_a_run_that_would_pass_a_ledgers_cap_is_refused_at_once(tmp_path):
    with pytest.raises(RoundError, match="5 × budget-spent"):
        with_ledgers(tmp_path, site_noise("distributed"), cap=1.7).average(*zeros())


def test_with_a_ledger_a_restart_does_not_reset_the_runs_budget(tmp_path):
    noise = site_noise("distributed", rounds=1)
    with_ledgers(tmp_path, noise, cap=9).average(*zeros())
    with pytest.raises(RoundError, match="5 × budget-spent"):
        with_ledgers(tmp_path, noise, cap=9).average(*zeros())


@pytest.mark.parametrize(
    ("noise", "rules", "code"),
    [
        (None, {}, "noise-required"),
        (site_noise("central"), {}, "unsafe-noise"),
        (patient_noise("central"), {}, "unsafe-noise"),
        (site_noise("distributed"), {"colluders": 2}, "unsafe-noise"),
        (site_noise("local"), {"unit": "patient"}, "ledger-unit"),
    ],
)
def test_a_site_with_a_ledger_keeps_to_its_own_rules(tmp_path, noise, rules, code):
    with pytest.raises(RoundError, match=f"5 × {code}"):
        with_ledgers(tmp_path, noise, **rules).average(*zeros())


def test_a_site_with_a_ledger_may_trust_the_coordinator(tmp_path):
    federation = with_ledgers(tmp_path, site_noise("central"), trusts_coordinator=True)
    assert federation.average(*zeros()).weight == 5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"noise": patient_noise("distributed"), "bits": 8}, r"bits = 8 .* 2\d or more"),
        ({"noise": site_noise("central"), "bits": 16}, "bits = 16"),
        ({"noise": site_noise("distributed"), "keep": 0.5}, "keep = 0.5"),
        (
            {"noise": site_noise("distributed", colluders=3), "min_sites": 3},
            "colluders = 3 .* under min_sites",
        ),
    ],
)
def test_settings_that_would_void_epsilon_are_refused(settings, message):
    with pytest.raises(SettingError, match=message):
        Federation("secret-share", **settings).average(*zeros())


def failing_round():
    model, results = zeros()
    results[0] = Result(1, {"w": np.full(4, np.inf)})
    results[1] = Result(0, model)
    results[2] = None
    return model, results


def test_with_a_ledger_how_a_devices_training_fails_does_not_show(tmp_path):
    federation = with_ledgers(tmp_path, site_noise("local"))
    assert federation.average(*failing_round()).weight == 5
    with pytest.raises(RoundError, match="5 × noise-required"):
        with_ledgers(tmp_path, None).average(*failing_round())


def test_a_cohort_that_shrinks_to_the_colluders_loses_only_its_round():
    federation, (model, results) = (
        Federation("secret-share", noise=site_noise("distributed", colluders=2)),
        zeros(),
    )
    federation.average(model, results)
    with pytest.raises(RoundError, match="2 sites took part and the sum needs 4"):
        federation.average(model, results[:2])


@pytest.mark.parametrize("mode", ["distributed", "central"])
@pytest.mark.parametrize(("stated", "divisor"), [(None, 40_000), (50, 40_000), (30_000, 30_000)])
def test_the_noised_count_takes_the_place_of_a_size_that_is_far_too_low(mode, stated, divisor):
    federation = Hospitals("secret-share", noise=replace(patient_noise(mode), public_size=stated))
    federation.patients, model = 8000, zeros()[0]
    mean = federation.average(model, [Result(1, {"w": np.full(4, 2000.0)})] * 5)
    assert mean.tensors["w"] == pytest.approx(10_000 / (0.25 * divisor), rel=0.05)


def test_a_round_in_which_many_patients_add_nothing_gives_no_model():
    federation = Hospitals("secret-share", noise=patient_noise("distributed"))
    federation.patients, federation.left_out = 8000, 20
    federation.average(*zeros())
    federation.left_out = 400
    with pytest.raises(RoundError, match="bad-data: many patients add nothing"):
        federation.average(*zeros())
