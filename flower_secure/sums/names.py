"""The names, inside a sum, of what is not in a reply's model or among its weighted metrics.

Such a name is a kind, a record and the app's own name. People see it as `record.name`.
"""

from collections.abc import Collection
from typing import Literal, NamedTuple

_BETWEEN = "\x1f"

# A weighted mean, a total, an array as a list of numbers, or a count of sites in each step.
Kind = Literal["mean", "total", "array", "steps"]


class Name(NamedTuple):
    """A name taken apart. `record` is empty where a reply has only one. Arrays have a `shape`."""

    kind: str
    record: str
    own: str
    shape: str = ""


def qualified(kind: Kind, record: str, own: str, shape: tuple[int, ...] = ()) -> str:
    """Make one."""
    return _BETWEEN.join([kind, record, own, " ".join(map(str, shape))])


def parts_of(name: str) -> Name | None:
    """Take one apart, or return None for a plain name."""
    parts = name.split(_BETWEEN)
    return Name(*parts) if len(parts) == len(Name._fields) else None


def record_of(name: str) -> str | None:
    """Return the record of a name that is not plain."""
    return None if (parts := parts_of(name)) is None else parts.record


def shown(name: str) -> str:
    """Spell a name as settings, logs and the ledger do."""
    return name if (parts := parts_of(name)) is None else ".".join(filter(None, parts[1:3]))


def is_total(name: str, totals: Collection[str]) -> bool:
    """Tell whether a metric is added as it is, and not times the weight."""
    parts = parts_of(name)
    return shown(name) in totals or (parts is not None and parts.kind in ("total", "steps"))


def is_array(name: str) -> bool:
    """Tell whether a metric stands for an array of a further record."""
    return (parts := parts_of(name)) is not None and parts.kind == "array"
