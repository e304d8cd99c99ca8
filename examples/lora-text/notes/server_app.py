"""The coordinator."""

import torch
from flwr.app import Array, ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from flower_secure.clients import trainable_part
from flower_secure.strategies import PatientNoise, SecretShareStrategy
from notes.task import CLIPPING_NORM, SAMPLE_RATE, Classifier, load_texts

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    sites, rounds, model = int(config["sites"]), int(config["rounds"]), Classifier(config)
    noise = PatientNoise(
        mode="distributed",
        epsilon=float(config["epsilon"]),
        rounds=rounds,
        public_size=int(config["public-size"]),
        sample_rate=SAMPLE_RATE,
        clipping_norm=CLIPPING_NORM,
        learning_rate=10.0,
        momentum=0.8,
    )
    fedavg = FedAvg(fraction_evaluate=0.0, min_train_nodes=sites, min_available_nodes=sites)
    strategy = SecretShareStrategy(fedavg, noise=noise, min_sites=sites)
    first = ArrayRecord({name: Array(values) for name, values in trainable_part(model).items()})
    result = strategy.start(grid, first, rounds)
    model.load_state_dict(result.arrays.to_torch_state_dict(), strict=False)

    tokens, labels, _ = load_texts(config, None)
    with torch.no_grad():
        right = model.eval()(**tokens).argmax(dim=1) == labels
    trained = sum(weights.nbytes for weights in model.parameters() if weights.requires_grad)
    upload = max(max(report.bytes_up.values()) for report in strategy.reports)
    print(f"test accuracy {right.float().mean():.3f}")
    print(f"largest upload {upload:,} bytes, for {trained:,} bytes of trainable weights")
