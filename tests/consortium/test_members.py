"""A job for a part of the roster: whom it needs, and what a lying coordinator cannot make of it."""

import json
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import replace
from types import SimpleNamespace

import pytest
from flwr.app import ConfigRecord

from flower_secure.analyses import rehearse_study
from flower_secure.consortium import session
from flower_secure.consortium.differences import newly_isolated
from flower_secure.consortium.folders import CoordinatorFolder
from flower_secure.consortium.joining import open_policy
from flower_secure.consortium.records import all_records
from flower_secure.consortium.running import read_job
from flower_secure.consortium.status import About
from flower_secure.errors import FileError, MismatchError, Refusal, RoundError, SettingError
from flower_secure.strategies import SecretShareStrategy
from flower_secure.strategies.membership import MEMBERSHIP, Membership
from flower_secure.sums.bounded.inquiry import Execution
from flower_secure.training.coordinator import coordinate_deployment
from flower_secure.trust import documents
from flower_secure.trust.approval import all_approvals, approval_file
from flower_secure.trust.identity import unlock_identity
from tests.consortium.parties import NAMES, ODDS, TABLE, command
from tests.consortium.test_approvals import grid_for, nothing_left
from tests.deployment.marking_app import MarkingApp

SIX = [*NAMES, "east", "hill", "lake"]
THREE, FOUR, FIVE = SIX[:3], SIX[:4], SIX[:5]
TRAINING = {"label": "died", "rounds": 2, "public-size": 1000}


@pytest.fixture
def six(parties):
    parties.admit(*map(parties.join, SIX[3:]))
    for name in SIX:
        parties.accept(name)
    return parties


@pytest.fixture
def run(six, monkeypatch):
    """Run the coordinator's command, with a SuperLink at which `up()` are connected."""

    def running(plan, up, timeout=600):
        roster = six.hub.read_roster()

        @contextmanager
        def own_run(*_):
            grid = grid_for(six, read_job(plan, roster), names=SIX)
            nodes = dict(zip(grid.get_node_ids(), SIX, strict=True))
            grid.members = lambda: {
                node: (name, "") for node, name in nodes.items() if name in {*up()} & {*grid.names}
            }
            grid.get_node_ids = lambda: list(grid.members())
            yield grid, SimpleNamespace()

        about = About(time=0, roster=roster.fingerprint, connected=up())
        monkeypatch.setattr(session, "ask_own", lambda folder: about)
        monkeypatch.setattr(session, "own_run", own_run)
        monkeypatch.setattr(CoordinatorFolder, "running_at", lambda folder: "in this process")
        words = [six.hub.folder, plan, "--out", six.folder / plan.stem, "--timeout", timeout]
        return command("consortium", "run", *words)

    return running


def lie(parties, plan, claimed, work):
    """Have the coordinator act as if the job's members were `claimed`."""
    hub, job = parties.hub, read_job(plan, parties.hub.read_roster())
    signer = unlock_identity(hub.identity, None)
    context = copy_context()
    context.run(MEMBERSHIP.set, Membership(hub.roster, hub.key, signer, hub.audit_log, claimed))
    with pytest.raises((RoundError, MismatchError)):
        context.run(work, job, grid_for(parties, job, names=claimed))
    assert nothing_left(parties)
    return {*parties.refusals("north")}


def first_sum(job, grid):
    asks = [replace(ask, analysis="odds") for ask in next(job.study.analyses["odds"].coordinate())]
    execution = Execution(number=1, resumable=True)
    SecretShareStrategy().add_up(grid, ConfigRecord(), job.study, execution, asks)


def test_an_exact_study_needs_only_its_members_and_a_second_may_not_isolate_one(six, run):
    plan = six.plan(ODDS, epsilon="exact", members=THREE)
    assert "Its members are north, south, west." in six.approve(plan, "--exact")
    run(plan, lambda: FOUR)
    rehearse_study(plan, list(map(six.data, THREE)), out=six.folder / "rehearsal")
    found, expected = (
        json.loads((six.folder / out / "results.json").read_text()) for out in ("plan", "rehearsal")
    )
    assert (found["sites"], found["analyses"]) == (3, expected["analyses"])
    with pytest.raises(FileError, match="exists already, and is not overwritten"):
        rehearse_study(plan, list(map(six.data, THREE)), out=six.folder / "plan")
    (six.folder / "plan").rename(six.folder / "first")
    assert not six.site("east").audit_log.exists()

    with pytest.raises(Refusal, match="'age' for east alone"):
        run(six.plan(TABLE, epsilon="exact", members=FOUR), lambda: SIX)
    # Under ε, or three hospitals apart, it gets as far as waiting for them.
    for keys in ({"epsilon": 1.0, "members": FOUR}, {"epsilon": "exact"}):
        with pytest.raises(RoundError, match="still waiting for east"):
            run(six.plan(TABLE, **keys), lambda: THREE, timeout=0.05)


def test_a_record_of_the_first_release_counts_for_every_column_and_its_rosters_members(six, run):
    six.approve(plan := six.plan(epsilon="exact", members=THREE), "--exact")
    run(plan, lambda: THREE)
    (record,), (retired,) = all_records(six.hub.jobs), six.hub.retired.glob("roster-*")
    old = {"members": (), "columns": (), "roster": json.loads(retired.read_text())["fingerprint"]}
    documents.replace({record.path(six.hub.jobs): record.model_copy(update=old)})
    arms = TABLE | {"columns": ["arm"]}
    with pytest.raises(Refusal, match="'arm' for east and hill alone"):
        run(six.plan(arms, epsilon="exact", members=FIVE), lambda: SIX)


@pytest.mark.parametrize(
    ("earlier", "members", "isolated"),
    [
        ([], "ab", ""),
        (["abc", "abc"], "abc", ""),
        (["abc"], "abcdef", ""),
        (["abc"], "abcd", "d"),
        (["abcde"], "abc", "de"),
        (["abc"], "abd", "cd"),
        # No two of these are within two hospitals of each other.
        (["abc", "def"], "abcdefg", "g"),
        (["abc", "cde"], "abdefgh", ""),
        (["abcd", "defg"], "abcefg", "d"),
        (["abc", "abcd"], "abc", ""),
    ],
)
def test_any_combination_of_totals_is_found(earlier, members, isolated):
    assert newly_isolated(earlier, members) == list(isolated)


def test_a_training_starts_with_its_quorum_and_takes_in_a_member_that_comes(six, run):
    six.approve(plan := six.plan(members=FOUR, training=TRAINING), at=FOUR)
    with pytest.raises(RoundError, match="still waiting for west, east to connect"):
        run(plan, lambda: ["north", "south", "hill", "lake"], timeout=0.05)
    shown = run(plan, lambda: THREE if nothing_left(six) else SIX)
    assert "Round 1/2: 3 of 3 sites" in shown
    assert "Round 2/2: 4 of 4 sites" in shown
    assert 0 < six.statement("east").epsilon < six.statement("north").epsilon <= 1


@pytest.mark.parametrize(
    ("claimed", "min_sites", "code"), [(THREE, 3, "too-few-sites"), (FOUR, 4, "weak-threshold")]
)
def test_the_quorum_is_of_the_approved_members_and_not_of_those_that_are_connected(
    six, claimed, min_sites, code
):
    plan = six.plan(members=FIVE, training=TRAINING | {"min-sites": 3})
    assert "No sum opens without 4 of them" in six.approve(plan, at=claimed)

    def train(job, grid):
        settings = replace(job.settings, out=str(six.folder / "out"), min_sites=min_sites)
        coordinate_deployment(grid, settings)

    assert lie(six, plan, claimed, train) == {code}


def test_a_study_cannot_leave_a_member_out(six):
    six.approve(plan := six.plan(ODDS, members=FOUR))
    assert lie(six, plan, THREE, first_sum) == {"too-few-sites"}


def test_a_colluder_from_outside_the_job_cannot_take_a_members_place(six):
    six.approve(plan := six.plan(ODDS, members=THREE))
    claimed = ("north", "south", "east")
    folder = six.site("west").approvals.rename(six.site("east").approvals)
    (approval,) = all_approvals(folder)
    terms = approval.terms.model_copy(update={"members": claimed})
    forged = approval.model_copy(update={"terms": terms})
    documents.replace({approval_file(folder, terms.job): forged})
    assert lie(six, plan, claimed, first_sum) == {"forged-cohort"}


def test_a_part_of_the_roster_has_secret_sharing_only(six):
    with pytest.raises(SettingError, match="a Paillier key is the whole roster's"):
        six.approve(six.plan(members=FIVE, aggregation="paillier"))
    pin = replace(open_policy(six.site("north")).pin(b""), schemes=["secret-share", "packed"])
    pin.among(SIX).require_scheme("packed")
    with pytest.raises(Refusal, match="scheme-not-allowed"):
        pin.among(FIVE).require_scheme("packed")


def test_members_are_checked_against_the_roster_and_the_sites_policy(six):
    for members, problem in {
        ("north", "south"): "3 or more",
        ("north", "south", "south"): "each once",
        ("north", "south", "moon"): "each once",
        ("south", "west", "east"): "not among this job's members",
    }.items():
        with pytest.raises((SettingError, FileError), match=problem):
            six.approve(six.plan(members=members))
    policy = six.site("north").policy
    policy.write_text("min-sites = 4\n" + policy.read_text())
    with pytest.raises(SettingError, match="min-sites of the policy"):
        six.approve(six.plan(members=THREE))


def test_each_kind_of_job_has_its_members_in_its_hash(parties):
    def terms(path):
        return read_job(path, parties.hub.read_roster()).terms

    for keys in ({}, {"training": TRAINING}):
        assert terms(parties.plan(**keys)).job != terms(parties.plan(members=THREE, **keys)).job
    before = terms(app := MarkingApp(parties.folder / "app").folder)
    with (app / "pyproject.toml").open("a") as file:
        file.write(f"\n[tool.flower-secure]\nmembers = {THREE}\n")
    assert (terms(app).members, terms(app).job == before.job) == (NAMES, False)
