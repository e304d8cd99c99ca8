from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from flower_secure.errors import Refusal
from flower_secure.privacy.sum_noise import NoiseTerms
from tests.engine import offering


def terms(**change):
    agreed = {"mode": "distributed", "unit": "patient", "epsilon": 2.0, "delta": 1e-5}
    agreed |= {"noise_multiplier": 5.0, "clipping_norm": 3.0, "sample_rate": 0.2, "colluders": 0}
    return NoiseTerms(**agreed | change)


def pull(outputs, labels):
    return -outputs


@pytest.mark.parametrize("mode", ["distributed", "central"])
@pytest.mark.usefixtures("noiseless")
def test_the_sum_goes_to_the_mod_alone(make_client, mode):
    model = nn.Linear(2, 1)
    model.bias.requires_grad_(False)
    model.register_buffer("constant", torch.ones(3))
    rows = np.array([[30.0, 40.0], [1.0, 0.0]])
    client = make_client(model, rows, np.zeros(2), noise=mode, sample_rate=1.0, loss=pull)
    sent = client.get_parameters({})
    with offering(terms(mode=mode, sample_rate=1.0, delta=1e-6), model=model) as handoff:
        result = client.fit([array.copy() for array in sent], {})
        with pytest.raises(Refusal, match="call fit once"):
            client.fit(sent, {})

    update = handoff.noised.value
    np.testing.assert_allclose(np.hstack(update.tensors), [1.8 + 1, 2.4, 0, 0, 0, 0], rtol=1e-5)
    assert update.trained == (True, False, False)
    assert np.hypot(3, update.counts[0] / 2) == pytest.approx(terms().bound)
    np.testing.assert_equal(result, (sent, 1, {}))
    np.testing.assert_equal(client.get_parameters({}), sent)


@pytest.mark.usefixtures("noiseless")
def test_the_sum_is_of_one_poisson_sample(fit):
    with offering(terms(), model=(model := nn.Linear(1000, 1, bias=False))) as handoff:
        fit(model, np.eye(1000), np.zeros(1000), noise="distributed", loss=pull)
    (summed,) = handoff.noised.value.tensors
    assert set(summed.round(6)) == {0, 1}
    assert summed.sum() == pytest.approx(200, abs=40)


@pytest.mark.usefixtures("noiseless")
def test_a_tied_weight_keeps_the_bound_and_still_learns(fit):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    settings = {"noise": "distributed", "sample_rate": 1.0, "loss": pull}
    with offering(terms(sample_rate=1.0), model=model) as handoff:
        arrays, *_ = fit(model, np.full((1, 4), 99.0), np.zeros(1), **settings)
    parts = handoff.noised.value.tensors
    assert np.linalg.norm(np.hstack(parts)) == pytest.approx(3.0, rel=1e-4)
    entries = zip(model.state_dict(), arrays, parts, strict=True)
    model.load_state_dict({name: torch.tensor(a + p.reshape(a.shape)) for name, a, p in entries})
    assert np.abs(model[0].weight.detach().numpy() - arrays[0]).max() > 0.1


@pytest.mark.parametrize(
    ("noise", "offered", "fix"),
    [
        ("distributed", None, "set the strategy to distributed noise"),
        ("distributed", terms(mode="central"), "mode is 'central'"),
        ("distributed", terms(unit="site"), "unit is 'site'"),
        ("distributed", terms(clipping_norm=2.9), "clipping_norm is 2.9"),
        ("distributed", terms(sample_rate=0.1), "sample_rate is 0.1"),
        ("distributed", terms(epsilon=2.1), "epsilon is 2.1"),
        ("distributed", terms(delta=1e-4), "delta is 0.0001"),
        ("local", terms(), "give DPClient noise='distributed'"),
        ("local", terms(mode="local", unit="site"), "remove the strategy's noise"),
    ],
)
def test_other_terms_are_refused_with_the_fix(fit, new_context, noise, offered, fix):
    context = new_context()
    with offering(offered) as handoff, pytest.raises(Refusal, match=f"noise-mismatch: .*{fix}"):
        fit(nn.Linear(4, 1), noise=noise, context=context)
    assert (handoff.noised, handoff.gate.memory) == (None, {})
    assert not context.state


def test_without_the_mod_there_is_no_sum(fit):
    with pytest.raises(Refusal, match=r"noise-mismatch: .*mods=\[secure_mod\]"):
        fit(nn.Linear(4, 1), noise="central")


def test_the_self_check_runs_first(fit):
    with offering(terms()) as handoff, pytest.raises(Refusal, match="mixes rows"):
        fit(nn.Sequential(nn.Linear(4, 1), nn.Softmax(0)), noise="distributed")
    assert handoff.noised is None


def test_a_global_model_with_its_names_in_another_order_is_refused(make_client):
    client = make_client(nn.Linear(4, 1), noise="distributed")
    weight, bias = client.get_parameters({})
    with offering(terms()) as handoff:
        handoff.task = replace(handoff.task, model={"bias": bias, "weight": weight})
        with pytest.raises(Refusal, match="state_dict's order") as refused:
            client.fit([weight, bias], {})
        assert (refused.value.code, handoff.noised) == ("model-mismatch", None)
        handoff.task = replace(handoff.task, model={"weight": weight, "bias": bias})
        client.fit([weight, bias], {})
    assert [part.size for part in handoff.noised.value.tensors] == [4, 1]
