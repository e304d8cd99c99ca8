"""What a node tells a worker, besides the task."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

from flower_secure.trust.approval import Config
from flower_secure.trust.passphrase import Stretched


class Order(BaseModel):
    """`folder` is the task's own. `passphrase` is set unless the policy names a file for it.

    With `has_failed`, the task's first worker died, and this one only records that.
    """

    model_config = ConfigDict(
        frozen=True, hide_input_in_errors=True, ser_json_bytes="hex", val_json_bytes="hex"
    )

    policy: Path
    node_config: Config
    folder: Path
    has_failed: bool = False
    passphrase: bytes | None = Field(default=None, repr=False)
    stretched: Stretched | None = Field(default=None, repr=False)
