import json
from pathlib import Path

import numpy as np
import pytest

from tests.deployment.federation import Federation

pytestmark = pytest.mark.slow

APP = Path(__file__).with_name("app")
CONFIGS = [
    {"name": "north", "step": 0.013, "weight": 120},
    {"name": "south", "step": -0.071, "weight": 450},
    {"name": "east", "step": 0.042, "weight": 200},
    {"name": "west", "step": 0.097, "weight": 310},
]


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    with Federation(tmp_path_factory.mktemp("federation")) as federation:
        yield federation


@pytest.fixture(scope="module")
def sites(federation):
    sites = [federation.add_site(config["name"], config) for config in CONFIGS]
    federation.start(*sites)
    return sites


def read_round(out, number):
    return json.loads((out / f"round-{number}.json").read_text())


def assert_exact_mean(out, number, sites):
    before, after = read_round(out, number - 1), read_round(out, number)
    assert set(after["counted"]) == {site.node_id for site in sites}
    updates = [np.array(before["values"]) + site.config["step"] * number for site in sites]
    mean = np.average(updates, axis=0, weights=[site.config["weight"] for site in sites])
    np.testing.assert_allclose(after["values"], mean, rtol=0, atol=1e-6)


def test_a_node_with_an_unregistered_key_is_refused(federation):
    stranger = federation.add_site("stranger", {"name": "stranger"}, register=False)
    stranger.launch()
    assert not stranger.connects()
    assert "Failed to activate" in stranger.process.log


def test_a_site_without_the_mod_is_named_before_anyone_trains(federation, sites, tmp_path):
    run = federation.run(APP, {"out": str(tmp_path), "without-mod": "south"})
    status, details = run.finish()
    assert status == "finished:failed"
    assert f"site {sites[1].node_id} does not run secure_mod" in details
    assert "ClientApp(mods=[secure_mod])" in details
    assert [path.name for path in tmp_path.iterdir()] == ["round-0.json"]


def test_secret_sharing_gives_the_exact_mean(federation, sites, tmp_path):
    run = federation.run(APP, {"out": str(tmp_path), "strategy": "SecretShareStrategy"})
    assert run.finish()[0] == "finished:completed", run.process.log
    assert_exact_mean(tmp_path, 1, sites)


def test_a_key_holder_killed_while_it_trains_takes_part_again(federation, sites, tmp_path):
    *others, west = sites
    run = federation.run(APP, {"out": str(tmp_path), "rounds": 5, "stalling": "west"})
    run.process.wait_until((tmp_path / "west-trains-2").exists)
    west.process.kill()
    # The round ends when the SuperLink marks the node offline. Only then may it connect again.
    run.process.wait_until((tmp_path / "round-2.json").exists)
    federation.start(west)
    assert run.finish()[0] == "finished:completed", run.process.log

    for number, counted in ((1, sites), (2, others), (5, sites)):
        assert_exact_mean(tmp_path, number, counted)
    assert read_round(tmp_path, 2)["left_out"] == [[west.node_id, "no-reply"]]
