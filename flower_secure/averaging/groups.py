"""Which tensors share a row in the table of magnitudes. A row costs as much as 96 values."""

from flower_secure.encoding import fixed_point, ranges
from flower_secure.encoding.model import Model

# From this size, a row of its own adds at most 1% to a tensor.
_OWN_ROW_VALUES = 100 * ranges.BUCKETS
_FEW_TENSORS = 4


def rows_of(model: Model) -> list[int]:
    """Give each tensor's row. Small ones share with those of their kind and magnitude.

    The tolerance follows a tensor's magnitude above 1, so those of one row need about one grid.
    """
    rows: dict[object, int] = {}
    places = []
    for at, tensor in enumerate(model.values()):
        key: object = at
        if tensor.size < _OWN_ROW_VALUES and len(model) > _FEW_TENSORS:
            peak = fixed_point.largest_change(tensor)
            band = ranges.band_top(max(peak, 4)) if peak < ranges.LARGEST else None
            key = tensor.dtype.kind == "f", band
        places.append(rows.setdefault(key, len(rows)))
    return places
