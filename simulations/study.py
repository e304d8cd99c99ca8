"""A study on virtual sites under `flwr run`: both halves, when the run config names a plan."""

from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Self

from flwr.app import ConfigRecord, Context, Message
from flwr.serverapp import Grid

from flower_secure.analyses.rehearsing import virtual_rules
from flower_secure.analyses.study.plan import read_plan
from flower_secure.analyses.study.rehearsal import load_rehearsal, rehearse_with
from flower_secure.analyses.study.results import (
    PRIVATE,
    check_folder,
    write_own_figures,
    write_results,
)
from flower_secure.analyses.study.study import Study
from flower_secure.clients.analyses import hand_over
from flower_secure.errors import AnalysisError, Refusal, SettingError
from flower_secure.report.page import REPORT_FILE
from flower_secure.simulations.scenarios.loading import FINGERPRINT_KEY, fingerprint
from flower_secure.strategies import SecureStrategy
from flower_secure.sums.bounded.inquiry import Execution
from flower_secure.tables.table import Table
from flower_secure.training.choices import AUTO, NO_LEDGER, STUDY_KEY
from flower_secure.training.output import AUDIT_FILE, keep_site_logs, prepare_folder
from flower_secure.training.progress import announce
from flower_secure.training.settings import (
    FLAG,
    POSITIVE,
    TEXT,
    Declared,
    RunConfig,
    default_run_config,
)

SITE_RESULTS_FOLDER = "site-results"
_KEYS = ("data", "out", "ledger", "ledger-cap", "one-row-per-patient")


@dataclass(frozen=True)
class StudyRun:
    """The plan, and the few settings that it leaves to the run config."""

    plan: Path
    settings: Declared

    @classmethod
    def from_run_config(cls, run_config: RunConfig) -> Self:
        """Read Flower's run config, and refuse a setting that would have no effect."""
        defaults = default_run_config()
        for key, value in run_config.items():
            if key not in (STUDY_KEY, *_KEYS) and value != defaults.get(key):
                raise SettingError(key, value, "left unset in a study, whose plan has its settings")
        given: dict[str, Any] = {k: run_config[k] for k in _KEYS if run_config.get(k, AUTO) != AUTO}
        limits = {"ledger-cap": POSITIVE, "one-row-per-patient": FLAG}
        for key, value in given.items():
            limits.get(key, TEXT).require(key, value)
        settings = Declared(**{key.replace("-", "_"): value for key, value in given.items()})
        paths = {STUDY_KEY: run_config[STUDY_KEY], "ledger": settings.ledger}
        for key, path in paths.items():
            if path not in (None, NO_LEDGER) and not Path(str(path)).is_absolute():
                raise SettingError(key, path, "an absolute path in a run config")
        return cls(Path(str(run_config[STUDY_KEY])), settings)

    @property
    def inputs(self) -> list[Path]:
        """All that the coordinator and the virtual sites read."""
        return [*read_plan(self.plan).files(self.plan), *self.settings.files]

    def load(self) -> tuple[Study, list[Table]]:
        """Return the study and every site's table."""
        files, are_patients = self.settings.files, self.settings.one_row_per_patient
        return _load(self.plan, files, are_patients, fingerprint(self.inputs))

    def ledger_keys(self, site: int) -> dict[str, Any]:
        """Give the node config keys that a site's operator would set, if ledgers are kept."""
        if (folder := self.settings.ledger) in (None, NO_LEDGER):
            return {}
        rules = virtual_rules(self.load()[0], Path(str(folder)), site, self.settings.ledger_cap)
        return rules.dp_keys()


def coordinate_study(grid: Grid, run: StudyRun, nodes: int) -> None:
    """Run the study, and write its results."""
    study, sites = run.load()
    if len(sites) != nodes:
        allowed = f"{len(sites)}, the number of the study's sites"
        raise SettingError("num-supernodes", nodes, allowed)
    folder = prepare_folder(run.settings.out)
    check_folder(folder, study, run.inputs)
    # The logs hold every coefficient that was sent, with all its digits.
    private = prepare_folder(str(folder / PRIVATE))
    strategy = SecureStrategy(protocol=study.plan.aggregation, audit_log=private / AUDIT_FILE)
    config = ConfigRecord({FINGERPRINT_KEY: fingerprint(run.inputs)})
    try:
        # Ray gives its nodes new ids in each run, so a run is an execution of its own.
        add_up = partial(strategy.add_up, grid, config, study, Execution(number=grid.run.run_id))
        result = rehearse_with(study, sites, add_up, announce)
    finally:
        keep_site_logs(private, grid.run.run_id)
    write_results(folder, result)
    own = result.outside.own if result.outside else {}
    for number, site in enumerate(sites):
        write_own_figures(private / SITE_RESULTS_FOLDER / f"site-{number}", own.get(site.name, {}))
    announce(f"The report is {folder / REPORT_FILE}")
    for name, error in result.errors.items():
        raise AnalysisError(f"{name}: {error}")


def answer_study(message: Message, context: Context) -> Message:
    """Answer as a virtual site, if the coordinator has the files that the run config names."""
    run, config = StudyRun.from_run_config(context.run_config), message.content["config"]
    if config.get(FINGERPRINT_KEY) != fingerprint(run.inputs):
        raise Refusal("no-data", "the files that the run config names are not the coordinator's")
    (study, sites), site = run.load(), int(context.node_config["partition-id"])
    return hand_over(message, study.respondent(sites[site]))


@lru_cache(maxsize=1)
def _load(
    plan: Path, files: tuple[Path, ...], are_patients: bool, _fingerprint: str
) -> tuple[Study, list[Table]]:
    return load_rehearsal(plan, files, are_patients)
