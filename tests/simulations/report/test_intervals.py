import numpy as np
import pytest

from flower_secure.simulations.comparison import estimate, resample_aucs
from flower_secure.training.problem import score


def binary(rows):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=rows)
    return (labels + rng.normal(size=rows))[:, None], labels


def width(draws):
    interval = estimate(draws)
    return interval.high - interval.low


@pytest.mark.parametrize("outputs", [1, 4])
def test_the_auc_is_the_summary_s_even_with_ties(outputs):
    rng = np.random.default_rng(0)
    logits, labels = rng.integers(3, size=(200, outputs)), rng.integers(max(2, outputs), size=200)
    auc = estimate(resample_aucs([logits], labels)[0])
    assert auc.value == pytest.approx(score(logits, labels).auc)


def test_the_interval_for_a_useless_model_has_the_width_of_the_rank_test():
    logits = np.random.default_rng(0).normal(size=(400, 1))
    deviation = np.sqrt(401 / (12 * 200 * 200))
    draws = resample_aucs([logits], np.arange(400) % 2)[0]
    assert width(draws) == pytest.approx(2 * 1.96 * deviation, rel=0.15)


def test_pairing_shows_a_difference_that_overlapping_intervals_hide():
    logits, labels = binary(400)
    better, worse = resample_aucs([logits + 0.05 * labels[:, None], logits], labels)
    assert estimate(better).low < estimate(worse).high
    assert estimate(better - worse).side_of(0) == 1


def test_copies_of_a_patient_s_row_do_not_narrow_the_interval():
    logits, labels = binary(200)
    ids = np.arange(800) // 4
    once = resample_aucs([logits], labels)[0]
    assert width(resample_aucs([logits[ids]], labels[ids], ids)[0]) == pytest.approx(width(once))
