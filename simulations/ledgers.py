"""The ledgers of virtual sites, which have no operator to set one up in a node config."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flower_secure.errors import Refusal, SettingError
from flower_secure.privacy.accounting import spent_epsilon
from flower_secure.privacy.ledger import (
    VIRTUAL_DATASET,
    Ledger,
    kept_statement,
    virtual_ledger_path,
)
from flower_secure.training.output import prepare_folder
from flower_secure.training.problem import Recipe
from flower_secure.training.settings import Settings
from flower_secure.training.summary import planned_events


@contextmanager
def virtual_ledgers(settings: Settings, recipe: Recipe, run_id: int, sites: int) -> Iterator[None]:
    """Give each virtual site a ledger for the run, or refuse it. Fresh ledgers end with it."""
    if not settings.uses_ledgers:
        yield
        return
    folder = _folder(settings, run_id)
    if settings.ledger is None:
        folder.mkdir(mode=0o700)
    else:
        require_budget(settings, recipe)
        prepare_folder(settings.ledger, "ledger")
    try:
        cap = settings.ledger_cap or settings.epsilon
        for site in range(sites):
            if kept_statement(path := virtual_ledger_path(folder, site)) is None:
                # A charge of nothing stores the cap, which later runs then cannot change.
                ledger = Ledger(path, VIRTUAL_DATASET, cap, settings.delta, settings.preset.unit)
                ledger.charge(run_id, [], unit=settings.preset.unit, mode=settings.noise)
        yield
    finally:
        if settings.ledger is None:
            shutil.rmtree(folder, ignore_errors=True)


def require_budget(settings: Settings, recipe: Recipe) -> None:
    """Refuse a run that a kept ledger would stop, before any site has spent on it.

    Every ledger in the folder counts, because another seed or number of sites deals the same
    patients to other sites.
    """
    if settings.ledger is None or not settings.uses_ledgers:
        return
    for path in sorted(_kept_folder(settings.ledger).glob("site-*.sqlite")):
        if (kept := kept_statement(path)) is None:
            continue
        if settings.ledger_cap not in (None, kept.cap):
            allowed = f"left unset, or the cap of {kept.cap:g} that {path} was made with"
            raise SettingError("ledger-cap", settings.ledger_cap, allowed)
        if kept.unit != settings.preset.unit:
            detail = f"{path} counts ε per {kept.unit}, and this run per {settings.preset.unit}"
            raise Refusal("ledger-unit", detail)
        past = [event for run in kept.runs for event in run.events]
        total = spent_epsilon([*past, *planned_events(settings, recipe)], kept.delta)
        if not total <= kept.cap:
            raise Refusal(
                "budget-spent",
                f"this run would take {path} from ε = {kept.epsilon:.3f} to {total:.3f} per "
                f"{kept.unit} (δ = {kept.delta:g}), past its cap of {kept.cap:g}",
            )


def ledger_keys(settings: Settings, run_id: int, site: int) -> dict[str, str | float]:
    """Give the node config keys that a site's operator would set. The cap is the ledger's own."""
    if not settings.uses_ledgers:
        return {}
    path = virtual_ledger_path(_folder(settings, run_id), site)
    if (kept := kept_statement(path)) is None:
        raise Refusal(
            "no-ledger", f"the simulation made no ledger at {path}: set dp-ledger for a real site"
        )
    return {
        "dp-ledger": str(path),
        # So that it ends with the folder, which may be made again.
        "dp-witness": str(path.parent),
        "dp-dataset": VIRTUAL_DATASET,
        "dp-epsilon-cap": kept.cap,
        "dp-delta": kept.delta,
        "dp-unit": kept.unit,
        "dp-trust-coordinator": settings.noise == "central",
        "dp-noise": settings.noise,
        "dp-evaluate": "refuse",
        "dp-colluders": settings.colluders,
        "dp-one-row-per-patient": True,
    }


def ledger_files(folder: Path, sites: int) -> list[Path]:
    """Name the ledgers that a folder has, and those that a run of this many sites adds."""
    return [
        *folder.glob("site-*.sqlite"),
        *(virtual_ledger_path(folder, site) for site in range(sites)),
    ]


def _folder(settings: Settings, run_id: int) -> Path:
    if settings.ledger is None:
        return Path(tempfile.gettempdir(), f"flower-secure-ledgers-{run_id}")
    return _kept_folder(settings.ledger)


def _kept_folder(ledger: str) -> Path:
    # Under `flwr run`, a relative path would mean a fresh budget wherever a SuperLink starts.
    if not Path(ledger).is_absolute():
        raise SettingError("ledger", ledger, "an absolute path in a run config")
    return Path(ledger)
