"""Light sites 6 and 7 hand their updates to member 2."""

from dataclasses import replace

import numpy as np
import pytest

from flower_secure.errors import RoundError
from flower_secure.protocol import wire
from flower_secure.strategies import SiteNoise
from flower_secure.sums.messages import Contribute, Contribution, HandedOver, HandOver
from tests.engine import assert_mean, random_round, read_request
from tests.pinned import Pinned, altered

RELAYS = {6: 2, 7: 2}


def with_parcels(federation, choose):
    """Let a lying coordinator choose the parcels that each site gets."""
    parcels = []

    def carry(site, frame, deliver):
        request = read_request(frame)
        if isinstance(request, HandOver):
            answer = federation.ask(site, request, HandedOver)
            parcels.append(answer.parcel)
        elif isinstance(request, Contribute):
            chosen = altered(request, parcels=tuple(choose(site, parcels)))
            answer = federation.ask(site, chosen, Contribution)
        else:
            return [deliver(frame)]
        return [wire.encode(answer, wire.digest_of(frame))]

    federation.carry = carry


@pytest.mark.parametrize("scheme", ["secret-share", "packed"])
def test_the_mean_has_the_light_sites_and_the_coordinator_does_not_see_them(scheme):
    federation = Pinned(scheme, RELAYS, total_metrics=["cases"])
    model, results = random_round(0, sites=7, size=2)
    results = [replace(result, metrics={**result.metrics, "cases": [1, 2]}) for result in results]
    for _ in range(2):
        mean = federation.average(model, results)
        assert_mean(mean, results)
    loss = np.average([r.metrics["loss"] for r in results], weights=[r.weight for r in results])
    assert mean.metrics == {"loss": pytest.approx(loss), "cases": [7, 14]}
    assert sorted(federation.report.counted) == [1, 2, 3, 4, 5, 6, 7]
    assert not any(results[5].tensors["bias"].tobytes() in reply for *_, reply in federation.log)


def test_a_relay_and_its_light_sites_count_as_one():
    federation = Pinned("packed", RELAYS)
    federation.lose({3, 4, 5}, Contribute)
    with pytest.raises(RoundError, match="2 sites took part and the sum needs 3"):
        federation.average(*random_round(0, sites=7, size=2))


def test_a_light_site_cannot_be_put_in_the_cohort():
    federation = Pinned("secret-share", RELAYS)
    request = federation.stop_at(Contribute, *random_round(0, sites=7, size=2))[1]
    identities = (
        *request.plan.identities[:4],
        federation.requests(Contribute)[1][1].parcels[0].sender,
    )
    plan = altered(request.plan, cohort=(1, 2, 3, 4, 6), identities=identities)
    assert federation.ask(1, altered(request, plan=plan), Contribution) == "forged-cohort"


def test_a_light_site_hands_over_once_and_only_to_its_relay():
    federation = Pinned("secret-share", RELAYS)
    federation.average(*random_round(0, sites=7, size=2))
    site, request, *_ = federation.requests(HandOver)[0]
    assert federation.ask(site, request, HandedOver) == "repeated"
    other = federation.requests(Contribute)[0][1].plan.identities[4]
    for relay in (other, altered(request.relay, key=other.key)):
        later = altered(request, sum_id=altered(request.sum_id, round=2), relay=relay)
        assert federation.ask(site, later, HandedOver) == "wrong-relay"


def test_a_hand_over_is_used_once():
    federation, (model, results) = Pinned("secret-share", {6: 2}), random_round(0, sites=6, size=2)
    with_parcels(federation, lambda site, parcels: parcels[:1] * 2)
    assert_mean(federation.average(model, results), results)
    assert_mean(federation.average(model, results), results[:5])


def test_a_hand_over_needs_its_senders_signature():
    federation, (model, results) = Pinned("secret-share", {6: 2}), random_round(0, sites=6, size=2)
    with_parcels(federation, lambda site, parcels: [altered(parcels[0], signature=bytes(64))])
    assert_mean(federation.average(model, results), results[:5])


def test_under_noise_a_light_site_adds_its_own_or_stays_out():
    settings = {"epsilon": 1, "rounds": 1, "clipping_norm": 1}
    for mode, weight in (("local", 6), ("distributed", 5)):
        federation = Pinned("secret-share", {6: 2}, noise=SiteNoise(mode=mode, **settings))
        assert federation.average(*random_round(0, sites=6)).weight == weight
        assert (6 in federation.report.public) == (mode == "local")


def test_a_relay_serves_only_the_sites_that_its_policy_names():
    federation, (model, results) = Pinned("secret-share", {6: 2}), random_round(0, sites=6, size=2)
    federation.repin(6, relay="3")
    assert_mean(federation.average(model, results), results[:5])
