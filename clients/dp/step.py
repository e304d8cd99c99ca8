"""The steps of DP-SGD: who may be sampled, a noised sum of their gradients, and the weights' move.

Under local noise a round has several. Under distributed or central noise it has one, whose terms
the round's plan sets.
"""

import inspect
import json
import logging
import warnings
from collections.abc import Callable, Collection, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from flwr.app import ConfigRecord, Context
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn
from torch.optim import Optimizer, SparseAdam
from torch.optim.lr_scheduler import LRScheduler

from flower_secure.clients.dp.budget import BudgetSettings
from flower_secure.clients.dp.clipping import Clipper
from flower_secure.clients.dp.model import as_array, trainable
from flower_secure.clients.dp.reading import number_patients
from flower_secure.clients.dp.rows import Rows
from flower_secure.encoding.model import Model
from flower_secure.errors import Refusal, SettingError
from flower_secure.flower.records import to_model, to_record
from flower_secure.privacy.account import Account
from flower_secure.privacy.ledger import LedgerAccount
from flower_secure.privacy.sum_noise import GRADIENT_SHARE, LEFT_OUT, BatchCounts
from flower_secure.setting_checks import require_count
from flower_secure.sums.handoff import Handoff
from flower_secure.sums.release import Floats, Sums

_log = logging.getLogger("flwr.secure")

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
    """The steps of a user's optimiser.

    Its state follows from noised gradients alone, and is kept for the run in `context.state`.
    """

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


class RoundLimit:
    """A limit on each patient's rounds in the pool, whether sampled or not."""

    def __init__(
        self, limit: int, has_ledger: bool, patients: ArrayLike | Tensor | None, rows: int
    ) -> None:
        require_count("max_rounds_per_patient", limit)
        if patients is None:
            raise SettingError("patients", None, "each row's id under max_rounds_per_patient")
        if not has_ledger:
            allowed = "in the node config, to keep max_rounds_per_patient's counts"
            raise SettingError("dp-ledger", None, allowed)
        self._limit = limit
        self._patients = [_as_text(patient) for patient in number_patients(patients, rows)[0]]

    def admit(self, account: Account) -> NDArray[np.intp]:
        """Count a round, and give the places of the patients who may take part in it."""
        assert isinstance(account, LedgerAccount)
        return np.array(account.admit(self._patients, self._limit), np.intp)


class Pool:
    """The patients of one round, each of whom brings at most `most_rows` rows to a step."""

    def __init__(self, table: Rows, most_rows: int, limit: RoundLimit | None) -> None:
        self._table, self._most_rows, self._limit = table, most_rows, limit
        self._units = np.arange(len(table))

    def __len__(self) -> int:
        return len(self._units)

    def admit(self, account: Account) -> None:
        """Leave out those who have had their rounds, as part of the round's first charge."""
        if self._limit is not None:
            self._units, self._limit = self._limit.admit(account), None

    def noised_size(self, sums: Sums) -> float:
        """Release the number of patients."""
        return float(sums.add(len(self), lambda chosen: np.array([float(len(chosen))]), 1.0)[0])

    def noised_sum(
        self,
        sums: Sums,
        clipper: Clipper,
        lay_out: Callable[[Floats], Floats] = np.asarray,
        weight: float = 1.0,
    ) -> Floats:
        """Release a batch's summed gradients, as `lay_out` places them, and then its counts."""
        bound = clipper.bound / GRADIENT_SHARE

        def clipped_total(chosen: NDArray[np.intp]) -> Floats:
            batch = self._table.select(self._units[chosen], self._most_rows)
            gradients = lay_out(clipper.clipped_sum(batch).cpu().double().numpy())
            total = np.append(gradients, BatchCounts.entries(len(chosen), clipper.left_out, bound))
            # Central noise allows for a rounding of 0.1% of the bound, which no weight scales.
            return total if weight == 1 else (weight - 1e-3) * total

        return sums.add(len(self), clipped_total, weight * bound)


def train_round(sums: Sums, clipper: Clipper, descent: Descent, pool: Pool, size: int) -> int:
    """Move the model's parameters, and the clipper's copies, against noised gradient sums.

    `size` is the public stand-in for the number of units. Return it, or the noised count that
    took its place because it was far too low.
    """
    (event,), parameters, counts = sums.paid, descent.parameters, BatchCounts()
    bound = clipper.bound / GRADIENT_SHARE
    starts = [parameter.detach().clone() for parameter in parameters]
    for _ in range(event.steps):
        noised = pool.noised_sum(sums, clipper)
        counts.add(noised[-2:].tolist(), event.noise_multiplier * bound, bound, event.sample_rate)
        if counts.many_left_out:
            raise Refusal("bad-data", LEFT_OUT)
        if (counted := counts.size(size)) != size:
            _log.warning(
                "The site's size of %d is far too low, so a noised count of %d takes its place.",
                size,
                counted,
            )
            _shorten(parameters, starts, size / counted)
            size = counted
        descent.step(torch.from_numpy(noised[:-2]), event.sample_rate * size)
        clipper.follow(parameters)
    return size


@torch.no_grad()
def _shorten(parameters: Sequence[torch.nn.Parameter], starts: list[Tensor], share: float) -> None:
    """Keep only a share of the way that the round's earlier, overlong steps have gone."""
    for parameter, start in zip(parameters, starts, strict=True):
        parameter.lerp_(start, 1 - share)


def _as_text(patient: object) -> str:
    """Spell 7, 7.0 and "7" alike: a column's type can change when a table gets new rows."""
    if isinstance(patient, bytes):
        return patient.decode(errors="backslashreplace")
    if isinstance(patient, float | np.floating):
        if not float(patient).is_integer():
            raise Refusal("bad-data", "patient ids must be whole numbers or strings")
        return str(int(patient))
    # Any other object might print as its address, and so be a new patient in each process.
    if not isinstance(patient, str | int | np.integer):
        raise Refusal("bad-data", "patient ids must be whole numbers or strings")
    return str(patient)


def require_no_terms(handoff: Handoff | None) -> None:
    """Refuse to add local noise in a round whose plan has noise of its own."""
    if handoff is not None and (terms := handoff.terms) is not None:
        fix = (
            f"give DPClient noise={terms.mode!r}, or remove the strategy's noise"
            if terms.unit == "patient" and terms.mode != "local"
            else "remove the strategy's noise"
        )
        raise _mismatch(
            f"DPClient adds its own noise, and the round has {terms.mode} noise per {terms.unit} "
            f"as well: {fix}"
        )


def require_terms(
    handoff: Handoff | None, mode: str, plan: BudgetSettings, clipping_norm: float
) -> Handoff:
    """Refuse unless the round has noise that is at least as strict as the client's settings."""
    if handoff is None:
        raise _mismatch(f"noise={mode!r} needs the mod: use ClientApp(mods=[secure_mod])")
    if (terms := handoff.terms) is None:
        raise _mismatch(
            f"the round has no noise: set the strategy to {mode} noise, "
            "or give DPClient noise='local'"
        )
    own = {
        "unit": "patient",
        "mode": mode,
        "clipping_norm": clipping_norm,
        "sample_rate": float(plan.sample_rate),
    }
    for name, value in own.items():
        if (theirs := getattr(terms, name)) != value:
            raise _mismatch(
                f"the round's {name} is {theirs!r} and DPClient's is {value!r}: "
                "give the strategy the same"
            )
    for name, most in (("epsilon", plan.epsilon), ("delta", plan.delta)):
        if not (theirs := getattr(terms, name)) <= most:
            raise _mismatch(
                f"the run's {name} is {theirs} and DPClient allows {most}: lower the strategy's"
            )
    if handoff.noised is not None:
        raise _mismatch(f"a round of {mode} noise holds one gradient sum: call fit once")
    return handoff


def require_same_order(sent: Collection[str], own: Collection[str]) -> None:
    """The sum goes by position, and an app may have given `fit` its arrays by name or not."""
    if set(sent) == set(own) and list(sent) != list(own):
        detail = "the global model has this model's names in another order: keep state_dict's order"
        raise Refusal("model-mismatch", detail)


class Placing:
    """Lays a flat gradient sum out as a step over the model's entries.

    Attributes
    ----------
    trained
        For each entry, whether it gets a part.
    """

    def __init__(self, model: nn.Module, entries: Collection[Tensor], sent: Model) -> None:
        if [entry.numel() for entry in entries] != [tensor.size for tensor in sent.values()]:
            raise Refusal("model-mismatch", "the global model's tensors are not this model's")
        starts = list(accumulate((entry.numel() for entry in entries), initial=0))
        # A tied weight has several entries. Filling two would pass the bound, and the last one is
        # what load_state_dict keeps.
        last = {id(entry): at for at, entry in enumerate(entries)}
        places = [last[id(parameter)] for parameter in trainable(model).values()]
        self.trained = [at in places for at in range(len(entries))]
        self._slices, self._size = [slice(starts[at], starts[at + 1]) for at in places], starts[-1]

    def __call__(self, gradient_sum: Floats) -> Floats:
        """Negate the sum, and put zeros where nothing is trained."""
        step, at = np.zeros(self._size), 0
        for place in self._slices:
            np.negative(gradient_sum[at : (at := at + place.stop - place.start)], out=step[place])
        return step


def _mismatch(detail: str) -> Refusal:
    return Refusal("noise-mismatch", detail)
