"""One run's settings: filled in, checked, and carried by Flower's run config."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from flower_secure.setting_checks import require_choice, use_python_numbers
from flower_secure.simulations.app.settings.choices import (
    AUTO,
    COLUMN_SETTINGS,
    IMAGING,
    NO_LEDGER,
    STUDY_KEY,
    SUM_NOISES,
    TABLES,
)
from flower_secure.simulations.app.settings.combinations import check_combinations
from flower_secure.simulations.app.settings.declaration import (
    declaration_of,
    key_of,
)
from flower_secure.simulations.app.settings.declared import Declared
from flower_secure.simulations.scenarios.catalogue import SCENARIOS, Scenario

RunConfig = Mapping[str, bool | int | float | str]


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
        for field in fields(self):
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
