"""A relay's part in a mean: its light sites' updates become part of its own."""

from collections.abc import Collection, Sequence

import numpy as np

from flower_secure.averaging.form import starts_of
from flower_secure.averaging.pending import unpack
from flower_secure.averaging.update import Update
from flower_secure.errors import WireError
from flower_secure.sums.messages import DP_SETTINGS, Metrics
from flower_secure.sums.names import is_total
from flower_secure.sums.task import Result, Task


def read_update(task: Task, content: bytes) -> Update:
    """Read a light site's update, unless it would make the relay's own one decline."""
    try:
        update, model = unpack(content, task.model), starts_of(task.model)
        if update.form is not None:
            raise ValueError("a light site's update has the model's form")
        tensors = {
            name: start + change.reshape(start.shape)
            for (name, start), change in zip(model.items(), update.changes(), strict=False)
        }
    except (ValueError, TypeError):
        raise WireError("it does not fit the model") from None
    wide = {name: start.astype(np.float64) for name, start in model.items()}
    Update.check(Task(task.purpose, wide, task.run), Result(update.weight, tensors))
    return update


def merge(own: Update, others: Sequence[Update], totals: Collection[str]) -> Update:
    """Return the one update that adds to a sum what all of these would."""
    updates = [own, *others]
    weight = sum(update.weight for update in updates)
    shares = [update.weight / weight for update in updates]
    metrics: Metrics = {name: own.metrics[name] for name in DP_SETTINGS if name in own.metrics}
    for name, value in own.metrics.items():
        values = [update.metrics[name] for update in updates if name in update.metrics]
        alike = len(values) == len(updates) and all(np.shape(x) == np.shape(value) for x in values)
        if alike and name not in DP_SETTINGS:
            factors = [1.0] * len(updates) if is_total(name, totals) else shares
            metrics[name] = np.dot(factors, np.array(values)).tolist()
    if own.starts is None or any(update.starts is None for update in others):
        changes = [
            sum(share * change for share, change in zip(shares, tensors, strict=True))
            for tensors in zip(*(update.changes() for update in updates), strict=True)
        ]
        return Update(weight, metrics, [np.asarray(change) for change in changes])
    # Values are kept, since a change from a far larger start has lost their last digits.
    starts, means = [start.ravel() for start in own.starts], []
    for at, start in enumerate(starts):
        parts = zip(shares, updates, strict=True)
        mean = sum(share * each.tensors[at].ravel().astype(np.float64) for share, each in parts)
        untouched = np.all([each.tensors[at].ravel() == start for each in updates], axis=0)
        means.append(np.where(untouched, start, mean))
    return Update(weight, metrics, means, starts)
