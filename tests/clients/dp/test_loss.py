"""For every loss in torch.nn, DPClient has torch's value and gradient, or refuses with the fix."""

import inspect
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from flower_secure.errors import Refusal

ROWS = 12
WEIGHT = torch.tensor([0.2, 1.0, 3.0])


def real(*shape):
    return torch.randn(ROWS, *shape)


def bits(*shape):
    return (real(*shape) > 0).float()


def signs(*shape):
    return 2 * bits(*shape) - 1


def counts(*shape):
    return (3 * real(*shape).abs()).round()


def soft(*shape):
    return real(*shape).softmax(1)


def log_soft(*shape):
    return real(*shape).log_softmax(1)


def classes(*shape):
    return torch.randint(3, (ROWS, *shape[1:]))


def some_unknown(*shape):
    return classes(*shape).where(real(*shape[1:]) < 0.5, -100)


def class_lists(*shape):
    return torch.tensor([[2, 0, -1], [1, -1, -1], [0, 1, -1]]).repeat(ROWS // 3, 1)


BY_CLASS = [{}, {"weight": WEIGHT}, {"ignore_index": 1}, {"weight": WEIGHT, "ignore_index": 0}]
SMOOTHED = [{"label_smoothing": 0.2}, {"label_smoothing": 0.2, "weight": WEIGHT}]
FLAT, IMAGES = [(3,)], [(3,), (3, 2, 4)]
ANY = [(), (1,), *IMAGES]
# The loss, its arguments, the shapes of a row's outputs, and its labels.
TABLE = [
    ("BCELoss", [{}], ANY, bits),
    ("BCELoss", [{"weight": WEIGHT}], FLAT, soft),
    ("BCEWithLogitsLoss", [{}, {"pos_weight": torch.tensor(4.0)}], ANY, bits),
    ("BCEWithLogitsLoss", [{"weight": WEIGHT, "pos_weight": WEIGHT}], FLAT, soft),
    ("CrossEntropyLoss", BY_CLASS + SMOOTHED, IMAGES, classes),
    ("CrossEntropyLoss", [{}, *SMOOTHED], IMAGES, some_unknown),
    ("CrossEntropyLoss", [{}, {"weight": WEIGHT}, *SMOOTHED], IMAGES, soft),
    ("HingeEmbeddingLoss", [{"margin": 0.5}], ANY, signs),
    ("HuberLoss", [{"delta": 0.3}], ANY, real),
    ("KLDivLoss", [{}], IMAGES, soft),
    ("KLDivLoss", [{"log_target": True}], IMAGES, log_soft),
    ("L1Loss", [{}], ANY, real),
    ("MSELoss", [{}], ANY, counts),
    ("MultiLabelMarginLoss", [{}], FLAT, class_lists),
    ("MultiLabelSoftMarginLoss", [{}, {"weight": WEIGHT}], FLAT, bits),
    ("MultiMarginLoss", [{}, {"p": 2, "margin": 0.5, "weight": WEIGHT}], FLAT, classes),
    ("NLLLoss", BY_CLASS, IMAGES, classes),
    ("NLLLoss2d", [{"weight": WEIGHT}], [(3, 2, 4)], classes),
    ("PoissonNLLLoss", [{}, {"full": True}, {"log_input": False}], FLAT, counts),
    ("SmoothL1Loss", [{"beta": 0.3}], ANY, real),
    ("SoftMarginLoss", [{}], ANY, signs),
]
REFUSED = {
    "AdaptiveLogSoftmaxWithLoss": ((4, 3, [1]), "weights of its own"),
    "LinearCrossEntropyLoss": ((4, 3), "weights of its own"),
    "CTCLoss": ((), "takes more than"),
    "CosineEmbeddingLoss": ((), "takes more than"),
    "GaussianNLLLoss": ((), "takes more than"),
    "MarginRankingLoss": ((), "takes more than"),
    "TripletMarginLoss": ((), "takes more than"),
    "TripletMarginWithDistanceLoss": ((), "takes more than"),
}
IN_TORCH = {name for name, kind in inspect.getmembers(nn, inspect.isclass) if "Loss" in name}

pytestmark = pytest.mark.filterwarnings("ignore:.*(batchmean|NLLLoss2d)")


def network(*shape):
    layout = nn.Unflatten(1, shape) if shape else nn.Flatten(0)
    return nn.Sequential(nn.Linear(4, int(np.prod(shape))), nn.Sigmoid(), layout)


@pytest.fixture
def ours(make_client, noiseless):
    """Give the value and the gradient, the latter from a step without noise or clipping."""

    def run(model, features, labels, loss):
        settings = {"rounds": 1, "steps_per_round": 1, "sample_rate": 1.0, "learning_rate": 1.0}
        settings |= {"clipping_norm": 1e6, "public_size": ROWS, "held_out": (features, labels)}
        client = make_client(
            model, features, labels, loss=loss, evaluation_epsilon="exact", **settings
        )
        start = client.get_parameters({})
        value, rows, _ = client.evaluate(start, {})
        assert rows == ROWS
        return value, start[0] - client.fit(start, {})[0][0]

    return run


def torchs(model, features, labels, loss):
    value = loss(model(features), labels).mean()
    if loss.reduction == "sum":
        value = value / ROWS
    return value.item(), torch.autograd.grad(value, model[0].weight)[0].numpy()


def mean_label_weight(loss, labels):
    """What torch's mean divides by, which training may not read, over its public stand-in."""
    by_class = isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) and labels.dtype == torch.long
    if not by_class or loss.reduction != "mean":
        return 1
    weights = torch.ones(3) if loss.weight is None else loss.weight
    mean = weights[labels[labels != loss.ignore_index]].sum() / labels.numel()
    return float(mean * (1 / weights[torch.arange(3) != loss.ignore_index]).mean())


def test_the_tables_have_every_loss_of_torch():
    assert IN_TORCH - {row[0] for row in TABLE} - set(REFUSED) == set()


@pytest.mark.parametrize(
    ("name", "arguments", "shape", "make_labels"),
    [
        (name, arguments, shape, make_labels)
        for name, choices, shapes, make_labels in TABLE
        for arguments in choices
        for shape in shapes
        if name in IN_TORCH
    ],
)
def test_training_and_evaluation_agree_with_torch(ours, name, arguments, shape, make_labels):
    features, labels = real(4), make_labels(*shape)
    # Whole labels mean the same in either type.
    other = labels.double() if labels.dtype == torch.long else labels.long()
    types = [labels, other if torch.equal(other.to(labels), labels) else labels.double()]
    for turn, reduction in enumerate(["mean", "sum", "none"] + ["batchmean"] * ("KL" in name)):
        model, loss = network(*shape), getattr(nn, name)(**arguments, reduction=reduction)
        value, gradient = torchs(model, features, labels, loss)
        our_value, our_gradient = ours(model, features, types[turn % 2], loss)
        assert our_value == pytest.approx(value, rel=1e-4, abs=1e-6)
        expected = gradient * mean_label_weight(loss, labels)
        np.testing.assert_allclose(our_gradient, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("scale", [1e-3, 1.0, 50.0])
def test_weights_that_balance_the_classes_give_torchs_gradient_at_any_scale(ours, scale):
    model, features, labels = network(3), real(4), torch.tensor([0] * 9 + [1, 1, 2])
    loss = nn.CrossEntropyLoss(scale / labels.bincount())
    expected = torchs(model, features, labels, loss)[1]
    np.testing.assert_allclose(ours(model, features, labels, loss)[1], expected, atol=1e-6)


class Dice(nn.Module):
    """Like MONAI's DiceCELoss, it gives one value for a batch, whatever its `reduction`."""

    reduction = "mean"

    def __init__(self, axes):
        super().__init__()
        self.axes = axes

    def forward(self, outputs, labels):
        return (
            1 - 2 * (outputs * labels).sum(self.axes) / (outputs**2 + labels).sum(self.axes)
        ).mean()


def test_a_segmentation_loss_that_gives_only_a_mean_is_called_on_each_row(ours):
    data = network(1, 2, 4), real(4), bits(1, 2, 4), Dice((2, 3))
    (value, gradient), (our_value, our_gradient) = torchs(*data), ours(*data)
    assert our_value == pytest.approx(value, rel=1e-4)
    np.testing.assert_allclose(our_gradient, gradient, atol=1e-6)


def test_one_that_pools_the_rows_is_refused_with_advice_that_works(fit):
    data, loss = (network(1, 2, 4), real(4), bits(1, 2, 4)), Dice((0, 2, 3))
    with pytest.raises(Refusal, match="must give a value for each row") as refusal:
        fit(*data, loss=loss)
    assert "lambda x, y: torch.stack([*map(loss, x.split(1), y.split(1))])" in str(refusal.value)
    fit(*data, loss=lambda x, y: torch.stack([*map(loss, x.split(1), y.split(1))]))


@pytest.mark.parametrize("name", sorted(REFUSED.keys() & IN_TORCH))
def test_a_loss_that_needs_more_than_outputs_and_labels_is_refused(make_client, name):
    arguments, reason = REFUSED[name]
    with pytest.raises(Refusal, match=f"unsafe-loss: the loss {name} .*{reason}"):
        make_client(network(3), loss=getattr(nn, name)(*arguments))


@pytest.mark.parametrize(
    ("shape", "make_labels", "loss"),
    [
        ((1,), bits, nn.BCEWithLogitsLoss()),
        ((1, 2, 4), bits, nn.BCEWithLogitsLoss()),
        ((3,), classes, nn.CrossEntropyLoss()),
        ((3, 2, 4), classes, nn.CrossEntropyLoss()),
        ((3,), some_unknown, nn.CrossEntropyLoss()),
        ((3,), soft, nn.CrossEntropyLoss()),
        ((3,), lambda _: torch.eye(3)[classes()], nn.CrossEntropyLoss()),
    ],
)
def test_the_default_follows_from_the_shapes(ours, shape, make_labels, loss):
    model, features, labels = network(*shape), real(4), make_labels(*shape)
    value, gradient = torchs(model, features, labels, loss)
    our_value, our_gradient = ours(model, features, labels, None)
    assert our_value == pytest.approx(value, rel=1e-4)
    np.testing.assert_allclose(our_gradient, gradient * mean_label_weight(loss, labels), atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "make_labels", "loss", "message"),
    [
        ((3,), partial(bits, 3), None, "BCEWithLogitsLoss.. for multi-label"),
        ((3,), partial(real, 3), None, "MSELoss.. for measurements"),
        ((3,), lambda: classes() / 2, None, "whole numbers"),
        ((1,), counts, None, "between 0 and 1"),
        ((3, 2), partial(real, 2, 3), nn.MSELoss(), "permute"),
        ((3, 2), partial(soft, 2, 3), nn.CrossEntropyLoss(), "permute"),
        ((3, 2, 4), partial(classes, 3, 4, 2), nn.CrossEntropyLoss(), "permute"),
        ((ROWS,), real, nn.MSELoss(), "permute"),
        ((3,), partial(bits, 3), nn.NLLLoss(), r"shape \(\), not \(3,\)"),
        ((3,), partial(bits, 3), nn.MultiMarginLoss(), r"shape \(\), not \(3,\)"),
        ((3,), lambda: classes() + 3, nn.MultiMarginLoss(), "from 0 to 2"),
        ((3,), lambda: class_lists() + 1, nn.MultiLabelMarginLoss(), "from -1 to 2"),
        ((3,), partial(log_soft, 3), nn.KLDivLoss(), "log_target=True"),
        ((1, 2, 4), partial(bits, 2, 4), nn.CrossEntropyLoss(), "constant for one output"),
    ],
)
@pytest.mark.parametrize("call", ["fit", "evaluate"])
def test_labels_that_would_be_misread_are_refused(
    make_client, call, shape, make_labels, loss, message
):
    rows = tuple(torch.cat([each] * 10) for each in (real(4), make_labels()))
    client = make_client(network(*shape), *rows, loss=loss, held_out=rows)
    with pytest.raises(Refusal, match=message):
        getattr(client, call)(client.get_parameters({}), {})


def test_held_out_rows_that_are_all_ignored_have_no_weight(make_client):
    client = make_client(
        network(3), held_out=(real(4), torch.full((ROWS,), -100)), evaluation_epsilon="exact"
    )
    assert client.evaluate(client.get_parameters({}), {}) == (0.0, 0, {})
