"""A site's account of what it has spent, one run's view of it, and an approval's share of it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from operator import itemgetter

from flower_secure.errors import Refusal
from flower_secure.privacy.accounting import GaussianEvent, shortfall, spent_epsilon
from flower_secure.protocol.base import Memory
from flower_secure.protocol.link import APPROVAL_USED, DATA_CHANGED
from flower_secure.protocol.messages import EarlierSpend

Events = Sequence[GaussianEvent]
TRAIN, EVALUATE = "train", "evaluate"


class Account(ABC):
    """What can be read and written in one transaction. An exception undoes it."""

    @abstractmethod
    def events(self, run_id: int | None = None, purpose: str | None = None) -> list[GaussianEvent]:
        """List what has been charged, oldest first: all of it, or for one run or purpose."""

    @abstractmethod
    def charge(
        self,
        run_id: int,
        events: Events,
        *,
        unit: str,
        mode: str,
        purpose: str = TRAIN,
        colluders: int = 0,
        has_ids: bool | None = None,
        reserve: Events = (),
    ) -> None:
        """Add a spend, unless it would pass the site's cap.

        Parameters
        ----------
        run_id, events
            Who spends, and on which releases.
        unit
            "patient" or "site". It must be the ledger's, and that of the data set's first entry.
        mode
            Who adds the noise: "local", "distributed" or "central".
        purpose
            "train", "evaluate", or a short name such as "statistics".
        colluders
            How many other sites on the coordinator's side the distributed noise allowed for.
        has_ids
            True if the spend is per patient id, False if it is per row, None if that is unknown.
        reserve
            What must fit beside `events`, so that no budget goes to work that cannot finish. It is
            not stored.
        """

    @abstractmethod
    def recall(self, key: str) -> bytes | None:
        """Give what `keep` last stored under a key."""

    @abstractmethod
    def keep(self, key: str, value: bytes) -> None:
        """Store a value beside the charges, such as a noised answer that may be sent again."""

    @abstractmethod
    def progress(
        self, run_id: int, combine: Callable[[list[str]], str] = itemgetter(0)
    ) -> str | None:
        """Give what `keep_progress` last stored for a run. `combine` joins several records."""

    @abstractmethod
    def keep_progress(self, run_id: int, progress: str) -> None:
        """Store how far a run has come."""


class MemoryAccount(Account):
    """The account of a site without a ledger. It has no cap, and ends with the Flower run."""

    _PREFIX = "account/"

    def __init__(self, memory: Memory) -> None:
        self._memory, self._written = memory, dict[str, bytes]()

    @classmethod
    @contextmanager
    def transaction(cls, memory: Memory) -> Iterator["MemoryAccount"]:
        """Change the memory only if the block ends without an exception."""
        yield (account := cls(memory))
        memory.update(account._written)

    def events(self, run_id: int | None = None, purpose: str | None = None) -> list[GaussianEvent]:
        return [
            GaussianEvent(*event)
            for run, own_purpose, *event in json.loads(self.recall("events") or b"[]")
            if run_id in (None, run) and purpose in (None, own_purpose)
        ]

    def charge(self, run_id: int, events: Events, *, purpose: str = TRAIN, **_: object) -> None:
        past = json.loads(self.recall("events") or b"[]")
        added = [(int(run_id), purpose, *astuple(event)) for event in events]
        self.keep("events", json.dumps(past + added).encode())

    def recall(self, key: str) -> bytes | None:
        return self._written.get(self._PREFIX + key, self._memory.get(self._PREFIX + key))

    def keep(self, key: str, value: bytes) -> None:
        self._written[self._PREFIX + key] = value

    def progress(
        self, run_id: int, combine: Callable[[list[str]], str] = itemgetter(0)
    ) -> str | None:
        return None if (kept := self.recall(f"progress/{run_id}")) is None else kept.decode()

    def keep_progress(self, run_id: int, progress: str) -> None:
        self.keep(f"progress/{run_id}", progress.encode())


class RunAccount:
    """One run's part of an account, together with the rounds that the account has not seen.

    A restart empties an account in memory, and a resumed run may meet a new ledger. What the
    coordinator then tells of the earlier rounds counts as spent. A lie cannot lift a ledger's cap.
    """

    def __init__(self, account: Account, run: int, told: EarlierSpend) -> None:
        self.account, self.run = account, run
        key = f"unseen/{run}"
        if (kept := account.recall(key)) is not None:
            # A ledger of release 0.1.0 has further fields here.
            told = EarlierSpend.model_validate_json(kept, extra="ignore")
        elif told == EarlierSpend() or self.events(TRAIN) or self.events(EVALUATE):
            told = EarlierSpend()
        else:
            account.keep(key, told.model_dump_json().encode())
        self.unseen = told

    def events(self, purpose: str) -> list[GaussianEvent]:
        """List what the account has recorded for one purpose."""
        return self.account.events(self.run, purpose)

    def training(self) -> list[GaussianEvent]:
        """List what training has cost: what is recorded, and what is assumed of unseen rounds.

        If those rounds were reported to cost more, a further event makes up the difference.
        """
        assumed, unseen = self._list(f"unseen/{TRAIN}"), self.unseen
        explained = [*assumed, *self._list(f"unseen/{EVALUATE}")]
        return [*assumed, *shortfall(explained, unseen.epsilon, unseen.delta), *self.events(TRAIN)]

    def spent(self) -> list[GaussianEvent]:
        """List all that training and evaluation have cost."""
        return [*self.training(), *self._list(f"unseen/{EVALUATE}"), *self.events(EVALUATE)]

    def assume(self, purpose: str, events: Events) -> None:
        """Say what the unseen rounds cost under the present settings."""
        if events:
            self._keep_list(f"unseen/{purpose}", events)

    def ahead(self) -> list[GaussianEvent]:
        """List what the run's training has yet to spend, which evaluation must leave to it."""
        return self._list("ahead")

    def expect(self, ahead: Events) -> None:
        """Say what `ahead` is from now on."""
        self._keep_list("ahead", ahead)

    def _list(self, name: str) -> list[GaussianEvent]:
        return read_events(self.account.recall(f"{name}/{self.run}/events"))

    def _keep_list(self, name: str, events: Events) -> None:
        self.account.keep(f"{name}/{self.run}/events", write_events(events))


def write_events(events: Events) -> bytes:
    """Write events for `Account.keep`."""
    return json.dumps([astuple(event) for event in events]).encode()


def read_events(kept: bytes | None) -> list[GaussianEvent]:
    """Undo `write_events`."""
    return [GaussianEvent(*event) for event in json.loads(kept or b"[]")]


@dataclass(frozen=True)
class Allowance:
    """An approval's ε, which is 0 for an exact study. `data` is a hash of its rows."""

    name: str
    epsilon: float
    delta: float
    data: str

    def spend(
        self,
        account: Account,
        run: int,
        events: Sequence[GaussianEvent],
        later: Sequence[GaussianEvent],
    ) -> None:
        """Count a charge, unless it and those that must follow it pass the approved ε.

        A run keeps to the rows that it began on, also under a later approval.
        """
        if account.recall(key := f"run/{run}/data") not in (None, self.data.encode()):
            raise Refusal(DATA_CHANGED, "this run began on other data than the approval is for")
        spent = [*self._spent(account), *events]
        if not spent_epsilon([*spent, *later], self.delta) <= self.epsilon:
            detail = f"this would pass the ε of {self.epsilon:g} that was approved"
            raise Refusal(APPROVAL_USED, detail)
        account.keep(f"approval/{self.name}/spent", write_events(spent))
        account.keep(key, self.data.encode())

    def hold_to(self, account: Account, execution: int, *, begins: bool) -> None:
        """Refuse a second execution, or one that began on other rows. `begins` claims this one."""
        claims = {
            f"approval/{self.name}/execution": str(execution),
            f"execution/{execution}/data": self.data,
        }
        refusals = (
            Refusal(APPROVAL_USED, "the approval was for one execution, and another has had it"),
            Refusal(DATA_CHANGED, "this execution began on other data than the approval is for"),
        )
        for (key, value), refusal in zip(claims.items(), refusals, strict=True):
            if account.recall(key) not in (None, value.encode()):
                raise refusal
            if begins:
                account.keep(key, value.encode())

    def is_used(self, account: Account) -> bool:
        """Tell whether anything has been answered under it."""
        return bool(self._spent(account) or account.recall(f"approval/{self.name}/execution"))

    def _spent(self, account: Account) -> list[GaussianEvent]:
        return read_events(account.recall(f"approval/{self.name}/spent"))
