"""A study's plan file."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    model_validator,
)
from pydantic_core import to_json

from flower_secure.analyses.analysis import StudyOptions
from flower_secure.analyses.cohort import CohortOptions
from flower_secure.analyses.conditions import Values
from flower_secure.analyses.derive import Rules
from flower_secure.analyses.registry import COHORT, VALIDATION, study_kinds
from flower_secure.analyses.validation import model_content
from flower_secure.errors import FileError
from flower_secure.files import check_format
from flower_secure.files.parsing import explain, parse, read_toml
from flower_secure.protocol.messages import MAX_SITES
from flower_secure.sums.bounded.inquiry import Protection
from flower_secure.sums.bounded.layout import MOST_PATIENTS
from flower_secure.tables.cells import name_key
from flower_secure.tables.dates import check_layout
from flower_secure.tables.limits import VIRTUAL_SITES
from flower_secure.tables.schema import Label, Schema

FORMAT = 1
EXACT = "exact"
MOST_ANALYSES = 100
# Each analysis gets a copy of them.
MOST_INCLUDED_VALUES = 10_000
# The study sets these for every analysis.
_NO_KEYS = ("min-cell", "outcomes")

# The keys that release 0.1.0 hashed even where a plan left them out, with its defaults, in its
# order. Approvals go by those hashes, so this never changes, whatever the defaults become.
_RELEASED_PLAN = json.loads("""{
    "format": null, "title": "Untitled study", "site_column": null, "patient_column": null,
    "sites": null, "epsilon": null, "delta": 1e-5, "noise": "distributed", "colluders": 1,
    "aggregation": "secret-share", "min_cell": 10, "encoding": null, "date_format": null,
    "include": {}, "analysis": null
}""")
_RELEASED_ANALYSIS = {"name": None, "kind": None, "share": None}
_RELEASED_KINDS = json.loads("""{
    "describe": {"columns": [], "by": null, "reference": null},
    "regression": {"family": "logistic", "outcome": null, "positive": [], "covariates": null,
        "reference": {}, "exposure": null, "site-effects": false, "robust": false},
    "survival": {"time": null, "event": null, "positive": [], "horizon": null, "by": null,
        "covariates": [], "reference": {}, "strata": "none"},
    "prediction": {"outcome": null, "positive": [], "covariates": null, "held-out": 0.25,
        "curves": false}
}""")

SchemaFile = Annotated[
    str | None,
    Field(alias="schema", pattern=r"^[^\x00-\x1f]+$", description="a path, with / between folders"),
]
Members = Annotated[
    tuple[str, ...], Field(min_length=1, max_length=MAX_SITES, description="a list of hospitals")
]
_Epsilon = Annotated[
    Annotated[float, Field(ge=1e-3, le=1e3, strict=True)] | Literal["exact"],
    Field(description=f'a number from 0.001 to 1000, or "{EXACT}"'),
]


class PlannedAnalysis(BaseModel):
    """An `[[analysis]]` table. Its other keys are those of its kind."""

    model_config = ConfigDict(frozen=True, extra="allow", title="analysis")
    __pydantic_extra__: dict[str, JsonValue]

    name: str
    kind: str
    title: Label = ""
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
    schema_file: SchemaFile = None
    site_column: str | None = None
    patient_column: str | None = None
    sites: Annotated[int, Field(ge=2, le=VIRTUAL_SITES, strict=True)] | None = None
    members: Members = ()
    epsilon: _Epsilon
    delta: Annotated[float, Field(ge=1e-12, lt=1, strict=True)] = 1e-5
    noise: Literal["distributed", "local"] = "distributed"
    colluders: Annotated[int, Field(ge=0, le=MAX_SITES, strict=True)] = 1
    aggregation: Literal["secret-share", "paillier"] = "secret-share"
    min_cell: Annotated[int, Field(ge=1, le=MOST_PATIENTS, strict=True)] = 10
    encoding: str | None = None
    date_format: Annotated[str, AfterValidator(check_layout)] | None = None
    include: dict[str, Annotated[Values, Field(min_length=1)]] = Field(default_factory=dict)
    derive: Rules = Field(default_factory=dict)
    labels: dict[str, Label] = Field(default_factory=dict)
    units: dict[str, Label] = Field(default_factory=dict)
    models: Annotated[dict[str, str], Field(repr=False)] = Field(default_factory=dict)
    """The files that validations name, in Base64. `read_plan` adds them, for the hash to cover."""
    analysis: Annotated[tuple[PlannedAnalysis, ...], Field(min_length=1, max_length=MOST_ANALYSES)]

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
        keys = self.model_dump(mode="json", exclude={"schema_file"}, exclude_unset=True)
        keys["analysis"] = [_RELEASED_ANALYSIS | each for each in keys["analysis"]]
        return hashlib.sha256(to_json(_RELEASED_PLAN | keys)).digest()

    def files(self, path: Path) -> list[Path]:
        """List the plan's own file, which is `path`, and those that it names."""
        return [path, *(path.parent / name for name in (self.schema_file, *self.models) if name)]

    def options(self) -> dict[str, StudyOptions]:
        """Check each analysis's own keys. The count of exclusions comes first, if there is one."""
        options: dict[str, StudyOptions] = {}
        if self.include:
            options[COHORT] = CohortOptions(include=self.include)
        kinds = study_kinds()
        above = {*_NO_KEYS, *(field.alias for field in StudyPlan.model_fields.values())}
        above.remove("include")
        for planned in self.analysis:
            place, keys = f"analysis {planned.name!r}", planned.model_extra or {}
            if planned.kind not in kinds:
                raise ValueError(f"{place}: its kind must be one of {', '.join(kinds)}")
            if odd := [key for key in keys if key in above]:
                raise ValueError(
                    f"{place}: the key {odd[0]!r} belongs above the first [[analysis]]"
                )
            model = kinds[planned.kind].options_type
            if planned.kind == VALIDATION:
                keys = keys | {"content": self.models.get(str(keys.get("model")), "")}
            try:
                options[planned.name] = model.model_validate(keys)
            except ValidationError as error:
                raise ValueError(f"{place}: {explain(error, model, keys)}") from None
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
        listed = [values for each in self.options().values() for values in each.include.values()]
        if sum(map(len, listed)) > MOST_INCLUDED_VALUES:
            raise ValueError(f"include may list at most {MOST_INCLUDED_VALUES:,} values in all")
        return self


def hashed_keys(kind: str, options: StudyOptions) -> dict[str, Any]:
    """Give an analysis's keys as they are hashed. A key that 0.1.0 lacked counts only if set."""
    given = options.model_dump(mode="json", by_alias=True, exclude_unset=True)
    return {**_RELEASED_KINDS.get(kind, {}), **given}


def read_plan(path: Path) -> StudyPlan:
    """Read a plan's keys and the models that it names, without opening its schema."""
    fields = read_plan_fields(path)
    return parse(StudyPlan, fields | _models(fields, path), path)


def standalone_text(path: Path, plan: StudyPlan) -> str:
    """Give the text of a plan's file with its models in it, as an approval keeps it."""
    text = path.read_text(encoding="utf-8-sig")
    if plan.models and "models" not in read_toml(path, text=text):
        text += "\n" + tomli_w.dumps({"models": plan.models})
        read_toml(path, text=text)  # It may have outgrown the limit.
    return text


def _models(fields: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Read the models of a plan that does not hold them. Its keys are not checked yet."""
    if "models" in fields or not isinstance(listed := fields.get("analysis"), list):
        return {}
    tables = [each for each in listed[:MOST_ANALYSES] if isinstance(each, dict)]
    names = [each.get("model") for each in tables if each.get("kind") == VALIDATION]
    models = {name: model_content(path.parent / name) for name in names if isinstance(name, str)}
    return {"models": models} if models else {}


def read_plan_fields(path: Path) -> dict[str, Any]:
    """Read a plan's TOML, and check its format."""
    fields = read_toml(path)
    if "format" not in fields:
        raise FileError(f"{path}: a study plan begins with the line format = {FORMAT}")
    check_format(path, "study plan", fields["format"], FORMAT)
    return fields


def naming_in_plan(schema: Schema, column: str | None, place: str = "in the plan") -> str:
    """Say what to write so that a column tells the patients apart."""
    name = json.dumps(column or "COLUMN", ensure_ascii=False)
    is_listed = any(name_key(each.name) == name_key(column or "") for each in schema.columns)
    listing = ', and that column in the schema with type = "unused"'
    return f"patient-column = {name} {place}{'' if is_listed else listing}"


def _is_plain(name: str) -> bool:
    return all(letter.isalnum() or letter in " _-" for letter in name)
