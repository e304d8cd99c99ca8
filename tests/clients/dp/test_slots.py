"""At a site with a policy, one patient changes no other's gradient. All rows are generated."""

import zlib

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.utils.data import TensorDataset

from flower_secure.clients.dp.check import checked_clipper
from flower_secure.clients.dp.clipping import Slots
from flower_secure.clients.dp.loss import RowLoss
from flower_secure.clients.dp.model import map_inputs, tensors_in
from flower_secure.clients.dp.reading import read_table
from flower_secure.sums.rules import SiteRules
from flower_secure.training.networks import HeadModule
from tests.clients.dp.test_stock_models import MODELS, Net
from tests.engine import offering

CPU = torch.device("cpu")


@pytest.fixture
def same_slots(monkeypatch):
    """Give a row the same slot in every run, as the proof's coupling of two neighbours does."""

    def draw(slots, batch):
        rows = tensors_in(batch.features)[0].flatten(1).numpy()
        return torch.tensor([zlib.crc32(row.tobytes()) % slots.width for row in rows])

    monkeypatch.setattr(Slots, "draw", draw)


def clipper_of(model, table, loss=None, has_policy=True, width=None):
    site = {"has_policy": has_policy, "has_ledger": True}
    return checked_clipper(model, RowLoss(loss), table, 1.0, CPU, rows_at_once=width, **site)


def moved(model, table, gone=(0,), **settings):
    """Give the most that one of the units moves the sum, in bounds."""
    clipper, units = clipper_of(model, table, **settings), torch.arange(len(table))
    whole = clipper.clipped_sum(table)
    return max(
        (whole - clipper.clipped_sum(table.select(units[units != at]))).norm() for at in gone
    )


def cancelling_mlp(rng):
    model = nn.Sequential(nn.Linear(12, 30), nn.ReLU(), nn.Linear(30, 2))
    half, order = torch.randn(15) * 1e9, torch.randperm(30)
    model[0].weight[:], model[0].bias[:] = model[0].weight[:15].repeat(2, 1)[order], 5
    model[2].weight[:], model[2].bias[:] = 0, 0
    model[2].weight[0] = torch.cat([half, -half])[order]
    return model, 0.7 * rng.normal(size=(4000, 12)), rng.random(4000) < 0.2, np.arange(4000)


def cancelling_logistic(rng):
    """A category's centred indicators add up to zero, so one huge weight on all of them cancels."""
    model, order = nn.Linear(13, 3), rng.permutation(13)
    features = np.c_[rng.normal(size=(4000, 8)), np.eye(5)[rng.integers(5, size=4000)] - 0.2]
    model.weight[:], model.bias[:] = 0, 0
    model.weight[0, torch.tensor(order >= 8)] = rng.uniform(1, 2) * 1e10
    return model, 0.7 * features[:, order], rng.random(4000) < 0.2, np.arange(4000)


def cancelling_head(rng):
    """The head looks only along the direction that the model has just taken out."""
    model, direction = HeadModule(768, 1), nn.functional.normalize(torch.randn(1, 768))
    model.centre.weight[:], model.head.weight[:] = (
        direction,
        nn.functional.pad(1e12 * direction, (0, 1)),
    )
    model.begin_round()
    features = nn.functional.normalize(torch.randn(3000, 768).abs())
    return model, features, rng.integers(2, size=3000), rng.integers(1500, size=3000)


@pytest.mark.parametrize("make", [cancelling_mlp, cancelling_logistic, cancelling_head])
def test_weights_that_magnify_rounding_move_the_sum_by_at_most_the_bound(same_slots, make):
    rng = np.random.default_rng(0)
    for _ in range(8 if make is cancelling_logistic else 3):
        with torch.no_grad():
            model, *data = make(rng)
        assert moved(model, read_table(model, *data), gone=(0, 1)) <= 1


class Chaotic(nn.Module):
    """Does on any processor what rounding does on some: the shape and the place decide a sign."""

    def forward(self, rows):
        signs = (torch.arange(len(rows)) + len(rows)) % 3 - 1
        # The check's made-up rows are below 9, and would show the trick.
        return rows * torch.where(rows[:, 0] > 9, signs, 1)[:, None]


def raising_on_label_7(outputs, labels):
    if (labels == 7).any():
        raise ValueError
    return outputs


@pytest.mark.parametrize(
    "patients",
    [None, np.arange(300) // 4, np.arange(300) ** 2 // 400],
    ids=["rows", "fours", "mixed"],
)
@pytest.mark.parametrize("form", ["array", "tuple", "dict", "dataset"])
def test_a_row_whose_place_decides_its_gradient_is_not_moved_by_another(same_slots, form, patients):
    layers = {"chaos": Chaotic(), "a": nn.Linear(4, 1)}
    model = Net(lambda n, x, y=0: n.a(n.chaos(x + y)), **layers)
    x, y, labels = 10 + torch.rand(300, 4), torch.rand(300, 4), torch.zeros(300)
    labels[[50, 200]] = 7
    features = {"array": x, "tuple": (x, y), "dict": {"x": x, "y": y}, "dataset": TensorDataset(x)}
    table = read_table(model, features[form], labels, patients)
    gone = (0, 7, 16, 50)
    assert 0.1 < moved(model, table, gone, loss=raising_on_label_7, width=8) <= 1


def test_without_slots_that_model_passes_the_bound(same_slots):
    model = nn.Sequential(Chaotic(), nn.Linear(4, 1))
    features = (
        10 + torch.rand(300, 4) * torch.tensor([1, 99, 0, 0]) * (torch.arange(300) % 3)[:, None]
    )
    table, settings = read_table(model, features, torch.zeros(300)), {"loss": lambda x, y: x}
    assert moved(model, table, (0, 150), **settings) <= 1
    assert moved(model, table, (0, 150), has_policy=False, **settings) > 10


def test_rows_keep_their_slots_when_a_piece_that_raises_is_halved():
    places = {}

    def loss(outputs, labels):
        for slot, label in enumerate(labels.flatten().tolist()):
            places.setdefault(label, set()).add(slot)
        return raising_on_label_7(outputs, labels)

    table = read_table(model := nn.Linear(4, 1), torch.ones(30, 4), torch.arange(2, 32))
    clipper = clipper_of(model, table, loss, width=8)
    clipper.clipped_sum(table)
    assert clipper.left_out == 1
    assert {len(places[label]) for label in range(2, 32)} == {1}


def over_a_sequence():
    layers = nn.Unflatten(1, (2, 50)), nn.Linear(50, 37), nn.GELU(), nn.LayerNorm(37), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(74, 2)), torch.randn(12, 100)


def tied_to_a_table():
    net = Net(lambda n, x: n.words(x).mean(1) @ n.words.weight[:2].T, words=nn.Embedding(99, 5))
    return net, torch.randint(99, (12, 3))


@pytest.mark.parametrize("patients", [None, np.arange(60) ** 2 // 99], ids=["rows", "patients"])
@pytest.mark.parametrize(
    "make",
    [over_a_sequence, tied_to_a_table, *map(MODELS.get, ["positions", "reflect", "bfloat16 base"])],
)
def test_the_sum_is_that_of_each_patient_alone_to_the_last_bits_of_float64(
    same_slots, make, patients
):
    model, features = (
        make()[0],
        map_inputs(lambda *parts: torch.cat(parts), *(make()[1] for _ in range(5))),
    )
    table = read_table(model, features, np.arange(60) % 2, patients)
    clipper = clipper_of(model, table, width=7)
    assert clipper.name == ("loop" if make is tied_to_a_table else "hooks")
    total = clipper.clipped_sum(table)
    alone = sum(clipper.clipped_sum(table.select([at])) for at in range(len(table)))
    assert (total - alone).norm() < 1e-12
    plain = clipper_of(model, table, has_policy=False).clipped_sum(table)
    assert (total - plain).norm() < 1e-2 * plain.norm()


@pytest.mark.parametrize(("pin", "shapes"), [(None, {400}), ("a policy's", {16})])
def test_only_a_site_with_a_policy_trains_in_slots(fit, pin, shapes):
    seen = []
    model = Net(lambda n, x: seen.append(len(x)) or n.a(x), a=nn.Linear(4, 1))
    settings = {"sample_rate": 1.0, "physical_batch_size": 16 if pin else None}
    with offering(None, SiteRules(pin=pin)):
        fit(model, patients=np.arange(400), **settings)
    # The check's made-up batches have at most seven rows.
    assert {rows for rows in seen if rows > 7} == shapes
    assert not pin or seen.count(16) > 5 * 400 / 16 + 5


def test_slots_are_fresh_uniform_and_independent():
    table = read_table(model := nn.Linear(4, 1), np.ones((8, 4)), np.ones(8))
    slots = clipper_of(model, table, width=8).slots
    draws = np.array([slots.draw(table).numpy() for _ in range(2000)])
    seeded = [(torch.manual_seed(0), np.random.seed(0), slots.draw(table))[2] for _ in range(2)]
    assert not torch.equal(*seeded)
    # A shuffle would leave out the pairs in which two rows share a slot.
    pairs = np.bincount(8 * draws[:, 0] + draws[:, 1], minlength=64)
    assert stats.chisquare(pairs).pvalue > 0.001


def test_the_shape_and_the_filler_of_a_pass_follow_from_no_patient():
    passes = []
    model = Net(lambda n, x: passes.append(x) or n.a(x), a=nn.Linear(4, 1))

    def seen(rows):
        table = read_table(model, 9 + torch.rand(rows, 4), torch.ones(rows))
        clipper = clipper_of(model, table)
        passes.clear()
        clipper.clipped_sum(table)
        every = torch.cat(passes)
        assert (every[:, 0] >= 9).sum() == rows
        return {len(each) for each in passes}, every[every[:, 0] < 9].unique(dim=0).tolist()

    widths, fillers = seen(0)
    assert len(widths) == len(fillers) == 1
    assert seen(1) == seen(9000) == (widths, fillers)


def test_each_row_in_a_slot_gets_a_dropout_mask_of_its_own():
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(400, 1, bias=False))
    table = read_table(model, torch.ones(40, 400) / 99, torch.ones(40))
    kept = clipper_of(model, table, lambda x, y: x, width=4).clipped_sum(table) * 99 / 2
    assert (kept.mean(), kept.var()) == (pytest.approx(20, abs=1), pytest.approx(10, rel=0.25))


@pytest.mark.parametrize("rows", [0, 1, 50])
def test_weights_that_make_the_filler_raise_fail_whatever_the_rows(rows):
    def loss(outputs, labels):
        if outputs.max() > 99:
            raise OverflowError
        return outputs

    model = nn.Linear(4, 1)
    nn.init.constant_(model.weight, 1e9)
    table = read_table(model, torch.zeros(rows, 4), torch.zeros(rows))
    with pytest.raises(OverflowError):
        clipper_of(model, table, loss, width=1).clipped_sum(table)


def test_a_layer_that_some_passes_skip_keeps_the_others_rows():
    model = Net(
        lambda n, x: n.a(x) + (n.b(x) * (x[:, :1] > 9) if (x > 9).any() else 0),
        a=nn.Linear(4, 1),
        b=nn.Linear(4, 1),
    )
    features = torch.rand(40, 4)
    features[:3] += 9
    table = read_table(model, features, torch.ones(40), np.arange(40) // 2)
    slotted, plain = (clipper_of(model, table, has_policy=has, width=4) for has in (True, False))
    torch.testing.assert_close(
        slotted.clipped_sum(table), plain.clipped_sum(table), atol=1e-5, rtol=0
    )
