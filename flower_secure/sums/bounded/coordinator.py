"""The coordinator's part in a bounded sum."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from flower_secure.errors import Refusal, RoundError
from flower_secure.protocol.base import require_sites
from flower_secure.protocol.link import Steps
from flower_secure.protocol.messages import MAX_BITS
from flower_secure.protocol.values import Values
from flower_secure.sums.bounded.inquiry import Ask, Execution, Inquiry, Shape, Sum
from flower_secure.sums.bounded.layout import (
    BoundedLayout,
    WrittenAsk,
    choose_bits,
    lengths_of,
    step_size,
)
from flower_secure.sums.bounded.rows import Floats
from flower_secure.sums.bounded.wide_values import read_wide
from flower_secure.sums.coordinator import Call, Coordinator, Needs
from flower_secure.sums.round import Round


def add_up(
    coordinator: Coordinator,
    call: Call,
    inquiry: Inquiry,
    execution: Execution,
    asks: Sequence[Ask],
    min_sites: int | None = None,
) -> Steps[list[Sum]]:
    """Yield the exchanges of one sum, and return each ask's total or raise RoundError.

    With no asks, one exchange finds out whether every site admits the whole inquiry. The sum
    needs everyone, unless it has local noise and `min_sites` is given.
    """
    protection, shapes = inquiry.protection, [inquiry.shape(ask) for ask in asks]
    length, wide = lengths_of(shapes)

    def sums(current: Round) -> Steps[list[Sum]]:
        sites = len(current.cohort)
        protection.require_honest_site(sites)
        bit_range = current.protocol.bit_range(sites)[0], MAX_BITS
        layout = BoundedLayout(
            inquiry=inquiry.digest,
            execution=execution,
            asks=tuple(map(WrittenAsk.of, asks)),
            bits=choose_bits(shapes, protection, sites, bit_range),
            sites=sites,
            instructions=call.instructions,
        )
        deviations = [protection.site_deviation(shape, sites) for shape in shapes]
        try:
            steps = [step_size(*pair, layout) for pair in zip(shapes, deviations, strict=True)]
        except Refusal as refusal:
            raise RoundError("imprecise", refusal.detail) from None
        if asks:
            yield from current.gather_parcels(layout)
        plan = current.plan(current.sum_id, current.cohort, length, layout.bits, layout, wide)
        replies = yield from current.collect(plan)
        if not asks:
            require_sites(current.link, len(replies), plan.min_sites)
            return []
        total, summed = yield from current.open(plan, replies)
        current.count(summed)
        counted = len(current.report.counted)
        return [
            Sum(part, deviation * counted**0.5, counted)
            for part, deviation in zip(_parts(total, shapes, steps), deviations, strict=True)
        ]

    call = replace(call, everyone=min_sites is None or not protection.is_local)
    return coordinator.conduct(call, Needs(length + wide, min_sites), sums)


def _parts(total: Values, shapes: Sequence[Shape], steps: Sequence[float]) -> Iterator[Floats]:
    """Give each ask its values, from the words or from the wide numbers."""
    words, wide = total.words.astype(np.float64), read_wide(total.wide)
    for shape, step in zip(shapes, steps, strict=True):
        if shape.is_wide:
            part, wide = np.split(wide, [shape.length])
            yield part
        else:
            part, words = np.split(words, [shape.length])
            yield part * step
