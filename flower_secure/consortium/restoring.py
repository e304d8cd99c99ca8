"""A site that was put back from a backup: the node that notices it, and `site repair`."""

import logging
from contextlib import suppress
from typing import NoReturn

from flower_secure.clients.node.supernode import Node
from flower_secure.consortium.folders import SiteFolder
from flower_secure.consortium.joining import ledger_of, open_policy, void_approvals
from flower_secure.consortium.status import ask_coordinator, require_current, uplink_of
from flower_secure.errors import FileError, LinkError, Refusal
from flower_secure.files import set_aside
from flower_secure.flower import envelope
from flower_secure.flower.node_task import Answer, NodeTask
from flower_secure.flower.runtime import Backoff, ErrorCode
from flower_secure.privacy.ledger_repair import LedgerRepair
from flower_secure.privacy.ledger_statement import read_statements
from flower_secure.trust import journal
from flower_secure.trust.audit.chain import Chain
from flower_secure.trust.identity import UnlockedIdentity
from flower_secure.trust.policy import NODE_CONFIG_KEY, Policy
from flower_secure.trust.site_witness import Marks, SiteWitness, covers, marks_of, sign_head

_log = logging.getLogger("flwr.secure")

_RUN, _CLOSED = "run/", "closed/"


class WitnessedNode(Node):
    """A consortium's node. It answers nothing from a folder that is an older copy."""

    def __init__(
        self, folder: SiteFolder, policy: Policy, identity: UnlockedIdentity, typed: bytes | None
    ) -> None:
        self._witness, self._identity = SiteWitness(policy), identity
        self._audit = Chain(policy.audit_log, durable=True)
        # It changes only as a reply leaves, or else a heartbeat would show when the work ended.
        self._signed_head = ""
        self._uplink = uplink_of(folder, policy, lambda: self._signed_head)
        self._kept_head: Marks | None = None
        self._ask_for_head()
        require_current(policy, self._kept_head or {})
        self._witness.require_last_roster()
        super().__init__(policy, {NODE_CONFIG_KEY: str(policy.path)}, typed)

    def serve(self) -> NoReturn:
        """Run until stopped."""
        self.run(self._uplink)

    def answer(self, task: NodeTask) -> Answer:
        """Note the run before the work, and the log's head before the reply leaves."""
        try:
            if not self._admit(task.run_id):
                _log.warning("Run %d began before this site was repaired.", task.run_id)
                # The site is gone for that run, so the coordinator starts another and learns why.
                return task.failure(ErrorCode.NODE_UNAVAILABLE, "the run has ended at this site")
            answer = super().answer(task)
            head = self._audit.end()
            self._witness.note(marks_of(head))
        except (Refusal, FileError) as problem:
            _log.error("This site cannot take part: %s", problem)
            return task.failure(ErrorCode.MOD_FAILED_PRECONDITION, f"{envelope.NAME}: site-error")
        if head is not None:
            self._signed_head = sign_head(self._identity, head)
        return answer

    def _admit(self, run: int) -> bool:
        """Refuse if the folder is an older copy. Note the run, unless a repair has closed it."""
        backoff = Backoff()
        while self._kept_head is None:
            self._ask_for_head()
            if self._kept_head is None:
                backoff.pause()
        own = self._witness.require_current(self._kept_head)
        if f"{_CLOSED}{run}" in own:
            return False
        if f"{_RUN}{run}" not in own:
            # A machine's snapshot may hold this very process.
            self._ask_for_head()
            self._witness.require_current(self._kept_head)
            self._witness.note({f"{_RUN}{run}": 1})
        return True

    def _ask_for_head(self) -> None:
        with suppress(LinkError):
            self._kept_head = self._witness.read_head(ask_coordinator(self._uplink).head)


class Repair:
    """What a site has lost, if anything, and whether its witness knows all of that."""

    def __init__(self, folder: SiteFolder, *, whole_cap: bool) -> None:
        self._folder, self._policy = folder, (policy := open_policy(folder))
        self._witness = witness = SiteWitness(policy)
        self._ledger = LedgerRepair([ledger_of(policy, name) for name in policy.data_sets])
        self.lines: list[str] = []
        self._head: Marks = {}
        try:
            self._head = witness.read_head(ask_coordinator(uplink_of(folder, policy)).head)
        except LinkError as error:
            self.lines.append(f"The node will ask the coordinator later, since {error}.")
        self._marks: Marks | None = None
        with suppress(Refusal):
            self._marks = journal.read_journal(witness.path)
        self.is_known = (
            not whole_cap
            and self._marks is not None
            and covers(self._marks, self._head)
            and self._ledger.is_complete
        )
        self.is_needed = not self.is_known
        try:
            require_current(policy, self._head)
        except Refusal:
            self.is_needed = True
        if not self.is_needed:
            self.lines.append("The folder is as new as its witness. There is nothing to repair.")
        elif self.is_known:
            self.lines.append("Each approval that has run since the backup is charged in full.")
        else:
            self.lines.append(
                f"The witness {policy.witness} is missing or too old, so it is unknown what was "
                "spent. THE WHOLE CAP IS CHARGED, and a Paillier key is retired. If you can bring "
                "that witness back, do so first."
            )

    def carry_out(self) -> list[str]:
        """Repair it, and say how it stands. Until its last step, the node refuses."""
        folder, policy, marks = self._folder, self._policy, dict(self._marks or {})
        voided = void_approvals(policy)
        try:
            journal.read_journal(folder.journal)
            has_journal = True
        except Refusal:
            has_journal = False
        if not (self.is_known and has_journal):
            # Its share might otherwise help to open a second sum of some forgotten round.
            folder.adopt(policy.roster)
        self._ledger.carry_out(whole_cap=not self.is_known)
        # Others have seen lines that this log lacks, so it cannot go on under their numbers.
        set_aside(policy.audit_log)
        for path, is_sound in ((folder.journal, has_journal), (self._witness.path, self._marks)):
            if is_sound in (False, None):
                set_aside(path)
                set_aside(path.with_name(f"{path.name}-journal"))
        journal.start_journal(folder.journal)
        names = {*marks, *journal.read_journal(folder.journal)}
        closed = {_CLOSED + name.removeprefix(_RUN): 1 for name in names if name.startswith(_RUN)}
        self._witness.note(marks | closed)
        self._witness.note_ended(voided)
        self._witness.catch_up()
        self._witness.note(self._head)
        return [
            *(
                f"{each.dataset} has spent ε = {each.epsilon:.3f} of {each.cap:g}."
                for each in read_statements(ledger_of(policy).path)
            ),
            "Every approval is void, and earlier runs are refused. Check the policy, which is the "
            "backup's, and start the node.",
            "A new audit log begins. Keep the folder that the backup replaced: the log's lines "
            "and the results since the backup are only there.",
        ]
