"""A design's matrix, and the AUC. All rows are generated."""

import hashlib

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from flower_secure.models.design import Contrasts, Design, Number, Sample
from flower_secure.models.metrics import auc
from flower_secure.tables.schema import parse_schema
from flower_secure.tables.table import read_table

SCHEMA = """
format = 1
columns = [
    { name = "age", type = "number", range = [18, 100], centre = 60, spread = 7 },
    { name = "arm", type = "category", categories = ["A", "B", "C"], shares = [0.7, 0.35, 0] },
    { name = "crp", type = "number", range = [0, 30], missing_share = 0.15 },
    { name = "ward", type = "category", categories = ["east", "west"], other = true },
]
"""


@pytest.fixture
def table(tmp_path):
    at = np.arange(200)
    frame = pd.DataFrame({"age": 18 + at * 37 % 83, "arm": np.array(list("ABC"))[at % 3]})
    frame = frame.assign(crp=at * 7 % 300 / 10, ward=np.array(["east", "west", "x"])[at // 2 % 3])
    frame.mask(at[:, None] % [7, 11, 13, 17] == 1).to_csv(tmp_path / "a.csv", index=False)
    return read_table(tmp_path / "a.csv", parse_schema(SCHEMA), labelled=False)


def test_it_gives_to_the_bit_the_features_that_saved_models_were_trained_on(table):
    design = Design.for_prediction(table.schema.feature_columns)
    features = design.matrix(table, np.float32, design.scale_for(2.5))
    assert design.names == [
        *("age", "arm: A", "arm: B", "arm: C", "crp", "crp: (missing)"),
        *("ward: east", "ward: west", "ward: (other)"),
    ]
    assert hashlib.sha256(features.data).hexdigest()[:16] == "d0608fda96b8a49f"


def test_a_column_is_its_value_less_the_centre_over_the_spread(table):
    age, arm = table.schema.columns[:2]
    design = Design([Number(age), Contrasts(arm, [0, 1, 2], 1)]).with_intercept()
    codes = np.where(table.codes("arm") < 0, np.nan, table.codes("arm"))
    expected = np.column_stack([np.ones(len(table)), table.numbers("age"), codes == 0, codes == 2])
    expected[np.isnan(codes), 2:] = np.nan
    assert design.names == ["(intercept)", "age", "arm: A", "arm: C"]
    values = design.matrix(table) * design.spreads + design.centres
    np.testing.assert_allclose(values, expected, atol=1e-12)


def test_the_auc_is_scikit_learns_with_ties_and_weights():
    rng = np.random.default_rng(0)
    scores, labels, weights = rng.integers(9, size=99), rng.integers(2, size=99), rng.random(99)
    expected = roc_auc_score(labels, scores, sample_weight=weights)
    assert auc(scores, labels, weights) == pytest.approx(expected)
    assert auc(scores, labels * 0) is auc(scores[:0], labels[:0]) is None


@pytest.mark.parametrize("patients", [[7, 2, 5], [7, 2, 7]])
def test_totals_by_patient_are_in_the_owners_order(patients):
    """A fit under DP clips each case by its owner's total, which must be nobody else's."""
    sample = Sample.of(np.eye(3), np.zeros(3), np.array(patients))
    totals, rows = sample.add_by_patient(sample.matrix)
    assert np.diag(totals[sample.owners]).all()
    assert sample.patients[rows[sample.owners]].tolist() == patients
