"""Secret sharing beside Flower's SecAgg+, on the same graph, with generated updates."""

from benchmarks.contenders import PLAIN, RISKS, SECAGG, SECRET_SHARING
from benchmarks.figures import Sheet, median_ratio
from benchmarks.on_ray import race_on_ray
from benchmarks.race import Laps, Race
from flower_secure.protocol.sizing import graph_size

RIVALS = (SECAGG, SECRET_SHARING)


def site_cost(sheet: Sheet) -> dict[str, Laps]:
    values = 1_000_000
    laps = Race.local(RIVALS, sites=10, values=values).run(5)
    for name, each in laps.items():
        sheet.add(f"10 × 1M, a site's added CPU time: {name}", each.median("added_seconds"), "s")
    theirs, ours = (laps[name].each("added_seconds") for name in RIVALS)
    sheet.add("10 × 1M, ours over SecAgg+'s", median_ratio(ours, theirs), "×", at_most=1 / 3)
    first = laps[SECRET_SHARING].first.added_seconds
    sheet.add("10 × 1M, our first round, with set-up", first, "s")
    for name, each in laps.items():
        sheet.add(f"10 × 1M, upload: {name}", each.median("bytes_up") / values, "bytes a value")
    sheet.add(f"10 × 1M, largest error: {SECAGG}", laps[SECAGG].error)
    ours_error = laps[SECRET_SHARING].error
    sheet.add(f"10 × 1M, largest error: {SECRET_SHARING}", ours_error, at_most=1e-6)
    return laps


def round_on_ray(sheet: Sheet) -> dict[str, Laps]:
    sites = 100
    laps = race_on_ray((PLAIN, *RIVALS), sites, values=100_000, turns=3)
    sheet.add("100 × 100k, neighbours of a site, in both", graph_size(sites, RISKS)[0])
    for name, each in laps.items():
        sheet.add(f"100 × 100k, a round on Ray: {name}", each.median("seconds"), "s")
    theirs, ours = (laps[name].each("seconds") for name in RIVALS)
    sheet.add("100 × 100k, ours over SecAgg+'s", median_ratio(ours, theirs), "×", at_most=0.5)
    sheet.add("100 × 100k, our first round, with set-up", laps[SECRET_SHARING].first.seconds, "s")
    return laps


def main() -> None:
    sheet = Sheet("secret_sharing")
    sheet.finish(local=site_cost(sheet), ray=round_on_ray(sheet))


if __name__ == "__main__":
    main()
