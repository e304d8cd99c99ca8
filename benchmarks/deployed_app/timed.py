"""An app that imports torch, and times its rounds. No real site may answer in clear as it does."""

import json
import time
from pathlib import Path

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg, Strategy


def chosen_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    if not context.run_config["secure"]:
        return call_next(message, context)
    from flower_secure.clients import secure_mod

    return secure_mod(message, context, call_next)


client = ClientApp(mods=[chosen_mod])
server = ServerApp()


@client.train()
def train(message: Message, context: Context) -> Message:
    time.sleep(float(context.run_config["sleep"]))
    model = message.content.array_records["arrays"].to_torch_state_dict()
    arrays = ArrayRecord({name: x + 0.01 * torch.randn_like(x) for name, x in model.items()})
    content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 100})})
    return Message(content, reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    config, marks = context.run_config, []
    folder = Path(str(config["folder"]))
    strategy: Strategy = FedAvg(fraction_evaluate=0, min_train_nodes=3, min_available_nodes=3)
    if config["secure"]:
        from flower_secure.strategies import SecretShareStrategy

        strategy = SecretShareStrategy(
            strategy,
            roster=folder / "coordinator/roster.json",
            identity=folder / "coordinator/identity.json",
            passphrase_file=folder / "passphrase",
        )
    result = strategy.start(
        grid,
        ArrayRecord([np.zeros(int(config["values"]), np.float32)]),
        int(config["rounds"]),
        evaluate_fn=lambda *_: marks.append((time.monotonic(), time.process_time())),
    )
    assert len(result.train_metrics_clientapp) == config["rounds"], "a round failed"
    (folder / "rounds.json").write_text(json.dumps(np.diff(marks, axis=0).tolist()))
