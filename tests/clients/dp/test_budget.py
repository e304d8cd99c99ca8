import sys
from pathlib import Path

import numpy as np
import pytest
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from torch import nn

from flower_secure.clients.dp.step import Pool
from flower_secure.errors import Refusal, SettingError
from flower_secure.privacy.accounting import spent_epsilon
from flower_secure.privacy.sum_noise import NoiseTerms
from flower_secure.sums.rules import SiteRules
from tests.engine import offering


def model():
    return nn.Linear(4, 1)


def charged(site):
    return SiteRules.from_node_config(site).ledger.events()


def test_a_restart_resets_neither_the_budget_nor_the_noised_size(fit, new_context, site):
    def after_restart(**change):
        return fit(model(), context=new_context(site), public_size=None, **change)[1:]

    first_size, first = after_restart()
    assert first["dp-epsilon"] == spent_epsilon(charged(site), 1e-5)
    with pytest.raises(Refusal, match="budget-changed: rounds"):
        after_restart(rounds=3)
    second_size, second = after_restart()
    assert (second_size, second["dp-steps"]) == (first_size, 10)
    assert 1.98 < second["dp-epsilon"] == spent_epsilon(charged(site), 1e-5) <= 2
    site["dp-epsilon-cap"] = 100
    with pytest.raises(Refusal, match="budget-spent: all 2 rounds"):
        after_restart()


def test_a_second_run_is_refused_before_its_first_step(fit, make_client, new_context, site):
    # One more round would fit under the cap, but not the run's two.
    fit(model(), context=new_context(site))
    context = new_context(site, run_id=2)
    context.run_config = {"dp-epsilon-cap": 99.0, "dp-dataset": "new", "dp-ledger": ""}
    client = make_client(model(), context=context)
    sent = client.get_parameters({})
    with pytest.raises(Refusal, match=r"budget-spent: .*dp-epsilon-cap of 2"):
        client.fit(sent, context.run_config)
    np.testing.assert_equal(client.get_parameters({}), sent)
    assert len(charged(site)) == 1


def test_state_from_an_earlier_run_of_a_series_is_kept_apart(fit, new_context):
    first, second = new_context(), new_context(run_id=2**64 - 1)
    fit(model(), context=first, rounds=1)
    second.state = first.state
    assert fit(model(), context=second)[2]["dp-steps"] == 5
    with pytest.raises(Refusal, match="budget-spent"):
        fit(model(), context=first, rounds=1)


@pytest.mark.parametrize("harm", ["emptied", "removed", "rolled back"])
def test_a_harmed_ledger_stops_training_and_is_not_replaced(fit, new_context, site, harm):
    context, path = new_context(site), Path(site["dp-ledger"])
    fit(model(), context=context, rounds=3)
    left = {"emptied": b"", "removed": None, "rolled back": path.read_bytes()}[harm]
    fit(model(), context=context, rounds=3)
    path.unlink() if left is None else path.write_bytes(left)
    with pytest.raises(Refusal, match="ledger-damaged"):
        fit(model(), context=context, rounds=3)
    assert (path.read_bytes() if path.exists() else None) == left


def test_the_spend_is_on_disk_before_a_real_row_is_used(fit, new_context, site):
    seen = []

    def spy(outputs, labels):
        if labels.max() > 1:
            seen.append(len(charged(site)))
        return outputs

    fit(model(), labels=np.full(400, 9), loss=spy, context=new_context(site))
    assert seen == [1] * 5


@pytest.mark.parametrize(("schedule", "ratio"), [("rising", 1.5), ("falling", 1 / 1.5)])
def test_a_schedule_sets_the_noise_that_is_added_and_charged(
    fit, new_context, site, schedule, ratio
):
    context, deviations = new_context(site), []
    for _ in range(2):
        wide = nn.Linear(20, 1000, bias=False)
        nn.init.zeros_(wide.weight)
        (weights,), _, metrics = fit(
            wide, np.zeros((0, 20)), np.zeros(0), context=context, schedule=schedule
        )
        deviations.append(weights.std() * (0.2 * 400) / (0.6 * 3.0 * 5**0.5))
        context.state = recorddict_from_proto(recorddict_to_proto(context.state))
    levels = [event.noise_multiplier for event in charged(site)]
    assert deviations == pytest.approx(levels, rel=0.02)
    assert levels[1] == metrics["dp-noise-multiplier"] == pytest.approx(ratio * levels[0])
    assert 1.98 < metrics["dp-epsilon"] <= 2


@pytest.fixture
def pool_of(fit, new_context, site):
    """Train a round in a new run and process state, and tell which patients were used."""
    site["dp-epsilon-cap"], runs = 100.0, iter(range(99))

    def run(patients, **change):
        used = set()

        def spy(outputs, labels):
            used.update(int(label) for label in labels.flatten() if label > 1)
            return outputs

        labels = np.array([int(patient) for patient in patients])
        settings = {"rounds": 1, "sample_rate": 1.0, "max_rounds_per_patient": 2, "loss": spy}
        settings |= {"context": new_context(site, next(runs)), "patients": patients}
        fit(model(), np.ones((len(labels), 4)), labels, **settings | change)
        return used

    return run


def test_the_limit_follows_patient_ids_through_restarts_and_new_data(pool_of):
    assert pool_of([30, 10, 10]) == {10, 30}
    assert pool_of([10.0, 20.0, 9.0]) == {9, 10, 20}
    assert pool_of(["20", "10", "30", "10", "9"]) == {9, 20, 30}
    assert pool_of([b"40", b"30", b"20", b"10"]) == {40}


def test_a_round_counts_for_those_not_sampled_but_not_if_it_is_refused(pool_of, new_context, site):
    assert pool_of([10, 20], sample_rate=0.02) == set()
    with pytest.raises(Refusal, match="budget-spent"):
        pool_of([10, 20], context=new_context(site | {"dp-epsilon-cap": 2.0}, run_id=99))
    assert pool_of([10, 20]) == {10, 20}
    assert pool_of([10, 20]) == set()


def test_a_count_that_was_killed_leaves_out_the_same_patients_when_it_is_tried_again(
    fit, new_context, site, monkeypatch
):
    def train(run, count):
        data, ids = (np.ones((count, 4)), np.ones(count)), np.arange(count)
        settings = {"public_size": None, "max_rounds_per_patient": 2, "rounds": 1}
        return fit(model(), *data, patients=ids, context=new_context(site, run), **settings)[1]

    site["dp-epsilon-cap"] = 100.0
    train(1, 600), train(2, 600)
    with monkeypatch.context() as killed:
        killed.setattr(Pool, "noised_size", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            train(3, 900)
    assert train(3, 900) == pytest.approx(300, abs=100)


def test_the_limit_holds_under_distributed_noise(pool_of, site):
    terms = NoiseTerms(
        mode="distributed",
        unit="patient",
        epsilon=2.0,
        delta=1e-5,
        noise_multiplier=9.0,
        clipping_norm=3.0,
        sample_rate=1.0,
        colluders=0,
    )
    keys = {"dp-noise": "distributed", "dp-colluders": 0}
    for expected in ({10}, {10}, set()):
        with offering(terms, SiteRules.from_node_config(site | keys), model()):
            assert pool_of([10], noise="distributed") == expected


def test_an_emptied_pool_changes_neither_the_divisor_nor_the_noise(fit, new_context, site):
    settings = {"context": new_context(site), "public_size": None, "max_rounds_per_patient": 1}
    results = []
    for _ in range(2):
        wide = nn.Linear(20, 1000, bias=False)
        nn.init.zeros_(wide.weight)
        data = np.zeros((200, 20)), np.zeros(200)
        results.append(fit(wide, *data, patients=np.arange(200), **settings))
    (first, first_size, _), (second, second_size, metrics) = results
    assert first_size == second_size == pytest.approx(200, abs=40)
    assert metrics["dp-sample-rate"] == 0.2
    assert second[0].std() == pytest.approx(first[0].std(), rel=0.03)


def test_the_limit_needs_lasting_ids_and_a_ledger(make_client, new_context, site):
    def build(node_config, patients):
        context = new_context(node_config)
        make_client(model(), context=context, patients=patients, max_rounds_per_patient=3)

    with pytest.raises(SettingError, match=r"^patients = None"):
        build(site, None)
    with pytest.raises(SettingError, match=r"^dp-ledger = None"):
        build({}, np.arange(400))
    for ids in (np.arange(400) / 3, np.arange(400).astype("datetime64[D]")):
        with pytest.raises(Refusal, match="whole numbers or strings"):
            build(site, ids)


@pytest.mark.parametrize(
    "setting",
    [
        {"sample_rate": 64 / 1237},
        {"delta": 0.1 / 1237},
        {"steps_per_round": 1237},
        {"batch_size": 1237},
    ],
)
def test_a_setting_that_could_show_the_size_is_refused(make_client, setting):
    with pytest.raises(SettingError, match="could show the site's size"):
        make_client(model(), **setting)


def test_round_constants_pass(make_client):
    assert make_client(model(), sample_rate=0.125, delta=np.float32(2.5e-6), steps_per_round=120)


def test_a_public_size_that_could_be_a_count_gives_way_to_a_noised_one(fit):
    sizes = {fit(model(), public_size=437, epsilon=0.5)[1] for _ in range(3)}
    assert len(sizes) == 3


@pytest.mark.parametrize("public_size", [None, 200])
def test_a_batch_size_sets_the_rate_from_the_public_or_noised_size(
    fit, new_context, site, public_size
):
    settings = {"context": new_context(site), "public_size": public_size, "batch_size": 50}
    for _ in range(2):
        _, size, metrics = fit(model(), **settings)
    rate = metrics["dp-sample-rate"]
    assert rate == pytest.approx(50 / size, rel=0.05)
    assert [event.sample_rate for event in charged(site)][-2:] == [rate, rate]
    assert 1.98 < metrics["dp-epsilon"] == spent_epsilon(charged(site), 1e-5) <= 2
    with pytest.raises(SettingError, match="in place of"):
        fit(model(), batch_size=50, sample_rate=0.5)


def test_a_ledger_takes_rows_for_patients_only_at_the_sites_word(fit, new_context, site):
    del site["dp-one-row-per-patient"]
    with pytest.raises(Refusal, match=r"no-patient-ids: .*dp-one-row-per-patient"):
        fit(model(), context=new_context(site))
    fit(model(), context=new_context(site), patients=np.arange(400))


def test_a_site_with_a_ledger_stops_for_a_column_of_nan_by_a_noised_count(
    fit, new_context, site, table
):
    features = table[0].copy()
    features[0, 0] = np.nan
    fit(model(), features, context=new_context(site))
    features[:, 0] = np.nan
    with pytest.raises(Refusal, match="bad-data: many patients add nothing"):
        fit(model(), features, context=new_context(site))
