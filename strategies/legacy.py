"""The secure strategies for Flower's legacy API, `flwr.server.strategy`."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from flwr.app import RecordDict
from flwr.common import (
    Code,
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    GetParametersIns,
    Parameters,
    Scalar,
    Status,
)
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg, Strategy

from flower_secure.averaging.mean import Mean
from flower_secure.errors import MismatchError, RoundError
from flower_secure.flower import envelope
from flower_secure.flower.envelope import Keys
from flower_secure.flower.records import from_parameters, to_parameters
from flower_secure.flower.runtime import recorddict_compat as compat
from flower_secure.flower.strategy_calls import flower_asks_for_first_model, grid_of, legacy_rounds
from flower_secure.protocol.link import NO_MOD
from flower_secure.strategies.checking import Progress, naming_absences, without
from flower_secure.strategies.core import StrategyCore, UsesPaillier, UsesSecretSharing, widen
from flower_secure.strategies.courier import limit_exchanges
from flower_secure.strategies.driver import Assignment, Driver
from flower_secure.strategies.trial import Returned
from flower_secure.strategies.wrapped import layers
from flower_secure.sums.messages import TRAIN, parts_of

__all__ = ["PaillierStrategy", "SecretShareStrategy", "SecureStrategy"]

_log = logging.getLogger("flwr.secure")

_DONE = Status(Code.OK, "Success")
_LOSS = "the loss"

Instruction = TypeVar("Instruction", FitIns, EvaluateIns)
Scalars = dict[str, Scalar]


class SecureStrategy(StrategyCore[Strategy], Strategy):
    """`flower_secure.strategies.SecureStrategy`, around a legacy strategy."""

    _default, _base, _hook = FedAvg, Strategy, "aggregate_fit"

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        """Return the checkpoint's parameters, else the wrapped strategy's.

        Flower's own loops, which would go on to ask a site, get a site's in place of None.
        """
        self._progress = Progress()
        initial = self.strategy.initialize_parameters(client_manager)
        resumed = self._resume(None if initial is None else from_parameters(initial))
        if resumed is not None:
            return to_parameters(resumed)
        if initial is None and flower_asks_for_first_model():
            return self._ask_for_model(client_manager)
        return initial

    def evaluate(self, server_round: int, parameters: Parameters) -> tuple[float, Scalars] | None:
        """Let the wrapped strategy evaluate at the coordinator.

        Flower calls this after each round's training, so a run with no model ends here.
        """
        if server_round == legacy_rounds():
            self._progress.require_model(self.strategy)
        if server_round < self._rounds_done:
            return None
        return self.strategy.evaluate(server_round, parameters)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        """Let the wrapped strategy sample the cohort, and ask it for protected updates."""
        if not self._is_due(server_round):
            return []
        plain = self.strategy.configure_fit(server_round, parameters, client_manager)
        tasks = [compat.fitins_to_recorddict(task, keep_input=True) for _, task in plain]
        return self._protect(server_round, TRAIN, plain, tasks)

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        """Let the wrapped strategy sample the cohort, and ask it for protected metrics."""
        if not self._is_due(server_round):
            return []
        plain = self.strategy.configure_evaluate(server_round, parameters, client_manager)
        tasks = [compat.evaluateins_to_recorddict(task, keep_input=True) for _, task in plain]
        return self._protect(server_round, "evaluate", plain, tasks)

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, Scalars]:
        """Open the sum, and hand its mean to the wrapped strategy."""
        driver = self._take_driver()
        if driver is None or (mean := self._open(driver, results)) is None:
            return None, {}

        def call(means: Sequence[Mean]) -> tuple[Parameters | None, Scalars]:
            replies = list(
                zip(self._counted(driver), map(partial(_as_fit, driver), means), strict=False)
            )
            return self.strategy.aggregate_fit(server_round, replies, self._failures(driver, "fit"))

        with closing(driver):
            wrong = self._wrong_metrics(driver, mean, call, _read_fit)
            with naming_absences(self.strategy, self._hook):
                parameters, metrics = call([mean])
            if parameters is not None:
                parameters = to_parameters(self._conclude(driver, from_parameters(parameters)))
        return parameters, {**without(metrics, wrong), **driver.report.metrics()}

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, Scalars]:
        """Open the sum, and hand its mean loss and metrics to the wrapped strategy."""
        driver = self._take_driver()
        if driver is None or (mean := self._open(driver, results)) is None:
            return None, {}
        if envelope.LOSS not in _scalars(mean):
            _log.error("Evaluation has no result: a site's policy does not list the metric 'loss'.")
            return None, {}

        def call(means: Sequence[Mean]) -> tuple[float | None, Scalars]:
            replies = list(
                zip(
                    self._counted(driver), map(partial(_as_evaluation, driver), means), strict=False
                )
            )
            failures = self._failures(driver, "evaluate")
            return self.strategy.aggregate_evaluate(server_round, replies, failures)

        wrong = self._wrong_metrics(driver, mean, call, _read_evaluation)
        with naming_absences(self.strategy, "aggregate_evaluate"):
            loss, metrics = call([mean])
        return None if _LOSS in wrong else loss, without(metrics, wrong)

    def _ask_for_model(self, client_manager: ClientManager) -> Parameters:
        """Do what Flower would, but with a timeout, and with each site in turn."""
        client_manager.sample(1)  # Waits for the first site.
        failure = None
        for proxy in list(client_manager.all().values()):
            limit_exchanges(grid_of(proxy), self._timeout)
            try:
                result = proxy.get_parameters(GetParametersIns({}), timeout=None, group_id=0)
            except ValueError as error:
                failure = error
                continue
            if result.status.code == Code.OK and result.parameters.tensors:
                return result.parameters
        if failure is None:  # No site has a model, and Flower too would start with none.
            return Parameters([], "")
        detail = (
            "no site gave a first model: give the strategy initial_parameters. A site sends one "
            "that is not blank only with SecureMod(allow=['get_parameters']), since it leaves in "
            f"clear. The last site's answer was: {failure}"
        )
        raise RoundError("no-model", detail)

    def _protect(
        self,
        server_round: int,
        purpose: str,
        plain: Sequence[tuple[ClientProxy, Instruction]],
        tasks: Sequence[RecordDict],
    ) -> list[tuple[ClientProxy, Instruction]]:
        if not plain:
            return []
        grid, parameters = grid_of(plain[0][0]), plain[0][1].parameters
        if any(task.parameters != parameters for _, task in plain):
            raise MismatchError("a secure sum needs the same model at every site")
        limit_exchanges(grid, self._timeout)
        self._proxies: Mapping[int, ClientProxy] = {proxy.node_id: proxy for proxy, _ in plain}
        by_site = dict(zip(self._proxies, tasks, strict=True))
        driver = self._begin(
            grid, Assignment(server_round, purpose, from_parameters(parameters), by_site, Keys())
        )
        if not (frames := driver.begin()):
            # Flower calls no aggregate hook for an empty round.
            self._note_outcome(driver, None)
        head = driver.head
        return [
            (proxy, replace(task, config=envelope.write_legacy_config(frame, task.config, head)))
            for proxy, task in plain
            if (frame := frames.get(proxy.node_id))
        ]

    def _open(
        self, driver: Driver[Mean], results: Iterable[tuple[ClientProxy, FitRes | EvaluateRes]]
    ) -> Mean | None:
        mean = driver.finish(
            (proxy.node_id, envelope.read_legacy_reply(result) or NO_MOD)
            for proxy, result in results
        )
        self._note_outcome(driver, mean)
        return mean

    def _counted(self, driver: Driver[Mean]) -> list[ClientProxy]:
        return [self._proxies[site] for site in driver.report.counted]

    def _failures(self, driver: Driver[Mean], kind: str) -> list[Any]:
        report = driver.report
        # FaultTolerantFedAvg would count the mean as one site against all the failures.
        needed = getattr(list(layers(self.strategy))[-1], f"completion_rate_{kind}", None)
        if needed is not None and len(report.counted) / len(report.cohort) >= needed:
            return []
        return [RuntimeError(f"site {site}: {code}") for site, code in report.left_out.items()]


def _as_fit(driver: Driver[Mean], mean: Mean) -> FitRes:
    wide = {name: widen(tensor) for name, tensor in mean.tensors.items() if not parts_of(name)}
    return FitRes(_DONE, to_parameters(wide), int(mean.weight), driver.texts() | _scalars(mean))


def _as_evaluation(driver: Driver[Mean], mean: Mean) -> EvaluateRes:
    metrics = driver.texts() | _scalars(mean)
    return EvaluateRes(_DONE, float(metrics.pop(envelope.LOSS)), int(mean.weight), metrics)


def _read_fit(result: tuple[Parameters | None, Scalars]) -> Returned:
    parameters, metrics = result
    return None if parameters is None else from_parameters(parameters), metrics


def _read_evaluation(result: tuple[float | None, Scalars]) -> Returned:
    loss, metrics = result
    return None, {**metrics, _LOSS: loss}


def _scalars(mean: Mean) -> Scalars:
    return {name: value for name, value in mean.metrics.items() if not isinstance(value, list)}


class SecretShareStrategy(UsesSecretSharing[Strategy], SecureStrategy):
    """`flower_secure.strategies.SecretShareStrategy`, around a legacy strategy."""


class PaillierStrategy(UsesPaillier[Strategy], SecureStrategy):
    """`flower_secure.strategies.PaillierStrategy`, around a legacy strategy."""
