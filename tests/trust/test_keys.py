import json
import os
import re
import shutil
import stat
from pathlib import Path

import pytest

from flower_secure.crypto import channel, paillier, threshold
from flower_secure.crypto.threshold import KeyShare
from flower_secure.errors import FileError
from flower_secure.trust import keyring
from flower_secure.trust.documents import read
from flower_secure.trust.identity import unlock_identity
from flower_secure.trust.policy import load_policy
from flower_secure.trust.roster import KeyFile, Roster, load_consortium
from tests.consortium_files import PASSPHRASE, make_consortium

ROTATE = "rotate --key a/key.json --roster a/roster.json --out next"


def fingerprint(output):
    return re.search(r"fingerprint +([0-9a-f]{64})", output)[1]


def install(name, printed, source="next", passphrase="passphrase"):
    return f"install {source} --dir {name} --fingerprint {printed} --passphrase-file {passphrase}"


def rewrite(path, kind, **changes):
    """Change a file and give it a fitting fingerprint, as a forger would."""
    Path(path).write_bytes(read(Path(path), kind).model_copy(update=changes).to_bytes())


def test_the_commands_lead_to_shares_that_decrypt(keys, monkeypatch):
    monkeypatch.setenv("FLOWER_SECURE_PASSPHRASE", PASSPHRASE)
    for name in ("a", "b", "c", "hub"):
        keys(f"identity {name} --dir {name}")
    cards = "c/card.json a/card.json b/card.json --coordinator hub/card.json"
    roster = fingerprint(keys(f"roster {cards} --colluders 0 --out roster.json"))
    printed = fingerprint(keys("ceremony --roster roster.json --out first"))
    for name in ("a", "b", "c", "hub"):
        keys(f"install first --dir {name} --fingerprint {printed}")

    consortium = load_consortium(Path("hub/roster.json"), Path("hub/key.json"))
    assert (consortium.fingerprint.hex(), set(consortium.members)) == (roster, {"a", "b", "c"})
    key, stored = consortium.key.key, read(Path("hub/key.json"), KeyFile)
    ciphertexts = paillier.encrypt(key.public, [42], key.public.draw_exponents(1))
    parts = {}
    for name in ("a", "c"):
        identity = unlock_identity(Path(name, "identity.json"))
        share = keyring.open_share(Path(name, "share.json"), stored, identity)
        parts[share.holder] = threshold.decrypt_partly(key, share, ciphertexts)
    assert threshold.decrypt(key, ciphertexts, threshold.combine_parts(key, parts)) == [42]
    assert sorted(os.listdir("first")) == ["key.json", "roster.json"]


def test_secrets_are_private_and_never_written_or_shown_in_clear(files, keys):
    keys(ROTATE)
    for path in ("a/identity.json", "a/share.json", "a/journal.db", "next/a.share.json"):
        assert stat.S_IMODE(os.stat(path).st_mode) == 0o600
    policy = load_policy(files.policy("a"))
    share = policy.key_share()
    written = b"".join(path.read_bytes() for path in files.folder.rglob("*.json")).decode()
    shown = keys("show a") + keys("check a/policy.toml") + repr((share, policy.pin(b"")))
    for secret in (f"{share.value:x}", str(share.value), PASSPHRASE):
        assert secret not in written + shown


def test_a_rosters_fingerprint_covers_its_terms_but_not_the_order_of_cards(files, keys):
    variants = [
        "a/card.json b/card.json c/card.json --colluders 0",
        "c/card.json a/card.json b/card.json --colluders 0",
        "a/card.json b/card.json c/card.json --colluders 1",
        "a/card.json b/card.json --light c/card.json --colluders 0",
        "a/card.json b/card.json c/card.json --colluders 0 --coordinator d/card.json",
    ]
    printed = [fingerprint(keys(f"roster {v} --out {i}.json")) for i, v in enumerate(variants)]
    assert printed[0] == printed[1] == fingerprint(keys("show 0.json"))
    assert len(set(printed)) == 4


@pytest.mark.parametrize(
    ("sites", "colluders", "least"), [(2, 0, 2), (3, 1, 3), (5, 0, 3), (5, 1, 4)]
)
def test_the_default_threshold_is_the_least_that_is_safe(
    tmp_path, refused, sites, colluders, least
):
    files = make_consortium(tmp_path, sites, colluders=colluders)
    assert load_consortium(files.roster, files.key).key.key.threshold == least
    lower = f"ceremony --roster site-0/roster.json --out low --threshold {least - 1}"
    assert "2t > n + c" in refused(lower)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("identity a --dir a --passphrase-file passphrase", "exists already"),
        ("identity ../e --dir e --passphrase-file passphrase", "1 to 64"),
        (f"identity {'e' * 65} --dir e --passphrase-file passphrase", "1 to 64"),
        ("identity e --dir e", "no passphrase"),
        (f"identity e --dir e --passphrase-file {os.devnull}", "too short"),
        ("identity e --dir e --token t", "--pkcs11-module"),
        ("roster a/card.json b/card.json --colluders 0 --out a/roster.json", "exists already"),
        ("roster a/card.json b/card.json --light a/card.json --colluders 0 --out r", "only one"),
        ("roster a/card.json b/card.json --colluders 1 --out r", "two full members are honest"),
        ("roster a/identity.json b/card.json --colluders 0 --out r", "the card file is needed"),
        ("ceremony --roster a/roster.json --out epoch-1", "exists already"),
        ("ceremony --roster a/roster.json --out next --key-bits 1024", "2048"),
        ("ceremony --roster a/roster.json --out next --threshold 5", "3 to 4"),
        ("remove nobody --roster a/roster.json --out r", "a member"),
        ("show a/policy.toml", "not JSON"),
        ("show nothing", "cannot be read"),
    ],
)
def test_a_mistake_is_one_line_and_changes_nothing(files, refused, command, cause):
    assert cause in refused(command)


def test_a_wrong_passphrase(files, keys, refused):
    printed = fingerprint(keys(ROTATE))
    files.passphrase_file.write_text("not the passphrase")
    for line in (refused(install("a", printed)), refused("check a/policy.toml")):
        assert line.endswith("identity.json cannot be unlocked: the passphrase is wrong")


def test_a_damaged_or_misplaced_share(files, keys, refused):
    printed, path = fingerprint(keys(ROTATE)), Path("next/a.share.json")
    good, sealed = path.read_text(), read(path, keyring.ShareFile).sealed
    path.write_text(good[:200])
    assert "is damaged: it is not JSON" in refused(install("a", printed))
    path.write_text(good.replace(sealed, sealed[::-1]))
    assert "does not match its fingerprint" in refused(install("a", printed))
    path.write_text(good)
    rewrite(path, keyring.ShareFile, sealed=sealed[::-1])
    assert "cannot unseal" in refused(install("a", printed))
    shutil.copy("next/b.share.json", path)
    assert "is for 'b', not for 'a'" in refused(install("a", printed))
    shutil.copy("a/share.json", path)
    assert "(epoch 1), not of" in refused(install("a", printed))


@pytest.mark.parametrize("value", [0, 12345])
def test_a_share_that_unseals_but_is_not_the_keys(files, keys, refused, monkeypatch, value):
    seal = channel.seal_to_card
    monkeypatch.setattr(channel, "seal_to_card", lambda _, *to: seal(value.to_bytes(256), *to))
    printed = fingerprint(keys(ROTATE))
    assert "does not match the key's verifier" in refused(install("a", printed))


def test_a_key_from_another_ceremony_is_not_installed(files, keys, refused):
    printed = fingerprint(keys(ROTATE))
    keys(ROTATE.replace("next", "forged"))
    assert "does not have the fingerprint" in refused(install("a", printed, "forged"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"roster": "0" * 64}, "dealt for the roster"),
        ({"threshold": 2}, "the roster needs 3 to 4"),
        ({"holders": ("a", "b", "c", "tiny")}, "not the roster's full members"),
    ],
)
def test_a_key_must_fit_the_roster(files, changes, cause):
    rewrite(files.key, KeyFile, **changes)
    with pytest.raises(FileError, match=cause):
        load_consortium(files.roster, files.key)


def test_a_newer_format_asks_for_an_upgrade(files, refused):
    files.key.write_text(json.dumps(json.loads(files.key.read_text()) | {"format": 2}))
    assert "upgrade flower-secure" in refused(f"show {files.key}")


def test_rotation_destroys_the_share_and_keeps_the_public_key(files, keys):
    old = load_consortium(files.roster, files.key)
    os.link("a/share.json", "same-blocks")
    keys(install("a", fingerprint(keys(ROTATE))))

    assert set(Path("same-blocks").read_bytes()) == {0}
    assert not Path("next/a.share.json").exists()
    (retired,) = Path("a/retired").iterdir()
    assert load_consortium(Path("a/roster.json"), retired) == old
    pin = load_policy(files.policy("a")).pin(b"")
    assert pin.consortium.key.epoch == 2
    assert isinstance(pin.key_share(), KeyShare)


@pytest.mark.parametrize("name", ["a", "tiny"])
def test_a_retired_key_is_refused_even_from_a_backup(files, refused, name):
    shutil.copytree(name, "backup")
    printed = read(files.key, KeyFile).fingerprint
    files.rotate()
    assert "(epoch 1) is retired" in refused(install(name, printed, "epoch-1"))
    shutil.copytree("backup", name, dirs_exist_ok=True)
    assert "(epoch 1) is retired" in refused(f"check {name}/policy.toml")


def test_a_key_that_retires_after_the_policy_was_read_is_refused(files):
    pin = load_policy(files.policy("a")).pin(b"")
    files.rotate()
    with pytest.raises(FileError, match="is retired"):
        pin.key_share()


def test_an_epoch_cannot_be_used_twice(files, keys, refused):
    printed = fingerprint(keys("ceremony --roster a/roster.json --out next"))
    assert "keys rotate" in refused(install("a", printed))


def test_a_write_that_fails_half_way_is_undone(files, keys, refused, monkeypatch):
    printed, rename = fingerprint(keys(ROTATE)), Path.replace

    def full_disk(draft, path):
        if path.name == "key.json":
            raise OSError(28, "No space left on device")
        return rename(draft, path)

    monkeypatch.setattr(Path, "replace", full_disk)
    assert "No space left" in refused(install("a", printed))
    assert "No space left" in refused(ROTATE.replace("next", "other"))


def test_removing_a_site(files, keys, refused):
    old = load_consortium(files.roster, files.key)
    smaller = fingerprint(keys("remove d --roster a/roster.json --out smaller.json"))
    printed = fingerprint(keys("rotate --key a/key.json --roster smaller.json --out next"))
    assert "does not list the identity" in refused(install("d", printed))
    keys(install("a", printed))
    assert "roster-fingerprint" in refused("check a/policy.toml")
    files.edit_policy("a", roster_fingerprint=smaller)

    now = load_policy(files.policy("a")).consortium
    assert (set(now.members), now.key.holders) == ({"a", "b", "c", "tiny"}, ("a", "b", "c"))
    keys("retire --dir d")
    assert not any(Path("d", name).exists() for name in ("share.json", "key.json", "roster.json"))
    for name in "ad":
        key, roster = sorted(Path(name, "retired").iterdir())
        assert load_consortium(roster, key) == old


def test_a_roster_without_a_key(files, keys, refused):
    same = read(files.roster, Roster).fingerprint
    assert "already, with a key" in refused(install("a", same, "epoch-1/roster.json"))
    smaller = fingerprint(keys("remove d --roster a/roster.json --out smaller.json"))
    keys(install("a", smaller, "smaller.json"))
    files.edit_policy("a", roster_fingerprint=smaller, key=None, schemes=["secret-share"])
    assert load_policy(files.policy("a")).pin(b"").key_share() is None
    assert not Path("a/share.json").exists()
