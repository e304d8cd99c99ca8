import copy
import math
import secrets
import traceback

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord
from flwr.common import FitIns, ndarrays_to_parameters
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from opacus import GradSampleModule
from opacus.accountants import GaussianAccountant, PRVAccountant
from torch import nn
from torch.utils.data import DataLoader

from flower_secure.errors import Refusal, SettingError
from flower_secure.privacy.accounting import GaussianEvent, spent_epsilon


def zeroed(inputs, outputs=1):
    model = nn.Linear(inputs, outputs, bias=False)
    nn.init.zeros_(model.weight)
    return model


def pull(outputs, labels):
    """A loss whose gradient, for a linear model, is minus the row itself."""
    return -outputs


def reported_event(metrics):
    return GaussianEvent(
        metrics["dp-noise-multiplier"], metrics["dp-sample-rate"], metrics["dp-steps"]
    )


@pytest.mark.parametrize("loss", [None, nn.BCEWithLogitsLoss()])
@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_a_binary_model_learns(fit, new_context, table, loss, shape):
    features, labels = table
    model, context = zeroed(4), new_context()
    for _ in range(2):
        (weights,), *_ = fit(model, features, labels.reshape(shape), context=context, loss=loss)
    assert ((features @ weights[0] > 0) == labels).mean() > 0.85
    assert loss is None or loss.reduction == "mean"


def test_a_multiclass_model_learns_from_tensors(fit, table):
    features = torch.tensor(table[0])
    labels = features[:, :3].argmax(1)
    (weights,), *_ = fit(zeroed(4, 3), features, labels, steps_per_round=10)
    assert ((table[0] @ weights.T).argmax(1) == labels.numpy()).mean() > 0.8


def test_epsilon_covers_all_rounds_though_the_client_is_rebuilt(fit, new_context):
    context, reports = new_context(), []
    for _ in range(4):
        reports.append(fit(zeroed(4), context=context, rounds=4)[2])
        context.state = recorddict_from_proto(recorddict_to_proto(context.state))
    assert [report["dp-steps"] for report in reports] == [5, 10, 15, 20]
    assert reports[0]["dp-epsilon"] < 1.2
    assert 1.98 < reports[-1]["dp-epsilon"] <= 2
    assert set(reports[0]) == {
        "dp-epsilon",
        "dp-delta",
        "dp-noise-multiplier",
        "dp-sample-rate",
        "dp-steps",
    }
    assert all(key.startswith("flower-secure.dp") for key in context.state)
    with pytest.raises(Refusal, match="budget-spent"):
        fit(zeroed(4), context=context, rounds=4)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_epsilon_is_that_of_prv_and_not_the_optimistic_gdp(fit):
    metrics = fit(zeroed(4), rounds=1, sample_rate=0.02)[2]
    prv, gdp = PRVAccountant(), GaussianAccountant()
    prv.history = gdp.history = [(metrics["dp-noise-multiplier"], 0.02, 5)]
    assert metrics["dp-epsilon"] == pytest.approx(prv.get_epsilon(1e-5), abs=0.02)
    assert metrics["dp-epsilon"] > 1.5 * gdp.get_epsilon(1e-5)


@pytest.mark.parametrize(
    "change",
    [
        {"rounds": 9},
        {"epsilon": 9.0},
        {"sample_rate": 1.0},
        {"public_size": None},
        {"schedule": "rising"},
    ],
)
def test_the_plan_cannot_change_during_a_run(fit, new_context, change):
    context = new_context()
    fit(zeroed(4), context=context)
    with pytest.raises(Refusal, match=f"budget-changed: {next(iter(change))}"):
        fit(zeroed(4), context=context, **change)


def test_torch_seed_does_not_fix_the_noise(fit):
    def noise():
        torch.manual_seed(0)
        np.random.seed(0)
        return fit(zeroed(2000), np.zeros((5, 2000)), np.zeros(5))[0][0][0]

    assert abs(np.corrcoef(noise(), noise())[0, 1]) < 0.1


def test_noise_and_batches_come_from_the_keyed_stream_alone(fit, monkeypatch):
    monkeypatch.setattr(secrets, "token_bytes", bytes)
    np.testing.assert_array_equal(fit(zeroed(4))[0], fit(zeroed(4))[0])


def test_torch_seed_does_not_fix_dropout_and_is_left_alone(fit):
    draws = []

    class Spy(nn.Module):
        def forward(self, rows):
            draws.append(float(torch.rand(())))
            return rows

    last = []
    for _ in range(2):
        model = nn.Sequential(Spy(), zeroed(4))
        before = torch.manual_seed(0).get_state()
        fit(model)
        assert torch.equal(torch.get_rng_state(), before)
        last.append(draws[-1])
    assert last[0] != last[1]


@pytest.mark.parametrize("rows", [0, 1, 300])
def test_every_step_has_the_accounted_noise_even_with_an_empty_batch(fit, rows):
    (weights,), size, metrics = fit(zeroed(20, 1000), np.zeros((rows, 20)), np.zeros(rows))
    expected = 0.6 * metrics["dp-noise-multiplier"] * 3.0 * math.sqrt(5) / (0.2 * 400)
    assert size == 400
    assert weights.std() == pytest.approx(expected, rel=0.02)


def test_batches_are_poisson_samples_at_the_exact_rate(fit):
    sizes = []

    def spy(outputs, labels):
        sizes.append(len(outputs))
        return outputs

    # A loader with batches of 120 would sample these 400 rows at 1/4.
    fit(zeroed(4), loss=spy, sample_rate=0.3, steps_per_round=300, rounds=1)
    assert np.mean(sizes[-300:]) == pytest.approx(120, abs=2)
    assert np.var(sizes[-300:]) == pytest.approx(400 * 0.3 * 0.7, rel=0.25)


def test_a_data_loader_is_refused(make_client, table):
    with pytest.raises(SettingError, match="draws its own batches"):
        make_client(zeroed(4), DataLoader(table[0], batch_size=10))


def test_a_patient_with_many_rows_counts_once(fit):
    features = np.tile([[50.0, 0], [0, 50.0]], (100, 1))
    patients = [name for index in range(100) for name in ("often here", f"once {index}")]
    settings = {"epsilon": 8.0, "rounds": 1, "steps_per_round": 1, "sample_rate": 1.0}
    settings |= {"loss": pull, "public_size": 200, "learning_rate": 200.0, "clipping_norm": 1.0}
    (by_row,), *_ = fit(zeroed(2), features, np.zeros(200), **settings)
    (by_patient,), *_ = fit(zeroed(2), features, np.zeros(200), patients=patients, **settings)
    np.testing.assert_allclose(by_row[0], [100, 100], atol=3)
    np.testing.assert_allclose(by_patient[0], [1, 100], atol=3)


def test_a_patient_is_sampled_with_all_rows_or_none(fit):
    batches = []

    def spy(outputs, labels):
        batches.append(labels.flatten().long())
        return outputs

    patients = np.random.default_rng(0).permutation(np.repeat(np.arange(40), np.arange(40) % 4 + 1))
    fit(zeroed(4), np.ones((100, 4)), patients, patients=patients, loss=spy, sample_rate=0.5)
    for batch in batches[-5:]:
        ids, counts = batch.unique(return_counts=True)
        assert 5 < len(ids) < 35
        assert torch.equal(counts, ids % 4 + 1)


def test_by_default_the_size_is_noised_once_and_charged(fit, new_context):
    context = new_context()
    _, first, _ = fit(zeroed(4), context=context, public_size=None)
    _, second, metrics = fit(zeroed(4), context=context, public_size=None)
    assert first == second
    assert 1.9 < spent_epsilon([reported_event(metrics)], 1e-5) < metrics["dp-epsilon"] - 0.02
    assert metrics["dp-epsilon"] <= 2

    sizes = [fit(zeroed(4), public_size=None)[1] for _ in range(40)]
    assert np.mean(sizes) == pytest.approx(400, abs=5)
    assert np.std(sizes) == pytest.approx(10, rel=0.3)
    assert fit(zeroed(4), np.zeros((0, 4)), np.zeros(0), public_size=None)[1] >= 10


def test_the_users_model_is_usable_before_and_after(make_client):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 1)).eval()
    model[0].bias.requires_grad_(False)
    keys, client = list(model.state_dict()), make_client(model)
    sent = [array + 1 for array in client.get_parameters({})]
    kept = copy.deepcopy(sent)
    client.fit(sent, {})
    with torch.no_grad():
        arrays, *_ = make_client(model).fit(sent, {})

    assert list(model.state_dict()) == keys
    assert not model.training
    assert [np.array_equal(a, b) for a, b in zip(arrays, sent, strict=True)] == [0, 1, 0, 0]
    for array, value, before, after in zip(
        arrays, model.state_dict().values(), kept, sent, strict=True
    ):
        assert array.dtype == np.float32
        np.testing.assert_array_equal(array, value)
        np.testing.assert_array_equal(before, after)


def test_a_model_that_opacus_already_wraps_is_refused(make_client):
    model = zeroed(4)
    for wrapped in (GradSampleModule(model), model):
        with pytest.raises(Refusal, match="pass the plain model"):
            make_client(wrapped)


@pytest.mark.parametrize(
    ("arrays", "code"),
    [
        ([], "model-mismatch"),
        ([np.zeros((4, 1))], "model-mismatch"),
        ([np.full((1, 4), np.nan)], "model-not-finite"),
    ],
)
def test_wrong_arrays_are_refused_at_no_cost(make_client, new_context, arrays, code):
    context = new_context()
    with pytest.raises(Refusal, match=code):
        make_client(zeroed(4), context=context).fit(arrays, {})
    assert not any(context.state.values())


@pytest.mark.parametrize(
    ("outputs", "change", "message"),
    [
        (1, {"features": np.array([[1, 2, 3, np.nan]] * 2)}, "fill it with a public constant"),
        (1, {"features": np.full((2, 4), 1e300)}, "infinite"),
        (1, {"labels": np.array([0, np.nan])}, "hold a NaN"),
        (1, {"labels": np.array([0, 1, 1])}, "same number of rows"),
        (1, {"labels": np.array([1, 2])}, "between 0 and 1"),
        (3, {"labels": np.array([1, 3])}, "from 0 to 2"),
        (3, {"labels": np.array([1, 0.5])}, "whole numbers"),
        (1, {"patients": [1]}, "one id for each row"),
        (1, {"patients": [1, np.nan]}, "needs a patient id"),
        (1, {"patients": ["a", None]}, "needs a patient id"),
    ],
)
def test_bad_data_is_refused_with_the_fix(fit, outputs, change, message):
    data = {"features": np.ones((2, 4)), "labels": np.array([0, 1])} | change
    data = {name: np.repeat(values, 10, axis=0) for name, values in data.items()}
    with pytest.raises(Refusal, match=f"bad-data: .*{message}"):
        fit(zeroed(4, outputs), **data)


def picky(outputs, labels):
    if labels.max() > 1:
        raise ValueError(f"cannot use {labels.max()}")
    return outputs


def test_with_a_ledger_one_row_cannot_decide_whether_a_round_fails(fit, new_context, site, caplog):
    labels = np.append(np.zeros(399), 271828)
    arrays, _, _ = fit(
        zeroed(4), np.ones((400, 4)), labels, loss=picky, sample_rate=1, context=new_context(site)
    )
    assert arrays[0].max() < -0.5
    assert "add nothing" in caplog.text
    assert "271828" not in caplog.text


def test_an_error_on_real_rows_is_charged_and_quotes_no_value(fit, new_context):
    labels, settings = np.full(400, 271828), {"context": new_context(), "rounds": 1, "loss": picky}
    with pytest.raises(Refusal, match="training-failed") as refusal:
        fit(zeroed(4), labels=labels, **settings)
    assert "271828" not in "".join(traceback.format_exception(refusal.value))
    with pytest.raises(Refusal, match="budget-spent"):
        fit(zeroed(4), **settings)


def test_default_clipping_keeps_the_risk_of_a_rare_outcome(fit):
    random = np.random.default_rng(0)
    features, labels = random.normal(size=(5000, 4)), random.random(5000) < 0.09
    model = nn.Linear(4, 1)
    fit(model, features, labels, public_size=5000, rounds=1, steps_per_round=100)
    risk = model(torch.tensor(features, dtype=torch.float32)).detach().sigmoid().mean()
    assert float(risk) == pytest.approx(labels.mean(), abs=0.015)


def test_evaluation_uses_held_out_rows_only(make_client):
    arrays = [np.zeros((1, 4), np.float32)]
    assert make_client(zeroed(4)).evaluate(arrays, {}) == (0.0, 0, {})
    held_out = np.ones((1500, 4)), np.ones(1500)
    client = make_client(nn.Linear(4, 1, bias=False), held_out=held_out, evaluation_epsilon="exact")
    assert client.evaluate(arrays, {}) == (pytest.approx(math.log(2)), 1500, {})


def test_flower_can_carry_the_result_of_numpy_settings(make_client):
    client = make_client(
        zeroed(4), epsilon=np.float64(2), rounds=np.int64(2), public_size=np.int64(400)
    )
    request = FitIns(ndarrays_to_parameters(client.get_parameters({})), {"epsilon": 100.0})
    result = client.to_client().fit(request)
    assert result.num_examples == 400
    assert ConfigRecord(result.metrics)["dp-epsilon"] < 2


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("epsilon", 0),
        ("epsilon", math.inf),
        ("epsilon", "1"),
        ("delta", 1.0),
        ("rounds", 0),
        ("rounds", True),
        ("noise", "off"),
        ("schedule", "cosine"),
        ("max_rounds_per_patient", 0),
        ("max_rows_per_patient", 0),
        ("steps_per_round", 1.5),
        ("sample_rate", 1.1),
        ("clipping_norm", math.nan),
        ("learning_rate", -1),
        ("public_size", 0),
        ("loss", nn.MSELoss),
        ("context", None),
        ("device", "abacus"),
    ],
)
def test_a_bad_setting_is_named(make_client, name, value):
    with pytest.raises(SettingError, match=f"^{name} = .* it must be "):
        make_client(zeroed(4), **{name: value})
