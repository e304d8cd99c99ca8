import numpy as np
import pytest
import torch
from torch import nn

from flower_secure.clients.dp.clipping import Clipper, LoopClipper
from flower_secure.clients.dp.device import full_precision
from flower_secure.clients.dp.loss import RowLoss
from flower_secure.clients.dp.reading import read_table

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def mlp(outputs):
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, outputs))


def clipped_sum(method, model, features, labels, loss=None, patients=None, device="cpu"):
    clipper = method(model, RowLoss(loss), 1.0, torch.device(device))
    return clipper.clipped_sum(read_table(model, features, labels, patients)).cpu()


def naive_sum(model, features, labels, loss, patients):
    total = 0.0
    for patient in np.unique(patients):
        rows = torch.tensor(patients == patient)
        gradients = torch.autograd.grad(
            loss(model(features[rows]), labels[rows]), list(model.parameters())
        )
        gradient = torch.cat([part.flatten() for part in gradients])
        total += gradient / max(1, gradient.norm())
    return total.double()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", [Clipper, LoopClipper])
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


@pytest.mark.parametrize("patients", [None, np.arange(6000) // 2])
def test_no_rounding_of_a_norm_or_of_the_sum_passes_the_bound(patients):
    model = nn.Linear(50, 1)
    table = read_table(model, 9 + torch.rand(6000, 50), torch.ones(6000), patients)
    clipper = Clipper(model, RowLoss(lambda x, y: x), 0.3, torch.device("cpu"))
    whole, units = clipper.clipped_sum(table), torch.arange(len(table))
    assert whole.dtype == torch.float64
    for gone in range(20):
        moved = whole - clipper.clipped_sum(table.select(units[units != gone]))
        assert 0.2999 < moved.norm() <= 0.3


def test_a_factor_whose_squares_vanish_in_float64_cannot_hide_a_long_gradient():
    model, loss = nn.Linear(1, 1, bias=False).double(), RowLoss(lambda x, y: 1e-163 * x)
    table = read_table(model, np.array([[1e153]]), np.ones(1))
    assert 0 < Clipper(model, loss, 1e-12, torch.device("cpu")).clipped_sum(table) <= 1e-12


@pytest.mark.skipif(torch.__version__ < "2.9", reason="torch has no fp32_precision")
@pytest.mark.parametrize(
    ("device", "backend"),
    [("cpu", torch.backends.mkldnn.matmul), ("cuda", torch.backends.cuda.matmul)],
)
def test_reduced_precision_is_off_for_the_block_only(device, backend):
    before, backend.fp32_precision = backend.fp32_precision, "tf32"
    try:
        with full_precision(torch.device(device)):
            assert backend.fp32_precision == "ieee"
        assert backend.fp32_precision == "tf32"
    finally:
        backend.fp32_precision = before


def test_an_apps_autocast_does_not_reach_the_sum():
    data = mlp(1), torch.randn(30, 4), torch.ones(30)
    with torch.autocast("cpu"):
        total = clipped_sum(Clipper, *data)
    assert torch.equal(total, clipped_sum(Clipper, *data))


@pytest.mark.parametrize("method", [Clipper, LoopClipper])
def test_one_row_of_a_binary_column_moves_the_sum_by_at_most_the_bound(method):
    model, features, labels = nn.Linear(4, 1), torch.randn(64, 4), torch.rand(64, 1).round()
    features[-1] *= 1000
    labels[-1] = model(features[-1]) < 0
    loss = nn.BCEWithLogitsLoss()
    moved = clipped_sum(method, model, features, labels, loss) - clipped_sum(
        method, model, features[:-1], labels[:-1], loss
    )
    assert float(moved.norm()) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("method", [Clipper, LoopClipper])
def test_a_row_that_overflows_adds_nothing(method):
    model, features, labels = mlp(1), torch.randn(10, 4), torch.randn(10)
    nn.init.ones_(model[0].weight)
    features[0] = 3e38
    torch.testing.assert_close(
        clipped_sum(method, model, features, labels, nn.MSELoss()),
        clipped_sum(method, model, features[1:], labels[1:], nn.MSELoss()),
        atol=1e-5,
        rtol=0,
    )
    assert not clipped_sum(method, model, features[:1], labels[:1], nn.MSELoss()).any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", [Clipper, LoopClipper])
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
        assert 0.99 < total.norm() <= 1


@pytest.mark.parametrize("method", [Clipper, LoopClipper])
def test_a_nan_does_not_make_bceloss_raise(method):
    model, features, labels = mlp(1).append(nn.Sigmoid()), torch.randn(10, 4), torch.rand(10)
    nn.init.ones_(model[0].weight)
    features[0] = 3e38
    assert model(features[0]).isnan()
    torch.testing.assert_close(
        clipped_sum(method, model, features, labels, nn.BCELoss()),
        clipped_sum(method, model, features[1:], labels[1:], nn.BCELoss()),
        atol=1e-5,
        rtol=0,
    )
