"""What every kind of job offers to the site that approves it, and to the coordinator."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from secrets import SystemRandom
from typing import TYPE_CHECKING

from flower_secure.consortium.records import JobRecord
from flower_secure.errors import FileError, SettingError
from flower_secure.tables.schema import Schema
from flower_secure.tables.schema_file import load_schema, require_reviewed
from flower_secure.tables.table import Table
from flower_secure.trust.approval import UNKNOWN_WORK_SECONDS, Config, Terms
from flower_secure.trust.roster import Roster

if TYPE_CHECKING:
    from flower_secure.consortium.session import Session


# The time allowed for a cell that is read, and for a value in a row of an analysis or a model.
# benchmarks/padding.py measures the margin that they leave.
_SECONDS_A_CELL, _SECONDS_A_WORKBOOKS_CELL, _SECONDS_A_VALUE = 2e-6, 5e-5, 2e-6
_FIXED_SECONDS, _LEAST_ROWS = 3, 100_000
# Even doubled, this is within the coordinator's default timeout.
_MOST_SECONDS = 1500


@dataclass(frozen=True)
class Checked:
    """What a site's file holds for a job.

    Attributes
    ----------
    values
        How many values the job works on in each row, or None if it runs code of unknown cost.
    cell_seconds
        The time allowed for reading one row's cells.
    repeated_id
        Without patient ids: a column that looks like them, and repeats.
    """

    lines: Sequence[str]
    rows: int
    values: int | None
    has_ids: bool
    repeated_id: str | None
    cell_seconds: float = 0.0

    @classmethod
    def of(cls, table: Table, line: str, values: int | None) -> "Checked":
        """Describe a table, which each reply reads again."""
        is_workbook = table.path.suffix.lower() in (".xlsx", ".xlsm")
        reading = table.width * (_SECONDS_A_WORKBOOKS_CELL if is_workbook else _SECONDS_A_CELL)
        has_ids = table.schema.patient_column is not None
        return cls([line, *table.notes], len(table), values, has_ids, table.repeated_id, reading)

    def reply_seconds(self) -> int:
        """Allow for a public number of rows: 100,000, or for a larger file some doubling of that.

        The rounding is random, so that no size has an edge at which one patient decides it.
        """
        doublings = math.log2(max(1, self.rows) / _LEAST_ROWS) + SystemRandom().random()
        rows = _LEAST_ROWS * 2 ** max(0, math.ceil(doublings))
        work = self.cell_seconds + (self.values or 0) * _SECONDS_A_VALUE
        fixed = _FIXED_SECONDS if self.values else UNKNOWN_WORK_SECONDS
        return min(_MOST_SECONDS, math.ceil(fixed + rows * work))


class Job(ABC):
    """Both sides build it from the same files and roster, and so get the same hash."""

    terms: Terms
    needs_ceremony = False

    @abstractmethod
    def describe(self) -> Iterator[str]:
        """Say in plain words what it reads, and what will leave a site."""

    def use_backbone(self, folder: Path | None) -> None:
        """Take a site's copy of the backbone, if the job has one."""
        if folder is not None:
            raise SettingError("--backbone", str(folder), "left out, since this job has none")

    def check_data(self, path: Path) -> Checked | None:
        """Read a site's file as the job will, or raise FileError. Only an app knows how it does."""
        return None

    def naming_patients(self, column: str | None) -> str:
        """Say what to write so that the job has patient ids, perhaps from this column."""
        raise NotImplementedError

    def prepare(self, folder: Path) -> Config:
        """Write what the job needs of the checked data, and give the node config that names it."""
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


def require_colluders(colluders: int, roster: Roster) -> None:
    """Refuse distributed noise that the members' policies would."""
    if not roster.colluders <= colluders < len(roster.full):
        allowed = f"from the roster's {roster.colluders} to {len(roster.full) - 1}"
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
