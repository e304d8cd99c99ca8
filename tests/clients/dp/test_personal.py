from collections import OrderedDict

import numpy as np
import pytest
import safetensors.numpy
import torch
from flwr.clientapp import ClientApp
from torch import nn

from flower_secure.clients import DPClient, PersonalHead, secure_mod, shared_part
from flower_secure.errors import FileError, Refusal, SettingError
from flower_secure.strategies import SecretShareStrategy, SiteNoise
from tests.engine import offering
from tests.grid import LocalGrid, record

FEATURES = np.random.default_rng(0).normal(size=(400, 3)).astype("f4")
LABELS = (FEATURES[:, 0] > 0).astype("f4")


def network():
    torch.manual_seed(0)
    return nn.Sequential(OrderedDict(body=nn.Linear(3, 4), head=nn.Linear(4, 1)))


def client(context, labels=LABELS, **settings):
    settings = {"epsilon": 8, "rounds": 6, "public_size": 400, "personal": ["head"], **settings}
    return DPClient(
        network(), FEATURES, labels, context=context, held_out=(FEATURES, labels), **settings
    )


def test_sites_with_opposite_labels_each_learn_through_a_head_of_their_own():
    def last_loss(personal):
        def client_fn(context):
            labels = LABELS if context.node_id % 2 else 1 - LABELS
            return client(context, labels, personal=personal).to_client()

        grid = LocalGrid(ClientApp(client_fn, mods=[secure_mod]), sites=4)
        result = SecretShareStrategy().start(
            grid, record(shared_part(network().state_dict(), personal)), 6
        )
        return list(result.arrays), result.evaluate_metrics_clientapp[6]["loss"]

    names, loss = last_loss(["head"])
    assert names == ["body.weight", "body.bias"]
    assert loss < 0.3 < 0.6 < last_loss([])[1]


def test_a_head_in_a_file_is_noised_and_outlasts_a_restart(new_context, tmp_path):
    config = {"personal-head": str(path := tmp_path / "head.safetensors")}
    first = client(new_context(config), sample_rate=1e-9)
    shared = first.fit(first.get_parameters({}), {})[0]
    kept = safetensors.numpy.load_file(path)
    # No row was sampled, so only noise can have moved it.
    assert np.all(kept["head.weight"] != network().head.weight.detach().numpy())
    restarted = PersonalHead(network().state_dict(), ["head"], new_context(config))
    assert np.array_equal(restarted.join(shared)["head.weight"], kept["head.weight"])


def test_dp_refuses_a_head_that_was_trained_without_it(new_context, tmp_path):
    context = new_context({"personal-head": str(path := tmp_path / "head.safetensors")})
    shared = PersonalHead(network().state_dict(), ["head"], context).keep(network().state_dict())
    with pytest.raises(Refusal, match="trained without DP"):
        client(context).fit(shared, {})
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(FileError, match="not a whole personal head"):
        client(context).fit(shared, {})


@pytest.mark.parametrize(
    ("name", "cause"), [("file/head", "Not a directory"), ("ledger.db", "is also an input")]
)
def test_nothing_is_spent_on_a_head_that_cannot_be_kept(new_context, tmp_path, name, cause):
    (tmp_path / "file").touch()
    ledger = tmp_path / "ledger.db"
    config = {"dp-ledger": str(ledger), "dp-epsilon-cap": 100.0, "dp-dataset": "ward"}
    site = client(new_context(config | {"personal-head": str(tmp_path / name)}))
    with pytest.raises(FileError, match=cause):
        site.fit(site.get_parameters({}), {})
    assert not ledger.exists()


def test_a_head_needs_local_noise(new_context):
    with pytest.raises(SettingError, match="noise = 'distributed'"):
        client(new_context(), noise="distributed")
    terms = SiteNoise(mode="distributed", epsilon=1, rounds=1, clipping_norm=1).terms(1)
    with offering(terms), pytest.raises(Refusal, match="needs local noise"):
        PersonalHead(network().state_dict(), ["head"], new_context()).keep(network().state_dict())


@pytest.mark.parametrize("personal", ["head", ["hea"], ["head", "body"]])
def test_personal_names_some_layers(new_context, personal):
    with pytest.raises(SettingError, match="personal"):
        client(new_context(), personal=personal)
