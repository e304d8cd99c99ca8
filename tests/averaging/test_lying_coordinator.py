"""A dishonest coordinator, with one colluding site, against the real site code."""

from dataclasses import replace

import gmpy2
import numpy as np
import pytest
from flwr.app import ConfigRecord, MetricRecord, RecordDict

from flower_secure.averaging.layout import Layout
from flower_secure.crypto import channel, paillier, proofs, shamir, threshold
from flower_secure.errors import MismatchError, RoundError, WireError
from flower_secure.flower.envelope import Keys, instructions_digest
from flower_secure.privacy.ledger import Ledger
from flower_secure.protocol import paillier_pinned, wire
from flower_secure.protocol import secret_share as sharing
from flower_secure.protocol.messages import Hello, Identity, Opening
from flower_secure.protocol.paillier import Deal, Key, Terms
from flower_secure.protocol.paillier_pinned import DecryptSigned, EndorseList, ProvenPart
from flower_secure.protocol.pinning import contribution_parts
from flower_secure.protocol.secret_share_pinned import Endorse, Endorsement, UnmaskAgreed
from flower_secure.sums.messages import Contribute, Contribution
from flower_secure.sums.site import Task
from tests.engine import Federation, assert_mean, random_round, refusal_code
from tests.pinned import SCHEMES, Pinned, altered
from tests.stored_keys import SHORT_KEY_BITS

COLLUDER = 5
both = pytest.mark.parametrize("scheme", ["secret-share", "packed"])


def small_round(seed=0):
    return random_round(seed, size=2)


def held(scheme, kind, **settings):
    federation = Pinned(scheme, **settings)
    return federation, federation.stop_at(kind, *small_round())


def ask_with(federation, request, site=1, **plan_changes):
    return federation.ask(
        site, altered(request, plan=altered(request.plan, **plan_changes)), Contribution
    )


@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_honest_coordinator_gets_the_mean_despite_a_dropout(scheme):
    federation, (model, results) = Pinned(scheme), small_round()
    assert_mean(federation.average(model, results), results, tolerance=1e-5)
    federation.lose({3})
    assert_mean(federation.average(model, results), results[:2] + results[3:], tolerance=1e-5)
    assert federation.report.exchanges == 3
    assert federation.report.names == {site: str(site) for site in range(1, 6)}


def test_a_site_with_a_policy_never_falls_back_to_the_open_level():
    federation, requests = held("packed", Contribute)
    assert federation.ask(1, Hello()) == "wrong-roster"
    deal = Deal(key_bits=2048, threshold=2, holders=requests[1].plan.identities)
    assert federation.ask(1, deal) == "wrong-protocol"
    assert ask_with(federation, requests[1], protocol="paillier") == "wrong-protocol"
    plain = Federation("secret-share")
    plain.site = federation.site
    with pytest.raises(MismatchError, match="same roster"):
        plain.average(*small_round())


def test_swapping_the_public_key():
    federation, requests = held("packed", Contribute)
    own = Terms(key=Key.of(threshold.deal(SHORT_KEY_BITS, 5, 4)[0]), scheme="packed")
    assert ask_with(federation, requests[1], terms=wire.encode(own)) == "wrong-key"
    assert ask_with(federation, requests[1]).share


def test_a_scheme_that_the_policy_does_not_list():
    federation, requests = held("lattice", Contribute)
    federation.repin(1, schemes=["packed"])
    assert ask_with(federation, requests[1]) == "scheme-not-allowed"


@both
@pytest.mark.parametrize("trick", ["unsigned", "swapped key", "colluder twice", "other run config"])
def test_inventing_sites(scheme, trick):
    federation, requests = held(scheme, Contribute)
    identities, pin = list(requests[1].plan.identities), federation.rules[COLLUDER].pin
    invented = Identity(site=2, key=channel.RunKey(2, b"k" * 32).public)
    identities[1] = {
        "unsigned": invented,
        "swapped key": altered(identities[1], key=invented.key),
        "colluder twice": pin.vouch(invented, federation.run),
        "other run config": replace(federation.rules[2].pin, view=b"lr=0").vouch(
            invented, federation.run
        ),
    }[trick]
    assert ask_with(federation, requests[1], identities=tuple(identities)) == "forged-cohort"


@pytest.mark.parametrize(("count", "code"), [(1, "too-few-sites"), (3, "forged-contribution")])
def test_passing_one_ciphertext_off_as_the_sum(count, code):
    federation, requests = held("packed", DecryptSigned)
    victim = requests[2].contributions[0]
    assert (
        federation.ask(2, altered(requests[2], contributions=(victim,) * count), ProvenPart) == code
    )


def test_padding_the_sum_with_zeros_in_other_sites_names():
    federation, requests = held("packed", DecryptSigned)
    plan, victim = requests[2].plan, requests[2].contributions[0]
    key, scheme = (
        federation.consortium.key.key.public,
        paillier_pinned.pinned_scheme(federation.consortium, plan)[1],
    )
    forged = [victim]
    for site in (2, 3):
        exponents = key.draw_exponents(scheme.ciphertexts)
        zeros = paillier.encrypt(key, [0] * len(exponents), exponents)
        proof = proofs.prove_plaintexts(
            key, zeros, exponents, paillier_pinned.proof_context(plan, site)
        )
        share = altered(victim.share, attachment=paillier.to_bytes(zeros, 2 * key.size) + proof)
        forged.append(altered(victim, site=site, share=share))
    request = altered(requests[2], contributions=tuple(forged))
    assert federation.ask(2, request, ProvenPart) == "forged-contribution"


@pytest.mark.parametrize("trick", ["inverse", "copy"])
def test_a_colluder_that_submits_the_others_ciphertexts(trick):
    federation, requests = held("packed", DecryptSigned)
    plan, (victim, other, *_, own) = requests[2].plan, requests[2].contributions
    key = federation.consortium.key.key.public
    attachment = bytes(other.share.attachment)
    if trick == "inverse":
        theirs = paillier_pinned.verified_ciphertexts(federation.consortium, plan, other)
        inverse = [gmpy2.invert(value, key.modulus**2) for value in theirs]
        guess = key.draw_exponents(len(inverse))
        proof = proofs.prove_plaintexts(
            key, inverse, guess, paillier_pinned.proof_context(plan, COLLUDER)
        )
        attachment = paillier.to_bytes(inverse, 2 * key.size) + proof
    share = altered(own.share, attachment=attachment)
    parts = contribution_parts(plan, COLLUDER, own.vector_digest, share)
    share = altered(
        share, signature=federation.rules[COLLUDER].pin.signature("contribution", *parts)
    )
    request = altered(requests[2], contributions=(victim, other, altered(own, share=share)))
    assert federation.ask(2, request, ProvenPart) == "forged-contribution"


def test_two_sums_with_one_id_that_differ_by_one_site():
    federation, requests = held("packed", DecryptSigned)
    whole = requests[1]
    without = altered(whole, contributions=whole.contributions[1:])
    assert all(federation.ask(site, whole, ProvenPart).values for site in (1, 2, 3))
    for site in (1, 2, 3):
        federation.memories[site].clear()
        federation.ask(site, Hello(roster=federation.consortium.fingerprint), Identity)
    assert [federation.ask(site, without, ProvenPart) for site in (1, 2, 3)] == ["repeated"] * 3


def test_telling_sites_different_dropout_lists():
    federation, requests = held("secret-share", Endorse)
    plan, stories = requests[1].plan, {1: (), 2: (), 3: (1,), 4: (1,)}
    told = {
        s: federation.ask(s, Endorse(plan=plan, dropped=d), Endorsement) for s, d in stories.items()
    }
    assert federation.ask(2, Endorse(plan=plan, dropped=(1,)), Endorsement) == "repeated"
    own = federation.ask(COLLUDER, Endorse(plan=plan, dropped=(1,)), Endorsement)
    shares = {
        site: wire.decode(reply, Contribution, reply_to=wire.digest_of(frame)).share
        for site, request, frame, reply in federation.requests(Contribute)
        if request.plan.digest == plan.digest
    }
    graph = sharing.Graph(plan)
    size = graph.envelope_bytes
    envelopes = b"".join(
        shares[other].attachment[graph.neighbours(other).index(3) * size :][:size]
        for other in graph.neighbours(3)
        if other != 1
    )
    offered = (*told.values(), own, own)
    request = UnmaskAgreed(plan=plan, dropped=(1,), envelopes=envelopes, endorsements=offered)
    assert federation.ask(3, request, sharing.Seeds) == "no-agreement"
    plain = sharing.Unmask(plan=plan, dropped=(1,), envelopes=envelopes)
    assert federation.ask(4, plain, sharing.Seeds) == "wrong-protocol"


@both
def test_replaying_a_round_after_a_restart(scheme):
    federation = Pinned(scheme)
    federation.average(*small_round())
    _, request, *_ = federation.requests(Contribute)[-1]
    federation.memories[1].clear()
    fresh = federation.ask(1, Hello(roster=federation.consortium.fingerprint), Identity)
    assert ask_with(federation, request) == "key-lost"
    assert (
        ask_with(federation, request, identities=(fresh, *request.plan.identities[1:]))
        == "repeated"
    )


def test_replaying_a_run():
    federation, requests = held("packed", DecryptSigned)
    old, federation.run = requests[1], 99
    assert federation.ask(1, old, ProvenPart) == "wrong-run"
    renamed = altered(old.plan, sum_id=altered(old.plan.sum_id, run=99))
    assert federation.ask(1, altered(old, plan=renamed), ProvenPart) == "forged-cohort"


def test_replaying_contributions_in_a_later_round():
    federation, requests = held("packed", DecryptSigned)
    later = altered(requests[1].plan, sum_id=altered(requests[1].plan.sum_id, round=2))
    assert federation.ask(1, altered(requests[1], plan=later), ProvenPart) == "forged-contribution"


@both
@pytest.mark.parametrize("code", ["wrong-model", "wrong-config"])
def test_sending_one_site_another_model_or_config(scheme, code):
    federation, requests = held(scheme, Contribute)
    model = {name: tensor + (code == "wrong-model") for name, tensor in federation.model.items()}
    frame = wire.encode(requests[1])
    task = Task("train", model, lambda: federation.work(1), b"lr=0" * (code == "wrong-config"))
    assert refusal_code(frame, federation.site(1).handle(frame, task)) == code


@both
def test_a_site_given_a_plan_of_its_own_is_left_out(scheme):
    federation, (model, results) = Pinned(scheme), small_round()
    federation.average(model, results)

    def carry(site, frame, deliver):
        request = wire.decode(frame, Contribute, Endorse, UnmaskAgreed, EndorseList, DecryptSigned)
        if site != 1 or not isinstance(request, Contribute):
            return [deliver(frame)]
        layout = altered(wire.decode(request.plan.layout, Layout), totals=("other",))
        answer = ask_with(federation, request, layout=wire.encode(layout))
        return [wire.encode(answer, wire.digest_of(frame))]

    federation.carry = carry
    assert_mean(federation.average(model, results), results[1:])


def test_work_done_under_one_config_does_not_enter_a_sum_under_another():
    federation, requests = held("secret-share", Contribute)
    layout = altered(wire.decode(requests[1].plan.layout, Layout), instructions=b"new")
    frame = wire.encode(
        altered(requests[1], plan=altered(requests[1].plan, layout=wire.encode(layout)))
    )
    task = Task("train", federation.model, lambda: federation.work(1), b"new")
    assert refusal_code(frame, federation.site(1).handle(frame, task)) == "repeated"


@both
def test_lowering_min_sites(scheme):
    federation, requests = held(scheme, Contribute)
    assert ask_with(federation, requests[1], min_sites=2) == "too-few-sites"


@pytest.mark.parametrize(
    "terms", [{"neighbours": 4, "threshold": 3}, {"neighbours": 2, "threshold": 2}]
)
def test_lowering_the_threshold_of_secret_sharing(terms):
    federation, requests = held("secret-share", Contribute)
    weaker = wire.encode(sharing.Terms(**terms))
    assert ask_with(federation, requests[1], terms=weaker) == "weak-threshold"


def test_a_key_of_three_in_five_is_too_weak_for_one_colluder():
    with pytest.raises(RoundError, match="5 × weak-threshold"):
        Pinned("packed", key_threshold=3).average(*small_round())


@both
def test_turning_dp_off(scheme, tmp_path):
    federation = Pinned(scheme)
    for site, rules in federation.rules.items():
        federation.rules[site] = replace(rules, ledger=Ledger(tmp_path / f"{site}.db", "a", 1.0))
    with pytest.raises(RoundError, match="5 × noise-required"):
        federation.average(*small_round())


def test_only_the_policys_metrics_enter_the_sum():
    federation, (model, results) = Pinned("secret-share"), small_round()
    federation.rules = {s: replace(r, metrics=["loss"]) for s, r in federation.rules.items()}
    results = [replace(result, metrics={"loss": 1.0, "oldest": 97.0}) for result in results]
    assert federation.average(model, results).metrics == {"loss": 1.0}
    assert not any(b"oldest" in reply for *_, reply in federation.log)


def test_a_holder_with_a_wrong_share_is_named(caplog):
    federation, (model, results) = Pinned("packed"), small_round()
    federation.repin(2, key_share=lambda: threshold.KeyShare(1, 12345))
    assert_mean(federation.average(model, results), results)
    assert federation.report.faults == {2: "wrong-share"}
    assert "Key holder '2' sent a wrong share" in caplog.text
    federation.lose({4}, Opening)
    with pytest.raises(RoundError, match=r"3 of 5 key holders.*1 × wrong-share"):
        federation.average(model, results)


def test_a_ciphertext_of_zero_has_no_proof():
    key = threshold.deal(2048, 2, 2)[0].public
    zero = [gmpy2.mpz(0)]
    with pytest.raises(WireError, match="no inverse"):
        proofs.check_plaintexts(key, zero, proofs.prove_plaintexts(key, zero, [1], b""), b"")


def test_a_sum_beyond_the_norm_bound_is_rejected():
    federation, (model, results) = Federation("secret-share", max_norm=1.0), small_round()
    assert_mean(federation.average(model, results), results)
    results[0].tensors["bias"][:] = np.full(3, 1e3)
    with pytest.raises(RoundError, match=r"norm-exceeded.*max_norm is 1"):
        federation.average(model, results)
    assert federation.report.error.startswith("norm-exceeded")


def test_a_colluder_that_claims_the_victims_key_does_not_get_its_seeds(monkeypatch):
    federation, requests = held("secret-share", Contribute)
    plan = requests[2].plan
    twin = federation.rules[COLLUDER].pin.vouch(
        Identity(site=COLLUDER, key=plan.identities[0].key), federation.run
    )
    seeds, expand = [], shamir.stream_of
    monkeypatch.setattr(
        shamir, "stream_of", lambda seed: seeds.append(seed.tobytes()) or expand(seed)
    )
    # With no halves from the others, only the site's own and the ids can tell the seeds apart.
    brief = wire.encode(sharing.Neighbours(identities=(), halves=(b"",) * 4))
    request = altered(requests[2], brief=brief)
    assert ask_with(federation, request, site=2, identities=(*plan.identities[:4], twin)).share
    assert len(set(seeds)) == 5


def test_probing_a_sites_weight_through_the_ranges():
    federation, requests = held("secret-share", Contribute)
    layout = altered(wire.decode(requests[1].plan.layout, Layout), least_weight=289.5)
    assert ask_with(federation, requests[1], layout=wire.encode(layout)) == "unsafe-range"


def test_the_same_values_in_another_kind_of_record_are_another_config():
    tasks = [RecordDict({"config": kind({"lr": 0.0})}) for kind in (ConfigRecord, MetricRecord)]
    assert len({instructions_digest(task, Keys(), "train", "1") for task in tasks}) == 2
