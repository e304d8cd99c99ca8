"""A consortium's folders, made by the real commands in this process."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import tomli_w
from typer.testing import CliRunner

from flower_secure.cli.main import app
from flower_secure.consortium.folders import CoordinatorFolder, SiteFolder
from flower_secure.privacy.ledger_statement import read_statements

NAMES = ("north", "south", "west")
SCHEMA = """format = 1
decimal = "."
patient_column = "mrn"
columns = [
  { name = "mrn", type = "unused", tier = "identifier" },
  { name = "age", type = "number", range = [0, 110] },
  { name = "arm", type = "category", categories = ["A", "B"] },
  { name = "died", type = "category", categories = ["no", "yes"] },
]
"""
ODDS = {"name": "odds", "kind": "regression", "outcome": "died", "covariates": ["age", "arm"]}
TABLE = {"name": "table", "kind": "describe", "columns": ["age", "died"]}


def command(*words, answer=None):
    ended = CliRunner().invoke(app, list(map(str, words)), input=answer, catch_exceptions=False)
    return ended.output


def write_patients(path, seed, count=400):
    """The rows are generated."""
    rng = np.random.default_rng(seed)
    age, arm = rng.normal(60, 12, count).round(), rng.choice(["A", "B"], count)
    died = np.where(rng.logistic(size=count) < (age - 65) / 15, "yes", "no")
    ids = seed * count + np.arange(count)
    pd.DataFrame({"mrn": ids, "age": age, "arm": arm, "died": died}).to_csv(path, index=False)
    return path


@dataclass
class Parties:
    folder: Path

    @classmethod
    def form(cls, folder, address="127.0.0.1:1"):
        parties = cls(folder)
        (folder / "schema.toml").write_text(SCHEMA)
        command("consortium", "create", folder / "hub", "--address", address)
        parties.admit(*map(parties.join, NAMES))
        for name in NAMES:
            parties.accept(name)
        return parties

    @property
    def hub(self):
        return CoordinatorFolder.at(self.folder / "hub")

    def site(self, name):
        return SiteFolder.at(self.folder / name)

    def data(self, name):
        return self.folder / f"{name}.csv"

    def join(self, name, hub="hub", folder=None):
        data, folder = write_patients(self.data(name), sum(name.encode())), folder or name
        words = ["--dir", self.folder / folder, "--name", name, "--data", data, "--epsilon-cap", 3]
        command("site", "join", self.folder / hub / "invitation.json", *words)
        return self.folder / folder / "card.json"

    def admit(self, *cards):
        return command("consortium", "admit", self.hub.folder, *cards).splitlines()[-1]

    def accept(self, name, roster=None, fingerprint=None):
        """Do all that `site start` does, short of running the node."""
        roster = roster or self.hub.roster
        fingerprint = fingerprint or json.loads(roster.read_text())["fingerprint"]
        words = ["--roster", roster, "--fingerprint", fingerprint, "--systemd"]
        return command("site", "start", "--dir", self.folder / name, *words)

    def plan(self, *analyses, epsilon=1.0, file="plan.toml", **keys):
        tables = {} if "training" in keys else {"analysis": analyses or [TABLE]}
        fields = {"format": 1, "schema": "schema.toml", "epsilon": epsilon, **keys, **tables}
        (self.folder / file).write_text(tomli_w.dumps(fields))
        return self.folder / file

    def approve(self, plan, *flags, at=NAMES):
        words = ["site", "approve", plan, "--yes", *flags, "--dir"]
        return [command(*words, self.folder / name) for name in at][-1]

    def refusals(self, name, file="audit.jsonl"):
        lines = map(json.loads, (self.folder / name / file).read_text().splitlines())
        return [line["code"] for line in lines if line["event"] == "refusal"]

    def statement(self, name):
        (statement,) = read_statements(self.site(name).ledger)
        return statement
