"""What a coordinator could learn from when a node replies, or carry from one job to the next."""

import re
import sys

import pytest
from flwr.app import ConfigRecord, Message, RecordDict

from flower_secure.analyses.study.study import Study
from flower_secure.cli.consortium import TIMEOUT_SECONDS
from flower_secure.clients.node import study_app
from flower_secure.consortium.jobs.base import Checked
from flower_secure.errors import Refusal, SettingError
from flower_secure.flower.fab import Bundle
from flower_secure.protocol.member import Member
from tests.consortium.parties import NAMES, ODDS, write_patients
from tests.consortium.test_approvals import Coordinator
from tests.consortium.worker_grid import WorkerGrid
from tests.deployment.marking_app import MarkingApp

APP = """
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flower_secure.clients import clock

app = ClientApp()

@app.query()
def query(message, context):
    clock.time.sleep(message.content["work"]["seconds"] if message.content else 0)
    found = ConfigRecord({"names": sorted(context.state)})
    context.state.clear()
    context.state["left"] = ConfigRecord({"rows": 400})
    return Message(RecordDict({"found": found}), reply_to=message)
"""


def shown_seconds(shown):
    return float(re.search(r"padded to (\S+) s", shown)[1])


def timed(grid, now):
    """Collect how long each reply took."""
    took, deliver = [], grid.send_and_receive

    def send_and_receive(messages, timeout=None):
        for message in messages:
            started, (reply,) = now.elapsed, deliver([message])
            took.append(round(now.elapsed - started, 3))
            yield reply

    grid.send_and_receive = send_and_receive
    return took


def times_of_a_sum(parties, plan, now, monkeypatch):
    """Reading takes a millisecond a row."""
    read = study_app.load_table

    def slowly(*arguments):
        now.sleep(len(table := read(*arguments)) / 1000)
        return table

    monkeypatch.setattr(study_app, "load_table", slowly)
    coordinator = Coordinator(parties, plan)
    took = timed(coordinator.grid, now)
    coordinator.add_up(coordinator.first_asks())
    return set(took)


@pytest.fixture
def app(parties):
    app = MarkingApp(parties.folder / "app")
    app.client.write_text(APP)
    yield app
    sys.modules.pop("marking_client", None)


def test_with_nothing_set_replies_take_the_time_shown_whatever_the_rows(parties, now, monkeypatch):
    write_patients(parties.data("north"), seed=1, count=2000)
    plan = parties.plan(ODDS)
    (seconds,) = {shown_seconds(parties.approve(plan, at=[name])) for name in NAMES}
    expected = [0.1 * seconds, 1.1 * seconds]
    assert sorted(times_of_a_sum(parties, plan, now, monkeypatch)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("epsilon", "policy", "said", "times"),
    [
        ("exact", None, "It costs no ε", {0, 0.4}),
        (1.0, 0, "not padded, as the policy says", {0, 0.4}),
        (1.0, 1, "padded to 1 s, as the policy says", {0.1, 1.1}),
    ],
)
def test_an_exact_study_is_not_padded_and_the_policy_overrides(
    parties, now, monkeypatch, epsilon, policy, said, times
):
    for path in [parties.site(name).policy for name in NAMES if policy is not None]:
        path.write_text(f"reply-seconds = {policy}\n{path.read_text()}")
    assert said in parties.approve(plan := parties.plan(ODDS, epsilon=epsilon), "--exact")
    assert times_of_a_sum(parties, plan, now, monkeypatch) == times


def test_no_patient_decides_the_time_of_a_large_file_and_the_timeout_has_room():
    def seconds(rows, values=50):
        return {Checked([], rows, values, True, None).reply_seconds() for _ in range(200)}

    assert seconds(1) == seconds(50_000) == {13}
    assert seconds(141_000) == seconds(141_001) == {23, 43}
    assert 2.2 * max(seconds(5_000_000, 5000)) < TIMEOUT_SECONDS


def test_an_apps_work_outside_the_mod_is_hidden_too(parties, app, now):
    assert shown_seconds(parties.approve(app.folder, "--epsilon", 1, at=["north"])) == 60
    grid = WorkerGrid([parties.site("north").policy], Bundle.build(app.folder).content, 77)
    took = timed(grid, now)
    asks = [RecordDict({"work": ConfigRecord({"seconds": each})}) for each in (0.1, 5.0, 7.0)]
    list(grid.send_and_receive([Message(content, 101, "query") for content in asks]))
    assert took == [6, 6, 12]


def test_a_state_lasts_for_one_approval(parties, app):
    grid = WorkerGrid([parties.site("north").policy], Bundle.build(app.folder).content, 77)

    def found():
        (reply,) = grid.send_and_receive([Message(RecordDict(), 101, "query")])
        return reply.content["found"]["names"]

    for _ in range(2):
        parties.approve(app.folder, "--epsilon", 1, at=["north"])
        assert [found(), found()] == [[], ["left"]]


def test_a_personal_heads_file_serves_one_approval(parties, app):
    def approve(head):
        words = ["--epsilon", 1, "--node-config", f"personal-head='{parties.folder / head}'"]
        parties.approve(app.folder, *words, at=["north"])

    approve("first")
    (parties.folder / "trained").touch()
    for head in ("first", "trained"):
        with pytest.raises(SettingError, match="a new file"):
            approve(head)


@pytest.mark.parametrize("declines", [False, True])
def test_own_figures_come_after_the_reply_and_only_if_it_answers(parties, monkeypatch, declines):
    parties.approve(plan := parties.plan(ODDS))
    coordinator, sent_before = Coordinator(parties, plan), []

    def own_figures(study, table, asks):
        sent_before.append(len(coordinator.grid.answers))
        return {ask.analysis: {"rows": len(table)} for ask in asks}

    def refuse(*arguments):
        raise Refusal("too-large", "after the rows were read")

    monkeypatch.setattr(Study, "own_figures", own_figures)
    if declines:
        monkeypatch.setattr(Member, "protect", refuse)
        assert coordinator.refused("too-large") == 3
    else:
        coordinator.add_up(coordinator.first_asks())
    # The three greetings come first, and then the three answers to the pairing.
    assert sent_before == ([] if declines else [7, 8, 9])
    assert len(list(parties.folder.glob("*/results/*/odds.json"))) == len(sent_before)
