"""A site's update, kept until the sum that holds it is opened: it may need a second attempt."""

import json

import numpy as np

from flower_secure.encoding.model import Model, raw_bytes
from flower_secure.protocol.base import Memory
from flower_secure.rounds.work import Update


class Shelf:
    """Holds the latest update of one purpose, under a label that says what it was made for."""

    def __init__(self, memory: Memory, purpose: str) -> None:
        self._memory = memory
        self._names = [f"work/{purpose}/{part}" for part in ("label", "facts", "tensors")]

    def put(self, label: bytes, update: Update) -> None:
        """Keep this update in place of any other."""
        types = [(tensor.dtype.str, tensor.size) for tensor in update.tensors]
        facts = json.dumps([update.weight, update.metrics, types, update.starts is not None])
        parts = (label, facts.encode(), b"".join(map(raw_bytes, update.tensors)))
        self._memory.update(zip(self._names, parts, strict=True))

    def get(self, label: bytes, model: Model) -> Update | None:
        """Return the update that was kept under this label."""
        if self._memory.get(self._names[0]) != label:
            return None
        _, facts, data = (self._memory[name] for name in self._names)
        weight, metrics, types, relative = json.loads(facts)
        at, tensors = 0, []
        for dtype, size in types:
            tensors.append(np.frombuffer(data, dtype, size, at))
            at += tensors[-1].nbytes
        starts = [start.ravel() for start in model.values()] if relative else None
        return Update(weight, metrics, tensors, starts)

    def clear(self) -> None:
        """Forget the update."""
        for name in self._names:
            self._memory.pop(name, None)
