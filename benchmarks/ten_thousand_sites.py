"""A first round of all of 10,000 sites on Ray, of which a tenth drop out, beside one of 1,000.

An argument replaces the larger number, for a machine that is too small or too busy for it.
"""

import sys

from benchmarks.contenders import RISKS, SECRET_SHARING
from benchmarks.figures import Sheet
from benchmarks.on_ray import Heat, run_heats
from benchmarks.thousand_sites import add_ratios, add_times
from flower_secure.protocol.sizing import graph_size

MANY, FEW, VALUES = 10_000, 1000, 1000


def main(many: int = MANY) -> None:
    sheet, laps = Sheet("ten_thousand_sites"), {}
    for sites in (many, FEW):
        name, (dropped, _) = f"{sites:,} sites", RISKS.counts(sites)
        (laps[sites],), peak = run_heats([Heat(SECRET_SHARING, dropped)], sites, VALUES)
        sheet.add(f"{name}: neighbours of a site", graph_size(sites, RISKS)[0])
        add_times(sheet, f"{name}: the round", laps[sites])
        sheet.add(f"{name}: largest error", laps[sites].error, at_most=1e-6)
        sheet.add(f"{name}: peak memory", peak / 1e9, "GB", at_most=8)
    add_ratios(sheet, "The larger round over the smaller", laps[many], laps[FEW], 1.5 * many / FEW)
    sheet.finish(laps=laps)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
