"""What leaves a site with a ledger, whatever its app does."""

import itertools
from collections import defaultdict
from contextlib import suppress

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common.serde import message_from_proto
from flwr.proto.message_pb2 import Message as Proto
from flwr.server import strategy as legacy_api
from flwr.serverapp.strategy import FedAvg

from flower_secure.clients import DPClient, secure_mod
from flower_secure.errors import Refusal, RoundError
from flower_secure.flower import envelope
from flower_secure.privacy.ledger import Ledger
from flower_secure.privacy.ledger_statement import read_statements
from flower_secure.protocol import wire
from flower_secure.protocol.messages import Declined, Identity
from flower_secure.protocol.secret_share import Halves, Seeds
from flower_secure.strategies import PatientNoise, SecretShareStrategy, legacy
from flower_secure.sums.messages import Contribution
from tests.consortium_files import make_consortium
from tests.grid import LocalGrid, message_app, record, run_legacy, tensors
from tests.pinned_grid import grid_of, pinned_strategy

MODEL = {"weight": np.full((1, 2), 0.5, "f4"), "bias": np.zeros(1, "f4")}
SIZE, NORM, RATE, LOSS_BOUND = 40, 1.0, 0.5, 4.0
MARKED = 1234


def table(site, marked=True):
    """Forty patients of two rows. Site 0 may also have one who stands out, with nine."""
    rng = np.random.default_rng(site)
    features, ids = rng.normal(size=(80, 2)), np.arange(80) // 2
    if site == 0 and marked:
        features, ids = np.vstack([features, np.full((9, 2), -300)]), np.append(ids, [MARKED] * 9)
    return features.astype("f4"), (np.arange(len(ids)) % 3 > 0).astype("f4"), ids


def client_of(context, marked=True, **settings):
    features, labels, ids = table(context.node_config["partition-id"], marked)
    settings = {
        "patients": ids,
        "held_out": (features, labels, ids),
        "epsilon": 1.0,
        "rounds": 1,
        "steps_per_round": 1,
        "sample_rate": 1.0,
        "clipping_norm": NORM,
        "learning_rate": RATE,
        "public_size": SIZE,
        **settings,
    }
    return DPClient(torch.nn.Linear(2, 1), features, labels, context=context, **settings)


def extra_metrics(reply, rows):
    reply["metrics"].update({"num-examples": len(rows), "least": float(rows.min())})


def forged_names(reply, rows):
    reply["metrics"].update({"dp-epsilon": float(len(rows)), "dp-steps": float(rows.sum())})


def names_from_rows(reply, rows):
    reply["metrics"][f"has-{len(rows)}"] = [1.0] * len(rows)
    reply[f"own-{len(rows)}"] = reply.pop("metrics")


def allowed_record(reply, rows):
    reply["note"] = ConfigRecord({"rows": len(rows)})


def changed_tensors(reply, rows):
    for name, tensor in tensors(reply.get("arrays", {})).items():
        reply["arrays"][name] = record({name: tensor + rows.mean()})[name]


def no_weight(reply, rows):
    for metrics in reply.metric_records.values():
        metrics["num-examples"] = int(rows.min() > -99)


def raises(reply, rows):
    if rows.min() < -99:
        raise ValueError(f"implausible: {rows.min()}")


def refuses(reply, rows):
    raise Refusal(f"rows-{len(rows)}", "an app's own code")


HABITS = [extra_metrics, forged_names, allowed_record, changed_tensors, no_weight]
LAST_HABITS = [names_from_rows, raises, refuses, lambda reply, rows: None]


def careless_app(habits=(), marked=True, before=lambda arrays, rows: arrays, **settings):
    app = ClientApp(mods=[secure_mod])

    def work(message, context):
        rows = table(context.node_config["partition-id"], marked)[0]
        client, reply = client_of(context, marked, **settings), RecordDict()
        arrays = before(message.content["arrays"].to_numpy_ndarrays(), rows)
        if message.metadata.message_type == "train":
            arrays, weight, metrics = client.fit(arrays, {})
            reply["arrays"] = record(dict(zip(MODEL, arrays, strict=True)))
        else:
            loss, weight, metrics = client.evaluate(arrays, {})
            metrics["loss"] = loss
        reply["metrics"] = MetricRecord({**metrics, "num-examples": weight})
        for habit in habits:
            habit(reply, rows)
        return Message(reply, reply_to=message)

    app.train()(work)
    app.evaluate()(work)
    return app


def sites(app, folder, **keys):
    folder.mkdir(exist_ok=True)
    own = {"dp-dataset": "ward", "dp-epsilon-cap": 2.0, "secure-allow": "note"}
    own |= {"dp-noise": "local, distributed", **keys}
    return LocalGrid(app, 3, lambda site: {"dp-ledger": str(folder / f"{site}.db"), **own})


class Watching(FedAvg):
    """Keeps all that is opened, and always evaluates the first model."""

    def __init__(self, **options):
        super().__init__(**options)
        self.opened = {}

    def configure_evaluate(self, number, arrays, config, grid):
        return super().configure_evaluate(number, record(MODEL), config, grid)

    def aggregate_train(self, number, replies):
        self.opened["train"] = dict(replies[0].content["metrics"])
        self.opened["model"] = np.hstack(
            [*map(np.ravel, tensors(replies[0].content["arrays"]).values())]
        )
        return super().aggregate_train(number, replies)

    def aggregate_evaluate(self, number, replies):
        self.opened["evaluate"] = dict(replies[0].content["metrics"])


def run(grid, mode="local", **options):
    noise = None
    if mode != "local":
        steps = {"sample_rate": 1.0, "clipping_norm": NORM, "learning_rate": RATE}
        noise = PatientNoise(mode=mode, epsilon=1.0, rounds=1, public_size=3 * SIZE, **steps)
    strategy = SecretShareStrategy(Watching(**options), noise=noise, check_strategy=False)
    with suppress(RoundError):
        strategy.start(grid, record(MODEL), 1)
    return strategy


def in_clear(grid):
    """All that the sites sent, less what is random: keys, masked words and hashes."""
    seen = defaultdict(list)
    for request, written in zip(grid.sent, grid.received, strict=True):
        reply = envelope.read_reply(message_from_proto(Proto.FromString(written)).content)
        asked = wire.digest_of(envelope.read_request(request.content).frame)
        kinds = Identity, Halves, Contribution, Seeds, Declined
        answer = wire.decode(reply.frame, *kinds, reply_to=asked)
        random = "key", "sealed", "share", "elements"
        fields = {name: value for name, value in answer if name not in random}
        site = request.metadata.dst_node_id
        seen[site].append((len(reply.frame), fields, reply.keys, dict(reply.shared)))
    return seen


def exact_figures(folder):
    (statement,) = read_statements(folder / "0.db")
    return {(each.kind, *each.names) for each in statement.exact}


@pytest.fixture
def fixed_noise(monkeypatch):
    def gaussian(count, stream=None):
        return np.random.default_rng(count).normal(size=count)

    monkeypatch.setattr("flower_secure.privacy.noise.gaussian", gaussian)


@pytest.mark.parametrize(("seed", "mode"), list(enumerate(["local", "distributed"] * 6)))
@pytest.mark.usefixtures("fixed_noise")
def test_neighbours_differ_only_by_what_was_charged(tmp_path, seed, mode):
    chosen = np.random.default_rng(seed).random(len(HABITS)) < 0.5
    habits = [*itertools.compress(HABITS, chosen), LAST_HABITS[seed // 2 % len(LAST_HABITS)]]
    if raises in habits and changed_tensors in habits:
        # One neighbour would have changed its tensors and the other not. The next test has that.
        habits.remove(changed_tensors)
    own = {"noise": mode, "evaluation_epsilon": 0.5}
    grids = [
        sites(careless_app(habits, marked, **own), tmp_path / str(marked))
        for marked in (True, False)
    ]
    one, other = (run(grid, mode).strategy.opened for grid in grids)
    assert in_clear(grids[0]) == in_clear(grids[1])
    assert one.keys() == other.keys()
    if "model" in one:
        assert (
            one["train"] == other["train"] == {"num-examples": 3 * SIZE if mode == "local" else 3}
        )
        moved = np.linalg.norm(one["model"] - other["model"]) * 3 * SIZE / RATE
        assert 0.5 * NORM < moved <= 1.02 * NORM
    else:
        assert (mode, changed_tensors in habits) == ("local", True)
    scores = one["evaluate"], other["evaluate"]
    assert scores[0].keys() == scores[1].keys() == {"loss", "num-examples"}
    assert scores[0]["num-examples"] - scores[1]["num-examples"] == 1
    lost, less = (each["loss"] * each["num-examples"] for each in scores)
    assert 0.5 * LOSS_BOUND < lost - less <= 1.02 * LOSS_BOUND


def nudged(arrays, rows):
    return [array + rows.mean() for array in arrays]


@pytest.mark.parametrize(
    ("mode", "app"),
    [
        ("local", {"habits": [changed_tensors]}),
        ("local", {"before": nudged}),
        ("distributed", {"before": nudged}),
    ],
    ids=["after fit", "before fit", "before a shared step"],
)
@pytest.mark.parametrize("rule", ["refuse", "allow", None])
def test_changed_tensors_are_refused_or_recorded(tmp_path, mode, app, rule):
    keys = {} if rule is None else {"dp-changed-update": rule}
    grid = sites(careless_app(noise=mode, **app), tmp_path, **keys)
    (report,) = run(grid, mode, fraction_evaluate=0).reports
    if rule != "allow":
        assert set(report.left_out.values()) == {"changed-update"}
        assert exact_figures(tmp_path) == {("refusal", "changed-update")}
    else:
        assert len(report.counted) == 3
        assert exact_figures(tmp_path) == {("changed-update",)}


def test_a_model_that_the_app_changed_is_not_evaluated_as_noised(tmp_path):
    strategy = run(sites(careless_app(before=nudged, loss_bound=1e3), tmp_path), fraction_train=0)
    assert set(strategy.reports[0].left_out.values()) == {"evaluation-failed"}


def test_a_failure_before_the_noise_says_no_more_than_that_and_is_recorded(tmp_path):
    strategy = run(sites(careless_app(before=refuses), tmp_path))
    assert {code for each in strategy.reports for code in each.left_out.values()} == {"site-error"}
    assert exact_figures(tmp_path) == {("refusal", "site-error")}


@pytest.mark.parametrize("mode", ["local", "distributed"])
@pytest.mark.parametrize("way", ["raises", "returns"])
def test_an_app_that_never_reaches_dp_client_for_some_rows_is_recorded(tmp_path, mode, way):
    app = ClientApp(mods=[secure_mod])

    @app.train()
    def train(message, context):
        rows = table(context.node_config["partition-id"])[0]
        if way == "raises":
            raises(None, rows)
        arrays = message.content["arrays"].to_numpy_ndarrays()
        if rows.min() > -99:
            arrays = client_of(context, noise=mode).fit(arrays, {})[0]
        reply = {"arrays": record(dict(zip(MODEL, arrays, strict=True)))}
        reply["metrics"] = MetricRecord({"num-examples": SIZE})
        return Message(RecordDict(reply), reply_to=message)

    (report,) = run(sites(app, tmp_path), mode, fraction_evaluate=0).reports
    (code,) = report.faults.values()
    assert exact_figures(tmp_path) == {("refusal", code)}


def test_exact_evaluation_is_recorded(tmp_path):
    keys = {"dp-evaluate": "exact"}
    strategy = run(sites(careless_app([extra_metrics, allowed_record]), tmp_path, **keys))
    assert strategy.strategy.opened["evaluate"]["num-examples"] == 3 * 80 + 9
    assert exact_figures(tmp_path) == {("evaluation", "least", "loss"), ("clear", "note")}


@pytest.mark.parametrize(
    ("app", "rule", "code"),
    [
        (careless_app(), "refuse", "not-allowed"),
        (message_app(), "noised", "noise-required"),
        (careless_app(held_out=table(0)[:2]), "noised", "no-patient-ids"),
    ],
)
def test_no_exact_evaluation_leaves_a_site_that_forbids_it(tmp_path, app, rule, code):
    strategy = run(sites(app, tmp_path, **{"dp-evaluate": rule}), fraction_train=0)
    assert set(strategy.reports[0].left_out.values()) == {code}


def test_noised_evaluation_has_its_noise_and_ends_with_its_budget(tmp_path):
    grid = sites(careless_app(rounds=20, evaluation_epsilon=2.0), tmp_path)
    strategy = SecretShareStrategy(FedAvg(fraction_train=0, evaluate_metrics_aggr_fn=weight))
    counts = strategy.start(grid, record(MODEL), 21).evaluate_metrics_clientapp
    events = Ledger(tmp_path / "0.db", "ward", 2.0).events(purpose="evaluate")
    assert len(counts) == len(events) == 20
    assert 1.99 < read_statements(tmp_path / "0.db")[0].epsilon <= 2
    spread = np.std([each["n"] for each in counts.values()])
    assert 0.3 < spread / (events[0].noise_multiplier * 6**0.5) < 2


def weight(replies, key):
    return MetricRecord({"n": sum(reply["metrics"][key] for reply in replies)})


@pytest.mark.parametrize("mode", ["local", "distributed"])
@pytest.mark.parametrize("own", [None, 0.5])
def test_evaluation_fits_the_apps_epsilon_and_leaves_training_its_budget(tmp_path, mode, own):
    steps = {"sample_rate": 1.0, "clipping_norm": NORM, "public_size": SIZE}
    noise = None if mode == "local" else PatientNoise(mode=mode, epsilon=1.0, rounds=3, **steps)
    app = careless_app(rounds=3, noise=mode, evaluation_epsilon=own)
    strategy = SecretShareStrategy(noise=noise)
    strategy.start(sites(app, tmp_path, **{"dp-epsilon-cap": 1.0}), record(MODEL), 3)
    assert [len(report.counted) for report in strategy.reports] == [3, 0 if own else 3] * 3
    assert 0.99 < read_statements(tmp_path / "0.db")[0].epsilon <= 1


def test_a_site_that_accepts_only_distributed_noise_still_evaluates(tmp_path):
    grid = sites(careless_app(noise="distributed"), tmp_path, **{"dp-noise": "distributed"})
    assert [len(report.counted) for report in run(grid, "distributed").reports] == [3, 3]


@pytest.mark.parametrize("mode", ["local", "distributed"])
@pytest.mark.parametrize("has_ledger", [True, False])
def test_an_app_may_evaluate_before_and_after_it_trains(tmp_path, mode, has_ledger):
    class Validating(NumPyClient):
        def __init__(self, context):
            self.client = client_of(context, noise=mode, rounds=2)

        def fit(self, parameters, config):
            self.client.evaluate(parameters, config)
            result = self.client.fit(parameters, config)
            self.client.evaluate(result[0], config)
            return result

    app = ClientApp(client_fn=lambda context: Validating(context).to_client(), mods=[secure_mod])
    grid = sites(app, tmp_path) if has_ledger else LocalGrid(app, 3)
    opened = run(grid, mode, fraction_evaluate=0).strategy.opened
    assert opened["train"] == {"num-examples": 3 * SIZE if mode == "local" else 3}


def test_a_legacy_server_gets_the_noised_loss(tmp_path):
    losses = []

    class Keeping(legacy_api.FedAvg):
        def aggregate_evaluate(self, number, results, failures):
            losses.append(results[0][1].loss)
            return super().aggregate_evaluate(number, results, failures)

    app = ClientApp(client_fn=lambda context: client_of(context).to_client(), mods=[secure_mod])
    first = legacy.to_parameters(MODEL)
    strategy = legacy.SecretShareStrategy(Keeping(initial_parameters=first))
    run_legacy(strategy, sites(app, tmp_path))
    assert (
        len(losses) == len(Ledger(tmp_path / "0.db", "ward", 2.0).events(purpose="evaluate")) == 1
    )


def test_a_query_does_not_pass_on_the_name_of_a_metric(tmp_path):
    app = ClientApp(mods=[secure_mod])

    @app.query()
    def status(message, context):
        metrics = MetricRecord({"num-examples": 1, "dp-epsilon": 1.0, "cases": 17})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    with pytest.raises(RoundError, match="3 × noise-required"):
        SecretShareStrategy().query(sites(app, tmp_path), ConfigRecord())


def test_a_message_that_is_allowed_in_clear_is_recorded(tmp_path):
    app = ClientApp(mods=[secure_mod])
    app.query("status")(lambda message, context: Message(RecordDict(), reply_to=message))
    grid = sites(app, tmp_path, **{"secure-allow": "query.status"})
    assert not grid.deliver(Message(RecordDict(), 101, "query.status")).has_error()
    assert exact_figures(tmp_path) == {("clear", "query.status")}


@pytest.mark.parametrize(
    ("mode", "keys", "code"),
    [
        ("distributed", {"dp-noise": "local"}, "unsafe-noise"),
        ("local", {"dp-noise": "distributed"}, "unsafe-noise"),
        ("local", {"dp-unit": "site"}, "ledger-unit"),
        ("distributed", {"dp-unit": "site"}, "ledger-unit"),
    ],
)
def test_the_site_chooses_its_noise_and_its_unit(tmp_path, mode, keys, code):
    strategy = run(sites(careless_app(noise=mode), tmp_path, **keys), mode, fraction_evaluate=0)
    assert set(strategy.reports[0].left_out.values()) == {code}
    assert read_statements(tmp_path / "0.db")[0].epsilon == 0
    # A unit that was set by mistake can be mended, since nothing was spent in it.
    strategy = run(sites(careless_app(noise=mode), tmp_path), mode, fraction_evaluate=0)
    assert len(strategy.reports[0].counted) == 3


@pytest.mark.parametrize("mode", ["local", "distributed"])
@pytest.mark.parametrize("has_ids", [True, False])
def test_the_ledger_knows_which_spends_had_no_patient_ids(tmp_path, mode, has_ids):
    app = careless_app(noise=mode, **({} if has_ids else {"patients": None}))
    run(sites(app, tmp_path, **{"dp-one-row-per-patient": True}), mode, fraction_evaluate=0)
    (statement,) = read_statements(tmp_path / "0.db")
    assert [spend.has_ids for each in statement.runs for spend in each.spends] == [has_ids]


def test_a_context_of_the_apps_own_does_not_pass_the_ledger_by(tmp_path):
    def client_fn(context):
        own = Context(context.run_id, 1, {"partition-id": 0}, RecordDict(), {})
        return client_of(own, held_out=None).to_client()

    run(sites(ClientApp(client_fn=client_fn, mods=[secure_mod]), tmp_path), fraction_evaluate=0)
    assert 0.99 < read_statements(tmp_path / "0.db")[0].epsilon <= 1


def test_a_policy_has_the_same_keys(tmp_path):
    dp = {"ledger": "ledger.db", "dataset": "ward", "epsilon-cap": 2.0}
    dp |= {"evaluate": "refuse"}
    files = make_consortium(tmp_path, dp=dp)
    strategy = pinned_strategy(files, "secret-share")
    with pytest.raises(RoundError, match="3 × changed-update"):
        strategy.start(grid_of(files, careless_app([changed_tensors])), record(MODEL), 1)
    assert set(strategy.reports[1].left_out.values()) == {"not-allowed"}


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"dp-evaluate": "noisy"}, "one of noised, exact, refuse"),
        ({"dp-noise": "none"}, "one or more of local"),
        ({"dp_evaluate": "refuse"}, "spelt 'dp-evaluate'"),
    ],
)
def test_a_rule_that_cannot_be_read_stops_the_site(tmp_path, caplog, keys, advice):
    assert run(sites(careless_app(), tmp_path, **keys)).reports[0].counted == ()
    assert advice in caplog.text


@pytest.mark.parametrize(
    ("keys", "counted"),
    [({"dp-noise": "local"}, 0), ({"dp-evaluate": "refuse"}, 0), ({"dp-evaluate": "exact"}, 3)],
)
def test_without_a_ledger_no_rule_passes_that_nothing_would_enforce(keys, counted):
    assert len(run(LocalGrid(careless_app(), 3, lambda site: keys)).reports[0].counted) == counted
