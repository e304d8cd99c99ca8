import numpy as np
import pytest
import torch
from torch import nn

from flower_secure.clients.dp.clipping import Clipper, GhostClipper
from flower_secure.clients.dp.loss import RowLoss
from flower_secure.clients.dp.reading import read_table

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def mlp(outputs):
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, outputs))


def clipped_sum(method, model, features, labels, loss=None, patients=None, device="cpu"):
    clipper = method(model, RowLoss(loss), 1.0, torch.device(device))
    return clipper.clipped_sum(read_table(model, features, labels, patients)).cpu()


def naive_sum(model, features, labels, loss, patients):
    total = 0
    for patient in np.unique(patients):
        rows = torch.tensor(patients == patient)
        gradients = torch.autograd.grad(
            loss(model(features[rows]), labels[rows]), list(model.parameters())
        )
        gradient = torch.cat([part.flatten() for part in gradients])
        total += gradient / max(1, gradient.norm())
    return total


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", [GhostClipper, Clipper])
@pytest.mark.parametrize(
    ("outputs", "loss", "make_labels"),
    [
        (1, nn.BCEWithLogitsLoss(), lambda: torch.rand(30, 1).round()),
        (3, nn.BCEWithLogitsLoss(pos_weight=torch.rand(3)), lambda: torch.rand(30, 3).round()),
        (3, nn.CrossEntropyLoss(), lambda: torch.randint(3, (30,))),
        (2, nn.MSELoss(reduction="sum"), lambda: torch.randn(30, 2)),
    ],
)
def test_the_sum_equals_a_loop_over_rows(device, method, outputs, loss, make_labels):
    model, features, labels = mlp(outputs), 2 * torch.randn(30, 4), make_labels()
    torch.testing.assert_close(
        clipped_sum(method, model, features, labels, loss, device=device),
        naive_sum(model, features, labels, loss, np.arange(30)),
        atol=1e-4,
        rtol=1e-4,
    )


def test_the_sum_equals_a_loop_over_patients_across_pieces():
    model, features, labels = mlp(1), 9 * torch.randn(3000, 4) + 9, torch.rand(3000, 1).round()
    patients = np.random.default_rng(0).integers(40, size=3000)
    patients[::2] = 7
    torch.testing.assert_close(
        clipped_sum(Clipper, model, features, labels, patients=patients),
        naive_sum(model, features, labels, nn.BCEWithLogitsLoss(), patients),
        atol=1e-4,
        rtol=1e-4,
    )


def test_ghost_clipping_agrees_with_hooks_across_pieces():
    data = mlp(1), torch.randn(2500, 4), torch.rand(2500).round()
    torch.testing.assert_close(
        clipped_sum(GhostClipper, *data), clipped_sum(Clipper, *data), atol=1e-3, rtol=1e-4
    )


@pytest.mark.parametrize("method", [GhostClipper, Clipper])
def test_one_row_of_a_binary_column_moves_the_sum_by_at_most_the_bound(method):
    model, features, labels = nn.Linear(4, 1), torch.randn(64, 4), torch.rand(64, 1).round()
    features[-1] *= 1000
    labels[-1] = model(features[-1]) < 0
    loss = nn.BCEWithLogitsLoss()
    moved = clipped_sum(method, model, features, labels, loss) - clipped_sum(
        method, model, features[:-1], labels[:-1], loss
    )
    assert float(moved.norm()) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("method", [GhostClipper, Clipper])
def test_a_row_that_overflows_adds_nothing(method):
    model, features, labels = mlp(1), torch.randn(10, 4), torch.randn(10)
    nn.init.ones_(model[0].weight)
    features[0] = 3e38
    torch.testing.assert_close(
        clipped_sum(method, model, features, labels, nn.MSELoss()),
        clipped_sum(method, model, features[1:], labels[1:], nn.MSELoss()),
    )
    assert not clipped_sum(method, model, features[:1], labels[:1], nn.MSELoss()).any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", [GhostClipper, Clipper])
def test_weights_that_cancel_in_the_backward_pass_cannot_lift_a_row_above_the_bound(method, device):
    model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 3))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        model[0].weight[0, 0], model[0].bias[1] = 2.0**-80, 5
        model[2].weight[:, 0] = torch.tensor([1.0, 5.0, 3.0]) * 2.0**50
        model[2].bias[2] = -200
    for feature in np.linspace(0.1, 3, 30):
        total = clipped_sum(method, model, np.array([[1, feature]]), np.array([2]), device=device)
        assert 0.99 < total.norm() <= 1 + 1e-5


@pytest.mark.parametrize("method", [GhostClipper, Clipper])
def test_a_row_that_raises_can_add_nothing_and_spoils_no_other(method, caplog):
    model, features, labels = mlp(1).append(nn.Sigmoid()), torch.randn(10, 4), torch.rand(10)
    nn.init.ones_(model[0].weight)
    features[3] = 3e38
    clipper = method(model, RowLoss(nn.BCELoss()), 1.0, torch.device("cpu"))
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        clipper.clipped_sum(read_table(model, features, labels))

    clipper = method(model, RowLoss(nn.BCELoss()), 1.0, torch.device("cpu"))
    clipper.drops_failures = True
    with torch.no_grad():
        clipper.parameters["2.bias"] += 1
    total = clipper.clipped_sum(read_table(model, features, labels))
    with torch.no_grad():
        model[2].bias += 1
    others = torch.arange(10) != 3
    torch.testing.assert_close(
        total, clipped_sum(method, model, features[others], labels[others], nn.BCELoss())
    )
    assert caplog.text.count("add nothing") == 1
