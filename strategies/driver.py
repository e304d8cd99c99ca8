"""Carries the engine's exchanges over a Flower grid.

Flower itself sends the exchange in which the sites work, between a strategy's `configure_*` and
`aggregate_*`. The driver sends those before it in `begin`, and those after it in `finish`.
"""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic

from flwr.app import Error, Message, RecordDict
from flwr.serverapp import Grid

from flower_secure.encoding.model import Model
from flower_secure.errors import MismatchError, RoundError
from flower_secure.flower import envelope
from flower_secure.flower.envelope import Keys, Reply
from flower_secure.flower.records import joined_texts
from flower_secure.flower.runtime import ErrorCode
from flower_secure.protocol.link import (
    NO_MOD,
    NO_REPLY,
    SLOW,
    UNAPPROVED,
    Exchange,
    Outcome,
    Replies,
    Steps,
)
from flower_secure.strategies.courier import Courier
from flower_secure.strategies.membership import Auditing
from flower_secure.sums.coordinator import Call, Coordinator
from flower_secure.sums.messages import TRAIN
from flower_secure.sums.round import RoundReport
from flower_secure.trust.audit.chain import ChainEnd

_log = logging.getLogger("flwr.secure")

# Deployment reports an app's exception under either code.
_APP_FAILED = (ErrorCode.CLIENT_APP_RAISED_EXCEPTION, ErrorCode.LOAD_CLIENT_APP_EXCEPTION)
# An app refuses a type for which it has no function before any mod runs.
_UNREGISTERED = re.compile(r"No \w+ function registered with name")
# A site that is stuck must not find hours of greetings waiting for it.
_PROBE_SECONDS = 120.0

_RAISED, _MOD_ORDER = "raised", "mod-order"

Answers = Iterable[tuple[int, Reply | str]]


@dataclass(frozen=True)
class Assignment:
    """What the wrapped strategy wants done in one round."""

    round: int
    message_type: str
    model: Model
    tasks: Mapping[int, RecordDict]
    keys: Keys
    everyone: bool = False

    @property
    def purpose(self) -> str:
        """The message type without its action."""
        return self.message_type.partition(".")[0]

    def instructions(self) -> bytes:
        """Hash what is sent with the model, which pinned sites require to be the same for all."""
        digests = {
            envelope.instructions_digest(task, self.keys, self.message_type, str(self.round))
            for task in self.tasks.values()
        }
        if len(digests) > 1:
            raise MismatchError("with a roster, every site must be sent the same config")
        return digests.pop()


class Driver(Generic[Outcome]):
    """One round's training, evaluation or query. `steps` starts it in the engine.

    A round that trained is logged by `close`, since the wrapped strategy has yet to make its model.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        steps: Callable[[Call], Steps[Outcome]],
        grid: Grid,
        assignment: Assignment,
        timeout: float,
        auditing: Auditing | None = None,
    ) -> None:
        self.assignment, self.run_id = assignment, grid.run.run_id
        self.site_keys = assignment.keys
        self.error: RoundError | None = None
        self._coordinator, self._courier, self._timeout = coordinator, Courier.of(grid), timeout
        answering, self._courier.heard = self._courier.heard, set()
        self.head = b""
        """That of the coordinator's log, which goes along with the latest requests."""
        self._audit = (auditing or Auditing()).log(grid.run.run_id, coordinator.consortium)
        self._site_heads: dict[int, ChainEnd] = {}
        self._outcome_is_due = False
        self._result: Outcome | None = None
        call = Call(
            grid.run.run_id,
            assignment.round,
            assignment.purpose,
            list(assignment.tasks),
            set(grid.get_node_ids()),
            assignment.instructions() if coordinator.pinned else b"",
            assignment.everyone,
            answering,
        )
        self._steps = steps(call)

    @property
    def report(self) -> RoundReport:
        """This round's report."""
        return self._coordinator.reports[-1]

    def begin(self) -> Mapping[int, bytes]:
        """Set up, and return the frames that ask for work: none if the round has failed."""
        exchange = self._advance(None)
        while exchange is not None and not exchange.with_task:
            exchange = self._advance(self._send(exchange))
        return {} if exchange is None else exchange.frames

    def finish(self, answers: Answers) -> Outcome | None:
        """Take the answers to `begin`'s frames, and return the result, or None if it failed."""
        exchange = None if self.error else self._advance(self._frames(answers))
        while exchange is not None:
            exchange = self._advance(self._send(exchange))
        result, self._result = self._result, None
        return result

    def run(self) -> Outcome:
        """Do the whole round, with no help from Flower's loop, or raise RoundError."""
        frames = self.begin()
        result = self.finish(self._answers(Exchange(frames, with_task=True)) if frames else ())
        self.close()
        if result is None:
            raise self.error or RoundError("no-result", "the sum was not opened")
        return result

    def close(self, new_model: Model | None = None, failure: str | None = None) -> None:
        """Log the round's outcome, unless that is done."""
        if self._outcome_is_due:
            self._outcome_is_due = False
            opened, models = self._coordinator.opened, (self.assignment.model, new_model)
            self._audit.outcome(self.report, opened, self._site_heads, models, failure)

    def texts(self) -> dict[str, Any]:
        """Join what the counted sites chose to send in clear."""
        shared = self.report.shared
        return joined_texts(shared[site] for site in self.report.counted if site in shared)

    def messages(self, frames: Mapping[int, bytes], with_task: bool) -> list[Message]:
        """Address the frames."""
        work = self.assignment

        def records(site: int) -> RecordDict | None:
            if with_task or site not in self._courier.reads_config:
                return work.tasks[site] if with_task else None
            # A key holder may be outside the round.
            task = work.tasks.get(site) or next(iter(work.tasks.values()))
            return envelope.configs_of(task, blank=site not in self._courier.has_mod)

        return [
            Message(
                envelope.write_request(frame, records(site), work.keys, self.head),
                dst_node_id=site,
                message_type=work.message_type,
                ttl=self._timeout,
                group_id=str(work.round),
            )
            for site, frame in frames.items()
        ]

    def _advance(self, replies: Replies | None) -> Exchange | None:
        work = self.assignment
        try:
            exchange = next(self._steps) if replies is None else self._steps.send(replies)
        except StopIteration as done:
            self._result = done.value
            if work.purpose != TRAIN:
                self.close()
        except RoundError as error:
            self.error, self._outcome_is_due = error, True
            _log.error("Round %d (%s) has no result. %s.", work.round, work.purpose, error)
            self.close(failure=error.code)
        except BaseException as error:
            self.close(failure="mismatch" if isinstance(error, MismatchError) else "stopped")
            raise
        else:
            self.head = self._audit.asking(self.report, exchange).to_bytes()
            self._outcome_is_due = True
            return exchange
        return None

    def _send(self, exchange: Exchange) -> Replies:
        return self._frames(self._answers(exchange))

    def _answers(self, exchange: Exchange) -> Answers:
        """A mod before ours may read the config of every message. Such a site is sent it again."""
        courier, again = self._courier, {}
        for site, answer in self._carry(exchange):
            if answer == _RAISED and not (exchange.with_task or site in courier.reads_config):
                again[site] = exchange.frames[site]
            else:
                yield site, answer
        if again:
            courier.reads_config |= again.keys()
            yield from self._carry(Exchange(again, with_task=False))

    def _carry(self, exchange: Exchange) -> Answers:
        timeout = min(self._timeout, _PROBE_SECONDS) if exchange.is_enough() else self._timeout
        messages = self.messages(exchange.frames, exchange.with_task)
        for message in messages:
            message.metadata.ttl = timeout
        for reply in self._courier.carry(messages, timeout, exchange.is_enough):
            yield from read_replies([reply]) if isinstance(reply, Message) else [(reply, SLOW)]

    def _frames(self, answers: Answers) -> Replies:
        for site, answer in answers:
            if answer == _RAISED:
                # `secure_mod` lets no exception through, so this was another mod's.
                answer = _MOD_ORDER if site in self._courier.has_mod else NO_MOD
            if isinstance(answer, str):
                yield site, answer
                continue
            self._courier.has_mod.add(site)
            self.site_keys = answer.keys or self.site_keys
            if (head := ChainEnd.from_bytes(answer.head)) is not None:
                self._site_heads[site] = head
            if answer.shared:
                self.report.shared[site] = answer.shared
            yield site, answer.frame


def read_replies(replies: Iterable[Message]) -> Iterator[tuple[int, Reply | str]]:
    """Pair each reply's sender with its content, or with the code of its failure."""
    for reply in replies:
        site = reply.metadata.src_node_id
        if not reply.has_error():
            yield site, envelope.read_reply(reply.content) or NO_MOD
        else:
            yield site, _failure_code(reply.error)


def _failure_code(error: Error) -> str:
    reason = error.reason or ""
    if error.code == ErrorCode.INVALID_FAB:
        return UNAPPROVED
    if reason.startswith(envelope.NAME):
        return "site-error"
    if error.code == ErrorCode.MOD_FAILED_PRECONDITION:
        return _MOD_ORDER
    if error.code not in _APP_FAILED:
        return NO_REPLY
    return envelope.NO_HANDLER if _UNREGISTERED.search(reason) else _RAISED
