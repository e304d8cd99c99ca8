"""A trial on made-up rows, which shows whether clipping really bounds this model and loss.

The model sees only the shape and type of the site's rows, so its errors hold no patient's data.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from flower_secure.clients.dp.calling import call, map_inputs
from flower_secure.clients.dp.clipping import MOST_ROWS, Clipper, GhostClipper, LoopClipper
from flower_secure.clients.dp.layers import refuse_layer
from flower_secure.clients.dp.loss import RowLoss
from flower_secure.clients.dp.reading import takes_indices
from flower_secure.clients.dp.rows import Batch, Rows
from flower_secure.clients.dp.tracing import CPU, made_up_rows, same_randomness, trace
from flower_secure.clients.dp.trained import trainable, training_copy
from flower_secure.errors import FlowerSecureError, Refusal

# Odd and prime, so that no other axis is likely to pass for the rows.
_ROWS = 7
_MOST_OUTPUT_VALUES = 1 << 26


@dataclass(frozen=True)
class Method:
    """How a model is clipped, and for how many rows its layers' outputs have room."""

    clipper: type[Clipper]
    rows_at_once: int

    @property
    def name(self) -> str:
        """That of the clipper."""
        return self.clipper.name


def checked_clipper(
    model: nn.Module,
    loss: RowLoss,
    table: Rows,
    bound: float,
    device: torch.device,
    *,
    by_patient: bool,
    rows_at_once: int | None,
    has_policy: bool,
    has_ledger: bool,
) -> Clipper:
    """Check a model, and give the clipper with which a site trains it."""
    method = choose_clipper(model, loss, table, by_patient=by_patient)
    clipper = method.clipper(model, loss, bound, device)
    clipper.rows_at_once = rows_at_once or min(clipper.rows_at_once, method.rows_at_once)
    # The weights could be chosen so that one patient's presence decides whether it raises.
    clipper.drops_failures = has_ledger or has_policy
    clipper.draws_full_masks = True
    return clipper


def choose_clipper(model: nn.Module, loss: RowLoss, table: Rows, *, by_patient: bool) -> Method:
    """Give the fastest method that clips this model correctly, or refuse and name the cause."""
    with same_randomness(), _without_fused_attention():
        return _Trial(model, loss, table.example()).run(by_patient)


class _Trial:
    def __init__(self, model: nn.Module, loss: RowLoss, real: Batch) -> None:
        with _advising("the model must be one that copy.deepcopy can copy"):
            self._model = _made_up_model(model)
        self._loss, self._labels, self._batch = loss, real.labels, made_up_rows(real, _ROWS)
        # Half precision rounds in the third digit, and differently for another number of rows.
        self._is_half = any(p.is_floating_point() and p.itemsize == 2 for p in model.parameters())
        self._tolerance = 5e-2 if self._is_half else 1e-3

    def run(self, by_patient: bool) -> Method:
        model, batch = self._model, self._batch
        with torch.no_grad():
            with _advising("the model must run on rows of the features' shapes and types"):
                self._check_state_is_kept()
                # A sample of one row is common, and is where squeeze() goes wrong.
                one = trace(model, batch.select(torch.arange(1)))
            with _advising(f"the loss {self._loss.name} must take the outputs and the labels"):
                self._loss.check_labels(one.output, self._labels)
                self._repeatable = self._check_rows_stay_apart()
        with _advising("torch must be able to train it: an in-place change may be in the way"):
            self._gradients = self._row_gradients()
            # Half the typical norm, so that clipping has work to do.
            self._bound = float(self._gradients.norm(dim=1).median()) / 2 or 1.0
            clipper = self._fastest(by_patient)
        values = sum(each.numel() for each in one.layers.values())
        return Method(clipper, max(1, min(MOST_ROWS, _MOST_OUTPUT_VALUES // max(1, values))))

    def _fastest(self, by_patient: bool) -> type[Clipper]:
        if not by_patient:
            # It fails on tied weights, for example.
            with suppress(Exception):
                return self._verified(GhostClipper)
        try:
            return self._verified(Clipper)
        except Refusal:
            # Stock language models use their tables in ways that no hook sees.
            if not takes_indices(self._model):
                raise
        except Exception:
            pass
        return self._verified(LoopClipper)

    def _check_state_is_kept(self) -> None:
        model = self._model

        def state() -> dict[str, Tensor]:
            # A frozen weight may be large, so its sum stands for it.
            frozen = {n: p.sum() for n, p in model.named_parameters() if not p.requires_grad}
            own = trainable(model) | dict(model.named_buffers())
            return frozen | {name: value.clone() for name, value in own.items()}

        for name, layer in model.named_modules():
            # It rescales the rows that are looked up, which small weights might not show.
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
                refuse_layer(model, name, "rewrites the weights that the data uses: drop max_norm")
        before = state()
        trace(model, self._batch)
        for name, value in state().items():
            if name not in before or not torch.equal(value, before[name]):
                owner, _, field = name.rpartition(".")
                refuse_layer(
                    model,
                    owner,
                    f"writes to '{field}' as it reads data, without noise: "
                    "make it constant (track_running_stats=False in a norm layer)",
                )

    def _check_rows_stay_apart(self) -> bool:
        """Change the last row, then remove it. Tell whether the model is free of randomness."""
        model, loss, batch = self._model, self._loss, self._batch
        whole = trace(model, batch)
        losses = loss(whole.output, batch.labels)
        repeatable = torch.equal(whole.layers[""], trace(model, batch, seed=1).layers[""])

        def change(values: Tensor) -> Tensor:
            changed = values.clone()
            changed[-1] = values[-1] < 1
            if values.is_floating_point() and not takes_indices(model):
                # A large value also disturbs a maximum over the batch.
                changed[-1] += 4
            return changed

        labels = torch.cat([batch.labels[:-1], (batch.labels[-1:] == 0).to(batch.labels.dtype)])
        neighbours = [(Batch(map_inputs(change, batch.features), labels, batch.sizes), 1e-4)]
        # With one row fewer, random layers would draw differently for the others.
        if repeatable:
            neighbours.append((batch.select(torch.arange(_ROWS - 1)), self._tolerance / 10))

        for neighbour, tolerance in neighbours:
            traced, before = trace(model, neighbour), whole.layers
            if _others_moved(before[""], traced.layers[""], tolerance):
                culprit = next(
                    name
                    for name, output in traced.layers.items()
                    if name in before and _others_moved(before[name], output, tolerance)
                )
                refuse_layer(
                    model, culprit, "mixes rows: a row's output must depend on that row only"
                )
            if _others_moved(losses, loss(traced.output, neighbour.labels), tolerance):
                raise Refusal(
                    "unsafe-loss",
                    f"the loss {loss.name} mixes rows: a row's loss must depend on that row only",
                )
        return repeatable

    def _row_gradients(self) -> Tensor:
        """Compute each row's gradient by plain autograd, without Opacus."""
        parameters, rows = list(trainable(self._model).values()), []
        # Random layers draw the clipper's masks only for the whole batch.
        pieces = self._batch.pieces(1 if self._repeatable else _ROWS)
        with same_randomness(), torch.enable_grad():
            for piece in pieces:
                outputs = call(self._model, piece.inputs_on(CPU, copy=True))
                for loss in self._loss(outputs, piece.labels):
                    row = torch.autograd.grad(loss, parameters, None, True, materialize_grads=True)
                    rows.append(torch.cat([each.to_dense().flatten() for each in row]))
        if not (gradients := torch.stack(rows)).isfinite().all():
            detail = f"the model with the loss {self._loss.name} has NaN gradients on made-up rows"
            raise Refusal("unsafe-model", detail)
        return gradients

    def _verified(self, method: type[Clipper]) -> type[Clipper]:
        model, batch, bound, gradients = self._model, self._batch, self._bound, self._gradients
        if method is LoopClipper:
            return method  # No unit meets another in it, so there is nothing left to go wrong.
        clipper = method(model, self._loss, bound, CPU)
        clipper.rows_at_once = _ROWS
        with same_randomness():
            total = clipper.clipped_sum(batch)
        factors = (bound / (gradients.norm(dim=1) + 1e-6)).clamp(max=1)
        if not _errors(clipper, total - factors @ gradients).max() <= self._tolerance * bound:
            # Without clipping, one parameter's error does not spread to the others.
            clipper.bound = torch.inf
            with same_randomness():
                errors = _errors(clipper, clipper.clipped_sum(batch) - gradients.sum(0))
            refuse_layer(
                model,
                list(clipper.parameters)[int(errors.argmax())].rpartition(".")[0],
                "gets wrong per-row gradients from Opacus: use its weights only by calling it, "
                "with the rows on the first axis",
            )
        if self._repeatable:
            moved = total - clipper.clipped_sum(batch.select(torch.arange(_ROWS - 1)))
            if not moved.norm() <= bound * (1 + self._tolerance):
                detail = f"with the loss {self._loss.name} lets one row exceed the bound"
                refuse_layer(model, "", detail)
        return method


@contextmanager
def _without_fused_attention() -> Iterator[None]:
    """Training never takes that shortcut, because of `FullDropout`."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


@contextmanager
def _advising(fix: str) -> Iterator[None]:
    try:
        yield
    except FlowerSecureError:
        raise
    except Exception as error:
        detail = f"{fix}. On made-up rows: {type(error).__name__}: {error}"
        raise Refusal("unsafe-model", detail) from error


def _made_up_model(model: nn.Module) -> nn.Module:
    subject = training_copy(model).to(CPU)
    with torch.no_grad():
        # Weights of zero, or saturated ones from the coordinator, would hide a fault.
        for parameter in trainable(subject).values():
            fan_in = parameter.shape[1:].numel()
            parameter.uniform_(-1, 1).div_(fan_in**0.5)
    for layer in subject.modules():
        if isinstance(layer, _DropoutNd):
            layer.p = 0.0
    return subject


def _others_moved(before: Tensor, after: Tensor, tolerance: float) -> bool:
    before, after = before[: _ROWS - 1].double(), after[: _ROWS - 1].double()
    return before.shape != after.shape or bool((before - after).norm() > tolerance * before.norm())


def _errors(clipper: Clipper, difference: Tensor) -> Tensor:
    parts = difference.split_with_sizes([p.numel() for p in clipper.parameters.values()])
    return torch.stack([part.norm() for part in parts])
