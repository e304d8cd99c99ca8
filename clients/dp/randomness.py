"""Keeps dropout unpredictable: with known masks, one row would shift those of all later rows."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from flower_secure.crypto.stream import Stream

# In the CPU generator's state, the Mersenne Twister's 624 words follow a header of three.
_TWISTER = slice(3, 3 + 624)
# The axes of a batch, for the functions that drop whole channels.
_AXES: dict[object, int] = {
    functional.dropout1d: 3,
    functional.dropout2d: 4,
    functional.dropout3d: 5,
}


@contextmanager
def fresh_generators(device: torch.device) -> Iterator[None]:
    """Give torch's generators a state from the operating system, and restore them afterwards."""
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
