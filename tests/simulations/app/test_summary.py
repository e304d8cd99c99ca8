import pytest

from flower_secure.simulations.scenarios.loading import load_problem
from flower_secure.sums.round import RoundReport
from flower_secure.training.problem import Score
from flower_secure.training.report import write_report
from flower_secure.training.settings import Settings
from flower_secure.training.summary import summarise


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
        Settings(), load_problem(Settings()), reports, [Score(0.7, 0.8)] * 2, Score(0.8, 0.9), 1
    )
    assert (summary["rounds"], summary["epsilon"]) == (1, 0.3)
    assert [entry["epsilon"] for entry in summary["history"]] == [0.2, 0.3]
    sites = [(site["epsilon"], site["steps"], site["bytes_up"]) for site in summary["sites"]]
    assert sites == [(0.3, 10, 20), (0.2, 5, 20), (None, None, 0)]


@pytest.mark.parametrize(
    ("at_sites", "timed_by", "train", "rows"),
    [
        ({"train": 0.0, "protect": 0.0}, "coordinator", 7.0, {"Wait for the sites to train"}),
        ({"train": 3.0, "protect": 0.0}, "sites", 3.0, {"Train<", "Encrypt or mask"}),
    ],
)
def test_training_that_no_site_timed_is_the_coordinator_s_wait(
    tmp_path, at_sites, timed_by, train, rows
):
    seconds = {"setup": 1.0, "sum": 0.5, "open": 1.5, "total": 10.0, **at_sites}
    report = RoundReport(1, "train", (1, 2), 52, (1, 2), bytes_up={1: 60, 2: 60}, seconds=seconds)
    report.public = {1: spent(0.1, 5)}
    settings, score = Settings(sites=2), Score(0.7, 0.8)
    summary = summarise(settings, load_problem(settings), [report], [score], score, 1)
    assert summary["training_timed_by"] == timed_by
    assert summary["history"][0]["seconds"] == seconds | {"train": train}
    page = write_report(tmp_path, summary).read_text(encoding="utf-8")
    every_row = ("Wait for the sites to train", "Train<", "Encrypt or mask")
    assert {row for row in every_row if f"<th>{row}" in page} == rows
    assert ("reported no times" in page) == (timed_by == "coordinator")
