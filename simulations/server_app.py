"""The ServerApp that run configs name: a study or a training, on virtual sites or real ones."""

import time
from dataclasses import replace

from flwr.app import ConfigRecord, Context
from flwr.serverapp import Grid, ServerApp

from flower_secure.errors import SettingError
from flower_secure.files import keep_outputs
from flower_secure.flower.runtime import is_simulated
from flower_secure.simulations.ledgers import virtual_ledgers
from flower_secure.simulations.plain import PlainFedAvg
from flower_secure.simulations.scenarios.loading import FINGERPRINT_KEY, fingerprint, load_problem
from flower_secure.training.choices import TABLES
from flower_secure.training.coordinator import ReportingStrategy, coordinate_deployment, train
from flower_secure.training.output import (
    AUDIT_FILE,
    full_path,
    keep_site_logs,
    prepare_results,
    write_schema,
)
from flower_secure.training.problem import (
    SCHEMA_KEY,
)
from flower_secure.training.progress import (
    Finished,
    send,
    telling_failure,
)
from flower_secure.training.settings import Settings, names_study
from flower_secure.training.strategy import build_strategy, steering_of

# Nodes register while this app starts. They are taken to be all there after this much quiet.
QUIET_SECONDS = 0.5
# How long to wait for the next node while fewer than expected are there.
PATIENCE_SECONDS = 10.0

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    if is_simulated(grid):
        # It loads Ray, which a deployment does without. Our launcher has called it already.
        from flower_secure.flower.simulation import quicken_engine

        quicken_engine()
    with telling_failure():
        if names_study(context.run_config):
            from flower_secure.simulations.study import StudyRun, coordinate_study

            run = StudyRun.from_run_config(context.run_config)
            return coordinate_study(grid, run, _count_sites(grid, None, len(run.load()[1])))
        settings = Settings.from_run_config(context.run_config)
        coordinate(grid, replace(settings, sites=_count_sites(grid, settings.sites)))
    send(Finished())


def coordinate(grid: Grid, settings: Settings) -> None:
    """Train across the sites, and write the results."""
    if settings.is_deployment:
        coordinate_deployment(grid, settings)
        return keep_outputs(full_path(settings.out))
    problem, files, run = load_problem(settings), settings.shared_files, grid.run.run_id
    folder, recipe = prepare_results(settings.out, files), problem.recipe
    strategy: ReportingStrategy = (
        PlainFedAvg(settings.cohort_size, folder / AUDIT_FILE, steering_of(settings, recipe))
        if settings.aggregation == "plain"
        else build_strategy(settings, recipe, folder / AUDIT_FILE)
    )
    if settings.scenario == TABLES and settings.schema is None:
        write_schema(folder, problem.metadata[SCHEMA_KEY], files)
    config = ConfigRecord({FINGERPRINT_KEY: fingerprint(files)} if files else {})
    try:
        with virtual_ledgers(settings, recipe, run, settings.num_sites):
            train(grid, settings, problem, strategy, config, folder)
    finally:
        keep_site_logs(folder, run)


def _count_sites(grid: Grid, expected: int | None, awaited: int = 2) -> int:
    count, last_arrival = 0, time.monotonic()
    while True:
        if (present := len(list(grid.get_node_ids()))) != count:
            count, last_arrival = present, time.monotonic()
        wait = QUIET_SECONDS if count >= (expected or awaited) else PATIENCE_SECONDS
        if time.monotonic() - last_arrival >= wait:
            break
        time.sleep(0.05)
    if expected not in (None, count):
        raise SettingError(
            "sites", expected, f'"auto" or the federation\'s num-supernodes, {count}'
        )
    return count
