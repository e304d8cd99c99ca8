"""A folder that keeps the ledgers of virtual sites, which simulations and rehearsals share."""

from pathlib import Path

from flower_secure.errors import SettingError
from flower_secure.files import require_writable
from flower_secure.privacy.ledger import Ledger
from flower_secure.privacy.ledger_statement import Statement, read_statements

DATASET = "simulation"


def kept_ledger(folder: Path, site: int, cap: float | None, epsilon: float, delta: float) -> Ledger:
    """Open a virtual site's kept ledger. A new one's cap is `cap`, or else this spend's ε."""
    require_writable(path := ledger_file(folder.expanduser().resolve(), site))
    if (kept := kept_statement(path)) is None:
        return Ledger(path, DATASET, cap or epsilon, delta)
    if cap not in (None, kept.cap):
        raise SettingError("ledger-cap", cap, f"left unset, or the cap of {path}, {kept.cap:g}")
    return Ledger(path, DATASET, kept.cap, kept.delta, kept.unit)


def ledger_file(folder: Path, site: int) -> Path:
    """Name the ledger of a site, counted from 0."""
    return folder / f"site-{site}.sqlite"


def kept_statement(path: Path) -> Statement | None:
    """Read a virtual site's ledger, if it has one yet."""
    if not path.exists():
        return None
    return next((each for each in read_statements(path) if each.dataset == DATASET), None)
