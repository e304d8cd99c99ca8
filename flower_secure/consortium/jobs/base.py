"""What every kind of job offers to the site that approves it, and to the coordinator."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from secrets import SystemRandom
from typing import TYPE_CHECKING

from flower_secure.consortium.records import JobRecord
from flower_secure.errors import FileError, SettingError
from flower_secure.protocol.pinning import Consortium
from flower_secure.tables.schema import Schema, load_schema, require_reviewed
from flower_secure.tables.table import Table
from flower_secure.trust.approval import JobTerms
from flower_secure.trust.roster import Roster, consortium_of

if TYPE_CHECKING:
    from flower_secure.consortium.session import Session


# The time allowed for a value in a row of an analysis or a model, to load it and work on it.
# benchmarks/padding.py measures the margin that it leaves.
_SECONDS_A_VALUE = 2e-6
_FIXED_SECONDS, _LEAST_ROWS = 3, 100_000
# Even doubled, this is within the coordinator's default timeout.
_MOST_SECONDS = 1500


@dataclass(frozen=True)
class Checked:
    """What a site's data holds for a job.

    Attributes
    ----------
    values
        How many values the job works on in each row, or None if it runs code of unknown cost.
    has_ids
        Whether patients are told apart by their ids. It is None if only an app can know.
    repeated_id
        Without patient ids: a column that looks like them, and repeats.
    pack
        Gives the snapshot, which may take long. An app that reads a file by itself has none.
    """

    lines: Sequence[str] = ()
    rows: int = 0
    values: int | None = None
    has_ids: bool | None = None
    repeated_id: str | None = None
    pack: Callable[[], bytes] | None = None

    @classmethod
    def of(
        cls, table: Table, line: str, values: int | None, pack: Callable[[], bytes]
    ) -> "Checked":
        """Describe a table."""
        has_ids = table.schema.patient_column is not None
        return cls([line, *table.notes], len(table), values, has_ids, table.repeated_id, pack)

    def require_separate_patients(self, data: Path, naming: str) -> None:
        """Refuse to count rows as patients where an id says that they are not."""
        if not self.has_ids and self.repeated_id is not None:
            raise FileError(
                f"{data}: {self.repeated_id!r} looks like a patient's id and repeats, so its rows "
                f"cannot count as patients: {naming}. If it is no such id, leave it out of the file"
            )

    def reply_seconds(self) -> float | None:
        """Allow for a public number of rows: 100,000, or for more some doubling of that.

        The rounding is random, so that no size has an edge at which one patient decides it.
        """
        if self.values is None:
            return None
        doublings = math.log2(max(1, self.rows) / _LEAST_ROWS) + SystemRandom().random()
        rows = _LEAST_ROWS * 2 ** max(0, math.ceil(doublings))
        seconds = math.ceil(_FIXED_SECONDS + rows * self.values * _SECONDS_A_VALUE)
        return float(min(_MOST_SECONDS, seconds))


class Job(ABC):
    """A study, a training or an app that a consortium can run.

    Both sides build it from the same files and roster, and so get the same hash.
    """

    terms: JobTerms
    needs_ceremony = False

    @abstractmethod
    def describe(self) -> Iterator[str]:
        """Say in plain words what it reads, and what will leave a site."""

    def use_backbone(self, folder: Path | None) -> None:
        """Take a site's copy of the backbone, if the job has one."""
        if folder is not None:
            raise SettingError("--backbone", str(folder), "left out, since this job has none")

    @abstractmethod
    def check_data(self, path: Path) -> Checked:
        """Read a site's data for the job, or raise FileError."""

    def naming_patients(self, column: str | None) -> str:
        """Say what to write so that the job has patient ids, perhaps from this column."""
        raise NotImplementedError

    def shown_cost(self, session: "Session") -> dict[str, float | bool]:
        """Give the fields of its record that only its run could show."""
        return {}

    @abstractmethod
    def conduct(self, session: "Session", record: JobRecord, out: Path) -> list[str]:
        """Carry it out at the coordinator. Return a line for each part that has no result."""


def shared_schema(plan: Path, name: str | None, epsilon: float | None) -> Schema:
    """Load the schema that a plan names."""
    if name is None:
        raise FileError(
            f"{plan} names no schema, and in a consortium there are no rows to draft one from: "
            "make one with `flower-secure schema`, review it, and add the key schema to the plan"
        )
    schema = load_schema(plan.parent / name)
    if epsilon is not None:
        require_reviewed(schema, plan.parent / name)
    return schema


def members_of(roster: Roster, names: Sequence[str], aggregation: str = "") -> Consortium:
    """Give the part of the roster that a job names, or all of it."""
    members = consortium_of(roster, None).among(names)
    if aggregation == "paillier" and members.full < len(roster.full):
        allowed = "secret-share with these members, since a Paillier key is the whole roster's"
        raise SettingError("aggregation", aggregation, allowed)
    return members


def require_colluders(colluders: int, members: Consortium) -> None:
    """Refuse distributed noise that the members' policies would."""
    if not members.colluders <= colluders < members.full:
        allowed = f"from the roster's {members.colluders} to {members.full - 1}"
        raise SettingError("colluders", colluders, allowed)


def holds_against(noise: str, colluders: int) -> str:
    """Say whom ε protects against."""
    if noise == "local":
        return "Each hospital adds all of its own noise, so ε holds against everyone."
    if noise == "central":
        return "The coordinator adds the noise, so ε does not hold against the coordinator."
    return (
        "The hospitals share the noise, so ε holds against the coordinator together with at most "
        f"{colluders} of them."
    )
