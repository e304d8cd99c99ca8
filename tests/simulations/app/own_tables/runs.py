"""A generated table, and runs on it with the app's halves joined in this process."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from typer.testing import CliRunner

from flower_secure.cli.main import app
from flower_secure.simulations.server_app import coordinate
from tests.simulation_grid import grid_for


def visits(patients, first=0):
    """Two rows for each patient. Age tells patients apart, and nearly decides both labels."""
    rng = np.random.default_rng(first)
    age = np.repeat(rng.permutation(np.linspace(30, 80, patients)), 2)
    # Otherwise a draft would leave age out, for giving the label away.
    seems = age + np.repeat(rng.normal(0, 3, patients), 2)
    ids = first + np.arange(2 * patients) // 2
    return pd.DataFrame(
        {
            "patient": ids,
            "ward": np.array(["<script>", "=1+1", "west"])[ids % 3],
            "age": age.round(3),
            "pulse": rng.normal(70, 10, len(age)).round(),
            "died": np.where(seems > 60, "yes", "no"),
            "stage": np.array(["=1+1", "b", "c"])[np.digitize(seems, [45, 62])],
        }
    )


def write(path, frame):
    frame.to_csv(path, index=False)
    return str(path)


def run(settings, grid=None):
    coordinate(grid or grid_for(settings), settings)
    return json.loads(Path(settings.out, "summary.json").read_text())


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
