"""An exact study's time grid: the fine bins that are counted, and the merged ones."""

import math

import numpy as np

from flower_secure.models.design import Floats, Indices
from flower_secure.models.survival import Curve, from_the_end, kaplan_meier

_LEAST_FINE_BINS, _LEAST_PRINTED_BINS = 500, 40


class Grid:
    """Bins that end at round times, and hold a time on their end. Time 0 has a bin of its own.

    Within a bin, events come before losses to follow-up. That is right for tied times, and the
    bins are too narrow for it to matter otherwise: they are ten times narrower again in the first
    tenth of the horizon, and a hundred times in the first hundredth.
    """

    def __init__(self, horizon: float) -> None:
        spans = [_round_times(horizon / scale, _LEAST_FINE_BINS) for scale in (1, 10, 100)]
        printed = np.append(_round_times(horizon, _LEAST_PRINTED_BINS), horizon)
        self.ends = np.unique(np.concatenate([[0.0], *spans, printed]))
        self._printed = self.bins(np.unique(printed))

    def __len__(self) -> int:
        return len(self.ends)

    def bins(self, times: Floats) -> Indices:
        """Find each time's bin. None may be past the horizon."""
        return np.searchsorted(self.ends, times)

    def curve(self, events: Floats, censored: Floats, least: int) -> Curve:
        """Estimate on the fine bins, and keep only times between which `least` patients leave.

        The band is Greenwood's, on the log-log scale.
        """
        at_risk = from_the_end(events + censored)
        survival, low, high = kaplan_meier(events, at_risk)
        # Those who reach the horizon are still followed there.
        staying = np.append(at_risk[1:], censored[-1])
        kept = self._merged(at_risk[0], staying, least)
        halved = np.flatnonzero(survival[: kept.max(initial=-1) + 1] <= 0.5 + 1e-12)
        middle, low, high = (np.append(1, each[kept]) for each in (survival, low, high))
        return Curve(
            at_risk[0],
            events.sum(),
            np.append(0, self.ends[kept]),
            middle,
            low,
            high,
            np.append(at_risk[0], staying[kept]),
            float(self.ends[halved[0]]) if len(halved) else None,
        )

    def _merged(self, patients: float, staying: Floats, least: int) -> Indices:
        allowed = [end for end in self._printed if not 0 < staying[end] < least]
        kept, before = [], patients
        for end in allowed:
            if before - staying[end] >= least:
                kept.append(end)
                before = staying[end]
        # Too few leave after the last of them, so its bin takes them in.
        if before and allowed and (kept or staying[allowed[-1]] == patients):
            kept[-1:] = allowed[-1:]
        return np.array(kept, np.intp)


def merge_by_events(events: Floats, least: float) -> Indices:
    """Number the fine bins by the merged bin that they join, which has `least` events or more."""
    merged, number, held = np.zeros(len(events), np.intp), 0, 0.0
    for place, count in enumerate(events.tolist()):
        merged[place], held = number, held + count
        if held >= least:
            number, held = number + 1, 0.0
    return merged.clip(max=max(number - 1, 0))


def _round_times(span: float, least: int) -> Floats:
    """Give `least` times or more up to `span`, in steps of 1, 2 or 5 times a power of ten."""
    power = math.floor(math.log10(span / least))
    size = max(each for each in (1, 2, 5) if each == 1 or each * 10.0**power <= span / least)
    counts = size * np.arange(1.0, span / (size * 10.0**power) + 1)
    # Dividing gives the very number that a file's 0.3 is read as, and multiplying by 0.1 does not.
    times = counts / 10.0**-power if power < 0 else counts * 10.0**power
    return np.asarray(times[times <= span])
