"""A wrapped strategy: whether it can work from one mean, and what it remembers between rounds."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import ArrayRecord
from flwr.common import Parameters

from flower_secure.encoding.model import Tensor
from flower_secure.errors import MismatchError, SettingError
from flower_secure.flower.records import from_parameters, to_model, to_parameters, to_record
from flower_secure.flower.strategy_calls import callers_in_flower

_COMPARES = "compares the sites' updates with each other"
_CLIPS = "clips each site's update at the coordinator"
_TREES = "joins the sites' trees, which cannot be summed"
_COUNTS = "reads each site's own clipping flag"
_CLIENT_SIDE_CLIPPING = "DifferentialPrivacyClientSideFixedClipping"
_NEEDS_SINGLE_UPDATES = {
    "Bulyan": _COMPARES,
    "FedMedian": _COMPARES,
    "FedTrimmedAvg": _COMPARES,
    "Krum": _COMPARES,
    "MultiKrum": _COMPARES,
    "QFedAvg": "scales each site's update by that site's loss",
    "FedXgbBagging": _TREES,
    "FedXgbCyclic": _TREES,
    "FedXgbNnAvg": _TREES,
    "FedAvgAndroid": "sends untyped bytes to clients that cannot run the mod",
    "DifferentialPrivacyServerSideFixedClipping": _CLIPS,
    "DifferentialPrivacyServerSideAdaptiveClipping": _CLIPS,
    "DifferentialPrivacyClientSideAdaptiveClipping": _COUNTS,
    "DPFedAvgAdaptive": _COUNTS,
    "DPFedAvgFixed": "sizes its noise for being added to each site's update",
}

_BUILDERS: dict[str, Callable[[dict[str, Tensor]], object]] = {
    "array": lambda tensors: tensors["0"],
    "list": lambda tensors: list(tensors.values()),
    "dict": dict,
    "ArrayRecord": to_record,
    "Parameters": to_parameters,
}


def layers(strategy: Any) -> Iterator[Any]:
    """Yield a strategy, and those that it wraps in turn."""
    while strategy is not None:
        yield strategy
        strategy = getattr(strategy, "strategy", None)


def check_wrappable(strategy: Any, base: type) -> None:
    """Refuse a strategy of the other API, or one that needs to see single updates."""
    name = type(strategy).__name__
    if not isinstance(strategy, base):
        allowed = (
            f"an instance of {base.__module__}.Strategy (flower_secure.strategies wraps "
            "flwr.serverapp's, and flower_secure.strategies.legacy wraps flwr.server's)"
        )
        raise SettingError("strategy", getattr(strategy, "__name__", name), allowed)
    for layer in layers(strategy):
        for kind in type(layer).__mro__:
            reason = _NEEDS_SINGLE_UPDATES.get(kind.__name__) if is_flowers(kind) else None
            accounts = getattr(layer, "accountant", None) is not None
            if reason is None and accounts and kind.__name__ == _CLIENT_SIDE_CLIPPING:
                reason = "has an accountant, which must see each site's weight"
            if reason:
                allowed = f"one that needs only the weighted mean, and {kind.__name__} {reason}"
                raise SettingError("strategy", name, allowed)


def check_outermost(secure: object, base: type) -> None:
    """Refuse to be called by one of Flower's wrappers.

    It would read protected replies as updates, and count a site that declined as present.
    Nothing but the call stack tells a strategy what it has been wrapped in. The same goes for
    Flower's own secure aggregation, which no site with our mod takes part in.
    """
    for caller, method in callers_in_flower():
        if any(kind.__name__ == "SecAggPlusWorkflow" for kind in type(caller).__mro__):
            raise MismatchError(
                f"{type(secure).__name__} replaces {type(caller).__name__}: use DefaultWorkflow() "
                "without it, and secure_mod in place of its mod"
            )
        inside = list(layers(caller))[1:] if isinstance(caller, base) else []
        if any(layer is secure for layer in inside) and method != "start":
            outer, ours = type(caller).__name__, type(secure).__name__
            raise MismatchError(
                f"{outer} cannot read protected replies: put it inside, as in {ours}({outer}(...))"
            )


def noising_depth(strategy: Any) -> int | None:
    """Return the depth of Flower's DP wrapper. What lies inside it gets means without noise."""
    for depth, layer in enumerate(layers(strategy)):
        if any(kind.__name__ == _CLIENT_SIDE_CLIPPING for kind in type(layer).__mro__):
            return depth
    return None


def reads_further_records(strategy: Any) -> bool:
    """Tell whether a user's code gets the replies. Flower's own reads one record of a kind."""
    steps = ("train", "evaluate")
    readers = [name for step in steps for name in (f"aggregate_{step}", f"{step}_metrics_aggr_fn")]
    found = (getattr(layer, name, None) for layer in layers(strategy) for name in readers)
    return not all(map(is_flowers, filter(None, found)))


def is_flowers(thing: Any) -> bool:
    """Tell whether a class or function is Flower's own."""
    return str(getattr(thing, "__module__", "")).startswith("flwr.")


@dataclass(frozen=True)
class StrategyState:
    """Attributes go by "depth/name", where depth counts the wrappers around their owner."""

    classes: list[str]
    numbers: dict[str, float]
    arrays: dict[str, tuple[str, dict[str, Tensor]]]
    """Each attribute's kind of container, and its tensors."""

    @classmethod
    def of(cls, strategy: object, as_built: Mapping[str, float]) -> "StrategyState":
        """Gather the arrays, and the numbers that differ from those it was built with."""
        numbers = numbers_of(strategy).items()
        return cls(
            classes_of(strategy),
            {name: number for name, number in numbers if as_built.get(name) != number},
            {name: held for name, value in _attributes(strategy) if (held := _take_apart(value))},
        )

    def lies_within(self, depth: int) -> bool:
        """Tell whether any of it belongs to a strategy inside the one at this depth."""
        return any(int(name.partition("/")[0]) > depth for name in (*self.numbers, *self.arrays))

    def restore(self, strategy: object) -> None:
        """Put the state into a strategy of the same classes."""
        owners = list(layers(strategy))
        built = {name: _BUILDERS[kind](tensors) for name, (kind, tensors) in self.arrays.items()}
        for name, value in {**self.numbers, **built}.items():
            depth, _, attribute = name.partition("/")
            vars(owners[int(depth)])[attribute] = value


def classes_of(strategy: object) -> list[str]:
    """Name a strategy's class, and those of the strategies inside it."""
    return [type(layer).__name__ for layer in layers(strategy)]


def numbers_of(strategy: object) -> dict[str, float]:
    """Return the attributes that are plain numbers."""
    return {name: value for name, value in _attributes(strategy) if isinstance(value, int | float)}


def _attributes(strategy: object) -> Iterator[tuple[str, Any]]:
    for depth, layer in enumerate(layers(strategy)):
        for name, value in vars(layer).items():
            yield f"{depth}/{name}", value


def _take_apart(value: Any) -> tuple[str, dict[str, Tensor]] | None:
    parts: dict[Any, Any]
    if isinstance(value, ArrayRecord):
        kind, parts = "ArrayRecord", to_model(value)
    elif isinstance(value, Parameters):
        kind, parts = "Parameters", from_parameters(value)
    elif isinstance(value, dict):
        kind, parts = "dict", value
    elif isinstance(value, list):
        kind, parts = "list", {str(at): part for at, part in enumerate(value)}
    else:
        kind, parts = "array", {} if isinstance(value, float) else {"0": value}
    numeric = all(
        isinstance(key, str)
        and isinstance(part, np.ndarray | np.generic)
        and part.dtype.kind in "fiub"
        for key, part in parts.items()
    )
    return (kind, parts) if parts and numeric else None
