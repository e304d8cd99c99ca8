"""What `keep` holds back joins only a sum whose sites all carry the same rounds."""

from dataclasses import replace

import numpy as np
import pytest

from flower_secure.averaging.layout import Layout
from flower_secure.errors import RoundError
from flower_secure.protocol import wire
from flower_secure.protocol.messages import Opening
from flower_secure.sums.messages import Contribute, Contribution
from flower_secure.sums.rules import SiteRules
from flower_secure.sums.site import Result
from tests.engine import Federation
from tests.pinned import Pinned, altered

MODEL, SITES = {"w": np.zeros((8, 5))}, (1, 2, 3, 4, 5)


def step(federation, rate, sites=SITES, keep=None):
    """Site n moves every value by rate × n. Return the sum of the moves."""
    if keep is not None:
        federation.coordinator.options = replace(federation.coordinator.options, keep=keep)
    results = {site: Result(1, {"w": MODEL["w"] + rate * site}) for site in sites}
    mean = federation.average(MODEL, results)
    return mean.tensors["w"] * mean.weight


def carried_by(request):
    return wire.decode(request.plan.layout, Layout).carries


@pytest.mark.parametrize("level", [Federation, Pinned])
@pytest.mark.parametrize("keep", [0.5, 0.9999, 1])
@pytest.mark.parametrize(("lost", "kind"), [({2, 3, 4, 5}, Contribute), (SITES, Opening)])
def test_nothing_of_an_unopened_round_enters_the_next_sum(level, keep, lost, kind):
    federation = level("secret-share", keep=0.5)
    step(federation, 1)
    federation.lose(lost, kind)
    with pytest.raises(RoundError):
        step(federation, 1, keep=0.001)
    federation.lose(())
    assert not step(federation, 0, keep=keep).any()


def test_a_sum_of_other_sites_does_not_show_the_one_that_was_in_both():
    federation = Federation("secret-share", keep=0.5)
    step(federation, 1, (1, 2, 3))
    assert not step(federation, 0, (3, 4, 5)).any()


def test_a_sampled_cohort_is_sent_whole(caplog):
    federation = Federation("secret-share", keep=0.25)
    federation.memories.update({site: {} for site in SITES})
    for sites in [(1, 2, 3), (1, 2, 3), (3, 4, 5), (1, 2, 4)]:
        np.testing.assert_allclose(step(federation, 1, sites), sum(sites), atol=1e-4)
    assert caplog.text.count("is sent whole") == 1


def test_a_site_that_joins_costs_the_others_nothing_that_they_hold():
    federation = Federation("secret-share", keep=0.25)
    moved = step(federation, 1, (1, 2, 3)) + step(federation, 1, (1, 2, 3, 4))
    assert federation.report.left_out == {4: "not-held-back"}
    np.testing.assert_allclose(moved, 2 * 6, atol=1e-4)
    assert not step(federation, 1, (1, 2, 3, 4)).all()
    assert not federation.report.left_out


@pytest.mark.parametrize("keep", [0.5, 1])
def test_the_sites_that_remain_send_the_rest_later(keep):
    federation = Federation("secret-share", keep=0.5)
    first = step(federation, 1)
    rest = step(federation, 0, (1, 2, 3), keep)
    np.testing.assert_allclose(rest, np.where(first == 0, 6, 0), atol=1e-4)
    assert rest.any()


def test_a_site_that_stays_away_does_not_end_compression_and_can_return():
    federation = Federation("secret-share", keep=0.5)
    federation.lose({5}, Contribute)
    assert [step(federation, 1).all() for _ in range(4)] == [False, True, False, False]
    federation.lose(())
    step(federation, 1)
    assert federation.report.left_out == {5: "not-held-back"}
    assert step(federation, 1).all()
    assert step(federation, 1).max() == pytest.approx(15)


def test_a_lying_coordinator_cannot_have_one_site_carry_a_round_alone():
    federation = Pinned("packed", keep=0.5)
    step(federation, 1)
    holders = federation.coordinator._earlier.copy().popitem()[1].holders
    federation.lose({2, 3, 4, 5}, Contribute)
    with pytest.raises(RoundError):
        step(federation, 1)
    plan = federation.requests(Contribute)[-1][1].plan
    holders.note_mean(plan.sum_id, wire.decode(plan.layout, Layout), SITES, {})
    federation.lose(())
    with pytest.raises(RoundError, match="4 × not-held-back"):
        step(federation, 0)


def test_a_site_that_never_sees_the_opening_carries_like_the_others():
    federation = Pinned("packed", keep=0.5)
    step(federation, 1)
    step(federation, 0)
    federation.lose({5}, Opening)
    np.testing.assert_allclose(step(federation, 1) + step(federation, 0), 15, atol=1e-4)


@pytest.mark.parametrize("change", [{"view": b"other"}, {"bundle": b"other"}])
def test_values_held_back_under_other_code_or_run_config_stay_out(change):
    federation = Pinned("secret-share", keep=0.5)
    step(federation, 1)
    results = [Result(1, MODEL)] * 5
    request = federation.stop_at(Contribute, MODEL, results)[1]
    assert carried_by(request)
    for site in SITES:
        federation.repin(site, **change)
    identities = tuple(
        federation.rules[known.site].pin.vouch(known, federation.run)
        for known in request.plan.identities
    )
    request = altered(request, plan=altered(request.plan, identities=identities))
    assert federation.ask(1, request, Contribution) == "not-held-back"


def test_a_site_that_forbids_compression_declines_before_it_trains():
    federation = Federation("secret-share", keep=0.5)
    federation.rules[5] = SiteRules(compression=False)
    for _ in range(2):
        step(federation, 1)
        assert federation.report.left_out == {5: "no-compression"}
    assert not federation.trainings[5]
    assert federation.average(MODEL, [Result(1)] * 5, "evaluate").weight == 5
