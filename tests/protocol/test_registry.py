"""A third protocol takes its own module, here this one, and one line in the registry."""

import numpy as np
import pytest

from flower_secure.crypto import ring, wide
from flower_secure.errors import SettingError
from flower_secure.protocol.base import CoordinatorProtocol, Protocol, SiteProtocol
from flower_secure.protocol.messages import Opening, Share
from flower_secure.protocol.registry import PROTOCOLS
from flower_secure.protocol.values import Values
from flower_secure.protocol.wire import Message
from flower_secure.strategies import SecretShareStrategy, SecureStrategy
from tests.grid import LocalGrid, first_model, message_app, record, tensors


class AskOffset(Opening):
    pass


class Offset(Message):
    value: int


class OffsetSite(SiteProtocol):
    """Adds its node id and tells it later, which hides nothing."""

    name, requests = "offset", (AskOffset,)

    def protect(self, plan, brief, values):
        return Share(
            vector=ring.pack(ring.as_words(values.words) + self.state.site, plan.bits),
            attachment=wide.pack(wide.join(values.wide), plan.wide_with_check),
        )

    def answer(self, request):
        return Offset(value=self.state.site)


class OffsetCoordinator(CoordinatorProtocol):
    name = "offset"

    def terms(self, sites, sampled):
        return Offset(value=0)

    def share_bytes(self, plan):
        return ring.packed_bytes(plan.length, plan.bits), wide.BYTES * plan.wide_with_check

    def add(self, plan, shares):
        total = ring.as_words(ring.zeros(plan.length, plan.bits))
        for share in shares.values():
            ring.add_packed(total, share.vector, plan.bits)
        return total

    def open(self, link, plan, shares, total):
        answers = yield from link.ask(dict.fromkeys(shares, AskOffset(plan=plan)), Offset)
        words = ring.centre(total - sum(answer.value for answer in answers.values()), plan.bits)
        joined = sum(int.from_bytes(share.attachment) for share in shares.values())
        return Values(words, wide.split(joined, plan.wide_with_check))


def test_a_registered_protocol_trains_through_the_strategy_and_the_mod(monkeypatch):
    with pytest.raises(SettingError, match="protocol = 'offset'"):
        SecureStrategy(protocol="offset")
    monkeypatch.setitem(
        PROTOCOLS, "offset", Protocol((OffsetSite,), lambda *_: OffsetCoordinator())
    )
    ours, expected = (
        tensors(strategy.start(LocalGrid(message_app()), record(first_model()), 2).arrays)
        for strategy in (SecureStrategy(protocol="offset"), SecretShareStrategy())
    )
    assert np.array_equal(ours["w"], expected["w"])
