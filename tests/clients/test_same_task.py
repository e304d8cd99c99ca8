"""At the pinned level, all that reaches the app is the same at every site of a sum."""

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from flwr.common import Parameters
from flwr.serverapp.strategy import FedAvg

from flower_secure.clients import secure_mod
from flower_secure.clients.mod_rules import RUNNING_BUNDLE, read_rules
from flower_secure.errors import SettingError
from flower_secure.flower.envelope import Keys, instructions_digest
from flower_secure.flower.records import from_parameters, to_model
from tests.consortium_files import make_consortium
from tests.grid import LocalGrid, first_model, message_app, record
from tests.pinned_grid import grid_of, pinned_strategy

ZEROS = Array(np.zeros((2, 2)))


def task(array=ZEROS, config=("a", "b"), order=("arrays", "config", "more"), more=None):
    records = {
        "arrays": ArrayRecord({"w": array}),
        "config": ConfigRecord(dict.fromkeys(config, 1)),
        "more": ArrayRecord(more or {"x": ZEROS}),
    }
    return RecordDict({name: records[name] for name in order})


def zeros(**changes):
    fields = {name: getattr(ZEROS, name) for name in ("dtype", "shape", "stype", "data")}
    return Array(**fields | changes)


OTHERS = {
    "dtype": task(zeros(dtype="int64")),
    "shape": task(zeros(shape=(4,))),
    "trailing bytes": task(zeros(data=ZEROS.data + b"lr=0")),
    "header": task(Array(np.zeros((2, 2), order="F"))),
    "stype": task(more={"x": zeros(stype="other")}),
    "other values": task(more={"x": Array(np.ones((2, 2)))}),
    "_empty": task(more={"_empty": ZEROS, "x": ZEROS}),
    "order of keys": task(config=("b", "a")),
    "order of records": task(order=("more", "config", "arrays")),
}


@pytest.mark.parametrize("change", OTHERS)
def test_whatever_an_app_could_read_changes_the_hash(change):
    usual, again, other = (
        instructions_digest(each, Keys(), "train", "1") for each in (task(), task(), OTHERS[change])
    )
    assert usual == again != other


def test_only_flowers_own_placeholder_is_no_tensor():
    assert from_parameters(Parameters([], "")) == {}
    assert list(to_model(ArrayRecord({"_empty": ZEROS}))) == ["_empty"]


def train(files, grid, **options):
    strategy = pinned_strategy(files, "secret-share", FedAvg(fraction_evaluate=0), **options)
    strategy.start(grid, record(first_model()), 1)
    return strategy.reports[0]


def test_a_site_that_is_sent_one_more_array_declines_and_no_app_sees_a_ttl(tmp_path):
    def meddle(message):
        message.metadata.ttl = 5000.0 + message.metadata.dst_node_id
        if message.metadata.dst_node_id == 101 and "arrays" in message.content:
            other = record({"_empty": np.ones(2), **first_model()})
            message.content = RecordDict({**message.content, "arrays": other})

    def watch(message, context, call_next):
        seen.append(message.metadata.ttl)
        return call_next(message, context)

    files, seen = make_consortium(tmp_path, 4), []
    grid = grid_of(files, message_app([secure_mod, watch]))
    grid.loses = meddle
    assert train(files, grid).left_out == {101: "wrong-model"}
    assert seen[0] == seen[1]


def test_a_policy_or_a_node_config_forbids_compression(tmp_path):
    files = make_consortium(tmp_path, 5)
    files.edit_policy("site-0", compression=False)
    grid = grid_of(files, message_app())
    grid.contexts[101].node_config["secure-compression"] = True
    grid.contexts[102].node_config["secure-compression"] = False
    assert train(files, grid, keep=0.5).left_out == dict.fromkeys([101, 102], "no-compression")


def test_the_open_level_reads_the_node_config_too():
    context = LocalGrid(None, 1, lambda partition: {"secure-compression": False}).contexts[101]
    assert not read_rules(context, (), 2).site.compression
    context.node_config["secure-compression"] = "false"
    with pytest.raises(SettingError, match="true or false"):
        read_rules(context, (), 2)


def test_a_site_signs_the_bundle_that_its_worker_loaded(tmp_path):
    context = grid_of(make_consortium(tmp_path), None).contexts[101]
    token = RUNNING_BUNDLE.set(b"hash")
    try:
        assert read_rules(context, (), 2).site.pin.bundle == b"hash"
    finally:
        RUNNING_BUNDLE.reset(token)
