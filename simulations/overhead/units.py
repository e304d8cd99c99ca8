"""Seconds and bytes, as people read them."""

from collections.abc import Sequence

_TIMES = (("days", 86_400), ("h", 3600), ("min", 60), ("s", 1), ("ms", 1e-3))
_SIZES = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 1))


def duration(seconds: float) -> str:
    return _in_units(seconds, _TIMES)


def size(count: float) -> str:
    return _in_units(count, _SIZES)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Align the first column to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in rows
    ]


def _in_units(amount: float, units: Sequence[tuple[str, float]]) -> str:
    name, unit = next((pair for pair in units if amount >= pair[1]), units[-1])
    number = amount / unit
    return f"{number:,.0f} {name}" if number >= 10 else f"{number:.1f} {name}"
