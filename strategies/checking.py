"""Keeps what a wrapped strategy makes of the mean from passing for a result when it is none."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps
from typing import Any

from flwr.app import Message
from flwr.common import EvaluateRes, FitRes

from flower_secure.errors import MismatchError, RoundError
from flower_secure.strategies.trial import MOST_REPLIES, Trial, TrialResult
from flower_secure.strategies.wrapped import is_flowers, layers

_log = logging.getLogger("flwr.secure")

_WHY = "on made-up replies it gave another result than on their weighted mean, which is all it gets"
_EQUAL_WEIGHTS = (
    " It would be right if all sites weighed the same, which the sum does not show: for a plain "
    "mean, have every site report a weight of 1."
)


class Trials:
    """Tries a user's code once for each hook, kind of cohort and set of metric names."""

    def __init__(self) -> None:
        self._wrong: dict[tuple[object, ...], frozenset[str]] = {}

    def wrong_metrics(self, trial: Trial) -> frozenset[str]:
        """Return the metrics to leave out, or raise MismatchError if the model would be wrong."""
        cohort = min(trial.sites, MOST_REPLIES), trial.mean.is_unweighted
        key = (trial.hook, *cohort, *sorted(trial.mean.metrics))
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
    found = trial.run(equal_weights=trial.mean.is_unweighted)
    methods, functions = _users_methods(trial), _users_functions(trial)
    # Where the hook is Flower's own, the model is right in any case.
    if found.failure and methods and trial.model:
        with naming_absences(trial.strategy, trial.hook):
            trial.call([trial.mean])  # A fault of its own shows with its traceback.
        raise MismatchError(
            f"{' or '.join(methods)} failed on made-up replies, in a process that can write no "
            f"file, so its model may be wrong: {found.failure}. It gets one reply, the weighted "
            "mean. If that is all it needs, pass check_strategy=False"
        )
    if replace(found, failure="") == TrialResult():
        return frozenset()
    is_plain_mean = not trial.mean.is_unweighted and trial.run(equal_weights=True) == TrialResult()
    why = f"{_WHY}.{_EQUAL_WEIGHTS * is_plain_mean}"
    anyone = [f"{type(trial.strategy).__name__}.{trial.hook}"]
    if found.model or found.state:
        kept = ", ".join(sorted(name.partition("/")[2] for name in found.state))
        wrong = "the model" if found.model else f"its attribute {kept}"
        raise MismatchError(
            f"{' or '.join(methods or anyone)} needs each site's own reply, so {wrong} would be "
            f"wrong: {why} Move that step to the sites, or pass check_strategy=False if the "
            "values that it reads are the same at every site"
        )
    _log.warning(
        "%s needs each site's own reply, so %s is left out of the results: %s For a total or an "
        "extreme, see the options total_metrics and extreme_metrics.",
        " or ".join([*functions, *methods] or anyone),
        ", ".join(map(repr, sorted(found.metrics))),
        why,
    )
    return found.metrics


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
        self.asked = self.opened = self.gave_model = False
        self.mean_moved = self.model_moved = False
        self.last_error: RoundError | None = None

    def require_model(self, strategy: object) -> None:
        """At the end of a run: refuse one that trained and has nothing to show for it."""
        if not self.asked or self.model_moved or (self.gave_model and not self.mean_moved):
            return
        if self.opened:
            detail = (
                f"{type(strategy).__name__} made no new model of any round's mean: does it discard "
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
