"""The rosters and public keys, present and retired, that logs are checked with."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from flower_secure.errors import FileError
from flower_secure.trust.documents import read
from flower_secure.trust.keyring import Keyring
from flower_secure.trust.roster import KeyFile, Roster


class PublicFiles:
    """Reads files of either kind, and folders of keys with all that was retired in them."""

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
