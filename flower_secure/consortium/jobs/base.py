"""What every kind of job offers to the site that approves it, and to the coordinator."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from flower_secure.consortium.records import JobRecord
from flower_secure.errors import FileError, SettingError
from flower_secure.tables.schema import Schema
from flower_secure.tables.schema_file import load_schema
from flower_secure.trust.approval import Config, Terms
from flower_secure.trust.roster import Roster

if TYPE_CHECKING:
    from flower_secure.consortium.session import Session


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

    def check_data(self, path: Path) -> Iterator[str]:
        """Read a site's file as the job will, and say what is in it, or raise FileError."""
        yield from ()

    def prepare(self, folder: Path) -> Config:
        """Write what the job needs of the checked data, and give the node config that names it."""
        return {}

    @abstractmethod
    def conduct(self, session: "Session", record: JobRecord, out: Path) -> list[str]:
        """Carry it out at the coordinator. Return a line for each part that has no result."""


def shared_schema(plan: Path, name: str | None) -> Schema:
    """Load the schema that a plan names."""
    if name is None:
        raise FileError(
            f"{plan} names no schema, and in a consortium there are no rows to draft one from: "
            "make one with `flower-secure schema`, review it, and add the key schema to the plan"
        )
    return load_schema(plan.parent / name)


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
