"""A step of DP-SGD on one CPU thread, beside each mode of Opacus that can train the model."""

import copy
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from flwr.app import Context, RecordDict
from opacus import PrivacyEngine
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import BertConfig, BertForSequenceClassification

from benchmarks.figures import Sheet, median_ratio
from flower_secure.clients import DPClient
from flower_secure.clients.dp.check import checked_clipper
from flower_secure.clients.dp.loss import RowLoss
from flower_secure.clients.dp.reading import read_table
from flower_secure.privacy.noise import poisson_sample

ROWS, TRIALS, CLASSES = 1300, 5, 10
MODES = ("hooks", "ghost", "functorch", "ew")
Steps = Callable[[], object]


@dataclass(frozen=True)
class Case:
    model: nn.Module
    features: Tensor
    batch: int
    steps: int
    labels = torch.arange(ROWS) % CLASSES


class Logits(nn.Module):
    """Opacus's ghost mode takes no dataclass."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.inner(tokens).logits
        return logits


def cases() -> dict[str, Case]:
    """The encoder has the shape of all-MiniLM-L6-v2, and random weights."""
    mlp = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, CLASSES))
    cnn = nn.Sequential(
        *(nn.Conv2d(1, 16, 8, 2, padding=3), nn.ReLU(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.MaxPool2d(2, 1), nn.Flatten()),
        *(nn.Linear(512, 32), nn.ReLU(), nn.Linear(32, CLASSES)),
    )
    shape = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    encoder = BertForSequenceClassification(BertConfig(**shape, num_labels=CLASSES))
    lora = get_peft_model(encoder, LoraConfig(task_type="SEQ_CLS", r=4))
    return {
        "784-128-10 MLP, batch 64": Case(mlp, torch.rand(ROWS, 784), 64, 100),
        "CNN of 26,000 weights, batch 64": Case(cnn, torch.rand(ROWS, 1, 28, 28), 64, 50),
        "LoRA, 32 tokens, batch 16": Case(Logits(lora), torch.randint(999, (ROWS, 32)), 16, 20),
    }


def our_steps(case: Case) -> Steps:
    """A whole `fit`: the self-check and the accounting are counted with its steps."""
    client = DPClient(
        copy.deepcopy(case.model),
        case.features,
        case.labels,
        context=Context(1, 1, {}, RecordDict(), {}),
        epsilon=8.0,
        rounds=TRIALS + 1,
        steps_per_round=case.steps,
        batch_size=case.batch,
        clipping_norm=1.0,
        learning_rate=0.01,
        public_size=ROWS,
        device="cpu",
        trainable_only=True,
    )
    first = client.get_parameters({})
    return lambda: client.fit(first, {})


def our_check(case: Case) -> Steps:
    """The check before training, which each `fit` makes once."""
    rows = read_table(case.model, case.features, case.labels)
    return lambda: checked_clipper(
        *(case.model, RowLoss(None), rows, 1.0, torch.device("cpu")),
        rows_at_once=None,
        has_policy=False,
        has_ledger=False,
    )


def opacus_steps(case: Case, mode: str) -> Steps:
    """Batches come by indexing, which spares it the loader."""
    model, loss = copy.deepcopy(case.model).train(), nn.CrossEntropyLoss()
    private, optimizer, *more = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.01),
        criterion=loss,
        data_loader=DataLoader(TensorDataset(case.features, case.labels), batch_size=case.batch),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        grad_sample_mode=mode,
    )
    criterion = more[0] if mode == "ghost" else loss

    def run() -> None:
        for _ in range(case.steps):
            rows = torch.from_numpy(poisson_sample(ROWS, case.batch / ROWS))
            optimizer.zero_grad()
            criterion(private(case.features[rows]), case.labels[rows]).backward()
            optimizer.step()

    return run


def seconds(run: Steps) -> float:
    started = time.process_time()
    run()
    return time.process_time() - started


def race(sheet: Sheet, name: str, case: Case) -> None:
    ours, theirs, first_times = our_steps(case), {}, {}
    ours()
    for mode in MODES:
        try:
            theirs[mode] = opacus_steps(case, mode)
            first_times[mode] = seconds(theirs[mode])
        except Exception as error:
            print(f"{name}: Opacus's {mode} mode fails with {type(error).__name__}")
    close = [mode for mode, took in first_times.items() if took < 1.3 * min(first_times.values())]
    # Taking turns spreads the machine's drift over all.
    runs = [ours, our_check(case), *(theirs[mode] for mode in close)]
    turns = [[seconds(run) for run in runs] for _ in range(TRIALS)]
    own, checks, *others = zip(*turns, strict=True)
    mode, best = min(zip(close, others, strict=True), key=lambda each: statistics.median(each[1]))
    for who, times in (("`DPClient`", own), (f"Opacus's best mode, {mode}", best)):
        sheet.add(f"{name}: {who}", 1000 * statistics.median(times) / case.steps, "ms")
    sheet.add(f"{name}: ours over Opacus's", median_ratio(own, best), "×", at_most=1)
    steps = [whole - check for whole, check in zip(own, checks, strict=True)]
    sheet.add(f"{name}: the same without the check", median_ratio(steps, best), "×")


def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    sheet = Sheet("dp_step")
    for name, case in cases().items():
        race(sheet, name, case)
    sheet.finish()


if __name__ == "__main__":
    main()
