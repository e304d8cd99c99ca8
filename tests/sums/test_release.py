"""The release function: the order of its steps, and what it does about repeats and crashes."""

import ast
from pathlib import Path

import numpy as np
import pytest

from flower_secure.errors import Refusal
from flower_secure.privacy.accounting import GaussianEvent, shortfall, spent_epsilon
from flower_secure.privacy.ledger import Ledger
from flower_secure.protocol.messages import EarlierSpend, Hello
from flower_secure.sums.gate import Gate
from flower_secure.sums.release import Price, Request, release
from flower_secure.sums.rules import SiteRules

EVENT = GaussianEvent(5.0, steps=2)
ROOT = Path(__file__).parents[2]


def request(**changes):
    return Request(
        **{"purpose": "train", "price": lambda run: Price([EVENT]), "has_ids": True} | changes
    )


def one_sum(sums):
    return sums.add(0, lambda chosen: np.zeros(4), 1.0).tobytes()


def never(sums):
    raise AssertionError("rows were read")


def charged(gate):
    with gate.account() as run:
        return run.account.events()


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger.db", "ward", 1.5)


@pytest.fixture(params=["a ledger", "memory"])
def gate(request, ledger):
    return Gate(SiteRules(ledger=ledger if request.param == "a ledger" else None), 1)


def test_the_charge_is_stored_before_a_row_is_read(gate):
    assert release(gate, request(), lambda sums: charged(gate)).value == [EVENT]


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"mode": "distributed", "colluders": 1, "sites": 3}, "unsafe-noise"),
        ({"mode": "central"}, "unsafe-noise"),
        ({"unit": "site"}, "ledger-unit"),
        ({"has_ids": False}, "no-patient-ids"),
        ({"price": lambda run: Price([GaussianEvent(1.0)])}, "budget-spent"),
        ({"price": lambda run: Price([EVENT], reserve=[EVENT] * 9)}, "budget-spent"),
    ],
)
def test_with_no_key_but_the_cap_a_weaker_request_reads_no_row_and_costs_nothing(
    ledger, changes, code
):
    keys = {"dp-ledger": str(ledger.path), "dp-dataset": "ward", "dp-epsilon-cap": 1.5}
    with pytest.raises(Refusal, match=code):
        release(Gate(SiteRules.from_node_config(keys), 1), request(**changes), never)
    assert ledger.events() == []


def test_shared_noise_must_allow_for_a_colluder_and_leave_an_honest_site(ledger):
    keys = {"dp-ledger": str(ledger.path), "dp-dataset": "ward", "dp-epsilon-cap": 1.5}
    gate = Gate(SiteRules.from_node_config(keys | {"dp-noise": "distributed"}), 1)
    for colluders, cause in ((0, "allows for 0"), (3, "no honest site")):
        with pytest.raises(Refusal, match=cause):
            release(gate, request(mode="distributed", colluders=colluders, sites=3), never)
    release(gate, request(mode="distributed", colluders=1, sites=3), one_sum)


def test_a_refusal_undoes_what_the_price_noted(gate):
    def price(run):
        run.account.keep("step", b"taken")
        raise Refusal("budget-spent", "")

    with pytest.raises(Refusal):
        release(gate, request(price=price), never)
    with gate.account() as run:
        assert run.account.recall("step") is None


def test_no_more_sums_are_drawn_than_were_paid_for(gate):
    with pytest.raises(Refusal, match="more sums than were paid for"):
        release(gate, request(), lambda sums: [one_sum(sums) for _ in range(3)])


@pytest.mark.parametrize(("mode", "deviation"), [("local", 10), ("distributed", 5), ("central", 0)])
def test_the_noise_and_the_sample_are_those_that_were_paid_for(mode, deviation):
    paid = request(
        price=lambda run: Price([GaussianEvent(5.0, 0.25)]), mode=mode, colluders=1, sites=5
    )

    def compute(sums):
        return sums.add(40_000, lambda chosen: np.full(40_000, float(len(chosen))), 2.0)

    noised = release(Gate(SiteRules(), 1), paid, compute).value
    assert noised.std() == pytest.approx(deviation, rel=0.03)
    assert noised.mean() == pytest.approx(10_000, abs=600)


def test_an_occasion_is_answered_again_with_no_work_noise_or_charge(gate):
    first = release(gate, request(occasion="step"), one_sum).value
    assert release(gate, request(occasion="step"), never).value == first
    assert charged(gate) == [EVENT]


def test_a_site_that_was_killed_at_its_work_pays_once(gate):
    def killed(sums):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        release(gate, request(occasion="step"), killed)
    assert release(
        gate, request(occasion="step"), lambda sums: bytes(sums.paid[0].steps)
    ).value == bytes(2)
    assert charged(gate) == [EVENT]


def test_work_that_failed_is_not_repeated_for_free(gate):
    with pytest.raises(ZeroDivisionError):
        release(gate, request(occasion="step"), lambda sums: 1 / 0)
    with pytest.raises(Refusal, match="repeated"):
        release(gate, request(occasion="step"), never)


def test_of_two_processes_at_the_same_work_one_answer_leaves(gate):
    answers = []

    def overtaken(sums):
        answers.append(release(gate, request(occasion="step"), one_sum).value)
        return one_sum(sums)

    assert [release(gate, request(occasion="step"), overtaken).value] == answers


@pytest.mark.parametrize("epsilon", [0.1, 0.7, 3.0, 1e9])
def test_a_shortfall_brings_events_up_to_an_epsilon_and_no_further(epsilon):
    events = [GaussianEvent(9.0, 0.2, 10)]
    wanted = max(epsilon, spent_epsilon(events, 1e-5))
    added = shortfall(events, epsilon, 1e-5)
    reached = spent_epsilon(added if epsilon > 99 else [*events, *added], 1e-5)
    assert wanted <= reached <= 1.01 * wanted


def test_only_the_release_function_makes_a_noised_figure():
    folders = ("flower_secure", "clients", "strategies", "simulations")
    makers = {
        path.name
        for folder in folders
        for path in (ROOT / folder).rglob("*.py")
        if "release" in (text := path.read_text(encoding="utf-8"))
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("Noised", "Sums")
    }
    assert makers == {"release.py"}


def test_an_analysis_is_no_record_of_the_training_before_a_restart():
    gate, told = Gate(SiteRules(), 1), EarlierSpend(rounds=3)
    gate.begin(Hello(series="analysis"))
    release(gate, request(purpose="statistics"), one_sum)
    gate.begin(Hello(series="training", earlier=told))
    # A site that has not restarted since knows better than a later greeting.
    gate.begin(Hello(series="training", earlier=EarlierSpend(rounds=4)))
    with gate.account() as run:
        assert run.unseen == told
