"""What a wrapped strategy remembers between rounds, such as an optimiser's moments."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import ArrayRecord
from flwr.common import Parameters

from flower_secure.encoding.model import Tensor
from flower_secure.flower.arrays import from_parameters, to_model, to_parameters, to_record
from flower_secure.strategies.wrappable import layers

_BUILDERS: dict[str, Callable[[dict[str, Tensor]], object]] = {
    "array": lambda tensors: tensors["0"],
    "list": lambda tensors: list(tensors.values()),
    "dict": dict,
    "ArrayRecord": to_record,
    "Parameters": to_parameters,
}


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
