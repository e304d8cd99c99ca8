"""Distributed against local noise on Diabetes-130, with few sites and with many.

The real strategy, mod and `DPClient` run in one process, with secret sharing.

The data are "Diabetes 130-US Hospitals for Years 1999–2008" by Clore, Cios, DeShazo and Strack
(UCI Machine Learning Repository, doi:10.24432/C5230J, CC BY 4.0). They are not in this repository.
"""

import argparse
import logging
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd
import torch
from flwr.app import Array, ArrayRecord, Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from flower_secure.clients import secure_mod
from flower_secure.simulations.scenarios.nhanes import split_among_sites
from flower_secure.simulations.virtual_site import DirectGrid
from flower_secure.tables.patients import Patients, hold_out
from flower_secure.training.problem import Weights, score
from flower_secure.training.settings import Settings
from flower_secure.training.site_training import train_round
from flower_secure.training.strategy import build_strategy
from flower_secure.training.summary import epsilon_spent
from flower_secure.training.table_recipe import table_recipe
from flower_secure.training.tables import LogisticModel

DEATH_OR_HOSPICE = (11, 13, 14, 19, 20, 21)
# Ranges of ICD-9 codes, the last one included.
DIAGNOSES = {
    "neoplasm": (140, 239),
    "diabetes": (250, 250),
    "circulatory": (390, 459),
    "respiratory": (460, 519),
    "digestive": (520, 579),
    "genitourinary": (580, 629),
    "musculoskeletal": (710, 739),
    "injury": (800, 999),
}


def load_patients(path: Path) -> Patients:
    """Take each patient's first encounter, unless it ended in death or a hospice."""
    table = pd.read_csv(path, keep_default_na=False).sort_values("encounter_id")
    table = table.drop_duplicates("patient_nbr")
    table = table[~table["discharge_disposition_id"].isin(DEATH_OR_HOSPICE)]
    readmitted = table["readmitted"] == "<30"
    return Patients(_features(table).astype(np.float32), readmitted.to_numpy(np.float32))


def _features(table: pd.DataFrame) -> np.ndarray:
    """Scale 33 features by fixed constants, so that no statistic of the rows escapes ε."""
    discharge = table["discharge_disposition_id"]
    diagnosis = np.floor(pd.to_numeric(table["diag_1"], errors="coerce"))
    decade = table["age"].str.extract(r"(\d+)", expand=False).astype(int)
    # Each with its centre and spread: round figures.
    columns = [
        (decade, 60, 30),
        (table["time_in_hospital"], 4, 6),
        (table["num_lab_procedures"], 40, 40),
        (table["num_procedures"], 1.5, 4),
        (table["num_medications"], 15, 16),
        (table["number_diagnoses"], 7, 4),
        (np.log1p(table["number_outpatient"]), 0.1, 1),
        (np.log1p(table["number_emergency"]), 0.1, 0.5),
        (np.log1p(table["number_inpatient"]), 0.1, 0.5),
        (table["gender"] == "Male", 0.5, 1),
        (table["race"] == "Caucasian", 0.75, 1),
        (table["race"] == "AfricanAmerican", 0.2, 1),
        (table["admission_type_id"] == 1, 0.5, 1),  # emergency
        (table["admission_type_id"] == 3, 0.2, 1),  # elective
        (table["admission_source_id"] == 7, 0.5, 1),  # emergency room
        (discharge == 1, 0.6, 1),  # home
        (discharge.isin((2, 5)), 0, 0.5),  # another inpatient institution
        (discharge == 3, 0.1, 1),  # skilled nursing
        (discharge == 6, 0.1, 1),  # home health service
        (discharge == 22, 0, 0.5),  # rehabilitation
        (table["A1Cresult"] != "None", 0.2, 1),
        (table["metformin"] != "No", 0.2, 1),
        (table["insulin"] != "No", 0.5, 1),
        (table["change"] == "Ch", 0.5, 1),
        (table["diabetesMed"] == "Yes", 0.75, 1),
        *((diagnosis.between(*codes), 0.1, 1) for codes in DIAGNOSES.values()),
    ]
    return np.column_stack([(values - centre) / spread for values, centre, spread in columns])


def federate(sites: list[Patients], settings: Settings) -> tuple[Weights, float | None]:
    """Train, and return the model with the ε that the sites report."""
    app, model = ClientApp(mods=[secure_mod]), LogisticModel(sites[0].features.shape[1])
    recipe = table_recipe(settings)

    @app.train()
    def train(message: Message, context: Context) -> Message:
        patients = sites[int(context.node_config["partition-id"])]
        return train_round(message, context, patients, model, recipe, settings)

    strategy = build_strategy(settings, recipe)
    initial = model.initial_weights(settings.seed)
    result = strategy.start(
        cast(Grid, DirectGrid(app, len(sites))),
        ArrayRecord({name: Array(values) for name, values in initial.items()}),
        num_rounds=settings.num_rounds,
    )
    if any(len(report.counted) < len(sites) for report in strategy.reports):
        raise SystemExit("a site was left out of a round, so the figures would mislead")
    weights = {name: array.numpy() for name, array in result.arrays.items()}
    return weights, epsilon_spent(strategy.reports)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="diabetic_data.csv, which may be gzipped")
    parser.add_argument("--sites", type=int, nargs="+", default=[5, 100])
    parser.add_argument("--noise", nargs="+", default=["distributed", "local"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--epsilon", type=float, default=1.0)
    options = parser.parse_args()
    if not options.file.is_file():
        parser.error(f"there is no file at {options.file}")
    logging.getLogger("flwr").setLevel(logging.ERROR)
    torch.set_num_threads(1)  # The tensors are too small to gain from more.

    patients = load_patients(options.file)
    model = LogisticModel(patients.features.shape[1])
    print(f"{len(patients):,} patients, {patients.labels.mean():.1%} readmitted within 30 days")
    for sites in options.sites:
        for noise in options.noise:
            gaps = []
            for seed in options.seeds:
                training, test = hold_out(patients, seed)
                settings = Settings(
                    aggregation="secret-share",
                    noise=noise,
                    epsilon=options.epsilon,
                    sites=sites,
                    seed=seed,
                )
                weights, epsilon = federate(split_among_sites(training, sites), settings)
                ours, pooled = (
                    score(model.logits(fitted, test.features), test.labels)
                    for fitted in (weights, model.pooled_weights(training, seed))
                )
                gaps.append(pooled.auc - ours.auc)
                print(
                    f"{sites} sites, {noise} noise, seed {seed}: AUC {ours.auc:.4f}, pooled "
                    f"{pooled.auc:.4f}, mean risk {ours.mean_risk:.1%}, ε spent {epsilon}",
                    flush=True,
                )
            print(f"{sites} sites, {noise} noise: {np.mean(gaps):.4f} below pooled on average")


if __name__ == "__main__":
    main()
