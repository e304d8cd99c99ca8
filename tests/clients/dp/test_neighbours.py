"""Models in which a row's company could change its output. All rows are generated."""

from contextlib import suppress

import numpy as np
import pytest
import torch
from torch import nn

from flower_secure.clients.dp import evaluation
from flower_secure.clients.dp.clipping import Clipper
from flower_secure.clients.dp.loss import RowLoss
from flower_secure.clients.dp.reading import read_table
from flower_secure.errors import Refusal
from flower_secure.privacy.accounting import GaussianEvent
from flower_secure.sums.release import Request, Sums

CPU, ROWS = torch.device("cpu"), 200
LABELS = np.arange(ROWS) % 5 == 0


class ScaledWhenScoring(nn.Linear):
    def forward(self, rows):
        return 20 * super().forward(rows if self.training else rows / rows.abs().amax(0))


class ByPlace(nn.Linear):
    """Does for sure what rounding does on some processors, when weights that cancel magnify it."""

    def forward(self, rows):
        is_last = torch.arange(len(rows)) >= len(rows) // 8 * 8
        return super().forward(rows) + torch.where(is_last, 50, -50)[:, None]


class Visits(nn.Module):
    """Torch skips the padding only if no row of the batch has a gap in its mask."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 1), nn.Linear(8, 1)
        self.encoder.requires_grad_(False)

    def forward(self, visits, padding):
        return 10 * self.head(self.encoder(visits, src_key_padding_mask=padding).mean(1))


def with_odd_first_row(kind):
    rng = np.random.default_rng(0)
    if kind is Visits:
        padding = np.arange(20) >= rng.integers(1, 21, ROWS)[:, None]
        padding[0] = np.arange(20) == 1
        return Visits(), (rng.normal(size=(ROWS, 20, 8)) * ~padding[..., None], padding)
    features = rng.normal(size=(ROWS, 4))
    features[0] = 1000
    return kind(4, 1), (features,)


def noised_loss(model, loss, table, bound):
    sums = Sums(Request("evaluate", None, True), [GaussianEvent(1.0)], [])
    return evaluation.Scorer(model, loss, CPU).noised(sums, table, 32, bound, alone=True)[:2]


def moved_by_the_first_row(kind, total_of):
    model, features = with_odd_first_row(kind)
    tables = (
        read_table(model, tuple(part[at:] for part in features), LABELS[at:], None) for at in (0, 1)
    )
    whole, without = (total_of(model, table) for table in tables)
    return np.linalg.norm(whole - without)


@pytest.mark.parametrize("kind", [ScaledWhenScoring, ByPlace, Visits])
def test_one_patient_moves_a_noised_evaluation_by_at_most_its_bound(noiseless, kind):
    def total_of(model, table):
        with suppress(Refusal):
            noised_loss(model, RowLoss(None), table, 4.0)
        return noiseless[-1]

    assert 0.7 < moved_by_the_first_row(kind, total_of) <= 1 + 1e-9


def test_a_gap_in_one_mask_changes_no_other_gradient_under_a_frozen_encoder():
    def total_of(model, table):
        clipper = Clipper(model, RowLoss(None), 1.0, CPU)
        clipper.draws_full_masks = True  # As DPClient has it.
        return clipper.clipped_sum(table).numpy()

    assert 0 < moved_by_the_first_row(Visits, total_of) <= 1 + 1e-3


def test_with_a_physical_batch_of_one_every_patient_has_a_pass_alone(fit):
    batches = []

    def spy(outputs, labels):
        batches.append(set(labels.flatten().tolist()))
        return outputs

    patients = np.repeat(np.arange(2, 12), [1, 1, 1, 3, 2, 1, 1, 5, 1, 1])
    settings = {"sample_rate": 1.0, "steps_per_round": 1, "physical_batch_size": 1}
    fit(nn.Linear(4, 1), np.ones((17, 4)), patients, patients=patients, loss=spy, **settings)
    assert [batch for batch in batches if min(batch) >= 2] == [{each} for each in range(2, 12)]


def test_a_patient_with_no_visits_has_the_loss_that_training_gives(noiseless, caplog):
    model, (visits, padding) = with_odd_first_row(Visits)
    padding[::5] = True
    table, loss = read_table(model, (visits, padding), LABELS, None), RowLoss(None)
    found, _ = noised_loss(model, loss, table, 100.0)
    # With weights that train, plain torch takes no shortcut.
    outputs = model.requires_grad_(True).eval()(*table.features)
    expected = loss(outputs, table.labels).mean()
    assert found == pytest.approx(expected.item(), rel=1e-4)
    assert not caplog.text


@pytest.mark.parametrize("length", [2, 6, 20])
@pytest.mark.parametrize("has_mask", [True, False])
def test_a_frozen_encoder_passes_the_check_and_trains(fit, length, has_mask):
    class ZeroPadded(Visits):
        def forward(self, visits):
            return super().forward(visits, (visits == 0).all(-1))

    model, (visits, padding) = with_odd_first_row(Visits)
    features = (visits[:, :length], padding[:, :length])[: 1 + has_mask]
    trained, _, _ = fit(model if has_mask else ZeroPadded(), features, LABELS, steps_per_round=1)
    assert all(np.isfinite(array).all() for array in trained)
    assert torch.backends.mha.get_fastpath_enabled()
