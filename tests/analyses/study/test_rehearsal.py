"""A whole study, on generated patients."""

import html
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from opacus.accountants import PRVAccountant
from typer.testing import CliRunner

from flower_secure.analyses import rehearse_study
from flower_secure.analyses.study.rehearsal import load_rehearsal
from flower_secure.cli.main import app as cli
from flower_secure.errors import FileError, RoundError, SettingError
from flower_secure.files import write_output
from flower_secure.privacy.ledger_statement import read_statements
from flower_secure.simulations import client_app, run_flower_app
from flower_secure.simulations.launch.simulate import write_app
from flower_secure.simulations.study import StudyRun, coordinate_study
from flower_secure.training.settings import default_run_config
from tests.grid import LocalGrid
from tests.studies import rehearse, write_study

ROOT = Path(__file__).parents[3]
OUTCOME = {"outcome": "died", "positive": ["yes"]}
TABLE = {"kind": "describe", "by": "arm", "columns": ["age", "died"]}
ODDS = {"kind": "regression", "family": "logistic", "covariates": ["age", "arm"], **OUTCOME}
CURVES = {"kind": "survival", "time": "days", "event": "died", "positive": ["yes"], "horizon": 900}
RISK = {"kind": "prediction", **OUTCOME}
ALL = (TABLE, ODDS, {**CURVES, "by": "arm", "covariates": ["age", "arm"]}, RISK)


@pytest.fixture(scope="module")
def patients():
    rng, count = np.random.default_rng(0), 3000
    age, arm = rng.normal(55, 18, count).round(), rng.choice(["A", "B", "C"], count)
    death = rng.exponential(1500 * np.exp(-0.04 * (age - 55) - 0.5 * (arm == "B")))
    seen = rng.uniform(100, 1000, count)
    return pd.DataFrame(
        {
            "mrn": np.arange(count),
            "hospital": rng.choice(["north", "south", "west"], count),
            "age": age,
            "arm": arm,
            "days": np.minimum(death, seen).round() + 1,
            "died": np.where(death < seen, "yes", "no"),
        }
    ).assign(age=lambda frame: frame.age.mask(frame.mrn % 100 == 0))


def spends(folder, site=0):
    (statement,) = read_statements(folder / f"site-{site}.sqlite")
    return [event for run in statement.runs for event in run.events]


def test_the_rules_of_include_are_applied_and_counted(tmp_path, patients):
    include = {"age": [">=30", "<80"], "arm": ["a", "B"]}
    result = rehearse(tmp_path, patients, ODDS, include=include, site_column="hospital")
    of_age = patients.age.between(30, 79)
    kept = of_age & (patients.arm != "C")
    cohort = result.as_json()["cohort"]
    assert cohort["included"] == result.analyses["a0"]["n"] == kept.sum()
    assert list(cohort["excluded"].values()) == [(~of_age).sum(), (of_age & ~kept).sum()]


def test_a_small_count_of_exclusions_is_not_printed(tmp_path, patients):
    oldest = patients.age.nlargest(3).min()
    plan, files = write_study(tmp_path, patients.dropna(), TABLE, include={"age": f"<{oldest}"})
    result = rehearse_study(plan, files, out=tmp_path / "out")
    assert list(result.as_json()["cohort"]["excluded"].values()) == [None]
    assert "fewer than 10" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize(
    ("analysis", "keys", "cause"),
    [
        ({**ODDS, "covariates": ["hospital"]}, {}, "would undo the sum"),
        ({**TABLE, "by": "hospital"}, {}, "would undo the sum"),
        (ODDS, {"include": {"hospital": "north"}}, "would undo the sum"),
        ({**ODDS, "covariates": ["mrn"]}, {"patient_column": "mrn"}, "the patient's id"),
        ({**ODDS, "covariates": ["agee"]}, {}, "'agee'.* no such column"),
        (ODDS, {"include": {"arm": "D"}}, "a value of 'arm': 'A', 'B', 'C'"),
        (ODDS, {"include": {"age": "__import__('os')"}}, "a comparison such as"),
        (ODDS, {"sites": 4}, "the files make 3"),
        (ODDS, {"epsilon": 1.0, "colluders": 3}, "under the 3 sites"),
    ],
)
def test_a_plan_that_does_not_fit_its_tables_is_refused(tmp_path, patients, analysis, keys, cause):
    with pytest.raises((SettingError, FileError), match=cause):
        rehearse(tmp_path, patients, analysis, site_column="hospital", **keys)


def test_a_site_of_three_patients_or_of_none_included_stops_nothing(tmp_path, patients):
    hospitals = np.array(["tiny"] * 3 + ["children"] * 5 + ["large"] * (len(patients) - 8))
    frame = patients.assign(hospital=hospitals, age=patients.age.mask(hospitals == "children", 5))
    for epsilon in ("exact", 3.0):
        keys = {"include": {"age": ">=18"}, "site_column": "hospital", "epsilon": epsilon}
        result = rehearse(tmp_path, frame, *ALL, **keys)
        assert (result.sites, result.errors) == (3, {})


def figures(results):
    """List every number of a result, in order."""
    if isinstance(results, dict | list):
        values = results.values() if isinstance(results, dict) else results
        return [number for value in values for number in figures(value)]
    return [results] if isinstance(results, int | float) else []


def run_config(plan, files, out, **more):
    named = {"study": str(plan), "data": ":".join(map(str, files)), "out": str(out)}
    return {**default_run_config(), **named, **more}


def through_flower(config, run_id=5, **own_keys):
    grid = LocalGrid(client_app.app, 3, lambda _: {"num-partitions": 3, **own_keys}, run_id)
    for context in grid.contexts.values():
        context.run_config.update(config)
    coordinate_study(grid, StudyRun.from_run_config(config), 3)
    return json.loads(Path(config["out"], "results.json").read_text())


def test_exact_results_are_the_same_under_paillier_and_through_flower(tmp_path, patients):
    analyses = (TABLE, ODDS, {**CURVES, "by": "arm"})
    first = rehearse(tmp_path, patients, *analyses).as_json()
    plan, files = write_study(tmp_path, patients, *analyses)
    assert through_flower(run_config(plan, files, tmp_path / "out")) == first
    assert len(figures(first["analyses"])) > 100
    under_paillier = rehearse(tmp_path, patients, ODDS, aggregation="paillier")
    assert under_paillier.analyses["a0"]["terms"] == first["analyses"]["a1"]["terms"]


@pytest.mark.slow
def test_every_kind_gives_the_same_exact_results_under_paillier_and_on_ray(tmp_path, patients):
    expected = rehearse(tmp_path, patients, *ALL).as_json()
    plan, files = write_study(tmp_path, patients, *ALL, aggregation="paillier")
    assert rehearse_study(plan, files).as_json()["analyses"] == expected["analyses"]
    plan, files = write_study(tmp_path, patients, *ALL)
    (app := tmp_path / "app").mkdir()
    write_app(app)
    run_flower_app(app, run_config(plan, files, tmp_path / "out"), 3, lambda line: None)
    assert json.loads((tmp_path / "out/results.json").read_text()) == expected
    assert len(list(tmp_path.glob("out/private/site-results/*/a3.json"))) == 3


def test_only_a_virtual_site_answers_the_plan_of_a_run_config(tmp_path, patients):
    config = run_config(*write_study(tmp_path, patients, TABLE), tmp_path / "out")
    with pytest.raises(RoundError, match="3 × not-approved"):
        through_flower(config, ward="real")
    with pytest.raises(SettingError, match=r"epsilon = 1.0 .* left unset in a study"):
        through_flower({**config, "epsilon": 1.0})


def test_a_virtual_site_reads_no_file_that_the_coordinator_lacks(tmp_path, patients, monkeypatch):
    config = run_config(*write_study(tmp_path, patients, TABLE), tmp_path / "out")
    deliver = LocalGrid.deliver

    def guessing(grid, message):
        if "config" in message.content:
            message.content["config"]["data-fingerprint"] = "a guess"
        return deliver(grid, message)

    monkeypatch.setattr(LocalGrid, "deliver", guessing)
    with pytest.raises(RoundError, match="3 × no-data"):
        through_flower(config)


def test_opacus_confirms_the_plans_epsilon_from_a_sites_ledger(tmp_path, patients):
    keys = {"epsilon": 1.0, "include": {"age": ">=18"}, "patient_column": "mrn"}
    rehearse_study(*write_study(tmp_path, patients, *ALL, **keys), ledger=tmp_path / "ledgers")
    accountant = PRVAccountant()
    events = spends(tmp_path / "ledgers")
    accountant.history = [(each.noise_multiplier, each.sample_rate, each.steps) for each in events]
    # Opacus's figure is an upper bound, which its error may take above the true one.
    assert 0.97 < accountant.get_epsilon(1e-5, eps_error=0.005) <= 1.006


def test_an_interrupted_study_resumes_without_paying_twice_or_fresh_noise(tmp_path, patients):
    plan, files = write_study(tmp_path, patients, ODDS, epsilon=2.0)
    ledgers = tmp_path / "ledgers"

    def crash(line):
        if line.startswith("Sum 3"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rehearse_study(plan, files, ledger=ledgers, show=crash)
    before = spends(ledgers)
    resumed = rehearse_study(plan, files, ledger=ledgers)
    paid = spends(ledgers)
    assert (len(before), paid[:3], len(paid)) == (3, before, resumed.sums)
    assert rehearse_study(plan, files, ledger=ledgers).analyses == resumed.analyses
    assert spends(ledgers) == paid


def test_no_site_pays_unless_every_ledger_admits_the_whole_plan(tmp_path, patients):
    ledgers = tmp_path / "ledgers"
    rehearse_study(
        *write_study(tmp_path, patients, TABLE, epsilon=1.0, hospitals=2), ledger=ledgers
    )
    with pytest.raises(RoundError, match=r"2 × budget-spent.* nothing was spent"):
        rehearse_study(*write_study(tmp_path, patients, ODDS, epsilon=0.5), ledger=ledgers)
    assert spends(ledgers, 2) == []


@pytest.mark.parametrize("epsilon", [0.05, 3.0])
def test_the_forecast_comes_before_any_spend_and_warns_of_chance(tmp_path, patients, epsilon):
    frame = patients.assign(died=np.random.default_rng(1).permutation(patients.died))[:600]
    lines = []
    rehearse_study(*write_study(tmp_path, frame, RISK, epsilon=epsilon), show=lines.append)
    first_sum = next(at for at, line in enumerate(lines) if line.startswith("Sum 1"))
    assert "no better than chance" in " ".join(lines[:first_sum])


def run_command(plan, files, out):
    words = ["study", plan, "--data", *files, "--out", out]
    return CliRunner().invoke(cli, list(map(str, words)), catch_exceptions=False)


def test_the_files_hold_users_names_as_text_and_keep_the_pooled_figures_apart(tmp_path, patients):
    name = "=<script>alert(1)</script>"
    frame = patients.rename(columns={"age": name})
    odds = {**ODDS, "covariates": [name, "arm"]}
    plan, files = write_study(tmp_path, frame, odds, RISK, epsilon=3.0, title=name)
    out = tmp_path / "out"
    assert run_command(plan, files, out).exit_code == 0
    page, results = (
        (out / "report.html").read_text(),
        json.loads((out / "results.json").read_text()),
    )
    assert "<script" not in page + (out / "private/outside-epsilon.html").read_text()
    assert pd.read_csv(out / "a0.csv").iloc[0, 0] == f"'{name}"
    assert (results["format"], results["epsilon"], results["drafted_schema"]) == (1, 3.0, True)
    for fact in (
        results["plan"],
        results["date"],
        "drafted from",
        "at most about 95% sure",
        "<svg",
    ):
        assert fact in page
    pooled = json.loads((out / "private/outside-epsilon.json").read_text())["analyses"]["a0"][0]
    assert pooled["n"] == patients.age.count()
    assert pooled["terms"] != results["analyses"]["a0"]["terms"]
    assert "hospital-0" not in page + json.dumps(results)


@pytest.mark.parametrize("epsilon", ["exact", 5.0])
def test_the_console_and_results_json_have_every_warning_of_the_report(tmp_path, patients, epsilon):
    frame, risk = patients.query("age > 17")[:400], RISK | {"covariates": ["age"], "held-out": 0}
    plan, files = write_study(tmp_path, frame, TABLE, risk, epsilon=epsilon)
    said, out = run_command(plan, files, tmp_path / "out").output, tmp_path / "out"
    boxes = re.findall(r'<aside class="warning">(.*?)</aside>', (out / "report.html").read_text())
    warnings = [html.unescape(line) for line in re.findall("<p>(.*?)</p>", "".join(boxes))]
    results = json.loads((out / "results.json").read_text())
    assert len(warnings) >= 3
    assert all(line in said and line in "\n".join(results["warnings"]) for line in warnings)
    assert "not validated" in results["analyses"]["a1"]["warnings"][0]
    assert ("the coordinator is trusted with the rows" in said) == (epsilon == "exact")
    shared = {path.name for path in out.glob("[!.]*") if not path.name.startswith(("a0.", "a1."))}
    assert shared == {"report.html", "results.json", "left-out.svg", "private"}


@pytest.mark.parametrize("named", [[], ["rare"]])
def test_under_noise_a_draft_names_no_rare_level_that_the_plan_does_not(tmp_path, patients, named):
    frame = patients.assign(arm=["rare"] * 12 + ["unique"] + ["A", "B"] * 1493 + ["A"])
    risk = RISK | {"outcome": "arm", "positive": ["A", *named], "covariates": ["age"]}
    plan, files = write_study(tmp_path, frame, {"kind": "describe"}, risk, epsilon=0.5)
    study, _ = load_rehearsal(plan, files)
    assert study.schema.column("arm").levels == ("A", "B", *named, "(other)")


def test_an_analysis_without_a_result_says_why_and_the_others_finish(tmp_path, patients):
    frame = patients.assign(twice=2 * patients.age)
    plan, files = write_study(tmp_path, frame, {**ODDS, "covariates": ["age", "twice"]}, TABLE)
    earlier = [tmp_path / "out" / name for name in ("a0.csv", "outside-epsilon.json")]
    for path in earlier:
        write_output(path, b"an earlier run's")
    ended = run_command(plan, files, tmp_path / "out")
    assert not any(path.exists() for path in earlier)
    results = json.loads((tmp_path / "out/results.json").read_text())["analyses"]
    assert (ended.exit_code, list(results["a0"])) == (1, ["error"])
    assert f"a0: {results['a0']['error']}" in ended.output
    assert figures(results["a1"])


def test_no_input_or_edited_file_is_overwritten_and_nothing_is_spent_first(tmp_path, patients):
    plan, files = write_study(tmp_path, patients, {**TABLE, "name": "hospital-0"}, epsilon=1.0)
    with pytest.raises(FileError, match=r"hospital-0.csv is also an input"):
        rehearse_study(plan, files, out=tmp_path, ledger=tmp_path / "ledgers")
    assert not (tmp_path / "ledgers").exists()
    for _ in range(2):
        rehearse_study(plan, files, out=tmp_path / "out")
    (tmp_path / "out/private/schema.toml").write_text("# reviewed")
    with pytest.raises(FileError, match=r"schema.toml was changed"):
        rehearse_study(plan, files, out=tmp_path / "out")


def test_the_example_runs_with_one_command_and_needs_neither_torch_nor_ray(tmp_path):
    plan = ROOT / "examples/study/plan.toml"
    command = next(line for line in plan.read_text().splitlines() if "flower-secure" in line)
    program = (
        "import sys; from flower_secure.cli.main import app; app(standalone_mode=False); "
        "print(sorted({'torch', 'ray', 'flwr'} & set(sys.modules)))"
    )
    words = [sys.executable, "-c", program, *command.split()[2:], "--out", tmp_path]
    ended = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    assert ended.stdout.endswith("report.html\n[]\n"), ended.stderr
    assert "error" not in (tmp_path / "results.json").read_text().split('"')


@pytest.mark.parametrize(
    ("name", "values", "stops"),
    [
        ("PatientID", np.arange(120) // 2, True),
        ("mrn", [0, *range(119)], True),
        ("study_id", np.arange(120) // 2, True),
        ("mrn", np.arange(120), False),
        ("mrn", ["NA"] * 20 + [*range(100)], False),
        ("mrn", np.arange(120) % 60, False),  # Each hospital numbers its own.
        ("family_id", np.arange(120) // 2, False),
        ("diagnosis_id", np.arange(120) % 5, False),
        ("lipid", np.arange(120) // 2, False),
    ],
)
def test_a_rehearsal_stops_only_for_an_unnamed_id_that_repeats(tmp_path, name, values, stops):
    frame = pd.DataFrame({name: values, "age": np.arange(120.0), "ward": np.arange(120) // 60})
    written = write_study(
        tmp_path, frame, {"kind": "describe", "columns": ["age"]}, site_column="ward"
    )
    if stops:
        with pytest.raises(FileError, match=f'put patient-column = "{name}" in the plan\\. If'):
            rehearse_study(*written)
    assert rehearse_study(*written, one_row_per_patient=stops).sites == 2
