"""Where a model meets the site's real rows."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from flower_secure.errors import Refusal, SettingError

# Torch's switches for rounding products or sums more coarsely than their type, with the values that
# do not and the one to set. A parent stands before those that inherit from it.
_ALL: Any = torch.backends
_MATMUL, _CUDNN, _MKLDNN = _ALL.cuda.matmul, _ALL.cudnn, _ALL.mkldnn
_SWITCHES: dict[str, list[tuple[Any, str, tuple[object, ...]]]] = {
    "cpu": [],
    "cuda": [
        (_MATMUL, f"allow_{x}_reduced_precision_reduction", (False,)) for x in ("fp16", "bf16")
    ],
}
if torch.__version__ >= "2.9":
    for _kind, _owners in {
        "cpu": (_ALL, _MKLDNN.matmul, _MKLDNN.conv, _MKLDNN.rnn),
        "cuda": (_ALL, _CUDNN, _MATMUL, _CUDNN.conv, _CUDNN.rnn),
    }.items():
        _SWITCHES[_kind] += [(owner, "fp32_precision", ("none", "ieee")) for owner in _owners]
    _SWITCHES["cuda"] += [(_MATMUL, "allow_fp16_accumulation", (False,))]
else:
    _SWITCHES["cuda"] += [(owner, "allow_tf32", (False,)) for owner in (_MATMUL, _CUDNN)]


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
def full_precision(device: torch.device) -> Iterator[None]:
    """Turn off TF32, autocast and their like for the block."""
    with ExitStack() as restore, torch.autocast(device.type, enabled=False):
        for owner, name, exact in _SWITCHES[device.type]:
            if (before := getattr(owner, name)) not in exact:
                setattr(owner, name, exact[-1])
                restore.callback(setattr, owner, name, before)
        yield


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
