import re

import numpy as np
import pandas as pd
import pytest
from flwr.clientapp import ClientApp
from typer.testing import CliRunner

from flower_secure.analyses.statistics import of_question
from flower_secure.cli.main import app as cli
from flower_secure.clients import secure_mod
from flower_secure.errors import FileError, Refusal, RoundError, SettingError
from flower_secure.privacy.accounting import spent_epsilon
from flower_secure.privacy.ledger import Ledger
from flower_secure.simulations.launch.joint_statistics import statistics_of
from flower_secure.simulations.statistics import Question, answer_statistics, joint_statistics
from flower_secure.sums.rules import SiteRules
from flower_secure.sums.site import Result
from flower_secure.tables.schema import Column, Schema, schema_text
from flower_secure.tables.sites import read_sites
from tests.consortium_files import COORDINATOR, make_consortium
from tests.grid import LocalGrid
from tests.pinned import Pinned
from tests.studies import asks_of

SCHEMA = Schema(
    label="ill",
    patient_column="id",
    columns=(
        Column(name="id", type="unused", tier="identifier"),
        Column(name="age", type="number", range=(0, 100)),
        Column(name="sex", type="category", categories=("f", "m")),
        Column(name="=1+1", type="category", categories=("common", "usual", "rare")),
        Column(name="ill", type="category", categories=("no", "yes")),
    ),
)


@pytest.fixture
def patients():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "id": np.arange(600),
            "age": np.where(rng.random(600) < 0.1, np.nan, rng.uniform(0, 100, 600).round(1)),
            "sex": rng.choice(["f", "m"], 600),
            "=1+1": ["rare"] * 3 + ["usual"] * 97 + ["common"] * 500,
            "ill": rng.choice(["no", "yes"], 600, p=[0.8, 0.2]),
        }
    )
    return frame


@pytest.fixture
def files(patients, tmp_path):
    paths = [tmp_path / f"{site}.csv" for site in range(3)]
    for site, path in enumerate(paths):
        own = patients[site::3]
        pd.concat([own, own[:50].assign(age=93)]).to_csv(path, index=False)
    return paths


@pytest.fixture
def sites(files):
    return read_sites(files, SCHEMA)


def by_name(figures):
    return {figure[:3]: figure.value for figure in figures}


def grid_of(sites, **settings):
    app = ClientApp(mods=[secure_mod])

    @app.query()
    def query(message, context):
        return answer_statistics(message, context, sites[context.node_config["partition-id"]])

    return LocalGrid(app, len(sites), **settings)


def test_the_figures_are_those_of_the_pooled_patients(sites, patients):
    question = Question(by="sex", exact=True)
    figures = by_name(statistics_of(sites, question))
    assert by_name(joint_statistics(grid_of(sites), SCHEMA, question)) == figures
    for sex, group in patients.groupby("sex"):
        assert figures[sex, "", "patients"] == len(group)
        assert figures[sex, "age", "mean"] == pytest.approx(group.age.mean())
        assert figures[sex, "age", "variance"] == pytest.approx(group.age.var())
        assert figures[sex, "age", "count: 80 to 100"] == (group.age >= 80).sum()
        assert figures[sex, "age", "count: (missing)"] == group.age.isna().sum()
        assert figures[sex, "ill", "incidence of yes"] == pytest.approx((group.ill == "yes").mean())


def test_a_small_cell_cannot_be_had_by_subtraction(sites):
    figures = by_name(statistics_of(sites, Question(exact=True)))
    assert [figures["all", "=1+1", f"count: {name}"] for name in ("common", "usual", "rare")] == [
        500,
        None,
        None,
    ]
    grouped = statistics_of(sites, Question(by="=1+1", exact=True))
    assert {figure.value for figure in grouped if figure.group == "rare"} == {None}


@pytest.mark.parametrize("part", ["counts", "moments"])
def test_no_patient_is_clipped_and_the_bound_is_not_slack(sites, part):
    study = of_question(Question(by="sex", epsilon=1), SCHEMA)
    ask = next(ask for ask in asks_of(study, sites) if ask.part == part)
    shape, rows = study.shape(ask), study.respondent(sites[0]).part(ask).rows
    moves = [
        np.linalg.norm(rows.take(np.flatnonzero(sites[0].patients == one)).total(shape.length))
        for one in np.unique(sites[0].patients)
    ]
    assert 0.9 * shape.bound < max(moves) <= shape.bound


def test_the_ledgers_are_charged_and_end_the_questions(sites, tmp_path):
    statistics_of(sites, Question(epsilon=0.5), tmp_path / "ledgers")
    events = Ledger(tmp_path / "ledgers/site-2.sqlite", "simulation", 0.5).events()
    assert 0.49 < spent_epsilon(events, 1e-5) <= 0.5
    with pytest.raises(Refusal, match="budget-spent"):
        statistics_of(sites, Question(epsilon=0.5), tmp_path / "ledgers")


@pytest.fixture
def ledgers(tmp_path):
    def config(site):
        keys = {"dp-dataset": "a", "dp-epsilon-cap": 1, "dp-noise": "local, distributed"}
        return {"dp-ledger": str(tmp_path / f"{site}.db"), **keys}

    return config


def test_a_site_with_a_ledger_answers_with_noise_only(sites, ledgers):
    with pytest.raises(RoundError, match="3 × noise-required"):
        joint_statistics(grid_of(sites, node_config=ledgers), SCHEMA, Question(exact=True))
    joint_statistics(grid_of(sites, node_config=ledgers), SCHEMA, Question(epsilon=1))
    assert len(SiteRules.from_node_config(ledgers(0)).ledger.events()) == 1


def test_without_ledgers_a_sum_is_opened_for_everyone_or_not_at_all(sites, ledgers):
    sites = [*sites, sites[0]]

    def ask(question, site_options, **options):
        grid = grid_of(sites, **site_options)
        grid.loses = lambda message: message.metadata.dst_node_id == 103
        return joint_statistics(grid, SCHEMA, question, **options)

    for question in (Question(exact=True), Question(epsilon=1)):
        with pytest.raises(RoundError, match="3 sites took part and the sum needs 4"):
            ask(question, {})
    assert ask(Question(epsilon=1), {"node_config": ledgers}, min_sites=3)


@pytest.mark.parametrize("sites_asked", [4, 5])
def test_pinned_sites_insist_on_the_whole_roster(sites_asked):
    federation, results = (
        Pinned("secret-share", min_sites=sites_asked),
        [Result(1, metrics={"n": 2.0})] * sites_asked,
    )
    if sites_asked == 5:
        assert federation.average({}, results, "query").metrics == {"n": 2.0}
    else:
        with pytest.raises(RoundError, match="4 × too-few-sites"):
            federation.average({}, results, "query")


def test_noise_that_no_ledger_caps_earns_no_smaller_sum():
    results = [Result(1, metrics={"n": 2.0, "dp-epsilon": 1e6})] * 4
    with pytest.raises(RoundError, match="4 × too-few-sites"):
        Pinned("secret-share", min_sites=4).average({}, results, "query")


def test_an_identifier_or_another_schema_is_refused(sites):
    with pytest.raises(SettingError, match="column = 'id'"):
        statistics_of(sites, Question(columns=("id",), exact=True))
    with pytest.raises(RoundError, match="3 × wrong-schema"):
        joint_statistics(
            grid_of(sites), SCHEMA.model_copy(update={"header": False}), Question(exact=True)
        )


def test_the_command_writes_names_as_text(files, tmp_path):
    (schema := tmp_path / "schema.toml").write_text(schema_text(SCHEMA))
    arguments = ["stats", *files, "--schema", schema, "--epsilon", 2, "--out", tmp_path / "out.csv"]
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    assert "ε = 2, δ = 1e-05 per patient" in result.output
    assert set(pd.read_csv(tmp_path / "out.csv").column.dropna()) == {"ill", "age", "sex", "'=1+1"}


@pytest.mark.parametrize("choice", [{}, {"epsilon": 1, "exact": True}])
def test_a_question_says_whether_it_has_noise(sites, choice):
    with pytest.raises(SettingError, match="--exact"):
        joint_statistics(grid := grid_of(sites), SCHEMA, Question(**choice))
    assert not grid.sent


def test_the_command_takes_no_rows_of_one_id_for_patients(files):
    def counted(*flags):
        words = ["stats", *map(str, files), "--exact", "--column", "sex", *flags]
        output = CliRunner().invoke(cli, words, catch_exceptions=False).output
        return re.search(r"all +patients +(\d+)", output)[1]

    with pytest.raises(FileError, match=r"'id' looks like a patient's id .* --patient-column"):
        counted()
    assert (counted("--patient-column", "id"), counted("--one-row-per-patient")) == ("600", "750")


@pytest.mark.parametrize(
    ("change", "code"),
    [({"drafted": True}, "wrong-schema"), ({"patient_column": None}, "no-patient-ids")],
)
def test_a_ledger_vouches_for_no_draft_and_no_false_declaration(files, tmp_path, change, code):
    def config(site):
        ledger = {"dp-ledger": str(tmp_path / f"{site}.db"), "dp-epsilon-cap": 1.0}
        return ledger | {"dp-dataset": "ward", "dp-one-row-per-patient": True}

    sites = read_sites(files, schema := SCHEMA.model_copy(update=change))
    with pytest.raises(RoundError, match=f"3 × {code}"):
        joint_statistics(grid_of(sites, node_config=config), schema, Question(epsilon=1))


def test_a_policy_must_list_the_statistics(sites, tmp_path):
    files = make_consortium(tmp_path)

    def ask(run):
        config = [{"secure-policy": str(files.policy(name))} for name in files.sites]
        grid = grid_of(sites, node_config=config.__getitem__, run_id=run)
        signer = {
            "identity": files.keyring(COORDINATOR).identity,
            "passphrase_file": files.passphrase_file,
        }
        return joint_statistics(grid, SCHEMA, Question(exact=True), roster=files.roster, **signer)

    with pytest.raises(Refusal, match="must list the metric 'statistics'"):
        ask(1)
    for name in files.sites:
        files.edit_policy(name, metrics=["statistics"])
    assert ask(2) == statistics_of(sites, Question(exact=True))
