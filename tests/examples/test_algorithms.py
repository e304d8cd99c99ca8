from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from flwr.app import ArrayRecord, Message
from flwr.cli.config_utils import load_and_validate
from flwr.clientapp import ClientApp

from flower_secure.clients import secure_mod
from flower_secure.strategies import SecretShareStrategy
from tests.grid import LocalGrid, assert_close

ROUNDS = 4
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def apps(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES / "algorithms")
    return import_module("algorithms.apps")


def run(apps, name, secure):
    """Return the model of each round, each site's reply, and the strategy."""
    app, models, replies = ClientApp(mods=[secure_mod] * secure), [], []

    @app.train()
    def train(message, context):
        content = apps.REPLIES[name](message, context)
        arrays = content["arrays"].to_numpy_ndarrays()
        replies.append((arrays, dict(content["metrics"])))
        return Message(content, reply_to=message)

    strategy = apps.STRATEGIES[name](fraction_evaluate=0)
    first = ArrayRecord(apps.make_model(with_norm=name == "fedbn").state_dict())
    (SecretShareStrategy(strategy) if secure else strategy).start(
        LocalGrid(app, 3), first, ROUNDS, evaluate_fn=lambda _, arrays: models.append(arrays)
    )
    return models, replies, strategy


@pytest.mark.parametrize("name", ["scaffold", "fednova", "fedbn"])
def test_an_algorithm_matches_its_plain_twin_in_every_round(apps, name):
    (ours, _, _), (plain, _, _) = (run(apps, name, secure) for secure in (True, False))
    assert len(ours) == ROUNDS + 1
    for mine, twin in zip(ours, plain, strict=True):
        assert list(mine) == list(twin)
        assert_close(mine, twin)
    assert np.abs(ours[-1]["0.weight"].numpy() - ours[0]["0.weight"].numpy()).max() > 0.01
    assert not any(key.startswith("1.") for key in ours[-1])


def test_scaffolds_variate_is_the_mean_gradient_after_one_round(apps, monkeypatch):
    monkeypatch.setitem(globals(), "ROUNDS", 1)
    models, replies, strategy = run(apps, "scaffold", secure=True)
    start = models[0].to_numpy_ndarrays()[0]
    by_size = sorted((arrays[0] for arrays, _ in replies), key=lambda end: abs(end - start).sum())
    gradients = [
        (start - end) / (steps * 0.05) for end, steps in zip(by_size, (2, 5, 8), strict=True)
    ]
    assert_close([strategy.variate["0.weight"].numpy()], [np.mean(gradients, 0)])


def test_fednova_moves_by_the_effective_steps_times_the_normalised_change(apps):
    models, replies, _ = run(apps, "fednova", secure=True)
    start = models[0].to_numpy_ndarrays()[0]
    shares = np.array([metrics["num-examples"] for _, metrics in replies[:3]]) / 300
    steps = shares @ [metrics["steps"] for _, metrics in replies[:3]]
    change = sum(
        share * (arrays[0] - start) for share, (arrays, _) in zip(shares, replies, strict=False)
    )
    assert_close(models[1].to_numpy_ndarrays()[:1], [start + steps * change])


@pytest.mark.parametrize(
    "app", sorted(EXAMPLES.glob("*/pyproject.toml")), ids=lambda p: p.parent.name
)
def test_flwr_run_finds_the_apps_of_every_example(app):
    """It reads the source, where it takes only a plain assignment for a name."""
    load_and_validate(app)
