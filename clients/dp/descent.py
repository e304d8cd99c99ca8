"""How noised gradients move the weights: plain SGD, or the user's optimiser and schedule."""

import inspect
import json
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from flwr.app import ConfigRecord, Context
from torch import Tensor, nn
from torch.optim import Optimizer, SparseAdam
from torch.optim.lr_scheduler import LRScheduler

from flower_secure.clients.dp.model import as_array
from flower_secure.errors import SettingError
from flower_secure.flower.records import to_model, to_record

MakesOptimizer = Optimizer | Callable[[list[nn.Parameter]], Optimizer]
MakesScheduler = LRScheduler | Callable[[Optimizer], LRScheduler]


class Descent:
    """Plain SGD on the user's own parameters, which never meet the rows."""

    def __init__(self, parameters: Sequence[nn.Parameter], learning_rate: float) -> None:
        self.parameters, self._learning_rate = parameters, learning_rate

    def require_unused(self) -> None:
        """Refuse state that may come from gradients without noise."""

    def resume(self, steps: int) -> None:
        """Go on after so many steps of earlier rounds."""

    @torch.no_grad()
    def step(self, gradient_sum: Tensor, batch_size: float) -> None:
        """Take one step against a noised sum."""
        for parameter, part in zip(self.parameters, self._parts(gradient_sum), strict=True):
            parameter.sub_(part, alpha=self._learning_rate / batch_size)

    def keep(self) -> None:
        """Store what the next round needs."""

    def _parts(self, flat: Tensor) -> list[Tensor]:
        parts = flat.to(self.parameters[0]).split_with_sizes([p.numel() for p in self.parameters])
        return [part.view(p.shape) for p, part in zip(self.parameters, parts, strict=True)]


class OptimizerDescent(Descent):
    """Its state follows from noised gradients alone, and is kept for the run in `context.state`."""

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        learning_rate: float | None,
        optimizer: MakesOptimizer,
        scheduler: MakesScheduler | None,
        context: Context,
    ) -> None:
        self.parameters, self._state = parameters, context.state
        self._key = f"flower-secure.dp.{context.run_id}.optimizer"
        self._optimizer = _built("optimizer", optimizer, Optimizer, list(parameters))
        _check_optimizer(self._optimizer, parameters)
        if learning_rate is not None:
            if isinstance(optimizer, Optimizer):
                raise SettingError(
                    "learning_rate", learning_rate, "left to the optimizer that is given"
                )
            for group in self._optimizer.param_groups:
                group["lr"] = learning_rate
        self._scheduler = scheduler and _built(
            "lr_scheduler", scheduler, LRScheduler, self._optimizer
        )
        if self._scheduler is not None:
            _check_scheduler(self._scheduler, self._optimizer)

    def require_unused(self) -> None:
        # The run's own state replaces any other. Some optimisers begin with state, at step 0.
        states = () if self._key in self._state else self._optimizer.state.values()
        if any(state and state.get("step", 1) for state in states):
            allowed = "one that has taken no step, since its state could hold gradients of the rows"
            raise SettingError("optimizer", type(self._optimizer).__name__, allowed)

    def resume(self, steps: int) -> None:
        # A frozen parameter's gradient from outside would be applied at every step.
        self._optimizer.zero_grad()
        if self._key in self._state:
            values: dict[str, Any] = json.loads(str(self._state[f"{self._key}.numbers"]["json"]))
            arrays = to_model(self._state.array_records[self._key])
            state: dict[int, dict[str, Any]] = {}
            for key, value in (values | {k: torch.tensor(v) for k, v in arrays.items()}).items():
                place, _, name = key.partition("/")
                state.setdefault(int(place), {})[name] = value
            self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": state})
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That the optimiser has not stepped in this process.
            while self._scheduler is not None and _steps_taken(self._scheduler) < steps:
                _advance(self._scheduler)

    def step(self, gradient_sum: Tensor, batch_size: float) -> None:
        for parameter, part in zip(
            self.parameters, self._parts(gradient_sum / batch_size), strict=True
        ):
            parameter.grad = part
        self._optimizer.step()
        for parameter in self.parameters:
            parameter.grad = None
        if self._scheduler is not None:
            _advance(self._scheduler)

    def keep(self) -> None:
        state = self._optimizer.state_dict()["state"]
        flat = {f"{at}/{name}": value for at, own in state.items() for name, value in own.items()}
        tensors = {key: as_array(value) for key, value in flat.items() if isinstance(value, Tensor)}
        numbers = {k: v for k, v in flat.items() if v is None or isinstance(v, int | float)}
        self._state[self._key] = to_record(tensors)
        self._state[f"{self._key}.numbers"] = ConfigRecord({"json": json.dumps(numbers)})


def _steps_taken(scheduler: LRScheduler) -> int:
    return getattr(scheduler, "last_epoch", 0)


def _advance(scheduler: LRScheduler) -> None:
    """`ChainedScheduler` does not count its own steps."""
    taken = _steps_taken(scheduler)
    scheduler.step()
    scheduler.last_epoch = taken + 1


def _built(name: str, given: Any, kind: type[Any], argument: object) -> Any:
    allowed = f"a torch {kind.__name__}, or a class or function that makes one from one argument"
    try:
        made = given if isinstance(given, kind) else given(argument)
    except TypeError as error:
        raise SettingError(name, type(given).__name__, f"{allowed} ({error})") from None
    if not isinstance(made, kind):
        raise SettingError(name, type(made).__name__, allowed)
    return made


def _check_optimizer(optimizer: Optimizer, parameters: Sequence[nn.Parameter]) -> None:
    name = type(optimizer).__name__
    if isinstance(optimizer, SparseAdam) or _needs_arguments(optimizer.step):
        allowed = "one that steps from dense gradients alone, since it must not see the rows again"
        raise SettingError("optimizer", name, allowed)
    own = {p for group in optimizer.param_groups for p in group["params"] if p.requires_grad}
    if own != {*parameters}:
        raise SettingError("optimizer", name, "one of all this model's trainable parameters")


def _check_scheduler(scheduler: LRScheduler, optimizer: Optimizer) -> None:
    if scheduler.optimizer is not optimizer or _needs_arguments(scheduler.step):
        allowed = "one of this optimizer that needs no metric, since a loss has no noise"
        raise SettingError("lr_scheduler", type(scheduler).__name__, allowed)


def _needs_arguments(step: Callable[..., object]) -> bool:
    parameters = inspect.signature(step).parameters.values()
    return any(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
