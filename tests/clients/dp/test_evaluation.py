"""Noised evaluation: its share of ε, and losses that it must withhold. The rows are generated."""

import numpy as np
import pytest
import torch
from torch import nn

from flower_secure.errors import Refusal
from flower_secure.privacy.accounting import spent_epsilon
from flower_secure.sums.rules import SiteRules


@pytest.fixture
def evaluate(make_client, table):
    def run(**settings):
        torch.manual_seed(0)
        client = make_client(nn.Linear(4, 1), **{"held_out": table, **settings})
        return client.evaluate(client.get_parameters({}), {})

    return run


@pytest.mark.parametrize("has_ledger", [True, False])
def test_it_is_noised_unless_exact_is_asked_for(evaluate, new_context, site, has_ledger):
    def distinct_losses(keys, **settings):
        keys = site | {"dp-epsilon-cap": 99.0} | keys if has_ledger else keys
        runs = (new_context(keys, next(run_ids)) for _ in range(2))
        return len({evaluate(context=context, **settings)[0] for context in runs})

    run_ids = iter(range(99))
    assert distinct_losses({}) == 2
    assert distinct_losses({"dp-evaluate": "exact"}) == 1
    assert distinct_losses({"dp-evaluate": "exact"}, evaluation_epsilon=1.0) == 2
    assert distinct_losses({}, evaluation_epsilon="exact") == (2 if has_ledger else 1)


@pytest.mark.parametrize("has_ledger", [True, False])
@pytest.mark.parametrize("order", ["tete", "etet"])
def test_epsilon_covers_training_and_evaluation(
    fit, evaluate, new_context, site, table, has_ledger, order
):
    settings = {"context": new_context(site if has_ledger else {}), "public_size": None}
    calls = {"t": lambda: fit(nn.Linear(4, 1), held_out=table, **settings)}
    calls["e"] = lambda: evaluate(**settings)
    spent = [calls[letter]()[2]["dp-epsilon"] for letter in order]
    assert spent == sorted(set(spent))
    assert 1.98 < spent[-1] <= 2
    if has_ledger:
        assert spent[-1] == spent_epsilon(SiteRules.from_node_config(site).ledger.events(), 1e-5)
    for call in calls.values():
        with pytest.raises(Refusal, match="budget-spent"):
            call()


def test_training_that_left_no_room_is_not_followed_by_an_evaluation(fit, evaluate, new_context):
    fit(nn.Linear(4, 1), context=(context := new_context()))
    with pytest.raises(Refusal, match="give held_out to the DPClient that trains"):
        evaluate(context=context)
    spent = fit(nn.Linear(4, 1), context=context)[2]["dp-epsilon"]
    assert evaluate(context=context, evaluation_epsilon=1.0)[2]["dp-epsilon"] > spent > 1.98


def test_training_makes_room_for_an_evaluation_that_came_first(fit, evaluate, new_context):
    context = new_context()
    for _ in range(2):
        evaluate(context=context)
        spent = fit(nn.Linear(4, 1), context=context)[2]["dp-epsilon"]
    assert 1.98 < spent <= 2


@pytest.mark.parametrize("odd", [9.0, -1.0, np.nan])
@pytest.mark.usefixtures("noiseless")
def test_a_few_odd_losses_count_within_bounds_and_many_are_refused(evaluate, odd):
    def of(patients):
        labels = np.where(np.arange(400) < patients, 3.0, 2.0)

        def loss(outputs, labels):
            return torch.where(labels > 2.5, odd, 1.0) + (labels < 2) * outputs

        return evaluate(held_out=(np.ones((400, 4)), labels), loss=loss)[:2]

    assert of(8) == (pytest.approx((1.06, 400)) if odd > 4 else (1, 392))
    with pytest.raises(Refusal, match="loss-out-of-bounds"):
        of(80)
