from flower_secure.simulations.app.settings import Settings
from flower_secure.simulations.app.summary import summarise
from flower_secure.simulations.models.scoring import Score
from flower_secure.simulations.scenarios.loading import load_problem
from flower_secure.sums.report import RoundReport


def spent(epsilon, steps):
    return {"dp-epsilon": epsilon, "dp-steps": steps}


def test_dropouts_and_failed_rounds_keep_what_was_spent():
    cohort = (1, 2, 3)
    first = RoundReport(1, "train", cohort, counted=(1, 2), bytes_up={1: 10, 2: 20})
    first.public = {1: spent(0.1, 5), 2: spent(0.2, 5)}
    failed = RoundReport(2, "train", cohort, error="too-few-sites", bytes_up={1: 10})
    failed.public = {1: spent(0.3, 10)}
    reports = [first, failed]
    summary = summarise(
        Settings(), load_problem(Settings()), reports, [Score(0.7, 0.8)] * 2, Score(0.8, 0.9)
    )
    assert (summary["rounds"], summary["epsilon"]) == (1, 0.3)
    assert [entry["epsilon"] for entry in summary["history"]] == [0.2, 0.3]
    sites = [(site["epsilon"], site["steps"], site["bytes_up"]) for site in summary["sites"]]
    assert sites == [(0.3, 10, 20), (0.2, 5, 20), (None, None, 0)]
