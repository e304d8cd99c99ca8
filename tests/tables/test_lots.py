import numpy as np
import pandas as pd
import pytest
from scipy.stats import kstest

from flower_secure.tables import lots
from flower_secure.tables.lots import draw_lots, lots_of, name_rows
from flower_secure.tables.schema import Column, Schema
from flower_secure.tables.table import read_table

MANY = 20_000


@pytest.mark.parametrize(
    "ids",
    [
        np.arange(MANY, dtype=np.uint64),
        name_rows(pd.DataFrame({"a": np.zeros(MANY), "b": np.nan})),
        name_rows(pd.DataFrame({"a": np.arange(MANY) % 7, "b": np.arange(MANY) % 11})),
    ],
)
def test_lots_are_even_and_unrelated_under_another_key(ids):
    first, second = lots_of(ids, "site 0"), lots_of(ids, "side 0")
    assert len(set(first)) == MANY
    assert kstest(first, "uniform").pvalue > 1e-4
    assert kstest(second[first < 0.2], "uniform").pvalue > 1e-4


def test_a_patient_keeps_one_lot_whatever_the_rows_hold(frame, schema, write):
    drawn = draw_lots(read_table(write(frame), schema), "key")
    assert len(set(drawn)) == len(set(zip(drawn, frame.patient_id, strict=True)))
    assert len(set(drawn)) == frame.patient_id.nunique()
    changed = read_table(write(frame.assign(age=50)[::-1]), schema)
    assert draw_lots(changed, "key")[::-1].tolist() == drawn.tolist()


def test_a_row_without_an_id_keeps_its_lot_in_any_order(frame, draft, write):
    schema = draft(frame, patient_column=None)
    drawn = draw_lots(read_table(write(frame), schema), "key")
    assert draw_lots(read_table(write(frame[:0:-1]), schema), "key").tolist() == [*drawn[:0:-1]]


def test_rows_that_share_a_hash_are_not_taken_to_be_alike(monkeypatch):
    monkeypatch.setattr(lots, "_scramble", lambda numbers: numbers.astype(np.uint64) % 8)
    rows = pd.DataFrame({"a": [8, 16, 24]})
    assert name_rows(rows)[1:].tolist() == name_rows(rows[1:]).tolist()


def test_every_missing_value_is_the_same():
    assert name_rows(pd.DataFrame([np.nan])) == name_rows(pd.DataFrame([-np.nan]))


def test_rows_of_which_nothing_is_read_draw_lots_too(frame, write):
    schema = Schema(columns=[Column(name="age", type="unused")])
    assert len(set(draw_lots(read_table(write(frame), schema), "key"))) == len(frame)
