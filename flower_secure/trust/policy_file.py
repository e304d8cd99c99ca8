"""The keys of a site's policy file."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, StringConstraints

from flower_secure.files import check_format
from flower_secure.files.parsing import parse, read_toml
from flower_secure.privacy.sum_noise import Mode, Unit
from flower_secure.sums.rules import MOST_REPLY_SECONDS, ChangedUpdate, Evaluation
from flower_secure.trust.documents import Fields

FORMAT = 1
DP_NOT_REQUIRED = "not-required"

_LINE = r"^[^\x00-\x1f]*[^\s\x00-\x1f][^\x00-\x1f]*$"
_Text = Annotated[str, Field(pattern=_LINE, description="a line of text")]
_HEX = StringConstraints(pattern=r"^[0-9a-fA-F]{64}$", to_lower=True)
_Digest = Annotated[str, _HEX, Field(description="64 hex digits")]


class _Table(Fields):
    model_config = ConfigDict(
        strict=True, allow_inf_nan=False, alias_generator=lambda name: name.replace("_", "-")
    )


class DPTable(_Table):
    """The `[dp]` table."""

    ledger: _Text
    dataset: _Text
    epsilon_cap: Annotated[float, Field(gt=0)]
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    unit: Unit = "patient"
    colluders: int | None = None
    trust_coordinator: bool = False
    evaluate: Evaluation = "noised"
    noise: Annotated[list[Mode], Field(min_length=1)] = ["local"]  # noqa: RUF012
    changed_update: ChangedUpdate = "refuse"
    one_row_per_patient: bool = False
    exact: list[_Text] = Field(default_factory=list)


class PolicyFile(_Table):
    """The file as it is written. docs/reference/keys.md explains each key."""

    format: int
    roster: _Text
    roster_fingerprint: _Digest
    key: _Text | None = None
    identity: _Text
    passphrase_file: _Text | None = None
    schemes: Annotated[list[Literal["secret-share", "packed", "lattice"]], Field(min_length=1)]
    relay: str = ""
    relays_for: list[str] = Field(default_factory=list)
    colluders: int | None = None
    min_sites: int | None = None
    compression: bool = True
    metrics: list[_Text] = Field(default_factory=list)
    allow: list[_Text] = Field(default_factory=list)
    reply_seconds: Annotated[float, Field(ge=0, le=MOST_REPLY_SECONDS)] | None = None
    audit_log: _Text = "audit.jsonl"
    approved_bundles: list[_Digest] = Field(default_factory=list)
    approvals: _Text | None = None
    data: _Text | None = None
    dp: Annotated[DPTable | None, Field(description=f'a [dp] table, or "{DP_NOT_REQUIRED}"')]


def read_policy_file(path: Path) -> PolicyFile:
    """Read a policy's keys, without opening the files that it names."""
    fields = read_toml(path)
    if "format" in fields:
        check_format(path, "policy", fields["format"], FORMAT)
    if fields.get("dp") == DP_NOT_REQUIRED:
        fields["dp"] = None
    return parse(PolicyFile, fields, f"the policy {path}")
