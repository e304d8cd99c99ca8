"""docs/tutorials/consortium.md, for three hospitals on loopback, and what may then go wrong."""

import json
import os
import re
import shutil
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import pytest
import tomli_w

from flower_secure.analyses import rehearse_study
from flower_secure.consortium.folders import CoordinatorFolder
from flower_secure.consortium.founding import AUTHORITY_CONTEXT
from flower_secure.privacy.ledger_statement import read_statements
from flower_secure.trust import certificates
from flower_secure.trust.documents import read
from flower_secure.trust.identity import PASSPHRASE_VARIABLE, AuthorityKey
from tests.consortium.parties import NAMES
from tests.consortium_files import PASSPHRASE
from tests.deployment.federation import PATIENCE_SECONDS, Process
from tests.studies import SCORE, tumours
from tests.tutorials import pattern_of

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/tutorials/consortium.md").read_text(encoding="utf-8")
APP = ROOT / "tests/consortium/app"


class Manual:
    def __init__(self, folder, cleanup):
        self.folder, self._cleanup, self.services, self.fingerprint = folder, cleanup, {}, ""
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"
        self.environment = os.environ | {PASSPHRASE_VARIABLE: PASSPHRASE, "PYTHONUTF8": "1"}
        self.environment |= {"PYTHONUNBUFFERED": "1", "TMPDIR": str(folder)}

    def section(self, heading, name="north"):
        block = re.search(rf"### {heading}\n.*?```console\n\$ (.*?)\n```", MANUAL, re.DOTALL)[1]
        script, *output = block.replace("127.0.0.1:8443", self.address).splitlines()
        script = re.sub("[0-9a-f]{64}", self.fingerprint, script).replace("north", name)
        return script, [line for line in output if line != "..." and name == "north"]

    def follow(self, heading, name="north"):
        script, expected = self.section(heading, name)
        printed = self.run(script)
        assert [x for x in expected if not re.search(pattern_of(x), printed)] == [], printed
        return printed

    def run(self, script, status=0):
        done = subprocess.run(
            ["bash", "-c", script],
            cwd=self.folder,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            timeout=PATIENCE_SECONDS,
        )
        assert status is None or done.returncode == status, f"{script}\n{done.stdout}"
        return done.stdout

    def launch(self, name, script, awaited=None):
        log = self.folder / f"{name}-{len(list(self.folder.glob('*.log')))}.log"
        process = self.services[name] = Process(script, log, self.environment)
        self._cleanup.callback(process.kill)
        if awaited:
            process.wait_until(lambda: awaited in process.log)
        return process

    def approve(self, words, at=NAMES):
        line = "flower-secure site approve {} --one-row-per-patient --yes --dir {} & pids+=($!)"
        each = "\n".join(line.format(words, name) for name in at)
        return self.run(f'{each}\nfor pid in "${{pids[@]}}"; do wait $pid || exit 1; done')

    def write_plan(self, file, epsilon, *covariates, outcome="diabetes"):
        odds = {"name": "odds", "kind": "regression", "outcome": outcome}
        plan = {"format": 1, "schema": "schema.toml", "epsilon": epsilon}
        analysis = [odds | {"covariates": covariates}]
        (self.folder / file).write_text(tomli_w.dumps(plan | {"analysis": analysis}))

    def results(self, out):
        return json.loads((self.folder / out / "results.json").read_text())

    def charges(self):
        found = [read_statements(self.folder / name / "ledger.db")[0] for name in NAMES]
        return [[event for run in each.runs for event in run.events] for each in found]


@pytest.fixture(scope="module")
def manual(tmp_path_factory):
    folder = tmp_path_factory.mktemp("consortium")
    shutil.copytree(ROOT / "examples/study", folder, dirs_exist_ok=True)
    rows = pd.read_csv(ROOT / "simulations/data/nhanes.csv")
    for at, name in enumerate(NAMES):
        rows[at::3].to_csv(folder / f"{name}.csv", index=False)
    with ExitStack() as cleanup:
        manual = Manual(folder, cleanup)
        manual.follow("The coordinator invites")
        for name in NAMES:
            manual.follow("Each hospital joins", name)
        manual.fingerprint = manual.follow("The coordinator admits them").splitlines()[-1]
        script, (serving,) = manual.section("The coordinator serves")
        manual.launch("hub", script, serving)
        for name in reversed(NAMES):
            script, expected = manual.section("Each hospital starts its node", name)
            node = manual.launch(name, script, "Connected")
        assert all(re.search(pattern_of(line), node.log) for line in expected), node.log
        yield manual


def test_the_manuals_study_runs_once(manual):
    unapproved = manual.run("flower-secure study plan.toml --consortium hub", status=1)
    assert "each of north, south, west has not approved this job" in unapproved
    manual.follow("Each hospital approves the plan")
    manual.approve("plan.toml", at=NAMES[1:])
    for policy in (manual.folder / name / "policy.toml" for name in NAMES):
        # The default padding would make the jobs of this file take a quarter of an hour.
        policy.write_text("reply-seconds = 0.5\n" + policy.read_text())
    manual.follow("The coordinator runs it")
    assert manual.results("out")["analyses"]["risk"]["auc"] > 0.7
    assert len(list(manual.folder.glob("*/results/*/risk.json"))) == 3
    again = "flower-secure study plan.toml --consortium hub --out again"
    assert "has used up" in manual.run(again, status=1)


def test_an_exact_study_outlasts_a_killed_node_and_superlink(manual):
    manual.write_plan("exact.toml", "exact", "age", "bmi", "male")
    manual.approve("exact.toml --exact")
    interrupt(manual, "flower-secure study exact.toml --consortium hub --out exact")
    files = [manual.folder / f"{name}.csv" for name in NAMES]
    assert manual.results("exact") == rehearse_study(manual.folder / "exact.toml", files).as_json()


def test_a_private_study_does_too_and_pays_once_for_each_sum(manual):
    manual.write_plan("noised.toml", 1.0, "age", "bmi")
    manual.approve("noised.toml")
    before = manual.charges()
    interrupt(manual, "flower-secure study noised.toml --consortium hub --out noised")
    results = manual.results("noised")
    added = [after[len(earlier) :] for earlier, after in zip(before, manual.charges(), strict=True)]
    assert [len(events) for events in added] == [results["sums"]] * 3
    age = next(term for term in results["analyses"]["odds"]["terms"] if term["term"] == "age")
    assert 0.03 < age["estimate"] < 0.09  # The pooled rows give 0.06.


def test_a_paper_validates_a_frozen_model_that_only_the_approvals_keep(manual):
    (paper := manual.folder / "paper").mkdir()
    files, plan = [paper / f"{name}.csv" for name in NAMES], paper / "gbsg.toml"
    for seed, file in enumerate(files):
        tumours(230, seed).to_csv(file, index=False)
    text, model = (ROOT / "examples/papers/gbsg.toml").read_text(), paper / "risk.safetensors"
    plan.write_text(text)
    shutil.copy(SCORE, model)
    expected = rehearse_study(plan, files, out=paper / "out").analyses
    plan.write_text('schema = "out/private/schema.toml"\n' + text)
    for name in NAMES:
        printed = manual.approve(f"{plan} --exact --data paper/{name}.csv", at=[name])
    assert f"SHA-256 is {expected['external']['model_sha256']}" in " ".join(printed.split())
    assert "size_band is size cut at 21, 51." in printed
    # The nodes have no way to the coordinator's copy.
    shutil.move(paper, manual.folder / "moved")
    manual.run("flower-secure study moved/gbsg.toml --consortium hub --out validated")
    shutil.move(manual.folder / "moved", paper)
    assert manual.results("validated")["analyses"] == expected


def interrupt(manual, script):
    study = manual.launch("study", script, "Sum 1 ")
    manual.services["south"].kill()
    manual.launch("south", "flower-secure site start --dir south")
    study.wait_until(lambda: "Sum 3 " in study.log)
    manual.services["hub"].kill()
    study.wait_until(lambda: "Waiting for the SuperLink" in study.log)
    manual.launch("hub", "flower-secure consortium serve hub")
    study.wait_until(lambda: study.ended)
    assert "The report is" in study.log, study.log


def test_the_packaged_app_and_an_approved_bundle_train(manual):
    manual.approve("training.toml")
    printed = manual.run("flower-secure consortium run hub training.toml --out model")
    assert "Round 10/10: 3 of 3 sites" in printed
    assert (manual.folder / "model/model.safetensors").exists()
    script = f"flower-secure consortium run hub {APP} --run-config \"out='bundle.npy'\""
    assert "has not approved" in manual.run(script, status=1)
    manual.approve(f"{APP} --epsilon 0.5")
    manual.run(script)
    assert (manual.folder / "bundle.npy").exists()
    assert "exists already" in manual.run(script, status=1)
    assert "approval-used" in manual.run(f"{script} --out again", status=1)


def test_the_public_port_starts_no_run_and_registers_no_node(manual):
    authority = json.loads((manual.folder / "hub/invitation.json").read_text())["authority"]
    (manual.folder / "ca.crt").write_text(authority)
    connection = {"address": manual.address, "root-certificates": str(manual.folder / "ca.crt")}
    (home := manual.folder / "outsider").mkdir()
    (home / "config.toml").write_text(tomli_w.dumps({"superlink": {"public": connection}}))
    manual.run('ssh-keygen -q -t ecdsa -b 384 -N "" -f stranger')
    for words, route in (
        (f"run {APP} public", "start-run"),
        ("supernode register stranger.pub public", "register-node"),
    ):
        assert "success" not in manual.run(f"FLWR_HOME={home} flwr {words}", status=1).lower()
        assert re.search(f"Refused 'POST /v1/control/{route}", manual.services["hub"].log)


def test_every_log_verifies(manual):
    manual.follow("Anyone checks the logs")


def test_status_names_an_expired_certificate_and_renewal_mends_it(manual):
    assert "Has approved 'Diabetes among" in manual.run("flower-secure consortium status hub")
    spent = read_statements(manual.folder / "north/ledger.db")[0].epsilon
    assert f"Spent ε = {spent:.3f}" in manual.run("flower-secure site status --dir north")
    hub, key = CoordinatorFolder.at(manual.folder / "hub"), certificates.new_key()
    secret = read(hub.authority_key, AuthorityKey).lock.open(AUTHORITY_CONTEXT, PASSPHRASE)
    old = certificates.issue(certificates.read_private_pem(secret), key, "127.0.0.1", days=-0.5)
    (draft := manual.folder / "old.pem").write_bytes(old.encode() + certificates.private_pem(key))
    served = manual.services["hub"]
    draft.replace(hub.certificate)
    served.wait_until(lambda: served.log.count("Serving") == 2)
    assert "has expired" in manual.run("flower-secure site status --dir north", status=1)
    assert "consortium renew" in manual.run("flower-secure consortium status hub", status=1)
    connections = served.log.count("north is connected")
    manual.run("flower-secure consortium renew hub")
    served.wait_until(lambda: served.log.count("north is connected") > connections)
    manual.run("flower-secure site status --dir north")


def test_a_hospital_that_left_is_shut_out_and_the_others_go_on(manual):
    fingerprint = manual.run("flower-secure consortium remove hub west").splitlines()[-1]
    west = manual.services["west"]
    west.wait_until(lambda: "does not admit this node" in west.log)
    assert "another roster" in manual.run("flower-secure site status --dir north", status=1)
    for name in NAMES[:2]:
        words = f"--dir {name} --roster hub/roster.json --fingerprint {fingerprint}"
        assert "uses this roster from now on" in manual.run(f"flower-secure site start {words}")
    # All three have had an exact study of these columns, so the difference would be west's.
    manual.write_plan("again.toml", "exact", "male")
    refused = manual.run("flower-secure study again.toml --consortium hub --out pair", status=1)
    assert "exact-difference" in refused
    manual.write_plan("pair.toml", "exact", "pulse", outcome="smoked")
    manual.approve("pair.toml --exact", at=NAMES[:2])
    manual.run("flower-secure study pair.toml --consortium hub --out pair")
    assert manual.results("pair")["sites"] == 2
    manual.services["hub"].kill()
    assert "port is closed" in manual.run("flower-secure site status --dir north", status=1)
