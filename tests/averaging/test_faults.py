"""Seeded schedules of lost, late, repeated, cut and corrupted messages."""

import logging
import random
from collections import Counter, defaultdict

import pytest

from flower_secure.errors import RoundError
from flower_secure.sums.site import Result
from tests.engine import Federation, assert_mean, random_round

FAULTS = ["drop", "delay", "repeat", "truncate", "corrupt"]
NAMED = {"too-few-sites", "too-few-holders", "no-dealer"}


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.ERROR, "flwr.secure")


class Network:
    """Harms each message of the faulty sites, either way, with some chance."""

    def __init__(self, rng, faulty, chance):
        self.rng, self.faulty, self.chance = rng, faulty, chance
        self.late = defaultdict(list)
        self.seen = Counter()

    def __call__(self, site, frame, deliver):
        replies = [deliver(request) for request in self.harm(site, "down", [frame])]
        return self.harm(site, "up", replies)

    def harm(self, site, way, frames):
        overdue, self.late[site, way] = self.late[site, way], []
        arriving = []
        for frame in frames:
            hit = site in self.faulty and self.rng.random() < self.chance
            fault = self.rng.choice(FAULTS) if hit else None
            self.seen[way, fault] += 1
            at = self.rng.randrange(len(frame))
            flipped = bytes([frame[at] ^ 1 << self.rng.randrange(8)])
            self.late[site, way] += [frame] * (fault == "delay")
            arriving += {
                None: [frame],
                "repeat": [frame, frame],
                "truncate": [frame[:at]],
                "corrupt": [frame[:at] + flipped + frame[at + 1 :]],
            }.get(fault, [])
        return arriving + overdue if self.rng.random() < 0.5 else overdue + arriving


def play(protocol, seed, seen):
    """Run one schedule. In every other one, a third of the sites at most are faulty."""
    rng = random.Random(seed)
    sites, mild = rng.randint(4, 7 if protocol == "secret-share" else 5), seed % 2
    faulty = rng.sample(range(1, sites + 1), sites // 3 if mild else sites)
    federation = Federation(protocol)
    federation.carry = network = Network(rng, faulty, 0.5 if mild else 0.08)
    model = {"bias": random_round(seed)[0]["bias"]}
    # The last round outgrows its range, so that a second attempt is harmed too.
    for change in (0.1, 0.1, 1000):
        drawn = random_round(seed, sites, 1, change)[1]
        results = [Result(r.weight, {"bias": r.tensors["bias"]}, r.metrics) for r in drawn]
        try:
            mean = federation.average(model, results)
        except RoundError as error:
            seen["lost", error.code, mild] += 1
            continue
        counted = [results[site - 1] for site in federation.report.counted]
        assert len(counted) > sites / 2
        assert_mean(mean, counted)
        seen["opened"] += 1
        model = mean.tensors
    assert max(federation.trainings.values(), default=0) <= 3
    seen.update(network.seen)


@pytest.mark.parametrize(
    ("protocol", "schedules"),
    [
        ("secret-share", 30),
        pytest.param("secret-share", 1000, marks=pytest.mark.slow),
        pytest.param("packed", 40, marks=pytest.mark.slow),
    ],
)
def test_every_round_is_exact_or_a_named_error(protocol, schedules):
    seen = Counter()
    for seed in range(schedules):
        play(protocol, seed, seen)
    losses = {key[1:] for key in seen if key[0] == "lost"}
    assert losses, "the harsh schedules should cost some rounds"
    assert losses <= {(code, 0) for code in NAMED}
    assert seen["opened"] > 2 * schedules
    assert all(seen[way, fault] for way in ("up", "down") for fault in FAULTS)
