"""Studies among five real nodes behind a proxy, through cuts, kills and a restored backup.

    SOAK_JOBS=30 pytest -s tests/consortium/test_soak.py

The seed fixes the faults and their places in the traffic, but not how the processes interleave.
"""

import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pandas as pd
import psutil
import pytest
from flwr.app import ConfigRecord, Message, RecordDict

from flower_secure.analyses import rehearse_study
from flower_secure.consortium.running import read_job, run_job
from flower_secure.consortium.status import ask_own
from flower_secure.errors import RoundError
from flower_secure.flower import fab
from flower_secure.flower.own_run import own_run
from flower_secure.privacy.accounting import spent_epsilon
from flower_secure.trust.identity import unlock_identity
from tests.consortium.parties import NAMES, Parties, command
from tests.consortium.proxy import Proxy
from tests.deployment.federation import free_port

pytestmark = pytest.mark.slow

JOBS, SEED = int(os.environ.get("SOAK_JOBS", "3")), 1
SITES = (*NAMES, "east", "centre")
DEATHS = {"name": "table", "kind": "describe", "columns": ["died"]}
EPSILON, CUT_SHARE, TIMEOUT_SECONDS = 0.4, 0.01, 120
# A study's messages are too small for a leak to show, so runs with large ones are abandoned too.
# They must far outweigh the 20 MB or so by which a new SuperLink grows in its first jobs.
BALLAST_BYTES, BALLAST_RUNS = 2_000_000, max(2, 120 // JOBS)


class Soak:
    def __init__(self, folder, stack):
        self.folder, self.stack, self.running = folder, stack, {}
        self.rng, self.counts, self.port = random.Random(SEED), Counter(), free_port()
        self.parties = parties = Parties.form(folder, f"127.0.0.1:{self.port}")
        parties.admit(*map(parties.join, SITES[len(NAMES) :]))
        self.proxy = stack.enter_context(Proxy(self.port))
        self.start("hub")
        for name in SITES:
            parties.accept(name)
            command("site", "start", "--dir", folder / name, "--proxy", self.proxy.url, "--systemd")
            policy = parties.site(name).policy
            policy.write_text(f"reply-seconds = 0\n{policy.read_text()}")
            self.start(name)
        self.signer = unlock_identity(parties.hub.identity, None)
        self.await_everyone()

    def start(self, name):
        words = ["consortium", "serve"] if name == "hub" else ["site", "start", "--dir"]
        program = [sys.executable, "-c", "from flower_secure.cli.main import main; main()"]
        with (self.folder / f"{name}.log").open("a") as log:
            process = subprocess.Popen(
                [*program, *words, self.folder / name], stdout=log, stderr=log
            )
        self.running[name] = self.stack.enter_context(process)
        self.stack.callback(process.kill)

    def kill(self, name):
        self.running[name].kill()
        self.running[name].wait()

    def await_everyone(self):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not (about := ask_own(self.parties.hub)) or len(about.connected) < len(SITES):
            assert time.monotonic() < deadline
            time.sleep(0.5)

    def restart(self, name):
        self.kill(name)
        self.start(name)

    def restore(self, name):
        self.kill(name)
        shutil.rmtree(self.folder / name)
        shutil.copytree(self.folder / "backup", self.folder / name)
        self.start(name)
        assert self.running[name].wait(TIMEOUT_SECONDS) == 1
        assert "site repair" in (self.folder / f"{name}.log").read_text()
        assert "is charged in full" in command(
            "site", "repair", "--dir", self.folder / name, "--yes"
        )
        self.start(name)

    def run(self, job, out, fault):
        """Run a job while connections are cut, and do `fault` at some point of its traffic."""
        pieces, place, due = itertools.count(), self.rng.randrange(100, 600), threading.Event()
        draws = random.Random(self.rng.random())

        def cuts():
            if next(pieces) == place:
                due.set()
            self.counts["connections cut"] += (is_cut := draws.random() < CUT_SHARE)
            return is_cut

        def show(line):
            self.counts["interruptions"] += line.startswith("Interrupted")

        self.proxy.cuts = cuts
        with ThreadPoolExecutor() as pool:
            done = pool.submit(lambda: due.wait(TIMEOUT_SECONDS) and fault())
            try:
                words = {"timeout": TIMEOUT_SECONDS, "anew": False, "show": show}
                return run_job(self.parties.hub, job, self.signer, out, **words)
            except RoundError as error:
                return [str(error)]
            finally:
                assert due.is_set(), "the job ended before its fault"
                done.result()

    def charges(self, name):
        return Counter(event for run in self.parties.statement(name).runs for event in run.events)

    def superlink_megabytes(self):
        for _ in range(BALLAST_RUNS):
            address = self.parties.hub.running_at()
            with own_run(address, fab.without_code({}), {}) as (grid, context):
                ballast = RecordDict({"a": ConfigRecord({"b": os.urandom(BALLAST_BYTES)})})
                grid.push_messages([Message(ballast, context.node_id, "query")])
        return psutil.Process(self.running["hub"].pid).memory_info().rss / 1e6


def schedule(rng):
    """Name each job's fault. The SuperLink is killed only early, so that its memory has time."""
    faults = [rng.choice(["node", None, None]) for _ in range(JOBS)]
    for early in range(0, JOBS // 3, 3):
        faults[early] = "hub"
    # The backup is made before the job that precedes this one, which is under ε.
    faults[JOBS // 8 * 4 + 1] = "restore"
    faults[-1] = "node"
    return faults


def test_every_job_ends_rightly_and_no_ledger_forgets(tmp_path):
    with ExitStack() as stack:
        soak = Soak(tmp_path, stack)
        parties, counts, faults = soak.parties, soak.counts, schedule(soak.rng)
        files, restored = [parties.data(name) for name in SITES], soak.rng.choice(SITES)
        rows = pd.concat(map(pd.read_csv, files))
        left, memory = {name: Counter() for name in SITES}, []
        for number, fault in enumerate(faults):
            is_exact = number % 4 in (1, 2)
            out, began = tmp_path / f"out-{number}", time.monotonic()
            plan = parties.plan(DEATHS, epsilon="exact" if is_exact else EPSILON, title=f"{number}")
            parties.approve(plan, *["--exact"] * is_exact, at=SITES)
            if faults[number + 1 :][:1] == ["restore"]:
                shutil.copytree(tmp_path / restored, tmp_path / "backup")
            job, victim = read_job(plan, parties.hub.read_roster()), soak.rng.choice(SITES)
            before = {name: (soak.charges(name), parties.statement(name).exact) for name in SITES}
            act = {
                "node": lambda name=victim: soak.restart(name),
                "hub": lambda: soak.restart("hub"),
                "restore": lambda: soak.restore(restored),
                None: lambda: None,
            }
            failures = soak.run(job, out, act[fault])
            counts[f"fault: {fault}"] += 1
            if fault == "restore":
                assert f"{restored} has not approved this job" in failures[0]
                counts["ended with a named cause"] += 1
            else:
                assert not failures
                results = json.loads((out / "results.json").read_text())
                if is_exact:
                    assert results == rehearse_study(plan, files).as_json()
                else:
                    table = results["analyses"]["table"]
                    # Three margins are six standard errors, and less than one site's rows.
                    assert abs(table["n"] - len(rows)) < 3 * table["n_margin"] < len(rows) / 5
                    died = table["columns"]["died"]["levels"]["yes"]
                    assert abs(died["n"] - sum(rows.died == "yes")) < 3 * died["n_margin"]
                for name, (charges, exact) in before.items():
                    added = soak.charges(name) - charges
                    assert added.total() == (0 if is_exact else results["sums"])
                    assert (parties.statement(name).exact != exact) == is_exact
                    left[name] += added
                counts["right, exact" if is_exact else "right, under ε"] += 1
            for name in SITES:
                statement = parties.statement(name)
                least = spent_epsilon(left[name].elements(), statement.delta)
                assert statement.epsilon >= least - 1e-9 > 0
                if (fault, name) != ("restore", restored):
                    command("site", "withdraw", job.terms.job, "--dir", tmp_path / name)
            soak.await_everyone()
            memory = [*memory * (fault != "hub"), soak.superlink_megabytes()]
            print(
                f"{time.monotonic() - began:.0f} s, {memory[-1]:.0f} MB, {dict(counts)}", flush=True
            )
    ballast = (len(memory) - 1) * BALLAST_RUNS * BALLAST_BYTES / 1e6
    print(f"{memory[0]:.0f} to {memory[-1]:.0f} MB, with {ballast:.0f} MB abandoned")
    assert counts["connections cut"] > JOBS
    assert memory[-1] - memory[0] < ballast / 3
