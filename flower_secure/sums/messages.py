"""The messages that ask for a site's work, and the meaning of the vector that it adds."""

from typing import Annotated

from pydantic import Field

from flower_secure.privacy.handoff import NoiseTerms
from flower_secure.protocol.messages import Bytes32, Identity, Plan, Share, SiteId, SumId
from flower_secure.protocol.wire import Blob, Message

TRAIN = "train"
QUERY = "query"
RANGES = "train-ranges"
MAX_METRICS = 4096
MAX_METRIC_LENGTH = 1 << 16
MAX_NAME_LENGTH = 200
LEAST_KEEP = 0.001

# The only metrics that leave a site in clear.
DP_SETTINGS = ("dp-epsilon", "dp-delta", "dp-noise-multiplier", "dp-sample-rate", "dp-steps")

Metrics = dict[str, float | list[float]]
DpSettings = Annotated[
    tuple[float | None, ...], Field(min_length=len(DP_SETTINGS), max_length=len(DP_SETTINGS))
]
Seconds = Annotated[float, Field(ge=0)]


class MetricShape(Message):
    """A metric's name, and its length if it is a list."""

    name: Annotated[str, Field(max_length=MAX_NAME_LENGTH)]
    length: Annotated[int, Field(ge=0, le=MAX_METRIC_LENGTH)] | None

    @property
    def size(self) -> int:
        """How many numbers it holds."""
        return 1 if self.length is None else self.length


MetricShapes = Annotated[tuple[MetricShape, ...], Field(max_length=MAX_METRICS)]


class Layout(Message):
    """What a plan's integers stand for."""

    model: Bytes32
    instructions: bytes = b""
    """At the pinned level, a hash of all that is sent with the model."""
    ranges: tuple[Annotated[float, Field(gt=1e-100, lt=1e100)], ...] = ()
    least_weight: float = 0.0
    unbiased: bool = False
    metrics: MetricShapes = ()
    totals: tuple[str, ...] = ()
    """The metrics that are added as they are, not weighted."""
    keep: Annotated[float, Field(ge=LEAST_KEEP, le=1)] = 1.0
    noise: NoiseTerms | None = None

    @property
    def has_public_ranges(self) -> bool:
        """Whether a site's values lack the noise that would make their magnitudes safe to count."""
        return self.noise is not None and self.noise.mode != "local"

    def of_work(self) -> "Layout":
        """Return the settings that a site's work depends on, which all attempts share."""
        varying = ("ranges", "least_weight", "unbiased", "metrics")
        return Layout(**{name: value for name, value in self if name not in varying})


class Parcel(Message):
    """A light site's update, sealed to its relay."""

    sender: Identity
    sealed: Blob
    signature: bytes


class HandOver(Message):
    """Asks a light site to do the round's work, and to seal it to its relay."""

    sum_id: SumId
    layout: Layout
    relay: Identity


class HandedOver(Message):
    """A light site's answer."""

    parcel: Parcel
    dp_settings: DpSettings


class Contribute(Message):
    """Asks a site to do the round's work, if it has not yet, and to add it to a sum."""

    plan: Plan
    brief: Blob
    parcels: tuple[Parcel, ...] = ()


class Contribution(Message):
    """A site's share, or none if its work does not fit the plan."""

    share: Share | None
    in_range: bool
    metrics: MetricShapes
    dp_settings: DpSettings
    relayed: tuple[SiteId, ...] = ()
    """The light sites whose work is now part of this site's."""
    train_seconds: Seconds
    protect_seconds: Seconds
