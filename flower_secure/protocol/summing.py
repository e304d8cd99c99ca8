"""The coordinator's part in a secure sum, whatever the protocol."""

import hashlib
from collections.abc import Mapping
from typing import Any

from flower_secure.crypto import checksum
from flower_secure.crypto.ring import Integers
from flower_secure.errors import RoundError, WireError
from flower_secure.protocol import limbs
from flower_secure.protocol.base import CoordinatorProtocol
from flower_secure.protocol.link import DAMAGED, Link, Opened, Steps
from flower_secure.protocol.member import check_value
from flower_secure.protocol.messages import Plan, Share


def require_sites(link: Link, present: int, needed: int) -> None:
    """Give up on a round that too few sites are left in."""
    if present < needed:
        raise RoundError(
            "too-few-sites",
            f"{present} sites took part and the sum needs {needed}, so nothing was opened "
            f"({link.explain(link.failures)})",
        )


def sum_digest(vector: Integers) -> bytes:
    """Hash an opened sum, with its check value."""
    return hashlib.sha256(vector.astype("<i8").tobytes()).digest()


def open_sum(
    protocol: CoordinatorProtocol[Any], link: Link, plan: Plan, offered: Mapping[int, Share]
) -> Steps[tuple[Integers, tuple[int, ...]]]:
    """Add and open the shares. Return the checked sum, and the sites that are in it."""
    sizes = protocol.share_bytes(plan)
    shares = {}
    for site, share in offered.items():
        try:
            if (len(share.vector), len(share.attachment)) != sizes:
                raise WireError("the share's size is not the plan's")
            protocol.verify(plan, site, share)
            shares[site] = share
        except WireError:
            link.failures[site] = DAMAGED
    require_sites(link, len(shares), plan.min_sites)
    with link.timing("sum"):
        total = protocol.add(plan, shares)
    with link.timing("open"):
        vector = yield from protocol.open(link, plan, shares, total)
        evidence = (link.evidence.pop(), sum_digest(vector)) if link.evidence else (None, b"")
        link.opened.append(Opened(plan, tuple(shares), *evidence))
        claimed = limbs.join(vector[plan.length :].tolist(), plan.limit) % checksum.PRIME
        if claimed != check_value(plan, vector):
            raise RoundError("failed-check", "the opened sum does not match its check value")
    return vector[: plan.length], tuple(shares)
