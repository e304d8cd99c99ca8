"""One run's settings: filled in, checked, and carried by Flower's run config."""

import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import Field, asdict, dataclass, field, fields
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from flower_secure.errors import SettingError
from flower_secure.setting_checks import require_choice, use_python_numbers
from flower_secure.training.choices import (
    AGGREGATIONS,
    AUTO,
    COLUMN_SETTINGS,
    IMAGE_HEAD,
    IMAGING,
    LEAST_SAMPLE,
    MODELS,
    NO_LEDGER,
    NOISES,
    SCENARIOS,
    SCHEDULES,
    SCHEMES,
    STUDY_KEY,
    SUM_NOISES,
    TABLES,
    Scenario,
    join_files,
    join_values,
    split_values,
)

if TYPE_CHECKING:
    from pydantic import TypeAdapter

BY_SCENARIO = "the scenario's"

MOST_IMAGE_SIDE, MOST_ROUNDS = 2048, 100_000

RunConfig = Mapping[str, bool | int | float | str]


@dataclass(frozen=True)
class Limits:
    """A type, pydantic's constraints on it, and the same in words for an error."""

    kind: Any
    allowed: str
    gt: float | None = None
    ge: float | None = None
    lt: float | None = None
    le: float | None = None
    min_length: int | None = None
    pattern: str | None = None

    def require(self, key: str, value: object) -> None:
        """Raise SettingError unless the value is within the limits."""
        # Pydantic takes more for a float than a run config can hold, such as a Decimal.
        if not isinstance(value, int | float | str):
            raise SettingError(key, value, self.allowed)
        try:
            _validator(self).validate_python(value, strict=True)
        except ValueError:
            raise SettingError(key, value, self.allowed) from None


@cache
def _validator(limits: Limits) -> "TypeAdapter[Any]":
    import pydantic  # Loading it would about double the time that `--help` takes.

    constraints = {
        name: bound
        for name, bound in vars(limits).items()
        if name not in ("kind", "allowed") and bound is not None
    }
    constrained: Any = Annotated[limits.kind, pydantic.Field(**constraints)]
    return pydantic.TypeAdapter(constrained)


def one_of(choices: Collection[str]) -> Limits:
    return Limits(Literal[tuple(choices)], f"one of {', '.join(choices)}")


def whole(least: int, most: int | None = None, most_means: str = "") -> Limits:
    span = f"of {least} or more" if most is None else f"from {least} to {most}{most_means}"
    return Limits(int, f"a whole number {span}", ge=least, le=most)


POSITIVE = Limits(float, "a finite number above 0", gt=0, lt=float("inf"))
SHARE = Limits(float, "a share, above 0 and at most 1", gt=0, le=1)
WHOLE = Limits(int, "a whole number")
FLAG = Limits(bool, "true or false")
TEXT = Limits(str, "a text that is not empty", min_length=1)
FOLDER = Limits(str, "the path of a folder", min_length=1)


@dataclass(frozen=True)
class Declaration:
    """All about a setting but its name, type and default, which its field has.

    Attributes
    ----------
    limits
        None if they depend on other settings, and so are in `combinations`.
    help, metavar
        The flag's help, and the word that stands for its value there.
    shown
        Words for the default, where its value says nothing.
    of_tables
        Whether only the scenario for tables takes it.
    join
        For a flag that takes several values, what makes one string of them.
    of_deployment
        Whether only a run config takes it, for sites that have their own data.
    """

    limits: Limits | None
    help: str
    metavar: str | None = None
    shown: str | None = None
    of_tables: bool = False
    join: Callable[[Sequence[str]], str | None] | None = None
    of_deployment: bool = False


def setting(default: object, limits: Limits | None, help: str, **more: Any) -> Any:
    """Declare a field of `Settings`. `more` is the rest of its `Declaration`."""
    return field(default=default, metadata={Declaration: Declaration(limits, help, **more)})


def declaration_of(declared: Field[Any]) -> Declaration:
    declaration: Declaration = declared.metadata[Declaration]
    return declaration


def key_of(name: str) -> str:
    """Spell a field's name as the run config and the flags do."""
    return name.replace("_", "-")


_MODEL = Limits(
    str,
    f"{', '.join(MODELS)} or package.module:factory",
    pattern=rf"^({'|'.join(MODELS)}|\w[\w.]*:\w[\w.]*)$",
)
_DELTA = Limits(float, "a number above 0 and below 1", gt=0, lt=1)
_DROPOUT = Limits(float, "a share, from 0 to under 0.5", ge=0, lt=0.5)

_of_tables = partial(setting, of_tables=True)
_column = partial(_of_tables, None, TEXT, metavar="COL")
_deployed_file = partial(
    setting, None, Limits(str, "an absolute path", pattern="^/"), of_deployment=True
)
_by_scenario = partial(setting, shown=BY_SCENARIO)


@dataclass(frozen=True, kw_only=True)
class Declared:
    """The fields of `Settings`, and what follows from them."""

    scenario: str = setting(
        AUTO,
        one_of(SCENARIOS),
        f"The data, the model and the defaults: {', '.join(SCENARIOS)}.",
        shown="nhanes, or what --data holds",
    )
    data: str | None = setting(
        None,
        None,
        "One table or file of images, or one for each hospital.",
        metavar="FILE...",
        join=join_files,
    )
    schema: str | None = _of_tables(
        None, TEXT, "Describes the columns. Without it, one is drafted.", metavar="FILE"
    )
    label: str | None = _column("The column to predict.")
    positive: str | None = _column(
        "The positive labels, or a comparison like '>0'.", metavar="VALUE...", join=join_values
    )
    site_column: str | None = _column("Names each row's site.")
    patient_column: str | None = _column("Tells which rows are one patient's.")
    one_row_per_patient: bool = setting(
        False,
        FLAG,
        "The rows are separate patients, though a column that looks like an id repeats.",
    )
    drop: str | None = _column("Columns to leave out.", metavar="COL...", join=join_values)
    encoding: str | None = _of_tables(
        None, TEXT, "That of the files' text, such as cp1252.", metavar="NAME", shown="UTF-8"
    )
    skew: float | None = _of_tables(
        None,
        POSITIVE,
        "Split one file unevenly, by a Dirichlet: 0.1 is strong, 10 slight.",
        metavar="ALPHA",
    )
    model: str = _of_tables("logistic", _MODEL, f"{_MODEL.allowed}.", metavar="NAME")
    backbone: str | None = setting(
        None,
        TEXT,
        "For images: a pretrained network, such as microsoft/resnet-18.",
        metavar="NAME_OR_FOLDER",
    )
    image_side: int | None = setting(
        None,
        whole(32, MOST_IMAGE_SIDE),
        "Resize each whole image to a square of so many pixels, and crop nothing.",
        metavar="N",
        shown="the backbone's own",
    )
    classes: str | None = setting(
        None,
        TEXT,
        "For images: the classes. Of two, the second is the positive one.",
        metavar="NAME...",
        join=join_values,
    )
    features: str | None = setting(
        None,
        FOLDER,
        "Folder that keeps a backbone's features, which are patients' data, across runs.",
        metavar="DIR",
    )
    public_size: int | None = setting(
        None, whole(1, 10**9), "A public, round figure for the patients of all sites.", metavar="N"
    )
    aggregation: str = _by_scenario(
        AUTO,
        one_of(AGGREGATIONS),
        f"How updates are summed: {', '.join(AGGREGATIONS)} (an unprotected baseline).",
    )
    scheme: str = _by_scenario(
        AUTO, one_of(SCHEMES), f"For Paillier: {', '.join(SCHEMES)} (for large models)."
    )
    noise: str = setting(
        "local",
        one_of(NOISES),
        f"Who adds the noise for differential privacy: {', '.join(NOISES)}.",
    )
    epsilon: float = _by_scenario(
        AUTO, POSITIVE, "ε for the whole run, per patient at one site or per device."
    )
    delta: float = setting(1e-5, _DELTA, "δ for the whole run.")
    schedule: str = setting(
        "constant",
        one_of(SCHEDULES),
        f"The noise over the rounds, for the same ε: {', '.join(SCHEDULES)}.",
    )
    colluders: int = setting(
        AUTO, None, "Sites that may take their shares of distributed noise out again.", shown="1"
    )
    ledger: str | None = setting(
        None,
        FOLDER,
        f"Folder that keeps the sites' ledgers across runs, or {NO_LEDGER!r}.",
        metavar="DIR",
        shown="fresh ledgers",
    )
    ledger_cap: float | None = setting(
        None, None, "ε that all runs on a new ledger may reach.", shown="this run's ε"
    )
    sites: int | None = _by_scenario(None, None, "Number of virtual hospitals or devices.")
    fraction: float = _by_scenario(AUTO, SHARE, "Share of the sites in each round.")
    dropout: float = _by_scenario(
        AUTO, _DROPOUT, "Share of each round's sites that is made to drop out."
    )
    rounds: int | None = _by_scenario(None, whole(1, MOST_ROUNDS), "Rounds of training.")
    seed: int = setting(
        0, whole(0, 2**63 - 1), "Fixes the split and the first weights, never keys or noise."
    )
    min_sites: int | None = setting(
        None,
        None,
        "Fewest sites in a sum that is opened.",
        shown="a majority, and at least colluders + 2",
    )
    threshold: int | None = setting(
        None, None, "Paillier key holders needed to open.", shown="a majority"
    )
    key_bits: int = setting(2048, WHOLE, "Size of the Paillier key.")
    bits: int | None = _by_scenario(None, WHOLE, "Bits for each value that a site sends.")
    keep: float = setting(1.0, SHARE, "Share of each weight matrix that is sent in a round.")
    timeout: float = setting(3600.0, POSITIVE, "Seconds to wait for the sites in one exchange.")
    roster: str | None = _deployed_file("A consortium's roster, for the pinned level of trust.")
    key: str | None = _deployed_file("With a roster, for Paillier: the ceremony's public key.")
    identity: str | None = _deployed_file("The identity that signs the coordinator's audit log.")
    passphrase_file: str | None = _deployed_file("Holds that identity's passphrase or PIN.")
    checkpoint: str | None = _deployed_file("Is written after each round, and resumed from.")
    out: str = setting("out", FOLDER, "Folder for the results.", metavar="DIR")

    @property
    def has_backbone(self) -> bool:
        return self.scenario == IMAGING and self.backbone is not None

    @property
    def preset(self) -> Scenario:
        return IMAGE_HEAD if self.has_backbone else SCENARIOS[self.scenario]

    @property
    def named_files(self) -> tuple[Path, ...]:
        """The paths in `data`, as they were given."""
        return () if self.data is None else tuple(map(Path, self.data.split(os.pathsep)))

    @property
    def files(self) -> tuple[Path, ...]:
        """The paths in `data`, which must mean the same in each process of the run."""
        if not all(path.is_absolute() for path in self.named_files):
            raise SettingError("data", self.data, "absolute paths in a run config")
        return self.named_files

    @property
    def schema_file(self) -> Path | None:
        if self.schema is not None and not Path(self.schema).is_absolute():
            raise SettingError("schema", self.schema, "an absolute path in a run config")
        return None if self.schema is None else Path(self.schema)

    @property
    def shared_files(self) -> tuple[Path, ...]:
        """All that the coordinator and the virtual sites read."""
        return self.files if self.schema_file is None else (*self.files, self.schema_file)

    @property
    def is_deployment(self) -> bool:
        """Whether the sites have data of their own, which the coordinator does not have."""
        return (self.scenario == TABLES or self.has_backbone) and self.data is None

    @property
    def num_sites(self) -> int:
        """`sites`, or one for each of several files, or the scenario's default."""
        files = len(self.named_files)
        return self.sites or (files if files > 1 else self.preset.sites)

    @property
    def cohort_size(self) -> int:
        """The sites that are sampled in a round."""
        return min(self.num_sites, max(LEAST_SAMPLE, round(self.fraction * self.num_sites)))

    @property
    def num_rounds(self) -> int:
        """`rounds`, or the scenario's default for the noise."""
        if self.rounds is not None:
            return self.rounds
        return self.preset.rounds * (self.preset.sum_rounds_factor if self.sums_gradients else 1)

    @property
    def turns(self) -> int:
        """The most rounds that one site is sampled in, which its ε must last for."""
        return -(-self.num_rounds * self.cohort_size // self.num_sites)

    @property
    def uses_ledgers(self) -> bool:
        return self.noise != "off" and self.ledger != NO_LEDGER and not self.is_deployment

    @property
    def sums_gradients(self) -> bool:
        return self.noise in SUM_NOISES and self.preset.unit == "patient"


@dataclass(frozen=True, kw_only=True)
class Settings(Declared):
    """One run of the app. None leaves the choice to the scenario, the federation or the strategy.

    The strategies know the limits of `key_bits`, `bits` and `keep`, and check them when built.
    """

    def __post_init__(self) -> None:
        use_python_numbers(self)
        if self.scenario == AUTO:
            object.__setattr__(self, "scenario", self._scenario_of_data())
        require_choice("scenario", self.scenario, SCENARIOS)
        self._take_scenario_defaults()
        if self.scenario == TABLES:
            self._spell_columns()
        self._check_each()
        check_combinations(self)

    def _scenario_of_data(self) -> str:
        if self.backbone is not None:
            return IMAGING
        if self.data is None and self.schema is None:
            return "nhanes"
        return IMAGING if str(self.data).endswith(".npz") else TABLES

    def _take_scenario_defaults(self) -> None:
        """Fill in what was left open, but with nothing that the other settings rule out."""
        for name in ("aggregation", "epsilon", "fraction", "dropout"):
            if getattr(self, name) == AUTO:
                object.__setattr__(self, name, getattr(self.preset, name))
        if self.scheme == AUTO:
            scheme = self.preset.scheme if self.aggregation == "paillier" else Scenario.scheme
            object.__setattr__(self, "scheme", scheme)
        if self.colluders == AUTO:  # type: ignore[comparison-overlap]  # only until here
            object.__setattr__(self, "colluders", int(self.noise == "distributed"))
        if self.bits is None and self.aggregation != "plain" and self.noise not in SUM_NOISES:
            object.__setattr__(self, "bits", self.preset.bits)
        if self.ledger is None and self.noise != "off" and not self.preset.fresh_ledgers:
            object.__setattr__(self, "ledger", NO_LEDGER)

    def _spell_columns(self) -> None:
        if self.positive is not None:  # A run config may hold a number or a boolean.
            object.__setattr__(self, "positive", str(self.positive))
        for name in COLUMN_SETTINGS:
            if getattr(self, name) == AUTO:
                # The same column, in a spelling that a run config does not take for unset.
                object.__setattr__(self, name, AUTO.upper())

    def _check_each(self) -> None:
        for field in fields(self):  # noqa: F402
            declaration, value = declaration_of(field), getattr(self, field.name)
            unset = value is None and field.default is None
            ignored = declaration.of_tables and self.scenario != TABLES  # Refused if it is set.
            if declaration.limits is not None and not (unset or ignored):
                declaration.limits.require(key_of(field.name), value)

    @classmethod
    def from_run_config(cls, run_config: RunConfig) -> Self:
        """Read Flower's run config, which arrives with no check of its types."""
        known = {key_of(field.name): field for field in fields(cls)}
        values = {}
        for key, value in run_config.items():
            if key == STUDY_KEY:
                require_choice(key, value, (AUTO,))
                continue
            require_choice("setting", key, tuple(known))
            if value != AUTO or known[key].default is not None:
                values[known[key].name] = value
        return cls(**values)  # type: ignore[arg-type]  # __post_init__ checks the types

    def to_run_config(self) -> RunConfig:
        return _as_run_config(asdict(self))


def default_run_config() -> RunConfig:
    """The run config that leaves to the scenario all that it can."""
    defaults = {field.name: field.default for field in fields(Settings)}
    return _as_run_config({**defaults, STUDY_KEY: None})


def names_study(run_config: RunConfig) -> bool:
    """Tell whether the run is of a study's plan, and trains no model."""
    return run_config.get(STUDY_KEY, AUTO) != AUTO


def _as_run_config(values: Mapping[str, Any]) -> RunConfig:
    return {key_of(name): AUTO if value is None else value for name, value in values.items()}


def check_combinations(settings: Declared) -> None:
    """Raise SettingError for the first that is broken. Each setting's own limits hold already."""
    _check_noise(settings)
    _check_data(settings)
    _check_classes(settings)
    if settings.is_deployment:
        _check_deployment(settings)
    elif settings.scenario == TABLES and settings.schema is None and settings.label is None:
        raise SettingError("label", None, "the column to predict, unless a schema names it")
    _check_cohort(settings)
    _check_ledger_cap(settings)
    _refuse_ignored_settings(settings)


def _check_noise(settings: Declared) -> None:
    # Noise for whole sites is the mod's to add, in every mode.
    unaided = ("local", "off") if settings.preset.unit == "patient" else ("off",)
    if settings.aggregation == "plain" and settings.noise not in unaided:
        allowed = f"{' or '.join(unaided)} with plain aggregation in scenario {settings.scenario}"
        raise SettingError("noise", settings.noise, allowed)


def _check_data(settings: Declared) -> None:
    if settings.data is None:
        return
    if not settings.preset.takes_files:
        takers = " or ".join(name for name, each in SCENARIOS.items() if each.takes_files)
        raise SettingError("data", settings.data, f"left unset, unless the scenario is {takers}")
    most = settings.preset.most_sites
    if not (isinstance(settings.data, str) and settings.data and len(settings.named_files) <= most):
        raise SettingError("data", settings.data, f"from 1 to {most} files")
    files = settings.named_files
    if any(path.suffix.lower() == ".sql" for path in files):
        raise SettingError(
            "data", settings.data, "no query, which each virtual site would run anew"
        )
    # Only a table can say which site a row is from.
    is_one_site_each = len(files) > 1 and all(path.suffix == ".npz" for path in files)
    if is_one_site_each and settings.sites not in (None, len(files)):
        raise SettingError("sites", settings.sites, f"the number of files, {len(files)}")


def _check_classes(settings: Declared) -> None:
    names = [name.casefold() for name in split_values(settings.classes)]
    if settings.classes is not None and not 2 <= len(set(names)) == len(names):
        raise SettingError("classes", settings.classes, "two or more different names")


def _check_deployment(settings: Declared) -> None:
    when = f"where the sites have their own {'images' if settings.has_backbone else 'tables'}"
    if settings.has_backbone and settings.classes is None:
        raise SettingError("data", None, f"your images, or else classes must be set {when}")
    if settings.scenario == TABLES and settings.schema is None:
        raise SettingError("data", None, f"your tables, or else schema must be set {when}")
    if settings.aggregation == "plain":
        raise SettingError("aggregation", "plain", f"paillier or secret-share {when}")
    if settings.noise == "off":
        raise SettingError("noise", "off", f"local, distributed or central {when}")


def _check_cohort(settings: Declared) -> None:
    if settings.sites is not None:
        whole(2, settings.preset.most_sites).require("sites", settings.sites)
    # Both go by the round's number, and take every site to be in every round.
    if settings.fraction < 1 and (settings.sums_gradients or settings.schedule != "constant"):
        when = (
            f"{settings.noise} noise"
            if settings.sums_gradients
            else f"a {settings.schedule} schedule"
        )
        raise SettingError("fraction", settings.fraction, f"1 with {when}")
    cohort = settings.sites and settings.cohort_size
    means = " (the number of sites)" if cohort == settings.sites else " (the sites in a round)"
    for name, count in (("min-sites", settings.min_sites), ("threshold", settings.threshold)):
        if count is not None:
            whole(2, cohort, means).require(name, count)
    least_sites = settings.min_sites or cohort
    fewer = f" (one less than {'min-sites' if settings.min_sites else 'the sites in a round'})"
    whole(0, least_sites - 1 if least_sites else None, fewer).require(
        "colluders", settings.colluders
    )


def _check_ledger_cap(settings: Declared) -> None:
    if settings.ledger_cap is not None:
        allowed = f"a finite number, no less than the run's epsilon of {settings.epsilon:g}"
        limits = Limits(float, allowed, ge=settings.epsilon, lt=math.inf)
        limits.require("ledger-cap", settings.ledger_cap)


def _refuse_ignored_settings(settings: Declared) -> None:
    aggregation, noise = f"with {settings.aggregation} aggregation", f"with noise {settings.noise}"
    unset = {field.name: field.default for field in fields(settings)}
    unset |= {"scheme": Scenario.scheme, "colluders": 0}
    of_tables = [field.name for field in fields(settings) if declaration_of(field).of_tables]
    deployed = [field.name for field in fields(settings) if declaration_of(field).of_deployment]
    for ignored, when, names in (
        (not settings.is_deployment, "where the sites are simulated", deployed),
        (settings.scenario != TABLES, f"in scenario {settings.scenario}", of_tables),
        (settings.scenario != IMAGING, f"in scenario {settings.scenario}", ("backbone", "classes")),
        (not settings.has_backbone, "without a backbone", ("image_side", "features")),
        (
            not (settings.data or settings.is_deployment),
            "with built-in data",
            ("public_size", "classes", "one_row_per_patient"),
        ),
        (settings.is_deployment, "without data", ("skew", "ledger", "ledger_cap", "features")),
        (settings.is_deployment, "where each site declares it itself", ("one_row_per_patient",)),
        (
            settings.aggregation != "paillier",
            aggregation,
            ("threshold", "key_bits", "scheme", "key"),
        ),
        (settings.aggregation == "plain", aggregation, ("min_sites", "bits", "keep")),
        (settings.noise != "distributed", noise, ("colluders",)),
        (settings.noise == "off", noise, ("schedule", "ledger", "ledger_cap")),
        (settings.ledger == NO_LEDGER, "where no ledger is kept", ("ledger_cap",)),
    ):
        for name in names:
            if ignored and (value := getattr(settings, name)) != unset[name]:
                raise SettingError(key_of(name), value, f"left unset {when}")
