"""What a site demands of a consortium's runs. It is read for each message, and unlocks lazily."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints

from flower_secure.crypto.threshold import KeyShare
from flower_secure.errors import FileError, SettingError
from flower_secure.files import check_format, refuse_url
from flower_secure.files.parsing import parse, read_toml
from flower_secure.privacy.ledger import Ledger
from flower_secure.privacy.witness import SUFFIX, carry_over
from flower_secure.protocol.pinning import Pin
from flower_secure.setting_checks import require_choice
from flower_secure.sums.rules import DPTable, Line, RuleKeys, SecureKeys, SiteRules, listed
from flower_secure.trust import journal
from flower_secure.trust.documents import read
from flower_secure.trust.identity import (
    AskPassphrase,
    IdentityFile,
    PassphraseLock,
    Stretched,
    UnlockedIdentity,
    find_passphrase,
    unlock_identity,
)
from flower_secure.trust.keyring import Keyring, open_share
from flower_secure.trust.roster import Name, Roster, consortium_of, read_key

FORMAT = 1
DP_NOT_REQUIRED = "not-required"

_HEX = StringConstraints(pattern=r"^[0-9a-fA-F]{64}$", to_lower=True)
_Digest = Annotated[str, _HEX, Field(description="64 hex digits")]

NODE_CONFIG_KEY = "secure-policy"


class DataSet(RuleKeys):
    """One of a site's further data sets: its file, query or folder, and its own cap."""

    data: Line
    epsilon_cap: float = Field(gt=0, description="a finite number above 0")


class PolicyFile(SecureKeys):
    """A policy as it is written. docs/reference/keys.md explains each key."""

    format: int
    roster: Line
    roster_fingerprint: _Digest
    key: Line | None = None
    identity: Line
    passphrase_file: Line | None = None
    schemes: Annotated[list[Literal["secret-share", "packed", "lattice"]], Field(min_length=1)]
    relay: str = ""
    relays_for: list[str] = Field(default_factory=list)
    colluders: int | None = None
    metrics: list[Line] = Field(default_factory=list)
    audit_log: Line = "audit.jsonl"
    witness: Line | None = None
    approved_bundles: list[_Digest] = Field(default_factory=list)
    approvals: Line | None = None
    proxy: Annotated[str | None, Field(repr=False)] = None
    data: Line | None = None
    data_sets: dict[Name, DataSet] = Field(default_factory=dict)
    disjoint_data_sets: bool = False
    dp: Annotated[DPTable | None, Field(description=f'a [dp] table, or "{DP_NOT_REQUIRED}"')]


def read_policy_file(path: Path) -> PolicyFile:
    """Read a policy's keys, without opening the files that it names."""
    fields = read_toml(path)
    if "format" in fields:
        check_format(path, "policy", fields["format"], FORMAT)
    if fields.get("dp") == DP_NOT_REQUIRED:
        fields["dp"] = None
    return parse(PolicyFile, fields, f"the policy {path}")


class Policy:
    """A policy file, checked against the public files that it names.

    Attributes
    ----------
    name, consortium
        The site, and its consortium with the policy's own number of colluders.
    roster, key, keyring
        The files behind those, and the folder of the site's identity.
    schemes, relay, relays_for
        See `Pin`.
    min_sites
        The fewest sites in a sum that may be opened.
    compression
        Whether the site joins a sum with `keep` under 1.
    metrics, allow
        The numeric metrics that may enter a sum, and the names that may leave in clear.
    dp
        The rules that the policy sets by itself, or None if it requires no DP.
    reply_seconds
        See `SiteRules`. None leaves it to our node, which goes by the approval.
    proxy
        The URL of the node's proxy, or "none". None leaves it to the environment.
    audit_log, approved_bundles
        The site's log, and the SHA-256 in hex of each app bundle that it will run.
    witness
        The folder of this site's own witness, if it names one.
    approvals
        The folder of the site's approvals. With one, the site answers no job that has none.
    data_sets
        Each data set's file, query or folder, by name. The first is that of the `[dp]` table.
    """

    def __init__(self, path: Path, written: PolicyFile, ask: AskPassphrase | None) -> None:
        self.path, self._written, self._ask = path, written, ask
        self.roster = read(self._beside(written.roster), Roster)
        if self.roster.fingerprint != written.roster_fingerprint:
            raise FileError(
                f"the roster {self._beside(written.roster)} does not have "
                f"the roster-fingerprint that the policy {path} pins"
            )
        self._identity_path = self._beside(written.identity)
        self.keyring = Keyring(self._identity_path.parent)
        stored = read(self._identity_path, IdentityFile)
        card, self._lock = stored.card, stored.lock
        if card not in self.roster.full + self.roster.light:
            raise FileError(f"the identity {self._identity_path} is not a member of the roster")
        self.name = card.name
        self.key = None if written.key is None else read_key(self._beside(written.key), self.roster)
        if self.key is not None:
            self.keyring.require_current(self.key)
        self.schemes, self.relay = tuple(written.schemes), written.relay
        self.relays_for = tuple(written.relays_for)

        colluders = _at_least("colluders", written.colluders, self.roster.colluders, "the roster's")
        self.consortium = replace(consortium_of(self.roster, self.key), colluders=colluders)
        least = self.consortium.least_sites
        self.min_sites = _at_least("min-sites", written.min_sites, least, "colluders + 2")
        self.compression = written.compression
        self._check_role()

        self.metrics, self.allow = tuple(written.metrics), tuple(written.allow)
        self.data_sets = self._read_data_sets()
        self.reply_seconds, self.proxy = written.reply_seconds, written.proxy
        self.dp = None if written.dp is None else self.rules({})
        self.audit_log = self._beside(written.audit_log)
        self.witness = None if written.witness is None else self._beside(written.witness)
        self.approved_bundles = tuple(written.approved_bundles)
        self.approvals = None if written.approvals is None else self._beside(written.approvals)
        if self.approvals is not None and (self.dp is None or self.approved_bundles):
            raise FileError(
                f"the policy {path} names approvals, so it needs a [dp] table, whose ledger keeps "
                "their account, and it can have no approved-bundles"
            )

    @cached_property
    def identity(self) -> UnlockedIdentity:
        """The site's secret keys, unlocked on first use."""
        return unlock_identity(self._identity_path, self.passphrase_file, self._ask)

    @property
    def passphrase_file(self) -> Path | None:
        """The file with the passphrase or PIN, if the policy names one."""
        file = self._written.passphrase_file
        return self._beside(file) if file else None

    def witness_of(self, ledger: Path) -> Path:
        """Name a ledger's file in `witness`. That does not follow its path, which may change."""
        assert self.witness is not None
        return carry_over(self.audit_log.parent, self.witness / f"{ledger.name}{SUFFIX}", ledger)

    def stretch(self, ask: AskPassphrase) -> Stretched | None:
        """Derive the key of the identity's lock, if that takes a passphrase and there is one."""
        if isinstance(self._lock, PassphraseLock):
            with suppress(FileError):  # A task that needs the identity says so.
                return self._lock.stretched(find_passphrase(self.passphrase_file, ask))
        return None

    def key_share(self) -> KeyShare | None:
        """Unlock and verify the site's share, or give None if it holds none."""
        if self.key is None or self.name not in self.key.holders:
            return None
        self.keyring.require_current(self.key)
        return open_share(self.keyring.share, self.key, self.identity)

    def pin(self, view: bytes, bundle: bytes = b"") -> Pin:
        """Return what the protocols need, for a run config and a bundle with these hashes."""
        return Pin(
            consortium=self.consortium,
            name=self.name,
            sign=lambda statement: self.identity.sign(statement),
            advance=partial(journal.advance, self.keyring.journal),
            schemes=self.schemes,
            key_share=self.key_share,
            relay=self.relay,
            relays_for=self.relays_for,
            view=view,
            bundle=bundle,
        )

    def _check_role(self) -> None:
        full = [card.name for card in self.roster.full]
        if self.name not in full:
            if self.relay not in full:
                raise SettingError("relay", self.relay, f"a full member: {', '.join(full)}")
        elif self.relay:
            raise SettingError("relay", self.relay, "left out, since the site is a full member")
        elif self.key is None and set(self.schemes) != {"secret-share"}:
            raise FileError(f"the policy {self.path} allows a Paillier scheme, so it needs a 'key'")
        for name in self.relays_for:
            if name not in self.consortium.light:
                raise SettingError("relays-for", name, "a light member of the roster")
        if self.min_sites > len(full):
            allowed = f"at most {len(full)}, the number of full members"
            raise SettingError("min-sites", self.min_sites, allowed)

    def _read_data_sets(self) -> dict[str, Path | None]:
        written = self._written
        if written.data_sets and written.approvals is None:
            raise FileError(f"the policy {self.path} has data-sets, so it needs 'approvals'")
        named = [(written.dp.dataset, written.data)] if written.dp else []
        named += [(name, each.data) for name, each in written.data_sets.items()]
        if len({name.casefold() for name, _ in named}) < len(named):
            raise FileError(f"the policy {self.path} has two data sets of one name")
        for _, data in named:
            if "://" in (data or ""):
                refuse_url(str(data))
        return {name: None if data is None else self._beside(data) for name, data in named}

    def _ledger_of(self, data_set: str, first: Ledger) -> Ledger:
        """All data sets lie in one file. One that has left the policy still counts in that."""
        shared = None if self._written.disjoint_data_sets else first.cap
        if data_set in ("", first.dataset):
            return replace(first, shared_cap=shared)
        require_choice("the data set", data_set, tuple(self.data_sets))
        cap = min(first.cap, self._written.data_sets[data_set].epsilon_cap)
        return replace(first, dataset=data_set, cap=cap, shared_cap=shared, site=first.dataset)

    def rules(self, node_config: Mapping[str, Any], data_set: str = "") -> SiteRules:
        """Join the policy's rules and the node config's, which can only make them stricter.

        Their ledger is that of the named data set, or else of the first.
        """
        rules = SiteRules.from_node_config(self._with_dp_table(node_config))
        if self._written.dp is not None:
            _at_least("dp.colluders", rules.colluders, self.consortium.colluders, "the policy's")
        if rules.ledger is not None and self._written.approvals:
            rules = replace(rules, ledger=self._ledger_of(data_set, rules.ledger))
        return replace(
            rules,
            min_sites=max(rules.min_sites, self.min_sites),
            compression=rules.compression and self.compression,
            allow=self.allow,
            reply_seconds=max(rules.reply_seconds, self.reply_seconds or 0),
        )

    def _with_dp_table(self, node_config: Mapping[str, Any]) -> Mapping[str, Any]:
        """Add the `[dp]` table as `dp-` keys. The node config may add keys, but change none."""
        if (table := self._written.dp) is None:
            return node_config
        written = table.model_dump(by_alias=True, exclude_unset=True)
        written["ledger"] = str(self._beside(table.ledger))
        keys = {table.prefix + key: value for key, value in written.items()}
        for key in keys.keys() & node_config.keys():
            own, other = keys[key], node_config[key]
            if listed(own) != listed(other) if isinstance(own, list) else own != other:
                raise SettingError(key, other, f"left out, since the policy sets it to {own!r}")
        least = self.consortium.colluders
        # An approval shows the site how many its noise allows for, and holds the job to that.
        usual = least if self._written.approvals else max(1, least)
        return {"dp-colluders": usual, **node_config, **keys}

    def _beside(self, name: str) -> Path:
        return self.path.parent / name


def load_policy(path: Path | str, ask: AskPassphrase | None = None) -> Policy:
    """Read and check a policy. Only a caller with a terminal passes `ask`, for the passphrase."""
    path = Path(path).absolute()
    return Policy(path, read_policy_file(path), ask)


def _at_least(key: str, value: int | None, least: int, why: str) -> int:
    if value is not None and value < least:
        raise SettingError(key, value, f"at least {least} ({why})")
    return least if value is None else value
