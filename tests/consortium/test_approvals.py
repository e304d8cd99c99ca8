"""What a hospital is shown, and what it then answers a coordinator that may lie."""

import shutil
from contextlib import nullcontext
from dataclasses import replace
from itertools import count

import numpy as np
import pandas as pd
import pytest
from flwr.app import ConfigRecord

from flower_secure.analyses import rehearse_study
from flower_secure.analyses.study.study import conduct
from flower_secure.clients.mod_rules import APPROVAL
from flower_secure.clients.node import study_app
from flower_secure.consortium.approving import withdraw
from flower_secure.consortium.joining import ledger_of, open_policy
from flower_secure.consortium.running import read_job
from flower_secure.consortium.wording import explain_faults
from flower_secure.errors import FileError, MismatchError, Refusal, RoundError, SettingError
from flower_secure.flower import fab
from flower_secure.privacy.accounting import GaussianEvent
from flower_secure.privacy.ledger import Ledger
from flower_secure.strategies import SecretShareStrategy
from flower_secure.sums.bounded.inquiry import Execution, Shape
from flower_secure.sums.rules import SiteRules
from flower_secure.training.coordinator import coordinate_deployment
from flower_secure.trust import documents
from flower_secure.trust.approval import JOB_KEY, all_approvals, approval_file
from tests.consortium.parties import NAMES, ODDS, SCHEMA, TABLE, command
from tests.consortium.worker_grid import WorkerGrid
from tests.deployment.marking_app import MarkingApp
from tests.grid import LocalGrid, first_model, message_app, record
from tests.images import write_backbone, write_listing

RUNS = count(1)


def hub_files(parties):
    return {"roster": str(parties.hub.roster), "identity": str(parties.hub.identity)}


def grid_for(parties, job, bundle=None, names=NAMES):
    policies = [parties.site(name).policy for name in names]
    bundle = bundle or fab.without_code({JOB_KEY: ""})
    return WorkerGrid(policies, bundle, next(RUNS), override_config={JOB_KEY: job.terms.job})


class Coordinator:
    """It has a plan, and says that this is the job `claimed`."""

    def __init__(self, parties, plan, claimed=None, execution=1, bundle=None, **options):
        self.job = read_job(plan, parties.hub.read_roster())
        self.study, self._execution = self.job.study, Execution(number=execution, resumable=True)
        self.grid = grid_for(parties, claimed or self.job, bundle)
        self._strategy = SecretShareStrategy(**hub_files(parties), **options)

    def add_up(self, asks):
        return self._strategy.add_up(self.grid, ConfigRecord(), self.study, self._execution, asks)

    def first_asks(self):
        asks = next(self.study.analyses["odds"].coordinate())
        return [replace(ask, analysis="odds") for ask in asks]

    def refused(self, code, asks=None):
        with pytest.raises((RoundError, MismatchError)):
            self.add_up(self.first_asks() if asks is None else asks)
        return list(self._strategy.reports[-1].faults.values()).count(code)


def nothing_left(parties, name="north"):
    statement = parties.statement(name)
    return not (statement.runs or statement.exact)


def test_an_approved_exact_study_gives_the_rehearsals_result_and_runs_no_sent_code(parties):
    plan, sent = parties.plan(ODDS, epsilon="exact"), MarkingApp(parties.folder / "app")
    consent = " ".join(parties.approve(plan, "--exact").split())
    assert "the coordinator is trusted with the rows" in consent
    coordinator = Coordinator(parties, plan, bundle=fab.build(sent.folder))
    expected = rehearse_study(plan, [parties.data(name) for name in NAMES]).findings["odds"]
    assert coordinator.study.run(coordinator.add_up)["odds"].data == expected.data
    assert not sent.ran
    assert "was answered on" in parties.approve(parties.plan(epsilon="exact"), "--exact")


@pytest.mark.parametrize("change", ["none approved", "plan", "schema"])
def test_a_job_that_was_not_approved_is_refused_and_logged(parties, change):
    if change != "none approved":
        parties.approve(parties.plan(ODDS))
    if change == "schema":
        (parties.folder / "schema.toml").write_text(SCHEMA.replace("110", "120"))
    plan = parties.plan(ODDS, **({"include": {"age": ">90"}} if change == "plan" else {}))
    assert Coordinator(parties, plan).refused("unapproved-job") == 3
    assert parties.refusals("north") == ["unapproved-job"]
    assert nothing_left(parties)


@pytest.mark.parametrize("change", ["plan", "schema", "exact"])
def test_another_study_under_an_approved_ones_hash_is_refused_and_logged(parties, change):
    parties.approve(plan := parties.plan(ODDS))
    approved = read_job(plan, parties.hub.read_roster())
    if change == "schema":
        (parties.folder / "schema.toml").write_text(SCHEMA.replace("110", "120"))
    keys = {"plan": {"include": {"age": ">90"}}, "schema": {}, "exact": {"epsilon": "exact"}}
    liar = Coordinator(parties, parties.plan(ODDS, **keys[change]), approved)
    assert liar.refused("wrong-inquiry") == 3
    assert parties.refusals("north") == ["wrong-inquiry"]
    assert nothing_left(parties)


@pytest.mark.parametrize("wrong", [{"analysis": "other"}, {"part": "other"}, {"step": 10}], ids=str)
def test_an_ask_outside_the_plan_is_refused_and_logged(parties, wrong):
    parties.approve(plan := parties.plan(ODDS, epsilon="exact"), "--exact")
    liar = Coordinator(parties, plan)
    asks, liar.study.shape = liar.first_asks(), lambda ask: Shape(3, 1.0)
    assert liar.refused("not-approved", [replace(asks[0], **wrong)]) == 3
    assert parties.refusals("north") == ["not-approved"]
    assert nothing_left(parties)


def test_more_sums_than_the_plan_allows_are_refused_and_logged(parties):
    parties.approve(plan := parties.plan(ODDS))
    liar, asked = Coordinator(parties, plan), []
    liar.study.run(lambda asks: asked.append(asks) or liar.add_up(asks))
    spent = parties.statement("north").epsilon
    again = [
        replace(ask, parameters=ask.parameters + 1e-9 * (ask.parameters % 1)) for ask in asked[-1]
    ]
    assert liar.refused("budget-spent", again) == 3
    assert parties.refusals("north") == ["budget-spent"]
    assert 0.99 < spent == parties.statement("north").epsilon <= 1


@pytest.mark.parametrize("epsilon", [1.0, "exact"])
def test_an_approval_is_for_one_execution_which_may_resume(parties, epsilon):
    parties.approve(plan := parties.plan(ODDS, epsilon=epsilon), "--exact")
    Coordinator(parties, plan, execution=2).add_up([])
    first = Coordinator(parties, plan)
    totals = first.add_up(first.first_asks())
    assert Coordinator(parties, plan, execution=2).refused("approval-used") == 3
    spent = parties.statement("north").epsilon
    resumed = Coordinator(parties, plan).add_up(first.first_asks())
    np.testing.assert_array_equal(resumed[0].values, totals[0].values)
    assert parties.statement("north").epsilon == spent
    parties.approve(plan, "--exact")
    Coordinator(parties, plan, execution=2).add_up(first.first_asks())


def test_an_exact_study_needs_consent(parties):
    plan = parties.plan(ODDS, epsilon="exact")
    parties.approve(plan, "--exact", at=NAMES[1:])
    with pytest.raises(Refusal, match="give --exact"):
        parties.approve(plan, at=["north"])
    assert parties.refusals("north", "refusals.jsonl") == ["no-consent"]
    assert Coordinator(parties, plan).refused("unapproved-job") == 1
    # Even an approval that slipped past the command gives nothing exact without the consent.
    parties.approve(plan, "--exact", at=["north"])
    (approval,) = all_approvals(folder := parties.site("north").approvals)
    without = approval.model_copy(update={"terms": approval.terms.model_copy(update={"exact": ()})})
    documents.replace({approval_file(folder, approval.terms.job): without})
    assert Coordinator(parties, plan).refused("noise-required") == 1
    assert parties.refusals("north") == ["unapproved-job", "noise-required"]
    assert nothing_left(parties)


def test_an_approval_that_is_put_back_after_a_change_of_members_is_void(parties):
    parties.approve(plan := parties.plan(ODDS))
    kept = shutil.copytree(parties.site("north").approvals, parties.folder / "kept")
    parties.admit(parties.join("east"))
    for name in NAMES:
        parties.accept(name)
    shutil.copytree(kept, parties.site("north").approvals, dirs_exist_ok=True)
    assert Coordinator(parties, plan).refused("unapproved-job") == 3


def test_a_withdrawn_approval_ends_at_once(parties):
    parties.approve(plan := parties.plan(ODDS))
    coordinator = Coordinator(parties, plan)
    coordinator.add_up([])
    command("site", "withdraw", coordinator.job.terms.job[:8], "--dir", parties.folder / "west")
    assert coordinator.refused("unapproved-job") == 1
    with pytest.raises(SettingError, match=r"^no approval has a hash that begins with"):
        withdraw(open_policy(parties.site("west")), coordinator.job.terms.job[:8])


def test_a_damaged_approval_can_be_withdrawn_and_so_can_the_others(parties):
    parties.approve(parties.plan(epsilon=0.5), at=["west"])
    (damaged,) = (west := parties.site("west")).approvals.glob("*.json")
    parties.approve(plan := parties.plan(ODDS), at=["west"])
    damaged.write_text("{")
    job = read_job(plan, parties.hub.read_roster()).terms.job
    command("site", "withdraw", job[:8], "--dir", west.folder)
    assert list(west.approvals.glob("*.json")) == [damaged]
    with pytest.raises(FileError, match=f"site withdraw {damaged.stem}`"):
        parties.approve(plan, at=["west"])
    command("site", "withdraw", damaged.stem, "--dir", west.folder)
    assert [file.name for file in west.approvals.iterdir()] == [".lock"]


def test_a_study_that_cannot_start_leads_with_the_site_and_the_cause(parties):
    def stopped(_asks):
        raise RoundError("stopped", explain_faults({"west": "unapproved-job"}))

    study = read_job(parties.plan(), parties.hub.read_roster()).study
    with pytest.raises(RoundError, match=r"^not-admitted: west has not approved this job: run"):
        conduct(study, stopped, print)


@pytest.mark.parametrize("step", ["load_schema", "load_table"])
def test_a_withdrawal_during_the_work_is_no_change_of_data(parties, monkeypatch, step):
    def withdrawing(*arguments):
        if (approval := APPROVAL.get()) in all_approvals(west.approvals):
            withdraw(open_policy(west), approval.terms.job)
        return real(*arguments)

    parties.approve(plan := parties.plan(ODDS))
    west, real = parties.site("west"), getattr(study_app, step)
    (coordinator := Coordinator(parties, plan)).add_up([])
    monkeypatch.setattr(study_app, step, withdrawing)
    assert coordinator.refused("unapproved-job") == 1
    assert "data-changed" not in parties.refusals("west")


def test_flowers_own_node_answers_nothing_under_such_a_policy(parties):
    config = [{"secure-policy": str(parties.site(name).policy)} for name in NAMES]
    grid = LocalGrid(message_app(), 3, config.__getitem__)
    with pytest.raises(MismatchError, match="has not approved this job"):
        SecretShareStrategy(**hub_files(parties)).start(grid, record(first_model()), 1)


def test_a_training_spends_its_approved_epsilon_once(parties):
    training = {"label": "died", "rounds": 1, "public-size": 1000, "noise": "distributed"}
    parties.approve(plan := parties.plan(epsilon=0.5, training=training))
    job = read_job(plan, parties.hub.read_roster())
    own = {"out": str(parties.folder / "out"), **hub_files(parties)}
    coordinate_deployment(grid_for(parties, job), replace(job.settings, **own))
    assert "at the pinned level" in (parties.folder / "out/report.html").read_text(encoding="utf-8")
    with pytest.raises(RoundError, match="3 × approval-used"):
        coordinate_deployment(grid_for(parties, job), replace(job.settings, **own))
    assert 0.49 < parties.statement("north").epsilon <= 0.5


@pytest.mark.parametrize(
    ("lie", "code"), [({"colluders": 1}, "unsafe-noise"), ({"min_sites": 3}, "too-few-sites")]
)
def test_a_training_is_held_to_the_colluders_and_sites_that_were_shown(parties, lie, code):
    parties.admit(parties.join("east"))
    for name in (names := (*NAMES, "east")):
        parties.accept(name)
    training = {"label": "died", "rounds": 1, "public-size": 1000, "noise": "distributed"}
    plan = parties.plan(epsilon=0.5, training=training | {"colluders": 2})
    assert "at most 2 of them" in parties.approve(plan, at=names)
    job = read_job(plan, parties.hub.read_roster())
    own = {"out": str(parties.folder / "out"), **hub_files(parties)}
    with pytest.raises((RoundError, MismatchError)):
        coordinate_deployment(
            grid_for(parties, job, names=names), replace(job.settings, **own, **lie)
        )
    assert code in parties.refusals("north")
    assert nothing_left(parties)


def test_an_approval_lets_only_noised_figures_leave_whatever_the_policy_says(parties):
    app = MarkingApp(parties.folder / "app")
    with pytest.raises(SettingError, match="given as --data"):
        parties.approve(app.folder, "--epsilon", 1, "--node-config", "data='/other.csv'")
    parties.approve(app.folder, "--epsilon", 1, at=["north"])
    (approval,) = all_approvals(parties.site("north").approvals)
    ledger = Ledger(parties.site("north").ledger, "north", 3)
    rules = approval.narrow(SiteRules(ledger=ledger, allow=["query"]))
    assert (rules.evaluate, rules.changed_update, rules.allow) == ("noised", "refuse", ())


@pytest.mark.slow
def test_images_of_one_id_at_two_of_a_hospitals_sites_are_not_two_patients(parties):
    plan = parties.plan(training={"backbone": "any/name", "classes": ["well", "ill"]})
    plan.write_text(plan.read_text().replace('schema = "schema.toml"\n', ""))
    listing, net = write_listing(parties.folder / "a.csv", 4), write_backbone(parties.folder / "b")
    rows = pd.read_csv(listing).rename(columns={"patient": "mrn"})
    rows.assign(site=["A", "B"] * 4).to_csv(listing, index=False)
    with pytest.raises(FileError, match="'mrn' looks like a patient's id and repeats"):
        parties.approve(plan, DECLARED, "--data", listing, "--backbone", net, at=["north"])


@pytest.mark.slow
def test_hospitals_train_on_images_only_with_the_coordinators_backbone(parties):
    training = {"backbone": "any/name", "classes": ["well", "ill"], "rounds": 3}
    plan = parties.plan(epsilon=2.0, training=training | {"public-size": 200})
    plan.write_text(plan.read_text().replace('schema = "schema.toml"\n', ""))
    shared, other = (write_backbone(parties.folder / f"net{seed}", seed) for seed in (0, 1))
    with pytest.raises(SettingError, match="--backbone"):
        parties.approve(plan)
    anonymous = write_listing(parties.folder / "anonymous.csv", 4)
    anonymous.write_text(anonymous.read_text().replace(",patient", ",note"))
    with pytest.raises(FileError, match="in a column 'patient'"):
        parties.approve(plan, "--data", anonymous, "--backbone", shared)
    for seed, name in enumerate(NAMES):
        images = write_listing(parties.folder / f"{name}-images.csv", 10, seed)
        own = other if name == "west" else shared
        shown = parties.approve(plan, "--data", images, "--backbone", own, at=[name])
    assert "uses 20 images" in shown
    job = read_job(plan, parties.hub.read_roster())
    own = {"out": str(parties.folder / "out"), **hub_files(parties)}
    with pytest.raises(RoundError, match="schema-mismatch"):
        coordinate_deployment(
            grid_for(parties, job), replace(job.settings, backbone=str(shared), **own)
        )
    assert nothing_left(parties, "west")
    parties.approve(plan, "--data", images, "--backbone", shared)
    images.unlink()
    assert not list(parties.folder.glob("*/results/*/*.safetensors"))
    coordinate_deployment(
        grid_for(parties, job), replace(job.settings, backbone=str(shared), **own)
    )
    assert 1.9 < parties.statement("west").epsilon <= 2


def test_an_apps_charges_are_held_to_the_epsilon_that_the_site_named(parties):
    app = MarkingApp(parties.folder / "app")
    with pytest.raises(SettingError, match="--epsilon"):
        parties.approve(app.folder)
    assert "'marking_client.py'" in parties.approve(app.folder, "--epsilon", 1, at=["north"])
    (approval,) = all_approvals(parties.site("north").approvals)
    ledger = Ledger(parties.site("north").ledger, "north", 3, allowance=approval.allowance)
    ledger.charge(1, [GaussianEvent(5.0)], unit="patient", mode="local")
    with pytest.raises(Refusal, match="approval-used"):
        ledger.charge(2, [GaussianEvent(5.0)], unit="patient", mode="local")
    assert len(ledger.events()) == 1


def test_approve_shows_columns_and_cost_and_asks(parties):
    words = ["site", "approve", parties.plan(TABLE), "--dir", parties.folder / "north"]
    shown = command(*words, answer="n\n")
    for fact in ("columns: 'age', 'died'.", "400 of its 400 rows", "costs ε = 1.", "cap of 3."):
        assert fact in shown
    assert not parties.site("north").approvals.exists()
    assert "Approved" in command(*words, answer="y\n")


def test_approve_refuses_what_the_site_could_not_do(parties):
    with pytest.raises(Refusal, match=r"past its cap of 3: ask .* smaller ε.*policy.toml"):
        parties.approve(parties.plan(epsilon=3.5))
    with pytest.raises(SettingError, match="from the roster's 1 to 2"):
        parties.approve(parties.plan(colluders=0))
    with pytest.raises(FileError, match=r"a key of \[training\] = 'data'"):
        parties.approve(parties.plan(training={"label": "died", "data": "/etc/passwd"}))
    central = {"label": "died", "noise": "central", "public-size": 1000}
    with pytest.raises(SettingError, match="one that the policy"):
        parties.approve(parties.plan(training=central))
    parties.data("north").write_text("mrn,arm,died\n1,A,no\n")
    with pytest.raises(FileError, match="'age'"):
        parties.approve(parties.plan())
    assert not parties.site("north").approvals.exists()


def test_approve_promises_no_more_than_the_cap_has_room_for(parties):
    parties.approve(first := parties.plan(epsilon=2.5, title="First"), at=["north"])
    parties.approve(first, at=["north"])
    second = parties.plan(ODDS, epsilon=2.5, file="second.toml")
    with pytest.raises(Refusal, match=r"site withdraw`: 'First' \((\w+)\)") as refusal:
        parties.approve(second, at=["north"])
    command("site", "withdraw", str(refusal.value)[-13:-1], "--dir", parties.folder / "north")
    parties.approve(second, at=["north"])


TRAINING = {"label": "died", "rounds": 1, "public-size": 1000}
DECLARED = "--one-row-per-patient"


def without_ids(parties):
    (parties.folder / "schema.toml").write_text(SCHEMA.replace('patient_column = "mrn"\n', ""))


@pytest.mark.parametrize("keys", [{}, {"epsilon": "exact"}, {"training": TRAINING}], ids=str)
def test_rows_count_as_patients_only_if_the_site_declares_it_and_no_id_repeats(parties, keys):
    without_ids(parties)
    plan, data = parties.plan(**keys), parties.data("north")
    with pytest.raises(FileError, match=f'patient-column = "COLUMN".* give {DECLARED}'):
        parties.approve(plan, "--exact", at=["north"])
    data.write_text(data.read_text() + data.read_text().splitlines()[-1] + "\n")
    with pytest.raises(FileError, match=r"""'mrn' looks like .* patient-column = "mrn" \w+ the"""):
        parties.approve(plan, "--exact", DECLARED, at=["north"])
    assert not parties.site("north").approvals.exists()


@pytest.mark.parametrize("keys", [{}, {"training": TRAINING}], ids=str)
@pytest.mark.parametrize(
    ("top", "refusal"),
    [
        (
            'patient_column = "mrn"\npatient_ids = "local"',
            "row 202 and 199 more, .* at another site too",
        ),
        ("", "'mrn' looks like a patient's id and repeats"),
        ('patient_column = "mrn"', None),
        ('patient_ids = "local"', None),
    ],
)
def test_an_id_at_two_of_a_hospitals_sites_is_never_miscounted(parties, keys, top, refusal):
    def approve(ids):
        rows.assign(mrn=ids, ward=["A"] * 200 + ["B"] * 200).to_csv(data, index=False)
        return parties.approve(parties.plan(**keys), DECLARED, at=["north"])

    rows = pd.read_csv(data := parties.data("north"))
    schema = SCHEMA.replace('patient_column = "mrn"', f'site_column = "ward"\n{top}')
    schema = schema.replace("columns = [", 'columns = [{ name = "ward", type = "unused" },')
    (parties.folder / "schema.toml").write_text(schema)
    assert "Approved" in approve(np.arange(400) // (2 if "mrn" in top else 1))
    with pytest.raises(FileError, match=refusal) if refusal else nullcontext():
        approve(np.arange(400) % 200)


def test_two_people_with_one_local_id_are_not_merged_into_one_row(parties):
    def approve(wards):
        data.write_text(f"mrn,ward,age,arm,died\n1,{wards[0]},30,A,\n1,{wards[1]},,,no\n")
        return parties.approve(parties.plan(), at=["north"])

    data, top = parties.data("north"), 'patient_ids = "local"\none_row_a_patient = true'
    ward = '{ name = "ward", type = "unused", merge = "first" },'
    schema = SCHEMA.replace("columns = [", f'site_column = "ward"\n{top}\ncolumns = [{ward}')
    (parties.folder / "schema.toml").write_text(schema)
    assert "1 of its 1 rows" in approve(["", "A"])
    with pytest.raises(FileError, match=r"row 3, .* at another site too"):
        approve(["A", "B"])


def test_a_declaration_by_flag_or_policy_is_what_lets_rows_without_ids_be_used(parties):
    without_ids(parties)
    plan, policy = parties.plan(ODDS), parties.site("west").policy
    policy.write_text((strict := policy.read_text()) + "one-row-per-patient = true\n")
    assert "site declares" in parties.approve(plan, DECLARED, at=NAMES[:2])
    assert "site declares" in parties.approve(plan, at=["west"])
    coordinator = Coordinator(parties, plan)
    coordinator.add_up(coordinator.first_asks())
    policy.write_text(strict)
    assert Coordinator(parties, plan).refused("no-patient-ids") == 1


def test_approve_says_what_an_app_needs(parties):
    words = MarkingApp(parties.folder / "app").folder, "--epsilon", 1
    assert "must give DPClient the patients' ids" in parties.approve(*words, at=["north"])
    assert "site declares" in parties.approve(*words, DECLARED, at=["north"])


def test_only_an_exact_study_may_have_a_drafted_schema(parties):
    (parties.folder / "schema.toml").write_text("drafted = true\n" + SCHEMA)
    for keys in ({}, {"training": TRAINING}):
        with pytest.raises(FileError, match="set drafted = false"):
            parties.approve(parties.plan(**keys))
    assert "Approved" in parties.approve(parties.plan(epsilon="exact"), "--exact", at=["north"])


def test_no_real_site_takes_its_classes_from_its_labels(parties):
    plan = parties.plan(training={"backbone": "any/name"})
    plan.write_text(plan.read_text().replace('schema = "schema.toml"\n', ""))
    with pytest.raises(FileError, match="classes must be set"):
        parties.approve(plan)


@pytest.mark.parametrize(("noise", "twice"), [("local", 1.46), ("distributed", 2.15)])
def test_approve_shows_the_epsilon_of_a_patient_at_two_hospitals(parties, noise, twice):
    assert f"has ε = {twice} in all" in parties.approve(parties.plan(noise=noise), at=["north"])


def test_a_roster_without_colluders_trains_with_the_noise_that_its_sites_approved(parties):
    command("consortium", "remove", parties.hub.folder, "west")
    for name in (pair := NAMES[:2]):
        parties.accept(name)
    plan = parties.plan(training=TRAINING | {"noise": "distributed"})
    assert "at most 0 of them" in parties.approve(plan, at=pair)
    job = read_job(plan, parties.hub.read_roster())
    own = {"out": str(parties.folder / "out"), **hub_files(parties)}
    coordinate_deployment(grid_for(parties, job, names=pair), replace(job.settings, **own))
    policy = parties.site("north").policy
    policy.write_text(policy.read_text() + "colluders = 1\n")
    with pytest.raises(SettingError, match="at least the 1 of the policy"):
        parties.approve(plan, at=["north"])


def test_the_ledger_names_a_withdrawn_job_and_the_sites_declaration(parties):
    without_ids(parties)
    shown = parties.approve(plan := parties.plan(ODDS, title="Odds/\n*"), DECLARED)
    assert "δ = 1e-05 for each patient." in shown
    coordinator, folder = Coordinator(parties, plan), parties.folder / "north"
    coordinator.add_up(coordinator.first_asks())
    command("site", "withdraw", job := coordinator.job.terms.job[:12], "--dir", folder)
    text = command("ledger", folder)
    assert f"    Job 'Odds/\\n*' ({job})\n    It reads 'age', 'arm', 'died'.\n" in text
    assert "per patient (one row each, as the site declared)" in text
    assert "protected less" not in text
    ledger = ledger_of(open_policy(parties.site("north")))
    ledger.charge(0, [GaussianEvent(9.0)], unit="patient", mode="local", has_ids=False)
    assert "protected less" in command("ledger", folder)


def test_the_ledger_explains_a_trainings_further_sum(parties):
    parties.approve(plan := parties.plan(training={"label": "died", "rounds": 1}))
    job = read_job(plan, parties.hub.read_roster())
    own = {"out": str(parties.folder / "out"), **hub_files(parties)}
    coordinate_deployment(grid_for(parties, job), replace(job.settings, **own))
    text = command("ledger", parties.folder / "north")
    assert "Training: 2 sums with local noise, per patient id\n      Of these, 1 counted" in text
    assert "Job 'Untitled training'" in text
