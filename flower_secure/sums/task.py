"""A site's own code, as the engine sees it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from flower_secure.encoding.model import Model
from flower_secure.sums.messages import Metrics


@dataclass(frozen=True, repr=False)
class Result:
    """What the site's own code returns."""

    weight: float
    tensors: Model = field(default_factory=dict)
    metrics: Metrics = field(default_factory=dict)
    further: Model = field(default_factory=dict)
    """The arrays of a reply's other records."""


@dataclass(frozen=True)
class Task:
    """The global model, and the site's own code to run on it."""

    purpose: str
    model: Model
    run: Callable[[], Result]
    instructions: bytes = b""
    """A hash of all that came with the model."""
    loss_name: str = "loss"
    """The metric in which the coordinator expects an evaluation's loss."""
    takes_any_form: bool = False
    """Whether the result may have other tensors than the model."""
