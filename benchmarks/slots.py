"""What a site with a policy pays for its slots, beside the clipped sum of version 0.1.0."""

import importlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from benchmarks.figures import ROOT, Sheet, median_ratio
from flower_secure.clients.dp.check import checked_clipper
from flower_secure.clients.dp.loss import RowLoss
from flower_secure.clients.dp.reading import read_table

RELEASED, TURNS, SECONDS_A_TURN = "d302cd5", 9, 0.1
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Case:
    model: nn.Module
    shape: tuple[int, ...]
    rows: int
    # None is a table without patient ids.
    rows_a_patient: int | None = None

    def table(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        numbers = torch.arange(self.rows)
        patients = self.rows_a_patient and numbers // self.rows_a_patient
        return torch.randn(self.rows, *self.shape), numbers % 2, patients  # type: ignore[return-value]


def cases() -> dict[str, Case]:
    from flower_secure.training.networks import HeadModule

    logistic, head = nn.Linear(13, 1), HeadModule(768, 1)
    nn.init.normal_(head.centre.weight)
    head.begin_round()
    small = nn.Sequential(nn.Linear(30, 32), nn.ReLU(), nn.Linear(32, 1))
    large = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    cnn = nn.Sequential(
        *(nn.Conv2d(1, 16, 8, 2, padding=3), nn.ReLU(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.MaxPool2d(2, 1), nn.Flatten()),
        *(nn.Linear(512, 32), nn.ReLU(), nn.Linear(32, 10)),
    )
    return {
        "Logistic, 200 rows": Case(logistic, (13,), 200),
        "Logistic, 1,000 rows": Case(logistic, (13,), 1000),
        "30-32-1 MLP, 200 rows": Case(small, (30,), 200),
        "30-32-1 MLP, 1,000 rows": Case(small, (30,), 1000),
        "30-32-1 MLP, 500 patients of 2 rows": Case(small, (30,), 1000, 2),
        "784-128-10 MLP, 64 rows": Case(large, (784,), 64),
        "784-128-10 MLP, 1,000 rows": Case(large, (784,), 1000),
        "784-128-10 MLP, 32 patients of 2 rows": Case(large, (784,), 64, 2),
        "Image head, 1,000 rows": Case(head, (768,), 1000),
        "Image head, 2,000 patients of 2 rows": Case(head, (768,), 4000, 2),
        "CNN, 64 rows": Case(cnn, (1, 28, 28), 64),
        "CNN, 128 patients of 2 rows": Case(cnn, (1, 28, 28), 256, 2),
    }


def released_client() -> ModuleType:
    """Import the released client from git's history, and put today's modules back."""

    def take_out() -> dict[str, ModuleType]:
        names = [name for name in sys.modules if name.partition(".")[0] == "flower_secure"]
        return {name: sys.modules.pop(name) for name in names}

    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASED], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        Path(folder, "clients").rename(Path(folder, "flower_secure", "clients"))
        own = take_out()
        sys.path.insert(0, folder)
        client = importlib.import_module("flower_secure.clients.dp.client")
        sys.path.remove(folder)
        take_out()
        sys.modules.update(own)
    if not str(client.__file__).startswith(folder):
        sys.exit("The released code could not be imported beside today's.")
    return client


def sums(case: Case, old: ModuleType) -> list[Callable[[], torch.Tensor]]:
    """The released sum as `DPClient` set it up without a ledger, ours, and ours in slots."""
    model, data, by_patient = case.model, case.table(), case.rows_a_patient is not None
    rows, loss = old.read_table(model, *data), old.RowLoss(None)
    method = old.choose_clipper(model, loss, rows, by_patient=by_patient)
    released = method.clipper(model, loss, 1.0, CPU)
    released.rows_at_once = min(released.rows_at_once, method.rows_at_once)
    released.draws_full_masks = True
    table = read_table(model, *data)
    plain, slotted = (
        checked_clipper(
            *(model, RowLoss(None), table, 1.0, CPU),
            rows_at_once=None,
            has_policy=has_policy,
            has_ledger=has_policy,
        )
        for has_policy in (False, True)
    )
    return [
        lambda: released.clipped_sum(rows),
        lambda: plain.clipped_sum(table),
        lambda: slotted.clipped_sum(table),
    ]


def seconds(run: Callable[[], object]) -> float:
    started, calls = time.process_time(), 0
    while (took := time.process_time() - started) < SECONDS_A_TURN:
        run()
        calls += 1
    return took / calls


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    sheet, old = Sheet("slots"), released_client()
    for name, case in cases().items():
        runs = sums(case, old)
        expected, *ours = (run() for run in runs)
        if any((total - expected).norm() > 1e-3 * expected.norm() for total in ours):
            sys.exit(f"{name}: the sums differ")
        released, plain, slotted = zip(*([*map(seconds, runs)] for _ in range(TURNS)), strict=True)
        sheet.add(f"{name}: 0.1.0", 1000 * statistics.median(released), "ms")
        sheet.add(f"{name}: no policy, over that", median_ratio(plain, released), "×", at_most=1)
        sheet.add(f"{name}: in slots, over that", median_ratio(slotted, released), "×", at_most=3)
    sheet.finish()


if __name__ == "__main__":
    main()
