"""What a site insists on. It comes from the site's own code, node config and policy only."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

from flower_secure.errors import SettingError
from flower_secure.privacy.terms import MODES, UNITS
from flower_secure.protocol.pinning import Pin
from flower_secure.setting_checks import require_choice, require_count

if TYPE_CHECKING:
    from flower_secure.privacy.ledger import Ledger

Evaluation = Literal["noised", "exact", "refuse"]
ChangedUpdate = Literal["refuse", "allow"]

# The keys that only a site with a ledger reads. Elsewhere they may be an app's own.
GATE_KEYS = ("dp-evaluate", "dp-noise", "dp-changed-update", "dp-exact")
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
    evaluate, noise, changed_update
        The `dp-` keys of these names, or None where the site has not said.
    exact
        The analyses that may be answered without noise.
    compression
        Whether the site may send part of an update, and hold back the rest.
    reply_seconds
        How long a reply takes if it may have needed the rows, or 0 for as long as the work.
    """

    min_sites: int = 2
    colluders: int = 0
    trusts_coordinator: bool = False
    ledger: "Ledger | None" = None
    pin: Pin | None = None
    metrics: Collection[str] | None = None
    allow: Collection[str] = ()
    evaluate: Evaluation | None = None
    noise: Collection[str] | None = None
    changed_update: ChangedUpdate | None = None
    exact: Collection[str] = ()
    compression: bool = True
    reply_seconds: float = 0.0

    @property
    def hides_time(self) -> bool:
        """Whether the site keeps to itself how long it worked, which follows its rows."""
        return self.ledger is not None or self.reply_seconds > 0

    @classmethod
    def from_node_config(cls, config: Mapping[str, Any]) -> Self:
        """Read the `dp-` keys."""
        trusts = config.get("dp-trust-coordinator", False)
        if type(trusts) is not bool:
            raise SettingError("dp-trust-coordinator", trusts, "true or false")
        require_count("dp-colluders", colluders := config.get("dp-colluders", 0), least=0)
        require_choice("dp-unit", config.get("dp-unit", UNITS[0]), UNITS)
        rules = cls(colluders=colluders, trusts_coordinator=trusts)
        if "dp-ledger" not in config and "dp-epsilon-cap" not in config:
            _require_no_gate(config)
            return rules
        # The accountant loads SciPy, which a site without a ledger does not need.
        from flower_secure.privacy.ledger import Ledger

        return replace(rules, ledger=Ledger.from_node_config(config), **_read_gate(config))

    def beside(self, config: Mapping[str, Any]) -> Self:
        """Complete a policy's rules from the node config, which may not contradict them."""
        stated = self.dp_keys()
        given = {**config, **{key: listed(config[key]) for key in _LISTS if key in config}}
        for key, value in stated.items():
            if given.get(key, value) != value:
                allowed = f"left out, since the policy sets it to {value!r}"
                raise SettingError(key, config[key], allowed)
        return replace(self, **_read_gate(config))

    def dp_keys(self) -> dict[str, Any]:
        """Name the rules of a site with a ledger, for people to read and to compare."""
        if (ledger := self.ledger) is None:
            return {}
        keys = {
            "dp-ledger": str(ledger.path),
            "dp-dataset": ledger.dataset,
            "dp-epsilon-cap": ledger.cap,
            "dp-delta": ledger.delta,
            "dp-unit": ledger.unit,
            "dp-colluders": self.colluders,
            "dp-trust-coordinator": self.trusts_coordinator,
            "dp-evaluate": self.evaluate,
            "dp-noise": None if self.noise is None else sorted(self.noise),
            "dp-changed-update": self.changed_update,
            "dp-exact": sorted(self.exact),
        }
        return {key: value for key, value in keys.items() if value is not None}


_LISTS = ("dp-noise", "dp-exact")


def listed(value: object) -> list[str]:
    """Read a node config's list, which is text with commas."""
    return sorted({name.strip() for name in str(value).split(",")} - {""})


def _read_gate(config: Mapping[str, Any]) -> dict[str, Any]:
    rules: dict[str, Any] = {}
    for key, choices in (("dp-evaluate", Evaluation), ("dp-changed-update", ChangedUpdate)):
        if key in config:
            require_choice(key, config[key], get_args(choices))
            rules[key.removeprefix("dp-").replace("-", "_")] = config[key]
    if "dp-noise" in config:
        rules["noise"] = listed(config["dp-noise"])
        if not set(rules["noise"]) or not set(rules["noise"]) <= set(MODES):
            allowed = f"one or more of {', '.join(MODES)}, with commas between them"
            raise SettingError("dp-noise", config["dp-noise"], allowed)
    if "dp-exact" in config:
        rules["exact"] = listed(config["dp-exact"])
    return rules


def _require_no_gate(config: Mapping[str, Any]) -> None:
    """A strict value that nothing would enforce must not pass for a rule."""
    for key in ("dp-evaluate", "dp-changed-update"):
        if config.get(key) in ("noised", "refuse"):
            raise SettingError(key, config[key], "given together with dp-ledger")
