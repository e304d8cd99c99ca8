"""Keeps what a wrapped strategy makes of the mean from passing for a result when it is none."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any

from flwr.app import Message
from flwr.common import EvaluateRes, FitRes

from flower_secure.errors import MismatchError, RoundError
from flower_secure.strategies.trial import Findings, Trial
from flower_secure.strategies.wrappable import is_flowers, layers

_log = logging.getLogger("flwr.secure")

_WHY = "on made-up replies it gave another result than on their weighted mean, which is all it gets"


class Trials:
    """Tries a user's code once for each hook and set of metric names."""

    def __init__(self) -> None:
        self._wrong: dict[tuple[str, ...], frozenset[str]] = {}

    def wrong_metrics(self, trial: Trial) -> frozenset[str]:
        """Return the metrics to leave out, or raise MismatchError if the model would be wrong."""
        key = (trial.hook, *sorted(trial.mean.metrics))
        if key not in self._wrong:
            self._wrong[key] = _judge(trial) if _has_users_code(trial) else frozenset()
        return self._wrong[key]


def without(metrics: Mapping[str, Any], wrong: Collection[str]) -> dict[str, Any]:
    """Leave out the metrics that a trial found wrong."""
    return {name: value for name, value in metrics.items() if name not in wrong}


@contextmanager
def naming_absences(strategy: object, hook: str) -> Iterator[None]:
    """Explain a KeyError of the user's code, which most likely looked for what stayed at a site."""
    try:
        yield
    except KeyError as error:
        raise MismatchError(
            f"{type(strategy).__name__}.{hook} or its metrics function looked for {error}. If that "
            "is the sites': a text comes only if they allow its name, with SecureMod(allow=[...]). "
            "A number or an array only if all have it and their rules let it into the sum"
        ) from error


def _judge(trial: Trial) -> frozenset[str]:
    weight, sites = trial.mean.weight, trial.sites
    found = certain = trial.run(equal_weights=weight == sites)
    if found != Findings() and weight != sites and weight % sites == 0:
        # The sites may all weigh the same, and then a plain mean is the weighted one.
        certain = trial.run(equal_weights=True)
    methods, functions = _users_methods(trial), _users_functions(trial)
    anyone = [f"{type(trial.strategy).__name__}.{trial.hook}"]
    if certain.model:
        raise MismatchError(
            f"{' or '.join(methods or anyone)} needs each site's own reply, so the model would be "
            f"wrong: {_WHY}. Move that step to the sites, or pass check_strategy=False if the "
            "values that it reads are the same at every site"
        )
    names = " or ".join([*functions, *methods] or anyone)
    if certain.metrics:
        message = "%s needs each site's own reply, so %s is left out of the results: %s."
        message += " For a largest or smallest value, see the option extreme_metrics."
        _log.warning(message, names, ", ".join(map(repr, sorted(certain.metrics))), _WHY)
    if doubtful := ["the model"] * found.model + sorted(map(repr, found.metrics - certain.metrics)):
        message = "%s gives %s right only if every site has the same weight: %s."
        _log.warning(message, names, ", ".join(doubtful), _WHY)
    return certain.metrics


def _has_users_code(trial: Trial) -> bool:
    subclassed = not all(is_flowers(type(layer)) for layer in layers(trial.strategy))
    return subclassed or bool(_users_methods(trial) or _users_functions(trial))


def _users_methods(trial: Trial) -> list[str]:
    return [
        f"{type(layer).__name__}.{trial.hook}"
        for layer in layers(trial.strategy)
        if not is_flowers(getattr(layer, trial.hook, type(layer)))
    ]


def _users_functions(trial: Trial) -> list[str]:
    step = trial.hook.removeprefix("aggregate_")
    return [
        f"{name} ({getattr(function, '__name__', type(function).__name__)})"
        for layer in layers(trial.strategy)
        for name in (f"{step}_metrics_aggr_fn", f"{step}_metrics_aggregation_fn")
        if (function := vars(layer).get(name)) is not None and not is_flowers(function)
    ]


class Progress:
    """What a run's rounds of training came to."""

    def __init__(self) -> None:
        self.asked = self.opened = self.gave_model = self.changed = False
        self.last_error: RoundError | None = None

    def require_model(self, strategy: object) -> None:
        """At the end of a run: refuse one that trained and has nothing to show for it."""
        if not self.asked or self.changed:
            return
        if self.gave_model:
            _log.warning("The model never changed: do the sites return what they trained?")
        elif self.opened:
            detail = (
                f"{type(strategy).__name__} made no model of any round's mean: does it discard "
                "a round with failures, or need several replies? It gets one, the mean"
            )
            raise RoundError("no-model", detail)
        else:
            cause = self.last_error or "its replies never reaching the secure strategy"
            raise RoundError("no-model", f"every round failed, the last with {cause}")


def refusing_replies(
    method: Any, hook: str, is_protected: Callable[[], bool]
) -> Callable[..., Any]:
    """Guard a wrapped strategy's own method, while a round's replies are still protected."""
    name = f"{type(method.__self__).__name__}.{method.__name__}"

    @wraps(method)
    def guarded(*arguments: Any, **named: Any) -> Any:
        if is_protected() and _holds_reply([*arguments, *named.values()]):
            raise MismatchError(
                f"{name} was given protected replies, which it cannot read: pass them to the "
                f"secure strategy's {hook}, and call it from the wrapped strategy's {hook}"
            )
        return method(*arguments, **named)

    return guarded


def _holds_reply(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_reply, value))
    return isinstance(value, Message | FitRes | EvaluateRes)
