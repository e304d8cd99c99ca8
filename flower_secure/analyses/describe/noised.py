"""Table 1 under DP: counts and moments, and then histograms as fine as the noise allows."""

import math
from collections.abc import Iterator

import numpy as np

from flower_secure.analyses.analysis import Coordination
from flower_secure.analyses.describe import differences
from flower_secure.analyses.describe.cells import Cells
from flower_secure.analyses.describe.noised_figures import (
    MARGIN,
    RoundBins,
    counts_of,
    mean_and_sd,
    scaled_moments,
)
from flower_secure.analyses.describe.summary import Estimate, Group, Summary, TableOne
from flower_secure.analyses.query import require_ask
from flower_secure.errors import AnalysisError
from flower_secure.sums.bounded.inquiry import Ask, Shape, Sum
from flower_secure.sums.bounded.rows import Bins, Floats, Rows
from flower_secure.tables.table import Table

_COUNTS, _MOMENTS, _HISTOGRAMS = "counts", "moments", "histograms"
_FEWEST_BINS, _MOST_BINS = 8, 200
# In deviations of its noise. An empty group passes once in 30,000 times.
_NOT_EMPTY = 4
_WIDEST_DIFFERENCE = 0.5


class NoisedMethod:
    """A column's counts get one part of the budget, and a number's other two asks two each."""

    def __init__(self, cells: Cells, reference: int) -> None:
        self._cells, self._reference = cells, reference
        self.most_steps = 1 + bool(cells.numbers)

    def shape(self, ask: Ask) -> Shape:
        cells = self._cells
        columns, numbers, groups = len(cells.columns), len(cells.numbers), len(cells.groups)
        parts, asked = columns + 4 * numbers, (ask.step, ask.part, len(ask.parameters))
        if asked == (0, _COUNTS, 0):
            return Shape(cells.length, math.sqrt(columns), columns / parts)
        require_ask(numbers > 0)
        if asked == (0, _MOMENTS, 0):
            return Shape(2 * numbers * groups, math.sqrt(2 * numbers), 2 * numbers / parts)
        require_ask(asked == (1, _HISTOGRAMS, 1))
        require_ask(float(ask.parameters[0]) in range(_FEWEST_BINS, _MOST_BINS + 1))
        length = groups * sum(bins.length for bins in self._bins(ask))
        return Shape(length, math.sqrt(numbers), 2 * numbers / parts)

    def contribute(self, ask: Ask, table: Table) -> Rows:
        if ask.part == _COUNTS:
            return Bins(np.column_stack(list(self._cells.places(table))))
        numbers, groups = self._cells.numbers, self._cells.group_of(table)[:, None]
        values = [table.numbers(column.name) for column in numbers]
        amounts: Floats | float = 1.0
        if ask.part == _MOMENTS:
            pairs = map(scaled_moments, numbers, values)
            amounts = np.column_stack([moment for pair in pairs for moment in pair])
            lines = np.where(np.isnan(amounts), np.nan, np.arange(2 * len(numbers)))
        else:
            bins = self._bins(ask)
            lines = np.column_stack(list(map(RoundBins.of, bins, values)))
            lines += np.cumsum([0, *(each.length for each in bins[:-1])])
        places = lines * len(self._cells.groups) + groups
        return Bins(np.where((groups < 0) | np.isnan(places), -1, places).astype(np.intp), amounts)

    def coordinate(self) -> Coordination[TableOne]:
        cells = self._cells
        counts, *moments = yield [Ask(0, _COUNTS), *[Ask(0, _MOMENTS)] * bool(cells.numbers)]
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
        if cells.numbers:
            # Wide bins blur a quartile, and many bins add up more noise. This balances the two.
            usual = np.median([group.n.value for group in groups])
            wanted = np.clip(
                round((2 * usual / counts.deviation) ** (2 / 3)), _FEWEST_BINS, _MOST_BINS
            )
            ask = Ask(1, _HISTOGRAMS, np.array([wanted], np.float64))
            (histograms,) = yield [ask]
            for each, group in zip(members, groups, strict=True):
                for at, figures in self._numbers(each, blocks, moments[0], ask, histograms):
                    group.summaries[at].figures |= figures
        overall = groups.pop()
        reference = told.index(self._reference) if self._reference in told else 0
        for place, group in enumerate(groups):
            if place != reference:
                pairs = [block[:-1, [told[place], told[reference]]].T for block in blocks]
                self._compare(group, groups[reference], pairs, counts.deviation)
        return TableOne(overall, groups, reference, self._warnings(told))

    def _bins(self, ask: Ask) -> list[RoundBins]:
        return [RoundBins(column, int(ask.parameters[0])) for column in self._cells.numbers]

    def _numbers(
        self, members: list[int], blocks: list[Floats], moments: Sum, ask: Ask, histograms: Sum
    ) -> Iterator[tuple[int, dict[str, Estimate]]]:
        """Give each number's place among the columns, and its figures in these groups together."""
        cells, bins, wider = self._cells, self._bins(ask), math.sqrt(len(members))
        sums, counts = (
            total.values.reshape(-1, len(cells.groups))[:, members].sum(axis=1)
            for total in (moments, histograms)
        )
        lines = np.split(counts, np.cumsum([each.length for each in bins]))
        for column, each, pair, line in zip(
            cells.numbers, bins, sums.reshape(-1, 2), lines, strict=False
        ):
            # The counts have the moments' deviation, and moving them only lessened it.
            at, deviation = cells.columns.index(column), moments.deviation * wider
            count = Estimate(float(blocks[at][0, members].sum()), MARGIN * deviation)
            figures = mean_and_sd(column, count, pair, deviation)
            if count.value > _NOT_EMPTY * deviation:
                figures |= each.quartiles(line, histograms.deviation * wider)
            yield at, figures

    def _compare(self, group: Group, reference: Group, pairs: list[Floats], noise: float) -> None:
        for column, own, other, pair in zip(
            self._cells.columns, group.summaries, reference.summaries, pairs, strict=True
        ):
            if column.type == "number":
                difference = differences.of_means(own, other)
            else:
                difference = differences.of_shares(pair, noise)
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
