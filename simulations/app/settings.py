"""The app's settings, checked in one place for the command line and for the run config."""

import csv
import io
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

from flower_secure.errors import SettingError
from flower_secure.setting_checks import require_choice
from flower_secure.simulations.scenarios.catalogue import SCENARIOS, Scenario

RunConfig = Mapping[str, bool | int | float | str]

AGGREGATIONS = ("paillier", "secret-share", "plain")
SCHEMES = ("packed", "lattice")
NOISES = ("local", "distributed", "central", "off")
SCHEDULES = ("constant", "rising", "falling")
TABLES = "tables"
MODELS = ("logistic", "mlp")
# These say which column is which. `positive` and `drop` hold several values, as a line of CSV.
COLUMN_SETTINGS = ("label", "positive", "site_column", "patient_column", "drop")
# The secure sum carries these two. For patients, a round of them is one step, not several.
SUM_NOISES = ("distributed", "central")
SUM_NOISE_ROUNDS_FACTOR = 5
# A sum of two shows each the other's update.
LEAST_SAMPLE = 3
# A run config cannot hold None.
AUTO = "auto"
NO_LEDGER = "none"
# Tells deployed sites how many they are, which a run config may leave open.
SITES_KEY = "sites"
# Stands in a field until the scenario's default replaces it.
_BY_SCENARIO: Any = AUTO


@dataclass(frozen=True, kw_only=True)
class Settings:
    """One run of the app. None leaves the choice to the scenario, the federation or the strategy.

    The strategies know the limits of `key_bits`, `bits` and `keep`, and check them when built.
    """

    scenario: str = AUTO
    data: str | None = None
    schema: str | None = None
    label: str | None = None
    positive: str | None = None
    site_column: str | None = None
    patient_column: str | None = None
    drop: str | None = None
    skew: float | None = None
    model: str = "logistic"
    public_size: int | None = None
    aggregation: str = _BY_SCENARIO
    scheme: str = _BY_SCENARIO
    noise: str = "local"
    epsilon: float = _BY_SCENARIO
    delta: float = 1e-5
    schedule: str = "constant"
    colluders: int = 0
    ledger: str | None = None
    ledger_cap: float | None = None
    sites: int | None = None
    fraction: float = _BY_SCENARIO
    dropout: float = _BY_SCENARIO
    rounds: int | None = None
    seed: int = 0
    min_sites: int | None = None
    threshold: int | None = None
    key_bits: int = 2048
    bits: int | None = None
    keep: float = 1.0
    out: str = "out"

    def __post_init__(self) -> None:
        if self.scenario == AUTO:
            object.__setattr__(self, "scenario", self._scenario_of_data())
        require_choice("scenario", self.scenario, tuple(SCENARIOS))
        self._take_scenario_defaults()
        require_choice("aggregation", self.aggregation, AGGREGATIONS)
        require_choice("scheme", self.scheme, SCHEMES)
        self._check_noise()
        _require_whole("rounds", self.num_rounds, 1)
        _require_whole("seed", self.seed, 0, 2**63 - 1)
        _require_path("out", self.out)
        for name, size in (("key-bits", self.key_bits), ("bits", self.bits)):
            if size is not None and type(size) is not int:
                raise SettingError(name, size, "a whole number")
        _require_share("keep", self.keep)
        self._check_data()
        if self.scenario == TABLES:
            self._check_tables()
        self._check_cohort()
        self._check_ledger()
        self._refuse_ignored_settings()

    @property
    def preset(self) -> Scenario:
        return SCENARIOS[self.scenario]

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
        """Whether the sites have tables of their own, which the coordinator does not have."""
        return self.scenario == TABLES and self.data is None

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
        return self.preset.rounds * (SUM_NOISE_ROUNDS_FACTOR if self._sums_gradients else 1)

    @property
    def turns(self) -> int:
        """The most rounds that one site is sampled in, which its ε must last for."""
        return -(-self.num_rounds * self.cohort_size // self.num_sites)

    @property
    def uses_ledgers(self) -> bool:
        return self.noise != "off" and self.ledger != NO_LEDGER and not self.is_deployment

    @property
    def _sums_gradients(self) -> bool:
        return self.noise in SUM_NOISES and self.preset.unit == "patient"

    def _scenario_of_data(self) -> str:
        if self.data is None and self.schema is None:
            return "nhanes"
        return "imaging" if str(self.data).endswith(".npz") else TABLES

    def _take_scenario_defaults(self) -> None:
        """Fill in what was left open, but with nothing that the other settings rule out."""
        for name in ("aggregation", "epsilon", "fraction", "dropout"):
            if getattr(self, name) == AUTO:
                object.__setattr__(self, name, getattr(self.preset, name))
        if self.scheme == AUTO:
            scheme = self.preset.scheme if self.aggregation == "paillier" else Scenario.scheme
            object.__setattr__(self, "scheme", scheme)
        if self.bits is None and self.aggregation != "plain" and self.noise not in SUM_NOISES:
            object.__setattr__(self, "bits", self.preset.bits)
        if self.ledger is None and self.noise != "off" and not self.preset.fresh_ledgers:
            object.__setattr__(self, "ledger", NO_LEDGER)

    def _check_noise(self) -> None:
        require_choice("noise", self.noise, NOISES)
        # Noise for whole sites is the mod's to add, in every mode.
        unaided = ("local", "off") if self.preset.unit == "patient" else ("off",)
        if self.aggregation == "plain" and self.noise not in unaided:
            allowed = f"{' or '.join(unaided)} with plain aggregation in scenario {self.scenario}"
            raise SettingError("noise", self.noise, allowed)
        require_choice("schedule", self.schedule, SCHEDULES)
        _require_between("epsilon", self.epsilon, math.inf, "a finite number above 0")
        _require_between("delta", self.delta, 1, "a number above 0 and below 1")

    def _check_data(self) -> None:
        if self.data is None:
            return
        if not self.preset.takes_files:
            takers = " or ".join(name for name, each in SCENARIOS.items() if each.takes_files)
            raise SettingError("data", self.data, f"left unset, unless the scenario is {takers}")
        # One table may hold several sites.
        least, most = 1 if self.scenario == TABLES else 2, self.preset.most_sites
        if not (isinstance(self.data, str) and least <= len(self.named_files) <= most):
            raise SettingError("data", self.data, f"from {least} to {most} files")
        if self.scenario != TABLES and self.sites not in (None, len(self.named_files)):
            raise SettingError("sites", self.sites, f"the number of files, {len(self.named_files)}")

    def _check_tables(self) -> None:
        if self.positive is not None:  # A run config may hold a number or a boolean.
            object.__setattr__(self, "positive", str(self.positive))
        for name in ("schema", *COLUMN_SETTINGS):
            if (value := getattr(self, name)) is not None and not (type(value) is str and value):
                raise SettingError(name.replace("_", "-"), value, "a text that is not empty")
            if value == AUTO and name != "schema":
                # The same column, in a spelling that a run config does not take for unset.
                object.__setattr__(self, name, AUTO.upper())
        if self.model not in MODELS and not re.fullmatch(r"\w[\w.]*:\w[\w.]*", str(self.model)):
            raise SettingError("model", self.model, "logistic, mlp or package.module:factory")
        if self.skew is not None:
            _require_between("skew", self.skew, math.inf, "a finite number above 0")
        if self.public_size is not None:
            _require_whole("public-size", self.public_size, 1, 10**9)
        if self.is_deployment:
            self._check_deployment()
        elif self.schema is None and self.label is None:
            raise SettingError("label", None, "the column to predict, unless a schema names it")

    def _check_deployment(self) -> None:
        when = "where the sites have their own tables"
        if self.schema is None:
            raise SettingError("data", None, f"your tables, or else schema must be set {when}")
        if self.aggregation == "plain":
            raise SettingError("aggregation", "plain", f"paillier or secret-share {when}")
        if self.noise == "off":
            raise SettingError("noise", "off", f"local, distributed or central {when}")
        if self.noise in SUM_NOISES and self.public_size is None:
            allowed = f"about how many patients all sites have, for {self.noise} noise {when}"
            raise SettingError("public-size", None, allowed)

    def _check_cohort(self) -> None:
        if self.sites is not None:
            _require_whole("sites", self.sites, 2, self.preset.most_sites)
        _require_share("fraction", self.fraction)
        # Both go by the round's number, and take every site to be in every round.
        if self.fraction < 1 and (self._sums_gradients or self.schedule != "constant"):
            when = f"{self.noise} noise" if self._sums_gradients else f"a {self.schedule} schedule"
            raise SettingError("fraction", self.fraction, f"1 with {when}")
        if type(self.dropout) not in (int, float) or not 0 <= self.dropout < 0.5:
            raise SettingError("dropout", self.dropout, "a share, from 0 to under 0.5")
        cohort = self.sites and self.cohort_size
        means = " (the number of sites)" if cohort == self.sites else " (the sites in a round)"
        for name, count in (("min-sites", self.min_sites), ("threshold", self.threshold)):
            if count is not None:
                _require_whole(name, count, 2, cohort, means)
        least_sites = self.min_sites or (cohort and cohort // 2 + 1)
        most = least_sites - 1 if least_sites else None
        _require_whole("colluders", self.colluders, 0, most, " (one less than min-sites)")

    def _check_ledger(self) -> None:
        if self.ledger is not None:
            _require_path("ledger", self.ledger)
        if self.ledger_cap is not None:
            allowed = f"a finite number, no less than the run's epsilon of {self.epsilon:g}"
            _require_between("ledger-cap", self.ledger_cap, math.inf, allowed)
            if self.ledger_cap < self.epsilon:
                raise SettingError("ledger-cap", self.ledger_cap, allowed)

    def _refuse_ignored_settings(self) -> None:
        aggregation, noise = f"with {self.aggregation} aggregation", f"with noise {self.noise}"
        unset = {field.name: field.default for field in fields(self)} | {"scheme": Scenario.scheme}
        of_tables = ("schema", *COLUMN_SETTINGS, "skew", "model", "public_size")
        for ignored, when, names in (
            (self.scenario != TABLES, f"in scenario {self.scenario}", of_tables),
            (self.is_deployment, "without data", ("skew", "ledger", "ledger_cap")),
            (self.aggregation != "paillier", aggregation, ("threshold", "key_bits", "scheme")),
            (self.aggregation == "plain", aggregation, ("min_sites", "bits", "keep")),
            (self.noise != "distributed", noise, ("colluders",)),
            (self.noise == "off", noise, ("schedule", "ledger", "ledger_cap")),
            (self.ledger == NO_LEDGER, "where no ledger is kept", ("ledger_cap",)),
        ):
            for name in names:
                if ignored and (value := getattr(self, name)) != unset[name]:
                    raise SettingError(name.replace("_", "-"), value, f"left unset {when}")

    @classmethod
    def from_run_config(cls, run_config: RunConfig) -> Self:
        """Read Flower's run config, which arrives with no check of its types."""
        known = {field.name.replace("_", "-"): field for field in fields(cls)}
        values = {}
        for key, value in run_config.items():
            require_choice("setting", key, tuple(known))
            if value != AUTO or known[key].default is not None:
                values[known[key].name] = value
        return cls(**values)  # type: ignore[arg-type]  # __post_init__ checks the types

    def to_run_config(self) -> RunConfig:
        return _as_run_config(asdict(self))


def default_run_config() -> RunConfig:
    """The run config that leaves to the scenario all that it can."""
    return _as_run_config({field.name: field.default for field in fields(Settings)})


def join_files(paths: Sequence[str]) -> str:
    """Write paths as the one string that a run config can hold."""
    for path in paths:
        if os.pathsep in path:
            raise SettingError("data", path, f"a path without {os.pathsep!r}")
    return os.pathsep.join(paths)


def join_values(values: Sequence[str] | None) -> str | None:
    """Write names as the one string that a run config can hold."""
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(values or ())
    return line.getvalue() or None


def split_values(line: str | None) -> list[str]:
    rows = csv.reader((line or "").splitlines(), skipinitialspace=True)
    return [value for row in rows for value in row]


def _as_run_config(values: Mapping[str, Any]) -> RunConfig:
    return {
        name.replace("_", "-"): AUTO if value is None else value for name, value in values.items()
    }


def _require_path(name: str, value: object) -> None:
    if not isinstance(value, str) or not value:
        raise SettingError(name, value, "the path of a folder")


def _require_between(name: str, value: object, limit: float, allowed: str) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < limit:
        raise SettingError(name, value, allowed)


def _require_share(name: str, value: object) -> None:
    _require_between(name, value, math.nextafter(1, 2), "a share, above 0 and at most 1")


def _require_whole(
    name: str, value: object, least: int, most: int | None = None, most_means: str = ""
) -> None:
    if type(value) is not int or value < least or (most is not None and value > most):
        span = f"of {least} or more" if most is None else f"from {least} to {most}{most_means}"
        raise SettingError(name, value, f"a whole number {span}")
