"""The files in 1/ were written by release 0.1.0, and every later release must open them.

Never write one again. Their data are made up, and their keys protect nothing.
"""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Context, RecordDict
from flwr.serverapp.strategy import FedAdam

from flower_secure.clients import PersonalHead
from flower_secure.errors import FileError, Refusal
from flower_secure.privacy.accounting import GaussianEvent
from flower_secure.privacy.ledger import Ledger
from flower_secure.protocol import wire
from flower_secure.simulations.tables import load_schema
from flower_secure.strategies import SecretShareStrategy
from flower_secure.training.output import read_summary
from flower_secure.training.scoring import score_file
from flower_secure.trust import documents, journal
from flower_secure.trust.audit import chain
from flower_secure.trust.audit.checking import check_transcript, compare
from flower_secure.trust.audit.reading import PublicFiles, read_log
from flower_secure.trust.audit.writing import data_fingerprint
from flower_secure.trust.identity import unlock_identity
from flower_secure.trust.keyring import open_share
from flower_secure.trust.policy import load_policy
from flower_secure.trust.roster import Card, Roster, read_key
from tests.grid import LocalGrid, first_model, message_app, record, tensors

SITES = ("north", "south", "west")


@pytest.fixture
def folder(tmp_path):
    """A copy to write to, with the mode that git does not keep."""
    copy = shutil.copytree(Path(__file__).with_name("1"), tmp_path / "1")
    for file in copy.iterdir():
        file.chmod(0o600)
    return copy


def identity(folder):
    unlocked = unlock_identity(folder / "identity.json", folder / "passphrase")
    assert unlocked.card == documents.read(folder / "card.json", Card)
    assert unlocked.name == "north"
    return unlocked


def roster(folder):
    parties = documents.read(folder / "roster.json", Roster)
    assert [card.name for card in parties.cards] == [*SITES, "coordinator"]
    assert parties.fingerprint.startswith("f81b58894ebb8d51")
    return parties


def key(folder):
    public = read_key(folder / "key.json", roster(folder))
    assert (public.epoch, public.threshold, public.holders, public.bits) == (1, 2, SITES, 2048)
    return public


def share(folder):
    assert open_share(folder / "share.json", key(folder), identity(folder)).holder == 0


def policy(folder):
    read = load_policy(folder / "policy.toml")
    assert (read.name, read.min_sites, read.metrics) == ("north", 3, ("loss",))
    assert read.schemes == ("secret-share", "packed", "lattice")
    assert read.dp.ledger == Ledger(folder / "ledger.db", "ward", 4.0)


def claims(folder):
    name = "claim/open/9223372036854775819/204e8ef859173e24/train"
    assert not journal.advance(folder / "journal.db", name, 1)
    assert journal.advance(folder / "journal.db", name, 2)


def ledger(folder):
    kept = Ledger(folder / "ledger.db", "ward", 4.0)
    assert kept.events(7) == [GaussianEvent(2.0, 0.1, 10)]
    with kept.transaction(create=False) as account:
        assert account.progress(7) == "1"
        assert account.admit(["p1", "p2"], limit=1) == [1]
    with pytest.raises(Refusal, match="ledger-unit"):
        kept.charge(8, [GaussianEvent(9.0, 0.1, 1)], unit="site", mode="local")


def audit_logs(folder):
    public = PublicFiles([folder])
    logs = [read_log(folder / name, public) for name in ["audit.jsonl", "coordinator.jsonl"]]
    compare(logs)
    assert [log.lines[-1].party for log in logs] == ["north", "coordinator"]
    head = chain.Chain(folder / "audit.jsonl", durable=False).append({"event": "refusal"})
    assert head[:2] == ("c077821846b8305d", len(logs[0].lines) + 1)


def transcript(folder):
    public = PublicFiles([folder])
    logs = [read_log(folder / "coordinator.jsonl", public)]
    shown = check_transcript(folder / "sum.transcript", logs, public)
    assert shown.endswith("signed by north, south, west")


def checkpoint(folder):
    """The third round comes out right only with FedAdam's moments from the first two."""
    path = folder / "checkpoint.safetensors"
    strategy = SecretShareStrategy(FedAdam(), checkpoint=path, resume=True)
    result = strategy.start(LocalGrid(message_app()), record(first_model()), 3)
    assert [report.round for report in strategy.reports if report.purpose == "train"] == [3]
    expected = [0.156228, -0.202571, -0.073116, 0.240076, 0.209246]
    np.testing.assert_allclose(tensors(result.arrays)["b"], expected, atol=1e-5)


def personal_head(folder):
    context = Context(1, 1, {"personal-head": str(folder / "head.safetensors")}, RecordDict(), {})
    state = {"body": np.zeros(2, "f4"), "head": np.zeros(2, "f4")}
    whole = PersonalHead(state, ["head"], context, private=True).join([state["body"]])
    assert whole["head"].tolist() == [1.5, -2]


def schema(folder):
    read = load_schema(folder / "schema.toml")
    assert (read.label, read.drafted, read.column("age").bounds) == ("ill", True, (0, 120))
    assert read.column("smoker").levels == ("no", "yes")


def model(folder):
    text, _ = score_file(folder / "model.safetensors", folder / "ward.csv")
    risks = [float(line.split(",")[1]) for line in text.splitlines()[1:]]
    assert risks == pytest.approx([0.199534, 0.45742, 0.541802, 0.629443, 0.464122], abs=1e-5)


def summary(folder):
    read = read_summary(folder)
    assert (read["rounds"], len(read["sites"]), read["delta"]) == (2, 3, 1e-5)
    assert (read["auc"], read["epsilon"]) == pytest.approx((0.7588, 1.9989), abs=1e-4)


OPENERS = {
    "audit.jsonl": audit_logs,
    "card.json": identity,
    "checkpoint.safetensors": checkpoint,
    "coordinator.jsonl": audit_logs,
    "head.safetensors": personal_head,
    "identity.json": identity,
    "journal.db": claims,
    "key.json": key,
    "ledger.db": ledger,
    "model.safetensors": model,
    "policy.toml": policy,
    "roster.json": roster,
    "schema.toml": schema,
    "share.json": share,
    "sum.transcript": transcript,
    "summary.json": summary,
}


NEWEST = {
    "head.safetensors": 2,
    "model.safetensors": 2,
    "ledger.db": 2,
    "sum.transcript": wire.VERSION,
}


def raise_version(path):
    """Make the file one of the first format that is too new, and keep its checksum right."""
    content = path.read_bytes()
    if path.suffix == ".db":
        with closing(sqlite3.connect(path)) as database:
            database.execute(f"PRAGMA user_version = {NEWEST.get(path.name, 1) + 1}")
    elif path.suffix == ".transcript":
        body = content[:4] + (wire.VERSION + 1).to_bytes(2) + content[6:-32]
        path.write_bytes(body + sha256(body).digest())
    elif path.suffix == ".jsonl":
        line = json.loads(content.splitlines()[0]) | {"format": 2}
        path.write_bytes(chain.canonical(line | {"hash": chain.line_hash(line)}) + b"\n")
    else:
        # The model's file also holds a schema, whose version is left as it is.
        pattern = rb"(format = )1" if path.suffix == ".toml" else rb'(format\\?": ?"?)1'
        path.write_bytes(
            re.sub(pattern, rb"\g<1>%d" % (NEWEST.get(path.name, 1) + 1), content, count=1)
        )


@pytest.mark.parametrize("name", OPENERS)
def test_a_sample_opens(name, folder):
    OPENERS[name](folder)


@pytest.mark.parametrize("name", OPENERS)
def test_a_newer_format_is_refused_by_name(name, folder):
    raise_version(folder / name)
    newest = NEWEST.get(name, 1)
    message = f"{name} is a .* of format {newest + 1}, .* reads up to format {newest}: upgrade"
    with pytest.raises((FileError, Refusal), match=message):
        OPENERS[name](folder)


def test_a_fingerprint_key_gives_the_same_fingerprints(folder):
    assert data_fingerprint(folder / "fingerprint.key", [b"made up"]).startswith("de68297b21237144")
