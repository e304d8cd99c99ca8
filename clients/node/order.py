"""What a node tells a worker, besides the task."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

from flower_secure.trust.approval import Config
from flower_secure.trust.passphrase import Stretched


class Order(BaseModel):
    """`folder` is the task's own. `passphrase` is set unless the policy names a file for it.

    With `failed_start`, a worker that was given the task at that `time.monotonic` has died, and
    this one only records that.
    """

    model_config = ConfigDict(
        frozen=True, hide_input_in_errors=True, ser_json_bytes="hex", val_json_bytes="hex"
    )

    policy: Path
    node_config: Config
    folder: Path
    failed_start: float | None = None
    passphrase: bytes | None = Field(default=None, repr=False)
    stretched: Stretched | None = Field(default=None, repr=False)
