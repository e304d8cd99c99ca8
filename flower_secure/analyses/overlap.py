"""Whether the difference between two analyses of an exact study could give a patient away.

Figures of 600 patients less those of 599 are one patient's. So each analysis names the patients
that it rests on (`Basis`), and one sum counts how those sets overlap (`Overlap`). What follows from
that is written into each analysis's `Disclosure`.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import pairwise, starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from flower_secure.analyses.disclosure import Disclosure
from flower_secure.analyses.query import Query
from flower_secure.errors import AnalysisError
from flower_secure.sums.bounded.rows import Floats, Total
from flower_secure.tables.schema import Column
from flower_secure.tables.table import Table

Pair = tuple[Column, Column]

# A smaller difference is the sum's own rounding.
_NONE = 1e-4
# The sum has a value for each pair of sets.
_MOST_SETS = 600
# The sum and the sum of squares of so few patients are their values.
_SOLVABLE = 2


@dataclass(frozen=True)
class Basis:
    """The patients on whom some figures of an analysis rest, and the parts that those tell apart.

    Attributes
    ----------
    rows
        Picks their rows from a site's table, by marks or by places.
    figures
        What they are, such as "estimates". Of two such bases that differ by few patients, the
        later gives way. Plain summaries have "", and give way to everything.
    by
        Each level of these categories is a part, and so are the rows that have one of the numbers,
        and each cell of a pair of categories.
    crossed
        Cuts all those again: by a category, or by whether this gives a row more than 0, as for
        an event.
    can_coarsen
        Whether it gives way by `Disclosure.step` or `estimates`. If not, the analysis is withheld.
    solvable
        Names the figures, if any, whose digits can be solved for the size of every part. They give
        way even if a single part is few patients from those of earlier such figures.
    """

    rows: Callable[[Table], NDArray[Any]]
    figures: str = ""
    by: Sequence[Column | Pair] = ()
    crossed: Column | Callable[[Table], NDArray[Any]] | None = None
    can_coarsen: bool = False
    solvable: str = ""

    def names(self) -> tuple[list[str], list[str]]:
        """Name the whole and its parts by `by`, and the whole and its parts by `crossed`."""
        by = [name for column in self.by for name in _part_names(column)]
        if isinstance(self.crossed, Column):
            return ["", *by], ["", *_part_names(self.crossed)]
        sides = ["(events)", "(others)"] if self.solvable else ["(events)"]
        return ["", *by], ["", *sides * bool(self.crossed)]

    def members(self, table: Table) -> sparse.csr_array:
        """Mark each row's sets: for each of the second `names`, one for each of the first."""
        rows, (width, height) = np.arange(len(table))[self.rows(table)], map(len, self.names())
        firsts, start = [np.zeros(len(rows), np.intp)], 1
        for column in self.by:
            codes = _part_codes(column, table)[rows]
            firsts.append(np.where(codes < 0, -1, start + codes))
            start += len(_part_names(column))
        seconds = [firsts[0]]
        if self.crossed is not None:
            codes = _part_codes(self.crossed, table)[rows]
            seconds.append(np.where(codes < 0, 2 if self.solvable else -1, 1 + codes))
        places = np.array(
            [np.where((a < 0) | (b < 0), -1, a + width * b) for a in firsts for b in seconds]
        )
        which, at = np.nonzero(places >= 0)
        marks = np.ones(len(at)), (rows[at], places[which, at])
        return sparse.csr_array(sparse.csr_array(marks, (len(table), width * height)) > 0)


def _part_names(column: Column | Pair) -> list[str]:
    if isinstance(column, tuple):
        return [f"{a} × {b}" for a in _part_names(column[0]) for b in _part_names(column[1])]
    return [f"{column.name}: {level}" for level in column.levels] or [column.name]


def _part_codes(
    part: Column | Pair | Callable[[Table], NDArray[Any]], table: Table
) -> NDArray[np.intp]:
    if isinstance(part, tuple):
        first, second = (_part_codes(each, table) for each in part)
        return np.where((first < 0) | (second < 0), -1, first * len(part[1].levels) + second)
    if not isinstance(part, Column):
        return np.where(part(table) > 0, 0, -1)
    if part.type == "number":
        return np.where(np.isnan(table.numbers(part.name)), -1, 0)
    return table.codes(part.name).astype(np.intp)


class Overlap:
    """The one sum that compares a plan's analyses, and what follows from it for each.

    A set of patients is a vector with a value for each, so the sets' products tell how far any
    sum or difference of some is from another. It is taken twice if patients have several rows:
    by who is in a set at all, and by the share of their rows that is.

    With `is_detailed` false it compares only the wholes, as it does if the parts are too many.
    """

    def __init__(
        self, bases: Mapping[str, Sequence[Basis]], least: int, has_ids: bool, is_detailed: bool
    ) -> None:
        self._least, self._views = least, 1 + has_ids
        listed = [(name, basis) for name, own in bases.items() for basis in own]
        self._is_cut = is_detailed and sum(_size(b) for _, b in listed) > _MOST_SETS
        if self._is_cut or not is_detailed:
            listed = [(n, replace(basis, by=(), crossed=None)) for n, basis in listed]
        # Figures that keep their digits come first, since the others' counts are pegged to theirs.
        everyone = "", Basis(lambda table: np.ones(len(table), bool))
        self._bases = sorted([everyone, *listed], key=lambda pair: not pair[1].figures)
        self._starts = np.cumsum([0, *(_size(basis) for _, basis in self._bases)]).tolist()
        sets = self._starts[-1]
        self.length = self._views * sets * (sets + 1) // 2 + sets
        self.query = Query("", [0], self._products, self.length)

    def _products(self, table: Table) -> Total:
        blocks = []
        for _, basis in self._bases:
            blocks.append(members := basis.members(table))
            # Those left out are a printed count too.
            blocks += [sparse.csr_array(~members[:, [0]].toarray())] * bool(basis.figures)
        members = sparse.hstack(blocks, "csr", np.float64)
        _, owners, sizes = np.unique(table.patients, return_inverse=True, return_counts=True)
        places = owners, np.arange(len(table))
        shares = sparse.csr_array((1 / sizes[owners], places), (len(sizes), len(table))) @ members
        upper, views = np.triu_indices(members.shape[1]), [shares.sign(), shares][: self._views]
        products = [(view.T @ view).toarray()[upper] for view in views]
        return Total(np.concatenate([members.sum(axis=0), *products]))

    def settle(self, total: Floats, disclosures: Mapping[str, Disclosure]) -> None:
        """Fill in each analysis's `Disclosure`."""
        sets, least = self._starts[-1], self._least
        grams = np.zeros((self._views, sets, sets))
        first, second = np.triu_indices(sets)
        grams[:, first, second] = grams[:, second, first] = total[sets:].reshape(self._views, -1)
        grams[0] = np.rint(grams[0])
        rivals, known = self._rivals(grams)
        near, apart = self._near_counts(grams, total[:sets], known)
        patients = np.diag(grams[0]).tolist()
        for name, basis, figures, start, rival in rivals:
            own, (by, crossed) = disclosures[name], basis.names()
            own.gives_way[figures] = {
                **dict(zip(by, patients[start:], strict=False)),
                **dict(zip(crossed, patients[start :: len(by)], strict=False)),
            }
            cause = f"differ from those of {rival!r} by fewer than {least}, in all or in one part"
            if self._is_cut:
                cause = f"may {cause}"
            fix = "To avoid this, give both the same patients, as with include"
            if basis.can_coarsen:
                own.warnings.append(
                    f"Its patients {cause}. So that the difference gives nobody away, its "
                    f"{figures} have fewer digits, which their intervals allow for. {fix}."
                )
            else:
                why = f"its patients {cause}, so its {figures} would give those away"
                own.error = AnalysisError(f"{why}. {fix}")
        if self._is_cut or near or rivals:
            for name, own in disclosures.items():
                pegs = _pegs(near, apart, ()) | _pegs(near, apart, disclosures.keys() - {name})
                own.base, own.pegs, own.gives_way[""] = own.coarse_base, pegs, {}
                own.warnings.append(
                    f"Counts are rounded to the nearest {own.base}, and need not add up, so that "
                    f"no difference between analyses gives a count under {least}. Counts of nearly "
                    f"the same patients are given as one, which moves them by under {least} more. "
                    "Summaries such as means are rounded more coarsely too."
                )

    def _near_counts(
        self, grams: Floats, rows: Floats, known: Collection[int]
    ) -> tuple[list[tuple[str, int, int]], list[tuple[str, int]]]:
        """List by analysis the counts that are near what others tell, with that, and the rest."""
        names = [name for name, _ in self._bases]
        each = zip(names, starmap(range, pairwise(self._starts)), strict=True)
        # Before all others come the counts that a reader can solve for.
        order = sorted(each, key=lambda pair: pair[1].start not in known)
        near, apart = [], []
        for gram, sizes in zip(grams, [np.diag(grams[0]), np.rint(rows)], strict=False):
            span = _Span(gram)
            for name, own in order:
                found = dict(span.take_in(own, self._least))
                near += [(name, round(sizes[at]), round(found[at] @ sizes)) for at in found]
                apart += [(name, round(sizes[at])) for at in own if at not in found]
        return near, apart

    def _rivals(self, grams: Floats) -> tuple[list[tuple[str, Basis, str, int, str]], list[int]]:
        """List what must give way: its analysis, basis, figures, first set and rival analysis.

        Also list the first set of each basis that can still be solved for its counts.
        """
        spans: dict[str, list[_Span]] = {}
        owners: dict[int, str] = {}
        known: list[int] = []
        rivals, counted = [], list(map(_Span, grams))
        for (name, basis), start in zip(self._bases, self._starts, strict=False):
            if not basis.figures:
                continue
            width, height = map(len, basis.names())
            every = range(start, start + width * height)
            own = [*every[:width], *every[width::width]]
            earlier = spans.setdefault(basis.figures, list(map(_Span, grams)))
            figures, rival = basis.figures, next(self._close_values(earlier, own), None)
            if rival is None and basis.solvable:
                trial = [span.copy() for span in counted]
                figures, rival = basis.solvable, next(self._close_counts(trial, every), None)
                if rival is None:
                    known, counted = [*known, start], trial
            if rival is not None:
                rivals.append((name, basis, figures, start, owners[rival]))
            if rival is None or figures != basis.figures:
                owners |= dict.fromkeys(every, name)
                for span in earlier:
                    for at in own:
                        span.add(at)
        return rivals, known

    def _close_values(self, spans: Sequence["_Span"], own: Sequence[int]) -> Iterator[int]:
        """Give the earlier sets from which the whole, or a part's values, would follow."""
        for span in spans:
            for at in own:
                distance, parts = span.nearest(at)
                least = self._least if at == own[0] else min(self._least, _SOLVABLE + 1)
                if _NONE < distance < least - _NONE:
                    yield from np.flatnonzero(parts)[-1:].tolist()

    def _close_counts(self, spans: Sequence["_Span"], own: range) -> Iterator[int]:
        """Take in a basis's sets, and give the earlier ones that would leave a small count."""
        if self._is_cut:
            yield from spans[0].sets
        for span in spans:
            for _, parts in span.take_in(own, self._least):
                yield from np.flatnonzero(parts[: own.start])[-1:].tolist()


def _pegs(
    near: Sequence[tuple[str, int, int]], apart: Sequence[tuple[str, int]], without: Collection[str]
) -> dict[int, int]:
    """Pegs go by a count's value, and must not move another that only happens to have it."""
    fixed = {size for name, size in apart if name not in without}
    return {size: peg for name, size, peg in near[::-1] if not (name in without or size in fixed)}


def _size(basis: Basis) -> int:
    return math.prod(map(len, basis.names())) + bool(basis.figures)


class _Span:
    """The sums and differences of some sets, whose products with all the sets are known."""

    def __init__(self, gram: Floats) -> None:
        self._gram, self._inverse = gram, np.zeros((0, 0))
        self.sets: list[int] = []
        self._independent: list[int] = []

    def copy(self) -> "_Span":
        """Give one that can grow apart from this."""
        other = copy(self)
        other.sets, other._independent = [*self.sets], [*self._independent]
        return other

    def take_in(self, sets: range, least: int) -> Iterator[tuple[int, Floats]]:
        """Add these sets, but for those that are few patients from one of them: give those."""
        # A last level follows from the others exactly, which would hide that it is near another.
        before = self.copy()
        for at in sets:
            found = (span.nearest(at) for span in (before, self))
            parts = next((p for distance, p in found if _NONE < distance < least - _NONE), None)
            if parts is None:
                self.add(at)
            else:
                yield at, parts

    def nearest(self, at: int) -> tuple[float, Floats]:
        """Give the fewest patients found by which a set differs from one of them, and which one.

        It tries each set alone, and the least-squares combination rounded to whole numbers.
        """
        gram, parts = self._gram, np.zeros(len(self._gram))
        parts[self._independent] = np.rint(self._inverse @ gram[self._independent, at])
        distance = gram[at, at] - 2 * parts @ gram[at] + parts @ gram @ parts
        alone = gram[at, at] - 2 * gram[at, self.sets] + np.diag(gram)[self.sets]
        if alone.min(initial=math.inf) < distance:
            distance, parts[:] = alone.min(), 0
            parts[self.sets[alone.argmin()]] = 1
        return float(distance), parts

    def add(self, at: int) -> None:
        """Take in a set, and update the inverse of the independent sets' products."""
        self.sets.append(at)
        products = self._gram[self._independent, at]
        weights = self._inverse @ products
        if (rest := self._gram[at, at] - weights @ products) > 10 * _NONE:
            edge = np.append(weights, -1)
            self._inverse = np.pad(self._inverse, (0, 1)) + np.outer(edge, edge) / rest
            self._independent.append(at)
