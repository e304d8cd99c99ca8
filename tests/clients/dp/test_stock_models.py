"""Models as people write them, or take them from a library."""

import copy
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from flower_secure.clients import trainable_part
from flower_secure.clients.dp.check import checked_clipper
from flower_secure.clients.dp.loss import RowLoss
from flower_secure.clients.dp.model import call, main_output, map_inputs
from flower_secure.clients.dp.reading import read_table
from flower_secure.clients.dp.step import OptimizerDescent
from flower_secure.errors import Refusal, SettingError

ROWS, BOUND = 12, 0.05
LABELS, PATIENTS = torch.arange(ROWS) % 2, torch.tensor([0, 0, 0, 1, 2, 2, 3, 4, 5, 5, 6, 7])
Linear, rows = nn.Linear, partial(torch.randn, ROWS)


class Net(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, *inputs, **named):
        return self.function(self, *inputs, **named)


@dataclass
class Output:
    hidden: torch.Tensor
    logits: torch.Tensor


def residual(net, given):
    hidden = net.a(given)
    hidden += given
    return net.b(hidden.relu_())


def with_positions(net, tokens):
    return (net.words(tokens) + net.places(torch.arange(3)[None])).mean(1)


def padded(mode):
    convolution = nn.Conv2d(1, 2, 3, padding=1, padding_mode=mode)
    return nn.Sequential(convolution, nn.Flatten(), Linear(32, 2)), rows(1, 4, 4)


def half_base():
    base = Linear(4, 4).bfloat16().requires_grad_(False)
    return Net(lambda n, x: n.b(n.a(x.bfloat16()).float()), a=base, b=Linear(4, 2)), rows(4)


def bert(with_lora):
    from peft import LoraConfig, get_peft_model
    from transformers import BertConfig, BertForSequenceClassification

    shape = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    calm = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = BertConfig(vocab_size=30, intermediate_size=16, initializer_range=0.3, **shape, **calm)
    model = BertForSequenceClassification(config)
    if with_lora:
        model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))
    mask = (torch.arange(6) < 2 + torch.arange(ROWS)[:, None] % 5).long()
    return model, {"input_ids": torch.randint(1, 30, (ROWS, 6)), "attention_mask": mask}


def resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic")
    model = ResNetForImageClassification(config)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.requires_grad_(False)
    return model, rows(3, 16, 16)


MODELS = {
    "frozen BatchNorm": lambda: (
        nn.Sequential(nn.BatchNorm1d(4).requires_grad_(False), Linear(4, 2)),
        rows(4),
    ),
    "in-place residual": lambda: (Net(residual, a=Linear(4, 4), b=Linear(4, 2)), rows(4)),
    "positions": lambda: (
        Net(with_positions, words=nn.Embedding(9, 2), places=nn.Embedding(3, 2)),
        torch.randint(9, (ROWS, 3)),
    ),
    "two inputs": lambda: (Net(lambda n, x, y: n.a(x * y), a=Linear(4, 2)), (rows(4), rows(4))),
    "dict input": lambda: (Net(lambda n, ids: n.a(ids), a=Linear(4, 2)), {"ids": rows(4)}),
    "tuple output": lambda: (Net(lambda n, x: (n.a(x), x), a=Linear(4, 2)), rows(4)),
    "dict output": lambda: (Net(lambda n, x: {"x": x, "logits": n.a(x)}, a=Linear(4, 2)), rows(4)),
    "dataclass output": lambda: (Net(lambda n, x: Output(x, n.a(x)), a=Linear(4, 2)), rows(4)),
    **{mode: partial(padded, mode) for mode in ("reflect", "replicate", "circular")},
    "bfloat16 base": half_base,
}
FROM_LIBRARIES = {"BERT": partial(bert, False), "LoRA": partial(bert, True), "ResNet": resnet}


def clipper_of(model, table):
    site = {"rows_at_once": None, "has_policy": False, "has_ledger": False}
    return checked_clipper(model, RowLoss(None), table, BOUND, torch.device("cpu"), **site)


def plainly_clipped(model, features, patients):
    model, total = copy.deepcopy(model).eval(), 0
    trained = [each for each in model.parameters() if each.requires_grad]
    for patient in patients.unique():
        own = patients == patient
        outputs = main_output(call(model, map_inputs(lambda each, own=own: each[own], features)))
        gradients = torch.autograd.grad(functional.cross_entropy(outputs, LABELS[own]), trained)
        gradient = torch.cat([each.flatten() for each in gradients])
        total += gradient * min(1, BOUND / gradient.norm())
    return total


@pytest.mark.parametrize("patients", [None, PATIENTS], ids=["rows", "patients"])
@pytest.mark.parametrize(
    "make",
    [
        *(pytest.param(make, id=name) for name, make in MODELS.items()),
        *(pytest.param(m, id=name, marks=pytest.mark.slow) for name, m in FROM_LIBRARIES.items()),
    ],
)
def test_the_clipped_sum_is_autograds_and_bounds_each_patient(make, patients, fit):
    model, features = make()
    table = read_table(model, features, LABELS, patients)
    clipper = clipper_of(model, table)
    total = clipper.clipped_sum(table)
    expected = plainly_clipped(
        model, features, torch.arange(ROWS) if patients is None else patients
    )
    assert clipper.name != "loop"
    assert (total - expected).norm() < 1e-3 * BOUND < expected.norm() / 100
    for gone in range(len(table)):
        others = table.select(torch.tensor([at for at in range(len(table)) if at != gone]))
        assert (total - clipper.clipped_sum(others)).norm() <= BOUND * 1.0001

    before = copy.deepcopy(model.state_dict())
    fit(model, features, LABELS, patients=patients)
    after = model.state_dict(keep_vars=True)
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert moved == {name for name, entry in after.items() if entry.requires_grad}


def test_an_output_with_no_logits_gets_advice_that_fits(fit):
    model = Net(lambda n, x: {"states": n.a(x), "pooled": x}, a=Linear(4, 2))
    with pytest.raises(Refusal, match="none is named 'logits'") as refusal:
        fit(model, rows(4), LABELS)
    assert "squeeze" not in str(refusal.value)


class Counting(TensorDataset):
    read = 0

    def __getitem__(self, place):
        self.read += 1
        return super().__getitem__(place)


def test_a_dataset_is_read_in_bounded_pieces_and_gives_the_tables_sum():
    features, sizes = torch.randn(200, 4), []
    model = Net(lambda n, x: sizes.append(len(x)) or n.a(x), a=Linear(4, 2))
    labels, patients, dataset = torch.arange(200) % 2, torch.arange(200) % 100, None
    stored = read_table(model, dataset := Counting(features, labels), None, patients)
    assert dataset.read < 20
    clipper = clipper_of(model, stored)
    expected = clipper.clipped_sum(read_table(model, features, labels, patients))
    clipper.rows_at_once, sizes[:] = 10, []
    torch.testing.assert_close(clipper.clipped_sum(stored), expected, atol=1e-5, rtol=0)
    assert (sum(sizes), max(sizes)) == (200, 10)


def test_an_optimiser_and_its_schedule_see_noise_and_last_across_rounds(make_client, new_context):
    context, seen = new_context(), []

    class Watched(torch.optim.Adam):
        def step(self):
            weight = self.param_groups[0]["params"][0]
            done = int(self.state[weight].get("step", 0))
            seen.append((done, self.param_groups[0]["lr"], float(weight.grad[0, 3])))
            super().step()

    halving = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    settings = {"optimizer": partial(Watched, lr=1.0), "lr_scheduler": halving, "context": context}
    features = np.c_[np.ones((400, 3)), np.zeros(400)]
    for _ in range(2):
        client = make_client(Linear(4, 1), features, steps_per_round=2, **settings)
        client.fit(client.get_parameters({}), {})
    assert [each[:2] for each in seen] == [(0, 1), (1, 0.5), (2, 0.25), (3, 0.125)]
    assert all(each[2] for each in seen)  # That column's true gradient is zero.


@pytest.mark.parametrize("kind", [torch.optim.Adagrad, torch.optim.Adam])
def test_two_rounds_descend_as_one_of_their_steps_does(new_context, kind):
    schedules, gradients = torch.optim.lr_scheduler, torch.randn(4, 5)

    def chained(optimizer):
        return schedules.ChainedScheduler([schedules.ExponentialLR(optimizer, 0.7)])

    def descend(*rounds):
        context, weights, done = new_context(), [nn.Parameter(torch.zeros(5))], 0
        for steps in rounds:
            descent = OptimizerDescent(weights, 0.1, kind, chained, context)
            descent.require_unused()
            descent.resume(done)
            for gradient in gradients[done : (done := done + steps)]:
                descent.step(gradient, 1)
            descent.keep()
        return weights[0]

    torch.testing.assert_close(descend(2, 2), descend(4))


def test_an_optimiser_brings_no_gradient_from_outside(fit):
    model = nn.Sequential(Linear(4, 3), Linear(3, 1))
    model(rows(4)).sum().backward()
    frozen = model[0].requires_grad_(False).weight.clone()
    sent, _, _ = fit(model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1))
    np.testing.assert_array_equal(sent[0], frozen)

    warmed = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model(rows(4)).sum().backward()
    warmed.step()
    with pytest.raises(SettingError, match="has taken no step"):
        fit(model, optimizer=warmed)


class Listed(torch.utils.data.Dataset):
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, at):
        if isinstance(self.items[at], Exception):
            raise self.items[at]
        return self.items[at]


@pytest.mark.parametrize(
    "odd", [{}, {"mask": torch.ones(4, dtype=torch.long)}], ids=["key", "type"]
)
def test_one_odd_item_of_a_dataset_does_not_change_the_others(odd):
    def forward(net, x, mask=None):
        return net.a(x if mask is None else x * mask if mask.dtype == torch.bool else -x)

    model, kept = Net(forward, a=Linear(4, 2)), torch.tensor([True, False, False, False])
    items = [{"x": torch.ones(4), "mask": kept, "labels": 1}] * 40
    stored = read_table(model, Listed([*items, {"x": torch.ones(4), "labels": 0, **odd}]))
    clipper = clipper_of(model, stored)
    without = clipper.clipped_sum(stored.select(torch.arange(40)))
    moved = clipper.clipped_sum(stored.select(torch.arange(41).flip(0))) - without
    assert moved.norm() < 1e-6 < without.norm()


def test_a_datasets_late_labels_are_checked_too(fit, make_client):
    labels = torch.cat([torch.ones(20), torch.full((380,), 2.0)])
    late = TensorDataset(torch.randn(400, 4), labels)
    with pytest.raises(Refusal, match="labels must be between 0 and 1"):
        fit(Linear(4, 1), late, None)
    client = make_client(Linear(4, 1), held_out=late, evaluation_epsilon="exact")
    with pytest.raises(Refusal, match="labels must be between 0 and 1"):
        client.evaluate(client.get_parameters({}), {})


def test_an_optimiser_that_would_see_the_rows_again_is_refused(fit):
    with pytest.raises(SettingError, match="must not see the rows again"):
        fit(Linear(4, 1), optimizer=torch.optim.LBFGS)


def test_only_trainable_weights_travel_and_another_frozen_part_is_refused(make_client):
    model = nn.Sequential(Linear(4, 999).requires_grad_(False), Linear(999, 1))
    first = list(trainable_part(model).values())
    sent, _, _ = make_client(model, trainable_only=True).fit(first, {})
    assert sum(each.size for each in sent) == 1000 + 32
    model[0].bias[7] += 1e-3
    with pytest.raises(Refusal, match="frozen weights are not the coordinator's"):
        make_client(model, trainable_only=True).fit(first, {})
