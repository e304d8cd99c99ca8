"""Innocent dropouts never lower the number of colluders that a sum withstands."""

import pytest
from scipy.stats import hypergeom

from flower_secure.errors import RoundError
from flower_secure.protocol import wire
from flower_secure.protocol.messages import Hello
from flower_secure.protocol.paillier.messages import Terms
from flower_secure.protocol.secret_share.messages import Graph
from flower_secure.protocol.sizing import Risks, committee_size, graph_size
from flower_secure.sums.messages import Contribute
from tests.engine import PROTOCOLS, Federation, assert_mean, random_round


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


def test_the_documented_step_at_33_sites():
    assert [graph_size(sites, Risks())[1] for sites in (32, 33)] == [17, 2]
