"""How many sites a sum needs, and how many neighbours or key holders (Bell et al. 2020)."""

import math
from dataclasses import dataclass
from functools import cache

from flower_secure.errors import SettingError

SMALL_COHORT = 32
_LEAK_CHANCE = 2.0**-41
_STALL_CHANCE = 2.0**-20


@dataclass(frozen=True)
class Risks:
    """The shares of a large cohort that may drop out, and that may side with the coordinator."""

    dropout: float = 1 / 3
    corrupt: float = 0.05

    def __post_init__(self) -> None:
        for name, share in (("dropout", self.dropout), ("corrupt", self.corrupt)):
            if not (isinstance(share, int | float) and 0 <= share < 0.5):
                raise SettingError(name, share, "a share of the sites, from 0 to under 0.5")

    def counts(self, sites: int) -> tuple[int, int]:
        """Return the most dropped and the most corrupt sites.

        A small cohort allows for all but a majority to be corrupt, and no larger one for fewer.
        """
        corrupt = max(min(sites, SMALL_COHORT) // 2, math.floor(self.corrupt * sites + 1e-9))
        return math.floor(self.dropout * sites + 1e-9), corrupt


def majority(sites: int) -> int:
    """Return more than half, and never under two."""
    return max(2, sites // 2 + 1)


def fewest_sites(cohort: int) -> int:
    """Return the least sum that dropouts may leave. In one of two, each can read the other."""
    return 3 if cohort > 2 else 2


@cache
def graph_size(sites: int, risks: Risks, sampled: int | None = None) -> tuple[int, int]:
    """Return the number of neighbours, and how many of them it takes to rebuild a seed.

    `sampled` is the cohort's size before any site left, if some have. The corrupt are counted in
    it, since those who leave may all be honest.
    """
    dropped, corrupt = risks.counts(sites)[0], risks.counts(sampled or sites)[1]
    for neighbours in range(2, sites - 1, 2) if sites > SMALL_COHORT else ():
        # The ring falls apart only if two runs of neighbours/2 sites are all gone or corrupt.
        cuts = sites * (sites - neighbours - 1) / 2
        if cuts * _at_least(neighbours, neighbours, dropped + corrupt, sites) >= _LEAK_CHANCE:
            continue
        for threshold in range(2, neighbours + 1):
            if _at_least(threshold, neighbours, corrupt, sites - 1) <= _LEAK_CHANCE / sites:
                stall = _at_least(neighbours - threshold + 1, neighbours, dropped, sites - 1)
                if stall <= _STALL_CHANCE / sites:
                    return neighbours, threshold
                break
    return sites - 1, max(majority(sites), corrupt + 1)


@cache
def committee_size(
    sites: int, threshold: int | None, risks: Risks, sampled: int | None = None
) -> tuple[int, int]:
    """Return the number of key holders and the threshold, by default a majority of them."""
    dropped, corrupt = risks.counts(sites)[0], risks.counts(sampled or sites)[1]
    for holders in range(threshold or 3, sites) if sites > SMALL_COHORT else ():
        needed = threshold or majority(holders)
        stalls = _at_least(holders - needed + 1, holders, dropped, sites) >= _STALL_CHANCE
        leaks = threshold is None and _at_least(needed, holders, corrupt, sites) > _LEAK_CHANCE
        if not (stalls or leaks):
            return holders, needed
    return sites, threshold or max(majority(sites), corrupt + 1)


def _at_least(least: int, drawn: int, marked: int, total: int) -> float:
    """Return the hypergeometric tail, from exact counts."""
    # Colluders are counted among those sampled, so they can outnumber those who are left.
    marked = min(marked, total)
    ways = sum(
        math.comb(marked, hits) * math.comb(total - marked, drawn - hits)
        for hits in range(least, min(drawn, marked) + 1)
    )
    return ways / math.comb(total, drawn)
