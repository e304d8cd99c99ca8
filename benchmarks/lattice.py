"""The lattice scheme beside TenSEAL's CKKS and plain FedAvg: 5 sites, 5M generated values."""

import statistics
import time

import numpy as np
import tenseal

from benchmarks import workload
from benchmarks.contenders import LATTICE, PLAIN
from benchmarks.figures import Sheet, median_ratio
from benchmarks.on_ray import race_on_ray
from benchmarks.race import Laps, Race

SITES, VALUES, ROWS = 5, 5_000_000, 2000
CKKS_DEGREE, CKKS_MODULI, CKKS_SCALE = 8192, [60, 40, 40], 2**40


def ckks_upload(context: tenseal.Context, model: workload.Layers) -> tuple[float, int]:
    """Encrypt and serialise a model in full ciphertexts. Return the CPU time and the bytes."""
    flat, slots = np.concatenate(model, axis=None), CKKS_DEGREE // 2
    seconds, size = 0.0, 0
    for start in range(0, flat.size, slots):
        values = flat[start : start + slots].tolist()
        started = time.process_time()
        size += len(tenseal.ckks_vector(context, values).serialize())
        seconds += time.process_time() - started
    return seconds, size


def site_cost(sheet: Sheet) -> dict[str, object]:
    context = tenseal.context(
        tenseal.SCHEME_TYPE.CKKS, CKKS_DEGREE, coeff_mod_bit_sizes=CKKS_MODULI, n_threads=1
    )
    context.global_scale = CKKS_SCALE
    race, model = Race.local([LATTICE], SITES, VALUES), workload.first_model(VALUES)
    theirs, sizes = zip(*(ckks_upload(context, model) for _ in race.turns(3)), strict=True)
    ours = race.laps[LATTICE]
    sheet.add("A site's CPU time: CKKS", statistics.median(theirs), "s")
    sheet.add("A site's CPU time: lattice", ours.median("added_seconds"), "s")
    speedup = median_ratio(theirs, ours.each("added_seconds"))
    sheet.add("CKKS's time over ours", speedup, "×", at_least=10)
    sheet.add("Upload: CKKS", max(sizes) / VALUES, "bytes a value")
    sheet.add("Upload: lattice", max(ours.each("bytes_up")) / VALUES, "bytes a value", at_most=5.1)
    sheet.add("Largest error", ours.error, at_most=1e-5)
    return {"CKKS": theirs, LATTICE: ours}


def round_on_ray(sheet: Sheet) -> dict[str, Laps]:
    laps = race_on_ray((PLAIN, LATTICE), SITES, VALUES, turns=7)
    for name, each in laps.items():
        sheet.add(f"A round on Ray: {name}", each.median("seconds"), "s")
    ours, plain = laps[LATTICE].each("seconds"), laps[PLAIN].each("seconds")
    sheet.add("Our round over plain FedAvg's", median_ratio(ours, plain), "×", at_most=3)
    added = statistics.median(more - less for more, less in zip(ours, plain, strict=True))
    sheet.add("Time added to a round", added, "s")
    sheet.add("Our first round, with the key and ranges", laps[LATTICE].first.seconds, "s")
    return laps


def round_with_training(sheet: Sheet) -> dict[str, Laps]:
    laps = race_on_ray((PLAIN, LATTICE), SITES, VALUES, turns=3, rows=ROWS)
    for name, each in laps.items():
        sheet.add(f"With an epoch of {ROWS:,} rows a site: {name}", each.median("seconds"), "s")
    ratio = median_ratio(laps[LATTICE].each("seconds"), laps[PLAIN].each("seconds"))
    sheet.add("With that training, our round over plain FedAvg's", ratio, "×", at_most=1.25)
    return laps


def main() -> None:
    sheet = Sheet("lattice")
    sheet.finish(
        local=site_cost(sheet), ray=round_on_ray(sheet), training=round_with_training(sheet)
    )


if __name__ == "__main__":
    main()
