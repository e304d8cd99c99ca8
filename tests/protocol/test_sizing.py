import pytest
from scipy.stats import hypergeom

from flower_secure.protocol.sizing import Risks, committee_size, graph_size


@pytest.mark.parametrize(
    ("sites", "dropout", "neighbours", "most_threshold"),
    [(100, 0.05, 12, 6), (100, 0.33, 28, 6), (1000, 0.05, 30, 17)],
)
def test_known_graph_sizes(sites, dropout, neighbours, most_threshold):
    found, threshold = graph_size(sites, Risks(dropout, 0.05))
    assert found == neighbours
    assert threshold <= most_threshold
    assert hypergeom.sf(threshold - 1, sites - 1, sites // 20, found) <= 2**-41 / sites


@pytest.mark.parametrize(("sites", "threshold"), [(2, 2), (5, 3), (32, 17)])
def test_small_cohorts_use_everyone_and_a_majority(sites, threshold):
    assert graph_size(sites, Risks()) == (sites - 1, threshold)
    assert committee_size(sites, None, Risks()) == (sites, threshold)


@pytest.mark.parametrize("sites", [50, 1000])
def test_a_committee_outlasts_the_allowed_dropout(sites):
    holders, threshold = committee_size(sites, None, Risks())
    assert threshold == holders // 2 + 1 < holders < sites
    assert hypergeom.sf(holders - threshold, sites, sites // 3, holders) < 2**-20
