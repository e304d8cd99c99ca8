"""A folder that is put back from a backup is noticed, and gets no ε back."""

import json
import shutil
from contextvars import copy_context

import httpx
import pytest
from flwr.proto.fleet_pb2 import PullMessagesRequest
from flwr.supercore.protobuf.client import ProtobufRequestContext
from starlette.testclient import TestClient

from flower_secure.clients.node import worker
from flower_secure.clients.node.supernode import Node
from flower_secure.consortium import session, status
from flower_secure.consortium.folders import SiteFolder
from flower_secure.consortium.jobs.study import StudyJob
from flower_secure.consortium.joining import ledger_of, open_policy
from flower_secure.consortium.records import Heads, all_records
from flower_secure.consortium.restoring import WitnessedNode
from flower_secure.consortium.running import read_job, run_job
from flower_secure.consortium.serving import Listeners
from flower_secure.errors import AuditError, FileError, LinkError, Refusal, RoundError
from flower_secure.flower.node_task import Answer
from flower_secure.flower.superlink import FLEET_PREFIX, SuperLink
from flower_secure.flower.uplink import ABOUT_PATH, Uplink
from flower_secure.privacy.accounting import GaussianEvent
from flower_secure.privacy.ledger_statement import read_statements
from flower_secure.trust.approval import all_approvals
from flower_secure.trust.certificates import read_point
from flower_secure.trust.identity import unlock_identity
from tests.consortium.parties import ODDS, command
from tests.consortium.test_approvals import Coordinator, grid_for
from tests.deployment.marking_app import MarkingApp


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


class North:
    """One site's node and the SuperLink's public port, both in this process."""

    def __init__(self, parties, monkeypatch):
        self.parties, self.site, self.is_reachable = parties, parties.site("north"), True
        roster = parties.hub.read_roster()
        self._link = SuperLink({n: read_point(k) for n, k in roster.access.node_keys.items()})
        self._roster = roster.fingerprint
        monkeypatch.setattr(Uplink, "about", lambda uplink: self._send(uplink, "GET", ABOUT_PATH))
        monkeypatch.setattr(Node, "run", lambda node, uplink: self._started(node, uplink))
        monkeypatch.setattr(Node, "_ask_worker", lambda _, task: self._work(task))
        monkeypatch.setattr("flower_secure.clients.node.supernode.wait_until", lambda _: None)
        monkeypatch.setattr("flower_secure.clients.node.supernode.WarmProcess", lambda _: None)

    def _send(self, uplink, method, path):
        if not self.is_reachable:
            raise LinkError("it cannot be reached")
        # New listeners, as after a restart.
        public = Listeners(self._link, self._roster, Heads(self.parties.hub.heads)).public
        request = httpx.Request(method, f"http://testserver{path}", content=b"")
        signed = ProtobufRequestContext("", PullMessagesRequest(), request)
        uplink.intercept(signed, lambda _: None)
        return TestClient(public).request(method, path, headers=dict(request.headers)).content

    def _started(self, node, uplink):
        self._node, self._uplink = node, uplink

    def _work(self, task):
        sent, config = [], {"secure-policy": str(self.site.policy)}
        order = worker.Order(
            policy=self.site.policy, node_config=config, folder=self.parties.folder
        )
        copy_context().run(worker.answer, order.model_dump_json(), task.to_bytes(), sent.append)
        return Answer.from_bytes(sent[0])

    def answer(self, task):
        answer = self._node.answer(task)
        self._send(self._uplink, "POST", f"{FLEET_PREFIX}/push-messages")
        return answer

    def start(self):
        command("site", "start", "--dir", self.site.folder)
        assert isinstance(self._node, WitnessedNode)

    def first_sum(self, plan, execution=1):
        coordinator = Coordinator(self.parties, plan, execution=execution)
        coordinator.grid.nodes[self.site.policy] = self
        coordinator.add_up(coordinator.first_asks())
        return coordinator

    def back_up(self):
        shutil.copytree(self.site.folder, self.parties.folder / "backup")

    def restore(self, name="north"):
        shutil.rmtree(self.site.folder)
        self.site = SiteFolder(self.parties.folder / name)
        shutil.copytree(self.parties.folder / "backup", self.site.folder)

    def repair(self, *flags):
        return command("site", "repair", "--dir", self.site.folder, "--yes", *flags)

    def spent(self):
        return {each.dataset: each.epsilon for each in read_statements(self.site.ledger)}

    def is_refused(self):
        with pytest.raises(Refusal, match="site repair"):
            self.start()
        return "site repair" in status.of_site(self.site).problems[-1]


@pytest.fixture
def north(parties, monkeypatch):
    return North(parties, monkeypatch)


@pytest.fixture
def begun(north, parties):
    """A study that was approved after the backup, and has had one sum."""
    north.back_up()
    parties.approve(plan := parties.plan(ODDS))
    north.start()
    coordinator = north.first_sum(plan)
    assert 0 < north.spent()["north"] < 0.9
    return plan, coordinator


@pytest.mark.parametrize("harm", ["restored", "elsewhere", "torn"])
def test_a_repair_charges_in_full_an_approval_that_the_backup_never_knew(north, begun, harm):
    north.is_reachable = False
    north.restore("moved" if harm == "elsewhere" else "north")
    assert north.is_refused()
    if harm == "torn":
        for file in (north.site.ledger, north.site.journal):
            file.write_bytes(file.read_bytes()[:5000])
    assert "charged in full" in north.repair()
    assert 1 <= north.spent()["north"] < 1.02
    assert "Job 'Untitled study'" in command("ledger", north.site.folder)
    north.is_reachable = True
    north.start()
    assert "nothing to repair" in north.repair()
    north.restore()
    assert north.is_refused()
    north.repair()
    assert 1 <= north.spent()["north"] < 1.02


def test_a_repaired_site_refuses_earlier_runs_and_executions(north, parties, begun, caplog):
    plan, earlier = begun
    north.restore()
    north.repair()
    parties.approve(plan, at=["north"])
    north.start()
    charged = north.spent()
    assert earlier.refused("no-reply") == 1
    assert "began before this site was repaired" in caplog.text
    with pytest.raises(RoundError, match="data-changed"):
        north.first_sum(plan)
    assert north.spent() == charged
    parties.approve(plan)
    north.first_sum(plan, execution=2)
    assert north.spent()["north"] > charged["north"]


def test_a_job_that_a_repair_overtakes_goes_on_to_say_that_it_needs_approval(
    north, parties, monkeypatch
):
    def open_run(*_):
        grids.append(grid := grid_for(parties, job))
        grid.nodes[north.site.policy] = north
        return grid, None

    def repair_once(line):
        if line.startswith("Sum 1 "):
            north.restore()
            north.repair()
            north.start()

    north.back_up()
    parties.approve(plan := parties.plan(ODDS))
    north.start()
    hub, job, grids = parties.hub, read_job(plan, parties.hub.read_roster()), []
    # Nothing watches for the restart, as when the node is back between two looks.
    monkeypatch.setattr(session.Session, "_open", open_run)
    monkeypatch.setattr(session, "_LOOK_SECONDS", 0)
    signer, out = unlock_identity(hub.identity, None), parties.folder / "out"
    with pytest.raises(RoundError, match="has not approved this job"):
        run_job(hub, job, signer, out, timeout=60, anew=False, show=repair_once)
    assert len(grids) == 2


@pytest.mark.parametrize("witness", ["lost", "restored"])
def test_the_coordinators_head_shows_a_lost_machine_whose_caps_are_charged(
    north, parties, home, witness
):
    with north.site.policy.open("a") as policy:
        policy.write('\n[data-sets.scans]\ndata = "../south.csv"\nepsilon-cap = 2.0\n')
    north.back_up()
    own = open_policy(north.site).witness
    shutil.copytree(own, home / "copy")
    parties.approve(plan := parties.plan(ODDS))
    north.start()
    north.first_sum(plan)
    north.restore()
    shutil.rmtree(own)
    if witness == "restored":
        shutil.copytree(home / "copy", own)
    assert north.is_refused()
    assert "WHOLE CAP" in north.repair()
    assert north.spent() == pytest.approx({"north": 3, "scans": 2}, rel=0.02)
    north.start()
    with pytest.raises(Refusal, match="budget-spent"):
        parties.approve(parties.plan(epsilon=0.01), at=["north"])


@pytest.mark.parametrize("harm", ["folder", "ledger", "machine", "machine, offline"])
def test_the_ledger_command_shows_no_older_copy_as_what_was_spent(north, parties, begun, harm):
    folder, ledger = north.site.folder, north.site.ledger
    assert f"Spent  ε = {north.spent()['north']:.3f}" in command("ledger", folder)
    assert command("ledger", ledger) == command("ledger", folder)
    if harm == "ledger":
        shutil.copyfile(parties.folder / "backup" / ledger.name, ledger)
    else:
        north.restore()
    if "machine" in harm:
        shutil.rmtree(open_policy(north.site).witness)
    north.is_reachable = harm == "machine"
    for path in (folder, ledger):
        with pytest.raises((Refusal, FileError), match="site repair"):
            command("ledger", path)
    north.repair()
    assert f"Spent  ε = {north.spent()['north']:.3f}" in command("ledger", folder)


def test_a_new_log_or_a_forged_head_raises_no_alarm(north, parties, begun):
    north.site.audit_log.rename(parties.folder / "old.jsonl")
    north.start()
    head = bytearray.fromhex((kept := parties.hub.heads / "north").read_text())
    head[8] = 1
    kept.write_text(head.hex())
    north.start()
    assert "nothing to repair" in north.repair()


def test_a_restore_under_a_running_node_brings_back_no_withdrawn_approval(north, parties):
    parties.approve(plan := parties.plan(ODDS))
    north.start()
    north.back_up()
    (approval,) = all_approvals(north.site.approvals)
    command("site", "withdraw", approval.terms.job, "--dir", north.site.folder)
    north.restore()
    with pytest.raises(RoundError):
        north.first_sum(plan)
    north.repair()
    assert (north.spent(), list(all_approvals(north.site.approvals))) == ({"north": 0}, [])


def test_a_restore_brings_back_no_approval_that_was_replaced(north, parties):
    app = MarkingApp(parties.folder / "app").folder
    parties.approve(app, "--exact", at=["north"])
    north.back_up()
    parties.approve(app, "--epsilon", 0.5, at=["north"])
    north.restore()
    assert north.is_refused()
    north.repair()
    assert not list(all_approvals(north.site.approvals))


def end_approval(north, plan, how):
    (approval,) = all_approvals(north.site.approvals)
    if how == "withdrawn":
        command("site", "withdraw", approval.terms.job, "--dir", north.site.folder)
    elif how == "replaced":
        north.parties.approve(plan, "--exact", at=["north"])
    elif how == "new roster":
        north.parties.admit(north.parties.join("east"))
        north.parties.accept("north")
    else:
        north.repair("--whole-cap")


def test_a_restore_brings_back_no_approval_of_an_earlier_roster(north, parties):
    parties.approve(plan := parties.plan(), at=["north"])
    north.back_up()
    end_approval(north, plan, "new roster")
    north.restore()
    assert north.is_refused()
    north.repair()
    assert not list(all_approvals(north.site.approvals))


def test_a_restore_brings_back_no_roster_that_was_replaced(north, parties):
    first = shutil.copy(parties.hub.roster, parties.folder / "first-roster.json")
    north.back_up()
    parties.admit(parties.join("east"))
    parties.accept("north")
    north.restore()
    assert north.is_refused()
    north.repair()
    with pytest.raises(Refusal, match="a later roster"):
        north.start()
    assert "a later roster" in status.of_site(north.site).problems[-1]
    for roster in (parties.hub.roster, first):  # The operator may return to an earlier one.
        parties.accept("north", roster)
        north.start()


@pytest.mark.parametrize("how", ["withdrawn", "replaced", "repaired"])
def test_an_approval_that_has_ended_does_not_come_back_by_itself(north, parties, how):
    parties.approve(plan := parties.plan(ODDS, epsilon="exact"), "--exact")
    north.back_up()
    end_approval(north, plan, how)
    north.start()
    shutil.rmtree(north.site.approvals)
    shutil.copytree(parties.folder / "backup" / "approvals", north.site.approvals)
    with pytest.raises(RoundError):
        north.first_sum(plan)
    assert north.is_refused()
    north.repair()
    north.start()


def test_a_witness_that_was_away_learns_of_a_withdrawal_afterwards(north, parties):
    parties.approve(plan := parties.plan(), at=["north"])
    north.back_up()
    away = (witness := open_policy(north.site).witness).rename(witness.with_name("away"))
    end_approval(north, plan, "withdrawn")
    away.rename(witness)
    north.start()
    north.restore()
    assert north.is_refused()


def test_a_witness_that_a_repair_made_anew_knows_the_last_roster(north, parties):
    north.back_up()
    parties.admit(parties.join("east"))
    parties.accept("north")
    shutil.rmtree(open_policy(north.site).witness)
    north.repair()
    north.restore()
    north.repair()
    with pytest.raises(Refusal, match="a later roster"):
        north.start()


def test_a_damaged_approval_stops_no_node_and_its_end_is_witnessed(north, parties):
    parties.approve(parties.plan(), at=["north"])
    north.back_up()
    (file,) = north.site.approvals.glob("*.json")
    file.write_text("{")
    north.start()
    parties.admit(parties.join("east"))
    parties.accept("north")
    north.restore()
    assert north.is_refused()


@pytest.mark.parametrize("how", ["withdrawn", "replaced", "new roster"])
def test_the_end_of_an_approval_does_not_hide_that_the_witness_is_lost(north, parties, how):
    parties.approve(plan := parties.plan(), at=["north"])
    shutil.rmtree(open_policy(north.site).witness)
    status.of_site(north.site)
    end_approval(north, plan, how)
    assert "WHOLE CAP" in north.repair()


def test_a_repair_puts_back_exact_figures_and_every_data_set(north):
    north.back_up()
    with north.site.policy.open("a") as policy:
        policy.write('\n[data-sets.scans]\ndata = "../south.csv"\nepsilon-cap = 2.0\n')
    for name in ("north", "scans"):
        ledger = ledger_of(open_policy(north.site), name)
        ledger.charge(7, [GaussianEvent(3.0, 0.1, 20)], unit="patient", mode="distributed")
        for _ in range(2):
            ledger.note_exact(8, "analysis", ["age"])
    before = read_statements(north.site.ledger)
    north.restore()
    north.repair()
    assert read_statements(north.site.ledger) == before


def test_a_data_set_that_the_repair_of_a_lost_machine_did_not_know_gets_no_cap_back(north, parties):
    policy = north.site.policy
    policy.write_text("disjoint-data-sets = true\n" + policy.read_text())
    north.repair("--whole-cap")
    with policy.open("a") as file:
        file.write('\n[data-sets.scans]\ndata = "../south.csv"\nepsilon-cap = 2.0\n')
    with pytest.raises(Refusal, match="budget-spent"):
        parties.approve(parties.plan(epsilon=0.1), "--data-set", "scans", at=["north"])
    policy.write_text(policy.read_text().replace("epsilon-cap = 2.0", "epsilon-cap = 2.5"))
    parties.approve(parties.plan(epsilon=0.1), "--data-set", "scans", at=["north"])
    assert north.spent() == pytest.approx({"north": 3, "scans": 2}, rel=0.02)


def test_a_repair_gives_no_patient_a_round_back(north):
    def train(limit):
        with ledger_of(open_policy(north.site)).transaction() as account:
            account.charge(7, [GaussianEvent(50.0)], unit="patient", mode="local", has_ids=True)
            return account.admit(["ann"], limit)

    assert train(3) == [0]
    north.back_up()
    assert train(3) == train(3) == [0]
    north.restore()
    north.repair()
    assert [train(3), train(4), train(4)] == [[], [0], []]
    with pytest.raises(Refusal, match="a restore lost the count"):
        train(2)
    north.repair("--whole-cap")
    ledger = ledger_of(open_policy(north.site))
    with pytest.raises(Refusal, match="a restore lost"), ledger.transaction() as account:
        account.admit(["bob"], 1000)


def test_audit_verify_says_where_a_repair_leaves_the_lines_that_a_log_lacks(north, parties):
    def add_up(execution):
        parties.approve(plan := parties.plan(ODDS, epsilon=0.5))
        coordinator = Coordinator(parties, plan, execution=execution, audit_log=hub)
        coordinator.grid.nodes[north.site.policy] = north
        coordinator.add_up(coordinator.first_asks())

    def verify(*logs):
        return command("audit", "verify", hub, *logs, "--roster", north.site.folder)

    hub = parties.hub.audit_log
    north.start()
    add_up(1)
    north.back_up()
    add_up(2)
    replaced = shutil.copy(north.site.audit_log, parties.folder / "replaced.jsonl")
    cut = shutil.copy(parties.folder / "backup/audit.jsonl", parties.folder / "cut.jsonl")
    with pytest.raises(AuditError, match=r"is missing: .* at line \d+$"):
        verify(cut)
    north.restore()
    assert "Keep the folder that the backup replaced" in north.repair()
    (aside,) = north.site.folder.glob("audit-until-*.jsonl")
    with pytest.raises(AuditError, match=r"is missing: .* If a repair"):
        verify(aside)
    north.start()
    add_up(3)
    with pytest.raises(AuditError, match=r"is missing: .* If a repair"):
        verify(cut, north.site.audit_log)
    assert "A new log was begun by 'north'. If a repair" in verify(north.site.audit_log)
    assert "repair" not in verify(replaced, north.site.audit_log)


def test_a_witness_inside_the_folder_is_refused(parties):
    words = ["--name", "east", "--data", parties.data("north"), "--epsilon-cap", 1]
    words += ["--dir", parties.folder / "east", "--witness", parties.folder / "east" / "notes"]
    with pytest.raises(FileError, match="must lie outside"):
        command("site", "join", parties.hub.invitation, *words)
    assert not (parties.folder / "east").exists()


def test_a_restored_coordinator_gets_back_its_roster_and_its_records(parties, monkeypatch):
    hub, backup = parties.hub, parties.folder / "backup"
    shutil.copytree(hub.folder, backup)
    fingerprint = parties.admit(parties.join("east"))
    monkeypatch.setattr(StudyJob, "conduct", lambda *_: [])
    command(
        "consortium",
        "run",
        hub.folder,
        parties.plan(epsilon="exact"),
        "--out",
        parties.folder / "out",
    )
    (record,) = all_records(hub.jobs)
    shutil.rmtree(hub.folder)
    backup.rename(hub.folder)
    with pytest.raises(FileError, match="consortium repair"):
        command("consortium", "serve", hub.folder, "--systemd")
    assert "consortium repair" in status.of_consortium(hub).problems[0]
    command("consortium", "repair", hub.folder)
    assert (hub.read_roster().fingerprint, all_records(hub.jobs)) == (fingerprint, [record])
    told = json.loads(command("consortium", "status", hub.folder, "--json"))
    assert (told["ok"], told["running"], len(told["problems"])) == (False, False, 1)
    assert [(job["exact"], job["finished"]) for job in told["jobs"]] == [(True, record.finished)]


def test_a_sites_status_is_json_whatever_is_wrong(north, begun):
    def told():
        return json.loads(command("site", "status", "--dir", north.site.folder, "--json"))

    found, spent = told(), north.spent()["north"]
    assert found["data_sets"] == {"north": {"spent": spent, "cap": 3}}
    assert [(each["epsilon"], each["used"]) for each in found["approvals"]] == [(1, True)]
    assert (found["running"], found["connected"], found["spent"]) == (False, [], spent)
    north.restore()
    assert "spent" not in told()
    north.site.policy.unlink()
    assert not told()["ok"]
