"""What readers could learn of single hospitals from exact studies that had different members.

A study gives a column's total over its members, which is a row of ones and zeros with an entry for
each hospital. Readers can work out any linear combination of those rows.
"""

from collections.abc import Collection, Sequence

import numpy as np

from flower_secure.consortium.folders import CoordinatorFolder
from flower_secure.consortium.records import JobRecord, all_records
from flower_secure.consortium.wording import quoted
from flower_secure.errors import Refusal
from flower_secure.tables.cells import name_key
from flower_secure.trust.documents import read
from flower_secure.trust.roster import Roster

_ZERO = 1e-9


def require_no_difference(
    folder: CoordinatorFolder, members: Collection[str], columns: Sequence[str]
) -> None:
    """Refuse an exact study that, with the finished ones, isolates one or two hospitals."""
    finished = [r for r in all_records(folder.jobs) if r.finished and r.epsilon is None]
    rosters = [read(path, Roster) for path in (folder.roster, *folder.retired.glob("roster-*"))]
    everyone = {each.fingerprint: [card.name for card in each.full] for each in rosters}
    for column in columns:
        earlier = [record for record in finished if _may_have_read(record, column)]
        groups = [record.members or everyone.get(record.roster, ()) for record in earlier]
        if exposed := newly_isolated(groups, members):
            others = ", ".join(
                f"{quoted(record.title)} ({record.path(folder.jobs)})"
                for record, group in zip(earlier, groups, strict=True)
                if {*group} != {*members}
            )
            raise Refusal(
                "exact-difference",
                f"readers could work out figures of {quoted(column)} for {' and '.join(exposed)} "
                f"alone, from this study and {others}. Use the same members, or an ε. If a "
                "study's results reached no reader, remove its file",
            )


def newly_isolated(earlier: Sequence[Collection[str]], members: Collection[str]) -> list[str]:
    """Name one or two hospitals of which these members' total would give a further figure.

    A study of two members gives their total by design.
    """
    names = sorted({*members}.union(*earlier))
    before, after = (_isolated(names, groups) for groups in (earlier, [*earlier, members]))
    return sorted(min(after - before - {frozenset(members)}, key=_order, default=()))


def _isolated(names: list[str], groups: Sequence[Collection[str]]) -> set[frozenset[str]]:
    """Find the hospitals, and the pairs, that some combination of the totals has by themselves.

    With N the projection on what the totals leave open, a vector v is such a combination just if
    vᵀNv = 0. So one exists for a set of hospitals just if that set's block of N is singular.
    """
    rows = np.array([[name in group for name in names] for group in [(), *groups]], float)
    unknown = np.eye(len(names)) - np.linalg.pinv(rows, _ZERO) @ rows
    own = np.diag(unknown)
    determinants = np.outer(own, own) - unknown**2
    np.fill_diagonal(determinants, own)
    return {frozenset((names[i], names[j])) for i, j in np.argwhere(determinants < _ZERO)}


def _order(hospitals: frozenset[str]) -> tuple[int, list[str]]:
    return len(hospitals), sorted(hospitals)


def _may_have_read(record: JobRecord, column: str) -> bool:
    # A record of release 0.1.0 names no members, and does not say what was read.
    return not record.members or name_key(column) in map(name_key, record.columns)
