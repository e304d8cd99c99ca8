"""One of the answers with which a report opens."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

Summary = Mapping[str, Any]
Tone = Literal["good", "open", "bad"]


@dataclass(frozen=True)
class Finding:
    question: str
    answer: str
    detail: str
    tone: Tone = "open"
