"""One sum of an analysis, declared once. Its asks' packing and a site's refusals follow from it."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from flower_secure.errors import Refusal
from flower_secure.sums.bounded.inquiry import Ask, Shape
from flower_secure.sums.bounded.rows import Floats, Rows, Total
from flower_secure.sums.bounded.wide_values import LARGEST

SITES = "sites"
"""A parameter of this name is the number of sites. At a site it becomes a 1 at the site's place."""


@dataclass(frozen=True)
class Parameter:
    """What the coordinator may choose in an ask: an array, or one number, from `low` to `high`.

    A text in `shape` stands for the value of an earlier parameter that `is_whole`.
    """

    low: float
    high: float
    shape: tuple[int | str, ...] = ()
    is_whole: bool = False


@dataclass(frozen=True, eq=False)
class Query:
    """Each function here gets the ask's parameters as keywords, and only once they are checked.

    Attributes
    ----------
    steps
        When it may be asked. Under DP this maps each step to its share of the analysis's budget.
    rows
        Gives each row's part, from a site's table.
    length, bound, among, is_wide
        As in `Shape`.
    copies
        How often it may be asked in one step, each time with other parameters.
    check
        Tells whether the parameters fit together, where their bounds cannot.
    """

    name: str
    steps: Iterable[int] | Mapping[int, float]
    rows: Callable[..., Rows]
    length: int | Callable[..., int]
    bound: float | Callable[..., float] = 1.0
    parameters: Mapping[str, Parameter] = field(default_factory=dict)
    among: tuple[float, float] = (0.0, 1.0)
    is_wide: bool = False
    copies: int = 1
    check: Callable[..., Any] | None = None

    def part(self, copy: int) -> str:
        """Name one of its asks within a step."""
        return self.name if self.copies == 1 else f"{self.name} {copy}"

    def ask(self, step: int | None = None, copy: int = 0, **given: ArrayLike) -> Ask:
        """Ask it, by default at its first step, with each parameter brought within its bounds."""
        values = [np.clip(given[n], p.low, p.high).ravel() for n, p in self.parameters.items()]
        step = min(self.steps) if step is None else step
        return Ask(step, self.part(copy), np.concatenate([np.zeros(0), *values]))

    def read(self, ask: Ask) -> dict[str, Any]:
        """Unpack an ask's parameters, or raise Refusal."""
        given: dict[str, Any] = {}
        rest = ask.parameters
        require_ask(ask.step in self.steps)
        for name, each in self.parameters.items():
            shape = [given[size] if isinstance(size, str) else size for size in each.shape]
            values, rest = np.split(rest, [math.prod(shape)])
            is_within = (values >= each.low) & (values <= each.high)
            require_ask(len(values) == math.prod(shape) and is_within.all())
            require_ask(not (each.is_whole and (values % 1).any()))
            number = int if each.is_whole else float
            given[name] = values.reshape(shape) if shape else number(values[0])
        require_ask(not len(rest) and (self.check is None or self.check(**given)))
        if SITES in given and ask.place is not None:
            require_ask(given[SITES] == ask.place[1])
            given[SITES] = np.eye(ask.place[1])[ask.place[0]]
        return given

    def shape(self, ask: Ask) -> Shape:
        """Describe an ask's sum, or raise Refusal."""
        given = self.read(ask)
        length = self.length(**given) if callable(self.length) else self.length
        bound = self.bound(**given) if callable(self.bound) else self.bound
        share = self.steps[ask.step] if isinstance(self.steps, Mapping) else 1.0
        return Shape(length, bound, share, self.among, self.is_wide)


def require_ask(is_planned: object) -> None:
    """Refuse an ask that the plan does not have, or whose parameters are out of bounds."""
    if not is_planned:
        raise Refusal("not-approved", "the ask is no step of the approved plan")


def wide_total(*totals: Floats, largest: float = LARGEST) -> Total:
    """Give a site's totals for a query that `is_wide`. One with too large a value becomes NaN.

    The rest of it would be little but an outlier's own row.
    """
    kept = [t if (np.abs(t) < largest).all() else np.full(len(t), np.nan) for t in totals]
    return Total(np.concatenate(kept))
