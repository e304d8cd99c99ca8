"""An app bundle: its hash, and loading it only if a site has approved that hash."""

import hashlib
import zipfile
from collections.abc import Collection
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

from flwr.clientapp import ClientApp

from flower_secure.errors import FileError, Refusal
from flower_secure.flower import fab
from flower_secure.protocol.link import UNAPPROVED


@dataclass(frozen=True, repr=False)
class Bundle:
    """The bytes of a FAB. All else is derived from them, and nothing from the sender's word."""

    content: bytes

    @classmethod
    def build(cls, app: Path) -> "Bundle":
        """Make the bundle that `flwr run` would send, without running any of its code."""
        if not (app / "pyproject.toml").is_file():
            raise FileError(f"{app} is not the folder of a Flower app: it has no pyproject.toml")
        return cls(fab.build(app))

    @property
    def digest(self) -> str:
        """The SHA-256 in hex, as a policy lists it."""
        return hashlib.sha256(self.content).hexdigest()

    @property
    def files(self) -> list[str]:
        """The names of the files, without Flower's manifest."""
        with zipfile.ZipFile(BytesIO(self.content)) as archive:
            return [name for name in archive.namelist() if name != fab.MANIFEST]

    @property
    def client_app(self) -> str:
        """What a site runs, as `module:attribute`. It is empty if the bundle names nothing."""
        return fab.component_of(self.content, "clientapp")

    def load(self, approved: Collection[str], folder: Path) -> ClientApp:
        """Unpack the bundle into a new folder and import its ClientApp, or raise Refusal."""
        if self.digest not in approved:
            raise Refusal(UNAPPROVED, f"approved-bundles does not list {self.digest}")
        # Flower's installer would reuse any folder with the same name and 32 bits of the hash,
        # and its loader finds that folder by a name and version that the coordinator states.
        self.unpack(folder)
        return fab.load_client_app(self.client_app, folder)

    def unpack(self, folder: Path) -> None:
        """Write its files into a new folder."""
        folder.mkdir()
        with zipfile.ZipFile(BytesIO(self.content)) as archive:
            archive.extractall(folder)
