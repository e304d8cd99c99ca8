"""What shows that a site's folder is an older copy: its witness, and the head of its log.

The witness is a folder elsewhere. Beside the ledger's notes it has a second journal, with the
site's runs, rosters, ended approvals and that head. The coordinator keeps the head too, signed.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from flower_secure.crypto import channel
from flower_secure.errors import Refusal
from flower_secure.trust import journal
from flower_secure.trust.approval import nonces_of
from flower_secure.trust.audit.chain import ChainEnd
from flower_secure.trust.identity import UnlockedIdentity
from flower_secure.trust.policy import Policy

RESTORED = "site-restored"
_SIGNATURE_BYTES = 64
_ENDED, _ROSTER = "withdrawn/", "roster/"

Marks = Mapping[str, int]
"""Positions in a journal, by name."""


class SiteWitness:
    """A site's two journals. Its own is written first, so the witness is never ahead of it."""

    def __init__(self, policy: Policy) -> None:
        assert policy.witness is not None
        self._policy, self._own = policy, policy.keyring.journal
        self.path = policy.witness / self._own.name

    def note(self, marks: Marks) -> None:
        """Put these on the disk, in both places."""
        journal.raise_to(self._own, marks)
        journal.start_journal(self.path)
        journal.raise_to(self.path, marks)

    def note_ended(self, nonces: Collection[str]) -> None:
        """Note approvals that have just been removed or replaced, since a backup still has them."""
        if marks := {_ENDED + nonce: 1 for nonce in nonces}:
            self._note_unless_lost(marks)

    def note_roster(self) -> None:
        """Put the pinned roster after all others. One may return, as when a new member leaves."""
        pinned, last = self._roster_positions()
        if not 0 < pinned == last:
            self._note_unless_lost({_ROSTER + self._policy.roster.fingerprint: last + 1})

    def require_last_roster(self) -> None:
        """Refuse a backup's roster that was replaced, since it may list a member who has left."""
        pinned, last = self._roster_positions()
        if pinned < last:
            raise Refusal(
                RESTORED,
                "this site has accepted a later roster than the one in its folder: give "
                "`flower-secure site start` the present one, with --roster and --fingerprint",
            )

    def _roster_positions(self) -> tuple[int, int]:
        """Give the pinned roster's place among those accepted, or 0, and the last place."""
        journals = [journal.read_journal(path) for path in (self._own, self.path) if path.exists()]
        pinned = _ROSTER + self._policy.roster.fingerprint
        places = [at for each in journals for name, at in each.items() if name.startswith(_ROSTER)]
        return max((each.get(pinned, 0) for each in journals), default=0), max(places, default=0)

    def _note_unless_lost(self, marks: Marks) -> None:
        journal.raise_to(self._own, marks)
        if self.path.exists():  # A witness that is lost must stay so, for the repair.
            journal.raise_to(self.path, marks)

    def require_current(self, head: Marks) -> Marks:
        """Give the site's own marks. Refuse if they lack the witness's, or the head's.

        Refuse too if an approval that has ended is back, as when only `approvals/` was restored.
        """
        witnessed = journal.read_journal(self.path) if self.path.exists() else {}
        own = journal.read_journal(self._own)
        for marks, source in (
            (witnessed, f"its witness {self.path.parent}"),
            (head, "the head of its log that it signed for the coordinator"),
        ):
            if not covers(own, marks):
                raise _restored(f"{self._own.parent} is older than {source}")
        # Read after the marks: an approval goes before its end is noted.
        folder = self._policy.approvals
        if folder and any(_ENDED + nonce in own for nonce in nonces_of(folder.glob("*.json"))):
            raise _restored(f"{folder} holds an approval that was withdrawn, replaced or voided")
        if self.path.exists() and not covers(witnessed, _lasting(own)):
            self.catch_up()
        return own

    def catch_up(self) -> None:
        """Tell the witness of the rosters and ended approvals that were noted while it was away."""
        journal.raise_to(self.path, _lasting(journal.read_journal(self._own)))

    def read_head(self, signed: str) -> Marks:
        """Undo `sign_head`. What this site did not sign says nothing."""
        with suppress(ValueError, InvalidSignature):
            content = bytes.fromhex(signed)
            head, signature = content[:-_SIGNATURE_BYTES], content[-_SIGNATURE_BYTES:]
            key = self._policy.consortium.members[self._policy.name]
            Ed25519PublicKey.from_public_bytes(key).verify(signature, _statement(head))
            return marks_of(ChainEnd.from_bytes(head))
        return {}


def sign_head(identity: UnlockedIdentity, head: ChainEnd) -> str:
    """Write a head for the coordinator to keep. It holds under any roster."""
    return (head.to_bytes() + identity.sign(_statement(head.to_bytes()))).hex()


def marks_of(head: ChainEnd | None) -> Marks:
    """Give a head as a journal has it, where it outlasts a log that is moved aside."""
    return {} if head is None else {f"log/{head.log}": head.line}


def covers(marks: Marks, others: Marks) -> bool:
    """Tell whether some marks have come as far as others."""
    return all(marks.get(name, -1) >= position for name, position in others.items())


def _lasting(marks: Marks) -> Marks:
    return {name: at for name, at in marks.items() if name.startswith((_ENDED, _ROSTER))}


def _restored(sign: str) -> Refusal:
    advice = "stop the node, and run `flower-secure site repair`"
    return Refusal(RESTORED, f"{sign}, as after a restore: {advice}")


def _statement(head: bytes) -> bytes:
    return channel.label("audit-head", head)
