"""A consortium in memory: real pins and real sites, and the means to play a lying coordinator."""

from dataclasses import replace

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from flower_secure.averaging.layout import Layout
from flower_secure.crypto import threshold
from flower_secure.crypto.proofs import Verifiers
from flower_secure.errors import RoundError
from flower_secure.protocol import wire
from flower_secure.protocol.messages import Declined, Opening
from flower_secure.protocol.paillier_pinned import PinnedPaillierCoordinator
from flower_secure.protocol.pinning import CeremonyKey, Consortium, Pin
from flower_secure.protocol.secret_share_pinned import PinnedSecretShareCoordinator
from flower_secure.sums.rules import SiteRules
from tests.engine import Federation, read_request
from tests.stored_keys import SHORT_KEY_BITS

SCHEMES = ["secret-share", "packed", "lattice"]


class Pinned(Federation):
    """Members "1" to "5", of whom one may collude, and light ones by their relay."""

    def __init__(self, scheme, relays=None, key_threshold=4, **settings):
        relays = relays or {}
        signers = {site: Ed25519PrivateKey.generate() for site in [*range(1, 6), *relays]}
        key, shares = threshold.deal(SHORT_KEY_BITS, 5, key_threshold)
        self.consortium = Consortium(
            fingerprint=b"f" * 32,
            members={
                str(n): signer.public_key().public_bytes_raw() for n, signer in signers.items()
            },
            colluders=1,
            light={str(site) for site in relays},
            key=CeremonyKey(1, key, tuple("12345"), Verifiers.of(key, shares)),
        )
        rules = {}
        for site, signer in signers.items():
            share, relay = shares[site - 1] if site <= 5 else None, str(relays.get(site, ""))
            pin = Pin(
                self.consortium,
                str(site),
                signer.sign,
                journal(),
                SCHEMES,
                lambda s=share: s,
                relay,
            )
            served = [str(light) for light in relays if relays[light] == site]
            rules[site] = SiteRules(pin=replace(pin, relays_for=served))
        if scheme == "secret-share":
            super().__init__(PinnedSecretShareCoordinator(self.consortium), **settings)
        else:
            super().__init__(PinnedPaillierCoordinator(self.consortium, scheme), **settings)
        self.rules = rules

    def repin(self, site, **changes):
        self.rules[site] = replace(self.rules[site], pin=replace(self.rules[site].pin, **changes))

    def ask(self, site, request, *expected):
        """Return the site's answer, or the code of its refusal."""
        frame = wire.encode(request)
        reply = self.deliver(site, frame)
        answer = wire.decode(reply, Declined, *expected, reply_to=wire.digest_of(frame))
        return answer.code if isinstance(answer, Declined) else answer

    def stop_at(self, kind, model, results):
        """Run a round up to the requests of one kind for its update, and return those unsent."""
        held = {}

        def carry(site, frame, deliver):
            request = read_request(frame)
            if isinstance(request, kind) and is_for_update(request.plan):
                held.setdefault(site, request)
                return []
            return [] if held and isinstance(request, Opening) else [deliver(frame)]

        self.carry = carry
        try:
            self.average(model, results)
        except RoundError:
            self.lose(())
            return held
        raise AssertionError("the round had no such request")


def journal():
    """What a site keeps on disk, and so does not lose in a restart."""
    positions = {}

    def advance(name, position):
        fresh = position > positions.get(name, -1)
        positions[name] = max(position, positions.get(name, -1))
        return fresh

    return advance


def altered(message, **changes):
    """A plan or request with some fields changed, and nothing cached."""
    return type(message)(
        **{**{name: getattr(message, name) for name in type(message).model_fields}, **changes}
    )


def is_for_update(plan):
    """A first attempt may only ask for the names of the metrics."""
    return plan.sum_id.purpose == "train" and wire.decode(plan.layout, Layout).lists_metrics
