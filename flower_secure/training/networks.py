"""The models' halves in torch, which takes seconds to load and is imported only on demand."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import linear, normalize, one_hot, pad

from flower_secure.clients.dp.check import check_layers
from flower_secure.clients.dp.loss import Loss, RowLoss
from flower_secure.errors import SettingError
from flower_secure.tables.features import ROW_NORM
from flower_secure.tables.patients import Patients
from flower_secure.training.problem import BIAS_INPUT, HEAD_CLIPPING_NORM, Outputs, Weights
from flower_secure.training.table_recipe import (
    COUNT,
    ERROR_SCALE,
    INTERCEPT_INPUT,
    LEAST_LENGTH_KEY,
    STAGE_KEY,
    TALLY,
    TRAIN,
    VARIANCE_SCALE,
)

_SCORING_ROWS = 512
_POOLED_BATCH = 128

# Narrow, since every weight gets noise.
HIDDEN_UNITS = 32

_MADE_UP_ROWS = 16


@dataclass(frozen=True)
class TorchClassifier:
    """The `Model` that `architecture` makes. Its pooled fit is a few epochs of Adam."""

    architecture: Callable[[], nn.Module]
    pooled_epochs: int = 3
    pooled_learning_rate: float = 1e-3

    def build(self) -> nn.Module:
        return self.architecture()

    def initial_weights(self, seed: int) -> Weights:
        with _seeded(seed):
            return _weights_of(self.build())

    def logits(self, weights: Weights, features: NDArray[Any]) -> NDArray[Any]:
        module = self.build().eval()
        module.load_state_dict({name: torch.tensor(values) for name, values in weights.items()})
        with torch.no_grad():
            pieces = torch.from_numpy(features).chunk(-(-len(features) // _SCORING_ROWS))
            return np.concatenate([module(piece).numpy() for piece in pieces])

    def pooled_weights(self, patients: Patients, seed: int) -> Weights:
        features, labels = torch.from_numpy(patients.features), torch.from_numpy(patients.labels)
        with _seeded(seed):
            module, loss = self.build(), RowLoss(None)
            optimizer = torch.optim.Adam(module.parameters(), self.pooled_learning_rate)
            for _ in range(self.pooled_epochs):
                order = torch.randperm(len(patients))
                for start in range(0, len(order), _POOLED_BATCH):
                    batch = order[start : start + _POOLED_BATCH]
                    optimizer.zero_grad()
                    torch.autograd.backward(loss(module(features[batch]), labels[batch]).mean())
                    optimizer.step()
        return _weights_of(module)


def _weights_of(module: nn.Module) -> Weights:
    return {name: values.numpy() for name, values in module.state_dict().items()}


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def build_mlp(features: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(features, HIDDEN_UNITS), nn.ReLU(), nn.Linear(HIDDEN_UNITS, outputs)
    )


def import_factory(name: str, features: int, outputs: int) -> Callable[[int, int], nn.Module]:
    """Try it on made-up rows, so that a fault shows at once and its text holds no patient."""
    try:
        factory: Callable[[int, int], nn.Module] = resolve_name(name)
    except Exception as error:
        allowed = f"a factory that is installed or on PYTHONPATH ({_one_line(error)})"
        raise SettingError("model", name, allowed) from None
    wanted = f"a factory(features, outputs) of a torch module from (rows, {features}) to "
    wanted += f"(rows, {outputs}) logits"
    try:
        module = factory(features, outputs)
        shape = tuple(module.eval()(torch.zeros(2, features)).shape)
    except Exception as error:
        raise SettingError("model", name, f"{wanted} ({_one_line(error)})") from None
    if shape != (2, outputs):
        raise SettingError("model", name, f"{wanted} (two rows gave the shape {shape})")
    check_layers(module)
    return factory


def _one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())


class HeadModule(nn.Module):
    """`Head` in torch, as a site trains it."""

    def __init__(self, features: int, outputs: int) -> None:
        super().__init__()
        self.centre = nn.Linear(features, 1, bias=False).requires_grad_(False)
        self.head = nn.Linear(features + 1, outputs, bias=False)

    def begin_round(self) -> Loss | None:
        """Train the centre while the global model has none, and then only the head.

        Return the loss of the first stage, whose gradient is the row itself.
        """
        is_first = not self.centre.weight.any()
        self.centre.requires_grad_(is_first)
        self.head.requires_grad_(not is_first)
        return _closeness if is_first else None

    def forward(self, rows: Tensor) -> Tensor:
        if self.centre.weight.requires_grad:
            along: Tensor = self.centre(rows)
            return along
        direction = normalize(self.centre.weight)
        rest = normalize(rows - (rows @ direction.T) * direction)
        logits: Tensor = self.head(pad(rest, (0, 1), value=BIAS_INPUT))
        return logits


def _closeness(along: Tensor, _labels: Tensor) -> Tensor:
    return -HEAD_CLIPPING_NORM * along


class TableModule(nn.Module):
    """A model in the stage that a round's config names. Outside training, a tally is trained.

    `DPClient` bounds each patient's gradient, whatever the config says.
    """

    def __init__(
        self,
        model: nn.Module,
        features: int,
        outputs: Outputs,
        bound: float,
        config: Mapping[str, Any],
    ) -> None:
        super().__init__()
        self.model, self._classes, self._bound = model, outputs.classes, bound
        self._emphasis = None if outputs.emphasis is None else torch.tensor(outputs.emphasis)
        self._stage = config.get(STAGE_KEY, TRAIN)
        self._least_length = float(config.get(LEAST_LENGTH_KEY, 0))
        if self._stage == TRAIN:
            self._bound /= _steepness(model, features)
        else:
            model.requires_grad_(False).eval()
            self.add_module(TALLY, tally := nn.Linear(1, 2 * outputs.classes))
            nn.init.zeros_(tally.weight).requires_grad_(False)
            nn.init.zeros_(tally.bias)

    def forward(self, rows: Tensor, shares: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Give the outputs that are trained, the logits, and each row's length and weight."""
        if self._stage != TRAIN:
            return (
                self.get_submodule(TALLY)(0 * shares),
                self.model(rows),
                _lengths(rows, 1),
                shares,
            )
        if self._emphasis is None:
            return (logits := self.model(rows)), logits, _lengths(rows, 1), shares
        # The gradient of this is the emphasised row, whatever its value.
        emphasised = rows * self._emphasis
        trained = INTERCEPT_INPUT * self.model(emphasised / INTERCEPT_INPUT)
        logits = linear(rows, *(each.detach() for each in self.model.parameters()))
        return trained, logits, _lengths(emphasised, INTERCEPT_INPUT), shares

    def loss(self, outputs: tuple[Tensor, Tensor, Tensor, Tensor], labels: Tensor) -> Tensor:
        """Give a loss whose steepest descent, for each row, is that row's part of the sum."""
        trained, logits, lengths, shares = outputs
        with torch.no_grad():
            parts = self._bound * shares * self._parts(logits, lengths, labels)
        return -(parts * trained).sum(1)

    def _parts(self, logits: Tensor, lengths: Tensor, labels: Tensor) -> Tensor:
        truths = one_hot(labels.long().flatten(), self._classes).to(logits.dtype)
        if self._stage == COUNT:
            return pad(truths, (0, self._classes))
        chances = pad(logits, (self._classes - logits.shape[1], 0)).softmax(1)
        errors = truths - chances
        if self._stage != TRAIN:
            return torch.cat([ERROR_SCALE * errors, VARIANCE_SCALE * chances * (1 - chances)], 1)
        # A row is scaled for the worst label that it could have had. Clipping by the label that
        # it has would weigh the rarer class down, and with it every risk.
        if self._classes == 2:
            errors, worst = errors[:, 1:], chances.amax(1)
        else:
            worst = (chances.square().sum(1) + 1 - 2 * chances.amin(1)).sqrt()
        return errors / (lengths * worst[:, None]).clamp(min=self._least_length)


def _lengths(rows: Tensor, intercept_input: float) -> Tensor:
    return (rows.square().sum(1, keepdim=True) + intercept_input**2).sqrt()


def row_shares(patients: Patients, most_rows: int) -> NDArray[np.float32]:
    """Weigh the rows so that a patient, whose rows are averaged, counts as up to so many rows."""
    if patients.ids is None or most_rows == 1:
        return np.ones((len(patients), 1), np.float32)
    _, owners, rows = np.unique(patients.ids, return_inverse=True, return_counts=True)
    return np.asarray(np.minimum(rows[owners, None] / most_rows, 1), np.float32)


def _steepness(model: nn.Module, features: int) -> float:
    """Tell how much longer a logit's gradient is than in a linear model, on made-up rows.

    It grows as a network learns. Left in, it would have the rarer class clipped after all.
    """
    generator, was_training = torch.Generator().manual_seed(0), model.training
    rows = torch.randn(_MADE_UP_ROWS, features, generator=generator) * ROW_NORM / features**0.5
    trained, ratios = [each for each in model.parameters() if each.requires_grad], []
    for row, logits in zip(rows, model.eval()(rows), strict=True):
        odds = logits[0] if len(logits) == 1 else (logits[1] - logits[0]) / 2**0.5
        parts = torch.autograd.grad(odds, trained, retain_graph=True, materialize_grads=True)
        ratios.append(sum(float(part.square().sum()) for part in parts) / float(row @ row + 1))
    model.train(was_training)
    return float(np.sqrt(np.mean(ratios))) or 1.0
