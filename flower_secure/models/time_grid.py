"""An exact study's time bins, which close in on the data in three sums.

A bin is named by its start, and runs up to the next one. Starts are short decimals, so a time
that is written with few digits is the start of its bin.
"""

import math

import numpy as np

from flower_secure.models.design import Floats, Indices
from flower_secure.models.survival import from_the_end

MOST_FINE_BINS = 30_000
MOST_ROUND_TIMES = 101
_LEAST_ROUND_TIMES = 40
_POWERS = np.array([float(10**power) for power in range(14)])
_DECADES = np.array([float(f"1e{power}") for power in range(-3, 14)])
SHORTEST = 1e-8


def tied(times: Floats) -> Floats:
    """Round to nine digits and twelve decimals, so that floating-point error parts no tie."""
    times = times.clip(-_POWERS[-1], _POWERS[-1])
    decimals = 12 - np.searchsorted(_DECADES, np.abs(times), "right")
    up, down = _POWERS[decimals.clip(0)], _POWERS[(-decimals).clip(0)]
    # Dividing gives the very number that a file's 0.3 is read as, and multiplying by 0.1 does not.
    return np.asarray(np.rint(times * up / down) * down / up)


def bins_of(starts: Floats, times: Floats) -> Indices:
    """Find each time's bin. The first start is 0."""
    return np.searchsorted(starts, times, "right") - 1


def coarse_starts(horizon: float) -> Floats:
    """List 0, every time of two digits from `SHORTEST` on, and the horizon."""
    units = SHORTEST * 10.0 ** np.arange(-1, 20)
    starts = tied(np.outer(units, np.arange(10, 100)).astype(float).ravel())
    return np.concatenate([[0], starts[starts < horizon], [horizon]])


def fine_starts(coarse: Floats, patients: Floats) -> Floats:
    """Cut each coarse bin that has patients into 10, 100 or more, and the fullest into the most."""
    held = np.argsort(-patients[:-1], kind="stable")[: np.count_nonzero(patients[:-1])]
    room = MOST_FINE_BINS - len(coarse)
    parts = np.full(len(held), 10 ** int(math.log10(room / max(len(held), 1))))
    parts[: (room - parts.sum()) // (9 * parts.max(initial=1))] *= 10
    # The horizon may cut the last bin short.
    widths = 10 ** np.floor(np.log10(coarse[held].clip(SHORTEST)) - 1 + 1e-9)
    cuts = [coarse[at] + w * np.arange(n) / n for at, w, n in zip(held, widths, parts, strict=True)]
    return np.unique(tied(np.concatenate([coarse, *cuts])).clip(max=coarse[-1]))


def event_starts(fine: Floats, censored: Floats, events: Floats, most: int) -> Floats:
    """Keep the fine bins with events, and the gaps between them.

    If there are over `most`, neighbours are joined, to equal shares of the events and the hazard.
    """
    first = last = np.flatnonzero(events)
    if len(first) > most:
        hazards = events[first] / from_the_end(events + censored)[first]
        sizes = events[first] / events.sum() + hazards / hazards.sum()
        # Numbered by its middle, a large tie stays apart from both of its neighbours.
        breaks = np.diff(np.floor((sizes.cumsum() - sizes / 2) * most / 2)) > 0
        first, last = first[np.append(True, breaks)], last[np.append(breaks, True)]
    kept = np.unique(np.concatenate([[0], first, last + 1]).clip(max=len(fine) - 1))
    return np.asarray(fine[kept])


def round_times(span: float, horizon: float) -> Floats:
    """Give 40 to 100 times up to `span`, in steps of 1, 2 or 5 times 10ⁿ, and the horizon."""
    longest = max(span, SHORTEST) / _LEAST_ROUND_TIMES
    unit = 10.0 ** math.floor(math.log10(longest))
    step = unit * max(each for each in (1, 2, 5) if each == 1 or each * unit <= longest)
    times = tied(np.arange(1, MOST_ROUND_TIMES, dtype=np.float64) * step)
    return np.append(times[(times <= span) & (times < horizon)], horizon)


def ordering_error(censored: Floats, events: Floats, is_tied: Floats) -> float:
    """Estimate, in standard errors, how far Cox's fit moves if a bin's times are taken for tied.

    A risk set is then wrong in at most the share w of its patients who leave in that bin. That
    adds noise of about w, and a bias of about w², to its event's score, whose variance is 1.
    """
    # Those who enter late count as less than none censored.
    shares = (events + np.abs(censored) - 1).clip(0) / from_the_end(events + censored).clip(1)
    squares = (events * (1 - is_tied) * shares.clip(max=1) ** 2).sum()
    return float((squares**0.5 + squares) / events.sum() ** 0.5)
