"""What the integers of a model's sum stand for."""

from typing import Annotated

from pydantic import Field

from flower_secure.averaging.extremes import Scale
from flower_secure.privacy.terms import NoiseTerms
from flower_secure.protocol.messages import Bytes32, SiteId
from flower_secure.protocol.wire import Message
from flower_secure.sums.messages import Form, MetricShapes

RANGES = "train-ranges"
LEAST_KEEP = 0.001


class Layout(Message):
    """What a plan's integers stand for."""

    model: Bytes32
    instructions: bytes = b""
    """At the pinned level, a hash of all that is sent with the model."""
    ranges: tuple[Annotated[float, Field(gt=1e-100, lt=1e100)], ...] = ()
    least_weight: float = 0.0
    from_zero: tuple[Annotated[int, Field(ge=0)], ...] = ()
    """The positions of the tensors whose values are sent, in place of their change. A sum of the
    counts alone has a further row for the values of each."""
    unbiased: bool = False
    grouped: bool = False
    """Whether small tensors share their rows in the table of magnitudes."""
    lists_metrics: bool = True
    """False while no site has named its metrics. One that has any then names them, and waits."""
    metrics: MetricShapes = ()
    totals: tuple[str, ...] = ()
    """The metrics that are added as they are, not weighted."""
    scales: Annotated[tuple[Scale, ...], Field(max_length=16)] = ()
    """The metrics whose extremes are asked for."""
    further: bool = False
    """Whether a reply's other records are asked for."""
    form: Form | None = None
    """The tensors that are summed, if they are not the model's."""
    keep: Annotated[float, Field(ge=LEAST_KEEP, le=1)] = 1.0
    carries: bytes = b""
    """Names the round whose held-back values every site adds, if any."""
    noise: NoiseTerms | None = None
    resumes: SiteId | None = None
    """The id of the Flower run that began the training, under which all its parts are booked."""

    @property
    def has_public_ranges(self) -> bool:
        """Whether a site's values lack the noise that would make their magnitudes safe to count."""
        return self.noise is not None and self.noise.mode != "local"

    def of_work(self) -> "Layout":
        """Return the settings that a site's work depends on, which all attempts share."""
        varying = (
            "ranges",
            "least_weight",
            "from_zero",
            "unbiased",
            "grouped",
            "form",
            "metrics",
            "lists_metrics",
        )
        return Layout(**{name: value for name, value in self if name not in varying})
