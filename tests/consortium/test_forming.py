"""`create`, `join`, `admit`, `remove` and the checks of `start`."""

import json
import shlex

import pytest

from flower_secure.consortium.folders import access_of
from flower_secure.errors import FileError, SettingError
from flower_secure.trust import documents
from flower_secure.trust.policy import load_policy
from flower_secure.trust.roster import Roster
from tests.consortium.parties import NAMES, Parties, command
from tests.consortium_files import PASSPHRASE


def forged(parties, **changes):
    """Write a sound roster that differs from the real one, as a coordinator could."""
    real = parties.hub.read_roster()
    fields = real.model_dump()
    for key, value in changes.items():
        (fields if key in fields else fields["access"])[key] = value
    documents.replace({(path := parties.folder / "forged.json"): Roster.model_validate(fields)})
    return path


@pytest.fixture
def other(tmp_path):
    (tmp_path / "other").mkdir()
    return Parties.form(tmp_path / "other").hub.read_roster()


def test_what_is_sent_holds_no_secret_and_the_rest_is_private(parties):
    sent = [parties.hub.invitation, parties.hub.roster, parties.site("north").card]
    assert not any(word in file.read_text() for file in sent for word in ("PRIVATE", "lock"))
    north, hub = parties.site("north"), parties.hub
    secrets = [north.node_key, north.identity, hub.authority_key, hub.certificate, hub.identity]
    assert {file.stat().st_mode & 0o777 for file in secrets} == {0o600}
    assert "PRIVATE" not in hub.authority_key.read_text()


def test_the_policy_is_strict(parties):
    policy = load_policy(parties.site("north").policy)
    rules = policy.dp
    assert (rules.evaluate, rules.changed_update, rules.exact) == ("noised", "refuse", [])
    assert (rules.ledger.cap, rules.colluders, policy.min_sites) == (3, 1, 3)
    assert (policy.schemes, policy.allow, policy.compression) == (("secret-share",), (), False)


def test_a_roster_with_another_fingerprint_is_refused_and_logged(parties, other):
    real, keys = parties.hub.read_roster(), other.access.node_keys
    for change in (
        {"colluders": 0},
        {"address": "127.0.0.1:2"},
        {"authority": other.access.authority},
        {"node_keys": real.access.node_keys | {"west": keys["west"]}},
        {"members": [*real.members[:2], other.members[2]]},
    ):
        with pytest.raises(FileError, match="does not have the fingerprint"):
            parties.accept("north", forged(parties, **change), real.fingerprint)
    assert parties.refusals("north", "refusals.jsonl") == ["wrong-roster"] * 5
    assert load_policy(parties.site("north").policy).roster == real


def test_a_roster_that_passes_the_comparison_must_still_match_the_card_and_invitation(
    parties, other
):
    real = parties.hub.read_roster()
    for change, cause in (
        ({"members": [other.members[0], *real.members[1:]]}, "this site's card"),
        ({"node_keys": other.access.node_keys}, "this site's card"),
        ({"address": "127.0.0.1:2"}, "the invitation's"),
        ({"authority": other.access.authority}, "the invitation's"),
        ({"coordinator": other.coordinator}, "the invitation's"),
        ({"access": None}, "names no SuperLink"),
    ):
        with pytest.raises(FileError, match=cause):
            parties.accept("north", forged(parties, **change))


def test_a_fingerprint_may_be_typed_in_groups_and_capitals(parties):
    digits = parties.hub.read_roster().fingerprint.upper()
    printed = parties.accept("north", fingerprint=f"{digits[:32]} {digits[32:]}\n")
    assert all(name in printed for name in NAMES)


def test_a_change_of_members_voids_approvals_and_keeps_the_ledger_and_the_sites_edits(parties):
    north = parties.site("north")
    parties.approve(parties.plan(), at=["north"])
    north.policy.write_text(north.policy.read_text().replace("cap = 3.0", "cap = 2.5 # Board"))
    before, ledger = parties.hub.read_roster().fingerprint, north.ledger.read_bytes()
    assert parties.admit(parties.join("east"), north.card) != before
    assert "every approval is void" in parties.accept("north")
    assert not list(north.approvals.glob("[!.]*"))
    assert north.ledger.read_bytes() == ledger
    assert "cap = 2.5 # Board" in north.policy.read_text()
    command("consortium", "remove", parties.hub.folder, "west")
    left = access_of(parties.hub.read_roster(), parties.hub.roster).node_keys
    assert list(left) == ["east", "north", "south"]
    with pytest.raises(FileError, match="this site's card"):
        parties.accept("west")


def test_a_card_must_answer_this_invitation_and_take_no_members_name(parties):
    command("consortium", "create", parties.folder / "rival", "--address", "127.0.0.1:1")
    with pytest.raises(FileError, match="another invitation"):
        parties.admit(parties.join("east", hub="rival"))
    with pytest.raises(FileError, match="other keys than the north"):
        parties.admit(parties.join("north", folder="impostor"))
    with pytest.raises(SettingError, match="the only one with its name"):
        parties.admit(parties.join("North", folder="namesake"))


def test_no_key_is_overwritten(parties):
    before = {file: file.read_bytes() for file in parties.folder.rglob("*.json")}
    with pytest.raises(FileError, match="set up already"):
        parties.join("north")
    with pytest.raises(FileError, match="set up already"):
        command("consortium", "create", parties.hub.folder, "--address", "127.0.0.1:1")
    assert {file: file.read_bytes() for file in before} == before


@pytest.mark.parametrize("address", ["hub", "0.0.0.0:1", "[::]:1", "https://a:1", "a:0", "a b:1"])
def test_an_address_that_no_site_could_use_makes_nothing(tmp_path, address):
    with pytest.raises(SettingError, match="address"):
        command("consortium", "create", tmp_path / "hub", "--address", address)
    assert not list(tmp_path.iterdir())


def test_a_unit_restarts_the_command_and_keeps_a_path_as_one_word(tmp_path):
    (folder := tmp_path / 'a "b" 100% $HOME').mkdir()
    parties = Parties.form(folder)
    for unit, last in (
        (command("consortium", "serve", parties.hub.folder, "--systemd"), "hub"),
        (parties.accept("north"), "north"),
    ):
        keys = dict(line.split("=", 1) for line in unit.splitlines() if "=" in line)
        assert keys["Restart"] == "always"
        expected = str(folder / last).replace("%", "%%").replace("$", "$$")
        assert shlex.split(keys["ExecStart"])[-1] == expected


def test_paillier_is_a_ceremony_away(parties):
    plan, dealt = parties.plan(aggregation="paillier"), parties.folder / "epoch-1"
    with pytest.raises(FileError, match="keys ceremony"):
        parties.approve(plan)
    command("keys", "ceremony", "--roster", parties.hub.roster, "--out", dealt)
    key = json.loads((dealt / "key.json").read_text())["fingerprint"]
    command("keys", "install", dealt, "--dir", parties.folder / "north", "--fingerprint", key)
    parties.approve(plan, at=["north"])
    assert load_policy(parties.site("north").policy).key_share() is not None
    parties.admit(parties.join("east"))
    parties.accept("north")
    assert load_policy(parties.site("north").policy).schemes == ("secret-share",)


def test_only_a_passphrase_file_that_unlocks_the_keys_is_saved(parties):
    site, file = parties.site("north"), parties.folder / "passphrase"
    words = ["site", "start", "--dir", site.folder, "--passphrase-file", file, "--systemd"]
    before = site.policy.read_text()
    file.write_text("another passphrase\n")
    with pytest.raises(FileError, match="the passphrase is wrong"):
        command(*words)
    assert site.policy.read_text() == before
    file.write_text(f"{PASSPHRASE}\n")
    assert "[Service]" in command(*words)
    assert load_policy(site.policy).passphrase_file == file


def test_a_slip_with_the_fingerprint_is_named_as_one(parties):
    with pytest.raises(FileError, match=r"^check the typing .* 64 characters"):
        parties.accept("north", fingerprint="f632e2badcf12ea2")
    with pytest.raises(SettingError, match=r"^give --roster and --fingerprint together"):
        command("site", "start", "--dir", parties.folder / "north", "--roster", parties.hub.roster)
