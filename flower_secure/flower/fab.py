"""An app bundle (FAB): building and hashing it, and loading it if a site has approved that hash."""

import hashlib
import multiprocessing
import os
import tempfile
import zipfile
from collections.abc import Collection
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

import tomli_w
from flwr.app import UserConfig
from flwr.clientapp import ClientApp
from flwr.common.config import flatten_dict, get_fab_config, parse_config_args
from flwr.supercore.object_ref import load_app

from flower_secure.errors import FileError, Refusal, SettingError
from flower_secure.flower import fab
from flower_secure.protocol.link import UNAPPROVED
from flower_secure.trust.identity import PASSPHRASE_VARIABLE

MANIFEST = ".info/CONTENT"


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
    def title(self) -> str:
        """The project's name and version."""
        project = get_fab_config(self.content)["project"]
        return f"{project['name']} {project['version']}"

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

    def import_failure(self) -> str | None:
        """Import its ClientApp in a process of its own, and say why if that fails."""
        with (
            tempfile.TemporaryDirectory(prefix="flower-secure-") as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process,
        ):
            try:
                return process.submit(self._import_failure, Path(folder, "app")).result()
            except BrokenProcessPool:
                return "it ended the process"

    def _import_failure(self, folder: Path) -> str | None:
        os.environ.pop(PASSPHRASE_VARIABLE, None)
        try:
            self.load([self.digest], folder)
        except (Exception, SystemExit) as error:
            cause = error.__cause__ or error  # Flower wraps a missing module in a long text.
            return f"{type(cause).__name__}: {cause}"
        return None

    def unpack(self, folder: Path) -> None:
        """Write its files into a new folder."""
        folder.mkdir()
        with zipfile.ZipFile(BytesIO(self.content)) as archive:
            archive.extractall(folder)


def build(app: Path) -> bytes:
    """Return the bundle that `flwr run` would send, without running any of its code."""
    from flwr.cli.build import build_fab_from_disk

    try:
        return build_fab_from_disk(app)
    except (OSError, ValueError) as error:
        raise FileError(f"{app} cannot be bundled: {' '.join(str(error).split())}") from None


def without_code(run_config: UserConfig) -> bytes:
    """Return a bundle that has only a run config, for a job whose code every party has."""
    app = {
        "publisher": "flower-secure",
        "components": {"serverapp": "installed:app", "clientapp": "installed:app"},
        "config": run_config,
    }
    project = {"project": {"name": "job", "version": "1.0.0"}, "tool": {"flwr": {"app": app}}}
    with zipfile.ZipFile(content := BytesIO(), "w") as archive:
        archive.writestr("pyproject.toml", tomli_w.dumps(project))
    return content.getvalue()


def component_of(content: bytes, name: str) -> str:
    """Return a bundle's "clientapp" or "serverapp", as `module:attribute`, or an empty string."""
    components = get_fab_config(content)["tool"]["flwr"]["app"]["components"]
    return str(components.get(name, ""))


def own_keys_of(content: bytes) -> dict[str, Any]:
    """Return the `[tool.flower-secure]` table of a bundle, unchecked."""
    keys: dict[str, Any] = get_fab_config(content)["tool"].get("flower-secure", {})
    return keys


def run_config_of(content: bytes) -> UserConfig:
    """Return the run config that a bundle declares."""
    return flatten_dict(get_fab_config(content)["tool"]["flwr"]["app"].get("config"))


def load(reference: str, folder: Path) -> object:
    """Import `module:attribute` from an unpacked bundle, or raise FileError."""
    return load_app(reference, FileError, folder)


def load_client_app(reference: str, folder: Path) -> ClientApp:
    """Do as `load`, for a ClientApp."""
    try:
        app = load(reference, folder)
    except Refusal as refusal:
        # It must not pass for the node's own, whose code leaves and is in no ledger.
        raise FileError(f"the bundle's {reference} refused on import: {refusal}") from refusal
    if not isinstance(app, ClientApp):
        raise FileError(f"the bundle's {reference} is not a ClientApp")
    return app


def parse_config(flag: str, text: str) -> UserConfig:
    """Read the value of `--node-config` or `--run-config` as Flower does."""
    try:
        return parse_config_args([text]) if text else {}
    except Exception:  # Flower raises several kinds, among them those of its command line.
        allowed = 'pairs such as key=1 or key="text", with spaces between them'
        raise SettingError(flag, text, allowed) from None
