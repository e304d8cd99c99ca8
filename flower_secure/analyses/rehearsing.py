"""A study on tables at hand, each a virtual site, through the real secure sum."""

import hashlib
import secrets
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from flower_secure.errors import SettingError
from flower_secure.protocol.registry import PROTOCOLS
from flower_secure.protocol.sizing import Risks
from flower_secure.sums.bounded.inquiry import Inquiry
from flower_secure.sums.coordinator import Coordinator
from flower_secure.sums.in_process import InProcess
from flower_secure.sums.rules import SiteRules
from flower_secure.tables.table import Table

# An exact study has no ε of its own to give a new ledger for its cap.
_USUAL_CAP = 1.0


def virtual_federation(
    study: Inquiry,
    sites: int,
    aggregation: str = "secret-share",
    ledgers: Path | None = None,
    cap: float | None = None,
) -> InProcess:
    """Join virtual sites, with the kept ledgers of a folder if one is given."""
    if sites < 2:
        raise SettingError("the number of sites", sites, "2 or more, as files or by a site column")
    if cap is not None and ledgers is None:
        raise SettingError("ledger-cap", cap, "given together with a ledger")
    protocol = PROTOCOLS[aggregation].coordinator(Risks(), None)
    federation = InProcess(Coordinator(protocol), secrets.randbits(63))
    if ledgers is not None:
        for site in range(sites):
            federation.rules[site + 1] = virtual_rules(study, ledgers, site, cap)
    return federation


def virtual_rules(study: Inquiry, ledgers: Path, site: int, cap: float | None) -> SiteRules:
    """Return the rules of a virtual site, counted from 0, that has agreed to this study."""
    # The accountant loads SciPy's statistics, which a rehearsal without ledgers may not need.
    from flower_secure.privacy.ledger import kept_ledger

    protection = study.protection
    return SiteRules(
        ledger=kept_ledger(ledgers, site, cap, protection.epsilon or _USUAL_CAP, protection.delta),
        evaluate="refuse",
        noise=[protection.noise],
        one_row_per_patient=True,
        exact=[study.name] * (protection.epsilon is None),
    )


def execution_of(study: Inquiry, sites: Sequence[Table]) -> int:
    """Name an execution by its rows, so that running it again resumes it and draws no new noise."""
    hasher = hashlib.sha256(study.digest)
    for table in sites:
        rows = pd.util.hash_pandas_object(table.values(), index=False).to_numpy()
        hasher.update(len(table).to_bytes(8) + rows.tobytes() + table.patients.tobytes())
    return int.from_bytes(hasher.digest()[:8]) >> 1
