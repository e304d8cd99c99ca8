"""A step's work and size, on generated rows."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from flower_secure.clients.dp.device import FullDropout, fresh_generators

CPU = torch.device("cpu")
PATIENTS = np.repeat([0, 1, 2], [3, 1000, 40])
# Made-up rows have labels below 2, which tells the check's calls from the real ones.
NUMBERED = np.ones((len(PATIENTS), 4)), np.arange(len(PATIENTS)) + 2


def spying(batches):
    def spy(outputs, labels):
        if labels.min() >= 2:
            batches.append(labels.flatten().long().numpy() - 2)
        return outputs

    return spy


def test_a_patient_brings_a_bounded_fresh_and_fair_set_of_rows_to_each_step(fit):
    batches = []
    settings = {"sample_rate": 1.0, "rounds": 1, "steps_per_round": 100}
    fit(nn.Linear(4, 1), *NUMBERED, patients=PATIENTS, loss=spying(batches), **settings)
    assert len(batches) == 100
    for rows in batches:
        assert np.bincount(PATIENTS[np.unique(rows)]).tolist() == [3, 32, 32]
    times = np.bincount(np.concatenate(batches), minlength=len(PATIENTS))
    assert times[PATIENTS == 2] == pytest.approx(80, abs=16)
    assert times[PATIENTS == 1].reshape(4, -1).sum(1) == pytest.approx(800, abs=100)


def test_a_noised_evaluation_reads_a_bounded_set_of_a_patients_rows(make_client):
    batches, held_out = [], (*NUMBERED, PATIENTS)
    settings = {"held_out": held_out, "loss": spying(batches), "max_rows_per_patient": 5}
    client = make_client(nn.Linear(4, 1), **settings)
    client.evaluate(client.get_parameters({}), {})
    assert np.bincount(PATIENTS[np.concatenate(batches)]).tolist() == [3, 5, 5]


@pytest.mark.parametrize("public_size", [None, 20])
@pytest.mark.parametrize("epsilon", [0.5, 2.0])
def test_a_site_that_outgrows_its_size_trains_well(fit, new_context, caplog, public_size, epsilon):
    features = torch.randn(4000, 4)
    labels = (torch.rand(4000) < features[:, 0].sigmoid()).float()
    model, settings = nn.Linear(4, 1), {"context": new_context(), "rounds": 3, "epsilon": epsilon}
    for rows in (20, 4000, 4000):
        if rows == 4000 and "far too low" not in caplog.text:
            # What 20 rows gave is noise, which other sites would outweigh.
            model.reset_parameters()
        weight = fit(model, features[:rows], labels[:rows], public_size=public_size, **settings)[1]
    loss = functional.binary_cross_entropy_with_logits(model(features)[:, 0], labels)
    assert loss < 0.63
    assert weight == (public_size or pytest.approx(4000, rel=0.3))
    assert "far too low" in caplog.text


def test_a_round_figure_stays_the_divisor(fit, caplog):
    fit(nn.Linear(4, 1), public_size=250, steps_per_round=100)
    assert "far too low" not in caplog.text


def test_the_gradient_and_the_count_together_have_the_accounted_noise(fit, monkeypatch):
    seen = []

    def spy(values, deviation):
        seen.append(np.linalg.norm(values) / deviation)
        return values

    monkeypatch.setattr("flower_secure.privacy.noise.add_noise", spy)
    settings = {"steps_per_round": 1, "sample_rate": 1.0, "loss": lambda outputs, _: outputs}
    metrics = fit(nn.Linear(4, 1), np.full((1, 4), 99.0), np.zeros(1), **settings)[2]
    assert seen == [pytest.approx(1 / metrics["dp-noise-multiplier"], rel=1e-4)]


def test_torchs_generator_gets_more_than_a_seed():
    with fresh_generators(CPU):
        seed, draws = torch.initial_seed(), torch.rand(1000)
    assert not (draws == torch.rand(1000, generator=torch.Generator().manual_seed(seed))).any()
    assert float(draws.mean()) == pytest.approx(0.5, abs=0.04)


def test_a_mask_takes_a_draw_for_each_entry(fit):
    moved = []

    class Watched(nn.Dropout):
        def forward(self, rows):
            twin = torch.Generator().set_state(torch.get_rng_state())
            dropped = super().forward(rows)
            moved.append(torch.equal(dropped != 0, torch.rand(rows.shape, generator=twin) >= 0.5))
            return dropped

    fit(nn.Sequential(Watched(0.5), nn.Linear(4, 1)))
    assert moved[-5:] == [True] * 5


@pytest.mark.parametrize(
    ("layer", "shape", "whole_channels"),
    [(nn.Dropout(0.25), (500, 8, 2), False), (nn.Dropout2d(0.25), (500, 8, 2, 2), True)],
)
def test_full_dropout_is_torchs_dropout(layer, shape, whole_channels):
    with FullDropout():
        dropped, evaluated = layer(torch.ones(shape)), layer.eval()(torch.ones(shape))
    assert dropped.unique().tolist() == pytest.approx([0, 4 / 3])
    assert float(dropped.mean()) == pytest.approx(1, abs=0.04)
    assert (dropped.flatten(2).std(2) == 0).all() == whole_channels
    assert (evaluated == 1).all()
