"""The coordinator's half of secret sharing."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import partial

import numpy as np

from flower_secure.crypto import ring, shamir, wide
from flower_secure.crypto.ring import Words
from flower_secure.errors import RoundError
from flower_secure.protocol import wire
from flower_secure.protocol.base import CoordinatorProtocol, Directory
from flower_secure.protocol.link import DAMAGED, Link, Steps
from flower_secure.protocol.messages import Plan, Share
from flower_secure.protocol.secret_share.messages import (
    NAME,
    SEED_BYTES,
    Graph,
    Neighbours,
    Seeds,
    Terms,
    Unmask,
)
from flower_secure.protocol.sizing import Risks, graph_size
from flower_secure.protocol.values import Values


class SecretShareCoordinator(CoordinatorProtocol[tuple[Words, int]]):
    """Adds masked vectors, then takes off the masks that did not cancel."""

    name = NAME

    def __init__(self, risks: Risks) -> None:
        self._risks = risks

    def least_sites(self, sites: int, sampled: int) -> int:
        """A sparse graph is safe only up to the dropout that it was sized for."""
        neighbours, threshold = graph_size(sites, self._risks, sampled)
        return threshold if neighbours == sites - 1 else sites - self._risks.counts(sites)[0]

    def terms(self, sites: int, sampled: int) -> Terms:
        """Size the graph."""
        neighbours, threshold = graph_size(sites, self._risks, sampled)
        return Terms(neighbours=neighbours, threshold=threshold)

    def briefs(self, plan: Plan, directory: Directory) -> Mapping[int, bytes]:
        """Give each site its neighbours' keys."""
        graph = Graph(plan)
        return {
            site: wire.encode(
                Neighbours(identities=tuple(directory[other] for other in graph.neighbours(site)))
            )
            for site in plan.cohort
        }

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
