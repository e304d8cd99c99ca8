"""Masked sums with dropout repair (Bonawitz et al. 2017, Bell et al. 2020): both halves."""

import hashlib
import secrets
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache, partial
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from flower_secure.crypto import channel, ring, shamir, wide
from flower_secure.crypto.ring import Words
from flower_secure.crypto.stream import Stream
from flower_secure.errors import Refusal, RoundError, WireError
from flower_secure.protocol import wire
from flower_secure.protocol.base import CoordinatorProtocol, Directory, SiteProtocol
from flower_secure.protocol.link import DAMAGED, Link, Steps
from flower_secure.protocol.messages import Count, Identity, Opening, Plan, Share, SiteId
from flower_secure.protocol.sizing import Risks, graph_size
from flower_secure.protocol.values import Values
from flower_secure.protocol.wire import Blob, Frame, Message

NAME = "secret-share"
MAX_NEIGHBOURS = 1024
SEED_BYTES = 2 * shamir.SEED_ELEMENTS

_KEPT = "secret-share"
_KEY_BYTES = 32

# The sender's id and key, then the recipient's.
_Edge = tuple[int, bytes, int, bytes]


class Terms(Message):
    """The size of the graph."""

    neighbours: Annotated[int, Field(ge=1, le=MAX_NEIGHBOURS)]
    threshold: Annotated[Count, Field(ge=2)]


class Pair(Message):
    """Asks a site to seal half a key to each of these. It uses up no claim and runs no app code."""

    identities: Annotated[tuple[Identity, ...], Field(max_length=MAX_NEIGHBOURS)]


class Halves(Message):
    """A site's sealed halves, one after another in the order of the request."""

    sealed: Blob


class Neighbours(Message):
    """What a site needs of its neighbours, in the graph's order."""

    identities: tuple[Identity, ...]
    """Empty if the plan has them."""
    halves: tuple[Blob, ...]
    """What each sealed to this site, or nothing if it did not answer."""


class Unmask(Opening):
    """Names the dropped sites only, so it cannot ask for both kinds of seed of one site."""

    dropped: tuple[SiteId, ...]
    envelopes: Blob
    """One from each surviving neighbour, in the graph's order."""


class Seeds(Message):
    """A site's own due seeds, then its shares of each surviving neighbour's."""

    elements: Blob


class Graph:
    """A Harary graph: the cohort in a shuffled ring, each site joined to those nearest it.

    The ring follows from the series and the cohort, so that the same cohort is paired only once.
    A site has a self-mask seed (row 0) and one seed for each neighbour (rows 1 and up).
    """

    def __init__(self, plan: Plan) -> None:
        terms = wire.decode(plan.terms, Terms)
        self.degree, self.threshold = terms.neighbours, terms.threshold
        sites = len(plan.cohort)
        self.complete = self.degree == sites - 1
        if not (self.complete or (self.degree % 2 == 0 and self.degree < sites)):
            raise WireError(f"{sites} sites cannot each have {self.degree} neighbours")
        if self.threshold > self.degree + 1:
            raise WireError("the threshold is above the number of neighbours")
        self._places, self._ring = _ring_of(plan.sum_id.series, plan.cohort, not self.complete)
        self.envelope_bytes = (self.degree + 1) * SEED_BYTES + channel.ENVELOPE_OVERHEAD

    def neighbours(self, site: int) -> list[int]:
        """List a site's neighbours. The one at index i holds share i of its seeds."""
        place, before = self._places[site] + len(self._places), self.degree // 2
        after = self._ring[place + 1 : place + 1 + self.degree - before]
        return self._ring[place - before : place] + after

    def due_rows(self, site: int, dropped: frozenset[int]) -> list[int]:
        """List a survivor's seeds whose masks do not cancel in the sum."""
        neighbours = enumerate(self.neighbours(site), start=1)
        return [0, *(row for row, other in neighbours if other in dropped)]


@lru_cache(maxsize=2)
def _ring_of(
    series: str, cohort: tuple[int, ...], shuffled: bool
) -> tuple[Mapping[int, int], list[int]]:
    """Return each site's place, and the ring three times over. Simulated sites share the work."""
    ring = list(cohort)
    if shuffled:
        ids = np.array(ring, "<u8")
        seed = channel.label("graph", series.encode(), ids.tobytes())
        words = Stream(hashlib.sha256(seed).digest()).words(len(ring), np.uint64)
        ring = ids[np.argsort(words, kind="stable")].tolist()
    return {site: place for place, site in enumerate(ring)}, ring * 3


class _Kept(Message):
    """The secrets of the site's latest contribution. They never leave it whole."""

    plan: bytes
    seeds: Blob
    envelope_keys: tuple[bytes, ...]


class SecretShareSite(SiteProtocol):
    """Masks a vector, and later reveals the seeds whose masks do not cancel."""

    name = NAME
    requests: ClassVar[tuple[type[Message], ...]] = (Pair, Unmask)

    def protect(self, plan: Plan, brief: Frame, values: Values) -> Share:
        """Add the self-mask and one mask for each neighbour, and share the seeds."""
        graph, me = Graph(plan), self.state.site
        neighbours = graph.neighbours(me)
        told = wire.decode(brief, Neighbours)
        peers = self.peers(plan, neighbours, told)
        if [peer.site for peer in peers] != neighbours or len(told.halves) != len(peers):
            raise WireError("the keys or halves are not those of this site's neighbours")
        size = _KEY_BYTES + shamir.SEED_MATERIAL_BYTES
        agreed = [
            self.state.key.agree(peer.site, peer.key, bytes(half), plan.digest, size)
            for peer, half in zip(peers, told.halves, strict=True)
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
        """Seal halves, or reveal the seeds that are due of this site and its neighbours."""
        if isinstance(request, Pair):
            if any(peer.site == self.state.site for peer in request.identities):
                raise WireError("the site is asked to pair with itself")
            halves = (self.state.key.seal_half(peer.site, peer.key) for peer in request.identities)
            return Halves(sealed=b"".join(halves))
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

    def peers(self, plan: Plan, neighbours: Sequence[int], told: Neighbours) -> Sequence[Identity]:
        """Return the neighbours' keys, for which the open level trusts the coordinator."""
        return told.identities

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


class SecretShareCoordinator(CoordinatorProtocol[tuple[Words, int]]):
    """Adds masked vectors, then takes off the masks that did not cancel."""

    name = NAME

    def __init__(self, risks: Risks) -> None:
        self._risks = risks
        # By purpose, so that evaluating with other sites does not undo the pairing for training.
        self._halves: dict[str, dict[_Edge, bytes]] = {}

    def least_sites(self, sites: int, sampled: int) -> int:
        """A sparse graph is safe only up to the dropout that it was sized for."""
        neighbours, threshold = graph_size(sites, self._risks, sampled)
        return threshold if neighbours == sites - 1 else sites - self._risks.counts(sites)[0]

    def terms(self, sites: int, sampled: int) -> Terms:
        """Size the graph."""
        neighbours, threshold = graph_size(sites, self._risks, sampled)
        return Terms(neighbours=neighbours, threshold=threshold)

    def briefs(self, link: Link, plan: Plan, directory: Directory) -> Steps[Mapping[int, bytes]]:
        """Fetch the halves that the graph lacks, and give each site those of its neighbours."""
        graph, halves, requests = Graph(plan), dict[_Edge, bytes](), dict[int, Pair]()

        def edge(sender: int, recipient: int) -> _Edge:
            return sender, directory[sender].key, recipient, directory[recipient].key

        for known in self._halves.values():
            for site in plan.cohort:
                edges = (edge(site, other) for other in graph.neighbours(site))
                halves |= {each: known[each] for each in edges if each in known}
        self._halves[plan.sum_id.purpose.partition("-")[0]] = halves
        for site in plan.cohort:
            if owed := [peer for peer in graph.neighbours(site) if edge(site, peer) not in halves]:
                requests[site] = Pair(identities=tuple(directory[peer] for peer in owed))
        answers = (yield from link.ask(requests, Halves)) if requests else {}
        lost, size = set(requests), channel.SEALED_HALF_BYTES
        for site, answer in answers.items():
            if len(answer.sealed) != size * len(requests[site].identities):
                link.failures[site] = DAMAGED
                continue
            lost.remove(site)
            for at, peer in enumerate(requests[site].identities):
                halves[edge(site, peer.site)] = bytes(answer.sealed[at * size : (at + 1) * size])

        def brief(site: int) -> Neighbours:
            peers = graph.neighbours(site)
            return Neighbours(
                identities=() if plan.identities else tuple(directory[peer] for peer in peers),
                halves=tuple(halves.get(edge(peer, site), b"") for peer in peers),
            )

        return {site: wire.encode(brief(site)) for site in plan.cohort if site not in lost}

    def share_bytes(self, plan: Plan) -> tuple[int, int]:
        """Return the sizes of the masked vector and of the envelopes and wide numbers."""
        graph = Graph(plan)
        attachment = graph.degree * graph.envelope_bytes + wide.BYTES * plan.wide_with_check
        return ring.packed_bytes(plan.length, plan.bits), attachment

    def add(self, plan: Plan, shares: Mapping[int, Share]) -> tuple[Words, int]:
        """Add the words modulo 2^bits, and the wide numbers as one integer."""
        total = ring.as_words(ring.zeros(plan.length, plan.bits))
        for share in shares.values():
            ring.add_packed(total, share.vector, plan.bits)
        size = wide.BYTES * plan.wide_with_check
        return total, sum(int.from_bytes(share.attachment[-size:]) for share in shares.values())

    def open(
        self, link: Link, plan: Plan, shares: Mapping[int, Share], total: tuple[Words, int]
    ) -> Steps[Values]:
        """Collect the due seeds, from their owners or else from their owners' neighbours."""
        graph = Graph(plan)
        dropped = frozenset(plan.cohort) - shares.keys()
        requests = yield from self.unmask_requests(link, plan, shares)
        due = {site: graph.due_rows(site, dropped) for site in shares}
        answers = yield from link.ask(requests, Seeds, enough=partial(_suffice, graph, due))
        seeds = _rebuild_seeds(link, graph, due, answers)
        masks = []
        for site, rows in due.items():
            neighbours = graph.neighbours(site)
            for row, seed in zip(rows, seeds[site], strict=True):
                masks.append((shamir.stream_of(seed), row > 0 and site > neighbours[row - 1]))
        (words, joined), count = total, plan.wide_with_check
        ring.apply_masks(words, masks)
        joined += wide.total_mask(masks, count)
        return Values(ring.centre(words, plan.bits), wide.split(joined, count))

    def unmask_requests(
        self, link: Link, plan: Plan, shares: Mapping[int, Share]
    ) -> Steps[Mapping[int, Unmask]]:
        """Route each survivor's envelopes to its surviving neighbours."""
        yield from ()
        graph = Graph(plan)
        size = graph.envelope_bytes
        envelopes = {
            (sender, recipient): share.attachment[at * size : (at + 1) * size]
            for sender, share in shares.items()
            for at, recipient in enumerate(graph.neighbours(sender))
        }
        dropped = tuple(site for site in plan.cohort if site not in shares)
        requests = {}
        for site in shares:
            inbox = [envelopes[other, site] for other in graph.neighbours(site) if other in shares]
            requests[site] = Unmask(plan=plan, dropped=dropped, envelopes=b"".join(inbox))
        return requests


def _owners(graph: Graph, due: Mapping[int, list[int]], holder: int, answer: Seeds) -> list[int]:
    """List whose seeds or shares an answer holds, in order: nobody's, if its size is wrong."""
    owners = [holder, *(other for other in graph.neighbours(holder) if other in due)]
    fits = len(answer.elements) == SEED_BYTES * sum(len(due[owner]) for owner in owners)
    return owners if fits else []


def _suffice(graph: Graph, due: Mapping[int, list[int]], answers: Mapping[int, Seeds]) -> bool:
    def can_do_without(owner: int, holders: Collection[int]) -> bool:
        return sum(other in holders for other in graph.neighbours(owner)) >= graph.threshold

    if not all(can_do_without(owner, answers) for owner in due if owner not in answers):
        return False
    sound = {holder for holder, answer in answers.items() if _owners(graph, due, holder, answer)}
    return all(can_do_without(owner, sound) for owner in due if owner not in sound)


def _rebuild_seeds(
    link: Link, graph: Graph, due: Mapping[int, list[int]], answers: Mapping[int, Seeds]
) -> dict[int, shamir.Elements]:
    pieces: defaultdict[int, dict[int, shamir.Elements]] = defaultdict(dict)
    for holder, answer in answers.items():
        if not (owners := _owners(graph, due, holder, answer)):
            link.failures[holder] = DAMAGED
            continue
        rows = np.frombuffer(answer.elements, np.uint16).reshape(-1, shamir.SEED_ELEMENTS)
        for owner in owners:
            pieces[owner][holder], rows = rows[: len(due[owner])], rows[len(due[owner]) :]

    seeds = {}
    for owner in due:
        held = pieces[owner]
        if owner in held:
            seeds[owner] = held[owner]
            continue
        neighbours = graph.neighbours(owner)
        places = [at for at, other in enumerate(neighbours) if other in held][: graph.threshold]
        if len(places) < graph.threshold:
            raise RoundError(
                "too-few-holders",
                f"site {owner} left, and {len(places)} of its neighbours answered where "
                f"{graph.threshold} are needed to remove its mask ({link.explain(due)})",
            )
        seeds[owner] = shamir.combine(places, np.stack([held[neighbours[at]] for at in places]))
    return seeds
