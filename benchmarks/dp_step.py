"""One step of DP-SGD on the 784-128-10 MLP at batch 64, on one CPU thread, beside Opacus."""

import copy
import statistics
import time
import warnings
from collections.abc import Callable

import torch
from flwr.app import Context, RecordDict
from opacus import PrivacyEngine
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from flower_secure.clients import DPClient
from flower_secure.privacy.noise import poisson_sample

ROWS, BATCH = 6400, 64
STEPS, TRIALS = 100, 7
TARGET = 2 / 3


def our_steps(model: nn.Module, features: Tensor, labels: Tensor) -> Callable[[], object]:
    """A whole `fit`: the self-check and the accounting are counted with its steps."""
    client = DPClient(
        model,
        features,
        labels,
        context=Context(1, 1, {}, RecordDict(), {}),
        epsilon=1.0,
        rounds=TRIALS + 1,
        steps_per_round=STEPS,
        sample_rate=BATCH / ROWS,
        clipping_norm=1.0,
        learning_rate=0.1,
        public_size=ROWS,
        device="cpu",
    )
    return lambda: client.fit(client.get_parameters({}), {})


def opacus_steps(model: nn.Module, features: Tensor, labels: Tensor) -> Callable[[], object]:
    """`make_private` with its defaults. Batches come by indexing, which spares it the loader."""
    private, optimizer, _ = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        data_loader=DataLoader(TensorDataset(features, labels), batch_size=BATCH),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )

    def run() -> None:
        for _ in range(STEPS):
            rows = torch.from_numpy(poisson_sample(ROWS, BATCH / ROWS))
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(private(features[rows]), labels[rows])
            torch.autograd.backward(loss)
            optimizer.step()

    return run


def milliseconds_a_step(run: Callable[[], object]) -> float:
    started = time.process_time()
    run()
    return (time.process_time() - started) / STEPS * 1000


def main() -> None:
    warnings.filterwarnings("ignore", "Secure RNG turned off|Full backward hook is firing")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    data = torch.rand(ROWS, 784), torch.randint(10, (ROWS,))
    runs = {
        "DPClient, secure noise": our_steps(copy.deepcopy(model), *data),
        "Opacus, hooks": opacus_steps(model, *data),
    }
    # Taking turns spreads the machine's drift over both. The first turn warms up.
    turns = [[milliseconds_a_step(run) for run in runs.values()] for _ in range(TRIALS + 1)][1:]
    for name, times in zip(runs, zip(*turns, strict=True), strict=True):
        spread = f"{min(times):.2f} to {max(times):.2f}"
        print(f"{name}: {statistics.median(times):.2f} ms a step ({spread})")
    ratio = statistics.median(ours / theirs for ours, theirs in turns)
    print(f"Ratio: {ratio:.2f} (the target is at most {TARGET:.2f})")
    if ratio > TARGET:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
