"""`DPClient`'s metrics, against scikit-learn's. The rows are generated."""

import numpy as np
import pytest
import torch
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from scipy.special import expit
from sklearn.metrics import accuracy_score, f1_score, roc_auc_score
from torch import nn

from flower_secure.clients import DPClient, secure_mod
from flower_secure.clients.dp.metrics import PatientMetrics, dice
from flower_secure.errors import Refusal, SettingError
from flower_secure.models.metrics import auc_of_cells
from flower_secure.strategies import SecretShareStrategy
from tests.grid import LocalGrid, record

IDENTITY = {"weight": np.ones((1, 1), "f4"), "bias": np.zeros(1, "f4")}


def patients(seed, count=1000, shift=0):
    random = np.random.default_rng(seed)
    logits = random.normal(shift, 1.3, (count, 1))
    return logits, (random.random(count) < expit(logits[:, 0])).astype(int)


@pytest.fixture
def evaluate(make_client):
    def run(rows, metrics, **settings):
        client = make_client(nn.Linear(1, 1), *rows[:2], held_out=rows, metrics=metrics, **settings)
        return client.evaluate(list(IDENTITY.values()), {})

    return run


@pytest.mark.parametrize(
    "kind", ["ledger", pytest.param("no ledger", marks=pytest.mark.slow), "exact"]
)
def test_the_auc_is_that_of_all_sites_patients_together(tmp_path, kind):
    sites = {node: patients(node, shift=2 * (node - 102)) for node in (101, 102, 103)}

    def client_fn(context):
        rows = sites[context.node_id]
        settings = {"epsilon": 1, "rounds": 5, "evaluations": 1, "metrics": ["accuracy", "auc"]}
        settings |= {"held_out": rows, "evaluation_epsilon": "exact" if kind == "exact" else 4}
        return DPClient(nn.Linear(1, 1), *rows, context=context, **settings).to_client()

    def keys(site):
        own = {"dp-dataset": "ward", "dp-epsilon-cap": 9.0, "dp-one-row-per-patient": True}
        return {"dp-ledger": str(tmp_path / f"{site}.db"), **own} if kind == "ledger" else {}

    grid = LocalGrid(ClientApp(client_fn=client_fn, mods=[secure_mod]), 3, keys)
    result = SecretShareStrategy(FedAvg(fraction_train=0)).start(grid, record(IDENTITY), 1)
    found = result.evaluate_metrics_clientapp[1]
    logits, labels = map(np.concatenate, zip(*sites.values(), strict=True))
    auc, within = roc_auc_score(labels, logits), 0.001 if kind == "exact" else 0.015
    assert auc > 0.05 + np.mean([roc_auc_score(y, x) for x, y in sites.values()])
    assert found["auc"] == pytest.approx(auc, abs=within)
    assert found["auc-low"] < auc < found["auc-high"] < found["auc-low"] + 0.06
    assert found["accuracy"] == pytest.approx(accuracy_score(labels, logits > 0), abs=within)


@pytest.mark.usefixtures("noiseless")
def test_each_patient_counts_once_and_a_function_sees_no_other(evaluate):
    def rows_seen(logits, labels):
        return len(labels) / 10

    rows = np.ones((12, 1)), np.repeat([1, 0, 0], [10, 1, 1]), np.repeat([0, 1, 2], [10, 1, 1])
    found = evaluate(rows, ["accuracy", rows_seen])[2]
    assert (found["accuracy"], found["rows_seen"]) == pytest.approx((1 / 3, 0.4))


def test_a_part_reaches_its_bound_and_no_more():
    metrics = PatientMetrics.of(["accuracy", "dice", "auc"])
    part = metrics.part(torch.ones(3, 1), torch.ones(3))
    assert part @ part == metrics.squared_bound


@pytest.mark.parametrize("classes", [1, 3])
def test_dice_is_the_f1_of_the_foreground(classes):
    logits, labels = torch.randn(2, classes, 6, 6), torch.randint(max(2, classes), (2, 1, 6, 6))
    found = (logits > 0 if classes == 1 else logits.argmax(1)).long().flatten()
    expected = f1_score(labels.flatten(), found, labels=range(1, max(2, classes)), average="macro")
    assert dice(logits, labels) == pytest.approx(expected)


def test_a_segmentation_loss_with_one_value_a_batch_trains_to_a_high_dice(make_client):
    def dice_and_cross_entropy(logits, masks):  # In the form of MONAI's DiceCELoss.
        chances = logits.softmax(1)[:, 1:]
        overlap = 2 * (chances * masks).sum((1, 2, 3)) / (chances + masks).sum((1, 2, 3))
        return 1 - overlap.mean() + nn.functional.cross_entropy(logits, masks[:, 0].long())

    rows = (images := torch.randn(400, 1, 4, 4)), (images > 0).long()
    settings = {"loss": dice_and_cross_entropy, "metrics": ["dice"], "epsilon": 8, "rounds": 1}
    client = make_client(nn.Conv2d(1, 2, 1), *rows, held_out=rows, **settings)
    trained, *_ = client.fit([np.zeros((2, 1, 1, 1), "f4"), np.zeros(2, "f4")], {})
    assert client.evaluate(trained, {})[2]["dice"] > 0.9


def test_values_out_of_range_are_refused_and_not_clipped(evaluate):
    def percent(logits, labels):
        return 100 * labels

    with pytest.raises(Refusal, match="loss-out-of-bounds"):
        evaluate(patients(0), [percent])
    with pytest.raises(Refusal, match="not from 0 to 1"):
        evaluate(patients(0), [percent], evaluation_epsilon="exact")


def test_a_metric_that_does_not_fit_costs_nothing_and_evaluations_are_counted(
    evaluate, new_context
):
    def misfit(logits, labels):
        return logits[:, 5]

    settings = {"context": new_context(), "evaluations": 1}
    with pytest.raises(Refusal, match="made-up row: IndexError"):
        evaluate(patients(0), [misfit], **settings)
    assert evaluate(patients(0), ["auc"], **settings)[2]["auc"] > 0.6
    with pytest.raises(Refusal, match="had its 1 evaluations"):
        evaluate(patients(0), ["auc"], **settings)


@pytest.mark.parametrize("metrics", ["auc", ["f1"], [lambda x, y: 0], ["dice", dice]])
def test_a_metric_needs_a_name_of_its_own(metrics):
    with pytest.raises(SettingError, match="metrics"):
        PatientMetrics.of(metrics)


def test_an_auc_is_withheld_under_too_much_noise_or_from_one_bin():
    assert auc_of_cells([90, 10, 10, 90, 100])["auc"] == pytest.approx(0.9)
    assert auc_of_cells([90, 10, 10, 90, 900]) == auc_of_cells([99, 1, 90, 10, 0]) == {}
