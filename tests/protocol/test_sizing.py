import random

import numpy as np
import pytest
from scipy.stats import hypergeom

from flower_secure.protocol.sizing import Risks, committee_size, graph_size


@pytest.mark.parametrize(
    ("sites", "dropout", "neighbours", "most_threshold"),
    [(100, 0.1, 28, 17), (100, 1 / 3, 44, 17), (1000, 0.05, 30, 17)],
)
def test_known_graph_sizes(sites, dropout, neighbours, most_threshold):
    found, threshold = graph_size(sites, Risks(dropout, 0.05))
    assert found == neighbours
    assert threshold <= most_threshold
    assert hypergeom.sf(threshold - 1, sites - 1, max(16, sites // 20), found) <= 2**-41 / sites


@pytest.mark.parametrize(("sites", "threshold"), [(2, 2), (5, 3), (32, 17)])
def test_small_cohorts_use_everyone_and_a_majority(sites, threshold):
    assert graph_size(sites, Risks()) == (sites - 1, threshold)
    assert committee_size(sites, None, Risks()) == (sites, threshold)


@pytest.mark.parametrize("sites", [50, 1000])
def test_a_committee_outlasts_the_allowed_dropout(sites):
    holders, threshold = committee_size(sites, None, Risks())
    assert threshold == holders // 2 + 1 < holders < sites
    assert hypergeom.sf(holders - threshold, sites, sites // 3, holders) < 2**-20


def colluders_withstood(sites, drawn, threshold, chance):
    """The most of these sites that hold a threshold of those drawn only with this chance."""
    return (
        int((hypergeom.sf(threshold - 1, sites, np.arange(sites + 1), drawn) <= chance).sum()) - 1
    )


@pytest.mark.parametrize("risks", [Risks(), Risks(0.1, 0.0), Risks(0.45, 0.3)], ids=repr)
def test_the_number_that_may_collude_never_falls_as_the_cohort_grows(risks):
    allowed = [risks.counts(sites)[1] for sites in range(2, 2000)]
    assert allowed == sorted(allowed)
    for sites in [*range(2, 42), *random.Random(0).sample(range(42, 400), 4)]:
        least = max(min(sites // 2, 16), risks.counts(sites)[1])
        graph, committee = graph_size(sites, risks), committee_size(sites, None, risks)
        assert colluders_withstood(sites - 1, *graph, 2**-40 / sites) >= least, sites
        assert colluders_withstood(sites, *committee, 2**-40) >= least, sites
