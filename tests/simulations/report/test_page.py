"""Reports of real runs, with the app's two halves joined in this process."""

from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from safetensors.numpy import load_file

from flower_secure.report.findings import size
from flower_secure.simulations.baselines import train_baselines
from flower_secure.simulations.report import complete_report
from flower_secure.simulations.scenarios.loading import load_problem
from flower_secure.simulations.server_app import coordinate
from flower_secure.training.output import read_summary
from flower_secure.training.settings import Settings
from tests.grid import RUN
from tests.simulation_grid import grid_for

HOSTILE = ["<script>alert(1)</script>", "=1+1", "$\\frac{$ {{7*7}}"]


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed((folder / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def run(folder, **given):
    settings = Settings(out=str(folder), **{"aggregation": "secret-share", "rounds": 2} | given)
    coordinate(grid_for(settings), settings)
    return load_problem(settings), settings


def test_a_private_run_gets_every_section_in_one_file_and_keeps_its_model(tmp_path):
    problem, settings = run(tmp_path, sites=3, epsilon=1.0, ledger="none")
    summary, model = read_summary(tmp_path), (tmp_path / "model.safetensors").read_bytes()
    bare = Page(tmp_path).text
    assert "only what the coordinator's summary holds" in bare
    assert "round by round" in bare
    assert "Side by side" not in bare
    opening = [entry["traffic"]["open"] for entry in summary["history"]]
    down, up = (size(sum(each[way] for each in opening)) for way in ("down", "up"))
    assert f"Open the sum{down}{up}" in bare

    complete_report(tmp_path, problem, settings, leakage_audit=True)
    page = Page(tmp_path)
    assert f"The AUC is {summary['auc']:.3f}" in page.text
    assert f"no privacy gives {summary['pooled_auc']:.3f}" in page.text
    for words in ("Plain FedAvg", "site 3 alone", "200 of 200", "not covered by ε", "Confusion"):
        assert words in page.text
    for words in (f"Run {RUN} · 20", "calibration slope is", "publish alone", "Used: age, male"):
        assert words in page.text
    assert f"{len(problem.sites[0]):,}" not in page.text
    assert (page.links, "polyline" in page.tags) == ([], True)
    assert not page.tags & {"script", "link", "iframe"}
    assert "url(" not in page.text
    assert (tmp_path / "model.safetensors").read_bytes() == model


def test_names_from_a_table_stay_text(tmp_path):
    rng = np.random.default_rng(0)
    rows = [
        f"{rng.normal(row % 3):.3f},{HOSTILE[row % 3]}-class,{HOSTILE[row // 100]}-site"
        for row in range(300)
    ]
    (table := tmp_path / "table.csv").write_text("\n".join([f"dose,{HOSTILE[0]},=2+2", *rows]))
    roles = {"label": HOSTILE[0], "site_column": "=2+2"}
    problem, settings = run(tmp_path, data=str(table), sites=3, ledger="none", **roles)
    complete_report(tmp_path, problem, settings, leakage_audit=False)
    page = Page(tmp_path)
    assert "script" not in page.tags
    for name in HOSTILE:
        assert f"{name}-site alone" in page.text
        assert f"{name}-class" in page.text
    for words in (f"Predicting {HOSTILE[0]!r}", "schema was drafted", "Add --leakage-audit"):
        assert words in page.text


@pytest.mark.slow
def test_a_report_on_many_devices_says_what_it_leaves_out(tmp_path):
    problem, settings = run(tmp_path, scenario="iot", sites=42, noise="off", dropout=0.0)
    complete_report(tmp_path, problem, settings, leakage_audit=True)
    text = Page(tmp_path).text
    for words in (
        "data are generated",
        "largest 40 of the 42",
        "protects whole devices",
        "no noise",
    ):
        assert words in text


def test_the_fedavg_baseline_is_the_model_of_a_plain_run(tmp_path):
    problem, settings = run(tmp_path, sites=3, aggregation="plain", noise="off")
    fedavg = train_baselines(problem, settings, parameters=13).fedavg
    for name, values in load_file(tmp_path / "model.safetensors").items():
        assert fedavg[name] == pytest.approx(values, abs=1e-6)


def test_baselines_that_are_too_slow_or_impossible_are_left_out_with_a_reason():
    settings = Settings(rounds=2)
    problem = load_problem(settings)
    large = train_baselines(problem, settings, parameters=5_000_000)
    assert (large.pooled, large.fedavg, large.alone, len(large.left_out)) == (None, None, {}, 2)

    first, second, *_ = problem.sites
    healthy = second.take(np.flatnonzero(second.labels == 0))
    lopsided = train_baselines(replace(problem, sites=[first, healthy]), settings, parameters=13)
    assert list(lopsided.alone) == [0]
    assert "one class" in lopsided.left_out[0]
