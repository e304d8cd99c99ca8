"""Builds and reads Flower's app bundles (FABs), with the code of its command line."""

from pathlib import Path

from flwr.cli.build import build_fab_from_disk
from flwr.common.config import get_fab_config
from flwr.supercore.object_ref import load_app

from flower_secure.errors import FileError

MANIFEST = ".info/CONTENT"


def build(app: Path) -> bytes:
    """Return the bundle that `flwr run` would send, without running any of its code."""
    try:
        return build_fab_from_disk(app)
    except (OSError, ValueError) as error:
        raise FileError(f"{app} cannot be bundled: {' '.join(str(error).split())}") from None


def client_app_of(content: bytes) -> str:
    """Return what a bundle has a site run, as `module:attribute`, or an empty string."""
    components = get_fab_config(content)["tool"]["flwr"]["app"]["components"]
    return str(components.get("clientapp", ""))


def load(reference: str, folder: Path) -> object:
    """Import `module:attribute` from an unpacked bundle, or raise FileError."""
    return load_app(reference, FileError, folder)
