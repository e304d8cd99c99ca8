"""The messages that ask for a site's work, whatever the sum is for, and the names in them."""

from collections.abc import Collection
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from flower_secure.privacy.account import EVALUATE as EVALUATE
from flower_secure.privacy.account import TRAIN as TRAIN
from flower_secure.protocol.messages import Identity, Plan, Share, SiteId, SumId
from flower_secure.protocol.wire import Blob, Message

QUERY = "query"
OUTLIER, TOO_HEAVY = "outlier", "too-heavy"
MAX_METRICS = 4096
MAX_METRIC_LENGTH = 1 << 16
MAX_NAME_LENGTH = 200

# The only metrics that leave a site in clear.
DP_SETTINGS = ("dp-epsilon", "dp-delta", "dp-noise-multiplier", "dp-sample-rate", "dp-steps")
AUC_HISTOGRAM = "auc-histogram"
"""`DPClient`'s counts by outcome and risk, and last the variance of their noise. They add up."""

Metrics = dict[str, float | list[float]]
DpSettings = Annotated[
    tuple[float | None, ...], Field(min_length=len(DP_SETTINGS), max_length=len(DP_SETTINGS))
]
NO_DP_SETTINGS = (None,) * len(DP_SETTINGS)
Seconds = Annotated[float, Field(ge=0)]

_NAME_SEPARATOR = "\x1f"

# A weighted mean, a total, an array as a list of numbers, or a count of sites in each step.
NameKind = Literal["mean", "total", "array", "steps"]


class MetricShape(Message):
    """A metric's name, and its length if it is a list."""

    name: Annotated[str, Field(max_length=MAX_NAME_LENGTH)]
    length: Annotated[int, Field(ge=0, le=MAX_METRIC_LENGTH)] | None

    @property
    def size(self) -> int:
        """How many numbers it holds."""
        return 1 if self.length is None else self.length


MetricShapes = Annotated[tuple[MetricShape, ...], Field(max_length=MAX_METRICS)]


class TensorForm(Message):
    """A tensor's name, shape and type."""

    name: str
    shape: Annotated[tuple[Annotated[int, Field(ge=0, lt=1 << 32)], ...], Field(max_length=32)]
    dtype: Annotated[str, Field(pattern="^(bool|u?int(8|16|32|64)|float(16|32|64))$")]


Form = tuple[TensorForm, ...]


class Parcel(Message):
    """A light site's update, sealed to its relay."""

    sender: Identity
    sealed: Blob
    signature: bytes


class HandOver(Message):
    """Asks a light site to do the round's work, and to seal it to its relay."""

    sum_id: SumId
    layout: Blob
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
    in_range: bool = True
    is_outlier: bool = False
    metrics: MetricShapes = ()
    form: Form | None = None
    """The site's tensors, if they are not just those of the plan."""
    dp_settings: DpSettings = NO_DP_SETTINGS
    relayed: tuple[SiteId, ...] = ()
    """The light sites whose work is now part of this site's."""
    train_seconds: Seconds = 0.0
    protect_seconds: Seconds = 0.0
    """A site with a ledger sends neither time, since both follow its rows."""


class NameParts(NamedTuple):
    """The name, inside a sum, of what is not in a reply's model or among its weighted metrics.

    It is a kind, a record and the app's own name, and people see it as `record.own`. `record` is
    empty where a reply has only one. Arrays have a `shape`.
    """

    kind: str
    record: str
    own: str
    shape: str = ""


def qualified(kind: NameKind, record: str, own: str, shape: tuple[int, ...] = ()) -> str:
    """Join the `NameParts` into a name."""
    return _NAME_SEPARATOR.join([kind, record, own, " ".join(map(str, shape))])


def parts_of(name: str) -> NameParts | None:
    """Undo `qualified`, or return None for a plain name."""
    parts = name.split(_NAME_SEPARATOR)
    return NameParts(*parts) if len(parts) == len(NameParts._fields) else None


def record_of(name: str) -> str | None:
    """Return the record of a name that is not plain."""
    return None if (parts := parts_of(name)) is None else parts.record


def shown(name: str) -> str:
    """Spell a name as settings, logs and the ledger do."""
    return name if (parts := parts_of(name)) is None else ".".join(filter(None, parts[1:3]))


def is_total(name: str, totals: Collection[str]) -> bool:
    """Tell whether a metric is added as it is, and not times the weight."""
    parts = parts_of(name)
    return shown(name) in (*totals, AUC_HISTOGRAM) or (
        parts is not None and parts.kind in ("total", "steps")
    )


def is_array(name: str) -> bool:
    """Tell whether a metric stands for an array of a further record."""
    return (parts := parts_of(name)) is not None and parts.kind == "array"
