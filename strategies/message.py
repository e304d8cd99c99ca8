"""The secure strategies for Flower's message API."""

import inspect
import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result, Strategy

from flower_secure.averaging.mean import Mean
from flower_secure.errors import MismatchError
from flower_secure.flower import envelope
from flower_secure.flower.envelope import Keys
from flower_secure.flower.records import MeanRecords, further_records, to_array, to_model, to_record
from flower_secure.flower.runtime import ErrorCode
from flower_secure.flower.strategy_calls import with_hooks
from flower_secure.protocol.link import Steps
from flower_secure.strategies.checking import Progress, naming_absences, without
from flower_secure.strategies.core import (
    StrategyCore,
    UsesPaillier,
    UsesSecretSharing,
    checked_timeout,
    widen,
)
from flower_secure.strategies.courier import limit_exchanges, limit_sampling
from flower_secure.strategies.driver import Assignment, Driver, read_replies
from flower_secure.strategies.trial import Returned
from flower_secure.strategies.wrapped import layers
from flower_secure.sums.bounded import coordinator as bounded
from flower_secure.sums.bounded.inquiry import Ask, Execution, Inquiry, Sum
from flower_secure.sums.coordinator import Call
from flower_secure.sums.messages import QUERY, TRAIN, parts_of, shown

_log = logging.getLogger("flwr.secure")

_HOOKS = ("configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate")

EvaluateFn = Callable[[int, ArrayRecord], MetricRecord | None]


class SecureStrategy(StrategyCore[Strategy], Strategy):
    """The general form of the secure strategies, in which `protocol` names the protocol."""

    _default, _base, _hook = FedAvg, Strategy, "aggregate_train"

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int | None = None,
        timeout: float | None = None,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: EvaluateFn | None = None,
        **extras: Any,
    ) -> Result:
        """Run the wrapped strategy's own loop. Raises RoundError if no round gave a model."""
        if timeout is not None:
            self._timeout = checked_timeout(timeout)
        limit_exchanges(grid, self._timeout)
        resumed = self._resume(to_model(initial_arrays))
        self._progress = Progress()

        def evaluate_new(server_round: int, arrays: ArrayRecord) -> MetricRecord | None:
            due = evaluate_fn is not None and server_round >= self._rounds_done
            return evaluate_fn(server_round, arrays) if evaluate_fn and due else None

        loop = self._stand_in().start
        takes_timeout = timeout is not None or _takes(loop, "timeout")
        # An overriding `start` may lack some of these, or have defaults of its own.
        options: dict[str, Any] = {
            "num_rounds": num_rounds,
            "timeout": self._timeout if takes_timeout else None,
            "train_config": train_config,
            "evaluate_config": evaluate_config,
            "evaluate_fn": evaluate_new if evaluate_fn else None,
        }
        given = {name: value for name, value in options.items() if value is not None}
        arrays = initial_arrays if resumed is None else to_record(resumed)
        result = loop(grid, arrays, **given, **extras)
        self._progress.require_model(self.strategy)
        if resumed is not None and isinstance(result, Result) and not result.arrays:
            result.arrays = to_record(resumed)
        return result

    def _stand_in(self) -> Strategy:
        """Return the wrapped strategy with our hooks in place, since it may override `start`."""
        hooks = {name: getattr(self, name) for name in (*_HOOKS, "summary")}
        return with_hooks(self.strategy, type(self).__name__, hooks)

    def summary(self) -> None:
        """Log the configuration."""
        _log.info("\t├──> Secure aggregation around %s", type(self.strategy).__name__)
        self.strategy.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Let the wrapped strategy sample the cohort, and ask it for protected updates."""
        return self._configure(TRAIN, server_round, arrays, config, grid)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Let the wrapped strategy sample the cohort, and ask it for protected metrics."""
        return self._configure("evaluate", server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Open the sum, and hand its mean to the wrapped strategy."""
        driver = self._take_driver()
        if driver is None or (mean := self._open(driver, replies)) is None:
            return None, None

        def call(means: Sequence[Mean]) -> tuple[ArrayRecord | None, MetricRecord | None]:
            return self.strategy.aggregate_train(server_round, _as_replies(driver, means))

        with closing(driver):
            wrong = self._wrong_metrics(driver, mean, call, _read_training)
            with naming_absences(self.strategy, self._hook):
                arrays, metrics = call([mean])
            if arrays is not None:
                updated = to_model(arrays)
                for name, tensor in self._conclude(driver, updated).items():
                    if tensor is not updated[name]:
                        arrays[name] = to_array(tensor)
        return arrays, MetricRecord({**without(metrics or {}, wrong), **driver.report.metrics()})

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Open the sum, and hand its mean metrics to the wrapped strategy."""
        driver = self._take_driver()
        if driver is None or (mean := self._open(driver, replies)) is None:
            return None

        def call(means: Sequence[Mean]) -> MetricRecord | None:
            return self.strategy.aggregate_evaluate(server_round, _as_replies(driver, means))

        wrong = self._wrong_metrics(driver, mean, call, lambda metrics: (None, metrics or {}))
        with naming_absences(self.strategy, "aggregate_evaluate"):
            metrics = call([mean])
        return MetricRecord(without(metrics, wrong)) if metrics and wrong else metrics

    def query(self, grid: Grid, config: ConfigRecord, everyone: bool = True) -> MetricRecord:
        """Sum what the sites' `@app.query()` functions return, outside the rounds of training.

        Replies with no weight give totals, and others weighted means. With several MetricRecords,
        a name is RECORD.NAME. Sites without a ledger answer only if `everyone` connected must be
        in the sum.
        Raises RoundError if it cannot be opened.
        """
        mean = self._averaging(grid, self._query(grid, config, everyone)).run()
        totals = {shown(name): value for name, value in mean.metrics.items()}
        return MetricRecord({**totals, Keys.weight: mean.weight})

    def add_up(
        self,
        grid: Grid,
        config: ConfigRecord,
        inquiry: Inquiry,
        execution: Execution,
        asks: Sequence[Ask],
    ) -> list[Sum]:
        """Open one bounded sum of all connected sites. It serves this package's analyses."""
        coordinator, assignment = self._coordinator, self._query(grid, config, everyone=True)

        def steps(call: Call) -> Steps[list[Sum]]:
            least = coordinator.options.min_sites
            return bounded.add_up(coordinator, call, inquiry, execution, asks, least)

        return Driver(coordinator, steps, grid, assignment, self._timeout, self._auditing).run()

    def _query(self, grid: Grid, config: ConfigRecord, everyone: bool) -> Assignment:
        tasks = dict.fromkeys(grid.get_node_ids(), RecordDict({Keys.config: config}))
        number = 1 + sum(report.purpose == QUERY for report in self.reports)
        return Assignment(number, QUERY, {}, tasks, Keys(), everyone)

    def _configure(
        self,
        purpose: str,
        server_round: int,
        arrays: ArrayRecord,
        config: ConfigRecord,
        grid: Grid,
    ) -> list[Message]:
        if not self._is_due(server_round):
            return []
        configure = getattr(self.strategy, f"configure_{purpose}")
        with limit_sampling(grid, self._timeout):
            plain: list[Message] = list(configure(server_round, arrays, config, grid))
        if not plain:
            return []
        inner = list(layers(self.strategy))[-1]
        keys = Keys(
            arrays=getattr(inner, "arrayrecord_key", Keys.arrays),
            config=getattr(inner, "configrecord_key", Keys.config),
            weight=getattr(inner, "weighted_by_key", Keys.weight),
        )
        sent = [_global_model(message.content, keys) for message in plain]
        kinds = {message.metadata.message_type for message in plain}
        if len(kinds) > 1 or any(record is not sent[0] and record != sent[0] for record in sent):
            raise MismatchError("a secure sum needs the same model and message type at every site")
        tasks = {message.metadata.dst_node_id: message.content for message in plain}
        if len(tasks) < len(plain):
            raise MismatchError("a secure sum takes one message for each site, and a site got two")
        assignment = Assignment(server_round, kinds.pop(), to_model(sent[0]), tasks, keys)
        if assignment.purpose != purpose:
            raise MismatchError(
                f"configure_{purpose} must send messages of type {purpose!r} or "
                f"'{purpose}.ACTION', not {assignment.message_type!r}"
            )
        driver = self._begin(grid, assignment)
        return driver.messages(driver.begin(), with_task=True)

    def _open(self, driver: Driver[Mean], replies: Iterable[Message]) -> Mean | None:
        mean = driver.finish(read_replies(replies))
        self._note_outcome(driver, mean)
        return mean


def _as_replies(driver: Driver[Mean], means: Sequence[Mean]) -> list[Message]:
    """Return each mean as one reply, and an error for each site that was left out."""
    keys, work = driver.site_keys, driver.assignment

    def request(site: int) -> Message:
        return Message(RecordDict(), dst_node_id=site, message_type=work.message_type)

    texts = {
        name: ConfigRecord({name: value}) if isinstance(value, str | bytes) else value
        for name, value in driver.texts().items()
    }
    replies = []
    for site, mean in zip(driver.report.counted, means, strict=False):
        metrics = {name: value for name, value in mean.metrics.items() if not parts_of(name)}
        own: dict[str, Any] = {
            keys.metrics: MetricRecord({**metrics, work.keys.weight: mean.weight})
        }
        if work.purpose == TRAIN:
            names = [name for name in mean.tensors if not parts_of(name)]
            # Popping frees each tensor as soon as it is written.
            own[keys.arrays] = ArrayRecord({n: to_array(widen(mean.tensors.pop(n))) for n in names})
        further = {**texts, **further_records(mean.metrics, mean.tensors)}
        content = MeanRecords(own | further | own, further.keys() - own.keys())
        replies.append(Message(content, reply_to=request(site)))
    return replies + [
        Message(Error(ErrorCode.MOD_FAILED_PRECONDITION, code), reply_to=request(site))
        for site, code in driver.report.left_out.items()
    ]


def _read_training(result: tuple[ArrayRecord | None, MetricRecord | None]) -> Returned:
    arrays, metrics = result
    return None if arrays is None else to_model(arrays), metrics or {}


def _takes(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(each.name == name or each.kind is each.VAR_KEYWORD for each in parameters)


def _global_model(content: RecordDict, keys: Keys) -> ArrayRecord:
    if (name := envelope.find_arrays(content, keys.arrays)) is None and content.array_records:
        raise MismatchError(f"of the strategy's ArrayRecords, the model must be {keys.arrays!r}")
    return ArrayRecord() if name is None else content.array_records[name]


class SecretShareStrategy(UsesSecretSharing[Strategy], SecureStrategy):
    """Wraps a strategy so that the coordinator sees only the sum of masked updates.

    See `SecureStrategy` for the parameters.
    """


class PaillierStrategy(UsesPaillier[Strategy], SecureStrategy):
    """Wraps a strategy so that only the sum of encrypted updates is ever decrypted.

    It takes the parameters of `SecureStrategy`, and these.

    Parameters
    ----------
    threshold
        How many key holders it takes to decrypt. By default, a majority.
    key_bits
        2048, 3072 or 4096.
    scheme
        "packed" encrypts every value. "lattice", for large models, encrypts only the key of a
        Ring-LWE mask: it adds that assumption, and keeps the mean within 1e-5.
    """
