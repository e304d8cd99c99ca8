"""The messages of secret sharing, and the graph that both sides derive from them."""

from typing import Annotated

import numpy as np
from pydantic import Field

from flower_secure.crypto import channel, shamir
from flower_secure.crypto.stream import Stream
from flower_secure.errors import WireError
from flower_secure.protocol import wire
from flower_secure.protocol.messages import Count, Identity, Opening, Plan, SiteId
from flower_secure.protocol.wire import Blob, Message

NAME = "secret-share"
MAX_NEIGHBOURS = 1024
SEED_BYTES = 2 * shamir.SEED_ELEMENTS


class Terms(Message):
    """The size of the graph."""

    neighbours: Annotated[int, Field(ge=1, le=MAX_NEIGHBOURS)]
    threshold: Annotated[Count, Field(ge=2)]


class Neighbours(Message):
    """The keys of a site's neighbours, in the graph's order."""

    identities: tuple[Identity, ...]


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
        ring = list(plan.cohort)
        if not self.complete:
            stream = Stream(channel.derive(plan.digest, channel.label("graph")))
            order = np.argsort(stream.words(sites, np.uint64), kind="stable")
            ring = np.array(ring, np.uint64)[order].tolist()
        self._places = dict(zip(ring, range(sites), strict=True))
        self._ring = ring * 3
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
