"""The rules of light site 6 hold for each sum that its work enters through member 2."""

from dataclasses import replace

import pytest

from flower_secure.errors import RoundError
from flower_secure.sums.messages import Contribute, Contribution
from tests.engine import assert_mean, random_round
from tests.pinned import Pinned, altered
from tests.sums.test_bounded import LOCAL, Fixed, add, with_ledgers


def demand(federation, min_sites=2, colluders=1, compression=True, **pinned):
    federation.repin(6, consortium=replace(federation.consortium, colluders=colluders), **pinned)
    federation.rules[6] = replace(federation.rules[6], min_sites=min_sites, compression=compression)
    return federation


UNMET = [{"min_sites": 5}, {"colluders": 2, "min_sites": 4}, {"schemes": ["lattice"]}]


@pytest.mark.parametrize("rules", [*UNMET, {"compression": False}], ids=str)
def test_a_mean_that_breaks_them_lacks_the_light_site(rules):
    keep = 0.9999 if "compression" in rules else 1
    federation = demand(Pinned("packed", {6: 2}, keep=keep), **rules)
    model, results = random_round(0, sites=6, size=2)
    assert federation.average(model, results).weight == sum(r.weight for r in results[:5])
    assert federation.report.left_out == {6: "not-relayed" if keep == 1 else "no-compression"}
    assert not federation.report.relays


@pytest.mark.parametrize("scheme", ["secret-share", "packed"])
def test_its_colluders_bind_the_threshold_too(scheme):
    federation = demand(Pinned(scheme, {6: 2}, min_sites=5), colluders=3)
    model, results = random_round(0, sites=6, size=2)
    assert_mean(federation.average(model, results), results[:5])


def test_a_mean_that_meets_them_has_it():
    federation = demand(Pinned("packed", {6: 2}, min_sites=5), 5, 2, False, schemes=["packed"])
    model, results = random_round(0, sites=6, size=2)
    assert_mean(federation.average(model, results), results)


@pytest.mark.parametrize(
    ("rules", "sites"),
    [({"min_sites": 5}, 6), ({"min_sites": 6}, 5), ({"colluders": 3}, 5), (UNMET[2], 5)],
)
def test_they_hold_for_a_bounded_sum(tmp_path, rules, sites):
    federation = with_ledgers(Pinned("packed", {6: 2}, min_sites=3), tmp_path, sites=6)
    (total,) = add(demand(federation, **rules), Fixed(LOCAL), sites=6)
    assert total.sites == len(federation.report.counted) == sites


def test_a_weaker_plan_cannot_follow_the_one_that_took_the_work_in():
    federation = demand(Pinned("packed", {6: 2}, min_sites=5), min_sites=5)
    request = federation.stop_at(Contribute, *random_round(0, sites=6, size=2))[2]
    assert federation.report.relays == {6: 2}
    weaker = altered(request, plan=altered(request.plan, min_sites=3))
    assert federation.ask(2, weaker, Contribution) == "too-few-sites"
    assert federation.ask(3, weaker, Contribution).share


def test_they_follow_what_the_relay_holds_back():
    federation = demand(Pinned("packed", {6: 2}, min_sites=5, keep=0.25), min_sites=5)
    model, results = random_round(0, sites=6, size=2)
    federation.average(model, results)
    del federation.memories[6]
    federation.average(model, results[:5])
    federation.coordinator.options = replace(federation.coordinator.options, min_sites=3)
    federation.average(model, results[:5])
    assert federation.report.left_out == {2: "too-few-sites"}


def test_sites_that_run_different_bundles_sum_nothing():
    federation, (model, results) = Pinned("secret-share"), random_round(0, size=2)
    federation.repin(1, bundle=b"one")
    federation.repin(2, bundle=b"another")
    with pytest.raises(RoundError, match="5 × forged-cohort"):
        federation.average(model, results)


def test_a_bundles_hash_cannot_be_taken_out_of_an_identity():
    federation = Pinned("secret-share")
    federation.repin(1, bundle=b"one")
    request = federation.stop_at(Contribute, *random_round(0, size=2))[2]
    first, *others = request.plan.identities
    blank = altered(first, credentials=altered(first.credentials, bundle=b""))
    request = altered(request, plan=altered(request.plan, identities=(blank, *others)))
    assert federation.ask(2, request, Contribution) == "forged-cohort"


@pytest.mark.parametrize(("bundle", "sites"), [(b"one", 6), (b"", 6), (b"another", 5)])
def test_a_light_site_runs_the_bundle_of_the_others(bundle, sites):
    federation, (model, results) = Pinned("secret-share", {6: 2}), random_round(0, sites=6, size=2)
    federation.repin(1, bundle=b"one")
    federation.repin(6, bundle=bundle)
    assert_mean(federation.average(model, results), results[:sites])
