"""What a site is told of the Flower runs that a resumed one continues."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from flower_secure.protocol.messages import SiteId
from flower_secure.protocol.wire import Message

if TYPE_CHECKING:
    from flower_secure.privacy.accounting import GaussianEvent
    from flower_secure.privacy.ledger import Account


class Resumption(Message):
    """The checkpoint's history. A lie about it cannot lift a ledger's cap.

    Attributes
    ----------
    first_run
        The id under which a ledger books all parts of the run.
    runs, rounds
        How many Flower runs the model has been through, and its last round.
    """

    first_run: SiteId
    runs: Annotated[int, Field(ge=1, le=1_000_000)]
    rounds: Annotated[int, Field(ge=0, le=1_000_000)]

    def unseen(self, account: "Account") -> "Resumption | None":
        """Give the earlier part that a ledger does not show, if any. Call it before a charge."""
        key = f"unseen/{self.first_run}"
        if (kept := account.recall(key)) is not None:
            return Resumption.model_validate_json(kept)
        if account.events(self.first_run, "train"):
            return None
        account.keep(key, self.model_dump_json().encode())
        return self

    def at_worst(
        self, planned: Callable[[int], "GaussianEvent"], most: int
    ) -> list["GaussianEvent"]:
        """List what a site may have spent, if it takes part in `most` rounds of each Flower run."""
        events = sorted(map(planned, range(self.rounds)), key=lambda event: event.noise_multiplier)
        return events[: most * self.runs]
