"""A study's plan file, and one line for each way to get it wrong."""

import difflib
import hashlib
import json
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    model_validator,
)

from flower_secure.analyses.cohort import CohortOptions
from flower_secure.analyses.conditions import Values
from flower_secure.analyses.registry import COHORT, study_kinds
from flower_secure.analyses.study_analysis import StudyOptions
from flower_secure.errors import FileError
from flower_secure.files import check_format
from flower_secure.sums.bounded.inquiry import Protection
from flower_secure.tables.cells import name_key
from flower_secure.tables.dates import check_layout
from flower_secure.tables.schema import Schema

FORMAT = 1
EXACT = "exact"
_MOST_BYTES = 1 << 20
# The study sets these for every analysis.
_NO_KEYS = ("min-cell", "outcomes")

Parsed = TypeVar("Parsed", bound=BaseModel)


class PlannedAnalysis(BaseModel):
    """An `[[analysis]]` table. Its other keys are those of its kind."""

    model_config = ConfigDict(frozen=True, extra="allow")
    __pydantic_extra__: dict[str, JsonValue]

    name: str
    kind: str
    share: Annotated[float, Field(gt=0, le=1, strict=True)] | None = None


class StudyPlan(BaseModel):
    """The file as it is written. docs/reference/studies.md explains each key."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        alias_generator=lambda name: name.replace("_", "-"),
    )

    format: int
    title: Annotated[str, Field(min_length=1, max_length=300)] = "Untitled study"
    schema_file: Annotated[str | None, Field(alias="schema")] = None
    site_column: str | None = None
    patient_column: str | None = None
    sites: Annotated[int, Field(ge=2, le=50_000, strict=True)] | None = None
    epsilon: Annotated[float, Field(ge=1e-3, le=1e3, strict=True)] | Literal["exact"]
    delta: Annotated[float, Field(ge=1e-12, lt=1, strict=True)] = 1e-5
    noise: Literal["distributed", "local"] = "distributed"
    colluders: Annotated[int, Field(ge=0, le=50_000, strict=True)] = 1
    aggregation: Literal["secret-share", "paillier"] = "secret-share"
    min_cell: Annotated[int, Field(ge=1, strict=True)] = 10
    encoding: str | None = None
    date_format: Annotated[str, AfterValidator(check_layout)] | None = None
    include: dict[str, Annotated[Values, Field(min_length=1)]] = Field(default_factory=dict)
    analysis: Annotated[tuple[PlannedAnalysis, ...], Field(min_length=1, max_length=100)]

    @property
    def protection(self) -> Protection:
        """The budget of the whole plan."""
        if self.epsilon == EXACT:
            return Protection()
        colluders = self.colluders if self.noise == "distributed" else 0
        epsilon = float(self.epsilon)
        return Protection(epsilon=epsilon, delta=self.delta, noise=self.noise, colluders=colluders)

    @property
    def digest(self) -> bytes:
        """A hash of what the plan says, whatever its comments and wherever its schema lies."""
        return hashlib.sha256(self.model_dump_json(exclude={"schema_file"}).encode()).digest()

    def options(self) -> dict[str, StudyOptions]:
        """Check each analysis's own keys. The count of exclusions comes first, if there is one."""
        options: dict[str, StudyOptions] = {}
        if self.include:
            options[COHORT] = CohortOptions(include=self.include)
        kinds = study_kinds()
        for planned in self.analysis:
            place, keys = f"analysis {planned.name!r}", planned.model_extra or {}
            if planned.kind not in kinds:
                raise ValueError(f"{place}: its kind must be one of {', '.join(kinds)}")
            if odd := [key for key in keys if key in _NO_KEYS or key in _keys(StudyPlan)]:
                raise ValueError(
                    f"{place}: the key {odd[0]!r} belongs above the first [[analysis]]"
                )
            options[planned.name] = _parse(kinds[planned.kind].options_type, keys, f"{place}: ")
        return options

    def shares(self) -> dict[str, float]:
        """Divide the budget. The analyses that set no share divide evenly what the others leave."""
        given = [each.share for each in self.analysis if each.share is not None]
        rest = (1 - sum(given)) / max(1, len(self.analysis) - len(given))
        return {each.name: each.share or rest for each in self.analysis}

    @model_validator(mode="after")
    def _check(self) -> Self:
        names = [each.name for each in self.analysis]
        for name in names:
            # A name becomes that of files.
            if not (len(name) <= 60 and name[:1].isalnum() and _is_plain(name)):
                allowed = (
                    "up to 60 letters, digits, spaces, _ and -, and begin with a letter or digit"
                )
                raise ValueError(f"analysis {name!r}: its name must have {allowed}")
        if len({name.casefold() for name in names}) < len(names):
            raise ValueError("two analyses have the same name")
        if sum(self.shares().values()) > 1 + 1e-9 or min(self.shares().values()) < 1e-6:
            raise ValueError(
                "the shares must add up to 1 at most, and leave some for each analysis"
            )
        self.options()
        return self


def read_plan(path: Path) -> StudyPlan:
    """Read a plan's keys, without opening its schema."""
    return parse_plan(path, StudyPlan, read_plan_fields(path))


def read_plan_fields(path: Path) -> dict[str, Any]:
    """Read a plan's TOML, and check its format."""
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise FileError(f"{path} is over {_MOST_BYTES:,} bytes, so it is not a study plan")
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise FileError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise FileError(f"{path} is not UTF-8 text, so it is not a study plan") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise FileError(f"{path} is not valid TOML: {error}") from None
    if "format" not in fields:
        raise FileError(f"{path}: a study plan begins with the line format = {FORMAT}")
    check_format(path, "study plan", fields["format"], FORMAT)
    return fields


def parse_plan(path: Path, model: type[Parsed], fields: Mapping[str, Any]) -> Parsed:
    """Check a plan's keys, and put the first fault into one line."""
    try:
        return _parse(model, fields, "")
    except ValueError as error:
        raise FileError(f"{path}: {error}") from None


def naming_in_plan(schema: Schema, column: str | None, place: str = "in the plan") -> str:
    """Say what to write so that a column tells the patients apart."""
    name = json.dumps(column or "COLUMN", ensure_ascii=False)
    is_listed = any(name_key(each.name) == name_key(column or "") for each in schema.columns)
    listing = ', and that column in the schema with type = "unused"'
    return f"patient-column = {name} {place}{'' if is_listed else listing}"


def _is_plain(name: str) -> bool:
    return all(letter.isalnum() or letter in " _-" for letter in name)


def _parse(model: type[Parsed], fields: Mapping[str, Any], place: str) -> Parsed:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        # A mistyped key also leaves a key missing, but it is the cause.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    raise ValueError(place + _explain(first, _keys(model)))


def _keys(model: type[BaseModel]) -> set[str]:
    return {str(field.alias) for field in model.model_fields.values()}


def _explain(problem: Any, keys: Collection[str]) -> str:
    reason, place = problem["msg"].removeprefix("Value error, "), list(problem["loc"])
    if not place:
        return str(reason)
    if place[0] == "analysis" and len(place) > 2:
        return f"analysis {place[1] + 1}: {_explain({**problem, 'loc': place[2:]}, ())}"
    key = str(place[-1] if problem["type"] in ("extra_forbidden", "missing") else place[0])
    if problem["type"] == "extra_forbidden":
        close = difflib.get_close_matches(key, keys, 1)
        return f"there is no key {key!r}" + (f": did you mean {close[0]!r}?" if close else "")
    if key == "epsilon" and "analysis" in keys:
        return f'epsilon must be a number from 0.001 to 1000, or "{EXACT}"'
    if problem["type"] == "missing":
        return f"the key {key!r} is missing"
    return f"the key {key!r} is wrong: {reason.replace('tuple', 'list').replace('Tuple', 'List')}"
