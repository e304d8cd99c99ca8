"""The model after each round, with the wrapped strategy's optimiser state."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from flower_secure.encoding.model import Model, Tensor, model_digest
from flower_secure.errors import FileError
from flower_secure.files import check_format, write_atomically
from flower_secure.strategies.wrappable import layers

FORMAT = 1
_HEADER = "flower-secure"


@dataclass(frozen=True)
class Checkpoint:
    """A finished round. `state` has each list or dict of arrays that the strategy holds."""

    round: int
    model: dict[str, Tensor]
    state: dict[str, dict[str, Tensor] | list[Tensor]]

    @classmethod
    def take(cls, round_number: int, model: Model, strategy: object) -> "Checkpoint":
        """Gather the state of the innermost strategy."""
        state = {}
        for name, value in vars(list(layers(strategy))[-1]).items():
            parts = list(value.values()) if isinstance(value, dict) else value
            arrays = isinstance(parts, list) and all(
                isinstance(part, np.ndarray | np.generic) for part in parts
            )
            if arrays and parts:
                state[name] = value
        return cls(round_number, dict(model), state)

    def restore(self, strategy: object) -> None:
        """Put the state back."""
        vars(list(layers(strategy))[-1]).update(self.state)

    def require_like(self, model: Model, path: Path) -> None:
        """Refuse to resume with a different model."""
        if _shapes(model) != _shapes(self.model):
            raise FileError(f"{path} holds a model with other tensors than this run's")

    def save(self, path: Path) -> None:
        """Write a safetensors file whose model tensors go by their own names."""
        tensors = dict(self.model)
        layout: dict[str, Any] = {}
        for name, value in self.state.items():
            parts = value if isinstance(value, dict) else dict(enumerate(value))
            layout[name] = list(value) if isinstance(value, dict) else len(value)
            tensors |= {_state_name(name, key): part for key, part in parts.items()}
        tensors = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
        header = {"format": FORMAT, "round": self.round, "model": list(self.model), "state": layout}
        header["digest"] = _digest(header, tensors)
        write_atomically(path, safetensors.numpy.save(tensors, {_HEADER: json.dumps(header)}))

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        """Read and verify a file."""
        try:
            with safetensors.safe_open(path, "numpy") as file:
                header = json.loads(file.metadata()[_HEADER])
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            check_format(path, "checkpoint", header["format"], FORMAT)
            if header.pop("digest") != _digest(header, tensors):
                raise ValueError("it does not match its digest")
        except (OSError, safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
            raise FileError(f"{path} is not a whole checkpoint: {error}") from None
        state = {
            name: [tensors[_state_name(name, at)] for at in range(keys)]
            if isinstance(keys, int)
            else {key: tensors[_state_name(name, key)] for key in keys}
            for name, keys in header["state"].items()
        }
        return cls(header["round"], {name: tensors[name] for name in header["model"]}, state)


def _state_name(attribute: str, key: object) -> str:
    return f"{_HEADER}/{attribute}/{key}"


def _shapes(model: Model) -> list[tuple[str, tuple[int, ...]]]:
    return [(name, tensor.shape) for name, tensor in model.items()]


def _digest(header: dict[str, Any], tensors: Model) -> str:
    text = np.frombuffer(json.dumps(header).encode(), np.uint8)
    return model_digest({_HEADER: text, **dict(sorted(tensors.items()))}).hex()
