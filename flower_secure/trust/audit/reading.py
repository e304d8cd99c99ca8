"""Reads one log, and checks its chain and its signatures."""

import fcntl
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from pydantic import BaseModel, Field, StringConstraints

from flower_secure.errors import AuditError, FileError
from flower_secure.files import check_format
from flower_secure.trust.audit import chain
from flower_secure.trust.audit.writing import OUTLINE_SIZE
from flower_secure.trust.documents import Hex, Hex32, read
from flower_secure.trust.keyring import Keyring
from flower_secure.trust.roster import KeyFile, Name, Roster

Number = Annotated[str, StringConstraints(pattern=r"^[0-9]+$")]


class PublicFiles:
    """The rosters and public keys that logs are checked with. A folder brings its retired ones."""

    def __init__(self, paths: Iterable[Path]) -> None:
        found = [read(file, Roster, KeyFile) for path in paths for file in _files(path)]
        self.rosters = {each.fingerprint: each for each in found if isinstance(each, Roster)}
        self.keys = [each for each in found if isinstance(each, KeyFile)]
        if found and not self.rosters:
            raise FileError("a key was given, and no roster")


def _files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    keyring = Keyring(path)
    present = [file for file in (keyring.roster, keyring.key) if file.exists()]
    if not (files := [*present, *sorted(keyring.retired.glob("*.json"))]):
        raise FileError(f"the folder {path} holds no roster")
    yield from files


class OpenedSum(BaseModel):
    """A sum that the coordinator opened."""

    plan: Hex32
    summed: tuple[str, ...]
    sum: Hex32 | None = None


class LogLine(BaseModel):
    """The fields that the checks read. docs/reference/audit.md lists all."""

    log: Hex
    line: int
    previous: str
    hash: Hex32
    signature: Hex | None = None
    role: Literal["site", "coordinator"]
    party: Name | None
    roster: Hex32 | None
    key_epoch: int | None
    run: Number
    node: Number | None = None
    event: Literal["answer", "refusal", "request", "round", "failed-round"]
    series: str | None = None
    round: int | None = None
    purpose: str | None = None
    attempt: int | None = None
    plan: Hex32 | None = None
    model: Hex32 | None = None
    outline: (
        Annotated[tuple[float, ...], Field(min_length=OUTLINE_SIZE, max_length=OUTLINE_SIZE)] | None
    ) = None
    inquiry: Hex32 | None = None
    relayed: tuple[str, ...] = ()
    relays: dict[str, str] = {}
    contributed: bool = False
    summed: tuple[str, ...] | None = None
    opened: tuple[OpenedSum, ...] = ()
    heads: dict[str, tuple[Hex, Annotated[int, Field(ge=1)], Hex32]] = {}


@dataclass(frozen=True)
class Log:
    """A log that is sound by itself."""

    path: Path
    lines: list[LogLine]

    def at(self, line: LogLine | int) -> str:
        """Name a line for a reader."""
        return f"{self.path}, line {line if isinstance(line, int) else line.line}"


def read_log(path: Path, public: PublicFiles) -> Log:
    """Read a log, or raise AuditError at its first bad line. With rosters, check signatures."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)  # A run may be halfway through a line.
            written = file.readlines()
    except OSError as error:
        raise FileError(f"{path} cannot be read: {error.strerror}") from None
    log = Log(path, [])
    if not written:
        raise AuditError(log.at(1), "is missing: the log is empty")
    for number, text in enumerate(written, 1):
        fields, line = _parse(log, number, text)
        _check_place(log, number, line)
        if public.rosters:
            _check_signature(log, fields, line, public)
        log.lines.append(line)
    return log


def _parse(log: Log, number: int, text: bytes) -> tuple[chain.Fields, LogLine]:
    try:
        fields = json.loads(text)
        # Comparing the bytes too leaves no room for a repeated key, which readers resolve unalike.
        if text != chain.canonical(fields) + b"\n" or fields["hash"] != chain.line_hash(fields):
            raise AuditError(log.at(number), "was edited: it does not match its hash")
        check_format(log.path, "log", fields["format"], chain.FORMAT)
        return fields, LogLine.model_validate(fields)
    except (ValueError, TypeError, KeyError, RecursionError):
        raise AuditError(log.at(number), "is damaged, or is no line of an audit log") from None


def _check_place(log: Log, number: int, line: LogLine) -> None:
    if line.line != number:
        detail = f"was removed or moved: the line in its place was written as line {line.line}"
        raise AuditError(log.at(number), detail)
    before = (log.lines[-1].log, log.lines[-1].hash) if log.lines else (line.log, "")
    if (line.log, line.previous) != before:
        detail = f"does not follow from line {number - 1}: one of the two was replaced"
        raise AuditError(log.at(number), detail)


def _check_signature(log: Log, fields: chain.Fields, line: LogLine, public: PublicFiles) -> None:
    if line.roster is None:
        raise AuditError(log.at(line), "is not signed: it was written at the open level")
    if (roster := public.rosters.get(line.roster)) is None:
        raise AuditError(log.at(line), f"needs the roster {line.roster[:16]}, which was not given")
    # Or any member could put a line of its own in the place of another's.
    if log.lines and (first := log.lines[0]).role != line.role:
        raise AuditError(log.at(line), f"is a {line.role}'s, in the log of a {first.role}")
    if line.role == "coordinator":
        if (card := roster.coordinator) is None and line.signature is None:
            return
    elif log.lines and log.lines[0].party != line.party:
        raise AuditError(log.at(line), f"is not of {log.lines[0].party}, whose log this is")
    else:
        card = next((each for each in roster.full + roster.light if each.name == line.party), None)
    if line.signature is None:
        raise AuditError(log.at(line), "is not signed")
    if card is None or card.name != line.party:
        raise AuditError(log.at(line), f"is of {line.party}, who is no {line.role} of its roster")
    try:
        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(card.signing_key))
        key.verify(bytes.fromhex(line.signature), chain.statement(fields))
    except InvalidSignature:
        raise AuditError(log.at(line), f"does not bear the signature of {card.name}") from None
