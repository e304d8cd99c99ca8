import numpy as np
import pytest
import torch
from opacus.layers import DPLSTM
from opacus.validators import ModuleValidator
from torch import nn
from torch.nn import functional

from flower_secure.clients.dp.check import checked_clipper
from flower_secure.clients.dp.loss import RowLoss
from flower_secure.clients.dp.reading import read_table
from flower_secure.errors import Refusal, SettingError


class Apply(nn.Module):
    def __init__(self, function, inner=None):
        super().__init__()
        self.function, self.inner = function, inner

    def forward(self, rows):
        return self.function(rows) if self.inner is None else self.function(self.inner, rows)


class RunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(8))

    def forward(self, rows):
        self.seen = 0.9 * self.seen + 0.1 * rows.detach().mean(0)
        return rows


class FixedScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.tensor(2))

    def forward(self, rows):
        return rows * self.scale


def around(*layers):
    return nn.Sequential(nn.Linear(4, 8), *layers, nn.Linear(8, 1))


def as_sequence(*layers):
    return around(nn.Unflatten(1, (2, 4)), *layers, nn.Flatten())


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: around(nn.ReLU(inplace=True)),
        lambda: around(nn.Dropout(0.5), nn.LayerNorm(8)),
        lambda: around(Apply(functional.dropout)),
        lambda: around(nn.GroupNorm(1, 8), FixedScale()),
        lambda: around(nn.PReLU()).double(),
        lambda: around().append(nn.Flatten(0)),
        lambda: as_sequence(nn.Conv1d(2, 2, 3, padding=1)),
        lambda: as_sequence(Apply(lambda f, x: f(x)[0], DPLSTM(4, 4, batch_first=True))),
        lambda: as_sequence(nn.Linear(4, 4)),
        lambda: around(Apply(lambda f, x: f(f(x).tanh()), nn.Linear(8, 8))),
        lambda: around(Apply(lambda _, x: x, nn.Linear(8, 8))),
    ],
)
def test_a_sound_model_trains_by_opacuss_formulas(fit, table, make_model):
    model = make_model()
    rows = read_table(model, *table, np.arange(400) // 2)
    site = {"rows_at_once": None, "has_policy": True, "has_ledger": True}
    clipper = checked_clipper(model, RowLoss(None), rows, 1.0, torch.device("cpu"), **site)
    assert clipper.clipped_sum(rows).any()
    assert (clipper.name, clipper.left_out) == ("hooks", 0)
    assert all(np.isfinite(array).all() for array in fit(model)[0])


@pytest.mark.parametrize("layer", [nn.Dropout(), Apply(functional.dropout)])
def test_dropout_in_either_form_gets_full_masks(table, layer):
    rows = read_table(model := around(layer), *table)
    site = {"rows_at_once": None, "has_policy": False, "has_ledger": False}
    clipper = checked_clipper(model, RowLoss(None), rows, 1.0, torch.device("cpu"), **site)
    assert clipper.draws_full_masks


@pytest.mark.parametrize("padding", [None, 0])
def test_an_embedding_trains_on_indices(fit, padding):
    model = nn.Sequential(nn.Embedding(9, 2, padding), nn.Flatten(), nn.Linear(6, 1))
    codes = np.random.default_rng(0).integers(9, size=(400, 3), dtype=np.int32)
    assert all(np.isfinite(array).all() for array in fit(model, codes)[0])


@pytest.mark.parametrize(
    ("make_model", "message"),
    [
        (lambda: around(nn.BatchNorm1d(8)), r"'1' \(BatchNorm1d\).*use LayerNorm"),
        (lambda: around(nn.BatchNorm1d(8, affine=False)), r"'1' \(BatchNorm1d\).*use LayerNorm"),
        (lambda: ModuleValidator.fix(around(nn.BatchNorm1d(8))), r"'1' \(GroupNorm\).*constant"),
        (lambda: around(RunningMean()), r"'1' \(RunningMean\) writes to 'seen'"),
        (
            lambda: as_sequence(nn.InstanceNorm1d(2, track_running_stats=True)),
            r"'2' \(InstanceNorm1d\).*track_running_stats=False",
        ),
        (lambda: around(nn.Tanh(), Apply(lambda x: x - x.mean(0))), "'2' .* mixes rows"),
        (lambda: around(Apply(lambda x: x / x.detach().abs().max())), "'1' .* mixes rows"),
        (lambda: around(Apply(lambda x: x / len(x))), "'1' .* mixes rows"),
        (lambda: around(Apply(functional.dropout), nn.Softmax(0)), "'2' .* mixes rows"),
        (
            lambda: around(Apply(lambda f, x: f(x) @ f.weight, nn.Linear(8, 8))),
            r"'1.inner' \(Linear\) gets wrong per-row gradients",
        ),
        (lambda: around(nn.LSTM(8, 8)), "use opacus.layers.DPLSTM"),
        (lambda: around().append(Apply(torch.squeeze)), r"use squeeze\(-1\)"),
        (
            lambda: nn.Sequential(Apply(torch.Tensor.long), nn.Embedding(2, 2, max_norm=9)),
            "drop max_norm",
        ),
        (lambda: nn.Linear(5, 1), "On made-up rows: RuntimeError"),
    ],
)
def test_an_unsound_model_is_refused_by_name_at_no_cost(fit, new_context, make_model, message):
    context = new_context()
    with pytest.raises(Refusal, match=f"unsafe-model: .*{message}"):
        fit(make_model(), context=context)
    assert not any(context.state.values())


def test_zero_weights_from_the_coordinator_do_not_hide_a_fault(make_client):
    client = make_client(around(Apply(lambda x: x - x.mean(0))))
    with pytest.raises(Refusal, match="mixes rows"):
        client.fit([np.zeros_like(array) for array in client.get_parameters({})], {})


def partial_likelihood(outputs, labels):
    return outputs.logsumexp(0) - outputs


def balanced(outputs, labels):
    return (outputs - labels) ** 2 / (1 + labels.sum())


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (partial_likelihood, "partial_likelihood mixes rows"),
        (balanced, "balanced mixes rows"),
        (functional.mse_loss, "mse_loss must give a value for each row"),
        (nn.CrossEntropyLoss(), "CrossEntropyLoss is constant for one output"),
    ],
)
def test_an_unsound_loss_is_refused_by_name(fit, loss, message):
    with pytest.raises(Refusal, match=f"unsafe-loss: the loss {message}"):
        fit(nn.Linear(4, 1), loss=loss)


@pytest.mark.parametrize("model", [nn.Linear(4, 1).half(), nn.Linear(4, 1).requires_grad_(False)])
def test_a_model_needs_trainable_weights_of_full_precision(make_client, model):
    with pytest.raises(SettingError, match="float32 or float64"):
        make_client(model)
