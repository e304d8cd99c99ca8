"""A race as a Flower app, under `flwr run` on Ray with one worker a core."""

import json
import os
import tempfile
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import tomli_w
from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid, ServerApp

from benchmarks.figures import ROOT
from benchmarks.race import Lap, Laps, Race
from benchmarks.stopwatch import family_bytes
from flower_secure.flower.simulation import quicken_engine
from flower_secure.simulations.launch.launcher import RunError, run_flower_app

server_app = ServerApp()


class Heat(NamedTuple):
    """A round to run: whose, how many sites drop out, and whether Flower's engine is unchanged."""

    contender: str
    dropped: int = 0
    unchanged: bool = False


def race_on_ray(
    contenders: Sequence[str], sites: int, values: int, turns: int, rows: int = 0
) -> dict[str, Laps]:
    """Let the contenders take turns. With `rows`, each site first trains on so many."""
    laps, _ = run_heats([Heat(name) for name in contenders] * (1 + turns), sites, values, rows)
    step = len(contenders)
    return {name: Laps(laps[at], laps[at + step :: step]) for at, name in enumerate(contenders)}


def run_heats(
    heats: Sequence[Heat], sites: int, values: int, rows: int = 0
) -> tuple[list[Lap], int]:
    """Run these rounds in one run. Return their laps, and the peak memory of all its processes."""
    # The bundle holds no code, so Flower's processes must find this package.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    log: deque[str] = deque(maxlen=40)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        out = Path(folder, "laps.json")
        config: dict[str, str | int] = {"heats": json.dumps(heats), "out": str(out)}
        config |= {"sites": sites, "values": values, "rows": rows}
        _write_app(Path(folder), config)
        run, peak = pool.submit(run_flower_app, Path(folder), config, sites, log.append), 0
        while wait([run], timeout=1).not_done:
            peak = max(peak, family_bytes())
        if isinstance(run.exception(), RunError):
            print(*log, sep="\n")
        run.result()
        return [Lap(**lap) for lap in json.loads(out.read_text())], peak


@server_app.main()
def coordinate(grid: Grid, context: Context) -> None:
    config = context.run_config
    while len(nodes := list(grid.get_node_ids())) < int(config["sites"]):
        time.sleep(0.1)
    heats = [Heat(*each) for each in json.loads(str(config["heats"]))]
    race = Race(grid, [heat.contender for heat in heats], int(config["values"]))
    # The first reply waits for Ray to start, which belongs to no round.
    grid.send_and_receive([Message(RecordDict(), node, "query") for node in nodes[:16]])
    laps = []
    for heat in heats:
        quicken_engine(not heat.unchanged)
        laps.append(race.lap(heat.contender, heat.dropped))
    Path(str(config["out"])).write_text(json.dumps(laps, default=asdict))


def _write_app(folder: Path, config: dict[str, str | int]) -> None:
    app = {
        "publisher": "flower-secure",
        "fab-include": ["README.md"],
        "components": {
            "serverapp": "benchmarks.on_ray:server_app",
            "clientapp": "benchmarks.site_app:app",
        },
        "config": config,
    }
    project = {"project": {"name": "race", "version": "1.0.0"}, "tool": {"flwr": {"app": app}}}
    (folder / "pyproject.toml").write_text(tomli_w.dumps(project), encoding="utf-8")
    (folder / "README.md").write_text(f"{__doc__}\n", encoding="utf-8")
