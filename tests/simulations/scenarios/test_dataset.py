import numpy as np
import pytest

from flower_secure.errors import SettingError
from flower_secure.simulations.scenarios.nhanes import load_nhanes, split_among_sites
from flower_secure.tables.patients import Patients, hold_out
from flower_secure.training.choices import SCENARIOS
from flower_secure.training.problem import score
from flower_secure.training.tables import LogisticModel


def numbered(count):
    """Patients whose only feature is their row number. One in five is positive."""
    rows = np.arange(count, dtype=np.float32)
    return Patients(rows[:, None], (rows % 5 == 0).astype(np.float32))


def test_the_extract_is_whole_and_scaled():
    patients = load_nhanes()
    assert patients.features.shape == (5098, 12)
    assert patients.labels.sum() == 836
    assert np.abs(patients.features.mean(axis=0)).max() < 0.2
    assert np.abs(patients.features.std(axis=0) - 1).max() < 0.2


def test_pooled_training_predicts_diabetes():
    training, test = hold_out(load_nhanes(), seed=0)
    model = LogisticModel(12)
    pooled = score(model.logits(model.pooled_weights(training, 0), test.features), test.labels)
    assert pooled.auc == pytest.approx(0.81, abs=0.03)
    assert pooled.mean_risk == pytest.approx(0.164, abs=0.01)


@pytest.mark.parametrize("sites", [2, 5, 7, 50, SCENARIOS["nhanes"].most_sites])
def test_each_patient_is_at_one_site_or_in_the_test_set(sites):
    count = len(load_nhanes())
    training, test = hold_out(numbered(count), seed=1)
    parts = split_among_sites(training, sites)
    assert len(parts) == sites
    assert min(map(len, parts)) >= 1
    rows = np.concatenate([part.features[:, 0] for part in [*parts, test]])
    assert sorted(rows) == list(range(count))


def test_a_patient_with_several_rows_is_never_on_both_sides():
    rows = numbered(300)
    ids = np.random.default_rng(0).integers(40, size=300).astype(str)
    training, test = hold_out(Patients(rows.features, rows.labels, ids), seed=0)
    assert not set(training.ids) & set(test.ids)
    assert (len(training) + len(test), test.count_patients()) == (300, 10)


def test_five_sites_have_their_stated_shares():
    assert list(map(len, split_among_sites(numbered(100), 5))) == [40, 25, 20, 10, 5]


def test_a_site_without_patients_is_refused():
    with pytest.raises(SettingError, match="sites = 50"):
        split_among_sites(numbered(100), 50)


def test_the_seed_fixes_the_split_and_prevalence_is_kept():
    first, again, other = (hold_out(numbered(1000), seed)[1] for seed in (3, 3, 4))
    assert np.array_equal(first.features, again.features)
    assert not np.array_equal(first.features, other.features)
    assert (len(first), first.labels.sum()) == (250, 50)
