"""What a node and its SuperLink tell each other of themselves. None of it comes from patients."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

MOST_LISTED, LONGEST_TITLE = 20, 60
_Short = Annotated[str, Field(max_length=64)]


class _Note(BaseModel):
    model_config = ConfigDict(frozen=True)

    release: _Short = ""
    roster: _Short = ""


class SiteNote(_Note):
    """A site's release and roster, and the title of each job that it has approved, by hash."""

    approved: Annotated[dict[_Short, _Short], Field(max_length=MOST_LISTED)] = {}


class Sighting(BaseModel):
    """A site's latest note, and by how many seconds its clock was ahead of the coordinator's."""

    note: SiteNote
    lead: float


class About(_Note):
    """The SuperLink's release, roster and clock. Only members are told who is connected."""

    time: float
    connected: list[_Short] | None = None
    sightings: dict[str, Sighting] = {}
    """Only for the coordinator's own machine."""
