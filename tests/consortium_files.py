"""A whole consortium in a folder: identities, roster, key, installed shares and policies."""

import tomllib
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import tomli_w

from flower_secure.trust import documents
from flower_secure.trust.identity import PassphraseLock, unlock_identity
from flower_secure.trust.keyring import Keyring, hold_ceremony
from flower_secure.trust.roster import KeyFile, Roster

PASSPHRASE = "correct horse battery staple"
COORDINATOR = "coordinator"
quick_lock = partial(PassphraseLock.around, passphrase=PASSPHRASE, memory_kib=32)


@dataclass
class ConsortiumFiles:
    """Each party has the folder of its name. `roster` and `key` are the coordinator's copies."""

    folder: Path
    full: list[str]
    light: dict[str, str]

    @property
    def sites(self):
        return [*self.full, *self.light]

    @property
    def roster(self):
        return self.keyring(COORDINATOR).roster

    @property
    def key(self):
        return self.keyring(COORDINATOR).key

    @property
    def passphrase_file(self):
        return self.folder / "passphrase"

    def keyring(self, name):
        return Keyring(self.folder / name)

    def policy(self, name):
        return self.folder / name / "policy.toml"

    def unlock(self, name):
        return unlock_identity(self.keyring(name).identity, self.passphrase_file)

    def edit_policy(self, name, **changes):
        """Set keys, with _ for -. None removes one."""
        path = self.policy(name)
        fields = tomllib.loads(path.read_text()) if path.exists() else {}
        fields |= {key.replace("_", "-"): value for key, value in changes.items()}
        path.write_text(tomli_w.dumps({k: v for k, v in fields.items() if v is not None}))

    def deal(self, roster, epoch, threshold=None):
        """Hold a ceremony, and install its outcome at every party of the roster."""
        out = self.folder / f"epoch-{epoch}"
        key = hold_ceremony(roster, out, epoch=epoch, threshold=threshold)
        for card in roster.cards:
            self.keyring(card.name).install(out, key.fingerprint, partial(self.unlock, card.name))

    def rotate(self):
        epoch = documents.read(self.key, KeyFile).epoch + 1
        self.deal(documents.read(self.roster, Roster), epoch)


def make_consortium(folder, sites=3, *, colluders=0, light=None, threshold=None, **policy):
    """Make `sites` (a count or names), and `light` ones as {name: relay}.

    Further arguments go into every policy, which by default allows all schemes and needs no DP.
    """
    full = [f"site-{index}" for index in range(sites)] if isinstance(sites, int) else list(sites)
    files = ConsortiumFiles(Path(folder), full, dict(light or {}))
    cards = {
        name: files.keyring(name).create(name, quick_lock) for name in [*files.sites, COORDINATOR]
    }
    files.passphrase_file.write_text(PASSPHRASE + "\n")
    roster = Roster.of(
        [cards[name] for name in full],
        colluders,
        [cards[name] for name in files.light],
        cards[COORDINATOR],
    )
    files.deal(roster, 1, threshold)
    defaults = {
        "format": 1,
        "roster": "roster.json",
        "roster_fingerprint": roster.fingerprint,
        "key": "key.json",
        "identity": "identity.json",
        "passphrase_file": "../passphrase",
        "schemes": ["secret-share", "packed", "lattice"],
        "dp": "not-required",
    }
    for name in files.sites:
        served = [site for site, relay in files.light.items() if relay == name]
        files.edit_policy(
            name, relay=files.light.get(name), relays_for=served or None, **defaults | policy
        )
    return files
