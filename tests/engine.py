"""The real coordinator and real sites, joined in memory with no Flower."""

from collections import defaultdict
from fractions import Fraction

import numpy as np

from flower_secure.averaging.layout import AveragingOptions
from flower_secure.protocol import wire
from flower_secure.protocol.messages import Declined
from flower_secure.protocol.paillier import PaillierCoordinator
from flower_secure.protocol.secret_share import SecretShareCoordinator
from flower_secure.protocol.sizing import Risks
from flower_secure.simulations.overhead.engine import InMemory
from flower_secure.sums import handoff
from flower_secure.sums.gate import Gate
from flower_secure.sums.rules import SiteRules
from flower_secure.sums.site import Result, Task, read_request
from tests.stored_keys import SHORT_KEY_BITS

PROTOCOLS = ["secret-share", "packed"]


def make_protocol(name, threshold=None, risks=None, key_bits=SHORT_KEY_BITS):
    if not isinstance(name, str):
        return name
    if name == "secret-share":
        return SecretShareCoordinator(risks or Risks())
    return PaillierCoordinator(threshold, key_bits, name, risks or Risks())


def refusal_code(request_frame, reply):
    return wire.decode(reply, Declined, reply_to=wire.digest_of(request_frame)).code


class Federation(InMemory):
    """`carry(site, frame, deliver)` stands for the network, and returns the replies that arrive."""

    def __init__(self, protocol, threshold=None, risks=None, **settings):
        super().__init__(make_protocol(protocol, threshold, risks), AveragingOptions(**settings))
        self.trainings = defaultdict(int)
        self.log = []
        self.carry = lambda site, frame, deliver: [deliver(frame)]

    def work(self, site):
        self.trainings[site] += 1
        return super().work(site)

    def deliver(self, site, frame):
        reply = super().deliver(site, frame)
        self.log.append((site, frame, reply))
        return reply

    def transmit(self, site, frame):
        return self.carry(site, frame, lambda sent: self.deliver(site, sent))

    def lose(self, sites, *request_types):
        """From now on these sites get no request of these types, or of any."""

        def carry(site, frame, deliver):
            lost = site in sites and isinstance(read_request(frame), request_types or object)
            return [] if lost else [deliver(frame)]

        self.carry = carry

    def requests(self, kind):
        """List (site, request, its frame, the reply's frame) for each request of a type."""
        read = [(site, read_request(frame), frame, reply) for site, frame, reply in self.log]
        return [entry for entry in read if isinstance(entry[1], kind)]


def random_round(seed, sites=5, size=40, change=0.1):
    rng = np.random.default_rng(seed)
    model = {"weight": rng.normal(size=(size, 2)), "bias": rng.normal(size=3)}
    results = [
        Result(
            int(rng.integers(50, 900)),
            {name: start + change * rng.normal(size=start.shape) for name, start in model.items()},
            {"loss": float(rng.random())},
        )
        for _ in range(sites)
    ]
    return model, results


def exact_mean(results, name):
    total = sum(Fraction(result.weight) for result in results)
    shares = [np.longdouble(float(Fraction(result.weight) / total)) for result in results]
    return sum(
        share * result.tensors[name].astype(np.longdouble)
        for share, result in zip(shares, results, strict=True)
    )


def assert_mean(mean, results, tolerance=1e-6):
    """Hold the mean to a share of its own largest magnitude, beyond its type's own rounding."""
    assert mean.weight == sum(result.weight for result in results)
    for name, tensor in mean.tensors.items():
        scale = float(np.abs(exact_mean(results, name)).max(initial=1))
        rounding = np.spacing(np.abs(tensor)) / 2 if tensor.dtype.kind == "f" else 0.5
        error = np.abs(tensor.astype(np.longdouble) - exact_mean(results, name))
        assert np.all(error <= tolerance * scale + np.asarray(rounding, float)), name


def offering(terms, rules=None, model=None):
    """Stand in for the mod around a call of DPClient on a torch model."""
    sent = {} if model is None else {k: v.numpy().copy() for k, v in model.state_dict().items()}
    task = Task("train", sent, lambda: Result(1))
    return handoff.offering(handoff.Handoff(Gate(rules or SiteRules(), 1), task, terms))
