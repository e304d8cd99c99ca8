"""The five rules of a sum, and what happens when sites go missing."""

from dataclasses import replace

import numpy as np
import pytest

from flower_secure.crypto import ring
from flower_secure.errors import RoundError
from flower_secure.protocol import wire
from flower_secure.protocol.messages import Opening
from flower_secure.protocol.secret_share import Unmask
from flower_secure.protocol.sizing import Risks
from flower_secure.sums.messages import Contribute, Contribution
from flower_secure.sums.site import Result
from tests.engine import (
    PROTOCOLS,
    Federation,
    assert_mean,
    random_round,
    read_request,
    refusal_code,
)


@pytest.fixture(params=PROTOCOLS)
def federation(request):
    """Five sites after one round, so that keys and ranges are set up."""
    federation = Federation(request.param)
    federation.average(*random_round(0))
    federation.log.clear()
    federation.trainings.clear()
    return federation


def contribution(frame, reply):
    return wire.decode(reply, Contribution, reply_to=wire.digest_of(frame))


def with_id(request, **changes):
    plan = type(request.plan)(
        **{**request.plan.model_dump(), "sum_id": request.plan.sum_id.model_copy(update=changes)}
    )
    return wire.encode(request.model_copy(update={"plan": plan}))


def test_a_sum_takes_two_exchanges(federation):
    model, results = random_round(1)
    mean = federation.average(model, results)
    assert_mean(mean, results)
    losses = np.average([r.metrics["loss"] for r in results], weights=[r.weight for r in results])
    assert mean.metrics == {"loss": pytest.approx(losses, abs=1e-15)}
    assert federation.report.exchanges == 2


def test_rule_1_a_site_contributes_once_to_an_id(federation):
    codes = []

    def ask_twice(site, frame, deliver):
        reply = deliver(frame)
        codes.append(refusal_code(frame, deliver(frame)))
        return [reply]

    federation.carry = ask_twice
    model, results = random_round(1)
    assert_mean(federation.average(model, results), results)
    assert codes == ["repeated"] * 10


def test_rule_1_a_plan_of_another_run_is_refused(federation):
    federation.average(*random_round(1))
    site, request, *_ = federation.requests(Contribute)[0]
    frame = with_id(request, run=8, round=9)
    assert refusal_code(frame, federation.deliver(site, frame)) == "wrong-run"


def test_rule_1_the_id_enters_the_pairwise_masks(monkeypatch):
    federation = Federation("secret-share")
    for _ in range(2):
        federation.average(*random_round(0))
    site, request, *_ = federation.requests(Contribute)[-1]
    monkeypatch.setattr("secrets.token_bytes", bytes)
    frames = [with_id(request, round=number) for number in (5, 6)]
    first, second = (contribution(frame, federation.deliver(site, frame)) for frame in frames)
    same = np.frombuffer(first.share.vector, "u4") == np.frombuffer(second.share.vector, "u4")
    assert not same.any()


def test_rule_2_an_update_that_was_in_an_opened_sum_enters_no_other(federation):
    federation.average(*random_round(1))
    site, request, *_ = federation.requests(Contribute)[0]
    frame = with_id(request, attempt=1)
    assert refusal_code(frame, federation.deliver(site, frame)) == "repeated"
    assert federation.trainings[site] == 1


def test_rule_2_a_site_helps_open_one_attempt_only(federation):
    federation.average(*random_round(1))
    site, request, *_ = federation.requests(Opening)[0]
    frame = with_id(request, attempt=1)
    assert refusal_code(frame, federation.deliver(site, frame)) == "repeated"


@pytest.mark.parametrize("code", ["nothing-to-add", "not-finite"])
def test_rule_3_a_site_with_nothing_to_add_cannot_fill_min_sites(federation, code):
    model, results = random_round(1)
    for at in range(3):
        nans = {**results[at].tensors, "bias": np.full(3, np.nan)}
        results[at] = Result(0, model) if code == "nothing-to-add" else Result(9, nans)
    with pytest.raises(RoundError, match=f"2 sites took part and the sum needs 3.*3 × {code}"):
        federation.average(model, results)
    assert not federation.requests(Opening)


def test_rule_4_a_site_out_of_range_says_only_that_and_the_attempt_stays_unopened(federation):
    model, results = random_round(1)
    results[0].tensors["bias"][1] = 12345.678
    assert_mean(federation.average(model, results), results)
    site, _, frame, reply = federation.requests(Contribute)[0]
    assert (site, contribution(frame, reply).share) == (1, None)
    opened = {
        (r.plan.sum_id.purpose, r.plan.sum_id.attempt) for _, r, *_ in federation.requests(Opening)
    }
    assert opened == {("train-ranges", 1), ("train", 1)}
    assert set(federation.trainings.values()) == {1}


def test_rule_4_ranges_shrink_again_and_the_modulus_with_them(federation):
    bits = []
    for change in (1e7, 0.01, 0.01):
        model, results = random_round(1, change=change)
        federation.average(model, results)
        bits.append(federation.requests(Contribute)[-1][1].plan.bits)
    assert bits[0] > 32 == bits[-1]


def test_rule_5_a_damaged_message_drops_its_site(federation):
    def flip(site, frame, deliver):
        reply = bytearray(deliver(frame))
        reply[len(reply) // 2] ^= site == 2
        return [bytes(reply)]

    federation.carry = flip
    model, results = random_round(1)
    assert_mean(federation.average(model, results), results[:1] + results[2:])
    assert federation.report.left_out == {2: "damaged-reply"}


def test_rule_5_a_wrong_share_under_a_sound_digest_is_an_error(federation):
    def alter(site, frame, deliver):
        reply = deliver(frame)
        if site != 2 or not isinstance(read_request(frame), Contribute):
            return [reply]
        honest = contribution(frame, reply)
        part = "vector" if honest.share.vector else "attachment"
        data = bytearray(getattr(honest.share, part))
        data[9] ^= 1
        share = honest.share.model_copy(update={part: bytes(data)})
        return [wire.encode(honest.model_copy(update={"share": share}), wire.digest_of(frame))]

    federation.carry = alter
    with pytest.raises(RoundError, match="failed-check"):
        federation.average(*random_round(1))


def test_rule_5_a_wrap_is_an_error(monkeypatch):
    federation = Federation("secret-share")
    federation.average(*random_round(0))

    def overflow(tensor, start, scale, out, dither):
        out[:] = 2**30

    monkeypatch.setattr("flower_secure.encoding.fixed_point.quantize", overflow)
    with pytest.raises(RoundError, match="failed-check"):
        federation.average(*random_round(1))


def test_a_masked_vector_looks_uniform():
    federation = Federation("secret-share")
    model = {"w": np.zeros(20_000)}
    federation.average(model, [Result(1, model)] * 3)
    _, request, frame, reply = federation.requests(Contribute)[-1]
    vector = contribution(frame, reply).share.vector
    assert len(vector) == ring.packed_bytes(request.plan.length, request.plan.bits)
    counts = np.bincount(np.frombuffer(vector, np.uint8))
    assert 0.6 < counts.min() / counts.mean() < counts.max() / counts.mean() < 1.4


@pytest.mark.parametrize("step", [Contribute, Opening])
def test_one_of_five_dropping_out_costs_no_round(federation, step):
    federation.lose({4}, step)
    model, results = random_round(1)
    counted = results if step is Opening else results[:3] + results[4:]
    assert_mean(federation.average(model, results), counted)
    assert federation.report.exchanges == 2
    federation.lose(())
    assert_mean(federation.average(model, results), results)


def test_a_site_lost_at_each_exchange_costs_no_round(federation):
    def carry(site, frame, deliver):
        lost = site == 1 or (site == 2 and isinstance(read_request(frame), Opening))
        return [] if lost else [deliver(frame)]

    federation.carry = carry
    model, results = random_round(1)
    assert_mean(federation.average(model, results), results[1:])


def test_too_few_contributions_open_nothing(federation):
    federation.lose({1, 2, 3})
    with pytest.raises(RoundError, match=r"2 sites took part and the sum needs 3.*3 × no-reply"):
        federation.average(*random_round(1))
    assert not federation.requests(Opening)


def test_too_few_holders_open_nothing(federation):
    federation.lose({1, 2, 3}, Opening)
    with pytest.raises(RoundError, match=r"too-few-holders: .*2 of .* 3"):
        federation.average(*random_round(1))
    assert federation.report.counted == ()


def test_sites_refuse_to_open_too_few_contributions(federation):
    federation.lose({1, 2, 3, 4, 5}, Opening)
    asked = {}
    lose = federation.carry
    federation.carry = lambda site, frame, deliver: (
        asked.update({site: read_request(frame)}) or lose(site, frame, deliver)
    )
    with pytest.raises(RoundError):
        federation.average(*random_round(1))
    fewer = {"dropped": (3, 4, 5)} if isinstance(asked[1], Unmask) else {"contributors": 2}
    frame = wire.encode(asked[1].model_copy(update=fewer))
    assert refusal_code(frame, federation.deliver(1, frame)) == "too-few-sites"


@pytest.mark.parametrize("restarted", [{2}, {1, 2, 3, 4}])
def test_restarted_sites_return_with_a_new_key_if_need_be(federation, restarted):
    for site in restarted:
        federation.memories[site].clear()
    model, results = random_round(1)
    if len(restarted) == 1:
        assert_mean(federation.average(model, results), results[:1] + results[2:])
    else:
        with pytest.raises(RoundError, match="key-lost"):
            federation.average(model, results)
    assert_mean(federation.average(model, results), results)


def test_a_sparse_graph_repairs_a_third_dropping_out():
    federation = Federation("secret-share")
    model, results = random_round(2, sites=60, size=4)
    federation.average(model, results)

    def carry(site, frame, deliver):
        lost = site <= 12 or (site <= 20 and isinstance(read_request(frame), Opening))
        return [] if lost else [deliver(frame)]

    federation.carry = carry
    assert_mean(federation.average(model, results), results[12:])


def test_a_sparse_graph_opens_nothing_past_the_dropout_it_was_sized_for():
    federation = Federation("secret-share", risks=Risks(dropout=0.1))
    model, results = random_round(2, sites=40, size=4)
    federation.average(model, results)
    federation.lose(set(range(1, 6)))
    with pytest.raises(RoundError, match="35 sites took part and the sum needs 36"):
        federation.average(model, results)


def test_a_metric_that_one_site_lacks_is_not_summed(federation):
    model, results = random_round(1)
    results[0] = replace(results[0], metrics={"own": 0.5})
    assert federation.average(model, results).metrics == {}
    results = [replace(result, metrics={"new": [1.0, -2.5]}) for result in results]
    assert federation.average(model, results).metrics == {"new": [1.0, -2.5]}
