"""The audit's notes on sums whose difference could be one site's work."""

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg

from flower_secure.clients.analyses import hand_over
from flower_secure.strategies import SecretShareStrategy
from flower_secure.sums.bounded.inquiry import Execution
from flower_secure.trust.audit.checking import compare
from flower_secure.trust.audit.reading import PublicFiles, read_log
from flower_secure.trust.audit.writing import are_close, outline
from tests.consortium_files import COORDINATOR, make_consortium
from tests.grid import LocalGrid, first_model, message_app, record
from tests.pinned_grid import grid_of, log_of, pinned_strategy
from tests.sums.test_bounded import EXACT, Ask, Fixed, ones

W, B = first_model().values()
DISGUISES = {
    "minus zero": {"w": W, "b": -B},
    "one ulp": {"w": np.nextafter(W, 9), "b": np.nextafter(B, 9)},
    "wider": {"w": W.astype("f8"), "b": B},
    "narrower": {"w": W.astype("f2"), "b": B},
    "order and names": {"bias": B, "weight": W.reshape(5, 6)},
}
SHAPES = {"one": Fixed.shapes, "other": Fixed.shapes * 2}
REPEAT, CHANGE = "by overlapping sets of sites", "The sites changed between sums"


@pytest.mark.parametrize("disguise", DISGUISES)
def test_a_disguised_model_has_a_close_outline(disguise):
    assert are_close(outline(first_model()), outline(DISGUISES[disguise]))


def test_a_trained_model_has_another_outline_and_a_broken_one_none():
    rng = np.random.default_rng(0)
    large = rng.normal(size=50_000)
    moved = large + 0.02 * rng.normal(size=large.size)
    assert not are_close(outline({"w": large}), outline({"w": moved}))
    assert outline({"w": np.array([np.nan, 1])}) is None


def test_a_masks_infinities_leave_the_outline_to_the_other_values():
    masked = {"w": W, "mask": np.array([0, -np.inf, np.inf])}
    assert outline(masked) == outline({"w": W})


def notes(*paths):
    return "\n".join(compare([read_log(path, PublicFiles([])) for path in paths]))


def train_twice(folder, second_model, absent):
    files = make_consortium(folder, 4, light={"clinic": "site-0"})
    for run, model in enumerate([first_model(), second_model], 1):
        grid = grid_of(files, message_app(), run)
        if run == 2:
            grid.apps.pop(absent, None)
        strategy = pinned_strategy(files, "secret-share", FedAvg(fraction_evaluate=0))
        strategy.start(grid, record(model), 1)
    return files


@pytest.mark.parametrize("absent", [103, 105], ids=["full", "light"])
def test_the_coordinators_log_or_the_relays_alone_shows_the_pair(tmp_path, absent):
    files = train_twice(tmp_path, DISGUISES["one ulp"], absent)
    for party in (COORDINATOR, "site-0"):
        assert REPEAT in notes(log_of(files, party))


def test_the_same_sites_twice_get_no_note_whichever_logs_are_given(tmp_path):
    files = train_twice(tmp_path, first_model(), None)
    found = notes(log_of(files, COORDINATOR), log_of(files, "site-1"))
    assert REPEAT not in found
    assert CHANGE not in found


def test_other_sites_on_another_model_get_the_weaker_note(tmp_path):
    found = notes(log_of(train_twice(tmp_path, {"w": W[::-1], "b": B}, 103), COORDINATOR))
    assert CHANGE in found
    assert REPEAT not in found


def ask_twice(folder, ask):
    app, log = message_app(), folder / "audit.jsonl"

    @app.query()
    def query(message, context):
        if name := message.content["config"].get("name"):
            return hand_over(message, ones(Fixed(EXACT, SHAPES[name]))[0])
        metrics = MetricRecord({"num-examples": 3})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    for sites in (4, 3):
        ask(SecretShareStrategy(audit_log=log), LocalGrid(app, sites, run_id=sites), sites)
    return notes(log)


def test_a_query_of_another_cohort_is_pointed_out(tmp_path):
    found = ask_twice(tmp_path, lambda strategy, grid, _: strategy.query(grid, ConfigRecord()))
    assert REPEAT in found


@pytest.mark.parametrize(("second", "note"), [("one", REPEAT), ("other", CHANGE)])
def test_a_bounded_sum_of_another_cohort_is_pointed_out(tmp_path, second, note):
    def ask(strategy, grid, sites):
        name = "one" if sites == 4 else second
        inquiry, execution = Fixed(EXACT, SHAPES[name]), Execution(number=1)
        strategy.add_up(grid, ConfigRecord({"name": name}), inquiry, execution, [Ask()])

    assert note in ask_twice(tmp_path, ask)
