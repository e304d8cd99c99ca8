import tomllib
from decimal import Decimal

import pytest

from flower_secure.errors import SettingError
from flower_secure.privacy import accounting
from flower_secure.protocol import paillier_schemes
from flower_secure.simulations.launch.simulate import write_app
from flower_secure.training.choices import SCHEDULES, SCHEMES
from flower_secure.training.settings import Settings, default_run_config


@pytest.mark.parametrize(
    ("run_config", "given", "allowed"),
    [
        ({"epsilon": 0}, "epsilon = 0", "above 0"),
        ({"epsilon": float("nan")}, "epsilon = nan", "finite"),
        ({"epsilon": float("inf")}, "epsilon = inf", "finite"),
        ({"epsilon": "1"}, "epsilon = '1'", "number"),
        ({"epsilon": Decimal(1)}, "epsilon = Decimal", "number"),
        ({"delta": "auto"}, "delta = 'auto'", "number"),
        ({"scenario": "mnist"}, "scenario = 'mnist'", "nhanes, imaging, iot, mlp"),
        ({"scheme": "ckks"}, "scheme = 'ckks'", "packed, lattice"),
        ({"scenario": "iot", "scheme": "lattice"}, "scheme = 'lattice'", "unset"),
        ({"scenario": "iot", "aggregation": "plain"}, "noise = 'local'", "be off with plain"),
        ({"scenario": "iot", "schedule": "rising"}, "fraction = 0.1", "1 with a rising"),
        ({"scenario": "iot", "sites": 50, "min-sites": 6}, "min-sites = 6", "5 (the sites in a"),
        ({"fraction": 0.5, "noise": "distributed"}, "fraction = 0.5", "1 with distributed"),
        ({"fraction": 0}, "fraction = 0", "above 0"),
        ({"dropout": 0.5}, "dropout = 0.5", "under 0.5"),
        ({"keep": "half"}, "keep = 'half'", "share"),
        ({"aggregation": "plain", "keep": 0.5}, "keep = 0.5", "unset"),
        ({"scenario": "iot", "data": "/a:/b"}, "data = '/a:/b'", "scenario is imaging or tables"),
        ({"data": "/a.csv"}, "label = None", "the column to predict"),
        ({"label": "died"}, "label = 'died'", "unset in scenario nhanes"),
        ({"scenario": "tables"}, "data = None", "your tables"),
        ({"schema": "/s", "model": "forest"}, "model = 'forest'", "logistic, mlp or package"),
        ({"schema": "/s", "drop": 3}, "drop = 3", "text"),
        ({"schema": "/s", "aggregation": "plain"}, "aggregation = 'plain'", "their own tables"),
        ({"schema": "/s", "noise": "off"}, "noise = 'off'", "their own tables"),
        ({"schema": "/s", "data": "/a.csv", "skew": 0}, "skew = 0", "above 0"),
        ({"scenario": "imaging", "data": ":" * 500}, "data = ':", "from 1 to 500 files"),
        ({"backbone": "/b"}, "data = None", "your images, or else classes"),
        ({"scenario": "mlp", "backbone": "/b"}, "backbone = '/b'", "left unset in scenario mlp"),
        (
            {"scenario": "imaging", "data": "/a.npz:/b.npz", "sites": 3},
            "sites = 3",
            "number of files, 2",
        ),
        ({"ledger": "none", "ledger-cap": 1}, "ledger-cap = 1", "unset"),
        ({"delta": 1.0}, "delta = 1.0", "below 1"),
        ({"rounds": True}, "rounds = True", "whole number"),
        ({"rounds": 2.5}, "rounds = 2.5", "whole number"),
        ({"sites": 1}, "sites = 1", "from 2 to 500"),
        ({"seed": -1}, "seed = -1", "from 0"),
        ({"sites": 5, "threshold": 6}, "threshold = 6", "to 5 (the number of sites)"),
        ({"sites": 5, "min-sites": 6}, "min-sites = 6", "to 5 (the number of sites)"),
        ({"key-bits": "big"}, "key-bits = 'big'", "whole number"),
        ({"aggregation": "secret-share", "key-bits": 1024}, "key-bits = 1024", "unset"),
        ({"aggregation": "pailier"}, "aggregation = 'pailier'", "paillier, secret-share, plain"),
        ({"noise": False}, "noise = False", "local"),
        ({"aggregation": "secret-share", "threshold": 3}, "threshold = 3", "unset"),
        ({"aggregation": "plain", "min-sites": 3}, "min-sites = 3", "unset"),
        ({"aggregation": "plain", "noise": "central"}, "noise = 'central'", "local or off"),
        ({"schedule": "up"}, "schedule = 'up'", "constant, rising, falling"),
        ({"colluders": 1}, "colluders = 1", "unset with noise local"),
        ({"noise": "distributed", "sites": 5, "colluders": 5}, "colluders = 5", "from 0 to 4"),
        ({"noise": "distributed", "min-sites": 4, "colluders": 4}, "colluders = 4", "from 0 to 3"),
        ({"noise": "off", "ledger": "/ledgers"}, "ledger = '/ledgers'", "unset with noise off"),
        ({"ledger": ""}, "ledger = ''", "folder"),
        ({"ledger-cap": "1"}, "ledger-cap = '1'", "number"),
        ({"epsilon": 2, "ledger-cap": 1}, "ledger-cap = 1", "no less than the run's epsilon of 2"),
        ({"out": ""}, "out = ''", "folder"),
        ({"key_bits": 4096}, "setting = 'key_bits'", "key-bits"),
    ],
)
def test_a_bad_setting_is_named_with_its_value_and_what_is_allowed(run_config, given, allowed):
    with pytest.raises(SettingError) as refusal:
        Settings.from_run_config(run_config)
    assert str(refusal.value).startswith(given)
    assert allowed in str(refusal.value)


@pytest.mark.parametrize("settings", [Settings(), Settings(sites=7, threshold=7, out="auto")])
def test_settings_survive_the_run_config(settings):
    assert Settings.from_run_config(settings.to_run_config()) == settings


@pytest.mark.parametrize("key", default_run_config())
def test_no_setting_goes_unchecked(key):
    tables = {"scenario": "tables", "data": "/a.csv", "label": "died", "noise": "distributed"}
    with pytest.raises(SettingError, match=f"^{key} = '' is not allowed"):
        Settings.from_run_config(tables | {key: ""})


def configured(**overrides):
    return Settings.from_run_config({**default_run_config(), **overrides})


def test_a_scenario_sets_the_defaults_of_a_run_config():
    imaging, iot = configured(scenario="imaging"), configured(scenario="iot")
    assert (imaging.aggregation, imaging.scheme, imaging.epsilon) == ("paillier", "lattice", 0.5)
    assert (iot.aggregation, iot.noise, iot.bits, iot.dropout) == ("secret-share", "local", 8, 0.1)
    assert (imaging.num_sites, iot.num_sites, iot.cohort_size, iot.turns) == (5, 1000, 100, 1)
    assert (imaging.uses_ledgers, iot.uses_ledgers) == (True, False)
    assert configured() == Settings()


def test_a_given_value_wins_even_if_it_is_another_scenario_s_default():
    given = {"aggregation": "paillier", "epsilon": 0.5, "dropout": 0, "fraction": 1, "bits": 16}
    assert configured(scenario="iot", **given).to_run_config().items() >= given.items()
    assert configured(scenario="imaging", scheme="packed").scheme == "packed"


@pytest.mark.parametrize("scenario", ["imaging", "iot", "mlp"])
def test_a_scenario_s_defaults_give_way_to_the_baseline(scenario):
    baseline = configured(scenario=scenario, aggregation="plain", noise="off")
    assert Settings.from_run_config(baseline.to_run_config()) == baseline


def test_shared_noise_gets_more_rounds():
    noises = ("local", "off", "distributed", "central")
    assert [Settings(noise=noise).num_rounds for noise in noises] == [25, 25, 50, 50]
    assert Settings(noise="central", rounds=10).num_rounds == 10


def test_the_schedules_and_schemes_are_the_engine_s():
    # The settings list them again, because importing the accountant would slow down --help.
    assert SCHEDULES == accounting.SCHEDULES
    assert set(SCHEMES) == set(paillier_schemes.SCHEMES)


def test_the_generated_app_is_the_repository_s_app(tmp_path, pytestconfig):
    write_app(tmp_path)
    generated, root = (
        tomllib.loads((folder / "pyproject.toml").read_text())
        for folder in (tmp_path, pytestconfig.rootpath)
    )
    assert generated["tool"]["flwr"] == root["tool"]["flwr"]
    assert generated["project"].items() <= root["project"].items()


def test_iot_takes_ten_thousand_sites_and_no_more():
    assert Settings(scenario="iot", sites=10_000).cohort_size == 1000
    with pytest.raises(SettingError, match="sites = 10001"):
        Settings(scenario="iot", sites=10_001)
