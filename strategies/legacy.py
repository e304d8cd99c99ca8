"""The secure strategies for Flower's legacy API, `flwr.server.strategy`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from flwr.app import RecordDict
from flwr.common import Code, EvaluateIns, EvaluateRes, FitIns, FitRes, Parameters, Scalar, Status
from flwr.compat.common import recorddict_compat as compat
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg, Strategy

from flower_secure.encoding.model import Model
from flower_secure.errors import MismatchError
from flower_secure.protocol.link import NO_MOD
from flower_secure.records import envelope
from flower_secure.records.arrays import to_model, to_record
from flower_secure.records.envelope import Keys
from flower_secure.rounds.averaging import Mean
from flower_secure.rounds.messages import TRAIN
from flower_secure.strategies.core import SecureStrategy, UsesPaillier, UsesSecretSharing, widen
from flower_secure.strategies.driver import Assignment, Driver
from flower_secure.strategies.wrappable import layers

__all__ = ["PaillierStrategy", "SecretShareStrategy"]

_DONE = Status(Code.OK, "Success")

Instruction = TypeVar("Instruction", FitIns, EvaluateIns)
Scalars = dict[str, Scalar]


class _LegacyStrategy(SecureStrategy[Strategy], Strategy):
    _default, _base, _hook = FedAvg, Strategy, "aggregate_fit"

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        """Return the wrapped strategy's initial parameters, or the checkpoint's."""
        initial = self.strategy.initialize_parameters(client_manager)
        resumed = self._resume(None if initial is None else _to_model(initial))
        if resumed is None:
            return initial
        parameters, inner = _to_parameters(resumed), list(layers(self.strategy))[-1]
        # FedAvgM keeps the current model under this name.
        if getattr(inner, "initial_parameters", None) is not None:
            inner.initial_parameters = parameters
        return parameters

    def evaluate(self, server_round: int, parameters: Parameters) -> tuple[float, Scalars] | None:
        """Let the wrapped strategy evaluate at the coordinator."""
        if server_round < self._rounds_done:
            return None
        return self.strategy.evaluate(server_round, parameters)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        """Let the wrapped strategy sample the cohort, and ask it for protected updates."""
        if server_round <= self._rounds_done:
            return []
        plain = self.strategy.configure_fit(server_round, parameters, client_manager)
        tasks = [compat.fitins_to_recorddict(task, keep_input=True) for _, task in plain]
        return self._protect(server_round, TRAIN, plain, tasks)

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        """Let the wrapped strategy sample the cohort, and ask it for protected metrics."""
        if server_round <= self._rounds_done:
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
        wide = {name: widen(tensor) for name, tensor in mean.tensors.items()}
        result = FitRes(_DONE, _to_parameters(wide), int(mean.weight), _scalars(mean))
        parameters, metrics = self.strategy.aggregate_fit(
            server_round, [(self._speaker(driver), result)], self._failures(driver, "fit")
        )
        if parameters is not None:
            parameters = _to_parameters(self._conclude(driver, _to_model(parameters)))
        return parameters, {**metrics, **driver.report.metrics()}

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
        metrics = _scalars(mean)
        result = EvaluateRes(_DONE, float(metrics.pop(envelope.LOSS)), int(mean.weight), metrics)
        return self.strategy.aggregate_evaluate(
            server_round, [(self._speaker(driver), result)], self._failures(driver, "evaluate")
        )

    def _protect(
        self,
        server_round: int,
        purpose: str,
        plain: Sequence[tuple[ClientProxy, Instruction]],
        tasks: Sequence[RecordDict],
    ) -> list[tuple[ClientProxy, Instruction]]:
        if not plain:
            return []
        first, parameters = plain[0][0], plain[0][1].parameters
        if not isinstance(first, GridClientProxy):
            raise MismatchError("secure strategies run in a ServerApp, not under start_server")
        if any(task.parameters != parameters for _, task in plain):
            raise MismatchError("a secure sum needs the same model at every site")
        grid = first.grid
        # Flower's legacy loops wait without a limit, and take none from a strategy.
        grid.send_and_receive = partial(grid.send_and_receive, timeout=self._timeout)  # type: ignore[method-assign]
        self._proxies: Mapping[int, ClientProxy] = {proxy.node_id: proxy for proxy, _ in plain}
        by_site = dict(zip(self._proxies, tasks, strict=True))
        driver = self._begin(
            grid, Assignment(server_round, purpose, _to_model(parameters), by_site, Keys())
        )
        if not (frames := driver.begin()):
            # Flower calls no aggregate hook for an empty round.
            self._count_failure(driver)
        return [
            (proxy, replace(task, config=envelope.write_legacy_config(frame, task.config)))
            for proxy, task in plain
            if (frame := frames.get(proxy.node_id))
        ]

    def _open(
        self, driver: Driver, results: Iterable[tuple[ClientProxy, FitRes | EvaluateRes]]
    ) -> Mean | None:
        mean = driver.finish(
            (proxy.node_id, envelope.read_legacy_reply(result) or NO_MOD)
            for proxy, result in results
        )
        self._count_failure(driver)
        return mean

    def _speaker(self, driver: Driver) -> ClientProxy:
        return self._proxies[driver.report.counted[0]]

    def _failures(self, driver: Driver, kind: str) -> list[Any]:
        report = driver.report
        # FaultTolerantFedAvg would count the mean as one site against all the failures.
        needed = getattr(list(layers(self.strategy))[-1], f"completion_rate_{kind}", None)
        if needed is not None and len(report.counted) / len(report.cohort) >= needed:
            return []
        return [RuntimeError(f"site {site}: {code}") for site, code in report.left_out.items()]


def _to_model(parameters: Parameters) -> Model:
    return to_model(compat.parameters_to_arrayrecord(parameters, keep_input=True))


def _to_parameters(model: Model) -> Parameters:
    return compat.arrayrecord_to_parameters(to_record(model), keep_input=True)


def _scalars(mean: Mean) -> Scalars:
    return {name: value for name, value in mean.metrics.items() if not isinstance(value, list)}


class SecretShareStrategy(UsesSecretSharing[Strategy], _LegacyStrategy):
    """`flower_secure.strategies.SecretShareStrategy`, around a legacy strategy."""


class PaillierStrategy(UsesPaillier[Strategy], _LegacyStrategy):
    """`flower_secure.strategies.PaillierStrategy`, around a legacy strategy."""
