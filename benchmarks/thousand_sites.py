"""A round of all of 1,000 sites on Ray, with 10k generated values, beside plain FedAvg."""

from benchmarks.contenders import PLAIN, RISKS, SECRET_SHARING
from benchmarks.figures import Sheet, median_ratio
from benchmarks.on_ray import race_on_ray
from flower_secure.protocol.sizing import graph_size

SITES, VALUES, TURNS = 1000, 10_000, 2


def main() -> None:
    sheet = Sheet("thousand_sites")
    dropped, _ = RISKS.counts(SITES)
    laps, with_dropout = race_on_ray((PLAIN, SECRET_SHARING), SITES, VALUES, TURNS, dropped)
    assert with_dropout is not None
    ours = laps[SECRET_SHARING]
    sheet.add("Neighbours of a site", graph_size(SITES, RISKS)[0])
    for name, each in laps.items():
        sheet.add(f"A round on Ray: {name}", each.median("seconds"), "s")
    ratio = median_ratio(ours.each("seconds"), laps[PLAIN].each("seconds"))
    sheet.add("Our round over plain FedAvg's", ratio, "×", at_most=2.3)
    sheet.add("Our first round, with set-up", ours.first.seconds, "s")
    sheet.add(f"A round in which {dropped} sites drop out", with_dropout.seconds, "s")
    name = f"Its largest error, against the mean of the other {SITES - dropped}"
    sheet.add(name, with_dropout.error, at_most=1e-6)
    sheet.finish(ray=laps, with_dropout=with_dropout)


if __name__ == "__main__":
    main()
