"""A report as one HTML page, which has no script and needs no other file."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from flower_secure import __version__
from flower_secure.report import charts
from flower_secure.report.findings import duration, size

REPORT_FILE = "report.html"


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
    templates.globals.update(
        version=__version__, draw=charts.draw, whisker=charts.whisker, bar=charts.bar
    )
    return templates.get_template(template).render(**parts).encode(errors="replace")
