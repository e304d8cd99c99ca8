"""The consortium's JSON files: versioned, fingerprinted, and written all together or not at all."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, StringConstraints

from flower_secure.crypto import channel
from flower_secure.errors import FileError
from flower_secure.files import check_format, write_atomically
from flower_secure.files.parsing import parse

FORMAT = 1

Hex = Annotated[str, StringConstraints(pattern=r"^([0-9a-f]{2})+$")]
Hex32 = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]


class Fields(BaseModel):
    """Part of a file: frozen, and checked once, when it is read."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", hide_input_in_errors=True, defer_build=True
    )


class Document(Fields):
    """A whole file."""

    kind: ClassVar[str]
    mode: ClassVar[int] = 0o644

    def content(self) -> dict[str, Any]:
        """Return the fields that are written."""
        return self.model_dump()

    @property
    def fingerprint(self) -> str:
        """The SHA-256 of the content, whatever its layout, in hex."""
        content = json.dumps(self.content(), sort_keys=True, separators=(",", ":"))
        return hashlib.sha256(channel.label(f"file/{self.kind}", content.encode())).hexdigest()

    def to_bytes(self) -> bytes:
        """Return what `read` reads."""
        header = {"format": FORMAT, "kind": self.kind, "fingerprint": self.fingerprint}
        return json.dumps(header | self.content(), indent=2).encode() + b"\n"


Expected = TypeVar("Expected", bound=Document)


def read(path: Path, *expected: type[Expected]) -> Expected:
    """Read a file that must be of one of these kinds."""
    wanted = " or ".join(kind.kind for kind in expected)
    damaged = f"the {wanted} file {path} is damaged"
    try:
        fields: Any = json.loads(read_bytes(path))
    except (ValueError, RecursionError):
        raise FileError(f"{damaged}: it is not JSON") from None
    if not isinstance(fields, dict):
        fields = {}
    check_format(path, f"{wanted} file", fields.pop("format", None), FORMAT)
    found, fingerprint = fields.pop("kind", None), fields.pop("fingerprint", None)
    kind = next((kind for kind in expected if kind.kind == found), None)
    if kind is None:
        raise FileError(f"{path} is of the kind {found!r}, and the {wanted} file is needed")
    document = parse(kind, fields, damaged)
    if document.fingerprint != fingerprint:
        raise FileError(f"{damaged}: its content does not match its fingerprint")
    return document


def read_bytes(path: Path) -> bytes:
    """Read a file, or raise FileError."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise FileError(f"{path} cannot be read: {error.strerror}") from None


def require_absent(*paths: Path) -> None:
    """Refuse to go on if any of these is there already."""
    for path in paths:
        if os.path.lexists(path):
            raise FileError(f"{path} exists already, and is not overwritten")


def create(documents: Mapping[Path, Document]) -> None:
    """Write files that must all be new."""
    require_absent(*documents)
    replace(documents)


def replace(documents: Mapping[Path, Document]) -> None:
    """Write files in order. If one fails, those before it are put back as they were."""
    with ExitStack() as undo:
        for path, document in documents.items():
            before = read_bytes(path) if path.is_file() else None
            write_atomically(path, document.to_bytes(), document.mode)
            if before is None:
                undo.callback(path.unlink)
            else:
                undo.callback(write_atomically, path, before, document.mode)
        undo.pop_all()
