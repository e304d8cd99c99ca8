"""A round of all of 1,000 sites on Ray, with 10k generated values, beside plain FedAvg."""

from benchmarks.contenders import PLAIN, RISKS, SECRET_SHARING
from benchmarks.figures import Sheet
from benchmarks.on_ray import Heat, run_heats
from benchmarks.race import Lap
from flower_secure.protocol.sizing import graph_size

SITES, VALUES = 1000, 10_000


def main() -> None:
    sheet = Sheet("thousand_sites")
    heats = {
        "The first secure round, with set-up": Heat(SECRET_SHARING),
        "Plain FedAvg on Flower's engine": Heat(PLAIN, unchanged=True),
        "Secret sharing under flower-secure's launcher": Heat(SECRET_SHARING),
        "Plain FedAvg under flower-secure's launcher": Heat(PLAIN),
        "Secret sharing on Flower's engine, as under `flwr run`": Heat(
            SECRET_SHARING, unchanged=True
        ),
    }
    laps, _ = run_heats(list(heats.values()), SITES, VALUES)
    _, plain, ours, _, ours_unchanged = laps
    sheet.add("Neighbours of a site", graph_size(SITES, RISKS)[0])
    for name, lap in zip(heats, laps, strict=True):
        add_times(sheet, name, lap)
    add_ratios(
        sheet,
        "Secret sharing under flower-secure's launcher, over plain on Flower's engine",
        ours,
        plain,
        2,
    )
    add_ratios(sheet, "Secret sharing over plain, both on Flower's engine", ours_unchanged, plain)
    sheet.add("Largest error", max(laps[at].error for at in (0, 2, 4)), at_most=1e-6)
    sheet.finish(laps=laps)


def add_times(sheet: Sheet, name: str, lap: Lap) -> None:
    sheet.add(name, lap.seconds, "s")
    sheet.add(f"{name}, CPU time", lap.cpu_seconds, "s")


def add_ratios(sheet: Sheet, name: str, top: Lap, bottom: Lap, most: float | None = None) -> None:
    sheet.add(name, top.seconds / bottom.seconds, "×", at_most=most)
    sheet.add(f"{name}, CPU time", top.cpu_seconds / bottom.cpu_seconds, "×", at_most=most)


if __name__ == "__main__":
    main()
