"""Identities locked by a PKCS#11 token, against SoftHSM2."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from flower_secure.trust import identity
from flower_secure.trust.documents import read
from flower_secure.trust.roster import Card, KeyFile, Roster

PIN = "246810"
MODULE = Path("/usr/lib/softhsm/libsofthsm2.so")
HAS_SOFTHSM = (
    shutil.which("softhsm2-util") and MODULE.exists() and importlib.util.find_spec("pkcs11")
)
IDENTITY = f"identity e --dir e --passphrase-file pin --pkcs11-module {MODULE} --token ward"

pytestmark = pytest.mark.skipif(
    not HAS_SOFTHSM and "CI" not in os.environ, reason="SoftHSM2 is not installed"
)


@pytest.fixture
def token(tmp_path, tmp_path_factory, monkeypatch):
    import pkcs11

    # Apart from the test's folder, since a token counts wrong PINs in its own files.
    store = tmp_path_factory.mktemp("tokens")
    (tmp_path / "softhsm2.conf").write_text(f"directories.tokendir = {store}\n")
    monkeypatch.setenv("SOFTHSM2_CONF", str(tmp_path / "softhsm2.conf"))
    initialise = f"softhsm2-util --init-token --free --label ward --pin {PIN} --so-pin 13579"
    subprocess.run(initialise.split(), check=True, capture_output=True)
    (tmp_path / "pin").write_text(PIN)
    yield pkcs11.lib(str(MODULE)).get_token(token_label="ward")
    pkcs11.unload(str(MODULE))


@pytest.fixture
def site(files, token, keys):
    keys(IDENTITY)
    keys("roster a/card.json e/card.json --colluders 0 --out pair.json")
    keys("ceremony --roster pair.json --out pair")
    printed = read(Path("pair/key.json"), KeyFile).fingerprint
    keys(f"install pair --dir e --fingerprint {printed} --passphrase-file pin")
    shutil.copy(files.policy("a"), files.policy("e"))
    roster = read(Path("pair.json"), Roster).fingerprint
    files.edit_policy("e", roster_fingerprint=roster, passphrase_file="../pin", relays_for=None)


def test_a_new_process_unlocks_the_share_through_the_token(site, keys):
    assert "the token 'ward'" in keys("show e/identity.json")
    assert read(Path("e/card.json"), Card).name == "e"
    script = "from flower_secure.cli.main import main; main()"
    command = [sys.executable, "-c", script, "keys", "check", "e/policy.toml"]
    assert "the share matches the key" in subprocess.check_output(command, text=True)


def test_a_wrong_pin(site, refused):
    Path("pin").write_text("111111")
    assert refused("check e/policy.toml").endswith("the PIN is wrong")
    assert refused(IDENTITY.replace("--dir e", "--dir f")).endswith("the PIN is wrong")


def test_the_tokens_key_cannot_be_read_and_is_needed(site, token, refused):
    from pkcs11 import Attribute, AttributeSensitive

    with token.open(rw=True, user_pin=PIN) as session:
        key = session.get_key(label="flower-secure")
        with pytest.raises(AttributeSensitive):
            key[Attribute.VALUE]
        key.destroy()
    assert "does not hold this identity's key" in refused("check e/policy.toml")


def test_a_missing_token_library_or_extra(token, refused, monkeypatch):
    assert "'other' cannot be used: it is not there" in refused(IDENTITY.replace("ward", "other"))
    assert "nothing.so" in refused(IDENTITY.replace(str(MODULE), "nothing.so"))
    monkeypatch.setitem(sys.modules, "pkcs11", None)
    assert "pip install python-pkcs11" in refused(IDENTITY)


def test_a_token_that_chooses_its_own_nonce_leaves_no_identity(token, refused, monkeypatch):
    real = identity._gcm
    monkeypatch.setattr(identity, "_gcm", lambda _, context: real(os.urandom(12), context))
    assert "cannot open what it has just locked" in refused(IDENTITY)
    assert not Path("e/identity.json").exists()
