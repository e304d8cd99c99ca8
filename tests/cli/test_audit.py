"""`audit verify`, on the logs of real runs that are then tampered with."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

from flower_secure.cli.main import app
from flower_secure.errors import AuditError, FileError
from flower_secure.protocol import wire
from flower_secure.protocol.paillier_pinned import Transcript
from flower_secure.trust import documents
from flower_secure.trust.audit import chain
from flower_secure.trust.keyring import Keyring
from flower_secure.trust.roster import Roster
from tests.consortium_files import COORDINATOR, make_consortium
from tests.grid import message_app
from tests.pinned import altered
from tests.pinned_grid import grid_of, lines_of, log_of, under_message_api

PARTIES = [COORDINATOR, "site-0", "site-1", "site-2"]
either_side = pytest.mark.parametrize(
    ("party", "witness"), [("site-0", COORDINATOR), (COORDINATOR, "site-0")]
)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    files = make_consortium(tmp_path_factory.mktemp("consortium"))
    saved = files.folder / "transcripts"
    under_message_api(files, "packed", grid_of(files, message_app()), transcripts=saved)
    return files


@pytest.fixture
def files(original, tmp_path):
    return replace(original, folder=shutil.copytree(original.folder, tmp_path / "copy"))


def verify(files, *parties, roster=None, transcript=None):
    arguments = [log_of(files, party) for party in parties]
    arguments += ["--roster", roster] if roster else []
    arguments += ["--transcript", transcript] if transcript else []
    command = ["audit", "verify", *map(str, arguments)]
    return CliRunner().invoke(app, command, catch_exceptions=False).output


def fails_at(party, line, finding=""):
    return pytest.raises(AuditError, match=f"{party}/audit.jsonl, line {line} .*{finding}")


def rewrite(files, party, lines, signer=None):
    """Write a new chain, as a forger would who knows the format."""
    previous, written = "", []
    for number, line in enumerate(lines, 1):
        line |= {"line": number, "previous": previous}
        if signer is not None:
            line["signature"] = signer.sign(chain.statement(line)).hex()
        line["hash"] = previous = chain.line_hash(line)
        written.append(chain.canonical(line) + b"\n")
    log_of(files, party).write_bytes(b"".join(written))


def test_sound_logs_pass_and_it_says_what_was_not_checked(files):
    output = verify(files, *PARTIES, roster=files.roster)
    assert all(f"signed by {party} " in output for party in PARTIES)
    assert "not given" not in output
    alone = verify(files, "site-0")
    assert "NOT checked" in alone
    assert "not given: 1, such as of 'coordinator'" in alone
    assert "cut off" in alone


@either_side
def test_editing_removing_or_reordering_any_line_names_it(files, party, witness):
    path = log_of(files, party)
    lines = path.read_bytes().splitlines(keepends=True)
    for at, line in enumerate(lines):
        before, after = lines[:at], lines[at + 1 :]
        edits = [(b'"key_epoch":1', b'"key_epoch":2'), (b"{", b'{"run":"5",'), (b"}\n", b"\n")]
        versions = [[*before, line.replace(*edit, 1), *after] for edit in edits]
        if after:
            versions += [before + after, [*before, after[0], line, *after[1:]]]
        for version in versions:
            path.write_bytes(b"".join(version))
            with fails_at(party, at + 1):
                verify(files, party)


def test_a_removed_line_is_told_apart_from_a_replaced_one(files):
    path = log_of(files, "site-0")
    first, _, *rest = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join([first, *rest]))
    with fails_at("site-0", 2, "removed or moved.*written as line 3"):
        verify(files, "site-0")


def test_a_log_that_is_not_there_is_named(files):
    log_of(files, "site-0").unlink()
    with pytest.raises(FileError, match=r"site-0/audit\.jsonl cannot be read: No such file"):
        verify(files, "site-0")


@pytest.mark.parametrize("option", ["roster", "transcript"])
def test_an_empty_folder_does_not_pass_for_a_check(files, tmp_path, option):
    (empty := tmp_path / "empty").mkdir()
    with pytest.raises(FileError, match=f"empty holds no {option}"):
        verify(files, COORDINATOR, **{option: empty})


def test_a_key_does_not_pass_for_a_roster(files):
    with pytest.raises(FileError, match="a key was given, and no roster"):
        verify(files, COORDINATOR, roster=Keyring(files.roster.parent).key)


def test_a_line_with_a_new_hash_breaks_the_chain(files):
    lines = lines_of(log_of(files, "site-0"))
    lines[1]["round"] = 9
    lines[1]["hash"] = chain.line_hash(lines[1])
    log_of(files, "site-0").write_bytes(b"".join(chain.canonical(line) + b"\n" for line in lines))
    with fails_at("site-0", 3, "line 2"):
        verify(files, "site-0")


@either_side
def test_cutting_off_any_number_of_lines_shows_against_another_log(files, party, witness):
    path = log_of(files, party)
    lines = path.read_bytes().splitlines(keepends=True)
    for kept in range(len(lines)):
        path.write_bytes(b"".join(lines[:kept]))
        with fails_at(party, kept + 1, "is missing"):
            verify(files, party, witness)


def test_a_run_that_was_killed_does_not_fail_the_runs_after_it(files):
    def kill(message):
        raise KeyboardInterrupt

    grid = grid_of(files, message_app(), 2)
    grid.loses = lambda message: len(grid.sent) == 8 and kill(message)
    with pytest.raises(KeyboardInterrupt):
        under_message_api(files, "secret-share", grid)
    under_message_api(files, "secret-share", grid_of(files, message_app(), 3))
    assert "round 1 of run 2 has no outcome" in verify(files, *PARTIES)


@either_side
def test_a_rewritten_chain_fails_its_signatures_and_another_log(files, party, witness):
    lines = lines_of(log_of(files, party))
    lines[1]["time"] = "2001-01-01"
    rewrite(files, party, lines)
    with fails_at(party, 2, "signature"):
        verify(files, party, roster=files.roster)
    rewrite(files, party, lines, files.unlock(party))
    verify(files, party, roster=files.roster)
    with fails_at(party, r"\d+", "changed"):
        verify(files, witness, party)


@either_side
@pytest.mark.parametrize("disguise", [{}, {"roster": None}, {"party": None}])
def test_signatures_cannot_be_stripped(files, party, witness, disguise):
    lines = lines_of(log_of(files, party))
    del lines[-1]["signature"]
    lines[-1] |= disguise
    rewrite(files, party, lines)
    with fails_at(party, len(lines)):
        verify(files, party, roster=files.roster)


@pytest.mark.parametrize(("forger", "role"), [("site-1", "site"), (COORDINATOR, "coordinator")])
def test_another_party_cannot_sign_a_line_into_a_sites_log(files, forger, role):
    lines = lines_of(log_of(files, "site-0"))
    lines[-1] |= {"party": forger, "role": role}
    lines[-1]["signature"] = files.unlock(forger).sign(chain.statement(lines[-1])).hex()
    rewrite(files, "site-0", lines)
    with fails_at("site-0", len(lines)):
        verify(files, "site-0", roster=files.roster)


@pytest.mark.parametrize(("party", "name"), [("site-0", "stranger"), (COORDINATOR, "site-1")])
def test_a_log_cannot_be_signed_under_another_name(files, party, name):
    lines = [line | {"party": name} for line in lines_of(log_of(files, party))]
    rewrite(files, party, lines, files.unlock(party))
    with fails_at(party, 1, f"is of {name}, who is no .* of its roster"):
        verify(files, party, roster=files.roster)


@pytest.mark.parametrize(
    ("field", "value", "other", "finding"),
    [
        ("plan", "0" * 64, "site-1", "another plan for the same sum"),
        ("summed", ["site-0", "site-1"], "site-1", "another list"),
        ("summed", ["site-0", "site-1"], COORDINATOR, "another list"),
        ("plan", "0" * 64, COORDINATOR, "coordinator's log lacks"),
        ("contributed", False, COORDINATOR, "no such contribution"),
    ],
)
def test_a_log_that_was_begun_anew_is_still_compared_by_plan(files, field, value, other, finding):
    lines = [line | {"log": "0" * 16} for line in lines_of(log_of(files, "site-0"))]
    lines = [line | {field: value} if field in line else line for line in lines]
    rewrite(files, "site-0", lines, files.unlock("site-0"))
    with pytest.raises(AuditError, match=finding):
        verify(files, "site-0", other, roster=files.roster)


def test_one_model_sent_twice_with_a_site_left_out_is_pointed_out(tmp_path):
    files = make_consortium(tmp_path, 4)
    under_message_api(files, "secret-share", grid_of(files, message_app()))
    assert "overlapping" not in verify(files, "site-0")
    grid = grid_of(files, message_app(), 2)
    del grid.apps[103]
    under_message_api(files, "secret-share", grid)
    assert "overlapping sets of sites" in verify(files, "site-0")
    assert "overlapping sets of sites" in verify(files, COORDINATOR)


def test_old_records_verify_after_a_member_left_and_the_key_was_rotated(files):
    roster = documents.read(files.roster, Roster).without("site-2")
    files.deal(roster, 2)
    files.full = ["site-0", "site-1"]
    for name in files.full:
        files.edit_policy(name, roster_fingerprint=roster.fingerprint)
    saved = files.folder / "transcripts"
    under_message_api(files, "packed", grid_of(files, message_app(), 2), transcripts=saved)
    output = verify(files, *PARTIES, roster=files.roster.parent, transcript=saved)
    assert output.count("signed by site-0, site-1, site-2\n") == 2
    assert output.count("signed by site-0, site-1\n") == 2
    with fails_at("site-0", 1, "needs the roster"):
        verify(files, "site-0", roster=files.roster)


def test_a_transcript_shows_that_the_logged_sum_is_not_the_true_one(files):
    lines = lines_of(log_of(files, COORDINATOR))
    lines[-1]["opened"][0]["sum"] = "0" * 64
    rewrite(files, COORDINATOR, lines, files.unlock(COORDINATOR))
    with fails_at(COORDINATOR, len(lines), "sum of the signed contributions"):
        verify(files, *PARTIES, roster=files.roster.parent, transcript=files.folder / "transcripts")


def test_a_transcript_that_was_changed_or_cannot_be_checked_fails(files):
    path, keys = next((files.folder / "transcripts").iterdir()), files.roster.parent
    with pytest.raises(AuditError, match="needs the roster and the key of epoch 1"):
        verify(files, COORDINATOR, roster=files.roster, transcript=path)
    with pytest.raises(AuditError, match="no given log"):
        verify(files, "site-0", roster=keys, transcript=path)
    saved = wire.decode(path.read_bytes(), Transcript)
    first, second, third = saved.contributions
    for offered in [(first, second), (first, second, altered(third, share=first.share))]:
        path.write_bytes(wire.encode(altered(saved, contributions=offered)))
        with pytest.raises(AuditError, match="does not hold"):
            verify(files, COORDINATOR, roster=keys, transcript=path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(AuditError, match="damaged"):
        verify(files, COORDINATOR, roster=keys, transcript=path)


def test_the_command_exits_non_zero_with_one_line(files):
    path = log_of(files, "site-0")
    path.write_text(path.read_text().replace('"line":3,', '"line":3, '))
    command = [Path(sys.executable).with_name("flower-secure"), "audit", "verify", path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith(f"flower-secure: {path}, line 3 was edited")
    assert result.stderr.count("\n") == 1


def test_a_sum_in_a_run_that_no_sites_log_has_is_pointed_out(files):
    assert "no line of that run" not in verify(files, *PARTIES)
    lines = lines_of(log_of(files, COORDINATOR))
    outcome = next(line for line in lines if line.get("opened"))
    opened = [{"plan": "ab" * 32, "summed": outcome["opened"][0]["summed"]}]
    rewrite(files, COORDINATOR, [*lines, outcome | {"run": "777", "heads": {}, "opened": opened}])
    assert "no line of that run" in verify(files, *PARTIES)
    assert "no line of that run" not in verify(files, COORDINATOR)
