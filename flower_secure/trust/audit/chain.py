"""A file of JSON lines, in which each line holds the hash of the one before it."""

import errno
import fcntl
import hashlib
import json
import os
import secrets
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from flower_secure.crypto import channel
from flower_secure.errors import FileError
from flower_secure.files import check_format, make_folder, sync_folder

FORMAT = 1

_HEAD = struct.Struct(">8sQ32s")
_FIRST_READ_BYTES = 4096

Fields = dict[str, Any]


class ChainEnd(NamedTuple):
    """A log's latest line. Whoever notes it can show later that the log had come this far."""

    log: str
    line: int
    hash: str

    def to_bytes(self) -> bytes:
        """Write it for another party."""
        return _HEAD.pack(bytes.fromhex(self.log), self.line, bytes.fromhex(self.hash))

    @classmethod
    def from_bytes(cls, data: bytes) -> "ChainEnd | None":
        """Read what another party sent, or give None if that is no head."""
        if len(data) != _HEAD.size:
            return None
        log, line, digest = _HEAD.unpack(data)
        return cls(log.hex(), line, digest.hex()) if line else None


def canonical(fields: Mapping[str, Any]) -> bytes:
    """Return the one way in which these fields are written."""
    return json.dumps(fields, separators=(",", ":"), allow_nan=False).encode()


def line_hash(fields: Mapping[str, Any]) -> str:
    """Hash all of a line but its hash."""
    return hashlib.sha256(canonical(_without(fields, "hash"))).hexdigest()


def statement(fields: Mapping[str, Any]) -> bytes:
    """Return the bytes that a line's signature covers."""
    return channel.label("audit-line", canonical(_without(fields, "hash", "signature")))


@dataclass(frozen=True)
class Chain:
    """A log to append to. With `durable`, a line is on the disk before `append` returns."""

    path: Path
    durable: bool
    sign: Callable[[bytes], bytes] | None = None

    def append(self, fields: Mapping[str, Any]) -> ChainEnd:
        """Add a line, or raise FileError and leave the log as it was."""
        with self._locked() as file:
            return self._append(file, fields)

    def end(self) -> ChainEnd | None:
        """Give the latest line, if there is one."""
        with self._locked() as file:
            return self._head(_last_line(file, size)) if (size := os.fstat(file).st_size) else None

    def require_appendable(self) -> None:
        """Raise FileError if a line could not be added now."""
        with self._locked() as file:
            if size := os.fstat(file).st_size:
                self._head(_last_line(file, size))
            disk = os.fstatvfs(file)
            if disk.f_blocks and not (disk.f_bavail if os.geteuid() else disk.f_bfree):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    @contextmanager
    def _locked(self) -> Iterator[int]:
        try:
            make_folder(self.path.parent)
            file = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
            try:
                fcntl.flock(file, fcntl.LOCK_EX)
                yield file
            finally:
                os.close(file)
        except OSError as error:
            cause = error.strerror
            raise FileError(f"the audit log {self.path} cannot be written: {cause}") from None

    def _append(self, file: int, fields: Mapping[str, Any]) -> ChainEnd:
        size = os.fstat(file).st_size
        last = self._head(_last_line(file, size)) if size else ChainEnd(secrets.token_hex(8), 0, "")
        line = {
            "format": FORMAT,
            "log": last.log,
            "line": last.line + 1,
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            **fields,
            "previous": last.hash,
        }
        if self.sign is not None:
            line["signature"] = self.sign(statement(line)).hex()
        line["hash"] = line_hash(line)
        unwritten = canonical(line) + b"\n"
        try:
            while unwritten:
                unwritten = unwritten[os.write(file, unwritten) :]
            if self.durable:
                os.fsync(file)
                if not size:
                    sync_folder(self.path.parent)
        except OSError:
            os.ftruncate(file, size)
            raise
        return ChainEnd(last.log, last.line + 1, line["hash"])

    def _head(self, written: bytes) -> ChainEnd:
        try:
            last = json.loads(written)
            check_format(self.path, "log", last["format"], FORMAT)
            if written.endswith(b"\n") and last["hash"] == line_hash(last):
                return ChainEnd(last["log"], last["line"], last["hash"])
        except (ValueError, TypeError, KeyError):
            pass
        raise FileError(
            f"the last line of the audit log {self.path} is damaged: "
            "move the file aside and keep it, and a new log begins"
        )


def _last_line(file: int, size: int) -> bytes:
    length = _FIRST_READ_BYTES
    while True:
        tail = os.pread(file, length, max(0, size - length))
        if (start := tail.rfind(b"\n", 0, -1) + 1) or length >= size:
            return tail[start:]
        length *= 8


def _without(fields: Mapping[str, Any], *names: str) -> Fields:
    return {name: value for name, value in fields.items() if name not in names}
