import tomllib

import pytest

from flower_secure.errors import SettingError
from flower_secure.simulations.settings import Settings
from flower_secure.simulations.simulate import write_app


@pytest.mark.parametrize(
    ("run_config", "given", "allowed"),
    [
        ({"epsilon": 0}, "epsilon = 0", "above 0"),
        ({"epsilon": float("nan")}, "epsilon = nan", "finite"),
        ({"epsilon": float("inf")}, "epsilon = inf", "finite"),
        ({"epsilon": "1"}, "epsilon = '1'", "number"),
        ({"epsilon": "auto"}, "epsilon = 'auto'", "number"),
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


def test_the_generated_app_is_the_repository_s_app(tmp_path, pytestconfig):
    write_app(tmp_path)
    generated, root = (
        tomllib.loads((folder / "pyproject.toml").read_text())
        for folder in (tmp_path, pytestconfig.rootpath)
    )
    assert generated["tool"]["flwr"] == root["tool"]["flwr"]
    assert generated["project"].items() <= root["project"].items()
