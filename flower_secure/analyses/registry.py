"""The kinds of analysis, by the name that selects them."""

from typing import Any

from flower_secure.analyses.base import Analysis
from flower_secure.analyses.statistics import Statistics

KINDS: dict[str, type[Analysis[Any, Any]]] = {"statistics": Statistics}
