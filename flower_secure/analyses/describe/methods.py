"""The sums behind Table 1 and how they are read: without noise, and under DP."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flower_secure.analyses.analysis import Coordination
from flower_secure.analyses.describe.table import (
    QUARTILES,
    Cells,
    Count,
    Estimate,
    Group,
    Summary,
    TableOne,
    difference_of_means,
    difference_of_shares,
)
from flower_secure.analyses.disclosure import Disclosure, Marks, hide_small, pool_small
from flower_secure.analyses.query import Parameter, Query, wide_total
from flower_secure.errors import AnalysisError
from flower_secure.models.design import number_scale
from flower_secure.sums.bounded.inquiry import Ask, Sum
from flower_secure.sums.bounded.rows import Bins, Floats, Rows, Total
from flower_secure.tables.schema import Column
from flower_secure.tables.table import Table

# Each exact histogram tells 6 more of the leading 48 bits of a quartile's float64.
BINS, _DEPTH, _DROPPED_BITS = 64, 8, 16
# Five tell 5 significant digits. More follow until a bin is this part of the interquartile range.
_LEAST_DEPTH, _FINE_ENOUGH = 5, 1e-4
# Each quartile lies between two patients' values.
_WINDOWS = 2 * len(QUARTILES)
_LARGEST = 1e150

MARGIN = 2.0
"""In deviations of the noise."""
_FEWEST_BINS, _MOST_BINS = 8, 200
# In deviations of its noise. An empty group passes once in 30,000 times.
_NOT_EMPTY = 4
# Dividing by a count that is less sure than this gives errors that are far from normal.
_SURE = 5
_WIDEST_PERCENT, _WIDEST_DIFFERENCE = 25, 0.5
_OCTAVES = 2.0 ** np.arange(-7, 7)
# These were chosen on the tables `TUNED` of benchmarks/table_one.py. An octave is seen
# with so many deviations, and the next may hide so many more than its count.
_SEEN, _UNSEEN = 3.5, 1.0
# A tail keeps at most this share of its patients an octave, and ends where so few are expected.
_HEAVIEST, _FEWEST_FURTHER = 0.5, 0.1
# A tail that is seen to so many spreads is allowed one patient so many octaves past the next.
_LONG_TAIL, _LONE = 8, 2
# An SD is withheld if the unseen tail may hold more than this share of the variance that is seen.
_MOST_LOST = 0.7


class ExactMethod:
    """The counts first, and then only sums that rest on enough patients."""

    def __init__(self, cells: Cells, reference: int, disclosure: Disclosure) -> None:
        self._cells, self._reference = cells, reference
        self._least, self._count = disclosure.least, disclosure.count
        self._numbers = {c.name: _NumberSums(cells, at) for at, c in enumerate(cells.numbers)}
        self._first = [Query("counts", [0], self._counts, cells.length)]
        self._first += [
            Query("conflicts", [0], cells.conflicts, len(cells.columns) + 1)
        ] * cells.must_agree
        self.queries = [*self._first]
        for sums in self._numbers.values():
            self.queries += [sums.histograms, sums.moments]

    def _counts(self, table: Table) -> Rows:
        counts = np.zeros(self._cells.length + 1)
        for places in self._cells.places(table):
            counts += np.bincount(places + 1, minlength=len(counts))
        return Total(counts[1:])

    def coordinate(self) -> Coordination[TableOne]:
        total, *conflicts = yield [query.ask() for query in self._first]
        for each in conflicts:
            self._cells.require_agreement(each.values > 0.5)
        blocks = self._cells.blocks(np.rint(total.values))
        joined = self._pool(blocks[0].sum(axis=0))
        if joined.max() < 0:
            raise AnalysisError(
                f"fewer than {self._least} patients are in the study: widen include, or add sites"
            )
        membership = joined[:, None] == np.arange(joined.max() + 1)
        counts = {c.name: b @ membership for c, b in zip(self._cells.columns, blocks, strict=True)}
        pools = {name: self._pool(counts[name][:-1].sum(axis=0)) for name in self._numbers}
        surveys = {
            name: _Survey(sums, np.append(pools[name], -1)[joined], block[:-1].sum(axis=0))
            for name, block in zip(counts, blocks, strict=True)
            if (sums := self._numbers.get(name)) and pools[name].max() >= 0
        }
        while going := [survey for survey in surveys.values() if not survey.is_done()]:
            asked = [survey.asks() for survey in going]
            totals = iter((yield [ask for asks in asked for ask in asks]))
            for survey, asks in zip(going, asked, strict=True):
                survey.take([next(totals) for _ in asks])
        reference = max(0, int(joined[self._reference]))
        summaries = [
            self._number(block, reference, pools[name], surveys.get(name))
            if name in pools
            else self._category(block, reference)
            for name, block in counts.items()
        ]
        names = [[self._cells.groups[at] for at in np.flatnonzero(each)] for each in membership.T]
        sizes = blocks[0].sum(axis=0) @ membership
        *groups, overall = (
            Group(" or ".join(label), Estimate(self._count(size)), column)
            for label, size, *column in zip(
                [*names, []], [*sizes, sizes.sum()], *summaries, strict=True
            )
        )
        warnings = [
            f"{name} has values too large for a mean and an SD: check its missing-value marks."
            for name, survey in surveys.items()
            if survey.is_too_large
        ]
        if len(names[-1]) > 1:
            warnings.append(
                f"The groups {', '.join(names[-1])} are shown as one, so that no group of fewer "
                f"than {self._least} patients follows from the totals. To compare only the larger "
                "groups, name them under include."
            )
        return TableOne(overall, groups if self._cells.by else [], reference, warnings)

    def _pool(self, sizes: Floats) -> NDArray[np.intp]:
        """Number the groups. `stats` prints no total over them, so it only leaves out the small."""
        is_left_out = (sizes < self._least) & bool(self._cells.bins)
        return pool_small(np.where(is_left_out, 0, sizes), self._least)

    def _counted(self, counts: Floats) -> tuple[list[Summary], list[Marks]]:
        """Give each group's counts and then everyone's, and the values that each one hides."""
        hidden = hide_small(counts, self._least)
        marks = [*(hidden.values & is_hidden for is_hidden in hidden.groups), hidden.totals]
        lines = [*counts.T, counts.sum(axis=1)]
        if self._cells.bins:
            marks = [hide_small(line[:, None], self._least).values for line in lines]
        return [_summary(*pair, self._count) for pair in zip(lines, marks, strict=True)], marks

    def _category(self, counts: Floats, reference: int) -> list[Summary]:
        summaries, marks = self._counted(counts)
        for group in _others(summaries, reference):
            # A difference of the hidden counts would help to solve for them.
            pair, hidden = counts.T[[group, reference]], marks[group] | marks[reference]
            printed = [pair[:, :-1][:, ~hidden[:-1]], pair[:, hidden].sum(axis=1)]
            difference = difference_of_shares(
                np.vectorize(self._count, otypes=[float])(np.column_stack(printed))
            )
            is_told = not hidden.any() or pair[:, :-1][:, ~hidden[:-1]].any()
            summaries[group].figures["smd"] = difference if is_told else Estimate()
        return summaries

    def _number(
        self, counts: Floats, reference: int, pools: NDArray[np.intp], survey: "_Survey | None"
    ) -> list[Summary]:
        summaries = self._counted(counts)[0]
        if not self._cells.bins:
            summaries = [Summary(each.missing) for each in summaries]
        for summary, line in zip(summaries, [*counts.T, counts.sum(axis=1)], strict=True):
            summary.size = float(line[:-1].sum())
        if survey is not None:
            figures = survey.figures()
            summaries[-1].figures |= figures[-1]
            for summary, pool in zip(summaries, pools, strict=False):
                if pool >= 0 and (pools == pool).sum() == 1:
                    summary.figures |= figures[pool]
        for group in _others(summaries, reference):
            difference = difference_of_means(summaries[group], summaries[reference])
            summaries[group].figures["smd"] = difference
        return summaries


def _others(summaries: Sequence[Summary], reference: int) -> list[int]:
    return [group for group in range(len(summaries) - 1) if group != reference]


def _summary(counts: Floats, hidden: Marks, printed: Callable[[float], int]) -> Summary:
    def count(n: float) -> Count:
        return Count(
            Estimate(printed(n)), Estimate(min(100.0, 100 * printed(n) / printed(counts.sum())))
        )

    *levels, missing = (
        Count() if hide else count(n) for n, hide in zip(counts, hidden, strict=True)
    )
    return Summary(missing, levels, count(counts[hidden].sum()) if hidden.any() else None)


class _NumberSums:
    """The exact sums of one number. Nothing in them depends on the schema's range.

    `pools` gives each group's pool, or -1. The coordinator pools the groups in which few patients
    have a value, so that it opens no total of theirs, not even by subtraction.
    """

    def __init__(self, cells: Cells, place: int) -> None:
        self._cells, self._name, groups = cells, cells.numbers[place].name, len(cells.groups)
        pools = Parameter(-1, groups - 1, (groups,), is_whole=True)
        self.histograms = Query(
            f"histograms {place}",
            range(1, _DEPTH + 1),
            self._histograms,
            lambda windows, **_: windows.size * BINS,
            parameters={
                "pools": pools,
                "depth": Parameter(0, _DEPTH - 1, is_whole=True),
                "lines": Parameter(1, groups + 1, is_whole=True),
                "windows": Parameter(0, BINS ** (_DEPTH - 1), ("lines", _WINDOWS), is_whole=True),
            },
        )
        self.moments = Query(
            f"moments {place}",
            range(_LEAST_DEPTH, _DEPTH + 1),
            self._moments,
            lambda lines, **_: 2 * lines,
            parameters={
                "pools": pools,
                "unit": Parameter(1 / _LARGEST, _LARGEST),
                "lines": Parameter(1, groups + 1, is_whole=True),
                "centres": Parameter(-_LARGEST, _LARGEST, ("lines",)),
            },
            is_wide=True,
        )

    def _values(self, table: Table, pools: Floats, lines: int) -> list[Floats]:
        """Give each pool's values, but for the last line, which has those of all the pools."""
        values = table.numbers(self._name)
        pool_of = np.where(np.isnan(values), -1, np.append(pools, -1)[self._cells.group_of(table)])
        return [*(values[pool_of == pool] for pool in range(lines - 1)), values[pool_of >= 0]]

    def _histograms(
        self, table: Table, pools: Floats, depth: int, lines: int, windows: Floats
    ) -> Rows:
        """Count the values in each window, which is a bin of the depth before, cut into `BINS`."""
        edges = (windows[..., None] * BINS + np.arange(BINS + 1)) * BINS ** (_DEPTH - 1 - depth)
        pairs = zip(self._values(table, pools, lines), edges, strict=True)
        below = [np.searchsorted(np.sort(_points(values)), own) for values, own in pairs]
        return Total(np.diff(below).ravel().astype(np.float64))

    def _moments(
        self, table: Table, pools: Floats, unit: float, lines: int, centres: Floats
    ) -> Rows:
        pairs = zip(self._values(table, pools, lines), centres, strict=True)
        centred = [(values - centre) / unit for values, centre in pairs]
        return wide_total(np.array([(each**power).sum() for power in (1, 2) for each in centred]))


class _Survey:
    """What the coordinator learns of a number. Its lines are the pools, and last everyone."""

    def __init__(self, sums: _NumberSums, pools: NDArray[np.intp], counts: Floats) -> None:
        self._sums, self._pools, self._depth = sums, pools, 0
        sizes = np.bincount(pools[pools >= 0], counts[pools >= 0]).astype(np.float64)
        self._sizes = np.append(sizes, sizes.sum()) if len(sizes) > 1 else sizes
        places = (self._sizes[:, None] - 1) * np.array(list(QUARTILES.values()))
        self._between, self._ranks = places % 1, np.hstack([np.floor(places), np.ceil(places)])
        self._windows = np.zeros(self._ranks.shape)
        self._centres, self._unit = np.zeros(len(self._sizes)), 1.0
        self._moments = np.zeros((2, len(self._sizes)))

    @property
    def is_too_large(self) -> bool:
        """Whether a site's sum of squares did not fit."""
        return bool(np.isnan(self._moments).any())

    def is_done(self) -> bool:
        """Tell whether the quartiles are known well enough."""
        if not _LEAST_DEPTH <= self._depth < _DEPTH:
            return self._depth == _DEPTH
        (low, high), (q1, _, q3) = self._edges(), self._quartiles()[-1]
        return bool((high - low <= max(_FINE_ENOUGH * (q3 - q1), 1 / _LARGEST)).all())

    def asks(self) -> list[Ask]:
        """List the next step's asks. The moments are about the medians, as known so far."""
        step = self._depth + 1
        given: dict[str, Any] = {"pools": self._pools, "lines": len(self._sizes)}
        asks = [self._sums.histograms.ask(step, depth=self._depth, windows=self._windows, **given)]
        if step >= _LEAST_DEPTH:
            quartiles = self._quartiles().clip(-_LARGEST, _LARGEST)
            self._centres, (q1, median, q3) = quartiles[:, 1], quartiles[-1]
            self._unit = min(max(q3 - q1 or abs(median) / 1024 or 1, 1 / _LARGEST), _LARGEST)
            given |= {"unit": self._unit, "centres": self._centres}
            asks.append(self._sums.moments.ask(step, **given))
        return asks

    def take(self, totals: Sequence[Sum]) -> None:
        """Move into the bin that holds each wanted rank."""
        below = np.rint(totals[0].values).reshape(*self._windows.shape, BINS).cumsum(axis=2)
        passed = below <= self._ranks[..., None]
        self._ranks = self._ranks - (below * passed).max(axis=2)
        self._windows, self._depth = self._windows * BINS + passed.sum(axis=2), self._depth + 1
        for total in totals[1:]:
            self._moments = total.values.reshape(2, -1)

    def figures(self) -> list[dict[str, Estimate]]:
        """Give each line's figures."""
        (first, second), sizes = self._moments, self._sizes
        squares = np.maximum(second - first**2 / sizes, 0)
        sds = self._unit * np.sqrt(squares / np.where(sizes > 1, sizes - 1, np.nan))
        lines = np.c_[self._quartiles(), self._centres + self._unit * first / sizes, sds].tolist()
        names = (*QUARTILES, "mean", "sd")
        return [dict(zip(names, map(Estimate, line), strict=True)) for line in lines]

    def _edges(self) -> list[Floats]:
        return [_value((self._windows + end) * BINS ** (_DEPTH - self._depth)) for end in (0, 1)]

    def _quartiles(self) -> Floats:
        """Interpolate between the two values, as pandas and R do."""
        lower, upper = np.hsplit(np.vectorize(_shortest)(*self._edges()), 2)
        return np.asarray(lower + self._between * (upper - lower))


def _points(values: Floats) -> Floats:
    """Give the leading bits of each float64, as a whole number that rises with the value."""
    sizes = (np.abs(values).view(np.int64) >> _DROPPED_BITS).astype(np.float64)
    return np.asarray(BINS**_DEPTH / 2 + np.where(values < 0, -1 - sizes, sizes))


def _value(points: Floats) -> Floats:
    """Give the value at which each of `_points` begins."""
    signed = points - BINS**_DEPTH / 2
    sizes = (np.abs(signed).astype(np.int64) << _DROPPED_BITS).view(np.float64)
    return np.asarray(np.copysign(np.fmin(sizes, 1e307), signed))


def _shortest(low: float, high: float) -> float:
    """Give the shortest decimal in a bin, so that whole numbers and short decimals are exact."""
    tried = (float(f"{(low + high) / 2:.{digits}g}") for digits in range(1, 18))
    return 0.0 if low <= 0 <= high else next(each for each in tried if low <= each <= high)


class NoisedMethod:
    """Counts and the numbers' tails, and then moments and histograms that suit those.

    Of the budget, a column's counts get one part, a number's tails one, and its other two sums two
    each. `stats` clips to the ranges, and needs neither tails nor quartiles.
    """

    def __init__(self, cells: Cells, reference: int) -> None:
        self._cells, self._reference = cells, reference
        columns, numbers, groups = len(cells.columns), len(cells.numbers), len(cells.groups)
        parts = columns + (2 if cells.bins else 5) * numbers + cells.must_agree
        self._tails = [Tails(column) for column in cells.numbers]

        def counts(table: Table) -> Rows:
            return Bins(np.column_stack(list(cells.places(table))))

        self._counts = Query("counts", {0: columns / parts}, counts, cells.length, columns**0.5)
        self._conflicts = Query("conflicts", {0: 1 / parts}, cells.conflicts, columns + 1)
        self._far = Query(
            "tails", {0: numbers / parts}, self._tail_rows, numbers * Tails.LENGTH, numbers**0.5
        )
        self._moments = Query(
            "moments",
            {0 if cells.bins else 1: 2 * numbers / parts},
            self._moment_rows,
            2 * numbers * groups,
            (2 * numbers) ** 0.5,
            {"limits": Parameter(1, _OCTAVES[-1], (numbers, 2))},
        )
        self._histograms = Query(
            "histograms",
            {1: 2 * numbers / parts},
            self._histogram_rows,
            lambda wanted: groups * sum(bins.length for bins in self._bins(wanted)),
            numbers**0.5,
            {"wanted": Parameter(_FEWEST_BINS, _MOST_BINS, is_whole=True)},
        )
        of_numbers = [self._moments] if cells.bins else [self._far, self._moments, self._histograms]
        self.queries = [self._counts, *of_numbers * bool(numbers)]
        self.queries += [self._conflicts] * cells.must_agree

    def coordinate(self) -> Coordination[TableOne]:
        cells, clips = self._cells, [Clip() for _ in self._tails]
        first = [query for query in self.queries if 0 in query.steps]
        counts, *more = yield [query.ask(limits=[clip.limits for clip in clips]) for query in first]
        if cells.must_agree:
            conflicts = more.pop()
            cells.require_agreement(conflicts.values > max(0.5, _NOT_EMPTY * conflicts.deviation))
        # Every column counts every patient, so together they tell the sizes better than any one.
        blocks, weights = cells.blocks(counts.values), 1 / np.array(cells.heights)
        sizes = weights @ np.array([block.sum(axis=0) for block in blocks]) / weights.sum()
        size_deviation = counts.deviation / math.sqrt(weights.sum())
        blocks = [block + (sizes - block.sum(axis=0)) / len(block) for block in blocks]
        if sizes.sum() < max(1, _NOT_EMPTY * size_deviation * math.sqrt(len(sizes))):
            raise AnalysisError(
                "the number of patients cannot be told from none at this ε: "
                "widen include, add sites, or raise epsilon or this analysis's share"
            )
        told = np.flatnonzero(sizes >= max(0.5, _NOT_EMPTY * size_deviation)).tolist()
        members = [[at] for at in told if cells.by] + [list(range(len(sizes)))]
        groups = []
        for each in members:
            size, wider = float(sizes[each].sum()), math.sqrt(len(each))
            noise = counts.deviation * wider, size, size_deviation * wider
            lines = [counts_of(block[:, each].sum(axis=1), *noise) for block in blocks]
            n = Estimate(round(size), MARGIN * size_deviation * wider)
            summaries = [Summary(missing, levels) for *levels, missing in lines]
            groups.append(Group(cells.groups[each[0]], n, summaries))
        if cells.numbers and not cells.bins:
            tails = more[0].values.reshape(len(clips), -1)
            clips = [
                each.clip(own, more[0].deviation)
                for each, own in zip(self._tails, tails, strict=True)
            ]
            # Wide bins blur a quartile, and many bins add up more noise. This balances the two.
            usual = np.median([group.n.value for group in groups])
            wanted = round((2 * usual / counts.deviation) ** (2 / 3))
            wanted = min(max(wanted, _FEWEST_BINS), _MOST_BINS)
            limits = [clip.limits for clip in clips]
            more = [
                *(yield [self._moments.ask(limits=limits), self._histograms.ask(wanted=wanted)])
            ]
            for each, group in zip(members, groups, strict=True):
                self._add_quartiles(group, each, blocks, clips, wanted, more[1])
        for each, group in zip(members, groups, strict=True) if cells.numbers else ():
            self._add_moments(group, each, blocks, clips, more[0])
        overall = groups.pop()
        reference = told.index(self._reference) if self._reference in told else 0
        for place, group in enumerate(groups):
            if place != reference:
                pairs = [block[:-1, [told[place], told[reference]]].T for block in blocks]
                self._compare(group, groups[reference], pairs, counts.deviation)
        return TableOne(overall, groups, reference, self._warnings(told))

    def _tail_rows(self, table: Table) -> Rows:
        bins = [each.bins(table) + at * Tails.LENGTH for at, each in enumerate(self._tails)]
        places = np.where(self._cells.group_of(table) < 0, np.nan, bins).T
        return Bins(np.nan_to_num(places, nan=-1).astype(np.intp))

    def _moment_rows(self, table: Table, limits: Floats) -> Rows:
        pairs = (each.moments(table, own) for each, own in zip(self._tails, limits, strict=True))
        amounts = np.column_stack([moment for pair in pairs for moment in pair])
        lines = np.where(np.isnan(amounts), np.nan, np.arange(amounts.shape[1]))
        return self._by_group(table, lines, amounts)

    def _histogram_rows(self, table: Table, wanted: int) -> Rows:
        bins = self._bins(wanted)
        lines = np.column_stack([each.of(table.numbers(each.column.name)) for each in bins])
        return self._by_group(table, lines + np.cumsum([0, *(each.length for each in bins[:-1])]))

    def _by_group(self, table: Table, lines: Floats, amounts: Floats | float = 1.0) -> Rows:
        """Lay a sum out with a column for each group. Where a line is NaN, nothing is added."""
        groups = self._cells.group_of(table)[:, None]
        places = lines * len(self._cells.groups) + groups
        return Bins(np.where((groups < 0) | np.isnan(places), -1, places).astype(np.intp), amounts)

    def _bins(self, wanted: int) -> list["RoundBins"]:
        return [RoundBins(column, wanted) for column in self._cells.numbers]

    def _add_moments(
        self,
        group: Group,
        members: list[int],
        blocks: list[Floats],
        clips: list["Clip"],
        total: Sum,
    ) -> None:
        cells = self._cells
        sums = total.values.reshape(-1, 2, len(cells.groups))[..., members].sum(axis=2)
        # The counts have the moments' deviation, and moving them only lessened it.
        deviation = total.deviation * math.sqrt(len(members))
        for tails, clip, pair in zip(self._tails, clips, sums, strict=True):
            at = cells.columns.index(tails.column)
            # A sum of bins that were moved to add up is as sure as the one count of the missing.
            count = Estimate(float(blocks[at][:-1, members].sum()), MARGIN * deviation)
            share = count.value / max(blocks[at][:-1].sum(), count.value, 1)
            group.summaries[at].figures |= tails.mean_and_sd(clip, share, count, pair, deviation)

    def _add_quartiles(
        self,
        group: Group,
        members: list[int],
        blocks: list[Floats],
        clips: list["Clip"],
        wanted: int,
        total: Sum,
    ) -> None:
        cells, bins, wider = self._cells, self._bins(wanted), math.sqrt(len(members))
        counts = total.values.reshape(-1, len(cells.groups))[:, members].sum(axis=1)
        lines = np.split(counts, np.cumsum([each.length for each in bins[:-1]], dtype=int))
        for each, clip, line in zip(bins, clips, lines, strict=True):
            at = cells.columns.index(each.column)
            # A count has √2 times the deviation of a histogram's.
            if blocks[at][0, members].sum() > _NOT_EMPTY * total.deviation * wider * 2**0.5:
                group.summaries[at].figures |= each.quartiles(line, total.deviation * wider, clip)

    def _compare(self, group: Group, reference: Group, pairs: list[Floats], noise: float) -> None:
        for column, own, other, pair in zip(
            self._cells.columns, group.summaries, reference.summaries, pairs, strict=True
        ):
            if column.type == "number":
                difference = difference_of_means(own, other)
            else:
                difference = difference_of_shares(pair, noise)
            is_told = 0 < difference.margin <= _WIDEST_DIFFERENCE
            if is_told and column.type == "category" and difference.value < difference.margin:
                # Noise alone makes a distance, which would read as an imbalance.
                own.figures["smd_at_most"] = Estimate(difference.value + difference.margin)
                is_told = False
            own.figures["smd"] = difference if is_told else Estimate()

    def _warnings(self, told: list[int]) -> list[str]:
        lost = [name for at, name in enumerate(self._cells.groups[:-1]) if at not in told]
        text = "The noise leaves no way to tell these groups from empty, so only Overall has them"
        return [f"{text}: {', '.join(lost)}."] if lost else []


def counts_of(line: Floats, deviation: float, size: float, size_deviation: float) -> list[Count]:
    """Read counts that were moved evenly so as to add up to the group's size."""
    own = deviation * math.sqrt(1 - 1 / len(line))
    margin, counts = MARGIN * math.hypot(own, size_deviation / len(line)), []
    for n in line.clip(0, size).tolist():
        points = 100 * MARGIN * math.hypot(own, size_deviation * (1 / len(line) - n / size)) / size
        if points > _WIDEST_PERCENT:
            counts.append(Count())
        elif n < 1.5 * margin:
            counts.append(Count(at_most=math.ceil(n + margin)))
        else:
            counts.append(Count(Estimate(round(n), margin), Estimate(100 * n / size, points)))
    return counts


class Clip(NamedTuple):
    """Where a number is clipped on each side, and how much that may take from its sums.

    All are in the units of `Tails`. `lost` is for the distances, and `lost_squares` their squares.
    """

    limits: tuple[float, ...] = (1.0, 1.0)
    lost: tuple[float, ...] = (0.0, 0.0)
    lost_squares: tuple[float, ...] = (0.0, 0.0)


class Tails:
    """A number's distances below and above its centre. On each side the range's end is 1."""

    LENGTH = 2 * (len(_OCTAVES) + 1)

    def __init__(self, column: Column) -> None:
        self.column, (low, high) = column, column.bounds
        self._centre, self._spread = number_scale(column)
        self._units = np.array([self._centre - low, high - self._centre]).clip((high - low) / 256)

    def bins(self, table: Table) -> Floats:
        """Give each row's side and octave, or NaN."""
        offsets = table.numbers(self.column.name) - self._centre
        sides = (offsets > 0).astype(np.intp)
        octaves = np.searchsorted(_OCTAVES, np.abs(offsets) / self._units[sides])
        return np.where(np.isnan(offsets), np.nan, sides * (self.LENGTH // 2) + octaves)

    def clip(self, counts: Floats, deviation: float) -> Clip:
        """Clip beyond the last octave that is seen, and take the rest to thin out as it does."""
        sides = []
        ends = zip(counts.reshape(2, -1), self.column.bounds, self._units, strict=True)
        for side, end, unit in ends:
            seen = np.flatnonzero(side > max(_SEEN * deviation, 0.5))
            if not len(seen) or (last := seen[-1]) == len(_OCTAVES):
                sides.append((1.0, *[math.inf if len(seen) else 0.0] * 2))
                continue
            limit, unseen = max(1.0, _OCTAVES[last]), max(side[last + 1], 0) + _UNSEEN * deviation
            inner = (side[last] + unseen) / max(side[max(0, last - 1)] + side[last], side[last])
            ratio = min(unseen / side[last], inner, _HEAVIEST)
            further = side[last] * ratio ** np.arange(1, 13)
            # Chance may put a few more there, and the farthest one can outweigh all the rest.
            further = np.where(further < _FEWEST_FURTHER, 0, further + np.sqrt(further))
            distances = np.maximum(_OCTAVES[last] * 2 ** (np.arange(1, 13) - 0.5), limit)
            # Where patients are seen so far out, a lone one often lies some octaves further still.
            further[_LONE] += _OCTAVES[last] * unit > _LONG_TAIL * self._spread
            # A range that ends at 0 is a quantity's own end, unless patients are seen beyond it.
            further *= end != 0 or limit > 1
            sides.append((limit, *(further @ (distances**k - limit**k) for k in (1, 2))))
        return Clip(*zip(*sides, strict=True))

    def moments(self, table: Table, limits: Floats) -> tuple[Floats, Floats]:
        """Map the limits to z in [-1, 1], and give z and 2z² - 1, which fills that interval too."""
        low, high = self._ends(limits)
        scaled = 2 * (table.numbers(self.column.name).clip(low, high) - low) / (high - low) - 1
        return scaled, 2 * scaled**2 - 1

    def mean_and_sd(
        self, clip: Clip, share: float, count: Estimate, sums: Floats, deviation: float
    ) -> dict[str, Estimate]:
        """Read a group's `moments`. A margin has their noise, to first order, and the clipping.

        A group may have more than its `share` of the tails, so it is allowed the share's root.
        """
        if count.value < max(2, _SURE * count.margin / MARGIN):
            return {}
        low, high = self._ends(np.array(clip.limits))
        half, (first, second) = (high - low) / 2, (sums / count.value).tolist()
        noise, count_noise = MARGIN * deviation / count.value, count.margin / count.value
        each, figures = share**0.5 / count.value, {}
        lost = each * float((self._units * clip.lost).max())
        if (margin := half * math.hypot(noise, first * count_noise) + lost) <= self._spread / 2:
            figures["mean"] = Estimate(low + half * (1 + min(1, max(-1, first))), margin)
        scale = half**2 * count.value / (count.value - 1)
        variance = scale * min(1, (second + 1) / 2 - first**2)
        slopes = noise / 2, 2 * first * noise, (2 * first**2 - second / 2) * count_noise
        margin, lost = scale * math.hypot(*slopes), each * float(self._units**2 @ clip.lost_squares)
        if margin < min(variance, self._spread**2) and lost < _MOST_LOST * variance:
            sd, lowest, highest = np.sqrt(variance + np.array([0, -margin, margin + lost])).tolist()
            figures["sd"] = Estimate(sd, max(sd - lowest, highest - sd))
        return figures

    def _ends(self, limits: Floats) -> list[float]:
        return list((self._centre + np.array([-1, 1]) * self._units * limits).tolist())


class RoundBins:
    """About this many bins over the range, centred on round numbers."""

    def __init__(self, column: Column, wanted: int) -> None:
        self.column, (low, high) = column, column.bounds
        self._digits = -math.floor(math.log10(width := (high - low) / wanted))
        unit = 10.0**-self._digits
        self._width = unit * min((1, 2, 5, 10), key=lambda k: abs(math.log(k * unit / width)))
        self._first = math.floor(low / self._width + 0.5)
        self.length = math.floor(high / self._width + 0.5) - self._first + 1

    def of(self, values: Floats) -> Floats:
        """Give each value's bin."""
        return np.asarray(np.floor(values / self._width + 0.5) - self._first).clip(
            0, self.length - 1
        )

    def quartiles(self, counts: Floats, deviation: float, clip: Clip) -> dict[str, Estimate]:
        """Give each quartile as its bin's centre. The margin covers every bin that it may be in."""
        figures, inside = {}, np.arange(1, self.length)
        for name, share in QUARTILES.items():
            excess = counts.cumsum()[:-1] - share * counts.sum()
            weights = inside * (1 - share) ** 2 + (self.length - inside) * share**2
            band = MARGIN * deviation * np.sqrt(weights)
            at = int((excess < 0).sum())
            possible = np.append(excess >= -band, True) & np.append(True, excess <= band)
            # An end bin also has those who were seen to lie beyond the range.
            if (possible[[0, -1]] & (np.array(clip.limits) > 1)).any():
                continue
            reach = np.abs(np.flatnonzero(possible) - at).max(initial=0) + 0.5
            if (margin := float(reach * self._width)) <= number_scale(self.column)[1]:
                centre = round((self._first + at) * self._width, self._digits)
                figures[name] = Estimate(float(np.clip(centre, *self.column.bounds)), margin)
        return figures
