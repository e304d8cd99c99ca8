"""Flower's SuperNode, run in this process."""

import sys
from collections.abc import Mapping

from flwr.common.config import parse_config_args
from flwr.supernode.cli import flower_supernode

from flower_secure.errors import SettingError


def parse_node_config(text: str) -> Mapping[str, object]:
    """Read the value of `--node-config` as the SuperNode will."""
    try:
        return parse_config_args([text])
    except Exception:  # Flower raises several kinds, among them those of its command line.
        allowed = 'pairs such as key=1 or key="text", with spaces between them'
        raise SettingError("--node-config", text, allowed) from None


def serve(flags: Mapping[str, object]) -> None:
    """Run `flower-supernode` with these flags, until it is stopped."""
    sys.argv = ["flower-supernode", *(f"--{flag}={value}" for flag, value in flags.items())]
    flower_supernode()
