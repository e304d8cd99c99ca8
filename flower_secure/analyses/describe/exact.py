"""Table 1 without noise: the counts first, and then only what rests on enough patients."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from flower_secure.analyses.analysis import Coordination
from flower_secure.analyses.describe import differences, quantiles
from flower_secure.analyses.describe.cells import Cells
from flower_secure.analyses.describe.exact_numbers import (
    HISTOGRAMS,
    MOMENTS,
    NumberSums,
    NumberSurvey,
)
from flower_secure.analyses.describe.summary import Count, Estimate, Group, Summary, TableOne
from flower_secure.analyses.describe.suppression import Marks, hide_small, pool_small
from flower_secure.analyses.query import require_ask
from flower_secure.errors import AnalysisError
from flower_secure.sums.bounded.inquiry import Ask, Shape
from flower_secure.sums.bounded.rows import Floats, Rows, Total
from flower_secure.tables.table import Table

_COUNTS = "counts"


class ExactMethod:
    """One sum of counts, and three more if any column is a number."""

    def __init__(self, cells: Cells, reference: int, least: int) -> None:
        self._cells, self._reference, self._least = cells, reference, least
        self._numbers = {c.name: NumberSums(cells, at) for at, c in enumerate(cells.numbers)}
        self._parts = {
            f"{name} {sums.place}": sums
            for sums in self._numbers.values()
            for name in (MOMENTS, HISTOGRAMS)
        }
        self.most_steps = 1 + quantiles.DEPTH * bool(cells.numbers)

    def shape(self, ask: Ask) -> Shape:
        if ask.part in self._parts:
            return self._parts[ask.part].shape(ask)
        require_ask((ask.step, ask.part, len(ask.parameters)) == (0, _COUNTS, 0))
        return Shape(self._cells.length, 1.0)

    def contribute(self, ask: Ask, table: Table) -> Rows:
        if ask.part in self._parts:
            return self._parts[ask.part].contribute(ask, table)
        counts = np.zeros(self._cells.length + 1)
        for places in self._cells.places(table):
            counts += np.bincount(places + 1, minlength=len(counts))
        return Total(counts[1:])

    def coordinate(self) -> Coordination[TableOne]:
        (total,) = yield [Ask(0, _COUNTS)]
        blocks = self._cells.blocks(np.rint(total.values))
        joined = pool_small(blocks[0].sum(axis=0), self._least)
        if joined.max() < 0:
            raise AnalysisError(
                f"fewer than {self._least} patients are in the study: widen include, or add sites"
            )
        membership = joined[:, None] == np.arange(joined.max() + 1)
        counts = {c.name: b @ membership for c, b in zip(self._cells.columns, blocks, strict=True)}
        pools = {name: pool_small(counts[name][0], self._least) for name in self._numbers}
        surveys = {
            name: NumberSurvey(sums, np.append(pools[name], -1)[joined], block[0])
            for name, block in zip(counts, blocks, strict=True)
            if (sums := self._numbers.get(name)) and pools[name].max() >= 0
        }
        for step in range(1, self.most_steps if surveys else 0):
            asked = [survey.asks(step) for survey in surveys.values()]
            totals = iter((yield [ask for asks in asked for ask in asks]))
            for survey, asks in zip(surveys.values(), asked, strict=True):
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
            Group(" or ".join(label), Estimate(int(size)), column)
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
        return TableOne(overall, groups if len(groups) > 1 else [], reference, warnings)

    def _counted(self, counts: Floats) -> tuple[list[Summary], list[Marks]]:
        """Give each group's counts and then everyone's, and the values that each one hides."""
        hidden = hide_small(counts, self._least)
        marks = [*(hidden.values & is_hidden for is_hidden in hidden.groups), hidden.totals]
        lines = [*counts.T, counts.sum(axis=1)]
        return [_summary(*pair) for pair in zip(lines, marks, strict=True)], marks

    def _category(self, counts: Floats, reference: int) -> list[Summary]:
        summaries, marks = self._counted(counts)
        for group in _others(summaries, reference):
            # A difference of the hidden counts would help to solve for them.
            pair, hidden = counts.T[[group, reference]], marks[group] | marks[reference]
            printed = [pair[:, :-1][:, ~hidden[:-1]], pair[:, hidden].sum(axis=1)]
            difference = differences.of_shares(np.column_stack(printed))
            is_told = not hidden.any() or pair[:, :-1][:, ~hidden[:-1]].any()
            summaries[group].figures["smd"] = difference if is_told else Estimate()
        return summaries

    def _number(
        self, counts: Floats, reference: int, pools: NDArray[np.intp], survey: NumberSurvey | None
    ) -> list[Summary]:
        summaries = [Summary(each.missing) for each in self._counted(counts)[0]]
        if survey is not None:
            figures = survey.figures()
            summaries[-1].figures |= figures[-1]
            for summary, pool in zip(summaries, pools, strict=False):
                if pool >= 0 and (pools == pool).sum() == 1:
                    summary.figures |= figures[pool]
        for group in _others(summaries, reference):
            difference = differences.of_means(summaries[group], summaries[reference])
            summaries[group].figures["smd"] = difference
        return summaries


def _others(summaries: Sequence[Summary], reference: int) -> list[int]:
    return [group for group in range(len(summaries) - 1) if group != reference]


def _summary(counts: Floats, hidden: Marks) -> Summary:
    def count(n: float) -> Count:
        return Count(Estimate(int(n)), Estimate(float(100 * n / counts.sum())))

    *levels, missing = (
        Count() if hide else count(n) for n, hide in zip(counts, hidden, strict=True)
    )
    return Summary(missing, levels, count(counts[hidden].sum()) if hidden.any() else None)
