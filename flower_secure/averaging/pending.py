"""A site's update, kept until the sum that holds it is opened: it may need a second attempt."""

import msgpack
import numpy as np

from flower_secure.averaging.form import starts_of
from flower_secure.averaging.update import Update
from flower_secure.encoding.model import Model, raw_bytes
from flower_secure.protocol.base import Memory
from flower_secure.sums.messages import TensorForm
from flower_secure.sums.work import pending_names

_SIZE_BYTES = 8


class PendingUpdate:
    """Holds the latest update of one purpose, under a label that says what it was made for."""

    def __init__(self, memory: Memory, purpose: str) -> None:
        self._memory, (self._update, self._label) = memory, pending_names(purpose)

    def put(self, label: bytes, update: Update) -> None:
        """Keep this update in place of any other."""
        self._memory.update({self._label: label, self._update: pack(update)})

    def drop(self) -> None:
        """Forget the update."""
        for name in (self._label, self._update):
            self._memory.pop(name, None)

    def get(self, label: bytes, model: Model) -> Update | None:
        """Return the update that was kept under this label."""
        if self._memory.get(self._label) != label:
            return None
        return unpack(self._memory[self._update], model)


def pack(update: Update) -> bytes:
    """Write an update. Every number is a float, so the length says nothing of the values."""
    types = [(tensor.dtype.str, tensor.size) for tensor in update.tensors]
    metrics = {name: np.asarray(value, float).tolist() for name, value in update.metrics.items()}
    form = update.form and [each.model_dump() for each in update.form]
    facts = msgpack.packb([float(update.weight), metrics, types, update.starts is not None, form])
    return b"".join([*map(raw_bytes, update.tensors), facts, len(facts).to_bytes(_SIZE_BYTES)])


def unpack(data: bytes, model: Model) -> Update:
    """Undo `pack`, with flat views of the tensors."""
    size = int.from_bytes(data[-_SIZE_BYTES:])
    weight, metrics, types, relative, written = msgpack.unpackb(
        data[-_SIZE_BYTES - size : -_SIZE_BYTES]
    )
    at, tensors = 0, []
    for dtype, count in types:
        tensors.append(np.frombuffer(data, dtype, count, at))
        at += tensors[-1].nbytes
    form = written and tuple(map(TensorForm.model_validate, written))
    starts = [start.ravel() for start in starts_of(model, form).values()] if relative else None
    return Update(weight, metrics, tensors, starts, form=form)
