"""Options that several commands share, among them those that lock or unlock a party's keys."""

import sys
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option, prompt

from flower_secure.errors import FileError, SettingError

if TYPE_CHECKING:
    from flower_secure.trust.identity import Locker

Encoding = Annotated[
    str | None,
    Option(metavar="NAME", help="That of the files' text, such as cp1252.", show_default="UTF-8"),
]
DecimalMark = Annotated[
    str | None, Option(metavar="MARK", help="'.' or ',', where the files leave it open.")
]
OneRowPerPatient = Annotated[
    bool,
    Option("--one-row-per-patient", help="Declare that no patient has more than one row or image."),
]

PassphraseFile = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        help="Holds the passphrase, or the token's PIN.",
        show_default="$FLOWER_SECURE_PASSPHRASE, or a prompt",
    ),
]
Pkcs11Module = Annotated[
    Path | None, Option(metavar="FILE", help="A PKCS#11 library, to lock with a token.")
]
Token = Annotated[str | None, Option(metavar="LABEL", help="That token's label.")]
Witness = Annotated[
    Path | None,
    Option(
        metavar="DIR",
        help="Where to note what has been done, outside the folder and its backups.",
        show_default="~/.flwr/flower-secure/witness",
    ),
]


def make_locker(file: Path | None, module: Path | None, token: str | None) -> "Locker":
    """Return what locks new keys. It asks for the passphrase once, when it is first used."""
    from flower_secure.trust.identity import MEMORY_KIB, PassphraseLock, TokenLock, find_passphrase

    if (module is None) != (token is None):
        raise SettingError("token", token, "given together with --pkcs11-module")
    typed = cache(lambda: find_passphrase(file, partial(ask_passphrase, twice=token is None)))

    def lock(secret: bytes, context: bytes) -> PassphraseLock | TokenLock:
        if module is None or token is None:
            return PassphraseLock.around(secret, context, typed(), MEMORY_KIB)
        return TokenLock.around(secret, context, typed(), str(module.absolute()), token)

    return lock


def ask_passphrase(*, twice: bool = False) -> str:
    """Ask at the terminal, if there is one."""
    if not sys.stdin.isatty():
        raise FileError(
            "there is no passphrase or PIN: give --passphrase-file or set FLOWER_SECURE_PASSPHRASE"
        )
    return str(prompt("Passphrase or PIN", hide_input=True, confirmation_prompt=twice, err=True))
