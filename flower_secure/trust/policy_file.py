"""The keys of a site's policy file, and one line for each way to get them wrong."""

import difflib
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, StringConstraints, ValidationError

from flower_secure.errors import FileError
from flower_secure.files import check_format
from flower_secure.privacy.terms import Mode, Unit
from flower_secure.sums.rules import MOST_REPLY_SECONDS, ChangedUpdate, Evaluation
from flower_secure.trust.documents import Fields, read_bytes

FORMAT = 1
DP_NOT_REQUIRED = "not-required"

_Text = Annotated[str, StringConstraints(pattern=r"^[^\x00-\x1f]*[^\s\x00-\x1f][^\x00-\x1f]*$")]
_Digest = Annotated[str, StringConstraints(pattern=r"^[0-9a-fA-F]{64}$", to_lower=True)]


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
    dp: DPTable | None


def read_policy_file(path: Path) -> PolicyFile:
    """Read a policy's keys, without opening the files that it names."""
    try:
        fields = tomllib.loads(read_bytes(path).decode())
    except ValueError as error:
        raise FileError(f"the policy {path} is not valid TOML: {error}") from None
    if "format" in fields:
        check_format(path, "policy", fields["format"], FORMAT)
    if fields.get("dp") == DP_NOT_REQUIRED:
        fields["dp"] = None
    try:
        return PolicyFile.model_validate(fields)
    except ValidationError as error:
        # A mistyped key also leaves a key missing, but it is the cause.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise FileError(f"the policy {path} {_explain(first)}") from None


def _explain(problem: Any) -> str:
    # The value is left out, since it could be a passphrase in the wrong place.
    parts = [part for part in problem["loc"] if isinstance(part, str)]
    key = ".".join(parts)
    if problem["type"] == "extra_forbidden":
        return f"has an unknown key {key!r}{_hint(parts[-1], in_table=len(parts) > 1)}"
    if key == "dp":
        return f'needs either a [dp] table or dp = "{DP_NOT_REQUIRED}"'
    if problem["type"] == "missing":
        return f"lacks the key {key!r}"
    if problem["type"] == "string_pattern_mismatch":
        digest = key in ("roster-fingerprint", "approved-bundles")
        return f"has a wrong {key!r}: it must be {'64 hex digits' if digest else 'a line of text'}"
    return f"has a wrong {key!r}: {problem['msg']}"


def _hint(key: str, *, in_table: bool) -> str:
    top, table = ([str(f.alias) for f in t.model_fields.values()] for t in (PolicyFile, DPTable))
    if key in (top if in_table else table):
        return ": it belongs above [dp]" if in_table else ": it belongs under [dp]"
    close = difflib.get_close_matches(key, table if in_table else top, 1)
    return f": did you mean {close[0]!r}?" if close else ""
