import shutil
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from flwr.clientapp import ClientApp
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from torch import nn

from flower_secure.clients import DPClient, PersonalHead, secure_mod, shared_part
from flower_secure.errors import FileError, Refusal, SettingError
from flower_secure.privacy.accounting import GaussianEvent, spent_epsilon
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
    settings |= {"held_out": (FEATURES, labels), "evaluation_epsilon": "exact"}
    return DPClient(network(), FEATURES, labels, context=context, **settings)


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
    with pytest.raises(FileError, match="cannot be read as a safetensors file"):
        client(context).fit(shared, {})


@pytest.mark.parametrize(
    ("name", "cause"), [("file/head", "Not a directory"), ("ledger.db", "is also an input")]
)
def test_nothing_is_spent_on_a_head_that_cannot_be_kept(new_context, tmp_path, name, cause):
    (tmp_path / "file").touch()
    ledger = tmp_path / "ledger.db"
    config = {"dp-ledger": str(ledger), "dp-epsilon-cap": 100.0, "dp-dataset": "ward"}
    config["dp-one-row-per-patient"] = True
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


def reported(context, **settings):
    site = client(context, **{"rounds": 1, **settings})
    return site.fit(site.get_parameters({}), {})[2]


@pytest.mark.parametrize("place", ["file", "state"])
def test_a_kept_head_brings_its_spend_into_later_runs(new_context, tmp_path, caplog, place):
    context = new_context({"personal-head": str(tmp_path / "head")} if place == "file" else {})
    first = [reported(context, rounds=2) for _ in range(2)][-1]
    assert 7.9 < first["dp-epsilon"] <= 8
    assert "earlier runs" not in caplog.text
    # A file outlasts a restart, after which even the same run begins its budget again.
    later = new_context(context.node_config, run_id=1 if place == "file" else 2)
    if place == "state":
        later.state = recorddict_from_proto(recorddict_to_proto(context.state))
    second = reported(later, epsilon=0.1)
    events = [GaussianEvent(m["dp-noise-multiplier"], 0.2, m["dp-steps"]) for m in (first, second)]
    assert second["dp-epsilon"] == spent_epsilon(events, 1e-5) > 7.9
    assert "earlier runs" in caplog.text


def test_a_head_that_is_lost_in_mid_run_does_not_lower_epsilon(new_context, site):
    site["dp-evaluate"] = "exact"
    reported(new_context(site), epsilon=2, rounds=2)
    assert 1.98 < reported(new_context(site), epsilon=2, rounds=2)["dp-epsilon"] <= 2


@pytest.mark.parametrize("cause", ["format 1", "another unit"])
def test_a_head_of_unknown_spend_trains_but_claims_no_guarantee(new_context, tmp_path, cause):
    config = {"personal-head": str(path := tmp_path / "head.safetensors")}
    reported(new_context(config), patients=np.arange(400) if cause == "another unit" else None)
    if cause == "format 1":
        own = safetensors.numpy.load_file(path)
        safetensors.numpy.save_file(own, path, {"format": "1", "private": "True"})

    def client_fn(context):
        return client(context).to_client()

    apps = ClientApp(client_fn, mods=[secure_mod])
    grid = LocalGrid(apps, 2, lambda partition: {} if partition else config)
    start = record(shared_part(network().state_dict(), ["head"]))
    metrics = SecretShareStrategy().start(grid, start, 2).train_metrics_clientapp
    assert [metrics[number]["dp-epsilon"] for number in (1, 2)] == [1e9, 1e9]


def test_a_damaged_record_of_spend_is_refused_at_no_cost(new_context, tmp_path):
    context = new_context({"personal-head": str(path := tmp_path / "head.safetensors")})
    reported(new_context(context.node_config))
    path.write_bytes(path.read_bytes().replace(b'steps\\":5', b'steps\\":x'))
    with pytest.raises(FileError, match="record of its spend is damaged"):
        reported(context)
    assert not any(context.state.values())


def test_the_sample_of_format_2_opens(new_context, tmp_path):
    sample = Path(__file__).parents[2] / "formats" / "2" / "head.safetensors"
    context = new_context({"personal-head": shutil.copy(sample, tmp_path)})
    assert reported(context, epsilon=0.1)["dp-epsilon"] == pytest.approx(8, abs=0.05)
