"""Expiry and padding, on a clock that only the tests move."""

import json
import time
from types import SimpleNamespace

import pytest
from flwr.app import Message, RecordDict
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server import strategy as legacy_api
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from flower_secure.clients import clock
from flower_secure.clients.mod_rules import read_rules
from flower_secure.errors import SettingError
from flower_secure.strategies import SecretShareStrategy, SiteNoise, legacy
from flower_secure.sums.rules import SiteRules
from tests.consortium_files import make_consortium
from tests.grid import (
    LocalGrid,
    first_model,
    first_parameters,
    message_app,
    numpy_app,
    record,
    run_legacy,
)

NOISE = SiteNoise(mode="local", epsilon=1, rounds=2, clipping_norm=1)


class Clock:
    ahead = elapsed = 0.0

    def time(self):
        return time.time() + self.ahead

    def monotonic(self):
        return self.elapsed

    def sleep(self, seconds):
        self.elapsed += seconds


@pytest.fixture
def now(monkeypatch):
    monkeypatch.setattr(clock, "time", own := Clock())
    return own


def train(grid, rounds=1, **options):
    strategy = SecretShareStrategy(FedAvg(fraction_evaluate=0), **options)
    strategy.start(grid, record(first_model()), rounds)
    return strategy.reports


def watch(grid, now):
    """Collect each request, its reply and how long that took."""
    seen, deliver = [], grid.deliver

    def watched(request):
        started, reply = now.elapsed, deliver(request)
        seen.append(SimpleNamespace(request=request, reply=reply, took=now.elapsed - started))
        return reply

    grid.deliver = watched
    return seen


def test_requests_live_as_long_as_the_wait():
    grid = LocalGrid(message_app(), 2)
    train(grid, timeout=600)
    assert {message.metadata.ttl for message in grid.sent} == {600}


@pytest.mark.parametrize(
    ("timeout", "round_timeout", "lives"),
    [(600, None, {600}), (90_000, None, {90_000}), (600, 300, {300, 600}), (600, 900, {600})],
)
def test_so_do_those_that_a_legacy_server_makes(timeout, round_timeout, lives):
    def server_app(strategy, rounds):
        parts = ServerAppComponents(strategy=strategy, config=ServerConfig(rounds, round_timeout))
        return ServerApp(server_fn=lambda context: parts)

    inner, grid = (
        legacy_api.FedAvg(initial_parameters=first_parameters()),
        LocalGrid(numpy_app(), 2),
    )
    run_legacy(legacy.SecretShareStrategy(inner, timeout=timeout), grid, 2, server_app)
    assert {message.metadata.ttl for message in grid.sent} == lives


@pytest.mark.parametrize("ahead", [0, 7200])
def test_an_expired_request_costs_no_work_and_no_budget(ahead, now, tmp_path):
    def config(site):
        keys = {"dp-dataset": "a", "dp-epsilon-cap": 1.0, "dp-unit": "site"}
        return {"dp-ledger": str(tmp_path / f"{site}.db"), **keys}

    def delay(message):
        is_late = message.metadata.dst_node_id == 101 and message.content.array_records
        now.ahead = ahead + (900 if is_late else 0)

    worked = set()
    grid = LocalGrid(message_app(amend=lambda content, site: worked.add(site)), 4, config)
    grid.loses = delay
    reports = train(grid, 2, noise=NOISE, timeout=600)
    assert [report.left_out for report in reports] == [{101: "expired"}] * 2
    assert worked == {1, 2, 3}
    assert [len(SiteRules.from_node_config(config(site)).ledger.events()) for site in range(3)] == [
        0,
        2,
        2,
    ]


@pytest.mark.parametrize("ahead", [-7200, 7200])
def test_a_clock_that_is_off_stops_no_run_and_shows_in_no_reply(ahead, now):
    now.ahead = ahead
    seen = watch(grid := LocalGrid(message_app(), 2), now)
    assert [report.counted for report in train(grid, 2, timeout=600)] == [(101, 102)] * 2
    for each in seen:
        request, reply = each.request.metadata, each.reply.metadata
        assert (reply.created_at, reply.ttl) == (request.created_at, request.ttl)


def test_work_and_refusals_take_the_period_or_a_doubling_of_it(now, caplog):
    def work(content, site):
        now.sleep([1, 29, 61, 7][site])
        if site == 3:
            raise ValueError

    grid = LocalGrid(message_app(amend=work), 4, lambda site: {"secure-reply-seconds": 30})
    seen = watch(grid, now)
    (report,) = train(grid)
    assert report.left_out == {104: "site-error"}
    assert [each.took for each in seen if each.request.content.array_records][:4] == [
        30,
        30,
        120,
        30,
    ]
    assert {each.took for each in seen if not each.request.content.array_records} == {0}
    assert report.seconds["train"] == report.seconds["protect"] == 0
    assert caplog.text.count("overran") == 1


@pytest.mark.parametrize("fails", [False, True])
def test_a_message_in_clear_is_padded_before_its_line_is_written(fails, now, tmp_path):
    app, log, was_logged = message_app(), tmp_path / "audit.jsonl", []

    @app.query()
    def status(message, context):
        now.elapsed += 3
        return 1 / 0 if fails else Message(RecordDict(), reply_to=message)

    now.sleep = lambda seconds: was_logged.append((seconds, log.exists()))
    config = {"secure-reply-seconds": 30, "secure-allow": "query", "secure-audit-log": str(log)}
    reply = LocalGrid(app, 1, lambda site: config).deliver(Message(RecordDict(), 101, "query"))
    assert (reply.has_error(), was_logged) == (fails, [(27, False)])
    assert json.loads(log.read_text())["event"] == ("refusal" if fails else "answer")


@pytest.mark.parametrize("seconds", [-1, "30", True, float("nan"), 1e9])
def test_a_wrong_period_is_refused(seconds):
    context = LocalGrid(None, 1, lambda site: {"secure-reply-seconds": seconds}).contexts[101]
    with pytest.raises(SettingError, match="secure-reply-seconds"):
        read_rules(context, (), 2)


def test_the_node_config_can_only_lengthen_a_policys_period(tmp_path):
    policy = str(make_consortium(tmp_path, reply_seconds=30).policy("site-0"))
    configs = [{"secure-policy": policy, "secure-reply-seconds": own} for own in (5, 45)]
    contexts = LocalGrid(None, 2, configs.__getitem__).contexts.values()
    assert [read_rules(context, (), 2).site.reply_seconds for context in contexts] == [30, 45]
