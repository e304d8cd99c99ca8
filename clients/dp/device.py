"""Where a model meets the site's real rows: the device, its precision, randomness and errors."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from flower_secure.crypto.stream import Stream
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

# In the CPU generator's state, the Mersenne Twister's 624 words follow a header of three.
_TWISTER = slice(3, 3 + 624)
# The axes of a batch, for the functions that drop whole channels.
_AXES: dict[object, int] = {
    functional.dropout1d: 3,
    functional.dropout2d: 4,
    functional.dropout3d: 5,
}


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


@contextmanager
def fresh_generators(device: torch.device) -> Iterator[None]:
    """Give torch's generators a state from the operating system, and restore them afterwards.

    With known dropout masks, one row would shift those of all later rows.
    """
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        # A seed alone would not do: the CPU's generator keeps only 32 bits of it.
        state = torch.default_generator.manual_seed(secrets.randbits(63)).get_state()
        words = state.numpy().view(np.uint64)[_TWISTER]
        words[:] = Stream().words(len(words), np.uint32)
        torch.default_generator.set_state(state)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(secrets.randbits(63))
        yield


class FullDropout(TorchFunctionMode):
    """Draws each entry of a dropout mask from torch's generator.

    Built with MKL, torch itself draws one 32-bit word and expands it into the whole mask.

    Under any such mode torch also takes no shortcut for a transformer's padded rows. One row's
    mask could end that for all the others, and it fails on a row that is all padding.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if (func is functional.dropout or func in _AXES) and kwargs["training"]:
            rows: Tensor = args[0]
            rate = kwargs["p"]
            if 0 < rate < 1 and rows.ndim == _AXES.get(func, rows.ndim):
                shape = rows.shape[:2] + (1,) * (rows.ndim - 2) if func in _AXES else rows.shape
                mask = (torch.rand(shape, device=rows.device) >= rate).to(rows.dtype) / (1 - rate)
                return rows.mul_(mask) if kwargs["inplace"] else rows * mask
        return func(*args, **kwargs)
