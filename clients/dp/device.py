"""Where a model meets the site's real rows."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from flower_secure.errors import Refusal, SettingError


def choose_device(device: str | torch.device | None) -> torch.device:
    """Check the user's choice. Without one, prefer a CUDA GPU."""
    has_gpu = torch.cuda.is_available()
    if device is None:
        return torch.device("cuda" if has_gpu else "cpu")
    usable = ["cpu"]
    if has_gpu:
        usable += ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if str(device) not in usable:
        raise SettingError("device", str(device), f"one of {', '.join(usable)}")
    return torch.device(device)


@contextmanager
def withheld_errors(code: str) -> Iterator[None]:
    """Replace an error met on real rows, since torch puts values and batch sizes in its texts."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Refusal) and error.code == "bad-data":
            raise
        raise Refusal(
            code,
            f"the model or the loss raised {type(error).__name__} on the site's rows (its text "
            "may hold data): run them on all rows outside Flower to see it",
        ) from None
