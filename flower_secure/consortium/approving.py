"""`site approve`: what a site is shown before it agrees to a job, and the approval itself."""

import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from flower_secure.consortium.folders import SiteFolder
from flower_secure.consortium.jobs.base import Checked, Job
from flower_secure.consortium.joining import ledger_of
from flower_secure.consortium.records import now
from flower_secure.consortium.wording import quoted
from flower_secure.errors import FileError, Refusal, SettingError
from flower_secure.files import refuse_url
from flower_secure.privacy.accounting import GaussianEvent, calibrate_noise, spent_epsilon
from flower_secure.privacy.ledger_statement import read_statements
from flower_secure.setting_checks import require_choice
from flower_secure.strategies.membership import require_ceremony
from flower_secure.tables.cells import name_key
from flower_secure.trust import documents
from flower_secure.trust.approval import (
    Approval,
    DataFile,
    JobTerms,
    all_approvals,
    approval_file,
    changing_approvals,
    nonces_of,
    reply_seconds,
    write_snapshot,
)
from flower_secure.trust.policy import Policy
from flower_secure.trust.site_witness import SiteWitness

_HEAD = "personal-head"


class Review:
    """A job, held against a site's data, policy and ledger. It raises if the site cannot do it."""

    def __init__(
        self,
        folder: SiteFolder,
        policy: Policy,
        job: Job,
        data: Path | None,
        one_row_per_patient: bool,
        data_set: str | None = None,
    ) -> None:
        first, *others = policy.data_sets
        if data and others and not data_set:
            raise SettingError("--data", str(data), "given with --data-set, to say whose cap pays")
        require_choice("--data-set", data_set := data_set or first, (first, *others))
        self._data_set = "" if data_set == first else data_set
        if (data := data or policy.data_sets[data_set]) is None:
            raise FileError(f"the policy {policy.path} names no data: give --data")
        refuse_url(data)
        assert policy.approvals is not None
        self._folder, self._policy, self._approvals, self._job = (
            folder,
            policy,
            policy.approvals,
            job,
        )
        self._ledger, terms = ledger_of(policy, data_set), job.terms
        self._one_row_per_patient = one_row_per_patient
        self._require_allowed(terms)
        self._data = DataFile.at(data := data.absolute())
        with self._ledger.transaction(create=False) as account:
            self._spent, self._spent_by_all = account.events(), account.all_events()
            self._open = [
                a for a in all_approvals(self._approvals) if not a.allowance.is_used(account)
            ]
        self._open = [each for each in self._open if each.terms.job != terms.job]
        self._checked = checked = job.check_data(data)
        if self._data.stamp_now() != self._data.stamp:
            raise FileError(f"{data} changed while it was read: try again once it is complete")
        self._seconds = checked.reply_seconds()
        self.lines = [
            f"{quoted(terms.title)} ({terms.job[:12]})",
            *self._describe_members(terms),
            *job.describe(),
            *([f"The data set is {quoted(data_set)}."] if others else []),
            *checked.lines,
            *self._tell_patients_apart(checked),
            *(self._exact_warnings(terms) if terms.epsilon is None else self._cost(terms)),
            *self._describe_padding(terms),
        ]

    def grant(self) -> None:
        """Store the approval and its snapshot, in place of any earlier ones of this job."""
        terms, results = self._job.terms, self._folder.results / self._job.terms.job[:12]
        keys = {"results": str(results), **terms.node_config}
        content = self._checked.pack() if self._checked.pack else None
        own = terms.model_copy(update={"node_config": keys})
        approval = Approval(
            terms=own,
            roster=self._policy.roster.fingerprint,
            data=self._data,
            data_set=self._data_set,
            granted=now(),
            nonce=secrets.token_hex(32),
            reply_seconds=self._seconds,
            one_row_per_patient=self._one_row_per_patient,
        )
        with changing_approvals(self._approvals):
            if content is not None:
                snapshot = write_snapshot(self._approvals, approval, content)
                approval = approval.model_copy(
                    update={"snapshot": snapshot, "rows": snapshot.digest}
                )
            replaced = nonces_of([file := approval_file(self._approvals, terms.job)])
            documents.replace({file: approval})
            SiteWitness(self._policy).note_ended(replaced)

    def _require_allowed(self, terms: JobTerms) -> None:
        policy, rules = self._policy, self._policy.dp
        assert rules is not None
        if terms.members and policy.name not in terms.members:
            raise FileError(f"{policy.name} is not among this job's members, and need not approve")
        if policy.consortium.among(terms.members).full < policy.min_sites:
            allowed = f"at least the min-sites of the policy {policy.path}, {policy.min_sites}"
            raise SettingError("members", list(terms.members), allowed)
        if self._job.needs_ceremony:
            require_ceremony(self._folder.key)
        if terms.epsilon is not None and terms.noise not in rules.noise:
            allowed = f"one that the policy {policy.path} accepts: {', '.join(rules.noise)}"
            raise SettingError("noise", terms.noise, allowed)
        if terms.noise == "distributed" and terms.colluders < rules.colluders:
            allowed = f"at least the {rules.colluders} of the policy {policy.path}"
            raise SettingError("colluders", terms.colluders, allowed)
        for key in terms.node_config:
            if key.startswith(("secure-", "dp-")):
                raise SettingError("--node-config", key, "an app's own key: rules go in the policy")
        if "data" in terms.node_config:
            raise SettingError("--node-config", "data", "given as --data, which the approval binds")
        if (head := terms.node_config.get(_HEAD)) is not None:
            taken = [each.terms.node_config.get(_HEAD) for each in all_approvals(self._approvals)]
            if not Path(str(head)).is_absolute() or os.path.lexists(str(head)) or head in taken:
                allowed = "a new file's absolute path, or another approval's spend would steer this"
                raise SettingError(_HEAD, head, allowed)

    def _describe_members(self, terms: JobTerms) -> Iterator[str]:
        if terms.members:
            quorum = self._policy.consortium.among(terms.members).quorum
            names = ", ".join(terms.members)
            yield f"Its members are {names}. No sum opens without {quorum} of them."
        if len(terms.members) == 2:
            yield "With only two, each can work out the other's figures from their sum."

    def _tell_patients_apart(self, checked: Checked) -> Iterator[str]:
        assert self._policy.dp is not None
        is_declared = self._one_row_per_patient or self._policy.dp.one_row_per_patient
        if checked.has_ids or self._job.terms.is_exact_app:
            return
        if checked.has_ids is False:
            naming = self._job.naming_patients(checked.repeated_id)
            checked.require_separate_patients(Path(self._data.path), naming)
            if not is_declared:
                raise FileError(
                    f"nothing tells which rows of {self._data.path} are one patient's: {naming}. "
                    "If each patient has one row, give --one-row-per-patient instead"
                )
        if is_declared:
            yield "This site declares that each patient has one row."
        else:
            yield (
                "The app must give DPClient the patients' ids, or this site will decline it. If "
                "each patient has one row, give --one-row-per-patient instead."
            )

    def _cost(self, terms: JobTerms) -> Iterator[str]:
        ledger = self._ledger
        waiting = [each for each in self._open if each.terms.epsilon is not None]
        own = [each for each in waiting if each.data_set == self._data_set]
        moves = self._fit(terms, "the ledger", ledger.cap, self._spent, own)
        yield f"It costs ε = {terms.epsilon:g}. The ledger {moves}"
        if ledger.shared_cap is not None:
            name = "the total of all data sets"
            total = self._fit(terms, name, ledger.shared_cap, self._spent_by_all, waiting)
            if total != moves:
                yield f"{name.capitalize()} {total}"

    def _fit(
        self,
        terms: JobTerms,
        name: str,
        cap: float,
        spent: list[GaussianEvent],
        waiting: list[Approval],
    ) -> str:
        """Say how a job moves an account, or refuse one for which its cap has no room."""
        delta = self._ledger.delta
        before = spent_epsilon(spent, delta)
        after = spent_epsilon(spent := [*spent, *_as_events(terms)], delta)
        if after > cap:
            raise Refusal(
                "budget-spent",
                f"this job would take {name} from ε = {before:.3f} to {after:.3f}, past its "
                f"cap of {cap:g}: ask the coordinator for a plan with a smaller ε, or have this "
                f"hospital decide on a higher epsilon-cap in {self._policy.path}",
            )
        promised = [event for each in waiting for event in _as_events(each.terms)]
        if spent_epsilon([*spent, *promised], delta) > cap:
            names = ", ".join(f"{quoted(a.terms.title)} ({a.terms.job[:12]})" for a in waiting)
            raise Refusal(
                "budget-spent",
                f"the cap of {cap:g} has no room for this job beside those that are "
                f"approved and have yet to run: first take one back with `site withdraw`: {names}",
            )
        return f"goes from {before:.3f} to about {after:.3f}, under its cap of {cap:g}."

    def _describe_padding(self, terms: JobTerms) -> Iterator[str]:
        source = "" if self._policy.reply_seconds is None else ", as the policy says"
        if seconds := reply_seconds(self._policy, terms, self._seconds):
            yield f"Each reply that reads the rows is padded to {seconds:g} s{source}."
        elif terms.epsilon is not None:
            yield f"Replies are not padded{source}, so their time can show what ε hides."

    def _exact_warnings(self, terms: JobTerms) -> Iterator[str]:
        yield "It costs no ε, because ε does not cover it. The ledger will list it as exact."
        earlier = [
            (f"was answered on {figure.first[:10]}", figure.names)
            for statement in read_statements(self._ledger.path)
            for figure in statement.exact
            if figure.kind == "analysis"
        ]
        earlier += [("is approved", a.terms.columns) for a in self._open if a.terms.epsilon is None]
        warnings = (
            f"Warning: an earlier exact study that {when} also reads {', '.join(shared)}. "
            "The difference between two exact results can reveal a patient."
            for when, names in earlier
            if (shared := [quoted(c) for c in terms.columns if name_key(c) in map(name_key, names)])
        )
        yield from dict.fromkeys(warnings)


def withdraw(policy: Policy, start: str) -> str:
    """Remove the one approval whose hash begins so, and its snapshot. Give its title.

    One that is damaged goes by its file's name.
    """
    assert policy.approvals is not None
    found = []
    for file in policy.approvals.glob("*.json"):
        try:
            terms = documents.read(file, Approval).terms
            job, title = terms.job, terms.title
        except FileError:
            job, title = file.stem.lower(), file.name
        found += [(file, title)] * job.startswith(start.lower())
    if len(found) != 1 or not start:
        fault = "more than one approval has" if found and start else "no approval has"
        raise SettingError(
            f"{fault} a hash that begins with {start!r}: `site status` lists those that are left"
        )
    ((file, title),) = found
    with changing_approvals(policy.approvals):
        withdrawn = nonces_of([file])
        file.unlink(missing_ok=True)
        SiteWitness(policy).note_ended(withdrawn)
    return title


def _as_events(terms: JobTerms) -> list[GaussianEvent]:
    """Stand in for a job by the one noised sum that has its ε. For a study that is exact."""
    if terms.epsilon is None:
        return []
    return [GaussianEvent(calibrate_noise(terms.epsilon, terms.delta, 1.0, 1))]
