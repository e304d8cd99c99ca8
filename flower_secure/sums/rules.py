"""What a site insists on. It comes from the site's own code and node config only."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from flower_secure.errors import SettingError
from flower_secure.privacy.handoff import UNITS
from flower_secure.protocol.pinning import Pin
from flower_secure.setting_checks import require_choice, require_count

if TYPE_CHECKING:
    from flower_secure.privacy.ledger import Ledger


@dataclass(frozen=True)
class SiteRules:
    """With a ledger, no update leaves the site unless it is charged there."""

    min_sites: int = 2
    colluders: int = 0
    trusts_coordinator: bool = False
    ledger: "Ledger | None" = None
    unit: str = "patient"
    """What the ledger's cap protects."""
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
        floor, colluders = config.get("secure-min-sites", 2), config.get("dp-colluders", 0)
        require_count("secure-min-sites", floor, least=2)
        require_count("dp-colluders", colluders, least=0)
        require_choice("dp-unit", unit := config.get("dp-unit", cls.unit), UNITS)
        return cls(max(min_sites, floor), colluders, trusts, ledger, unit)


_OWN_KEYS = ("dp-trust-coordinator", "dp-colluders", "dp-unit")
