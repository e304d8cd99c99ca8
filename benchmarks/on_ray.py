"""A race as a Flower app, under `flwr run` on Ray with one worker a core."""

import json
import os
import tempfile
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import tomli_w
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from benchmarks.figures import ROOT
from benchmarks.race import Lap, Laps, Race
from flower_secure.simulations.launch.launcher import RunError, run_flower_app

server_app = ServerApp()


def race_on_ray(
    contenders: Sequence[str], sites: int, values: int, turns: int, dropped: int = 0, rows: int = 0
) -> tuple[dict[str, Laps], Lap | None]:
    """Return the laps, and one more of the last contender if sites are to drop out.

    With `rows`, each site first trains a model of that size on so many rows.
    """
    # The bundle holds no code, so Flower's processes must find this package.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    log: deque[str] = deque(maxlen=40)
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "laps.json")
        config: dict[str, str | int] = {"contenders": ",".join(contenders), "out": str(out)}
        config |= {
            "sites": sites,
            "values": values,
            "turns": turns,
            "dropped": dropped,
            "rows": rows,
        }
        _write_app(Path(folder), config)
        try:
            run_flower_app(Path(folder), config, sites, log.append)
        except RunError:
            print(*log, sep="\n")
            raise
        saved, with_dropout = json.loads(out.read_text())
    laps = {
        name: Laps(Lap(**each["first"]), [Lap(**lap) for lap in each["steady"]])
        for name, each in saved.items()
    }
    return laps, Lap(**with_dropout) if dropped else None


@server_app.main()
def coordinate(grid: Grid, context: Context) -> None:
    config = context.run_config
    while len(list(grid.get_node_ids())) < int(config["sites"]):
        time.sleep(0.1)
    contenders, dropped = str(config["contenders"]).split(","), int(config["dropped"])
    race = Race(grid, contenders, int(config["values"]))
    laps = race.run(int(config["turns"]))
    with_dropout = race.lap(contenders[-1], dropped) if dropped else None
    Path(str(config["out"])).write_text(json.dumps([laps, with_dropout], default=asdict))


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
