"""Run this package's Flower app on virtual sites, from any folder."""

import logging
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomli_w

from flower_secure import __version__
from flower_secure.errors import SettingError
from flower_secure.simulations.launch.launcher import RunError, launch, require_ray_head
from flower_secure.simulations.ledgers import require_budget
from flower_secure.simulations.scenarios.loading import load_problem
from flower_secure.training.choices import COLUMN_SETTINGS, NO_LEDGER, TABLES, join_files
from flower_secure.training.output import (
    LOG_FILE,
    full_path,
    open_log,
    prepare_folder,
    prepare_results,
    read_summary,
    write_schema,
)
from flower_secure.training.problem import SCHEMA_KEY, Recipe
from flower_secure.training.progress import Progressed, Warned
from flower_secure.training.settings import Settings, default_run_config
from flower_secure.training.strategy import build_strategy


def run_simulation(
    settings: Settings,
    show: Callable[[str], object] = print,
    ray_address: str | None = None,
    leakage_audit: bool = False,
) -> dict[str, Any]:
    """Train on Ray, pass each line of progress to `show`, and return the run's summary.

    With `ray_address`, HOST:PORT, the sites run on a Ray cluster that this machine belongs to.
    With `leakage_audit`, the report also has the canary audit, which takes runs of its own.

    Raises
    ------
    SettingError, FileError
        Before anything is started.
    Refusal
        Before anything is started, if a kept ledger is damaged or has no room for the run.
    RunError
        If the run failed.
    """
    if settings.is_deployment:
        raise SettingError("data", None, "the tables or images to simulate with")
    if settings.backbone is None:
        return _simulate(settings, show, ray_address, leakage_audit)
    if leakage_audit:
        raise SettingError("leakage-audit", True, "left out with a backbone")
    if ray_address is not None and settings.features is None:
        raise SettingError("features", None, "a folder that all machines of the cluster share")
    from flower_secure.training.images.backbone import fetch_backbone

    backbone = fetch_backbone(settings.backbone, show)
    with tempfile.TemporaryDirectory(prefix="flower-secure-") as passing:
        features = prepare_folder(settings.features or passing, "features")
        settings = replace(settings, backbone=str(backbone), features=str(features))
        return _simulate(settings, show, ray_address, leakage_audit)


def _simulate(
    settings: Settings, show: Callable[[str], object], ray_address: str | None, leakage_audit: bool
) -> dict[str, Any]:
    if settings.schema is not None:
        settings = replace(settings, schema=str(full_path(settings.schema)))
    if settings.data is not None:
        files = [str(full_path(path)) for path in settings.named_files]
        settings = replace(settings, data=join_files(files))
    if ray_address is not None:
        require_ray_head(ray_address)
        if settings.uses_ledgers and settings.ledger is None:
            # Fresh ledgers would lie in a temporary folder that other machines cannot reach.
            settings = replace(settings, ledger=NO_LEDGER)
    problem = load_problem(settings)
    settings, recipe = replace(settings, sites=len(problem.sites)), problem.recipe
    if settings.aggregation != "plain":
        _check_strategy(settings, recipe)
    if settings.uses_ledgers and settings.ledger is not None:
        settings = replace(settings, ledger=str(prepare_folder(settings.ledger, "ledger")))
        require_budget(settings, recipe)
    folder = prepare_results(settings.out, settings.shared_files)
    for note in problem.file_notes:
        show(note)
    if settings.scenario == TABLES and settings.schema is None:
        # With the draft, no other process has to make it again.
        draft = write_schema(folder, problem.metadata[SCHEMA_KEY], settings.shared_files)
        show(f"The drafted schema is in {draft}: review it, and pass it as --schema")
        roles: dict[str, Any] = dict.fromkeys(COLUMN_SETTINGS)
        settings = replace(settings, schema=str(draft), **roles)
    run_config = replace(settings, out=str(folder)).to_run_config()
    ray = "and Ray on this machine" if ray_address is None else f"on the cluster at {ray_address}"
    show(f"Starting Flower {ray}")
    with (
        tempfile.TemporaryDirectory(prefix="flower-secure-") as app,
        open_log(folder, settings.shared_files) as on_line,
    ):

        def on_event(event: Progressed | Warned) -> None:
            show(f"Warning: {event.text}" if isinstance(event, Warned) else event.text)

        write_app(Path(app))
        try:
            launch(Path(app), run_config, settings.sites, on_line, on_event, ray_address)
        except RunError as error:
            raise RunError(f"{error} (Flower's log is in {folder / LOG_FILE})") from None
    # Loading torch takes seconds, which a refused run should not wait for.
    from flower_secure.simulations.report import complete_report

    show(f"Training the report's baselines{' and canaries' if leakage_audit else ''}")
    show(f"The report is at {complete_report(folder, problem, settings, leakage_audit)}")
    return read_summary(folder)


def write_app(folder: Path) -> None:
    """Write what a checkout's root is to Flower. It only names the installed package's apps."""
    description = "Secure aggregation and patient-level differential privacy for Flower"
    project = {"name": "flower-secure", "version": __version__, "description": description}
    app = {
        "publisher": "flower-secure",
        "fab-include": ["README.md"],
        "components": {
            "serverapp": "flower_secure.simulations.server_app:app",
            "clientapp": "flower_secure.simulations.client_app:app",
        },
        "config": default_run_config(),
    }
    pyproject = tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app}}})
    (folder / "pyproject.toml").write_text(pyproject, encoding="utf-8")
    (folder / "README.md").write_text(f"{description}\n", encoding="utf-8")


def _check_strategy(settings: Settings, recipe: Recipe) -> None:
    """Build the strategy for its checks alone, without the notes that it logs on the way."""
    logger = logging.getLogger("flwr")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        build_strategy(settings, recipe)
    finally:
        logger.setLevel(level)
