"""Sites that are silent or slow, on a grid that is polled and a clock that the test keeps."""

import itertools
import time
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg

from flower_secure.flower import runtime
from flower_secure.strategies import PaillierStrategy, SecretShareStrategy, courier
from tests.grid import (
    LocalGrid,
    assert_close,
    exact_mean,
    first_model,
    message_app,
    record,
)

TIMEOUT, NEVER = 100, float("inf")
both = pytest.mark.parametrize("kind", [SecretShareStrategy, PaillierStrategy])


class PolledGrid(LocalGrid):
    """`delay` gives the seconds after which a message is answered."""

    def __init__(self, monkeypatch, delay):
        super().__init__(message_app())
        self.now, self.pulls, self._delay, self._due, self._ids = (
            0.0,
            0,
            delay,
            {},
            itertools.count(),
        )
        clock = SimpleNamespace(monotonic=lambda: self.now, sleep=self._sleep, time=time.time)
        for module in (courier, runtime):
            monkeypatch.setattr(module, "time", clock)

    def _sleep(self, seconds):
        self.now += max(seconds, 1e-6)

    def send_and_receive(self, messages, *, timeout=None):
        assert not messages, "Flower's own way of waiting sleeps for seconds"
        return []

    def push_messages(self, messages):
        for message in messages:
            vars(message.metadata)["_message_id"] = name = str(next(self._ids))
            self._due[name] = self.now + self._delay(message), message
            yield name

    def pull_messages(self, names):
        self.pulls += 1
        ready = [name for name in names if self._due.get(name, (NEVER,))[0] <= self.now]
        return [self.deliver(self._due.pop(name)[1]) for name in ready]


def run(kind, grid, rounds, model=None):
    strategy = kind(FedAvg(fraction_evaluate=0), timeout=TIMEOUT)
    result = strategy.start(grid, record(model or first_model()), rounds)
    return result.arrays, strategy.reports


def of_last(message):
    return message.metadata.dst_node_id == 105


@both
@pytest.mark.parametrize("since", [1, 2])
def test_a_silent_site_costs_the_timeout_once_and_is_taken_back(kind, since, monkeypatch):
    def delay(message):
        return NEVER if of_last(message) and since <= int(message.metadata.group_id) < 5 else 0

    _, reports = run(kind, grid := PolledGrid(monkeypatch, delay), 6)
    assert TIMEOUT <= grid.now < 1.2 * TIMEOUT
    assert [105 in report.counted for report in reports] == [since > 1, *[False] * 3, True, True]
    assert grid.pulls < 2.5 * TIMEOUT


@both
def test_a_slow_update_is_waited_for_and_slow_help_with_the_opening_is_not(kind, monkeypatch):
    has_trained = []

    def delay(message):
        has_trained.extend([True] * ("arrays" in message.content))
        return 0.8 * TIMEOUT if of_last(message) and has_trained else 0

    strategy = kind(FedAvg(fraction_evaluate=0), timeout=TIMEOUT)
    grid = PolledGrid(monkeypatch, delay)
    model = strategy.start(grid, record(first_model()), 1).arrays
    (report,) = strategy.reports
    assert_close(model, exact_mean(range(5)))
    assert (len(report.counted), dict(report.left_out)) == (5, {})
    asked_to_work = sum(of_last(m) and "arrays" in m.content for m in grid.sent)
    assert grid.now < (asked_to_work * 0.8 + 0.1) * TIMEOUT


def test_many_small_tensors_each_keep_the_precision_and_share_their_counts():
    rng = np.random.default_rng(0)
    model = {str(at): (10.0 ** (at % 3 - 1) * rng.normal(size=3)).astype("f4") for at in range(600)}
    ours, _ = run(SecretShareStrategy, LocalGrid(message_app()), 1, model)
    assert_close(ours, exact_mean(range(5), model))
    _, reports = run(SecretShareStrategy, LocalGrid(message_app()), 2, model)
    assert max(reports[-1].bytes_up.values()) < 4 * reports[-1].model_bytes
