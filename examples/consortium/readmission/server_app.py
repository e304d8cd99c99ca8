"""The coordinator."""

from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from flower_secure.strategies import PaillierStrategy
from readmission.task import TRUE_WEIGHTS

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    folder = Path(str(context.run_config["folder"]))
    strategy = PaillierStrategy(
        FedAvg(fraction_evaluate=0.0, min_train_nodes=3, min_available_nodes=3),
        roster=folder / "keys/roster.json",
        key=folder / "keys/key.json",
        identity=folder / "keys/identity.json",
        passphrase_file=str(context.run_config["passphrase-file"]),
        audit_log=folder / "audit.jsonl",
        transcripts=folder / "transcripts",
    )
    initial = ArrayRecord([np.zeros_like(TRUE_WEIGHTS)])
    result = strategy.start(grid, initial, int(context.run_config["rounds"]))
    np.save(folder / f"model-{context.run_id}.npy", result.arrays.to_numpy_ndarrays()[0])
