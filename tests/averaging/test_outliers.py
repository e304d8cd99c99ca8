"""Faulty sites are named and left out, and honest ones are not. The table is NHANES."""

from dataclasses import replace

import numpy as np
import pytest
from flwr.server import strategy as legacy_api
from flwr.serverapp.strategy import FedAvg
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from flower_secure import strategies
from flower_secure.averaging.layout import Layout
from flower_secure.errors import RoundError, SettingError
from flower_secure.protocol import wire
from flower_secure.protocol.link import SLOW
from flower_secure.protocol.messages import Opening
from flower_secure.simulations.scenarios.nhanes import deal, load_nhanes
from flower_secure.strategies import SiteNoise, legacy
from flower_secure.sums.messages import Contribute, Contribution
from flower_secure.sums.rules import SiteRules
from flower_secure.sums.site import Result, read_request
from tests import grid
from tests.engine import PROTOCOLS, Federation, assert_mean, random_round
from tests.pinned import SCHEMES, Pinned, altered
from tests.stored_keys import SHORT_KEY_BITS

GUARDS = {"leave_out_outliers": True, "max_weight": 10_000}
either_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)


def scaled(result, factor=1000):
    return replace(result, tensors={name: factor * x for name, x in result.tensors.items()})


def garbage(model, honest, times):
    """A random change of so many times the median norm."""
    norms = sorted(np.linalg.norm(result.tensors["w"] - model["w"]) for result in honest)
    change = np.random.default_rng(0).normal(size=model["w"].shape)
    return {"w": model["w"] + change * times * norms[len(norms) // 2] / np.linalg.norm(change)}


def spoil(fault, model, results, faulty):
    if fault == "garbage":
        # Any far longer change gives the median that this one will.
        longest = [scaled(r, 1e9) if at < faulty else r for at, r in enumerate(results)]
        return [replace(r, tensors=garbage(model, longest, 65)) for r in results[:faulty]]
    return [scaled(r) if fault == "scaled" else replace(r, weight=1e9) for r in results[:faulty]]


def epoch(model, patients):
    """Logistic regression by SGD, so a larger site takes more steps."""
    w, rows = model["w"].copy(), np.column_stack([patients.features, np.ones(len(patients))])
    for at in range(0, len(rows), 32):
        x, y = rows[at : at + 32], patients.labels[at : at + 32]
        w -= 0.1 * x.T @ (expit(x @ w) - y) / len(x)
    return Result(len(patients), {"w": w})


def split(seed):
    order = np.random.default_rng(seed).permutation(len(table := load_nhanes()))
    return table.take(order[1000:]), table.take(order[:1000])


def train(federation, sites, test, rounds, fault=None, faulty=0):
    model = {"w": np.zeros(test.features.shape[1] + 1)}
    for _ in range(rounds):
        results = [epoch(model, patients) for patients in sites]
        results[:faulty] = spoil(fault, model, results, faulty)
        model = federation.average(model, results).tensors
    return roc_auc_score(test.labels, test.features @ model["w"][:-1])


def left_out(federation):
    return [report.left_out for report in federation.coordinator.reports]


@either_protocol
@pytest.mark.parametrize("fault", ["scaled", "garbage", "heavy"])
@pytest.mark.parametrize(
    ("sites", "faulty", "rounds"), [(5, 1, 6), pytest.param(10, 2, 20, marks=pytest.mark.slow)]
)
def test_the_largest_sites_are_faulty_and_the_auc_holds(protocol, fault, sites, faulty, rounds):
    training, test = split(0)
    parts, federation = deal(training, sites), Federation(protocol, **GUARDS)
    auc = train(federation, parts, test, rounds, fault, faulty)
    code = "too-heavy" if fault == "heavy" else "outlier"
    assert left_out(federation) == [dict.fromkeys(range(1, faulty + 1), code)] * rounds
    clean = train(Federation("secret-share"), parts, test, rounds)
    assert auc == pytest.approx(clean, abs=0.005)


@either_protocol
@pytest.mark.parametrize(("runs", "rounds"), [(1, 8), pytest.param(10, 40, marks=pytest.mark.slow)])
def test_very_unequal_honest_sites_all_stay(protocol, runs, rounds):
    for seed in range(runs):
        (training, test), federation = split(seed), Federation(protocol, **GUARDS)
        rows = np.split(np.arange(len(training)), np.cumsum([10, 30, 100, 400]))
        train(federation, [training.take(each) for each in rows], test, rounds)
        assert left_out(federation) == [{}] * rounds


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_sudden_outlier_is_in_no_opened_mean_and_comes_back(scheme, caplog):
    federation, (model, results) = Pinned(scheme, **GUARDS), random_round(0, size=2)
    federation.average(model, results)
    mean = federation.average(model, [scaled(results[0], 1e25), *results[1:]])
    assert_mean(mean, results[1:], 1e-5)
    opened = [each.plan.sum_id.purpose for each in federation.coordinator.opened]
    assert opened == ["train-ranges", "train"]
    assert "Site 1 is left out of round 2" in caplog.text
    assert_mean(federation.average(model, results), results, 1e-5)


@pytest.mark.parametrize("level", [Federation, Pinned])
@pytest.mark.parametrize("code", ["outlier", "too-heavy"])
def test_a_faulty_key_holder_that_is_not_waited_for_is_still_named(level, code, caplog):
    federation, (model, results) = level("packed", **GUARDS), random_round(0, size=2)
    faulty = scaled(results[0]) if code == "outlier" else replace(results[0], weight=1e9)

    def carry(site, frame, deliver):
        request = read_request(frame)
        is_late = site == 1 and isinstance(request, Opening)
        return [SLOW if is_late else deliver(frame)]

    federation.carry = carry
    federation.average(model, [faulty, *results[1:]])
    assert federation.report.left_out == {1: code}
    assert "Site 1 is left out of round 1" in caplog.text


def test_a_sum_of_counts_is_no_further_question_about_the_norm():
    federation = Pinned("secret-share", **GUARDS)
    federation.average(*random_round(0, size=2))
    request = federation.requests(Contribute)[0][1]
    sum_id = altered(request.plan.sum_id, round=2)
    assert sum_id.purpose == "train-ranges"
    layout = wire.encode(altered(wire.decode(request.plan.layout, Layout), norm_bound=1e-9))
    request = altered(request, plan=altered(request.plan, sum_id=sum_id, layout=layout))
    assert federation.ask(1, request, Contribution) == "unsafe-range"


def test_what_an_outlier_held_back_enters_no_later_mean():
    federation = Federation("secret-share", leave_out_outliers=True, keep=0.95)
    model = {"w": np.zeros((100, 10))}
    honest = [Result(1, {"w": model["w"] + 0.1})] * 5
    means = [federation.average(model, [scaled(honest[0], by), *honest[1:]]) for by in (70, 1, 1)]
    assert max(mean.tensors["w"].max() for mean in means) == pytest.approx(0.2)
    assert left_out(federation) == [{1: "outlier"}, {1: "not-held-back"}, {}]


def test_a_site_that_the_recount_clears_keeps_what_it_held_back():
    federation = Federation("secret-share", leave_out_outliers=True, keep=0.5)
    model, results = random_round(0)
    for by in (1, 1000, 1000):
        federation.average(model, [scaled(result, by) for result in results])
    assert left_out(federation) == [{}] * 3


def test_a_steady_round_costs_no_exchange_and_a_spike_at_most_sites_leaves_nobody_out():
    federation, (model, results) = Federation("secret-share", **GUARDS), random_round(0)
    for _ in range(2):
        federation.average(model, results)
    assert federation.report.exchanges == 2
    spiked = [*map(scaled, results[:3]), *results[3:]]
    assert_mean(federation.average(model, spiked), spiked)


def test_neither_a_counter_nor_sites_that_stand_still_make_an_outlier():
    model, federation = {"w": np.zeros(2), "steps": np.array(0)}, Federation("packed", **GUARDS)
    for moves, steps in [([1] * 5, [9000, 1, 1, 1, 1]), ([1, 1, 0, 0, 0], [1] * 5)] * 2:
        pairs = zip(moves, steps, strict=True)
        results = [Result(1, {"w": np.full(2, 0.1 * x), "steps": np.array(n)}) for x, n in pairs]
        assert_mean(federation.average(model, results), results)


@pytest.mark.parametrize("options", [{"keep": 0.5}, {"bits": 16}])
def test_an_outlier_is_found_under_compression(options):
    federation, (model, results) = Federation("secret-share", **GUARDS, **options), random_round(0)
    for _ in range(3):
        federation.average(model, [scaled(results[0]), *results[1:]])
    second = "not-held-back" if "keep" in options else "outlier"
    assert left_out(federation) == [{1: "outlier"}, {1: second}, {1: "outlier"}]


def test_three_sites_cannot_finish_but_name_the_outlier():
    federation, (model, results) = Federation("secret-share", **GUARDS), random_round(0, sites=3)
    with pytest.raises(RoundError, match="1 × outlier"):
        federation.average(model, [scaled(results[0]), *results[1:]])
    assert federation.report.left_out[1] == "outlier"


def test_a_heavy_site_is_in_no_sum_and_a_light_member_is_weighed_by_itself():
    federation = Pinned("secret-share", {6: 2, 7: 2}, max_weight=100)
    model, results = random_round(0, sites=7, size=2)
    results = [replace(r, weight=101 if at in (0, 6) else 100) for at, r in enumerate(results)]
    for purpose in ("train", "evaluate"):
        assert federation.average(model, results, purpose).weight == 500
        assert federation.report.left_out == {1: "too-heavy", 7: "too-heavy"}
        assert not any(1 in opened.sites for opened in federation.coordinator.opened)


def test_a_site_takes_one_limit_a_run_and_only_an_approved_one():
    federation, (model, results) = Federation("secret-share", max_weight=1000), random_round(0)
    federation.rules = {1: SiteRules(max_weights=[999]), 2: SiteRules(max_weights=[1000])}
    federation.average(model, results)
    assert federation.report.left_out == {1: "wrong-max-weight"}
    federation.coordinator.options = replace(federation.coordinator.options, max_weight=500)
    with pytest.raises(RoundError, match="4 × wrong-max-weight"):
        federation.average(model, dict(enumerate(results[1:], 2)))
    assert set(federation.trainings.values()) == {1}


@pytest.mark.parametrize(("weight", "dwarfs"), [(4000, False), (17_000, True), (1e9, True)])
def test_a_round_says_when_one_weight_dwarfs_the_others(weight, dwarfs, caplog):
    federation, (model, results) = Federation("secret-share"), random_round(0)
    weights = [weight, 100, 100, 100, 100]
    federation.average(model, [replace(r, weight=w) for r, w in zip(results, weights, strict=True)])
    assert federation.report.metrics()["secure-weight"] == weight + 400
    assert federation.report.is_dominated == ("all the others" in caplog.text) == dwarfs


def test_a_consortiums_default_spares_sites_that_add_noise():
    model, results = random_round(0)
    for metrics, expected in [({}, {1: "outlier"}), ({"dp-epsilon": 1.0}, {})]:
        federation = Federation("secret-share", leave_out_outliers=None)
        own = [replace(result, metrics=metrics) for result in results]
        federation.average(model, [scaled(own[0]), *own[1:]])
        assert federation.report.left_out == expected


def spoil_first(content, partition):
    if partition == 0 and "arrays" in content:
        model = grid.tensors(content["arrays"])
        content["arrays"] = grid.record({name: 1000 * x for name, x in model.items()})
    if partition == 1:
        content["metrics"]["num-examples"] = 10**9


class SpoiltClient(grid.StepClient):
    def fit(self, parameters, config):
        arrays, weight, metrics = super().fit(parameters, config)
        factor = 1000 if self.partition == 0 else 1
        return [factor * x for x in arrays], 10**9 if self.partition == 1 else weight, metrics


@pytest.mark.parametrize("api", [strategies, legacy])
@pytest.mark.parametrize(
    ("name", "own"),
    [("SecretShareStrategy", {}), ("PaillierStrategy", {"key_bits": SHORT_KEY_BITS})],
)
def test_both_apis_take_the_options(api, name, own):
    secure, options = getattr(api, name), {"leave_out_outliers": True, "max_weight": 1e5, **own}
    if api is legacy:
        strategy = secure(legacy_api.FedAvg(evaluate_fn=(models := grid.Models())), **options)
        grid.run_legacy(strategy, grid.LocalGrid(grid.numpy_app(client=SpoiltClient), 6))
        model = models[-1]
    else:
        strategy, sites = secure(FedAvg(), **options), grid.message_app(amend=spoil_first)
        model = strategy.start(grid.LocalGrid(sites, 6), grid.record(grid.first_model()), 1).arrays
    grid.assert_close(model, grid.exact_mean(range(2, 6)))
    assert strategy.reports[0].left_out == {101: "outlier", 102: "too-heavy"}


def test_the_drop_in_leaves_nobody_out():
    strategy, sites = strategies.SecretShareStrategy(), grid.message_app(amend=spoil_first)
    strategy.start(grid.LocalGrid(sites), grid.record(grid.first_model()), 1)
    assert strategy.reports[0].left_out == {}


@pytest.mark.parametrize(
    "options",
    [
        *({"max_weight": bad} for bad in (0, np.inf, np.nan, True, "9")),
        {"leave_out_outliers": "no"},
        *(
            {
                "leave_out_outliers": True,
                "noise": SiteNoise(mode=mode, epsilon=1, rounds=1, clipping_norm=1),
            }
            for mode in ("distributed", "central")
        ),
    ],
)
def test_bad_settings_are_refused(options):
    with pytest.raises(SettingError, match=next(iter(options))):
        strategies.SecretShareStrategy(**options)
