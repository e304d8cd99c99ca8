"""Finds out whether a user's strategy or metrics function needs single replies.

It is tried on made-up replies that differ, as it would get them without a secure sum, and on the
one reply that a secure sum makes of those.
"""

import builtins
import json
import math
import os
import random
import signal
import sys
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle, islice
from multiprocessing import Pipe
from numbers import Real
from typing import Any

import numpy as np

from flower_secure.averaging.mean import Mean
from flower_secure.encoding.fixed_point import largest_change
from flower_secure.encoding.model import Model, Tensor
from flower_secure.strategies.wrapped import StrategyState, is_flowers, layers, numbers_of

_WEIGHT_FACTORS = (1, 7, 3, 12, 2)
_METRIC_FACTORS = (0.63, 1.07, 1.31, 0.79, 0.41)
_CHANGE_FACTORS = (0.2, 1.0, 3.1, 0.5, 1.7)
# So many replies that trimming 5% at each end removes one.
MOST_REPLIES = 20
_MOST_VALUES = 100_000
_CORNER = 2
# The share by which two figures may differ. Those made from float32 tensors carry their rounding.
_SHARES = {"model": 1e-2, "state": 1e-2, "metrics": 1e-5}

Returned = tuple[Model | None, Mapping[str, Any]]
Figures = dict[str, dict[str, Any]]

_MOST_TRIAL_SECONDS = 15
_FORBIDDEN_EVENTS = ("os.", "shutil.", "socket.", "sqlite3.", "subprocess.")
_HARMLESS_EVENTS = ("os.listdir", "os.scandir", "os.putenv")


@dataclass(frozen=True)
class TrialResult:
    """What differed between the two calls: the model, the strategy's own numbers, or metrics.

    `failure` is the exception that kept the code from giving any result.
    """

    model: bool = False
    state: frozenset[str] = frozenset()
    metrics: frozenset[str] = frozenset()
    failure: str = ""


@dataclass(frozen=True)
class Trial:
    """One round's hook. `call` gives it these replies, and `read` takes its result apart.

    `totals` are the metrics that are added up, and `extremes` those that are the same in any reply.
    """

    strategy: object
    hook: str
    call: Callable[[Sequence[Mean]], Any]
    read: Callable[[Any], Returned]
    model: Model
    mean: Mean
    sites: int
    totals: Collection[str]
    extremes: Collection[str]

    def run(self, equal_weights: bool) -> TrialResult:
        """Compare. Code may add a total up, or pass on its mean, which was asked to be a total."""
        found = self._run(equal_weights)
        if found == TrialResult() or not self.totals:
            return found
        passed_on = replace(self, totals=(), extremes=[*self.totals, *self.extremes])
        other = passed_on._run(equal_weights)
        state, metrics = found.state & other.state, found.metrics & other.metrics
        return TrialResult(found.model and other.model, state, metrics, found.failure)

    def _run(self, equal_weights: bool) -> TrialResult:
        """Try metrics that are spread about the real means, and then as flags where they can be."""
        weight = max(1, round(self.mean.weight / self.sites))
        factors = islice(cycle(_WEIGHT_FACTORS), min(self.sites, MOST_REPLIES))
        weights = [weight * (1 if equal_weights else factor) for factor in factors]
        found = self._compare(weights, flags=False)
        if found.model or found.failure or not any(map(_may_be_flag, self.mean.metrics.values())):
            return found
        more = self._compare(weights, flags=True)
        return TrialResult(more.model, found.state | more.state, found.metrics | more.metrics)

    def _compare(self, weights: Sequence[int], flags: bool) -> TrialResult:
        def figures(summed: bool) -> Figures | str:
            result: Figures | str | None = run_isolated(
                lambda: self._figures(weights, flags, summed)
            )
            return result or ""

        if isinstance(summed := figures(True), str):
            return TrialResult(failure=summed)
        if isinstance(single := figures(False), str):
            return TrialResult(failure=single)
        odd = {part: _differing(summed[part], single[part], _SHARES[part]) for part in summed}
        if not any(odd.values()) or isinstance(again := figures(True), str):
            return TrialResult()
        # Fresh noise, or a clock, differs between any two calls.
        unsteady = {
            part: {name for name in {*own, *again[part]} if own.get(name) != again[part].get(name)}
            for part, own in summed.items()
        }
        state, metrics = (odd[part] - unsteady[part] for part in ("state", "metrics"))
        return TrialResult(bool(odd["model"]) and not unsteady["model"], state, metrics)

    def _figures(self, weights: Sequence[int], flags: bool, summed: bool) -> Figures | str:
        """Call the hook. This changes the strategy and its class, so it runs only in isolation."""
        model = self._small_model()
        replies = self._replies(model, weights, flags)
        if summed:
            replies = [self._mean_of(replies)]
        # Both calls get the same noise. A fork reseeds this generator, and no other.
        random.seed(0)
        flowers = _record_flowers_results(self.strategy, self.hook)
        try:
            result = self.call(replies)
        except Exception as error:
            if not flowers:
                return repr(error)
            # A strategy that goes on to save or send its result cannot do that here.
            result = flowers[-1]
        tensors, metrics = self.read(result)
        changes = {
            name: (tensor - (model[name] if _fits(model, name, tensor) else 0.0)).ravel().tolist()
            for name, given in (tensors or {}).items()
            for tensor in [given.astype(np.float64)]
        }
        return {
            "model": changes,
            "state": {name: _plain(value) for name, value in numbers_of(self.strategy).items()},
            "metrics": {str(name): _plain(value) for name, value in metrics.items()},
        }

    def _small_model(self) -> Model:
        """Cut a large model, and what the strategy remembers of it, to a corner of each tensor."""
        if sum(tensor.size for tensor in self.model.values()) <= _MOST_VALUES:
            return self.model
        state, shapes = StrategyState.of(self.strategy, {}), {t.shape for t in self.model.values()}
        arrays = {
            name: (kind, {key: _corner(t) if t.shape in shapes else t for key, t in held.items()})
            for name, (kind, held) in state.arrays.items()
        }
        replace(state, arrays=arrays).restore(self.strategy)
        return {name: _corner(tensor) for name, tensor in self.model.items()}

    def _replies(self, model: Model, weights: Sequence[int], flags: bool) -> list[Mean]:
        rng, replies = np.random.default_rng(0), []
        for site, weight in enumerate(weights):
            tensors, kind = {}, site % len(_WEIGHT_FACTORS)
            for name, start in model.items():
                # Changes of one sign keep clear of zero, where FedAdam magnifies any rounding.
                size = 0.1 * _CHANGE_FACTORS[kind] * max(1.0, largest_change(start))
                moved = start + size * rng.uniform(0.5, 1.5, start.shape)
                tensors[name] = np.asarray(moved, start.dtype if start.dtype == "f4" else "f8")
            metrics = dict(self.mean.metrics)
            for name in metrics.keys() - set(self.extremes):
                value = np.asarray(metrics[name])
                spread = np.where(value == 0, 1, value) * _METRIC_FACTORS[kind]
                is_flag = flags and _may_be_flag(metrics[name])
                metrics[name] = float(site == 1) if is_flag else spread.tolist()
            replies.append(Mean(tensors, weight, metrics))
        return replies

    def _mean_of(self, replies: Sequence[Mean]) -> Mean:
        def average(values: Sequence[Any]) -> Tensor:
            return np.asarray(np.average(values, 0, [float(each.weight) for each in replies]))

        tensors = {
            name: average([each.tensors[name] for each in replies]).astype(first.dtype)
            for name, first in replies[0].tensors.items()
        }
        metrics = dict(self.mean.metrics)
        for name in metrics.keys() - set(self.extremes):
            values = [each.metrics[name] for each in replies]
            joined = np.sum(np.array(values), 0) if name in self.totals else average(values)
            metrics[name] = joined.tolist()
        return Mean(tensors, sum(each.weight for each in replies), metrics)


def _differing(ours: Mapping[str, Any], theirs: Mapping[str, Any], share: float) -> frozenset[str]:
    names = {*ours, *theirs}
    return frozenset(name for name in names if _differ(ours.get(name), theirs.get(name), share))


def _differ(one: Any, other: Any, share: float) -> bool:
    if not (isinstance(one, list) and isinstance(other, list) and len(one) == len(other)):
        return bool(one != other)
    return math.dist(one, other) > share * math.hypot(*one) + 1e-6 * math.sqrt(len(one))


def _plain(value: Any) -> list[float] | str:
    numbers = value if isinstance(value, list) else [value]
    return [float(x) for x in numbers] if all(map(_is_finite, numbers)) else repr(value)


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def _fits(model: Model, name: str, tensor: Tensor) -> bool:
    return name in model and model[name].shape == tensor.shape


def _may_be_flag(value: float | list[float]) -> bool:
    return not isinstance(value, list) and 0 <= value <= 1


def _corner(tensor: Tensor) -> Tensor:
    return np.array(tensor[(slice(_CORNER),) * tensor.ndim])


def _record_flowers_results(strategy: object, hook: str) -> list[Any]:
    """Return a list that gets each result of the method that the user's subclass builds on."""
    results: list[Any] = []
    kinds = type(list(layers(strategy))[-1]).__mro__
    kind = next(kind for kind in kinds if is_flowers(kind) and hook in vars(kind))
    method = getattr(kind, hook)

    def recording(*arguments: Any, **named: Any) -> Any:
        results.append(method(*arguments, **named))
        return results[-1]

    setattr(kind, hook, recording)
    return results


def run_isolated(function: Callable[[], Any]) -> Any:
    """Run a function in a forked process, where it leaves no trace. That is no sandbox.

    What it changes in memory ends with that process. It can open no file and no connection, and
    those that were open lead nowhere. Return its result through JSON, or None if it fails.
    """
    if not hasattr(os, "fork"):
        return None
    reader, writer = Pipe(duplex=False)
    with reader, writer, suppress(OSError, EOFError):
        with warnings.catch_warnings():
            # A lock that another thread held can stall the child, which the time limit ends.
            warnings.simplefilter("ignore", DeprecationWarning)
            child = os.fork()
        if child == 0:
            try:
                _cut_off(writer.fileno())
                writer.send_bytes(json.dumps(function()).encode())
            finally:
                os._exit(0)
        try:
            writer.close()
            return json.loads(reader.recv_bytes()) if reader.poll(_MOST_TRIAL_SECONDS) else None
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    return None


def _cut_off(kept: int) -> None:
    import resource

    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - {kept, nowhere}:
        os.dup2(nowhere, descriptor)
    # This limit also stops compiled code, such as torch.save, which no audit hook sees.
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, usual[1]))
    plain_import = builtins.__import__

    def import_with_files(*arguments: Any, **named: Any) -> Any:
        before = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)
        try:
            return plain_import(*arguments, **named)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, before)

    builtins.__import__ = import_with_files
    sys.addaudithook(_refuse_acts)


def _refuse_acts(event: str, arguments: tuple[Any, ...]) -> None:
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or (event.startswith(_FORBIDDEN_EVENTS) and event not in _HARMLESS_EVENTS):
        raise PermissionError(f"{event} is not allowed in a trial")
