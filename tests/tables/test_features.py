import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from flower_secure.tables.features import ROW_NORM, encode, encode_features, feature_names
from flower_secure.tables.schema import parse_schema
from flower_secure.tables.sites import split
from flower_secure.tables.table import read_table

BY_HAND = """
format = 1
columns = [
    {name = "dose", type = "number", range = [0, 8], missing = [99]},
    {name = "arm", type = "category", categories = ["a"], other = true},
    {name = "mrn", type = "number", tier = "identifier"},
]
"""


def test_known_answers(write):
    schema = parse_schema(BY_HAND)
    table = read_table(write("dose,arm,mrn\n6,a,1\n99.0,z,2\n-5,?,3\n"), schema)
    assert not schema.drafted
    assert feature_names(schema) == ["dose", "arm: a", "arm: (other)"]
    expected = np.array([[1, 0.5, -0.5], [0, -0.5, 0.5], [-2, 0, 0]]) * ROW_NORM / 1.5**0.5
    np.testing.assert_allclose(encode_features(table), expected, rtol=1e-6)


def test_a_row_is_encoded_alike_without_labels_and_other_rows(frame, schema, write):
    trained_on = encode(read_table(write(frame), schema)).features
    new = write(frame.drop(columns=["outcome", "patient_id"]).iloc[[7]])
    assert (encode_features(read_table(new, schema, labelled=False)) == trained_on[[7]]).all()


def test_rows_stay_centred_and_short_with_many_categories(frame, draft, write):
    generator = np.random.default_rng(1)
    wide = frame.assign(
        **{f"drug {i}": generator.choice(list("abcd"), len(frame)) for i in range(40)}
    )
    features = encode_features(read_table(write(wide), draft(wide)))
    assert features.dtype == np.float32
    assert np.linalg.norm(features.mean(axis=0)) < 0.2
    assert np.abs(np.linalg.norm(features, axis=1) - ROW_NORM).max() < 0.5


def test_the_features_keep_the_signal(frame, schema, write):
    train, test = split(read_table(write(frame), schema), seed=0)
    model = LogisticRegression().fit(train.features, train.labels)
    assert roc_auc_score(test.labels, model.decision_function(test.features)) > 0.9
