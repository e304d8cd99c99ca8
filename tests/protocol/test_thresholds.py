"""Innocent dropouts never lower the number of colluders that a sum withstands."""

from dataclasses import replace
from itertools import product

import pytest
from scipy.stats import hypergeom

from flower_secure.errors import RoundError
from flower_secure.privacy.sum_noise import SiteNoise
from flower_secure.protocol import wire
from flower_secure.protocol.messages import Hello, Opening
from flower_secure.protocol.paillier import Terms
from flower_secure.protocol.secret_share import Graph
from flower_secure.protocol.sizing import Risks, committee_size, graph_size
from flower_secure.sums.coordinator import Needs
from flower_secure.sums.messages import Contribute
from flower_secure.sums.site import read_request
from tests.engine import PROTOCOLS, Federation, assert_mean, random_round
from tests.pinned import Pinned


def thresholds(federation):
    plans = [request.plan for _, request, *_ in federation.requests(Contribute)]
    return [
        Graph(plan).threshold
        if plan.protocol == "secret-share"
        else wire.decode(plan.terms, Terms).key.threshold
        for plan in plans
    ]


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("step", [Hello, Contribute])
def test_four_of_nine_stay_under_the_threshold(protocol, step):
    federation, (model, results) = Federation(protocol), random_round(0, sites=9, size=2)
    federation.lose({8, 9}, step)
    assert_mean(federation.average(model, results), results[:7])
    assert set(thresholds(federation)) == {5}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_nothing_is_sent_if_fewer_than_the_threshold_are_left(protocol):
    federation = Federation(protocol, min_sites=3)
    federation.lose({5, 6, 7, 8, 9}, Hello)
    with pytest.raises(RoundError, match="4 sites"):
        federation.average(*random_round(0, sites=9, size=2))
    assert not federation.requests(Contribute)


def test_a_key_for_five_is_not_kept_for_seven():
    federation = Federation("packed")
    for sites, threshold in ((5, 3), (7, 4)):
        federation.average(*random_round(0, sites=sites, size=2))
        assert thresholds(federation)[-1] == threshold


@pytest.mark.parametrize(("sampled", "left"), [(100, 70), (60, 40), (60, 30)])
@pytest.mark.parametrize("corrupt", [0.05, 0.3])
def test_a_large_cohort_is_sized_for_the_colluders_of_all_that_were_sampled(sampled, left, corrupt):
    risks, colluders = Risks(corrupt=corrupt), round(corrupt * sampled)
    neighbours, threshold = graph_size(left, risks, sampled)
    assert left * hypergeom.sf(threshold - 1, left - 1, colluders, neighbours) <= 2**-40
    holders, threshold = committee_size(left, None, risks, sampled)
    assert hypergeom.sf(threshold - 1, left, colluders, holders) <= 2**-40


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_round_fails_cleanly_if_all_who_are_left_may_collude(protocol):
    federation = Federation(protocol, risks=Risks(corrupt=0.4), min_sites=3)
    federation.lose(range(36, 101), Hello)
    with pytest.raises(RoundError, match="35 sites"):
        federation.average(*random_round(0, sites=100, size=2))
    assert not federation.requests(Contribute)


def test_the_graph_is_complete_if_all_who_are_left_may_collude_or_drop_out():
    assert graph_size(55, Risks(corrupt=0.4), 100) == (54, 41)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_only_min_sites_keeps_two_honest_sites_in_a_sum(protocol):
    """Of five sites two may collude, and the two that leave are honest."""
    model, results = random_round(0, size=2)
    usual, strict = Federation(protocol), Federation(protocol, min_sites=4)
    for federation in (usual, strict):
        federation.lose({4, 5}, Contribute)
    assert_mean(usual.average(model, results), results[:3])
    with pytest.raises(RoundError, match="needs 4"):
        strict.average(model, results)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("purpose", ["train", "evaluate"])
@pytest.mark.parametrize("step", [Hello, Contribute])
@pytest.mark.parametrize("min_sites", [None, 2])
def test_a_dropout_leaves_no_sum_of_two(protocol, purpose, step, min_sites):
    federation = Federation(protocol, min_sites=min_sites)
    federation.lose({3}, step)
    with pytest.raises(RoundError, match="2 sites took part and the sum needs 3"):
        federation.average(*random_round(0, sites=3, size=2), purpose)
    assert not federation.requests(Opening)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_site_lost_before_the_second_attempt_leaves_no_sum_of_two(protocol):
    federation, (model, results) = Federation(protocol), random_round(0, 3, 2, change=1e9)

    def carry(site, frame, deliver):
        request = read_request(frame)
        is_lost = site == 3 and isinstance(request, Contribute) and request.plan.sum_id.attempt
        return [] if is_lost else [deliver(frame)]

    federation.carry = carry
    with pytest.raises(RoundError, match="2 sites took part and the sum needs 3"):
        federation.average(model, results)
    assert federation.requests(Contribute)[-1][1].plan.sum_id.attempt == 1


@pytest.mark.parametrize(
    ("protocol", "level"), [*product(PROTOCOLS, ["open", "open, later"]), ("packed", "pinned")]
)
def test_sites_refuse_a_sum_of_two_that_the_coordinator_would_open(protocol, level, monkeypatch):
    """They know that there are more from the plan, from an earlier one, or from the roster."""
    federation, (model, results) = Federation(protocol), random_round(0, sites=3, size=2)
    if level == "pinned":
        federation = Pinned(protocol)
        federation.coordinator._protocol.least_sites = lambda *_: 2
        for site in (1, 2):
            lenient = replace(federation.consortium, colluders=0)
            federation.repin(site, consortium=lenient)
    elif level == "open, later":
        federation.average(model, results)
    monkeypatch.setattr(Needs, "least_of", lambda *_: 2)
    with pytest.raises(RoundError, match=r"\d × too-few-sites"):
        federation.average(model, results if level == "open" else results[:2])


@pytest.mark.parametrize(
    ("sites", "colluders", "needed"), [(2, 1, 2), (3, 1, 3), (5, 1, 3), (5, 2, 4), (4, 3, 4)]
)
def test_by_default_two_sites_of_a_sum_are_no_colluders_of_its_noise(sites, colluders, needed):
    noise = SiteNoise(mode="distributed", epsilon=1, rounds=1, clipping_norm=1, colluders=colluders)
    federation = Federation("secret-share", noise=noise)
    federation.average(*random_round(0, sites=sites, size=2))
    assert {request.plan.min_sites for _, request, *_ in federation.requests(Contribute)} == {
        needed
    }
