"""What a site insists on. It comes from the site's own code and node config only."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from flower_secure.errors import SettingError
from flower_secure.protocol.pinning import Pin

if TYPE_CHECKING:
    from flower_secure.privacy.ledger import Ledger


@dataclass(frozen=True)
class SiteRules:
    """With a ledger, no update leaves the site unless it is charged there."""

    min_sites: int = 2
    colluders: int = 0
    trusts_coordinator: bool = False
    ledger: "Ledger | None" = None
    pin: Pin | None = None
    metrics: Collection[str] | None = None
    """The only metrics that may go into a sum, or None for any."""

    @classmethod
    def from_node_config(cls, config: Mapping[str, Any], min_sites: int) -> Self:
        """Read the node config, which can only raise `min_sites`."""
        ledger = None
        if any(name.startswith("dp-") and name not in _OWN_KEYS for name in config):
            # The accountant loads SciPy, which a site without a ledger does not need.
            from flower_secure.privacy.ledger import Ledger

            ledger = Ledger.from_node_config(config)
        trusts = config.get("dp-trust-coordinator", False)
        if type(trusts) is not bool:
            raise SettingError("dp-trust-coordinator", trusts, "true or false")
        return cls(
            max(min_sites, whole("secure-min-sites", config.get("secure-min-sites", 2), 2)),
            whole("dp-colluders", config.get("dp-colluders", 0), 0),
            trusts,
            ledger,
        )


_OWN_KEYS = ("dp-trust-coordinator", "dp-colluders")


def whole(name: str, value: object, least: int) -> int:
    """Return a setting that must be a whole number."""
    if type(value) is not int or value < least:
        raise SettingError(name, value, f"a whole number, {least} or more")
    return value
