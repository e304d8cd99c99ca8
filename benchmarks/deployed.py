"""Rounds on a real SuperLink with TLS and three sites, and what the services use when idle."""

import json
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.figures import ROOT, Sheet
from flower_secure.simulations.launch.offline import prepare_offline_home
from flower_secure.trust.identity import MEMORY_KIB, PASSPHRASE_VARIABLE
from tests import consortium_files
from tests.consortium.parties import NAMES, Parties
from tests.deployment.federation import Federation, Process, free_port

APP = ROOT / "benchmarks" / "deployed_app"
LARGE, IDLE_SECONDS, SETTLING_SECONDS = 5_000_000, 30, 25
FLOWERS, OURS = "Start the SuperNode", "Start the hospital's node"


@contextmanager
def deployment(folder: Path, nodes: str) -> Iterator[Any]:
    """Follow the manual, and give a function that times a run: each round's clock and CPU time."""
    from flower_secure.flower.fab import Bundle

    # The passphrase costs what it does in earnest.
    consortium_files.quick_lock = partial(consortium_files.quick_lock, memory_kib=MEMORY_KIB)
    approved = [Bundle.build(APP).digest]
    files = consortium_files.make_consortium(
        folder / "keys", NAMES, colluders=1, approved_bundles=approved
    )
    with Federation(folder) as federation:
        sites = []
        for name in NAMES:
            # The manual's command for our node names a policy in the site's own folder.
            config = {} if nodes == OURS else {"secure-policy": "policy.toml"}
            sites.append(federation.add_site(name, config))
            sites[-1].heading = nodes
            shutil.copytree(files.folder / name, sites[-1].party.folder, dirs_exist_ok=True)
        shutil.copy(files.passphrase_file, sites[0].party.folder.parent)
        federation.start(*sites)

        def run(**config: object) -> list[list[float]]:
            started = federation.run(APP, {"folder": str(files.folder), **config})
            if (status := started.finish())[0] != "finished:completed":
                raise SystemExit(f"{status}\n{started.process.log}")
            return list(json.loads((files.folder / "rounds.json").read_text()))

        yield run


def first_and_steady(rounds: list[list[float]]) -> tuple[float, float]:
    return rounds[0][0], statistics.median(clock for clock, _ in rounds[1:])


def idle_shares(folder: Path) -> dict[str, float]:
    """Return the percentage of a core that `consortium serve` and one `site start` use."""
    os.environ[PASSPHRASE_VARIABLE] = consortium_files.PASSPHRASE
    Parties.form(folder, f"127.0.0.1:{free_port()}")
    scripts = {name: f"exec flower-secure site start --dir {name}" for name in NAMES}
    scripts["hub"] = "exec flower-secure consortium serve hub"
    environment = os.environ | prepare_offline_home(folder)
    with ExitStack() as cleanup:
        running = {}
        for name, script in scripts.items():
            running[name] = Process(script, folder / f"{name}.log", environment)
            cleanup.callback(running[name].kill)
        running["hub"].wait_until(lambda: running["hub"].log.count("is connected") == len(NAMES))
        time.sleep(SETTLING_SECONDS)

        def used(name: str) -> float:
            family = psutil.Process(running[name].guard_id).children(recursive=True)
            return sum(sum(each.cpu_times()[:2]) for each in family)

        before = {name: used(name) for name in ("hub", NAMES[0])}
        time.sleep(IDLE_SECONDS)
        return {name: 100 * (used(name) - before[name]) / IDLE_SECONDS for name in before}


def main() -> None:
    sheet, runs = Sheet("deployed"), {}
    with tempfile.TemporaryDirectory() as name:
        with deployment(Path(name, "flowers"), FLOWERS) as run:
            runs["plain"], runs["plain, large"] = run(), run(values=LARGE)
            runs["on Flower's nodes"] = run(secure=True)
        with deployment(Path(name, "ours"), OURS) as run:
            runs["ours"] = run(secure=True, rounds=8)
            runs["ours, large"] = run(secure=True, values=LARGE, rounds=4)
            runs["waiting"] = run(secure=True, rounds=2, sleep=IDLE_SECONDS)
        (idle_folder := Path(name, "idle")).mkdir()
        idle = idle_shares(idle_folder)
    plain, ours = first_and_steady(runs["plain"]), first_and_steady(runs["ours"])
    theirs = first_and_steady(runs["on Flower's nodes"])
    for at, (which, target) in enumerate((("The first round", 0.75), ("A steady round", 0.25))):
        sheet.add(f"{which}: plain FedAvg on Flower's nodes", plain[at], "s")
        sheet.add(f"{which}: secret sharing on Flower's nodes", theirs[at], "s")
        sheet.add(f"{which}: secret sharing on flower-secure's nodes", ours[at], "s")
        sheet.add(f"{which}: ours over plain", ours[at] / plain[at], "×", at_most=target)
    large = [first_and_steady(runs[f"{each}, large"])[1] for each in ("plain", "ours")]
    sheet.add("5M values, a steady round: plain FedAvg", large[0], "s")
    sheet.add("5M values, a steady round: flower-secure", large[1], "s")
    sheet.add("5M values: ours over plain", large[1] / large[0], "×", at_most=1)
    clock, cpu = runs["waiting"][-1]
    sheet.add("A coordinator in a round of 30 s, of a core", 100 * cpu / clock, "%", at_most=2)
    sheet.add("An idle node, of a core", idle[NAMES[0]], "%", at_most=2)
    sheet.add("An idle `consortium serve`, of a core", idle["hub"], "%", at_most=2)
    sheet.finish(rounds=runs)


if __name__ == "__main__":
    main()
