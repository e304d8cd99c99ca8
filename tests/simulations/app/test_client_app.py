import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.supercore.task_identity import TaskIdentity

from flower_secure.errors import Refusal
from flower_secure.simulations import client_app
from flower_secure.simulations.ledgers import virtual_ledgers
from flower_secure.simulations.virtual_site import train
from flower_secure.training.settings import Settings
from flower_secure.training.table_recipe import table_recipe
from flower_secure.training.tables import LogisticModel

VIRTUAL = {"partition-id": 4, "num-partitions": 5}
NOT_VIRTUAL = [VIRTUAL | {"data": "patients.csv"}, {"data": "patients.csv"}, {}]


@pytest.fixture
def plain_request():
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
    weights = LogisticModel(12).initial_weights(0)
    arrays = ArrayRecord({name: Array(values) for name, values in weights.items()})
    content = RecordDict({"arrays": arrays, "config": ConfigRecord({"server-round": 1})})
    return Message(content, dst_node_id=7, message_type="train")


@pytest.fixture
def ledger(tmp_path):
    settings = Settings(ledger=str(tmp_path))
    with virtual_ledgers(settings, table_recipe(settings), run_id=1, sites=5):
        yield str(tmp_path)


def context(node_config, **settings):
    return Context(1, 7, node_config, RecordDict(), dict(Settings(**settings).to_run_config()))


def test_a_virtual_site_joins_the_plain_baseline(plain_request, ledger):
    reply = client_app.app(plain_request, context(VIRTUAL, aggregation="plain", ledger=ledger))
    assert list(reply.content["arrays"]) == ["weight", "bias"]
    assert 0 < reply.content["metrics"]["dp-epsilon"] < 0.5


def test_a_virtual_site_sends_nothing_in_clear_outside_the_baseline(plain_request, ledger):
    reply = client_app.app(plain_request, context(VIRTUAL, ledger=ledger))
    assert "plain-request" in reply.error.reason


def test_a_virtual_site_neither_makes_a_ledger_nor_trains_without_one(plain_request, tmp_path):
    site = context(VIRTUAL, aggregation="plain", ledger=str(tmp_path))
    assert client_app.app(plain_request, site).has_error()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("node_config", NOT_VIRTUAL)
def test_the_run_config_cannot_switch_off_secure_aggregation(plain_request, node_config, ledger):
    reply = client_app.app(plain_request, context(node_config, aggregation="plain", ledger=ledger))
    assert "plain-request" in reply.error.reason


@pytest.mark.parametrize("node_config", NOT_VIRTUAL)
def test_the_run_config_cannot_switch_off_noise(plain_request, node_config):
    with pytest.raises(Refusal, match="noise-required"):
        train(plain_request, context(node_config, noise="off"))
