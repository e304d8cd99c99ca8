"""What a site insists on, and the one parser of it.

Rules come from the site's own code, node config and policy only. A rule has the same key in the
last two, but for the node config's prefix, `secure-` or `dp-`. docs/explanation/gate.md explains
the `dp-` keys.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from flower_secure.errors import SettingError
from flower_secure.files.parsing import explain
from flower_secure.privacy.ledger import Ledger
from flower_secure.privacy.sum_noise import MODES, Mode, Unit
from flower_secure.protocol.pinning import Pin
from flower_secure.setting_checks import LEAST_DELTA, as_python

Evaluation = Literal["noised", "exact", "refuse"]
ChangedUpdate = Literal["refuse", "allow"]
MOST_REPLY_SECONDS = 86_400

_LINE = r"^[^\x00-\x1f]*[^\s\x00-\x1f][^\x00-\x1f]*$"
Line = Annotated[str, Field(pattern=_LINE, description="a line of text")]
ReplySeconds = Annotated[
    float,
    Field(ge=0, le=MOST_REPLY_SECONDS, description=f"a number from 0 to {MOST_REPLY_SECONDS}"),
]


class RuleKeys(BaseModel):
    """Rules as they are written: a table of the policy, or the node config's keys of one prefix."""

    model_config = ConfigDict(
        frozen=True,
        strict=True,
        extra="forbid",
        allow_inf_nan=False,
        hide_input_in_errors=True,
        defer_build=True,
        alias_generator=lambda name: name.replace("_", "-"),
    )
    prefix: ClassVar[str]

    @classmethod
    def node_keys(cls) -> list[str]:
        """List the keys as a node config spells them."""
        return [f"{cls.prefix}{field.alias}" for field in cls.model_fields.values()]

    @classmethod
    def from_node_config(cls, config: Mapping[str, Any]) -> Self:
        """Read those that are set, or raise SettingError. Any other key is the app's own."""
        given = {}
        for key, field in zip(cls.node_keys(), cls.model_fields.values(), strict=True):
            if key in config:
                read = listed if get_origin(field.annotation) is list else as_python
                given[str(field.alias)] = read(config[key])
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            fault = explain(error, cls, given, cls.prefix)
            raise SettingError(f"the node config: {fault}") from None


class SecureKeys(RuleKeys):
    """The rules for any secure sum, which stand at the top of a policy."""

    prefix = "secure-"

    min_sites: Annotated[int, Field(ge=2, description="a whole number of 2 or more")] | None = None
    compression: bool = True
    allow: list[Line] = Field(default_factory=list)
    reply_seconds: ReplySeconds | None = None


class NoiseKeys(RuleKeys):
    """The rules for noise, and for what may leave without it."""

    prefix = "dp-"

    unit: Unit = "patient"
    colluders: Annotated[int, Field(ge=0, description="a whole number of 0 or more")] | None = None
    trust_coordinator: bool = False
    evaluate: Evaluation = Field("noised", description="one of noised, exact, refuse")
    noise: list[Mode] = Field(
        ["local"],
        min_length=1,
        description=f"one or more of {', '.join(MODES)}, as a list or in a node config with commas",
    )
    changed_update: ChangedUpdate = "refuse"
    one_row_per_patient: bool = False
    exact: list[Line] = Field(default_factory=list)


class DPTable(NoiseKeys):
    """The policy's `[dp]` table: a site's ledger, and its rules on noise."""

    ledger: Line = Field(description="the path of the site's ledger")
    dataset: str = Field(pattern=r"\S", description="a name for the site's data set")
    epsilon_cap: float = Field(gt=0, description="a finite number above 0")
    delta: float = Field(
        1e-5, ge=LEAST_DELTA, lt=1, description=f"at least {LEAST_DELTA} and below 1"
    )


@dataclass(frozen=True)
class SiteRules:
    """What a site demands before it adds to a sum.

    With a ledger, nothing leaves the site unless it is charged or recorded there.

    Attributes
    ----------
    metrics
        The only metrics and analyses that may go into a sum, or None for any.
    allow
        The names of records and message types that may leave in clear.
    evaluate, noise, changed_update, exact, one_row_per_patient
        The `dp-` keys of these names.
    compression
        Whether the site may send part of an update, and hold back the rest.
    reply_seconds
        How long a reply takes if it may have needed the rows, or 0 for as long as the work.
    exact_app
        Whether an app's own updates and answers may enter sums. Only an approval sets it.
    max_weights
        The limits on a weight that an approval showed, or None for any one limit a run.
    """

    min_sites: int = 2
    colluders: int = 0
    trusts_coordinator: bool = False
    ledger: Ledger | None = None
    pin: Pin | None = None
    metrics: Collection[str] | None = None
    allow: Collection[str] = ()
    evaluate: Evaluation = "noised"
    noise: Collection[str] = ("local",)
    changed_update: ChangedUpdate = "refuse"
    exact: Collection[str] = ()
    one_row_per_patient: bool = False
    compression: bool = True
    reply_seconds: float = 0.0
    exact_app: bool = False
    max_weights: Collection[float] | None = None

    @property
    def needs_noise(self) -> bool:
        """Whether only what `release` made may enter a sum of training."""
        return self.ledger is not None and not self.exact_app

    @property
    def hides_time(self) -> bool:
        """Whether the site keeps to itself how long it worked, which follows its rows."""
        return self.ledger is not None or self.reply_seconds > 0

    @classmethod
    def from_node_config(cls, config: Mapping[str, Any]) -> Self:
        """Read the `secure-` and `dp-` keys. With a ledger, an absent one is at its strictest."""
        secure, ledger = SecureKeys.from_node_config(config), None
        # A cap whose ledger key is misspelt must not pass for no cap.
        if "dp-ledger" in config or "dp-epsilon-cap" in config:
            dp: NoiseKeys = (table := DPTable.from_node_config(config))
            terms = table.dataset, table.epsilon_cap, table.delta, table.unit
            ledger = Ledger(Path(table.ledger), *terms)
        else:
            dp = NoiseKeys.from_node_config(config)
            for key in ("dp-evaluate", "dp-changed-update", "dp-noise", "dp-exact"):
                # A rule that nothing would enforce must not pass for one.
                if config.get(key) not in (None, "exact", "allow"):
                    raise SettingError(key, config[key], "given together with dp-ledger")
        return cls(
            min_sites=secure.min_sites or cls.min_sites,
            colluders=int(ledger is not None) if dp.colluders is None else dp.colluders,
            trusts_coordinator=dp.trust_coordinator,
            ledger=ledger,
            allow=tuple(secure.allow),
            evaluate=dp.evaluate,
            noise=dp.noise,
            changed_update=dp.changed_update,
            exact=dp.exact,
            one_row_per_patient=dp.one_row_per_patient,
            compression=secure.compression,
            reply_seconds=secure.reply_seconds or 0.0,
        )

    def dp_keys(self) -> dict[str, Any]:
        """Write the rules of a site with a ledger as a node config."""
        if (ledger := self.ledger) is None:
            return {}
        return {
            "dp-ledger": str(ledger.path),
            "dp-dataset": ledger.dataset,
            "dp-epsilon-cap": ledger.cap,
            "dp-delta": ledger.delta,
            "dp-unit": ledger.unit,
            "dp-colluders": self.colluders,
            "dp-trust-coordinator": self.trusts_coordinator,
            "dp-evaluate": self.evaluate,
            "dp-noise": ",".join(sorted(self.noise)),
            "dp-changed-update": self.changed_update,
            "dp-exact": ",".join(sorted(self.exact)),
            "dp-one-row-per-patient": self.one_row_per_patient,
        }


def listed(value: object) -> list[str]:
    """Read a node config's list, which is text with commas, or a policy's."""
    text = ",".join(value) if isinstance(value, list) else str(value)
    return sorted({name.strip() for name in text.split(",")} - {""})
