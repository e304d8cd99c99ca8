"""What `secure_mod` and the code inside it tell each other, past Flower's records."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flower_secure.encoding.model import Model, Tensor
from flower_secure.privacy.sum_noise import NoiseTerms
from flower_secure.sums.gate import Gate
from flower_secure.sums.messages import Metrics
from flower_secure.sums.release import Noised
from flower_secure.sums.site import Result, Task

_log = logging.getLogger("flwr.secure")


@dataclass(repr=False)
class Handoff:
    """One call of a site's own code.

    Attributes
    ----------
    gate, task
        The site's rules, and what it was asked.
    terms, min_sites, round
        The noise that the round's plan calls for, if any, the fewest sites in its sum, and its
        number.
    has_dp_client
        Set when a `DPClient` is built, whose refusals may reach the coordinator.
    noised
        Set by `DPClient` to what it released: under terms an `Update`, and otherwise a `Result`.
    histogram
        Set by `DPClient` to the metric for an AUC, which Flower's `evaluate` cannot return.
    changed_start
        Whether `DPClient` began from other weights than those that were sent.
    respondent
        Set by the code that answers an analysis, to the `Respondent` of a bounded sum.
    """

    gate: Gate
    task: Task
    terms: NoiseTerms | None = None
    min_sites: int = 2
    round: int = 0
    has_dp_client: bool = False
    noised: Noised[Any] | None = None
    histogram: Metrics = field(default_factory=dict)
    changed_start: bool = False
    respondent: Any = None

    def run(self) -> Result | None:
        """Call the site's code. Give None if it failed after it had handed its work over.

        Only a site with a ledger overlooks such a failure, which its rows may have caused.
        """
        try:
            with offering(self):
                return self.task.run()
        except Exception:
            if self.gate.rules.ledger is None or (self.noised, self.respondent) == (None, None):
                raise
            _log.exception("The app failed after its work was done, which is sent all the same.")
            return None

    def note_start(self, weights: Model) -> None:
        """Note the weights that `DPClient` starts from: the global model, or its own last."""
        trained = self.noised and self.noised.value.tensors
        self.changed_start |= not same_tensors(trained or self.task.model, weights)


def lined_up(tensors: Model, names: Sequence[str]) -> dict[str, Tensor] | None:
    """Give tensors these names, in order if their own differ. None if their number does."""
    if tensors.keys() == set(names):
        return {name: tensors[name] for name in names}
    return dict(zip(names, tensors.values(), strict=True)) if len(tensors) == len(names) else None


def same_tensors(given: Model, own: Model) -> bool:
    """Tell whether the given tensors, in the types of our own, are those."""
    paired = lined_up(given, list(own))
    return paired is not None and all(
        np.array_equal(paired[name].astype(tensor.dtype, copy=False), tensor, equal_nan=True)
        for name, tensor in own.items()
    )


_current: ContextVar[Handoff | None] = ContextVar("handoff", default=None)


def current() -> Handoff | None:
    """Return the handoff of the call in progress, or None outside `secure_mod`."""
    return _current.get()


@contextmanager
def offering(handoff: Handoff) -> Iterator[Handoff]:
    """Open a handoff to the code that runs in the block."""
    token = _current.set(handoff)
    try:
        yield handoff
    finally:
        _current.reset(token)
