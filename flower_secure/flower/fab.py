"""Builds and reads Flower's app bundles (FABs), with the code of its command line."""

import zipfile
from io import BytesIO
from pathlib import Path

import tomli_w
from flwr.app import UserConfig
from flwr.clientapp import ClientApp
from flwr.common.config import flatten_dict, get_fab_config
from flwr.supercore.object_ref import load_app

from flower_secure.errors import FileError

MANIFEST = ".info/CONTENT"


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


def run_config_of(content: bytes) -> UserConfig:
    """Return the run config that a bundle declares."""
    return flatten_dict(get_fab_config(content)["tool"]["flwr"]["app"].get("config"))


def load(reference: str, folder: Path) -> object:
    """Import `module:attribute` from an unpacked bundle, or raise FileError."""
    return load_app(reference, FileError, folder)


def load_client_app(reference: str, folder: Path) -> ClientApp:
    """Do as `load`, for a ClientApp."""
    if not isinstance(app := load(reference, folder), ClientApp):
        raise FileError(f"the bundle's {reference} is not a ClientApp")
    return app
