"""A site's consent to one job: a study, a training or an app bundle. Each is a file of its own."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from flower_secure.errors import FileError, Refusal
from flower_secure.privacy.terms import Mode
from flower_secure.protocol.link import DATA_CHANGED, UNAPPROVED_JOB
from flower_secure.sums.rules import MOST_REPLY_SECONDS, SiteRules
from flower_secure.trust.documents import Document, Fields, Hex32, read

if TYPE_CHECKING:
    from flower_secure.privacy.allowance import Allowance
    from flower_secure.trust.policy import Policy

JOB_KEY = "flower-secure-job"
"""The key of the run config that names a job which has no bundle of its own."""
UNKNOWN_WORK_SECONDS = 60.0
"""The padding for code whose work no public size foretells."""

Config = dict[str, bool | int | float | str]


class Terms(Fields):
    """What a job may take from a site, and how the site runs it.

    Attributes
    ----------
    job
        A hash of the plan and the schema, or of the bundle.
    epsilon, delta, noise
        The budget and who adds the noise. An exact study has no `epsilon`.
    colluders, min_sites
        The fewest colluders that shared noise allows for, and the fewest sites in a sum.
    exact
        The analyses that may be answered without noise.
    app, run_config
        The installed ClientApp and its settings. A bundle brings its own, and leaves them empty.
    node_config, files
        What the app reads at this site. Each of `files` is written out, and its key gets the path.
    """

    job: Hex32
    title: str
    epsilon: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    noise: Mode = "local"
    colluders: int = 0
    min_sites: int = 2
    exact: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    app: str = ""
    run_config: Config = Field(default_factory=dict)
    node_config: Config = Field(default_factory=dict)
    files: dict[str, str] = Field(default_factory=dict)


class DataFile(Fields):
    """A file as it was at one moment."""

    path: str
    digest: Hex32
    stamp: tuple[int, ...]

    @classmethod
    def at(cls, path: Path) -> "DataFile":
        """Read it as it is now."""
        try:
            with path.open("rb") as file:
                stamp, digest = _stamp(os.fstat(file.fileno())), hashlib.file_digest(file, "sha256")
        except OSError as error:
            raise FileError(f"{path} cannot be read: {error.strerror}") from None
        return cls(path=str(path), digest=digest.hexdigest(), stamp=stamp)

    @property
    def is_unchanged(self) -> bool:
        """Whether it still has that content. A file that nobody has touched is not read again."""
        try:
            path = Path(self.path)
            return _stamp(path.stat()) == self.stamp or self.at(path).digest == self.digest
        except (OSError, FileError):
            return False


class Approval(Document):
    """A job's terms, for one roster and one state of the data.

    Attributes
    ----------
    nonce
        Names it in the ledger.
    reply_seconds
        What the job's public sizes say that a reply may take, or None if they say nothing.
    one_row_per_patient
        The site's declaration, for this job and this data.
    """

    kind, mode = "approval", 0o600

    terms: Terms
    roster: Hex32
    data: DataFile
    granted: str
    nonce: Hex32
    reply_seconds: Annotated[float, Field(ge=0, le=MOST_REPLY_SECONDS)] | None = None
    one_row_per_patient: bool = False

    def content(self) -> dict[str, Any]:
        """Leave out the site's own keys that are not set, so that a new one voids no approval."""
        return self.model_dump(exclude_defaults=True) | {"terms": self.terms.model_dump()}

    @property
    def allowance(self) -> "Allowance":
        """What the ledger holds it to."""
        from flower_secure.privacy.allowance import Allowance

        return Allowance(self.nonce, self.terms.epsilon or 0, self.terms.delta, self.data.digest)

    def require_valid(self, roster: str) -> None:
        """Refuse if the members or the data are no longer those that it was given for."""
        if roster != self.roster:
            raise Refusal(UNAPPROVED_JOB, "the approval was given under another roster")
        self.require_same_data()

    def require_same_data(self) -> None:
        """Refuse if the data has changed."""
        if not self.data.is_unchanged:
            raise Refusal(DATA_CHANGED, f"{self.data.path} is not as it was at the approval")

    def narrow(self, rules: SiteRules) -> SiteRules:
        """Hold a policy's rules to these terms. An exact study is all that they can add."""
        assert rules.ledger is not None
        # Local noise is stronger than any other of the same ε.
        modes = {"local", self.terms.noise}
        return replace(
            rules,
            ledger=replace(rules.ledger, allowance=self.allowance),
            noise=modes & {*rules.noise},
            colluders=max(rules.colluders, self.terms.colluders),
            min_sites=max(rules.min_sites, self.terms.min_sites),
            # The site was told that only noised figures leave.
            evaluate="refuse" if rules.evaluate == "refuse" else "noised",
            changed_update="refuse",
            allow=(),
            exact=self.terms.exact,
            one_row_per_patient=rules.one_row_per_patient or self.one_row_per_patient,
        )


def reply_seconds(
    policy: "Policy", terms: Terms | None = None, foretold: float | None = None
) -> float:
    """The time to which our node pads a job's replies. Only figures under ε need any."""
    if policy.reply_seconds is not None:
        return policy.reply_seconds
    if policy.dp is None or (terms is not None and terms.epsilon is None):
        return 0
    return foretold or UNKNOWN_WORK_SECONDS


def approval_file(folder: Path, job: str) -> Path:
    """Return where a job's approval is kept. The name is hashed: the coordinator states it."""
    return folder / f"{hashlib.sha256(ascii(job).encode()).hexdigest()[:32]}.json"


def find_approval(folder: Path, job: str) -> Approval:
    """Return a job's approval, or raise Refusal."""
    if (path := approval_file(folder, job)).exists():
        approval = read(path, Approval)
        if approval.terms.job == job:
            return approval
    raise Refusal(UNAPPROVED_JOB, f"this site has approved no job with the hash {job[:64]!a}")


def all_approvals(folder: Path) -> Iterator[Approval]:
    """List them, oldest first."""
    found = (read(path, Approval) for path in folder.glob("*.json"))
    yield from sorted(found, key=lambda approval: approval.granted)


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
