import struct

import numpy as np
import pytest
from flwr.app import ConfigRecord, MetricRecord
from flwr.common.serde import metric_record_to_proto
from flwr.serverapp.strategy import FedAvg

from flower_secure.errors import RoundError, SettingError
from flower_secure.strategies import PaillierStrategy, SecretShareStrategy
from tests.grid import (
    LocalGrid,
    assert_close,
    exact_mean,
    first_model,
    local_step,
    loss_of,
    message_app,
    record,
    tensors,
    weight_of,
)

both = pytest.mark.parametrize("secure", [PaillierStrategy, SecretShareStrategy])


def models_by_round(strategy, grid, rounds=3):
    models = []
    result = strategy.start(
        grid, record(first_model()), rounds, evaluate_fn=lambda _, a: models.append(tensors(a))
    )
    return models, result


@both
def test_each_round_gives_fedavgs_model_and_metrics(secure):
    plain, expected = models_by_round(FedAvg(), LocalGrid(message_app(mods=[])))
    strategy = secure()
    ours, result = models_by_round(strategy, LocalGrid(message_app()))
    for theirs, mine in zip(plain, ours, strict=True):
        for name in theirs:
            np.testing.assert_allclose(mine[name], theirs[name], rtol=0, atol=1e-6, strict=True)
    for kind in ("train_metrics_clientapp", "evaluate_metrics_clientapp"):
        assert getattr(result, kind)[3]["loss"] == pytest.approx(getattr(expected, kind)[3]["loss"])
    assert [report.exchanges for report in strategy.reports[2:]] == [2] * 4


def private_bytes(partition):
    """Every plain way to write a site's update, weight, loss or note."""
    start = list(first_model().values())
    trained, weight, loss = local_step(start, partition), weight_of(partition), loss_of(partition)
    change = trained[0].astype("f8") - start[0]
    vectors = [trained[0], change, change * weight]
    found = {"update": [v.astype(kind).tobytes()[:8] for v in vectors for kind in ("f4", "f8")]}
    found["loss"] = [struct.pack(f, v) for f in ("<d", ">d") for v in (loss, loss * weight)]
    found["weight"] = [struct.pack(f, weight) for f in ("<d", ">d", "<q", ">q")]
    found["weight"] += [
        metric_record_to_proto(MetricRecord({"num-examples": weight})).SerializeToString()
    ]
    found["note"] = [b"Ada Patient"]
    return found


def leaks(strategy, mods):
    def add_note(content, partition):
        content["notes"] = ConfigRecord({"worst": "Ada Patient"})

    grid = LocalGrid(message_app(amend=add_note, **mods))
    strategy.start(grid, record(first_model()), 2)
    everything = b"".join(grid.received)
    return {
        kind
        for partition in range(5)
        for kind, forms in private_bytes(partition).items()
        if any(form in everything for form in forms)
    }


@both
def test_no_byte_that_the_coordinator_receives_shows_a_sites_own_figures(secure):
    assert leaks(FedAvg(), {"mods": []}) == {"update", "loss", "weight", "note"}
    assert leaks(secure(), {}) == set()


@both
def test_a_run_in_which_no_round_opens_raises(secure):
    def decline(content, partition):
        content["metrics"]["num-examples"] *= partition > 2

    with pytest.raises(RoundError, match=r"every round failed.*3 × nothing-to-add"):
        secure().start(LocalGrid(message_app(amend=decline)), record(first_model()), 2)
    with pytest.raises(RoundError, match="3 rounds in a row"):
        secure().start(LocalGrid(message_app(amend=decline)), record(first_model()), 9)


@both
def test_a_cohort_of_two_runs(secure):
    result = secure().start(LocalGrid(message_app(), sites=2), record(first_model()), 1)
    assert_close(result.arrays, exact_mean(range(2)))


def test_two_may_be_sampled_for_evaluation_though_more_train():
    strategy = SecretShareStrategy(FedAvg(fraction_evaluate=0.5))
    strategy.start(LocalGrid(message_app(), sites=4), record(first_model()), 2)
    assert [len(report.counted) for report in strategy.reports] == [4, 2, 4, 2]


def test_a_site_that_goes_offline_leaves_no_cohort_of_two():
    class LosesOne(FedAvg):
        def configure_evaluate(self, *arguments):
            grid.apps.pop(103, None)
            return super().configure_evaluate(*arguments)

    grid, strategy = LocalGrid(message_app(), sites=3), SecretShareStrategy(LosesOne())
    strategy.start(grid, record(first_model()), 2)
    assert [len(report.counted) for report in strategy.reports] == [3, 0, 0, 0]
    assert all("2 sites took part" in report.error for report in strategy.reports[1:])
    with pytest.raises(RoundError, match="the sum needs 3"):
        strategy.query(grid, ConfigRecord())


@pytest.mark.parametrize(
    ("name", "value", "allowed"),
    [
        ("key_bits", 1024, "2048, 3072 or 4096"),
        ("threshold", 1, "from 2"),
        ("threshold", 6, "from 2 to the 5 sites"),
        ("min_sites", 1, "2 or more"),
        ("min_sites", 6, "from 2 to the 5 sites"),
        ("scheme", "ckks", "'packed'"),
        ("bits", 4, "from 8"),
        ("dropout", 0.7, "under 0.5"),
        ("timeout", 0, "positive"),
    ],
)
def test_a_bad_setting_is_refused_before_any_message(name, value, allowed):
    grid = LocalGrid(message_app())
    with pytest.raises(SettingError, match=f"^{name} = {value!r} is not allowed: .*{allowed}"):
        PaillierStrategy(**{name: value}).start(grid, record(first_model()))
    assert grid.sent == []
