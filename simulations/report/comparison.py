"""The run's model beside its baselines, on the same test rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from flower_secure.simulations.models.problem import Problem, Weights
from flower_secure.simulations.report.baselines import Baselines
from flower_secure.simulations.report.intervals import Estimate, estimate, resample_aucs
from flower_secure.tables.patients import Patients, pool

# With fewer rows in its second largest class, a site's own interval would say nothing.
LEAST_ROWS_IN_A_CLASS = 5


@dataclass(frozen=True)
class Rival:
    """A baseline's AUC, and the paired `gain` of the run's model over it."""

    auc: Estimate
    gain: Estimate


@dataclass(frozen=True)
class SiteAlone:
    """A site's own model on all test rows, and on the site's own if there are enough.

    `share` is the site's of all patients, and `private` its model at the run's ε.
    """

    name: str
    rows: int
    overall: Rival
    at_home: Rival | None
    share: float
    private: Rival | None = None


@dataclass(frozen=True)
class Comparison:
    auc: Estimate
    pooled: Rival | None
    fedavg: Rival | None
    sites: Sequence[SiteAlone]
    left_out: Sequence[str]
    training_rows: int
    test_rows: int
    all_sites: int


def compare(problem: Problem, weights: Weights, baselines: Baselines) -> Comparison:
    others = [baselines.pooled, baselines.fedavg, *baselines.alone.values()]
    others += baselines.private_alone.values()
    auc, rivals = _race(problem, _test_rows(problem), weights, [each for each in others if each])
    pooled = None if baselines.pooled is None else rivals.pop(0)
    fedavg = None if baselines.fedavg is None else rivals.pop(0)
    private = dict(zip(baselines.private_alone, rivals[len(baselines.alone) :], strict=True))
    patients = [site.count_patients() for site in problem.sites]
    sites = [
        SiteAlone(
            problem.names[place] if problem.names else f"site {place + 1}",
            len(problem.sites[place]),
            overall,
            _at_home(problem, place, weights, own),
            patients[place] / sum(patients),
            private.get(place),
        )
        for (place, own), overall in zip(baselines.alone.items(), rivals, strict=False)
    ]
    rows = sum(map(len, problem.sites))
    return Comparison(
        auc, pooled, fedavg, sites, baselines.left_out, rows, len(problem.test), len(patients)
    )


def _test_rows(problem: Problem) -> Patients:
    """Give the test rows their patients back, whose ids mean something only within a site."""
    parts = enumerate(problem.site_tests)
    ids = [np.char.add(f"{place}:", part.ids) for place, part in parts if part.ids is not None]
    if not ids or len(ids) < len(problem.site_tests):
        return problem.test
    return replace(pool(problem.site_tests), ids=np.concatenate(ids))


def _at_home(problem: Problem, place: int, weights: Weights, own: Weights) -> Rival | None:
    if not problem.site_tests:
        return None
    test = problem.site_tests[place]
    if (np.unique(test.labels, return_counts=True)[1] >= LEAST_ROWS_IN_A_CLASS).sum() < 2:
        return None
    return _race(problem, test, weights, [own])[1][0]


def _race(
    problem: Problem, test: Patients, weights: Weights, others: Sequence[Weights]
) -> tuple[Estimate, list[Rival]]:
    logits = [problem.model.logits(each, test.features) for each in (weights, *others)]
    ours, *theirs = resample_aucs(logits, test.labels, test.ids)
    return estimate(ours), [Rival(estimate(each), estimate(ours - each)) for each in theirs]
