"""The coordinator's log: a line before each exchange, and one for each round's outcome."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from flower_secure.encoding.model import Model, model_digest
from flower_secure.files import write_atomically
from flower_secure.protocol import wire
from flower_secure.protocol.link import Exchange, Opened
from flower_secure.protocol.pinning import Consortium
from flower_secure.sums.round import RoundReport
from flower_secure.trust.audit import facts
from flower_secure.trust.audit.chain import Chain, Fields, Head
from flower_secure.trust.audit.outline import outline

if TYPE_CHECKING:
    from flower_secure.trust.identity import UnlockedIdentity

Value = TypeVar("Value")


@dataclass(frozen=True)
class CoordinatorLog:
    """The lines of one run. `transcripts` is a folder for the sums that anyone can check."""

    path: Path
    durable: bool
    run: int
    consortium: Consortium | None = None
    identity: "UnlockedIdentity | None" = None
    transcripts: Path | None = None

    def asking(self, report: RoundReport, exchange: Exchange) -> Head:
        """Log requests that are about to leave."""
        fields = {} if exchange.example is None else facts.of_request(exchange.example)
        # One example cannot speak for light sites with different relays. The outcome does.
        fields.pop("relay", None)
        # The line bears the round's purpose, by which its outcome is found.
        fields.pop("purpose", None)
        return self._append("request", report, fields | {"asked": len(exchange.frames)})

    def outcome(
        self,
        report: RoundReport,
        opened: list[Opened],
        heads: Mapping[int, Head],
        models: tuple[Model, Model | None],
        error: str | None,
    ) -> None:
        """Log a round, with the model that was sent and the one that came of it."""

        def by_name(values: Mapping[int, Value]) -> dict[str, Value]:
            return {facts.name_of(site, report.names): value for site, value in values.items()}

        def public(name: str) -> dict[str, float]:
            return by_name({site: own[name] for site, own in report.public.items() if name in own})

        sent, result = models
        relays = {light: facts.name_of(via, report.names) for light, via in report.relays.items()}
        fields = {
            "code": error,
            "model": model_digest(sent).hex(),
            "outline": outline(sent),
            "new_model": None if result is None else model_digest(result).hex(),
            "participants": facts.named(report.cohort, report.names),
            "counted": facts.named(report.counted, report.names),
            "left_out": by_name(report.left_out),
            "faults": by_name(report.faults),
            "relays": by_name(relays),
            "epsilons": public("dp-epsilon"),
            "deltas": public("dp-delta"),
            "opened": [self._keep(each) for each in opened],
            "heads": by_name(heads),
        }
        self._append("round" if error is None else "failed-round", report, fields)

    def _keep(self, opened: Opened) -> Fields:
        plan = opened.plan
        fields = {"plan": plan.digest.hex(), "summed": facts.named(opened.sites, plan.names)}
        # The hash of a short sum can be searched for, so it is logged only beside a transcript.
        if self.transcripts is not None and opened.transcript is not None:
            name = f"{self.run}-{plan.sum_id.round}-{plan.sum_id.purpose}-{plan.digest.hex()[:16]}"
            frame = wire.encode(opened.transcript)
            write_atomically(self.transcripts / f"{name}.transcript", frame, 0o600)
            fields["sum"] = opened.digest.hex()
        return fields

    def _append(self, event: str, report: RoundReport, fields: Fields) -> Head:
        name, sign = (self.identity.name, self.identity.sign) if self.identity else (None, None)
        party = facts.of_party("coordinator", name, self.run, self.consortium)
        party |= {"event": event, "round": report.round, "purpose": report.purpose}
        return Chain(self.path, self.durable, sign).append(party | fields)
