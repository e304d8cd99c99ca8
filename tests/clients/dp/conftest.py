import random
import secrets

import numpy as np
import pytest
import torch
from flwr.app import Context, RecordDict

from flower_secure.clients.dp.client import DPClient


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    """Stand in for the operating system's keys, since the client has no seed."""
    source = random.Random(0)
    monkeypatch.setattr(secrets, "token_bytes", source.randbytes)
    monkeypatch.setattr(secrets, "randbits", source.getrandbits)
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def new_context():
    def make(node_config=(), run_id=1):
        return Context(run_id, 1, dict(node_config), state=RecordDict(), run_config={})

    return make


@pytest.fixture
def site(tmp_path):
    """The node config of a site with a ledger."""
    keys = {"dp-dataset": "ward", "dp-epsilon-cap": 2.0, "dp-one-row-per-patient": True}
    return {"dp-ledger": str(tmp_path / "ledger.db"), **keys}


@pytest.fixture
def table():
    features = np.random.default_rng(0).normal(size=(400, 4))
    return features, (features[:, 0] > 0).astype(int)


@pytest.fixture
def make_client(new_context, table):
    def make(model, features=table[0], labels=table[1], **settings):
        defaults = {"context": new_context(), "epsilon": 2.0, "rounds": 2, "public_size": 400}
        return DPClient(model, features, labels, **defaults | settings)

    return make


@pytest.fixture
def fit(make_client):
    """Build a client, as Flower does for each message, and train one round."""

    def run(model, *data, **settings):
        client = make_client(model, *data, **settings)
        return client.fit(client.get_parameters({}), {})

    return run
