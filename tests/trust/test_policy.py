import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from flower_secure.errors import FileError
from flower_secure.sums.rules import DPTable, SecureKeys, SiteRules
from flower_secure.trust.policy import PolicyFile, load_policy, read_policy_file
from flower_secure.trust.roster import load_consortium
from tests.consortium_files import PASSPHRASE

DP = {"ledger": "ledger.db", "dataset": "ward", "epsilon-cap": 2}


def test_the_defaults_let_nothing_out(files):
    policy = load_policy(files.policy("a"))
    assert (policy.metrics, policy.allow, policy.approved_bundles) == ((), (), ())
    assert (policy.min_sites, policy.dp) == (3, None)
    assert policy.audit_log == files.folder / "a" / "audit.jsonl"


def test_a_pin_signs_for_the_roster_with_the_policys_own_colluders(files):
    files.edit_policy("b", colluders=2, schemes=["packed"])
    pin = load_policy(files.policy("b")).pin(b"view")
    load_consortium(files.roster).verify("b", pin.signature("test", b"x"), "test", b"x")
    assert (pin.consortium.colluders, pin.schemes, pin.view) == (2, ("packed",), b"view")
    assert pin.key_share().holder == 1


def test_a_light_site_has_a_relay_and_no_share(files):
    pin = load_policy(files.policy("tiny")).pin(b"")
    assert (pin.relay, pin.key_share(), set(pin.consortium.light)) == ("a", None, {"tiny"})


def test_required_dp_becomes_a_ledger_beside_the_policy(files, monkeypatch):
    files.edit_policy("a", dp=DP)
    monkeypatch.chdir(files.folder)
    rules = load_policy(Path("a/policy.toml")).dp
    assert (rules.ledger.path, rules.ledger.cap) == (files.folder / "a" / "ledger.db", 2)
    assert (rules.colluders, rules.trusts_coordinator) == (1, False)


def test_a_rule_means_the_same_in_a_policy_and_in_a_node_config(files):
    ledger = {"ledger": str(files.folder / "own.db"), "dataset": "ward", "epsilon-cap": 3}
    dp = ledger | {"delta": 1e-7, "unit": "site", "colluders": 2, "trust-coordinator": True}
    dp |= {"evaluate": "exact", "noise": ["central", "local"], "changed-update": "allow"}
    dp |= {"one-row-per-patient": True, "exact": ["statistics"]}
    secure = {"min-sites": 4, "compression": False, "allow": ["note"], "reply-seconds": 9}
    files.edit_policy("a", dp=dp, **secure)
    config = {
        prefix + key: ", ".join(value) if isinstance(value, list) else value
        for prefix, table in (("dp-", dp), ("secure-", secure))
        for key, value in table.items()
    }
    assert {*config} == {*SecureKeys.node_keys(), *DPTable.node_keys()}
    rules = load_policy(files.policy("a")).dp
    assert rules == SiteRules.from_node_config(config)
    assert [name for name, value in vars(SiteRules()).items() if vars(rules)[name] == value] == [
        "pin",
        "metrics",
        # Only an approval sets these.
        "exact_app",
        "max_weights",
    ]


def test_the_passphrase_is_needed_only_to_sign_and_may_be_in_the_environment(files, monkeypatch):
    files.edit_policy("a", passphrase_file=None)
    pin = load_policy(files.policy("a")).pin(b"")
    with pytest.raises(FileError, match="FLOWER_SECURE_PASSPHRASE"):
        pin.sign(b"")
    monkeypatch.setenv("FLOWER_SECURE_PASSPHRASE", PASSPHRASE)
    assert len(pin.sign(b"")) == 64


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("a", {"min_site": 4}, "no key 'min-site': did you mean 'min-sites'?"),
        ("a", {"schemes": None, "scheme": ["packed"]}, "no key 'scheme'"),
        ("a", {"dp": DP | {"detla": 1e-6}}, "no key 'dp.detla': did you mean 'delta'?"),
        ("a", {"dp": DP | {"min-sites": 4}}, "it belongs above [dp]"),
        ("a", {"dp": None}, 'a [dp] table, or "not-required"'),
        ("a", {"dp": False}, 'a [dp] table, or "not-required"'),
        ("a", {"dp": {}}, "'dp.ledger' is missing"),
        ("a", {"dp": DP | {"epsilon-cap": float("inf")}}, "'dp.epsilon-cap' is wrong"),
        ("a", {"dp": DP | {"colluders": 0}}, "dp.colluders = 0"),
        ("a", {"format": None}, "'format' is missing"),
        ("a", {"format": 2}, "upgrade flower-secure"),
        ("a", {"min_sites": "4"}, "'min-sites' is wrong"),
        ("a", {"min_sites": 2}, "at least 3 (colluders + 2)"),
        ("a", {"min_sites": 5}, "at most 4"),
        ("a", {"colluders": 0}, "at least 1 (the roster's)"),
        ("a", {"schemes": ["plain"]}, "'schemes' is wrong"),
        ("a", {"metrics": "loss"}, "'metrics' is wrong"),
        ("a", {"approved_bundles": ["abc"]}, "64 hex digits"),
        ("a", {"roster_fingerprint": "0" * 64}, "roster-fingerprint that the policy"),
        ("a", {"identity": "../coordinator/identity.json"}, "not a member"),
        ("a", {"key": None}, "needs a 'key'"),
        ("a", {"relay": "b"}, "the site is a full member"),
        ("tiny", {"relay": None}, "a full member: a, b, c, d"),
        ("tiny", {"relay": "tiny"}, "a full member: a, b, c, d"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(files, refused, name, changes, cause):
    files.edit_policy(name, **changes)
    assert cause in refused(f"check {name}/policy.toml")


def test_a_passphrase_in_the_policy_is_not_repeated(files, refused):
    files.edit_policy("a", passphrase=PASSPHRASE)
    assert PASSPHRASE not in refused("check a/policy.toml")


def test_broken_toml_gives_the_line(files, refused):
    files.policy("a").write_text("format = 1\nroster = roster.json\n")
    assert "line 2" in refused("check a/policy.toml")


def test_reading_a_policy_loads_nothing_heavy(files):
    script = (
        "import sys; from flower_secure.trust.policy import load_policy;"
        "load_policy(sys.argv[1]).pin(b'').key_share();"
        "assert not {'flwr', 'torch', 'scipy', 'pkcs11'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, files.policy("a")], check=True)


def test_the_manual_has_every_key_and_a_valid_example(tmp_path):
    manual = Path(__file__).parents[2].joinpath("docs", "reference", "keys.md").read_text()
    example = re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1]
    (tmp_path / "policy.toml").write_text(example)
    assert read_policy_file(tmp_path / "policy.toml").roster == tomllib.loads(example)["roster"]
    names = [field.alias for field in PolicyFile.model_fields.values()]
    names += [f"dp.{field.alias}" for field in DPTable.model_fields.values()]
    assert [name for name in names if f"| `{name}` |" not in manual] == []
