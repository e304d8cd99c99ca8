"""The halves from which two sites agree their seeds: each lie about them, and what they cost."""

import hashlib

import pytest
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.mlkem import MLKEM768PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from flower_secure.crypto import channel, shamir
from flower_secure.crypto.channel import RunKey, derive, label
from flower_secure.errors import RoundError, WireError
from flower_secure.protocol import wire
from flower_secure.protocol.link import Link
from flower_secure.protocol.messages import Identity
from flower_secure.protocol.secret_share import (
    MAX_NEIGHBOURS,
    Graph,
    Halves,
    Neighbours,
    Pair,
    SecretShareCoordinator,
)
from flower_secure.protocol.secret_share_pinned import UnmaskAgreed
from flower_secure.protocol.sizing import Risks
from flower_secure.sums.messages import Contribute, Contribution, HandedOver, HandOver
from tests.engine import Federation, assert_mean, random_round, read_request, refusal_code
from tests.pinned import Pinned, altered

levels = pytest.mark.parametrize("level", [Federation, Pinned])
HYBRID = hpke.Suite(hpke.KEM.MLKEM768_X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
STRANGER = RunKey(2, b"s" * 32)


def small_round(sites=5):
    return random_round(0, sites=sites, size=1)


def address(sender, recipient):
    ends = sender.site.to_bytes(8), sender.key, recipient.site.to_bytes(8), recipient.key
    return hashlib.sha256(label("half", *ends)).digest()


def opened_by(secret, sealed, info, kem_secret=None):
    kem = MLKEM768PrivateKey.from_seed_bytes(derive(kem_secret or secret, label("run/kem"), 64))
    curve = X25519PrivateKey.from_private_bytes(derive(secret, label("run/dh")))
    return HYBRID.decrypt(bytes(sealed), hpke.MLKEM768X25519PrivateKey(kem, curve), info=info)


class Lying:
    """A pinned sum, stopped before anyone contributes. Site 1 is the victim, and 5 colludes."""

    def __init__(self):
        self.federation = Pinned("secret-share")
        self.requests = self.federation.stop_at(Contribute, *small_round())
        self.plan = self.requests[1].plan
        self.identities = {each.site: each for each in self.plan.identities}

    def secret(self, site):
        return self.federation.memories[site]["channel-key"]

    def half(self, sender, recipient):
        return bytes(self.federation.ask(sender, Pair(identities=(recipient,)), Halves).sealed)

    def own_half(self, peer):
        return derive(self.secret(1), address(self.identities[1], self.identities[peer]))

    def contribute(self, peer, half):
        """Give site 1 this as a peer's half. Return its refusal, or its seed with that peer."""
        request, place = self.requests[1], Graph(self.plan).neighbours(1).index(peer)
        halves = list(wire.decode(request.brief, Neighbours).halves)
        halves[place] = half
        # The keys in a brief count for nothing at this level.
        false = tuple(Identity(site=n, key=STRANGER.public) for n in Graph(self.plan).neighbours(1))
        brief = wire.encode(Neighbours(identities=false, halves=tuple(halves)))
        seeds, expand = [], shamir.stream_of
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(shamir, "stream_of", lambda s: seeds.append(s.tobytes()) or expand(s))
            answer = self.federation.ask(1, altered(request, brief=brief), Contribution)
        return answer if isinstance(answer, str) else seeds[1 + place]

    def seed(self, peer, first, second):
        info = label("pair", self.plan.digest, (1).to_bytes(8), peer.to_bytes(8))
        material = derive(label("halves", first, second), info, 32 + shamir.SEED_MATERIAL_BYTES)
        return shamir.seed_from(material[32:]).tobytes()


@pytest.mark.parametrize(
    ("peer", "chosen"),
    [(2, b"x" * 32), (2, b""), (5, bytes(32))],
    ids=["replaced", "withheld", "a colluder's choice"],
)
def test_whatever_half_a_site_is_given_its_seed_needs_its_own_half(peer, chosen):
    lie = Lying()
    sender, victim = lie.identities[peer], lie.identities[1]
    seed = lie.contribute(
        peer, chosen and channel.seal(chosen, victim.key, address(sender, victim))
    )
    assert seed == lie.seed(peer, lie.own_half(peer), chosen)


def test_the_envelopes_fail_after_a_half_was_withheld():
    federation = Pinned("secret-share")

    def carry(site, frame, deliver):
        request = read_request(frame)
        if site != 1 or not isinstance(request, Contribute):
            return [deliver(frame)]
        brief = wire.decode(request.brief, Neighbours)
        brief = wire.encode(altered(brief, halves=(b"", *brief.halves[1:])))
        answer = federation.ask(1, altered(request, brief=brief), Contribution)
        return [wire.encode(answer, wire.digest_of(frame))]

    federation.carry = carry
    with pytest.raises(RoundError, match="2 × damaged-request"):
        federation.average(*small_round())
    _, _, frame, reply = next(sent for sent in federation.requests(UnmaskAgreed) if sent[0] == 1)
    assert refusal_code(frame, reply) == "damaged-request"


def test_the_half_for_the_coordinators_own_key_is_in_no_seed():
    lie, false = Lying(), Identity(site=2, key=STRANGER.public)
    stolen = STRANGER.unseal(lie.half(1, false), address(lie.identities[1], false))
    seed = lie.contribute(2, b"")
    assert lie.seed(2, stolen, b"") != seed == lie.seed(2, lie.own_half(2), b"")


@pytest.mark.parametrize("trick", ["reflected", "other sender", "other recipient", "other run"])
def test_a_half_opens_only_where_it_was_addressed(trick):
    lie = Lying()
    half = {
        "reflected": lie.half(1, lie.identities[2]),
        "other sender": lie.half(3, lie.identities[1]),
        "other recipient": lie.half(2, altered(lie.identities[1], site=3)),
        "other run": STRANGER.seal_half(1, lie.identities[1].key),
    }[trick]
    assert lie.contribute(2, half) == "damaged-request"


def test_a_colluder_that_claims_an_honest_key_gets_another_half():
    lie = Lying()
    honest, twin = lie.identities[2], altered(lie.identities[2], site=5)
    halves = {
        opened_by(lie.secret(2), lie.half(1, peer), address(lie.identities[1], peer))
        for peer in (honest, twin)
    }
    assert len(halves) == 2


def test_the_x25519_secret_alone_opens_no_recorded_half():
    lie = Lying()
    recorded = lie.half(1, lie.identities[2]), address(lie.identities[1], lie.identities[2])
    assert opened_by(lie.secret(2), *recorded) == lie.own_half(2)
    with pytest.raises(InvalidTag):
        opened_by(lie.secret(2), *recorded, kem_secret=b"another")


def test_the_x25519_secret_alone_opens_no_recorded_hand_over(monkeypatch):
    federation, infos, seal = Pinned("secret-share", {6: 2}), {}, channel.seal

    def noting(secret, key, info):
        infos[sealed := seal(secret, key, info)] = info
        return sealed

    monkeypatch.setattr(channel, "seal", noting)
    federation.average(*small_round(6))
    ((*_, frame, reply),) = federation.requests(HandOver)
    sealed = bytes(wire.decode(reply, HandedOver, reply_to=wire.digest_of(frame)).parcel.sealed)
    secret = federation.memories[2]["channel-key"]
    assert opened_by(secret, sealed, infos[sealed]).startswith(b"FLSC")
    with pytest.raises(InvalidTag):
        opened_by(secret, sealed, infos[sealed], kem_secret=b"another")


BAD_KEYS = {
    "malformed ML-KEM": b"\xff" * 1184 + STRANGER.public[1184:],
    "zero X25519": STRANGER.public[:1184] + bytes(32),
    "X25519 alone": STRANGER.public[1184:],
}


@pytest.mark.parametrize("key", BAD_KEYS.values(), ids=BAD_KEYS)
def test_a_bad_key_gets_no_half_and_costs_only_its_own_site(key):
    federation, (model, results) = Federation("secret-share"), small_round()
    bad = Identity.model_construct(site=5, key=key)

    def carry(site, frame, deliver):
        return [wire.encode(bad, wire.digest_of(frame)) if site == 5 else deliver(frame)]

    federation.carry = carry
    assert_mean(federation.average(model, results), results[:4])
    frame = wire.encode(Pair(identities=(bad,)))
    assert refusal_code(frame, federation.deliver(1, frame)) == "damaged-request"


def test_no_live_message_has_a_key_of_x25519_alone():
    old = Identity.model_construct(site=5, key=b"k" * 32)
    assert wire.decode(wire.encode(old, version=2), Identity, stored=True).key == old.key
    for stored in (False, True):
        with pytest.raises(WireError):
            wire.decode(wire.encode(old), Identity, stored=stored)


@pytest.mark.parametrize("sites", [[1], [2] * (MAX_NEIGHBOURS + 1)], ids=["itself", "too many"])
def test_whom_a_site_does_not_pair_with(sites):
    federation = Federation("secret-share")
    federation.average(*small_round())
    peers = tuple(Identity(site=site, key=STRANGER.public) for site in sites)
    frame = wire.encode(Pair.model_construct(identities=peers))
    assert refusal_code(frame, federation.deliver(1, frame)) == "damaged-request"


@levels
def test_ten_rounds_of_five_sites_pair_once(level):
    federation, (model, results) = level("secret-share"), small_round()
    for _ in range(10):
        assert_mean(federation.average(model, results), results)
    assert sorted(site for site, *_ in federation.requests(Pair)) == [1, 2, 3, 4, 5]
    assert federation.report.exchanges == (3 if level is Pinned else 2)


def test_evaluating_with_fewer_sites_does_not_undo_the_pairing():
    federation, (model, results) = Federation("secret-share"), small_round()
    federation.average(model, results)
    federation.average(model, results[:3], "evaluate")
    federation.average(model, results)
    assert len(federation.requests(Pair)) == 5


@levels
@pytest.mark.parametrize("fault", ["no-reply", "damaged-reply"])
def test_a_site_that_is_lost_in_pairing_has_dropped_out(level, fault):
    federation, (model, results) = level("secret-share"), small_round()

    def carry(site, frame, deliver):
        if site != 3 or not isinstance(read_request(frame), Pair):
            return [deliver(frame)]
        short = wire.encode(Halves(sealed=b"short"), wire.digest_of(frame))
        return [] if fault == "no-reply" else [short]

    federation.carry = carry
    assert_mean(federation.average(model, results), results[:2] + results[3:])
    assert (federation.report.left_out, federation.trainings[3]) == ({3: fault}, 0)
    assert 3 in federation.requests(Contribute)[0][1].plan.cohort
    federation.lose(())
    assert_mean(federation.average(model, results), results)


@pytest.mark.parametrize("relays", [{}, {6: 2}], ids=["full", "light"])
def test_nobody_works_if_pairing_leaves_too_few(relays):
    federation = Pinned("secret-share", relays)
    federation.lose({3, 4}, Pair)
    with pytest.raises(RoundError, match="too-few-sites"):
        federation.average(*small_round(5 + len(relays)))
    assert not federation.trainings


@levels
def test_a_restart_pairs_only_that_sites_edges_again(level):
    federation, (model, results) = level("secret-share"), small_round()
    federation.average(model, results)
    federation.memories[3].clear()
    federation.log.clear()
    assert_mean(federation.average(model, results), results[:2] + results[3:])
    assert_mean(federation.average(model, results), results)
    asked = {
        site: [each.site for each in r.identities] for site, r, *_ in federation.requests(Pair)
    }
    assert {**asked, 3: sorted(asked[3])} == {1: [3], 2: [3], 3: [1, 2, 4, 5], 4: [3], 5: [3]}


def test_a_sparse_graph_is_kept_while_the_cohort_is():
    federation, (model, results) = Federation("secret-share", risks=Risks(0.05)), small_round(50)
    federation.average(model, results)
    graph = Graph(federation.requests(Contribute)[-1][1].plan)
    assert {len(r.identities) for _, r, *_ in federation.requests(Pair)} == {graph.degree} != {49}
    federation.lose({1}, Contribute)
    assert_mean(federation.average(model, results), results[1:])
    assert federation.report.exchanges == 2
    federation.log.clear()
    federation.lose(())
    assert_mean(federation.average(model, results[:48]), results[:48])
    assert federation.requests(Pair)


def test_the_coordinator_of_a_thousand_sites_pairs_them_for_the_first_sum_only():
    protocol, cohort = SecretShareCoordinator(Risks()), tuple(range(1000))
    directory = {site: Identity(site=site, key=STRANGER.public) for site in cohort}
    plan = altered(Lying().plan, cohort=cohort, terms=wire.encode(protocol.terms(1000, 1000)))
    plan = altered(plan, bits=32, identities=())
    # Only the exchanges count here, so the sites' halves are stand-ins.
    halves = Halves(sealed=bytes(Graph(plan).degree * channel.SEALED_HALF_BYTES))
    link = Link(cohort)
    steps = protocol.briefs(link, plan, directory)
    frames = next(steps).frames
    with pytest.raises(StopIteration):
        steps.send((site, wire.encode(halves, wire.digest_of(frames[site]))) for site in cohort)
    later = altered(plan, sum_id=altered(plan.sum_id, round=2))
    assert list(protocol.briefs(link, later, directory)) == []
    assert (link.exchanges, link.failures) == (1, {})
