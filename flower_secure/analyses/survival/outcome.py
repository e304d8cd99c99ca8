"""What the exact method and the noised one both work out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from flower_secure.analyses.survival.life_table import Curve
from flower_secure.analyses.terms import Term


@dataclass(frozen=True)
class Outcome:
    """The figures of a survival analysis.

    Attributes
    ----------
    incomplete, negative, repeated
        Patients with a missing value, with a negative duration, and with further rows.
    deviation
        The noise in one cell of the histogram, or 0.
    """

    curves: Mapping[str, Curve]
    log_rank_p: float | None
    terms: Sequence[Term]
    patients: float
    events: float
    incomplete: float
    negative: float
    repeated: float
    deviation: float = 0.0
    warnings: Sequence[str] = ()
