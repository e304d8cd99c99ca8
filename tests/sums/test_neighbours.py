"""Tables that differ by one odd patient, through the release function. The rows are generated.

For every kind of noised figure, the totals differ by at most the bound, the replies' lengths and
the refusals not at all, and a request that is refused reads no row.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
import torch
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from flower_secure.clients import DPClient, secure_mod
from flower_secure.errors import RoundError
from flower_secure.strategies import PatientNoise, SecretShareStrategy
from flower_secure.sums.bounded.inquiry import Execution
from flower_secure.sums.release import Sums
from tests.analyses.test_independence import CASES, EPSILON, OFTEN_SEEN, Run
from tests.engine import Federation
from tests.grid import LocalGrid, record

MODEL = {"weight": np.full((1, 2), 0.5, "f4"), "bias": np.zeros(1, "f4")}
ODD_ROWS = [np.full((1, 2), -300), np.full((50, 2), 1e30), np.full((3, 2), 2.0)]


@dataclass
class Seen:
    """Each request's replies and count of rows read, and every total in units of its bound."""

    replies: list = field(default_factory=list)
    read: list = field(default_factory=list)
    totals: list = field(default_factory=list)
    is_adding: bool = False

    def note(self, report, read):
        self.replies.append((dict(report.bytes_up), dict(report.faults)))
        self.read.append(read)


@pytest.fixture
def watch(monkeypatch):
    add = Sums.add

    def begin():
        def spy(sums, units, clipped_total, bound):
            def noting(chosen):
                seen.is_adding = True
                seen.totals.append((total := clipped_total(chosen)) / bound)
                seen.is_adding = False
                return total

            return add(sums, units, noting, bound)

        monkeypatch.setattr(Sums, "add", spy)
        seen = Seen()
        return seen

    return begin


def assert_alike(one, other, answered, most_read):
    assert one.replies == other.replies
    assert [bool(faults) for _, faults in one.replies] == [not each for each in answered]
    for first, second, is_answered in zip(one.read, other.read, answered, strict=True):
        assert 0 < second <= first <= second + most_read if is_answered else first == second == 0
    moves = [np.linalg.norm(a - b) for a, b in zip(one.totals, other.totals, strict=True)]
    assert 0 < max(moves) <= 1 + 1e-6


@pytest.mark.parametrize("odd", ODD_ROWS, ids=["extreme", "many huge rows", "ordinary"])
@pytest.mark.parametrize("kind", ["local", "distributed", "evaluation", "metrics"])
def test_training_and_evaluation(watch, tmp_path, kind, odd):
    """The client plans one round, and the coordinator asks for two."""

    def observe(extra):
        seen, read = watch(), []

        def loss(outputs, labels):
            # The rows that the client makes up to check a model have labels under 2.
            read.append(len(labels) * seen.is_adding if kind == "metrics" else (labels >= 2).sum())
            return (outputs - labels).abs()

        def steep(outputs, labels):
            return (outputs / 2).clamp(max=1.5).abs()

        def client_fn(context):
            features = np.random.default_rng(context.node_id).normal(size=(30, 2))
            features = np.vstack([features, extra if context.node_id == 101 else extra[:0]])
            rows = features, np.full(len(features), 2.0)
            ids = np.minimum(np.arange(len(features)) // 2, 15)
            settings = {"epsilon": 1.0, "rounds": 1, "steps_per_round": 1, "public_size": 15}
            settings |= {"noise": "local" if noise is None else kind, "sample_rate": 1.0}
            settings |= {"patients": ids, "held_out": (*rows, ids), "loss": loss}
            if kind == "metrics":
                settings |= {"metrics": ["accuracy", "dice", "auc", steep]}
                settings |= {"held_out": (features, ids % 2, ids)}
            return DPClient(torch.nn.Linear(2, 1), *rows, context=context, **settings).to_client()

        def keys(site):
            ledger = tmp_path / f"{len(extra)}-{site}.db"
            own = {"dp-dataset": "ward", "dp-epsilon-cap": 9.0, "dp-noise": "local, distributed"}
            return {"dp-ledger": str(ledger), **own}

        def after_round(number, arrays):
            if number:
                seen.note(strategy.reports[-1], int(sum(read)))
            read.clear()

        noise = None
        if kind == "distributed":
            noise = PatientNoise(mode=kind, epsilon=1.0, rounds=1, sample_rate=1.0)
        unused = "fraction_evaluate" if kind in ("local", "distributed") else "fraction_train"
        strategy = SecretShareStrategy(FedAvg(**{unused: 0}), noise=noise)
        grid = LocalGrid(ClientApp(client_fn=client_fn, mods=[secure_mod]), 3, keys)
        strategy.start(grid, record(MODEL), 2, evaluate_fn=after_round)
        return seen

    one, other = observe(odd), observe(odd[:0])
    # The sites answer in any order, and only the first site's total differs.
    one.totals, other.totals = [sum(one.totals)], [sum(other.totals)]
    assert_alike(one, other, [True, False], most_read=32)


@pytest.mark.parametrize(("kind", "at"), CASES)
def test_every_analysis(watch, tmp_path, kind, at):
    """The coordinator sends a step's asks twice in one sum, then all asks, then the last again."""
    run = Run(tmp_path, kind, at, True, EPSILON)

    def observe(frame):
        seen, read, table = watch(), [], run.read(frame)
        site, federation = run.study.respondent(table), Federation("secret-share")
        watched = replace(site, part=lambda ask: read.append(len(table)) or site.part(ask))
        for asks in (run.asks[:1] * 2, run.asks, run.asks[-1:]):
            with suppress(RoundError):
                federation.add_up([watched] * 2, run.study, Execution(number=1), asks)
            seen.note(federation.report, sum(read))
            read.clear()
        return seen

    odd = run.table.patients == run.table.patients[OFTEN_SEEN]
    one, other = observe(run.frame), observe(run.frame[~odd])
    assert_alike(one, other, [False, True, False], most_read=2 * len(run.asks) * odd.sum())
