"""A study's report, as one HTML page."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flower_secure.analyses.study.results import StudyResult


def report_page(result: "StudyResult") -> str:
    """Write the page that may be shared."""
    return ""


def outside_page(result: "StudyResult") -> str:
    """Write the page of what only a rehearsal knows."""
    return ""
