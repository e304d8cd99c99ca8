"""Flower's syntax for a node config and a run config."""

from flwr.app import UserConfig
from flwr.common.config import parse_config_args

from flower_secure.errors import SettingError


def parse_config(flag: str, text: str) -> UserConfig:
    """Read the value of `--node-config` or `--run-config` as Flower does."""
    try:
        return parse_config_args([text]) if text else {}
    except Exception:  # Flower raises several kinds, among them those of its command line.
        allowed = 'pairs such as key=1 or key="text", with spaces between them'
        raise SettingError(flag, text, allowed) from None
