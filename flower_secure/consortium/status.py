"""Who is connected, what is approved and spent, and what is wrong, with its fix.

A node and its SuperLink tell each other of themselves in notes. None of that comes from patients.
"""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any

import httpx
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from flower_secure import __version__
from flower_secure.consortium.folders import (
    CoordinatorFolder,
    SiteFolder,
    access_of,
    is_held,
)
from flower_secure.consortium.joining import ledger_of, open_policy
from flower_secure.consortium.records import CoordinatorWitness, all_records
from flower_secure.consortium.wording import budget, quoted
from flower_secure.errors import FileError, LinkError, Refusal
from flower_secure.flower.uplink import ABOUT_PATH, Uplink
from flower_secure.privacy.accounting import spent_epsilon
from flower_secure.trust.approval import all_approvals
from flower_secure.trust.certificates import expiry
from flower_secure.trust.documents import read, read_bytes
from flower_secure.trust.policy import Policy
from flower_secure.trust.roster import Roster
from flower_secure.trust.site_witness import Marks, SiteWitness

MOST_LISTED, LONGEST_TITLE = 20, 60
_Short = Annotated[str, Field(max_length=64)]

# The SuperLink turns away a node whose clock is 150 s ahead, or 305 s behind.
_MOST_CLOCK_SECONDS = 130
_RENEW_BEFORE = timedelta(days=30)
_TERMS = {"job", "title", "epsilon"}


class _Note(BaseModel):
    model_config = ConfigDict(frozen=True)

    release: _Short = ""
    roster: _Short = ""
    head: Annotated[str, Field(max_length=256)] = ""
    """The head of a site's log, as it signed it. The SuperLink tells it to that site only."""


class SiteNote(_Note):
    """A site's release and roster, and the title of each job that it has approved, by hash."""

    approved: Annotated[dict[_Short, _Short], Field(max_length=MOST_LISTED)] = {}


class Sighting(BaseModel):
    """A site's latest note, and by how many seconds its clock was ahead of the coordinator's."""

    note: SiteNote
    lead: float


class About(_Note):
    """The SuperLink's release, roster and clock. Only members are told who is connected."""

    time: float
    connected: list[_Short] | None = None
    sightings: dict[str, Sighting] = {}
    """Only for the coordinator's own machine."""


@dataclass
class Status:
    """Lines that say how things stand, one for each fault, and the same facts for a program."""

    lines: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)

    def fields(self) -> dict[str, Any]:
        """Give what `status --json` prints. What could not be found out is left out."""
        verdict = {"ok": not self.problems, "problems": self.problems}
        return {"format": 1, "release": __version__, **verdict, **self.facts}


def of_consortium(folder: CoordinatorFolder) -> Status:
    """Describe a consortium, at its coordinator."""
    roster, status = folder.read_roster(), Status()
    access, about = access_of(roster, folder.roster), ask_own(folder)
    running = "is not running" if about is None else f"is running at {access.address}"
    status.lines += [f"The SuperLink {running}.", f"Roster {roster.fingerprint}"]
    status.facts = {"running": about is not None, "roster": roster.fingerprint}
    status.problems += certificate_problems(folder)
    try:
        CoordinatorWitness(folder).keep_up()
    except FileError as error:
        status.problems.append(f"{error}.")
    if about is None:
        status.problems.append("The port is closed: run `flower-secure consortium serve`.")
    elif about.release != __version__:
        status.problems.append(f"The SuperLink runs release {quoted(about.release)}: restart it.")
    sites = status.facts["sites"] = {}
    for name in access.node_keys if about else ():
        assert about is not None
        seen, is_there = about.sightings.get(name), name in (about.connected or ())
        status.lines.append(f"{name} is {'connected' if is_there else 'not connected'}.")
        told = seen.note.model_dump(include={"release", "approved"}) if seen else {}
        sites[name] = {"connected": is_there, **told}
        for job, title in seen.note.approved.items() if seen else ():
            status.lines.append(f"  Has approved {quoted(title)} ({quoted(job)[1:13]})")
        status.problems += site_problems(name, seen, is_there, roster.fingerprint)
    jobs = status.facts["jobs"] = []
    for record in all_records(folder.jobs):
        jobs.append(record.model_dump(include={*_TERMS, "exact", "started", "finished"}))
        state = "finished" if record.finished else "not finished"
        title = f"{quoted(record.title)} ({record.job[:12]})"
        status.lines.append(
            f"{record.started[:10]}: {title}, {budget(record.epsilon, record.exact)}, {state}"
        )
    return status


def of_site(folder: SiteFolder) -> Status:
    """Describe a site, at that site."""
    policy, status = open_policy(folder), Status()
    is_running = is_held(folder.service_lock)
    status.lines.append(f"The node of {policy.name} is {'running' if is_running else 'stopped'}.")
    status.lines.append(f"Roster {policy.roster.fingerprint}")
    status.facts = {"name": policy.name, "running": is_running, "roster": policy.roster.fingerprint}
    if not is_running:
        status.problems.append("The node is stopped: run `flower-secure site start`.")
    head: Marks = {}
    try:
        head = SiteWitness(policy).read_head(_add_link(status, folder, policy, is_running).head)
    except LinkError as error:
        status.problems.append(f"{str(error).removesuffix('.')}.")
    try:
        require_current(policy, head)
        _add_ledger(status, policy)
        SiteWitness(policy).require_last_roster()
    except (FileError, Refusal) as error:
        status.problems.append(f"{error}.")
    return status


def require_current(policy: Policy, head: Marks) -> None:
    """Refuse a site whose journal or ledger is damaged, or behind its witness or this head."""
    SiteWitness(policy).require_current(head)
    for name in policy.data_sets:
        with ledger_of(policy, name).transaction(create=False):
            pass


def current_ledger(folder: SiteFolder, file: Path | None) -> Path:
    """Give a site's ledger, unless it may lack a spend. Another `file` has no witness to ask."""
    policy = open_policy(folder)
    ledger, witness = ledger_of(policy).path, SiteWitness(policy)
    if file is not None and file.resolve() != ledger.resolve():
        return file
    head: Marks = {}
    with suppress(LinkError):
        head = witness.read_head(ask_coordinator(uplink_of(folder, policy)).head)
    if not (head or witness.path.exists()):
        raise FileError(
            f"the witness {policy.witness} is missing, so {ledger} may be an older copy: bring "
            "the witness back, or run `flower-secure site repair`"
        )
    require_current(policy, head)
    return ledger


def ask_coordinator(uplink: Uplink) -> About:
    """Ask a site's SuperLink about itself, or raise LinkError."""
    try:
        return About.model_validate_json(uplink.about())
    except ValidationError:
        raise LinkError(f"{uplink.address} is no consortium's SuperLink") from None


def ask_own(folder: CoordinatorFolder) -> About | None:
    """Ask the coordinator's own SuperLink about itself, or give None if it does not answer."""
    if (address := folder.running_at()) is None:
        return None
    try:
        reply = httpx.get(
            f"http://{address}{ABOUT_PATH}", trust_env=False, verify=False, timeout=30
        )
        return About.model_validate_json(reply.content)
    except (httpx.HTTPError, ValidationError):
        return None


def certificate_problems(folder: CoordinatorFolder) -> Iterator[str]:
    """Say if the SuperLink's certificate is unusable, or soon will be."""
    fix = "run `flower-secure consortium renew`."
    try:
        end = expiry(read_bytes(folder.certificate))
    except (FileError, ValueError):
        yield f"The certificate {folder.certificate} is missing or damaged: {fix}"
        return
    if (left := end - datetime.now(UTC)) < _RENEW_BEFORE:
        ends = "expired" if left < timedelta() else "expires"
        yield f"The certificate {ends} on {end:%Y-%m-%d}: {fix}"


def site_problems(name: str, seen: Sighting | None, is_there: bool, roster: str) -> list[str]:
    """Say what the coordinator can tell is wrong at a site."""
    problems = [] if seen is None else list(_clock_problems(f"{name}'s clock", seen.lead))
    if seen is not None and seen.note.release != __version__:
        problems.append(_other_release(name, seen.note.release))
    if seen is not None and seen.note.roster != roster:
        problems.append(
            f"{name} has another roster: it must run `site start` with the present one."
        )
    if not (is_there or problems):
        problems.append(f"{name} is not connected: `flower-secure site status` there says why.")
    return problems


def _add_link(status: Status, folder: SiteFolder, policy: Policy, is_running: bool) -> About:
    uplink, asked = uplink_of(folder, policy), time.time()
    about = ask_coordinator(uplink)
    # The SuperLink read its clock at some time between the request and the reply.
    lead = min(max(0, asked - about.time), time.time() - about.time)
    problems = list(_clock_problems("This machine's clock", lead))
    if about.release != __version__:
        problems.append(_other_release("The coordinator", about.release))
    if about.roster != policy.roster.fingerprint:
        problems.append(
            "The coordinator has another roster. Ask for it, compare its fingerprint with the "
            "other hospitals, and give both to `flower-secure site start`."
        )
    if about.connected is not None:
        names = [card.name for card in policy.roster.full if card.name in about.connected]
        status.facts["connected"] = names
        status.lines.append(f"Connected to {uplink.address}: {', '.join(names) or 'nobody'}")
    if is_running and not problems and policy.name not in (about.connected or ()):
        problems.append("The node is not connected yet. If that lasts, its own log says why.")
    status.problems += problems
    return about


def _add_ledger(status: Status, policy: Policy) -> None:
    ledger = ledger_of(policy)
    assert policy.approvals is not None
    with ledger.transaction(create=False) as account:
        events = account.all_events() if ledger.shared_cap else account.events()
        spent = spent_epsilon(events, ledger.delta)
        approvals = [(a, a.allowance.is_used(account)) for a in all_approvals(policy.approvals)]
    status.lines.append(f"Spent ε = {spent:.3f} of {ledger.cap:g}. The ledger is {ledger.path}")
    status.facts |= {"spent": spent, "cap": ledger.cap, "data_sets": {}, "approvals": []}
    for name in policy.data_sets:
        spent = spent_epsilon((own := ledger_of(policy, name)).events(), own.delta)
        status.facts["data_sets"][name] = {"spent": spent, "cap": own.cap}
        if len(policy.data_sets) > 1:
            line = f"  The data set {quoted(name)} has spent {spent:.3f} of {own.cap:g}."
            status.lines.append(line)
    for approval, is_used in approvals:
        status.facts["approvals"].append(
            approval.terms.model_dump(include=_TERMS) | {"used": is_used}
        )
        terms, state = approval.terms, "used" if is_used else "not used yet"
        title = f"{quoted(terms.title)} ({terms.job[:12]})"
        status.lines.append(f"Approved {title}, {budget(terms.epsilon)}, {state}")
        file = approval.file_to_read(policy.approvals)
        if approval.lacks_snapshot:
            status.problems.append(
                f"{title} was approved by an earlier release and has no snapshot: restart the "
                "node, which makes one or says why it cannot, or approve it again."
            )
        elif approval.snapshot is None:
            if not (is_used or file.is_unchanged):
                status.problems.append(f"{file.path} has changed: approve {title} again.")
        elif file.has_its_digest:
            status.lines[-1] += ". Its snapshot is kept until `site withdraw`."
        else:
            status.problems.append(f"The snapshot of {title} is lost or damaged: approve it again.")


def _clock_problems(clock: str, lead: float) -> Iterator[str]:
    if abs(lead) > _MOST_CLOCK_SECONDS:
        side = "ahead of" if lead > 0 else "behind"
        yield f"{clock} is {abs(lead):.0f} s {side} the coordinator's: set both by NTP."


def _other_release(party: str, release: str) -> str:
    return (
        f"{party} runs release {quoted(release)}, and this is {__version__}: install the same one "
        "everywhere, and restart the services."
    )


def uplink_of(folder: SiteFolder, policy: Policy, head: Callable[[], str] = str) -> Uplink:
    """Return the way to the SuperLink, with a note that follows the site's files."""

    def note() -> str:
        roster, approved = "", {}
        with suppress(FileError):  # The site's own status says which file is damaged.
            roster = read(folder.roster, Roster).fingerprint
            approvals = all_approvals(policy.approvals or folder.approvals)
            latest = [each.terms for each in approvals if not each.lacks_snapshot]
            approved = {each.job: each.title[:LONGEST_TITLE] for each in latest[-MOST_LISTED:]}
        own = SiteNote(release=__version__, roster=roster, approved=approved, head=head())
        return json.dumps(own.model_dump())  # A header takes ASCII only.

    access = access_of(policy.roster, folder.roster)
    uplink = Uplink.of(access.address, access.authority, folder.node_key, policy.proxy)
    return replace(uplink, note=note)
