"""The one way out for whatever a site computed from its patients.

A figure is `Noised` or `Exact`. A noised one carries the receipt of its charge, which only the
ledger writes. No name in a reply turns one into the other.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Literal, TypeVar

from flower_secure.errors import Refusal
from flower_secure.sums.rules import SiteRules

if TYPE_CHECKING:
    from flower_secure.privacy.ledger import Receipt

_log = logging.getLogger("flwr.secure")

Value = TypeVar("Value")
Kind = Literal["update", "answer", "evaluation", "changed-update", "analysis", "clear", "refusal"]

# Refusals that follow from settings and the ledger, whatever the rows are.
_OF_SETTINGS = {
    "approval-used",
    "budget-changed",
    "budget-damaged",
    "budget-spent",
    "data-changed",
    "ledger-damaged",
    "ledger-format",
    "ledger-unit",
    "ledger-unwritable",
    "model-mismatch",
    "model-not-finite",
    "no-handler",
    "no-ledger",
    "noise-mismatch",
    "noise-required",
    "not-allowed",
    "not-approved",
    "schema-mismatch",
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


@dataclass(frozen=True, repr=False)
class Noised(Generic[Value]):
    """A figure that was clipped, noised and charged. Without a ledger it has no receipt."""

    value: Value
    receipt: "Receipt | None"


@dataclass(frozen=True, repr=False)
class Exact(Generic[Value]):
    """Any other figure. The ledger records its kind and names, never its value."""

    value: Value
    kind: Kind
    names: Sequence[str] = ()


@dataclass(frozen=True)
class Gate:
    """A site's rules, applied to one run."""

    rules: SiteRules
    run: int

    def release(self, figure: Noised[Value] | Exact[Value]) -> Value:
        """Return the value to be sent, or raise Refusal."""
        if (ledger := self.rules.ledger) is None:
            return figure.value
        if isinstance(figure, Exact):
            self.require_allowed(figure.kind, figure.names)
            ledger.note_exact(self.run, figure.kind, figure.names)
        elif figure.receipt is None or figure.receipt.ledger != ledger:
            raise Refusal("noise-required", "the noise was not charged to this site's ledger")
        return figure.value

    def require_allowed(self, kind: Kind, names: Sequence[str] = ()) -> None:
        """Refuse a kind of exact figure that may not leave, best before it is computed."""
        rules = self.rules
        if rules.ledger is None:
            return
        if kind in ("update", "answer") or (kind == "analysis" and names[0] not in rules.exact):
            what = "update" if kind == "update" else "answer"
            raise Refusal("noise-required", f"this site has a ledger, and the {what} has no noise")
        if kind == "evaluation" and rules.evaluate not in (None, "exact"):
            code = "noise-required" if rules.evaluate == "noised" else "not-allowed"
            raise Refusal(code, f"dp-evaluate is {rules.evaluate!r}, so no exact evaluation leaves")
        if kind == "clear" and not {*names} <= {*rules.allow}:
            raise Refusal("not-allowed", "the site does not allow that name to leave in clear")
        if kind == "changed-update" and rules.changed_update == "refuse":
            self.release(Exact(None, "refusal", [kind]))
            detail = (
                "the app changed the tensors before or after DPClient.fit, and dp-changed-update "
                "is 'refuse': give fit the global model, and reply with what it returns"
            )
            raise Refusal(kind, detail)

    def require_noise(self, mode: str, unit: str, colluders: int = 0) -> None:
        """Refuse noise that is weaker than the site accepts."""
        rules = self.rules
        if mode == "distributed" and colluders < rules.colluders:
            detail = f"the noise allows for {colluders} colluders, not {rules.colluders}"
            raise Refusal("unsafe-noise", detail)
        if rules.ledger is None:
            return
        if unit != rules.ledger.unit:
            detail = f"the noise is per {unit}, but this site's dp-unit is {rules.ledger.unit!r}"
            raise Refusal("ledger-unit", detail)
        if rules.noise is not None and mode not in rules.noise:
            detail = f"the noise is {mode}, and dp-noise accepts only {', '.join(rules.noise)}"
            raise Refusal("unsafe-noise", detail)
        if mode == "central" and not rules.trusts_coordinator:
            raise Refusal("unsafe-noise", "central noise needs dp-trust-coordinator")

    def failure(self, error: Exception) -> Exception:
        """Return what may be said of a failure of code that has seen the rows, and record it."""
        code = error.code if isinstance(error, Refusal) else None
        if self.rules.ledger is None or code in _OF_SETTINGS:
            return error
        if code not in _OF_ROWS:
            _log.error("The site's work failed.", exc_info=error)
            error = Refusal(code := "site-error", "see the exception above")
        return self.release(Exact(error, "refusal", [str(code)]))

    def warn_of_defaults(self) -> None:
        """Say which rules a site with a ledger has left open."""
        rules = self.rules
        effects = {
            "dp-evaluate": (rules.evaluate, "evaluation leaves without noise"),
            "dp-noise": (rules.noise, "the coordinator may choose local or distributed noise"),
            "dp-changed-update": (rules.changed_update, "tensors that the app changed may leave"),
        }
        unset = [f"{key}, so {effect}" for key, (rule, effect) in effects.items() if rule is None]
        if rules.ledger is not None and unset:
            _log.warning("This site has a ledger, but does not set %s.", "; nor ".join(unset))
