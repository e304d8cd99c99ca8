"""Peak memory of a round of `DPClient` that reads every image of a generated `Dataset`."""

import resource
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
from flwr.app import Context, RecordDict
from torch import Tensor, nn
from torch.utils.data import Dataset

from benchmarks.figures import Sheet
from flower_secure.clients import DPClient

SHAPE = (3, 224, 224)
IMAGE_BYTES = 4 * 3 * 224 * 224


class Scans(Dataset[tuple[Tensor, int]]):
    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, place: int) -> tuple[Tensor, int]:
        return torch.full(SHAPE, place / self._count), place % 2


def peak_megabytes(gigabytes: int) -> float:
    count = gigabytes * 10**9 // IMAGE_BYTES
    model = nn.Sequential(nn.AvgPool2d(8), nn.Conv2d(3, 8, 4, 4), nn.Flatten(), nn.Linear(392, 1))
    client = DPClient(
        model,
        Scans(count),
        patients=torch.arange(count) // 4,
        context=Context(1, 1, {}, RecordDict(), {}),
        epsilon=1.0,
        rounds=1,
        steps_per_round=1,
        sample_rate=1.0,
        device="cpu",
    )
    client.fit(client.get_parameters({}), {})
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    sheet = Sheet("dataset_memory")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        small, large = pool.map(peak_megabytes, (1, 10))
    sheet.add("Peak memory with 1 GB of images", small, "MB")
    sheet.add("Peak memory with 10 GB of images", large, "MB")
    sheet.add("The second over the first", large / small, "×", at_most=1.1)
    sheet.finish()


if __name__ == "__main__":
    main()
