"""The coordinator's view of the network: it yields requests and is sent the replies."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from flower_secure.errors import MismatchError, WireError
from flower_secure.protocol import wire
from flower_secure.protocol.messages import Declined, Plan
from flower_secure.protocol.wire import Expected, Frame, Message

NO_REPLY = "no-reply"
SLOW = "slow"
DAMAGED = "damaged-reply"
NO_MOD = "no-mod"
WRONG_VERSION = "wrong-version"
WRONG_ROSTER = "wrong-roster"
KEY_LOST = "key-lost"
UNAPPROVED = "unapproved-bundle"
UNAPPROVED_JOB = "unapproved-job"
APPROVAL_USED = "approval-used"
DATA_CHANGED = "data-changed"


@dataclass(frozen=True)
class Exchange:
    """One request for each of some sites. `with_task` sends the model and config along."""

    frames: Mapping[int, bytes]
    with_task: bool = False
    example: Message | None = None
    """One of the requests. All are of its type, and of its plan."""
    is_enough: Callable[[], bool] = lambda: False
    """Whether the replies that were handed in so far would do. The rest may then be `SLOW`."""


@dataclass(frozen=True)
class Opened:
    """A sum that was opened. One that anyone can check has a transcript, and its values' hash."""

    plan: Plan
    sites: tuple[int, ...]
    transcript: Message | None = None
    digest: bytes = b""


# A reply is a frame, or the code of what went wrong on the way.
Replies = Iterable[tuple[int, Frame | str]]
Outcome = TypeVar("Outcome")
Steps = Generator[Exchange, Replies, Outcome]


@dataclass
class Link:
    """Sends typed requests for one round, sorts the replies and counts the cost."""

    online: Collection[int]
    task_bytes: int = 0
    failures: dict[int, str] = field(default_factory=dict)
    """Each site's latest failure."""
    silent: set[int] = field(default_factory=set)
    """The sites that were waited for to the end, and have not answered since."""
    tasked: set[int] = field(default_factory=set)
    """The sites that were sent the model and config, and so may have read their rows."""
    exchanges: int = 0
    bytes_up: Counter[int] = field(default_factory=Counter)
    bytes_down: Counter[int] = field(default_factory=Counter)
    traffic: dict[str, Counter[str]] = field(default_factory=dict)
    """All sites' bytes "up" and "down", by phase."""
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    evidence: list[Message] = field(default_factory=list)
    """Transcripts of the sums that anyone can check, until those are in `opened`."""
    opened: list[Opened] = field(default_factory=list)
    version_error: MismatchError | None = None

    def ask(
        self,
        requests: Mapping[int, Message],
        *expected: type[Expected],
        with_task: bool = False,
        enough: Callable[[Mapping[int, Expected]], bool] | None = None,
    ) -> Steps[dict[int, Expected]]:
        """Return the first sound reply of each site that sent one.

        With `enough`, not every reply is needed, and silent sites are asked only as a last resort.
        """
        answers: dict[int, Expected] = {}
        spare = {site: requests[site] for site in requests if enough and site in self.silent}
        usual = {site: request for site, request in requests.items() if site not in spare}

        def is_enough() -> bool:
            return enough is not None and enough(answers)

        if usual or not spare:
            yield from self._exchange(usual, expected, answers, is_enough, with_task)
        if spare and not is_enough():
            yield from self._exchange(spare, expected, answers, is_enough, with_task)
        return answers

    def probe(
        self, requests: Mapping[int, Message], expected: type[Expected], needed: int
    ) -> Steps[dict[int, Expected]]:
        """Ask silent sites whether they are back, and wait long only for so many of them."""
        answers: dict[int, Expected] = {}
        yield from self._exchange(requests, (expected,), answers, lambda: len(answers) >= needed)
        self.failures.update(dict.fromkeys(self.silent & requests.keys(), NO_REPLY))
        return answers

    def _exchange(
        self,
        requests: Mapping[int, Message],
        expected: tuple[type[Expected], ...],
        answers: dict[int, Expected],
        is_enough: Callable[[], bool],
        with_task: bool = False,
    ) -> Steps[None]:
        distinct = {id(request): request for request in requests.values()}
        encoded = {key: wire.encode(request) for key, request in distinct.items()}
        frames = {site: encoded[id(request)] for site, request in requests.items()}
        self.exchanges += 1
        self.tasked.update(frames if with_task else ())
        along = self.task_bytes if with_task else 0
        sent = {site: len(frame) + along for site, frame in frames.items()}
        self.bytes_down.update(sent)
        phase = "train" if with_task else "open" if "train" in self.traffic else "setup"
        traffic = self.traffic.setdefault(phase, Counter(up=0, down=0))
        traffic["down"] += sum(sent.values())
        problems, unheard = dict.fromkeys(frames, NO_REPLY), set(frames)
        example = next(iter(requests.values()), None)
        for site, reply in (yield Exchange(frames, with_task, example, is_enough)):
            if site not in problems:
                continue
            unheard.discard(site)
            if not (isinstance(reply, str) and reply == SLOW):
                self.silent.discard(site)
            if not isinstance(reply, str):
                self.bytes_up[site] += len(reply)
                traffic["up"] += len(reply)
            answer = reply if isinstance(reply, str) else self._read(site, reply, frames, expected)
            if isinstance(answer, str):
                problems[site] = answer
            else:
                answers[site] = answer
                del problems[site]
        self.failures.update(problems)
        self.silent |= unheard

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Add the time spent in the block to a phase."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[phase] += time.perf_counter() - start

    def explain(self, sites: Iterable[int]) -> str:
        """Say why those of the sites that failed did, by count."""
        codes = Counter(self.failures[site] for site in sites if site in self.failures)
        return ", ".join(f"{count} × {code}" for code, count in codes.items()) or "none failed"

    def _read(
        self,
        site: int,
        reply: Frame,
        requests: Mapping[int, bytes],
        expected: tuple[type[Expected], ...],
    ) -> Expected | str:
        try:
            answer = wire.decode(
                reply, Declined, *expected, reply_to=wire.digest_of(requests[site])
            )
        except WireError:
            return DAMAGED
        except MismatchError as error:
            self.version_error = error
            return WRONG_VERSION
        if isinstance(answer, expected):
            return answer
        return answer.code if isinstance(answer, Declined) else DAMAGED
