"""One patient's bad rows add nothing and stop nothing. All rows are generated."""

import traceback

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from flower_secure.clients.dp.check import checked_clipper
from flower_secure.clients.dp.loss import RowLoss
from flower_secure.clients.dp.reading import read_table
from flower_secure.errors import Refusal
from tests.clients.dp.test_stock_models import Listed

SITES = {"plain": (False, False), "ledger": (True, False), "policy": (True, True)}
ODD_ITEMS = {
    "NaN": ((torch.tensor([1, 2, 3, torch.nan]), 1.0), "NaN"),
    "infinity": ((torch.tensor([1, 2, 3, torch.inf]), 1.0), "NaN"),
    "NaN label": ((torch.ones(4), np.nan), "NaN"),
    "label 2": ((torch.ones(4), 2.0), "between 0 and 1"),
    "missing file": (OSError("patient-271828.dcm"), "cannot be read"),
    "None": (None, "cannot be read"),
    "shape": ((torch.ones(5), 1.0), "shape"),
    "type": ((torch.ones(4).double(), 1.0), "types"),
    "text": ((torch.ones(4), "unknown"), "types"),
}


def clipper_of(model, table, site="plain", loss=None):
    ledger, policy = SITES[site]
    settings = {
        "rows_at_once": None,
        "has_ledger": ledger,
        "has_policy": policy,
    }
    return checked_clipper(model, RowLoss(loss), table, 1.0, torch.device("cpu"), **settings)


@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize("odd", ODD_ITEMS)
def test_the_first_patients_bad_rows_add_nothing(caplog, site, odd):
    (item, cause), model = (
        ODD_ITEMS[odd],
        nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1)),
    )
    good = [(torch.randn(4), float(at % 2)) for at in range(7)]
    items, patients = [item] * 20 + good, [0] * 21 + [1, 1, 2, 3, 4, 5]
    tables = [read_table(model, Listed(items), None, patients)]
    if "NaN" in cause or "between" in cause:
        features, labels = zip(*items, strict=True)
        tables.append(read_table(model, torch.stack(features), np.array(labels), patients))
    without = read_table(model, Listed(good[1:]), None, patients[21:])
    expected = clipper_of(model, without, site).clipped_sum(without)
    assert not caplog.text
    for table in tables:
        caplog.clear()
        clipper = clipper_of(model, table, site)
        for _ in range(2):
            torch.testing.assert_close(clipper.clipped_sum(table), expected, atol=1e-5, rtol=0)
            assert clipper.left_out == 1
        assert not clipper.clipped_sum(table.select([0])).any()
        (line,) = caplog.messages
        assert "add nothing" in line
        assert cause in line
        assert "271828" not in line


def nan_column(features, labels):
    features[:, 2] = torch.nan
    return features, labels


def rare_twos(features, labels):
    return features, 1 + (torch.arange(len(labels)) >= 0.97 * len(labels))


def sorted_dataset(features, labels):
    return TensorDataset(*rare_twos(features, labels)), None


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (nan_column, "public constant"),
        (rare_twos, "between 0 and 1"),
        (sorted_dataset, "between 0 and 1"),
    ],
)
def test_many_bad_patients_stop_only_a_site_without_a_ledger(caplog, spoil, message):
    model = nn.Linear(4, 1)
    table = read_table(model, *spoil(torch.randn(2000, 4), torch.ones(2000)))
    with pytest.raises(Refusal, match=f"bad-data: many patients .*{message}"):
        clipper_of(model, table).clipped_sum(table.select([0, 1999]))
    caplog.clear()
    clipper_of(model, table, "ledger").clipped_sum(table.select([0, 1999]))
    assert message in caplog.text


def test_nine_bad_patients_stop_no_site_and_ten_stop_it_before_any_charge(fit, new_context, table):
    features, labels, context = table[0], table[1].copy(), new_context()
    labels[:9] = 2
    fit(nn.Linear(4, 1), features, labels)
    labels[9] = 2
    with pytest.raises(Refusal, match="bad-data"):
        fit(nn.Linear(4, 1), features, labels, context=context)
    assert not any(context.state.values())


def test_tokens_that_the_model_lacks_stop_a_site_without_a_ledger(fit):
    model = nn.Sequential(nn.Embedding(9, 2), nn.Flatten(), nn.Linear(6, 1))
    tokens = torch.randint(9, (400, 3))
    tokens[0] = 271828
    fit(model, tokens, sample_rate=1.0, steps_per_round=1)
    tokens[::4] = 271828
    with pytest.raises(Refusal, match=r"training-failed: .*IndexError") as refusal:
        fit(model, tokens)
    assert "271828" not in "".join(traceback.format_exception(refusal.value))


def test_weights_that_make_every_patient_fail_stop_no_site(caplog):
    def loss(outputs, labels):
        if outputs.max() > 99:
            raise OverflowError
        return outputs

    table = read_table(model := nn.Linear(4, 1), torch.ones(30, 4), torch.ones(30))
    nn.init.constant_(model.weight, 1e9)
    assert not clipper_of(model, table, loss=loss).clipped_sum(table).any()
    assert "raises on them" in caplog.text


def test_a_model_that_writes_to_its_input_gets_unspoilt_rows_at_a_second_try():
    def loss(outputs, labels):
        if (labels == 7).any():
            raise ValueError
        return outputs

    model = nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Linear(1, 1, bias=False))
    table = read_table(model, -torch.ones(4, 1), torch.tensor([7, 0, 0, 0]))
    assert clipper_of(model, table, loss=loss).clipped_sum(table).tolist() == [-1.5]


@pytest.mark.parametrize("items", [[(torch.ones(at), 1) for at in range(20)], [OSError()] * 20])
def test_a_dataset_with_no_usual_form_is_refused(items):
    with pytest.raises(Refusal, match="padded or resized to one shape"):
        read_table(nn.Linear(4, 1), Listed(items))
