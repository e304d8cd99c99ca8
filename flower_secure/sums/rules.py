"""What a site insists on. It comes from the site's own code, node config and policy only."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

from flower_secure.errors import SettingError
from flower_secure.privacy.ledger import Ledger
from flower_secure.privacy.sum_noise import MODES, UNITS
from flower_secure.protocol.pinning import Pin
from flower_secure.setting_checks import require_choice, require_count

Evaluation = Literal["noised", "exact", "refuse"]
ChangedUpdate = Literal["refuse", "allow"]

MOST_REPLY_SECONDS = 86_400


@dataclass(frozen=True)
class SiteRules:
    """With a ledger, nothing leaves the site unless it is charged or recorded there.

    Attributes
    ----------
    metrics
        The only metrics and analyses that may go into a sum, or None for any.
    allow
        The names of records and message types that may leave in clear.
    evaluate, noise, changed_update, exact, one_row_per_patient
        The `dp-` keys of these names, which docs/explanation/gate.md explains.
    compression
        Whether the site may send part of an update, and hold back the rest.
    reply_seconds
        How long a reply takes if it may have needed the rows, or 0 for as long as the work.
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

    @property
    def hides_time(self) -> bool:
        """Whether the site keeps to itself how long it worked, which follows its rows."""
        return self.ledger is not None or self.reply_seconds > 0

    @classmethod
    def from_node_config(cls, config: Mapping[str, Any]) -> Self:
        """Read the `dp-` keys. An absent one has its strictest value."""
        ledger = Ledger.from_node_config(config)
        require_choice("dp-unit", config.get("dp-unit", UNITS[0]), UNITS)
        colluders = config.get("dp-colluders", 0 if ledger is None else 1)
        require_count("dp-colluders", colluders, least=0)
        evaluate = config.get("dp-evaluate", cls.evaluate)
        require_choice("dp-evaluate", evaluate, get_args(Evaluation))
        changed = config.get("dp-changed-update", cls.changed_update)
        require_choice("dp-changed-update", changed, get_args(ChangedUpdate))
        noise = listed(config.get("dp-noise", "local"))
        if not noise or not set(noise) <= set(MODES):
            allowed = f"one or more of {', '.join(MODES)}, with commas between them"
            raise SettingError("dp-noise", config["dp-noise"], allowed)
        for key in ("dp-evaluate", "dp-changed-update", "dp-noise", "dp-exact"):
            # A rule that nothing would enforce must not pass for one.
            if ledger is None and config.get(key) not in (None, "exact", "allow"):
                raise SettingError(key, config[key], "given together with dp-ledger")
        return cls(
            colluders=colluders,
            trusts_coordinator=flag(config, "dp-trust-coordinator"),
            ledger=ledger,
            evaluate=evaluate,
            noise=noise,
            changed_update=changed,
            exact=listed(config.get("dp-exact", "")),
            one_row_per_patient=flag(config, "dp-one-row-per-patient"),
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
    """Read a node config's list, which is text with commas."""
    return sorted({name.strip() for name in str(value).split(",")} - {""})


def flag(config: Mapping[str, Any], key: str, default: bool = False) -> bool:
    """Read a node config's true or false."""
    if type(value := config.get(key, default)) is not bool:
        raise SettingError(key, value, "true or false")
    return value
