import itertools

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from flower_secure.cli.main import app
from flower_secure.errors import SettingError
from flower_secure.simulations.overhead.advice import (
    SENSITIVITIES,
    Situation,
    advise,
    coordinator_code,
    describe,
    site_code,
)
from flower_secure.simulations.overhead.cost import Network
from flower_secure.simulations.overhead.kernels import Workload
from flower_secure.simulations.overhead.prediction import predict
from flower_secure.trust.identity import UnlockedIdentity
from flower_secure.trust.keyring import hold_ceremony
from flower_secure.trust.roster import Roster
from tests.grid import LocalGrid, record


def fixed_rates(setup, pinned):
    """Stand in for the calibration, so that no choice depends on this machine's speed."""
    if setup.method == "plain":
        return predict(setup)
    shape = Workload(setup, pinned)
    return shape.cost(1e-8 * setup.values, 0.015 * shape.ciphertexts)


def advice_for(sites=6, values=10_000, bandwidth=100, dropout=0.1, **facts):
    facts = {"sensitivity": "confidential", "trust": "curious", **facts}
    network = Network(bandwidth, 1000, 0.05)
    return advise(Situation(sites, values, network, dropout, **facts), fixed_rates)


def text_of(advice):
    return " ".join(describe(advice).split())


@pytest.mark.parametrize(
    ("facts", "method", "bits", "reason"),
    [
        ({"sensitivity": "public", "trust": "untrusted"}, "plain", None, "needs no encryption"),
        ({"trust": "trusted"}, "plain", None, "TLS"),
        ({}, "secret-share", None, "can still reveal training data"),
        ({"sites": 2}, "secret-share", None, "work out the other's update"),
        ({"homomorphic": True}, "packed", None, "Paillier's assumption alone"),
        ({"homomorphic": True, "values": 5_000_000}, "lattice", None, "Ring-LWE"),
        ({"values": 5_000_000, "bandwidth": 5}, "secret-share", 8, "check the accuracy"),
        ({"sites": 200, "dropout": 0.45}, "secret-share", None, "45% dropout"),
        ({"trust": "untrusted"}, "secret-share", None, "needs 4 of the 6"),
    ],
)
def test_the_choice_and_its_reason(facts, method, bits, reason):
    advice = advice_for(**facts)
    assert (advice.setup.method, advice.setup.bits) == (method, bits)
    assert reason in text_of(advice)


@pytest.mark.parametrize(
    ("trust", "sites", "noise"),
    [
        ("trusted", 6, "central"),
        ("curious", 6, "distributed"),
        ("curious", 3, "local"),
        ("untrusted", 6, "local"),
    ],
)
def test_the_noise_follows_the_trust(trust, sites, noise):
    advice = advice_for(sites, 5_000_000, bandwidth=5, sensitivity="patient", trust=trust)
    assert f'noise="{noise}"' in site_code(advice)
    assert (advice.setup.bits is None) == (noise != "local")


@pytest.mark.parametrize("homomorphic", [False, True])
def test_an_untrusted_coordinator_gets_the_pinned_level(homomorphic, tmp_path, monkeypatch):
    cards = [UnlockedIdentity(f"site-{at}", bytes([at]) * 32).card for at in range(6)]
    hold_ceremony(Roster.of(cards, colluders=1), tmp_path)
    monkeypatch.chdir(tmp_path)
    advice = advice_for(trust="untrusted", homomorphic=homomorphic)
    code = coordinator_code(advice)
    assert execute(code)["strategy"].reports == []
    assert 'roster="roster.json"' in code
    assert ('key="key.json"' in code) == homomorphic
    for words in ("docs/tutorials/consortium.md", "a lower bound", "does not cover signatures"):
        assert words in text_of(advice)


def execute(code, **names):
    exec(code, names)
    return names


@pytest.mark.parametrize(
    ("sensitivity", "trust", "sites", "homomorphic"),
    list(itertools.product(SENSITIVITIES, ["trusted", "curious"], [3, 100], [False, True])),
)
def test_the_pasted_settings_are_valid(sensitivity, trust, sites, homomorphic):
    advice = advice_for(
        sites, 5_000_000, bandwidth=5, sensitivity=sensitivity, trust=trust, homomorphic=homomorphic
    )
    strategy = type(execute(coordinator_code(advice))["strategy"]).__name__
    expected = {"plain": "FedAvg", "secret-share": "SecretShareStrategy"}
    assert strategy == expected.get(advice.setup.method, "PaillierStrategy")
    if code := site_code(advice):
        assert callable(execute(code)["app"])


@pytest.mark.parametrize(("trust", "sites"), [("trusted", 3), ("curious", 3), ("curious", 5)])
def test_both_halves_of_the_pasted_settings_train_together(trust, sites):
    advice = advice_for(sites, sensitivity="patient", trust=trust)
    rng, model = np.random.default_rng(0), torch.nn.Linear(3, 1)
    site = execute(
        site_code(advice),
        model=model,
        features=rng.normal(size=(60, 3)).astype("f4"),
        labels=rng.integers(0, 2, 60).astype("f4"),
        patient_ids=np.arange(60),
    )
    strategy = execute(coordinator_code(advice))["strategy"]
    first = record({name: tensor.numpy().copy() for name, tensor in model.state_dict().items()})
    strategy.start(LocalGrid(site["app"], sites), first, num_rounds=1)
    assert len(strategy.reports[0].counted) == sites


def run(*arguments):
    return CliRunner().invoke(app, ["advise", *arguments], catch_exceptions=False).stdout


def test_the_command_calibrates_and_prints_code_that_runs():
    output = run("--sites", "4", "--model-size", "2e4", "--sensitivity", "confidential")
    assert all(title in output for title in ("Recommended", "Paillier, lattice", "Site up"))
    assert {"strategy", "app"} <= execute(output[output.index("# At the coordinator") :]).keys()


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("--sites 1", "sites"),
        ("--sites 2 --trust untrusted", "sites"),
        ("--sites 2000 --trust untrusted", "sites"),
        ("--model-size 0", "model_size"),
        ("--model-size inf", "model_size"),
        ("--dropout 0.5", "dropout"),
        ("--sites 5000 --dropout 0.45 --homomorphic", "dropout"),
        ("--bandwidth 0", "bandwidth"),
        ("--sensitivity secret", "sensitivity"),
        ("--trust none", "trust"),
    ],
)
def test_a_bad_setting_is_one_line(arguments, name):
    with pytest.raises(SettingError, match=rf"\A{name} = [^\n]*\Z"):
        run(*arguments.split())
