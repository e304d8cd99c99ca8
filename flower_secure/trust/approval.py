"""A site's consent to one job: a study, a training or an app bundle. Each is a file of its own.

Beside it lies its snapshot, which holds the rows as they were read and checked at the approval.
"""

import fcntl
import hashlib
import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from flower_secure.errors import FileError, Refusal
from flower_secure.files import clear_drafts, make_folder, naming_failure, write_atomically
from flower_secure.privacy.sum_noise import Mode
from flower_secure.protocol.link import DATA_CHANGED, UNAPPROVED_JOB
from flower_secure.sums.rules import Evaluation, ReplySeconds, SiteRules
from flower_secure.trust.documents import Document, Fields, Hex32, read

if TYPE_CHECKING:
    from flower_secure.privacy.account import Allowance
    from flower_secure.trust.policy import Policy

JOB_KEY = "flower-secure-job"
"""The key of the run config that names a job which has no bundle of its own."""
UNKNOWN_WORK_SECONDS = 60.0
"""The padding for code whose work no public size foretells."""
STUDY_APP = "flower_secure.clients.node.study_app:app"
TRAINING_APP = "flower_secure.training.client_app:app"
# An approval of an earlier release names the training's app so.
_STORED_APPS = {"flower_secure.simulations.client_app:app": TRAINING_APP}
_SNAPSHOT, _LOCK = ".snapshot", ".lock"

Config = dict[str, bool | int | float | str]


class JobTerms(Fields):
    """What a job may take from a site, and how the site runs it.

    Attributes
    ----------
    job
        A hash of the plan and the schema, or of the bundle.
    epsilon, delta, noise
        The budget and who adds the noise. An exact study or app has no `epsilon`.
    members
        The only hospitals in its sums, and those whom its quorum is of. None named means all.
    colluders, min_sites
        The fewest colluders that shared noise allows for, and the fewest sites in a sum.
    exact
        The analyses that may be answered without noise.
    app, run_config
        The installed ClientApp and its settings. A bundle brings its own, and leaves them empty.
    node_config, files
        What the app reads at this site. Each of `files` is written out, and its key gets the path.
    max_weight
        The only limit on a site's weight that the job may set.
    """

    job: Hex32
    title: str
    epsilon: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    noise: Mode = "local"
    members: tuple[str, ...] = ()
    colluders: int = 0
    min_sites: int = 2
    exact: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    app: str = ""
    run_config: Config = Field(default_factory=dict)
    node_config: Config = Field(default_factory=dict)
    files: dict[str, str] = Field(default_factory=dict)
    max_weight: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None

    @property
    def is_exact_app(self) -> bool:
        """Whether it is a bundle whose figures enter sums without noise."""
        return self.epsilon is None and not self.app

    @property
    def installed_app(self) -> str:
        """`app`, under the name that it has in this release."""
        return _STORED_APPS.get(self.app, self.app)


class DataFile(Fields):
    """A file as it was at one moment, or a folder with all the files under it."""

    path: str
    digest: Hex32
    stamp: tuple[int, ...]

    @classmethod
    def at(cls, path: Path) -> "DataFile":
        """Read it as it is now."""
        try:
            stamp, digest = _stamp(path), _digest(path)
        except OSError as error:
            raise FileError(f"{error.filename or path} cannot be read: {error.strerror}") from None
        return cls(path=str(path), digest=digest, stamp=stamp)

    @property
    def is_unchanged(self) -> bool:
        """Whether it still has that content. A file that nobody has touched is not read again."""
        return self.stamp_now() == self.stamp or self.has_its_digest

    @property
    def has_its_digest(self) -> bool:
        """Whether it still has that content, by reading all of it."""
        try:
            return self.at(Path(self.path)).digest == self.digest
        except FileError:
            return False

    def stamp_now(self) -> tuple[int, ...]:
        """Give figures that change with any write to the file, or none if it is gone."""
        try:
            return _stamp(Path(self.path))
        except OSError:
            return ()


class Approval(Document):
    """A job's terms, for one roster and one state of the data.

    Attributes
    ----------
    data, data_set
        The site's file, query or folder, and the name under which the ledger charges it. The
        policy's first data set has none here.
    snapshot
        What was read from it, by its name in the approval's folder. An app reads a file by itself
        and has none. Nor has an approval of release 0.1.0, until the node is started.
    rows
        The snapshot's digest, by which the ledger knows the rows. Without it the ledger goes by the
        file's, as it did for an execution that release 0.1.0 began.
    nonce
        Names it in the ledger.
    reply_seconds
        What the job's public sizes say that a reply may take, or None if they say nothing.
    one_row_per_patient
        The site's declaration, for this job and this data.
    """

    kind, mode = "approval", 0o600

    terms: JobTerms
    roster: Hex32
    data: DataFile
    data_set: str = ""
    snapshot: DataFile | None = None
    rows: Hex32 | None = None
    granted: str
    nonce: Hex32
    reply_seconds: ReplySeconds | None = None
    one_row_per_patient: bool = False

    def content(self) -> dict[str, Any]:
        """Leave out the later keys that are not set, so that a new one voids no approval."""
        unset = {key for key in ("members", "max_weight") if not getattr(self.terms, key)}
        terms = self.terms.model_dump(exclude=unset)
        return self.model_dump(exclude_defaults=True) | {"terms": terms}

    @property
    def allowance(self) -> "Allowance":
        """What the ledger holds it to."""
        from flower_secure.privacy.account import Allowance

        rows = self.rows or self.data.digest
        return Allowance(self.nonce, self.terms.epsilon or 0, self.terms.delta, rows)

    @property
    def lacks_snapshot(self) -> bool:
        """Whether it is for a study or a training, and has none."""
        return bool(self.terms.app) and self.snapshot is None

    def file_to_read(self, folder: Path) -> DataFile:
        """Return all that a run may read, given the approval's folder."""
        if self.snapshot is None:
            return self.data
        return self.snapshot.model_copy(update={"path": str(folder / self.snapshot.path)})

    def require_valid(self, roster: str, folder: Path) -> None:
        """Refuse if the members or the rows are no longer those that it was given for."""
        if roster != self.roster:
            raise Refusal(UNAPPROVED_JOB, "the approval was given under another roster")
        # A row may be the cause, so to the coordinator it looks like a withdrawal.
        if self.lacks_snapshot:
            raise Refusal(UNAPPROVED_JOB, "the approval has no snapshot: approve the job again")
        if not (file := self.file_to_read(folder)).is_unchanged:
            raise data_changed(file)

    def require_snapshot(self, path: Path) -> None:
        """Refuse to load anything but its snapshot, even one that the disk itself has altered."""
        if not (file := self.file_to_read(path.parent)).has_its_digest:
            raise data_changed(file)

    def narrow(self, rules: SiteRules) -> SiteRules:
        """Hold a policy's rules to these terms. An exact job is all that they can add."""
        from flower_secure.privacy.ledger_statement import ApprovedJob

        assert rules.ledger is not None
        is_declared = rules.one_row_per_patient or self.one_row_per_patient
        job = ApprovedJob(self.terms.job, self.terms.title, self.terms.columns, is_declared)
        # Local noise is stronger than any other of the same ε.
        modes = {"local", self.terms.noise}
        evaluate: Evaluation = "exact" if self.terms.is_exact_app else "noised"
        return replace(
            rules,
            ledger=replace(rules.ledger, allowance=self.allowance, job=job),
            pin=rules.pin and rules.pin.among(self.terms.members),
            noise=modes & {*rules.noise},
            colluders=max(rules.colluders, self.terms.colluders),
            min_sites=max(rules.min_sites, self.terms.min_sites),
            # The site was told which kind of figure leaves.
            evaluate="refuse" if rules.evaluate == "refuse" else evaluate,
            exact_app=self.terms.is_exact_app,
            max_weights=[self.terms.max_weight] if self.terms.max_weight else [],
            # An app's metrics are in the code that was approved.
            metrics=rules.metrics if self.terms.app else None,
            changed_update="refuse",
            allow=(),
            exact=self.terms.exact,
            one_row_per_patient=is_declared,
        )


def data_changed(file: DataFile) -> Refusal:
    """Return the refusal for a file that is not the approved one, or went with its approval."""
    if (path := Path(file.path)).suffix == _SNAPSHOT and not _approval_of(path).exists():
        return Refusal(UNAPPROVED_JOB, "the approval was withdrawn during the work")
    return Refusal(DATA_CHANGED, f"{file.path} is not as it was at the approval: approve again")


def reply_seconds(
    policy: "Policy", terms: JobTerms | None = None, foretold: float | None = None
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
    found = []
    for path in folder.glob("*.json"):
        try:
            found.append(read(path, Approval))
        except FileError as error:
            way_out = f"To remove it, run `flower-secure site withdraw {path.stem}`"
            raise FileError(f"{error}. {way_out}") from None
    yield from sorted(found, key=lambda approval: approval.granted)


def nonces_of(files: Iterable[Path]) -> list[str]:
    """Name these approvals. One that cannot be read gets a name that no other has."""

    def nonce(file: Path) -> str:
        try:
            return read(file, Approval).nonce
        except FileError:
            return secrets.token_hex(32)

    return [nonce(file) for file in files if file.exists()]


@contextmanager
def changing_approvals(folder: Path) -> Iterator[None]:
    """Keep other commands out of a folder of approvals, and leave no snapshot without its approval.

    A snapshot is written before its approval and removed after it, so a crash leaves at most a
    spare one, which the next command removes here.
    """
    with naming_failure(folder):
        make_folder(folder)
        folder.chmod(0o700)
        lock = (folder / _LOCK).open("ab")
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            clear_drafts(folder)
            for snapshot in folder.glob(f"*{_SNAPSHOT}"):
                with suppress(FileError):  # The approval is damaged, and may yet be restored.
                    _remove_if_spare(snapshot)


def write_snapshot(folder: Path, approval: Approval, content: bytes) -> DataFile:
    """Store an approval's snapshot, inside `changing_approvals`."""
    path = approval_file(folder, approval.terms.job).with_suffix(
        f".{approval.nonce[:16]}{_SNAPSHOT}"
    )
    write_atomically(path, content, snapshot_mode(Path(approval.data.path)))
    return DataFile.at(path).model_copy(update={"path": path.name})


def snapshot_mode(source: Path) -> int:
    """Give a snapshot's mode: for its owner alone, and read-only if the source is."""
    return 0o600 if os.path.exists(source) and source.stat().st_mode & 0o200 else 0o400


def _approval_of(snapshot: Path) -> Path:
    return snapshot.with_name(f"{snapshot.name.partition('.')[0]}.json")


def _remove_if_spare(snapshot: Path) -> None:
    owner = _approval_of(snapshot)
    named = read(owner, Approval).snapshot if owner.exists() else None
    if named is None or named.path != snapshot.name:
        snapshot.unlink()


def _digest(path: Path) -> str:
    if path.is_dir():
        return _hash([(each.name, _digest(each)) for each in sorted(path.iterdir())])
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash(entries: object) -> str:
    return hashlib.sha256(ascii(entries).encode()).hexdigest()


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        entries = [(each.name, _stamp(each)) for each in sorted(path.iterdir())]
        return status.st_ctime_ns, int(_hash(entries)[:15], 16)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
