"""A site's rules, applied to whatever it computed from its patients.

A figure is noised, and then comes from `release`, or it is exact. At a site with a ledger an exact
one leaves only through `Gate.let_out`. No name in a reply turns one kind into the other.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Literal

from flower_secure.errors import Refusal
from flower_secure.privacy.account import EVALUATE, MemoryAccount, RunAccount
from flower_secure.protocol.base import Memory
from flower_secure.protocol.messages import EarlierSpend, Hello
from flower_secure.sums.rules import SiteRules

_log = logging.getLogger("flwr.secure")

Kind = Literal["update", "answer", "evaluation", "changed-update", "analysis", "clear", "refusal"]

_EARLIER = "earlier-spend"
# Refusals that follow from settings, the account and noised figures, whatever the rows are.
_OF_SETTINGS = {
    "approval-used",
    "budget-changed",
    "budget-spent",
    "data-changed",
    "ledger-damaged",
    "ledger-format",
    "ledger-unit",
    "ledger-unwritable",
    "loss-out-of-bounds",
    "model-mismatch",
    "model-not-finite",
    "no-handler",
    "no-ledger",
    "no-patient-ids",
    "noise-mismatch",
    "noise-required",
    "not-allowed",
    "not-approved",
    "repeated",
    "schema-mismatch",
    "unapproved-job",
    "unsafe-noise",
    "wrong-schema",
}
# Those that the rows may have caused. Any other code is an app's own, and could say anything.
_OF_ROWS = {
    "bad-data",
    "evaluation-failed",
    "no-data",
    "not-finite",
    "too-large",
    "training-failed",
    "unsafe-loss",
    "unsafe-model",
    "wrong-shape",
    "wrong-type",
}


@dataclass(frozen=True)
class Gate:
    """A site's rules and its account, for one run.

    Attributes
    ----------
    run
        The id under which the run is booked. In a ledger, a resumed run has its first part's.
    memory
        What the site remembers of this Flower run. Without a ledger, the account is kept there.
    """

    rules: SiteRules
    run: int
    memory: Memory = field(default_factory=dict, repr=False)
    is_resumed: bool = False

    def begin(self, hello: Hello) -> None:
        """Remember what a series first says that this site may have spent, and make its ledger.

        A site that has only refused can then show that too. A fault is named at the first charge.
        """
        # Another series of the Flower run, such as a query's, knows nothing of the training.
        if (series := f"greeted/{hello.series}") not in self.memory:
            self.memory[series] = b""
            if hello.earlier != EarlierSpend():
                self.memory[_EARLIER] = hello.earlier.model_dump_json().encode()
        if (ledger := self.rules.ledger) is not None and not ledger.path.exists():
            with suppress(Refusal), ledger.transaction() as account:
                account.open()

    @contextmanager
    def account(self) -> Iterator[RunAccount]:
        """Open a transaction on the ledger, or without one on the account in memory."""
        ledger, told = self.rules.ledger, EarlierSpend()
        # A ledger outlasts a restart, so it lacks rounds only if a resumed run began without it.
        if ledger is None or self.is_resumed:
            told = EarlierSpend.model_validate_json(self.memory.get(_EARLIER, b"{}"))
        opened = MemoryAccount.transaction(self.memory) if ledger is None else ledger.transaction()
        with opened as account:
            yield RunAccount(account, self.run, told)

    def let_out(self, kind: Kind, names: Sequence[str] = ()) -> None:
        """Record that an exact figure leaves, by its kind and names, or refuse it."""
        if (ledger := self.rules.ledger) is not None:
            self.require_allowed(kind, names)
            self._hold_to_one_run(kind, begins=True)
            ledger.note_exact(self.run, kind, names)

    def require_allowed(self, kind: Kind, names: Sequence[str] = ()) -> None:
        """Refuse a kind of exact figure that may not leave, best before it is computed."""
        rules = self.rules
        if rules.ledger is None:
            return
        self._hold_to_one_run(kind, begins=False)
        is_unapproved = kind == "analysis" and names[0] not in rules.exact
        if is_unapproved or (kind in ("update", "answer") and rules.needs_noise):
            what = "update" if kind == "update" else "answer"
            raise Refusal("noise-required", f"this site has a ledger, and the {what} has no noise")
        if kind == "evaluation" and rules.evaluate != "exact":
            code = "noise-required" if rules.evaluate == "noised" else "not-allowed"
            raise Refusal(code, f"dp-evaluate is {rules.evaluate!r}, so no exact evaluation leaves")
        if kind == "clear" and not {*names} <= {*rules.allow}:
            raise Refusal("not-allowed", "the site does not allow that name to leave in clear")
        if kind == "changed-update" and rules.changed_update != "allow":
            self.let_out("refusal", [kind])
            detail = (
                "the app changed the tensors before or after DPClient.fit: give fit the global "
                "model and reply with what it returns, or set dp-changed-update to 'allow'"
            )
            raise Refusal(kind, detail)

    def _hold_to_one_run(self, kind: Kind, *, begins: bool) -> None:
        """An exact app's approval has no ε to use up, so its first figure binds it to the run."""
        ledger = self.rules.ledger
        if self.rules.exact_app and ledger and ledger.allowance and kind != "refusal":
            with ledger.transaction() as account:
                ledger.allowance.hold_to(account, self.run, begins=begins)

    def require_noise(self, mode: str, unit: str, colluders: int = 0, purpose: str = "") -> None:
        """Refuse noise that is weaker than the site accepts. An evaluation's is always local."""
        rules = self.rules
        if rules.ledger is not None and unit != rules.ledger.unit:
            detail = f"the noise is per {unit}, but this site's dp-unit is {rules.ledger.unit!r}"
            raise Refusal("ledger-unit", detail)
        if rules.ledger is not None and mode not in rules.noise and purpose != EVALUATE:
            detail = f"the noise is {mode}, and dp-noise accepts only {', '.join(rules.noise)}"
            raise Refusal("unsafe-noise", detail)
        if rules.ledger is not None and mode == "central" and not rules.trusts_coordinator:
            raise Refusal("unsafe-noise", "central noise needs dp-trust-coordinator")
        if mode == "distributed" and colluders < rules.colluders:
            detail = (
                f"the noise allows for {colluders} colluders, not dp-colluders' {rules.colluders}"
            )
            raise Refusal("unsafe-noise", detail)

    def require_patients(self, has_ids: bool | None) -> None:
        """Refuse to take rows for patients, unless the site has said that they are."""
        ledger = self.rules.ledger
        if ledger and ledger.unit == "patient" and not (has_ids or self.rules.one_row_per_patient):
            detail = (
                "this site's ledger is per patient, and the rows have no patient ids: give them, "
                "or set dp-one-row-per-patient=true if no patient can have two rows"
            )
            raise Refusal("no-patient-ids", detail)

    def failure(self, error: Exception) -> Exception:
        """Return what may be said of a failure of code that has seen the rows, and record it."""
        code = error.code if isinstance(error, Refusal) else None
        if self.rules.ledger is None or code in _OF_SETTINGS:
            return error
        if code not in _OF_ROWS:
            _log.error("The site's work failed.", exc_info=error)
            error = Refusal(code := "site-error", "see the exception above")
        self.let_out("refusal", [str(code)])
        return error
