"""The CPU time of a site's slowest reply, beside the time that `site approve` allows for it.

The rows are generated, and as many as a site can have under the shortest padding.
"""

import logging
import os
import re
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import tomli_w

from benchmarks.figures import Sheet
from flower_secure.consortium.running import read_job
from flower_secure.simulations.server_app import coordinate
from flower_secure.trust.identity import PASSPHRASE_VARIABLE
from tests.consortium.parties import NAMES, Parties
from tests.consortium.test_approvals import Coordinator, grid_for, hub_files
from tests.consortium_files import PASSPHRASE

ROWS = 100_000
ANALYSES = [
    {"name": "table", "kind": "describe", "by": "died", "rows": "first"},
    {"name": "odds", "kind": "regression", "outcome": "died", "covariates": ["x0", "x1", "x2"]},
    {"name": "risk", "kind": "prediction", "outcome": "died"},
]


def write_tables(parties: Parties, width: int) -> None:
    numbers = [{"name": f"x{at}", "type": "number", "range": [-5, 5]} for at in range(width)]
    roles = [
        {"name": "mrn", "type": "unused", "tier": "identifier"},
        {"name": "died", "type": "category", "categories": ["0", "1"]},
    ]
    schema = {"format": 1, "decimal": ".", "patient_column": "mrn", "columns": roles + numbers}
    (parties.folder / "schema.toml").write_text(tomli_w.dumps(schema))
    rng = np.random.default_rng(0)
    for name, rows in zip(NAMES, (ROWS, 500, 500), strict=True):
        frame = pd.DataFrame(rng.normal(size=(rows, width)).round(3)).add_prefix("x")
        frame = frame.assign(mrn=np.arange(rows) // 2, died=rng.integers(2, size=rows))
        frame.to_csv(parties.data(name), index=False)


def slowest_reply(parties: Parties, plan: Path) -> float:
    job, seconds = read_job(plan, parties.hub.read_roster()), []
    study = Coordinator(parties, plan) if hasattr(job, "study") else None
    grid = study.grid if study else grid_for(parties, job)
    deliver = grid.send_and_receive

    def timed(messages: list, timeout: float | None = None) -> list:
        replies = []
        for message in messages:
            started = time.process_time()
            replies += deliver([message])
            seconds.append(time.process_time() - started)
        return replies

    grid.send_and_receive = timed
    if study:
        study.study.run(study.add_up)
    else:
        own = {"out": str(parties.folder / "out"), **hub_files(parties)}
        coordinate(grid, replace(job.settings, **own))
    return max(seconds)


def measure(sheet: Sheet | None, name: str, width: int, keys: dict) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_tables(parties := Parties.form(Path(folder)), width)
        plan = parties.plan(*ANALYSES, **keys)
        allowed = float(re.search(r"padded to (\S+) s", parties.approve(plan))[1])
        for policy in (parties.site(each).policy for each in NAMES):
            policy.write_text("reply-seconds = 0\n" + policy.read_text())
        took = slowest_reply(parties, plan)
    if sheet is not None:
        sheet.add(f"{name}, {width} columns: the slowest reply", took, "s")
        sheet.add(
            f"{name}, {width} columns: of the {allowed:g} s allowed",
            100 * took / allowed,
            "%",
            at_most=50,
        )


def main() -> None:
    os.environ[PASSPHRASE_VARIABLE] = PASSPHRASE
    logging.getLogger("flwr").setLevel(logging.ERROR)
    sheet, training = Sheet("padding"), {"label": "died", "rounds": 2, "public-size": ROWS // 2}
    jobs = {"A study": {}, "Logistic regression": {"training": training}}
    jobs["A network"] = {"training": training | {"model": "mlp"}}
    # A node's warm process has done the imports that this first run does.
    measure(None, "", 3, jobs["A network"])
    for width in (10, 100):
        for name, keys in jobs.items():
            measure(sheet, name, width, keys)
    sheet.finish()


if __name__ == "__main__":
    main()
