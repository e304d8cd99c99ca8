"""How often a regression's 95% intervals under DP hold the true effects, in generated studies."""

import argparse

from benchmarks.figures import Sheet
from benchmarks.regression_studies import coverage, plain, repeated, skewed, strong, uneven

DESIGNS = {design.__name__: design for design in (plain, strong, skewed, repeated, uneven)}
TARGETS = {"logistic": 92, "linear": 90, "poisson": 90}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=list(DESIGNS))
    parser.add_argument("--studies", type=int, default=300)
    parser.add_argument("--patients", type=int, default=5000)
    parser.add_argument("--epsilon", type=float, default=1.0)
    options = parser.parse_args()
    sheet, samples = Sheet("regression_coverage"), {}
    for design in options.designs:
        for family, target in TARGETS.items():
            name = f"{design}, {family}"
            found = samples[name] = coverage(
                DESIGNS[design], family, options.studies, options.patients, options.epsilon
            )
            sheet.add(f"{name}: coverage", 100 * found.covered, "%", at_least=target)
            sheet.add(f"{name}: worst term", 100 * min(found.by_term.values()), "%")
            sheet.add(f"{name}: intervals offered", 100 * found.offered, "%")
            sheet.add(f"{name}: width against the exact fit", found.width, "×")
            if found.nulls:
                share = 100 * sum(found.nulls) / len(found.nulls)
                sheet.add(f"{name}: null effect significant", share, "%", at_most=7)
    sheet.finish(**samples)


if __name__ == "__main__":
    main()
