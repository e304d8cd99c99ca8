"""docs/how-to/consortium-by-hand.md, from the first command to the last."""

import json
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.deployment.federation import Federation, Run
from tests.deployment.marking_app import MarkingApp

pytestmark = pytest.mark.slow

APP = Path(__file__).parents[2] / "examples" / "consortium"
NAMES = ["north", "south", "west"]


class Consortium:
    """The people of the manual, who carry files and fingerprints from machine to machine."""

    def __init__(self, federation):
        self.federation, self.coordinator = federation, federation.coordinator
        self.coordinator.environment["SITE"] = "coordinator"
        self.sites = [federation.add_site(n, {"partition-id": i}) for i, n in enumerate(NAMES)]
        self.parties = [self.coordinator, *(site.party for site in self.sites)]

    def set_up(self):
        offline = self.federation.add_party("first-ceremony")
        for party in self.parties:
            party.environment["PASSPHRASE_FILE"] = str(party.folder / "passphrase")
            # A node that is killed leaves its private folder behind.
            party.environment["TMPDIR"] = str(party.folder)
            party.environment["APP"] = str(shutil.copytree(APP, party.folder / "app"))
            party.follow("Make an identity")
            shutil.copy(party.folder / f"{party.folder.name}.card.json", offline.folder)
        roster = first_fingerprint(offline.follow("Assemble the roster"))
        self._hold_ceremony(offline, "Deal the key", "epoch-1")
        for site in self.sites:
            bundle = site.party.follow("Review the app").strip()
            site.party.follow("Write the policy", ROSTER=roster, BUNDLE=bundle)
            site.heading = "Start the hospital's node"
        self.federation.start(*self.sites)

    def train(self):
        run = Run(self.coordinator, self.coordinator.launch("Train a model"))
        assert run.finish()[0] == "finished:completed", run.process.log
        return np.load(self.coordinator.folder / f"model-{run.id}.npy")

    def rotate(self):
        offline = self.federation.add_party("second-ceremony")
        for name in ("key.json", "roster.json"):
            shutil.copy(self.coordinator.folder / "keys" / name, offline.folder)
        self._hold_ceremony(offline, "Rotate the key", "epoch-2")

    def audit(self):
        auditor = self.sites[0].party
        (auditor.folder / "logs").mkdir()
        for party in self.parties:
            copy = auditor.folder / "logs" / f"{party.folder.name}.jsonl"
            shutil.copy(party.folder / "audit.jsonl", copy)
        shutil.copytree(self.coordinator.folder / "transcripts", auditor.folder / "transcripts")
        return auditor.follow("Check the audit logs")

    def _hold_ceremony(self, offline, heading, out):
        key = first_fingerprint(offline.follow(heading))
        for party in self.parties:
            (party.folder / out).mkdir()
            for name in ("roster.json", "key.json"):
                shutil.copy(offline.folder / out / name, party.folder / out)
            for share in (offline.folder / out).glob(f"{party.folder.name}.share.json"):
                shutil.move(share, party.folder / out)
            party.follow("Install the key", CEREMONY=out, KEY=key)


def first_fingerprint(printed):
    return re.search(r"fingerprint +([0-9a-f]{64})", printed)[1]


def audit_lines(party):
    return [json.loads(line) for line in (party.folder / "audit.jsonl").read_text().splitlines()]


def plain_mean():
    task = runpy.run_path(str(APP / "readmission" / "task.py"))
    tables = [task["load_patients"](hospital) for hospital in range(len(NAMES))]
    updates = [task["fit"](np.zeros(4), *table) for table in tables]
    return np.average(updates, axis=0, weights=[len(outcomes) for _, outcomes in tables])


@pytest.fixture(scope="module")
def consortium(tmp_path_factory):
    with Federation(tmp_path_factory.mktemp("consortium")) as federation:
        consortium = Consortium(federation)
        consortium.set_up()
        yield consortium


def test_an_unapproved_bundle_never_runs_and_the_coordinator_is_told_why(consortium, tmp_path):
    app = MarkingApp(tmp_path / "app")
    status, details = consortium.federation.run(app.folder).finish()
    assert not app.ran
    assert status == "finished:failed"
    assert "has not approved this app bundle" in details
    for site in consortium.sites:
        digest = site.party.follow("Review the app", APP=str(app.folder)).strip()
        assert f"approved-bundles does not list {digest}" in site.process.log
        assert audit_lines(site.party)[-1]["code"] == "unapproved-bundle"


def test_three_hospitals_train_rotate_their_key_train_again_and_audit(consortium):
    first = consortium.train()
    consortium.rotate()
    second = consortium.train()
    np.testing.assert_allclose([first, second], [plain_mean()] * 2, rtol=0, atol=1e-6)

    verdict = consortium.audit()
    assert "The logs do not contradict each other." in verdict
    for party in consortium.parties:
        assert f"an unbroken chain, signed by {party.folder.name} " in verdict
        assert {line.get("key_epoch") for line in audit_lines(party)} >= {1, 2}
