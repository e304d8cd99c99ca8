"""The hospital's side: `secure_mod`, and `DPClient`, which loads torch on first use."""

from typing import TYPE_CHECKING

from flower_secure.clients.head import PersonalHead, shared_part
from flower_secure.clients.mod import SecureMod, secure_mod
from flower_secure.trust.audit.writing import note_dataset

if TYPE_CHECKING:
    from flower_secure.clients.dp.client import DPClient
    from flower_secure.clients.dp.model import trainable_part

__all__ = [
    "DPClient",
    "PersonalHead",
    "SecureMod",
    "note_dataset",
    "secure_mod",
    "shared_part",
    "trainable_part",
]


def __getattr__(name: str) -> object:
    if name == "DPClient":
        from flower_secure.clients.dp.client import DPClient

        return DPClient
    if name == "trainable_part":
        from flower_secure.clients.dp.model import trainable_part

        return trainable_part
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
