"""Run all benchmarks, or those named, each in a process of its own."""

import argparse
import subprocess
import sys
import time

from benchmarks.figures import BENCHMARKS, ROOT

# The figures of those that follow BENCHMARKS stand on other pages of the docs.
STUDIES = ("table_one", "regression_exact", "regression_coverage", "study_prediction", "survival")
NAMES = (
    *BENCHMARKS,
    "advise_accuracy",
    "padding",
    "missing_codes",
    "real_studies",
    "papers",
    *STUDIES,
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    names = parser.parse_args().names or NAMES
    if unknown := [name for name in names if name not in NAMES]:
        parser.error(f"there is no benchmark {unknown[0]!r}: choose from {', '.join(NAMES)}")
    failed = []
    for name in names:
        print(f"\n== {name}", flush=True)
        started = time.monotonic()
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], cwd=ROOT).returncode:
            failed.append(name)
        print(f"({time.monotonic() - started:.0f} s)")
    if failed:
        sys.exit(f"\nMissed a target, or failed: {', '.join(failed)}")
    print("\nEvery target is met.")


if __name__ == "__main__":
    main()
