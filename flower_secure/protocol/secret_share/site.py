"""A site's half of secret sharing."""

import secrets
from typing import ClassVar

import numpy as np

from flower_secure.crypto import channel, ring, shamir, wide
from flower_secure.errors import Refusal, WireError
from flower_secure.protocol import wire
from flower_secure.protocol.base import SiteProtocol
from flower_secure.protocol.messages import Plan, Share
from flower_secure.protocol.secret_share.messages import NAME, Graph, Neighbours, Seeds, Unmask
from flower_secure.protocol.values import Values
from flower_secure.protocol.wire import Blob, Frame, Message

_KEPT = "secret-share"
_KEY_BYTES = 32


class _Kept(Message):
    """The secrets of the site's latest contribution. They never leave it whole."""

    plan: bytes
    seeds: Blob
    envelope_keys: tuple[bytes, ...]


class SecretShareSite(SiteProtocol):
    """Masks a vector, and later reveals the seeds whose masks do not cancel."""

    name = NAME
    requests: ClassVar[tuple[type[Message], ...]] = (Unmask,)

    def protect(self, plan: Plan, brief: Frame, values: Values) -> Share:
        """Add the self-mask and one mask for each neighbour, and share the seeds."""
        graph, me = Graph(plan), self.state.site
        neighbours = graph.neighbours(me)
        identities = wire.decode(brief, Neighbours).identities
        if [identity.site for identity in identities] != neighbours:
            raise WireError("the keys are not those of this site's neighbours")
        size = _KEY_BYTES + shamir.SEED_MATERIAL_BYTES
        # The ids matter: a site that claims another's key must not get that one's seeds.
        agreed = [
            self.state.key.agree(
                peer.key, "pair", plan.digest + _address(*sorted((me, peer.site))), size
            )
            for peer in identities
        ]
        keys = tuple(material[:_KEY_BYTES] for material in agreed)
        materials = [secrets.token_bytes(shamir.SEED_MATERIAL_BYTES)]
        materials += [material[_KEY_BYTES:] for material in agreed]
        seeds = shamir.seed_from(b"".join(materials)).reshape(-1, shamir.SEED_ELEMENTS)

        words = ring.as_words(values.words)
        adds = [True, *(me < other for other in neighbours)]
        masks = list(zip(map(shamir.stream_of, seeds), adds, strict=True))
        ring.apply_masks(words, masks)
        count = plan.wide_with_check
        masked = wide.pack(wide.join(values.wide) + wide.total_mask(masks, count), count)
        shares = shamir.split(seeds, graph.threshold, len(neighbours))
        envelopes = [
            channel.close_envelope(key, share.tobytes(), _address(me, other))
            for key, share, other in zip(keys, shares, neighbours, strict=True)
        ]
        kept = _Kept(plan=plan.digest, seeds=seeds.tobytes(), envelope_keys=keys)
        self.state.memory[_KEPT] = wire.encode(kept)
        return Share(vector=ring.pack(words, plan.bits), attachment=b"".join([*envelopes, masked]))

    def answer(self, request: Message) -> Message:
        """Reveal, for this site and each surviving neighbour, the seeds that are due."""
        assert isinstance(request, Unmask)
        plan, dropped, me = request.plan, frozenset(request.dropped), self.state.site
        graph = Graph(plan)
        kept = self.recall(plan, graph, dropped)
        keys = dict(zip(graph.neighbours(me), kept.envelope_keys, strict=True))
        survivors = [other for other in keys if other not in dropped]
        size = graph.envelope_bytes
        if len(request.envelopes) != size * len(survivors):
            raise WireError("the envelopes are not one from each surviving neighbour")
        revealed = [_rows(kept.seeds)[graph.due_rows(me, dropped)]]
        for at, other in enumerate(survivors):
            envelope = request.envelopes[at * size : (at + 1) * size]
            shares = channel.open_envelope(keys[other], envelope, _address(other, me))
            revealed.append(_rows(shares)[graph.due_rows(other, dropped)])
        del self.state.memory[_KEPT]
        return Seeds(elements=np.concatenate(revealed).tobytes())

    def recall(self, plan: Plan, graph: Graph, dropped: frozenset[int]) -> _Kept:
        """Return the secrets of this very sum, if enough of its cohort survives."""
        stored = self.state.memory.get(_KEPT)
        if stored is None or (kept := wire.decode(stored, _Kept)).plan != plan.digest:
            raise Refusal("unknown-sum", "this is not the sum that the site last contributed to")
        if self.state.site in dropped or not dropped <= set(plan.cohort):
            raise Refusal("wrong-dropouts", "the dropped sites include this one, or a stranger")
        survivors = len(plan.cohort) - len(dropped)
        neighbours = len(set(graph.neighbours(self.state.site)) - dropped)
        if survivors < plan.min_sites or neighbours + 1 < graph.threshold:
            raise Refusal(
                "too-few-sites",
                f"{survivors} sites and {neighbours} neighbours survive, where the sum needs "
                f"{plan.min_sites} and {graph.threshold - 1}",
            )
        return kept


def _address(sender: int, recipient: int) -> bytes:
    return sender.to_bytes(8) + recipient.to_bytes(8)


def _rows(data: Frame) -> shamir.Elements:
    return np.frombuffer(data, np.uint16).reshape(-1, shamir.SEED_ELEMENTS)
