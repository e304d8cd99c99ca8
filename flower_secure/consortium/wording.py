"""Texts that several commands print."""

import getpass
import json
import sysconfig
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from flower_secure.protocol import link
from flower_secure.trust.roster import Roster

_APPROVE = "run `flower-secure site approve` there"
_FIXES = {
    link.UNAPPROVED_JOB: f"has not approved this job: {_APPROVE}, with this release and these "
    "very files",
    link.APPROVAL_USED: f"has used up its approval of this job: for another execution, {_APPROVE}",
    link.DATA_CHANGED: f"has other data than it approved or began with: {_APPROVE}, and start "
    "again with --anew if any sum was opened",
    link.WRONG_ROSTER: "has another roster: give the new one to `flower-secure site start` there",
    link.WRONG_VERSION: "runs another release: install the same one everywhere",
    link.NO_REPLY: "did not answer: `flower-secure site status` there says why",
    "noise-required": "got no noised answer from the app, which failed or does not use DPClient: "
    "its own log says which",
    "no-patient-ids": "cannot tell its patients apart: give DPClient their ids, or approve with "
    "--one-row-per-patient",
    "no-handler": "has no function for it, or gave DPClient no held_out rows",
    "outlier": "has an update far longer than the median's: check its units and its data",
    "too-heavy": "weighs more than the app's max-weight",
    "budget-spent": "has too little ε left in its ledger",
}

_FIRST_FREE_PORT = 1024
_UNIT = """\
[Unit]
Description={description}
After=network-online.target
Wants=network-online.target
StartLimitIntervalSec=0

[Service]
User={user}
ExecStart={command}
Restart=always
RestartSec=5
SuccessExitStatus=143
UMask=0077
NoNewPrivileges=true
{grants}
[Install]
WantedBy=multi-user.target"""


def quoted(text: str) -> str:
    """Show another party's text so that it cannot pass for a line of ours."""
    return repr(text)


def budget(epsilon: float | None, exact: bool = True) -> str:
    """Name a job's cost. One without an ε need not be known to be `exact`."""
    if epsilon is None:
        return "exact" if exact else "no ε recorded"
    return f"ε = {epsilon:g}"


def explain_faults(faults: Mapping[str, str]) -> str:
    """Say which sites declined for which reason, and what to do. `faults` has a code by name."""
    by_code = defaultdict(list)
    for name, code in sorted(faults.items()):
        by_code[code].append(name)
    return ". ".join(
        f"{'each of ' * (len(names) > 1)}{', '.join(names)} "
        f"{_FIXES.get(code, 'has declined: its own log says why')} ({code})"
        for code, names in by_code.items()
    )


def describe_members(roster: Roster) -> Iterator[str]:
    """List who is in a roster, and say what its colluders mean."""
    yield f"The members are these {len(roster.full)}:"
    yield from (f"  {card.name:<16} card {card.fingerprint[:16]}" for card in roster.full)
    if roster.colluders:
        others = "one of them" if roster.colluders == 1 else f"{roster.colluders} of them"
        yield f"A hospital's figures stay hidden even if the coordinator works with {others}."
    else:
        yield "No colluders are allowed for: a member and the coordinator could expose the others."


def systemd_unit(description: str, arguments: Sequence[str | Path], port: int = 0) -> str:
    """Return the unit that runs `flower-secure` as the present user, and lets it bind `port`."""
    grants = "AmbientCapabilities=CAP_NET_BIND_SERVICE\n" * (0 < port < _FIRST_FREE_PORT)
    program = Path(sysconfig.get_path("scripts"), "flower-secure")
    command = " ".join(_systemd_word(str(word)) for word in (program, *arguments))
    return _UNIT.format(
        description=description, user=getpass.getuser(), command=command, grants=grants
    )


def _systemd_word(word: str) -> str:
    """systemd reads C's escapes between quotes, and expands % and $ even there."""
    if all(letter.isalnum() or letter in "/._-:" for letter in word):
        return word
    return json.dumps(word, ensure_ascii=False).replace("%", "%%").replace("$", "$$")
