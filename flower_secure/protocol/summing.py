"""The coordinator's part in a secure sum, whatever the protocol."""

from collections.abc import Mapping
from typing import Any

from flower_secure.errors import RoundError, WireError
from flower_secure.protocol.base import CoordinatorProtocol
from flower_secure.protocol.link import DAMAGED, Link, Opened, Steps
from flower_secure.protocol.messages import Plan, Share
from flower_secure.protocol.values import Values, checked


def require_sites(link: Link, present: int, needed: int) -> None:
    """Give up on a round that too few sites are left in."""
    if present < needed:
        detail = (
            f"{present} sites took part and the sum needs {needed}, so nothing was opened "
            f"({link.explain(link.failures)})"
        )
        if (present, needed) == (2, 3):
            detail += ". Of the two that are left, each could work out the other's part"
        raise RoundError("too-few-sites", detail)


def open_sum(
    protocol: CoordinatorProtocol[Any], link: Link, plan: Plan, offered: Mapping[int, Share]
) -> Steps[tuple[Values, tuple[int, ...]]]:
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
        opened = yield from protocol.open(link, plan, shares, total)
        evidence = (link.evidence.pop(), opened.digest) if link.evidence else (None, b"")
        link.opened.append(Opened(plan, tuple(shares), *evidence))
        return checked(plan, opened), tuple(shares)
