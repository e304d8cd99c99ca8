import sqlite3
import struct
from contextlib import closing
from dataclasses import replace

import pytest

from flower_secure.errors import Refusal, SettingError
from flower_secure.privacy.accounting import GaussianEvent
from flower_secure.privacy.ledger import Ledger
from flower_secure.privacy.ledger_statement import read_statements
from flower_secure.sums.rules import SiteRules

# One of these costs ε = 0.73, two cost 1.06 and three 1.33.
SPEND = GaussianEvent(5.0)


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "a ledger?.db", "ward", 1.1)


def charge(ledger, run_id=1, event=SPEND, **terms):
    return ledger.charge(run_id, [event], **{"unit": "patient", "mode": "local"} | terms)


@pytest.mark.parametrize(
    ("rate", "noise", "steps", "prv"),
    [(256 / 60000, 1.1, 14_062, 2.392), (256 / 60000, 1.3, 3_516, 0.875), (0.05, 4.0, 200, 0.676)],
)
def test_runs_compose_to_the_known_answers_of_prv(ledger, rate, noise, steps, prv):
    for run_id in (0, 2**64 - 1):
        charge(replace(ledger, cap=3), run_id, GaussianEvent(noise, rate, steps // 2))
    (statement,) = read_statements(ledger.path)
    assert statement.epsilon == pytest.approx(prv, abs=0.02)
    assert [run.run_id for run in statement.runs] == [0, 2**64 - 1]


def test_the_cap_holds_across_runs_and_a_refusal_stores_nothing(ledger):
    assert ledger.events() == []
    charge(ledger, 1)
    charge(ledger, 2, mode="distributed")
    before = ledger.path.read_bytes()
    for run_id in (2, 3):
        with pytest.raises(Refusal, match=r"budget-spent: .* per patient \(δ = 1e-05\)"):
            charge(ledger, run_id)
    assert ledger.path.read_bytes() == before
    assert (ledger.events(), ledger.events(2), ledger.events(3)) == ([SPEND] * 2, [SPEND], [])


def test_each_purpose_has_its_own_events(ledger):
    small = GaussianEvent(50.0)
    charge(ledger)
    charge(ledger, event=small)
    for run_id in (1, 2):
        charge(ledger, run_id, small, purpose="evaluate")
    assert ledger.events(1, "train") == [SPEND, small]
    assert ledger.events(1) == [SPEND, small, small]
    assert ledger.events(purpose="evaluate") == [small, small]


def test_a_reserve_must_fit_on_every_call_and_is_not_stored(ledger):
    charge(ledger, reserve=[SPEND])
    ledger.charge(1, [], unit="patient", mode="local", reserve=[SPEND])
    with pytest.raises(Refusal, match="budget-spent"):
        charge(ledger, reserve=[SPEND])
    with pytest.raises(Refusal, match="budget-spent"):
        ledger.charge(1, [], unit="patient", mode="local", reserve=[SPEND] * 2)
    assert ledger.events() == [SPEND]


@pytest.mark.parametrize(("own", "other"), [("patient", "site"), ("site", "patient")])
def test_the_sites_unit_binds_even_the_first_charge(ledger, own, other):
    with pytest.raises(Refusal, match=r"ledger-unit: .*dp-unit"):
        charge(replace(ledger, unit=own), unit=other)
    assert read_statements(ledger.path) == []


def test_the_sites_present_cap_is_the_one_in_force(ledger):
    charge(ledger)
    with pytest.raises(Refusal, match="budget-spent"):
        charge(replace(ledger, cap=1.0))
    charge(replace(ledger, cap=5))
    assert read_statements(ledger.path)[0].cap == 5


def test_each_data_set_has_its_own_budget_and_keeps_one_unit(ledger):
    charge(ledger)
    with pytest.raises(Refusal, match="ledger-unit"):
        charge(replace(ledger, unit="site"), 2, unit="site")
    for _ in range(2):
        charge(replace(ledger, dataset="wearable", unit="site"), unit="site")
    assert ledger.events() == [SPEND]


def test_the_node_config_names_the_ledger(ledger):
    config = {"dp-ledger": str(ledger.path), "dp-dataset": "ward", "dp-epsilon-cap": 1.1}
    assert SiteRules.from_node_config(config).ledger == ledger
    assert SiteRules.from_node_config(config | {"dp-delta": 1e-7}).ledger.delta == 1e-7
    assert SiteRules.from_node_config(config | {"dp-unit": "site"}).ledger.unit == "site"
    assert SiteRules.from_node_config({"partition-id": 0}).ledger is None


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("dp-ledger", None),
        ("dp-ledger", "ledger.db"),
        ("dp-ledger", True),
        ("dp-dataset", None),
        ("dp-dataset", " "),
        ("dp-epsilon-cap", None),
        ("dp-epsilon-cap", "1"),
        ("dp-epsilon-cap", float("nan")),
        ("dp-delta", 1),
        ("dp-unit", "row"),
    ],
)
def test_a_missing_or_bad_key_is_named(ledger, key, value):
    config = {"dp-ledger": str(ledger.path), "dp-dataset": "ward", "dp-epsilon-cap": 1, key: value}
    given = {name: item for name, item in config.items() if item is not None}
    with pytest.raises(SettingError, match=f"^({key} = |the node config: the key '{key}' ).*must"):
        SiteRules.from_node_config(given)


@pytest.mark.parametrize(
    "change",
    [
        {"unit": "row"},
        {"mode": "off"},
        {"run_id": -1},
        {"purpose": ""},
        {"colluders": -1},
        {"has_ids": "no"},
    ],
)
def test_a_bad_charge_is_named(ledger, change):
    with pytest.raises(SettingError, match=f"^{next(iter(change))} = "):
        charge(ledger, **change)


def rewrite(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


def execute(statement):
    def run(path):
        with closing(sqlite3.connect(path, isolation_level=None)) as database:
            database.execute(statement)

    return run


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (rewrite(lambda _: b""), "ledger-damaged"),
        (rewrite(lambda _: b"no database " * 99), "ledger-damaged"),
        (rewrite(lambda whole: whole[: len(whole) // 2]), "ledger-damaged"),
        (rewrite(lambda whole: whole[:4096].ljust(len(whole), b"\0")), "ledger-damaged"),
        # Bytes 36 to 39 count the free pages.
        (rewrite(lambda whole: whole[:39] + b"\1" + whole[40:]), "ledger-damaged: .*pages"),
        (
            rewrite(lambda whole: whole.replace(struct.pack(">d", 5.5), struct.pack(">d", 11))),
            "ledger-damaged: .*digest",
        ),
        (execute("DELETE FROM events"), "ledger-damaged: .*digest"),
        (execute("UPDATE events SET colluders = 3"), "ledger-damaged: .*digest"),
        (execute("DELETE FROM exact"), "ledger-damaged: .*digest"),
        (execute("UPDATE exact_since SET time = '1999'"), "ledger-damaged: .*digest"),
        (execute("DELETE FROM kept"), "ledger-damaged: .*digest"),
        (execute("PRAGMA user_version = 1"), "ledger-damaged: .*digest"),
        (execute("DROP TABLE events"), "ledger-damaged"),
        (execute("PRAGMA user_version = 3"), "ledger-format: .*format 3.*upgrade flower-secure"),
    ],
)
def test_a_damaged_or_newer_ledger_is_refused_and_left_as_it_is(ledger, harm, message):
    charge(ledger, event=GaussianEvent(5.5))
    with ledger.transaction() as account:
        account.note_exact(1, "refusal")
        account.keep("step", b"noised")
    harm(ledger.path)
    before = ledger.path.read_bytes()
    for use in (charge, Ledger.events, lambda ledger: read_statements(ledger.path)):
        with pytest.raises(Refusal, match=message):
            use(ledger)
    assert ledger.path.read_bytes() == before


@pytest.mark.parametrize(
    "block",
    [
        lambda path: path.chmod(0o400),
        lambda path: path.with_name(f"{path.name}-journal").mkdir(),
    ],
)
def test_an_unwritable_ledger_is_refused_and_left_as_it_is(ledger, block):
    charge(ledger)
    before = ledger.path.read_bytes()
    block(ledger.path)
    with pytest.raises(Refusal, match="ledger-unwritable"):
        charge(ledger)
    assert ledger.path.read_bytes() == before


def test_a_missing_volume_is_not_a_fresh_budget(ledger, tmp_path):
    ledger.path.symlink_to(tmp_path / "gone.db")
    for path in (ledger.path, tmp_path / "volume" / "ledger.db"):
        with pytest.raises(Refusal, match="ledger-unwritable"):
            charge(replace(ledger, path=path))
    assert list(tmp_path.iterdir()) == [ledger.path]


def test_patients_are_stored_under_keyed_tags_in_a_private_file(ledger, tmp_path):
    tags = []
    for other in (ledger, replace(ledger, dataset="lab"), replace(ledger, path=tmp_path / "b")):
        with other.transaction() as account:
            assert account.admit(["Ada Lovelace"], 1) == [0]
        with closing(sqlite3.connect(other.path)) as database:
            tags += database.execute("SELECT tag FROM patients WHERE dataset = ?", [other.dataset])
    assert len(set(tags)) == 3
    assert b"Lovelace" not in ledger.path.read_bytes()
    assert ledger.path.stat().st_mode & 0o777 == 0o600
