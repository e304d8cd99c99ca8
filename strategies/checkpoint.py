"""The model after each round, with the wrapped strategy's state."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from flower_secure.encoding.model import Model, model_digest
from flower_secure.errors import FileError
from flower_secure.files import check_format, write_atomically
from flower_secure.protocol.messages import EarlierSpend
from flower_secure.strategies.wrapped import StrategyState, classes_of

FORMAT = 1
_HEADER = "flower-secure"
# NumPy answers a type that it lacks with either of the last two.
_UNREADABLE = OSError, safetensors.SafetensorError, ValueError, KeyError, TypeError, AttributeError


@dataclass(frozen=True)
class Checkpoint:
    """A round whose training has finished.

    Attributes
    ----------
    first_run
        The Flower run that began the training. The oldest files do not have it.
    spent
        The most that any site may have spent, also in rounds that gave no model.
    is_partial
        Whether the state is left out, and only in the whole checkpoint at `private_path`.
    """

    round: int
    model: Model
    state: StrategyState
    first_run: int | None
    spent: EarlierSpend
    is_partial: bool = False

    def require_strategy(self, strategy: object, path: Path) -> None:
        """Refuse to resume with a strategy to which the stored state means something else."""
        if (classes := classes_of(strategy)) != self.state.classes:
            stored, given = " around ".join(self.state.classes), " around ".join(classes)
            raise FileError(f"{path} holds a run of {stored}, which {given} cannot resume")

    def require_model(self, model: Model, path: Path) -> None:
        """Refuse to resume with a different model."""
        if _outline(model) != _outline(self.model):
            raise FileError(f"{path} holds a model with other tensors than this run's")

    def save(self, path: Path, noising_depth: int | None) -> None:
        """Write a file that may be shared like the model. State without noise goes into another."""
        if noising_depth is None or not self.state.lies_within(noising_depth):
            return self._write(path, 0o644)
        self._write(private_path(path), 0o600)
        without_state = StrategyState(self.state.classes, {}, {})
        replace(self, state=without_state, is_partial=True)._write(path, 0o644)

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        """Read and verify a file, and the private one if the state is there."""
        if not (named := cls.read(path)).is_partial:
            return named
        whole = cls.read(private := private_path(path))
        # A crash between the two writes leaves the private file a round ahead.
        if whole.first_run != named.first_run or whole.round < named.round:
            raise FileError(f"{private} does not hold the state of the run in {path}")
        return whole

    def _write(self, path: Path, mode: int) -> None:
        """Write a safetensors file whose model tensors go by their own names."""
        tensors, layout = dict(self.model), {}
        for name, (kind, parts) in self.state.arrays.items():
            layout[name] = {"kind": kind, "keys": list(parts)}
            tensors |= {_state_name(name, key): part for key, part in parts.items()}
        tensors = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
        header = {
            "format": FORMAT,
            "round": self.round,
            "model": list(self.model),
            "strategy": self.state.classes,
            "numbers": self.state.numbers,
            "arrays": layout,
            # As text, since JSON readers round large numbers.
            "first_run": None if self.first_run is None else str(self.first_run),
            "spent": self.spent.model_dump(),
            "partial": self.is_partial,
        }
        header["digest"] = _digest(header, tensors)
        write_atomically(path, safetensors.numpy.save(tensors, {_HEADER: json.dumps(header)}), mode)

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        """Read and verify one file."""
        try:
            with safetensors.safe_open(path, "numpy") as file:
                header = json.loads(file.metadata()[_HEADER])
                check_format(path, "checkpoint", header["format"], FORMAT)
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if header.pop("digest") != _digest(header, tensors):
                raise ValueError("it does not match its digest")
        except _UNREADABLE as error:
            raise FileError(f"{path} is not a whole checkpoint: {error}") from None
        arrays = {
            name: (held["kind"], {key: tensors[_state_name(name, key)] for key in held["keys"]})
            for name, held in header["arrays"].items()
        }
        state = StrategyState(header["strategy"], header["numbers"], arrays)
        model, first = {name: tensors[name] for name in header["model"]}, header.get("first_run")
        every_round = dict.fromkeys(("rounds", "evaluations"), header["round"])
        spent = EarlierSpend.model_validate(header.get("spent", every_round))
        is_partial = header.get("partial", False)
        return cls(header["round"], model, state, first and int(first), spent, is_partial)


def private_path(path: Path) -> Path:
    """Name the file that only the coordinator may read."""
    return path.with_name(f"{path.name}.private")


def _state_name(attribute: str, key: str) -> str:
    return f"{_HEADER}/{attribute}/{key}"


def _outline(model: Model) -> list[tuple[str, tuple[int, ...], str]]:
    return [(name, tensor.shape, tensor.dtype.name) for name, tensor in model.items()]


def _digest(header: dict[str, Any], tensors: Model) -> str:
    text = np.frombuffer(json.dumps(header).encode(), np.uint8)
    return model_digest({_HEADER: text, **dict(sorted(tensors.items()))}).hex()
