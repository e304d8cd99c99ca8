"""The keys of a survival analysis."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from flower_secure.analyses.analysis import Role, StudyOptions
from flower_secure.analyses.conditions import Values


class Dates(BaseModel):
    """The two columns of dates between which a patient was followed."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    start: Annotated[str, Field(alias="from")]
    end: Annotated[str, Field(alias="to")]


class SurvivalOptions(StudyOptions):
    """docs/reference/survival.md explains each key."""

    time: str | Dates
    event: str
    positive: Values = ()
    horizon: Annotated[float, Field(ge=1e-6, le=1e12, strict=True)]
    by: str | None = None
    covariates: tuple[str, ...] = ()
    reference: dict[str, str] = Field(default_factory=dict)
    strata: Literal["none", "site"] = "none"

    def roles(self) -> Mapping[str, Role]:
        roles: dict[str, Role] = dict.fromkeys([*self.covariates, self.event], "any")
        roles |= dict.fromkeys([*self.reference, *filter(None, [self.by])], "category")
        return roles | dict.fromkeys(self.time_columns, self.time_role)

    def follow_up(self) -> Sequence[str]:
        return (*self.time_columns, self.event)

    @property
    def time_columns(self) -> tuple[str, ...]:
        """The duration's column, or those of the two dates."""
        return (self.time,) if isinstance(self.time, str) else (self.time.start, self.time.end)

    @property
    def time_role(self) -> Role:
        """What those columns hold."""
        return "number" if isinstance(self.time, str) else "date"

    @field_validator("time", mode="before")
    @classmethod
    def _check_time(cls, given: object) -> object:
        if isinstance(given, str) or (
            isinstance(given, dict)
            and given.keys() == {"from", "to"}
            and all(isinstance(name, str) for name in given.values())
        ):
            return given
        raise ValueError('it must be a column, or two dates as { from = "admitted", to = "seen" }')
