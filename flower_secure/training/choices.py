"""The values that settings may take, and each scenario's defaults. It imports nothing heavy."""

import csv
import io
import os
from collections.abc import Sequence
from dataclasses import dataclass

from flower_secure.errors import SettingError
from flower_secure.files import refuse_url

AGGREGATIONS = ("paillier", "secret-share", "plain")
SCHEMES = ("packed", "lattice")
NOISES = ("local", "distributed", "central", "off")
SCHEDULES = ("constant", "rising", "falling")
TABLES, IMAGING = "tables", "imaging"
MODELS = ("logistic", "mlp")
# These say which column is which. `positive` and `drop` hold several values, as a line of CSV.
COLUMN_SETTINGS = ("label", "positive", "site_column", "patient_column", "drop")
# The secure sum carries these two. For patients, a round of them is one step, not several.
SUM_NOISES = ("distributed", "central")
# A sum of two shows each the other's update.
LEAST_SAMPLE = 3
# A run config cannot hold None.
AUTO = "auto"
NO_LEDGER = "none"
STUDY_KEY = "study"
# Tells deployed sites how many they are, which a run config may leave open.
SITES_KEY = "sites"
# All that Flower puts in the node config of a virtual site.
PARTITION_KEYS = {"partition-id", "num-partitions"}


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """A scenario's defaults for the settings of the same names, and its limits.

    Attributes
    ----------
    unit, unit_name
        What ε protects, "patient" or "site", and how the output words it.
    fresh_ledgers
        Whether the sites get ledger files for the run when `ledger` is unset.
    takes_files
        Whether `data` may name the user's files.
    sum_rounds_factor
        How many times the rounds a run takes under distributed or central noise.
    """

    aggregation: str
    scheme: str = "packed"
    epsilon: float = 0.5
    sites: int = 5
    rounds: int = 10
    bits: int | None = None
    fraction: float = 1.0
    dropout: float = 0.0

    most_sites: int = 500
    unit: str = "patient"
    unit_name: str = "patient at one site"
    fresh_ledgers: bool = True
    takes_files: bool = False
    sum_rounds_factor: int = 5


SCENARIOS = {
    "nhanes": Scenario(aggregation="paillier", rounds=25, sum_rounds_factor=2),
    "imaging": Scenario(
        aggregation="paillier",
        scheme="lattice",
        rounds=5,
        takes_files=True,
    ),
    "iot": Scenario(
        aggregation="secret-share",
        epsilon=4.0,
        sites=1000,
        bits=8,
        fraction=0.1,
        dropout=0.1,
        most_sites=10_000,
        unit="site",
        unit_name="device",
        # Syncing a thousand files to disk, only to remove them, can take a minute.
        fresh_ledgers=False,
    ),
    "mlp": Scenario(
        aggregation="secret-share",
        scheme="lattice",
        epsilon=1.0,
        unit_name="image at one site",
    ),
    "tables": Scenario(
        aggregation="paillier",
        epsilon=1.0,
        rounds=25,
        takes_files=True,
        sum_rounds_factor=2,
    ),
}
# The imaging scenario, where a backbone is named.
IMAGE_HEAD = Scenario(aggregation="paillier", takes_files=True, sum_rounds_factor=1)


def join_files(paths: Sequence[str]) -> str:
    for path in paths:
        if os.pathsep in path:
            refuse_url(path)
            raise SettingError("data", path, f"a path without {os.pathsep!r}")
    return os.pathsep.join(paths)


def join_values(values: Sequence[str] | None) -> str | None:
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(values or ())
    return line.getvalue() or None


def split_values(line: str | None) -> list[str]:
    rows = csv.reader((line or "").splitlines(), skipinitialspace=True)
    return [value for row in rows for value in row]
