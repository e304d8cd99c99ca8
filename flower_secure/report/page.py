"""A report as one HTML page, which has no script and needs no other file."""

import re
from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from flower_secure import __version__
from flower_secure.report import charts
from flower_secure.report.findings import duration, size

REPORT_FILE = "report.html"
_MARGIN = re.compile(r" ± ([\d,.]*\d)| \(± ([\d,.]+)\)")

Cell = tuple[str, str]
"""A text, and what stands under it in small type."""


def render(template: str, **parts: Any) -> bytes:
    """Fill one of `templates/`. Every value is escaped, since any name may be a user's text."""
    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(duration=duration, size=size)
    templates.globals.update(typeset=typeset)
    templates.globals.update(
        version=__version__, draw=charts.draw, whisker=charts.whisker, bar=charts.bar
    )
    return templates.get_template(template).render(**parts).encode(errors="replace")


def typeset(
    header: Sequence[str], rows: Sequence[Sequence[str]]
) -> tuple[list[Cell], list[tuple[Cell, ...]]]:
    """Set a table as journals do: an interval follows its estimate, and margins stand apart."""
    heads: list[Cell] = [(header[0], "")]
    columns = [[(row[0], "") for row in rows]]
    for at, head in enumerate(header[1:], 1):
        texts = _evened([row[at] for row in rows])
        if head == "to" and header[at - 1].endswith(" from") and at > 2:
            kind, lows = heads.pop()[0].removesuffix(" from"), columns.pop()
            heads[-1] = (heads[-1][0], f"({kind})")
            columns[-1] = [
                (f"{value} ({low} to {high})" if low else value, margin)
                for (value, margin), (low, _), high in zip(columns[-1], lows, texts, strict=True)
            ]
        else:
            name, sign, size = head.rpartition(" (n = ")
            heads.append((name, (sign + size).lstrip()) if sign else (head, ""))
            columns.append([_apart(text) for text in texts])
    filled = [at for at, cells in enumerate(columns) if not at or any(text for text, _ in cells)]
    return [heads[at] for at in filled], list(zip(*(columns[at] for at in filled), strict=True))


def _evened(texts: Sequence[str]) -> list[str]:
    """Give a column of plain numbers even decimals, if a few will do, and true minus signs."""
    plain = {text: text.partition(".") for text in texts if re.fullmatch(r"-?\d+(\.\d+)?", text)}
    most = max((len(decimals) for _, _, decimals in plain.values()), default=0)
    is_padded = 0 < most <= 4 and {*texts} <= {*plain, ""}
    padded = {t: f"{a}.{b:0<{most}}" for t, (a, _, b) in plain.items() if is_padded}
    return [re.sub(r"(?<![^\s(])-(?=\d)", "−", padded.get(text, text)) for text in texts]


def _apart(text: str) -> Cell:
    """Turn "56 ± 2 (39 ± 3 to 67 ± 4)" into "56 (39 to 67)" and "± 2 (3, 4)"."""
    first, *rest = [a or b for a, b in _MARGIN.findall(text)] or [""]
    if not first:
        return text, ""
    figures = _MARGIN.sub("", text)
    # With a figure that has none, it would be unclear whose each margin is.
    if len(re.findall(r"[\d,.]*\d|[‡†]", figures)) != 1 + len(rest):
        return figures, re.sub(r"−?[\d,.]*\d (?=±)", "", text)
    return figures, f"± {first}" + f" ({', '.join(rest)})" * bool(rest)
