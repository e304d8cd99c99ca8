"""Whether clipping really bounds this model and loss: its layers, and a trial on made-up rows.

The model sees only the shape and type of the site's rows, so its errors hold no patient's data.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.dropout import _DropoutNd

from flower_secure.clients.dp.clipping import Clipper, LoopClipper, Slots
from flower_secure.clients.dp.device import full_precision
from flower_secure.clients.dp.gradients import has_opacus
from flower_secure.clients.dp.loss import RowLoss
from flower_secure.clients.dp.model import (
    call,
    frozen_layers,
    main_output,
    map_inputs,
    tensors_in,
    trainable,
    training_copy,
)
from flower_secure.clients.dp.reading import takes_indices
from flower_secure.clients.dp.rows import Batch, Rows
from flower_secure.clients.dp.screen import Screen
from flower_secure.errors import FlowerSecureError, Refusal, SettingError

# Odd and prime, so that no other axis is likely to pass for the rows.
_ROWS = 7
# The layers' outputs in one pass, and the inputs and gradients that are held for one piece.
_MOST_OUTPUT_VALUES, _MOST_HELD_VALUES = 1 << 26, 1 << 25
# Slots fill more evenly in a larger piece.
_MOST_ROWS_IN_SLOTS = 8192

_REPLACEMENTS: dict[type[nn.Module], str] = {
    nn.LSTM: "DPLSTM",
    nn.GRU: "DPGRU",
    nn.RNN: "DPRNN",
    nn.MultiheadAttention: "DPMultiheadAttention",
}

CPU = torch.device("cpu")


def checked_clipper(
    model: nn.Module,
    loss: RowLoss,
    table: Rows,
    bound: float,
    device: torch.device,
    *,
    rows_at_once: int | None,
    has_policy: bool,
    has_ledger: bool,
) -> Clipper:
    """Give the fastest clipper that is right for this model, or refuse and name the cause."""
    with same_randomness(), _without_fused_attention(), full_precision(CPU):
        trial = _Trial(model, loss, table.example())
        clipper = trial.run()(model, loss, bound, device)
    # Only under a policy is the coordinator not trusted with the code, which could read any row.
    if has_policy and type(clipper) is not LoopClipper:
        clipper.slots = Slots(rows_at_once or trial.width(), trial.first_row)
        clipper.rows_at_once = max(clipper.slots.width, min(_MOST_ROWS_IN_SLOTS, trial.most_held()))
    else:
        usual = min(clipper.rows_at_once, trial.most_in_a_pass(), trial.most_held())
        clipper.rows_at_once = rows_at_once or usual
    # `FullDropout` slows every call of torch, so it is kept for the models that it changes.
    is_changed = any(
        isinstance(each, _DropoutNd | nn.MultiheadAttention) for each in model.modules()
    )
    clipper.draws_full_masks = is_changed or trial.one.has_drawn
    clipper.copies_inputs = trial.one.has_written
    may_stop = not (has_ledger or has_policy)
    clipper.screen = Screen(loss, trial.one.output, trial.model, table if may_stop else None)
    clipper.screen.inspect()
    return clipper


class _Trial:
    def __init__(self, model: nn.Module, loss: RowLoss, real: Batch) -> None:
        with _advising("the model must be one that copy.deepcopy can copy"):
            self.model = _made_up_model(model)
        self._loss, self._batch = loss, made_up_rows(real, _ROWS)
        self.first_row = self._batch.select(torch.arange(1))
        self._held: list[list[int]] = []
        # Half precision rounds in the third digit, and differently for another number of rows.
        self._is_half = any(p.is_floating_point() and p.itemsize == 2 for p in model.parameters())
        self._tolerance = 5e-2 if self._is_half else 1e-3

    def run(self) -> type[Clipper]:
        with torch.no_grad():
            with _advising("the model must run on rows of the features' shapes and types"):
                self._check_state_is_kept()
                # A sample of one row is common, and is where squeeze() goes wrong.
                self.one = trace(self.model, self.first_row)
            with _advising(f"the loss {self._loss.name} must take the outputs and the labels"):
                self._loss.valid(self.one.output, self.first_row.labels)
                self._repeatable = self._check_rows_stay_apart()
        with _advising("torch must be able to train it: an in-place change may be in the way"):
            self._gradients = self._row_gradients()
            # Half the typical norm, so that clipping has work to do.
            self._bound = float(self._gradients.norm(dim=1).median()) / 2 or 1.0
            try:
                self._check_formulas()
            except Exception as error:
                # Stock language models use their tables in ways that no hook sees.
                if isinstance(error, Refusal) and not takes_indices(self.model):
                    raise
                # No unit meets another in it, so there is nothing left to go wrong.
                return LoopClipper
        return Clipper

    def most_in_a_pass(self) -> int:
        return max(1, _MOST_OUTPUT_VALUES // max(1, _values(*self.one.layers.values())))

    def most_held(self) -> int:
        return max(1, _MOST_HELD_VALUES // self._held_values())

    def width(self) -> int:
        """Give the slots of a pass: so many that its rows cost about as much as it does empty.

        More would be wasted on the filler, and fewer would need more passes. The costs are in
        nanoseconds on one core, fitted to the models of `benchmarks.slots`.
        """
        outputs = self.one.layers.values()
        of_row = 30 + _values(*outputs) + self._held_values() + self.one.products / 16
        of_pass = 200_000 + 80_000 * len(outputs) + 2 * _values(*self.model.parameters())
        return min(2 ** max(0, round(math.log2(of_pass / of_row))), self.most_in_a_pass())

    def _held_values(self) -> int:
        return sum(map(sum, self._held)) + _values(*tensors_in(self.first_row.features))

    def _check_state_is_kept(self) -> None:
        model = self.model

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
        model, loss, batch = self.model, self._loss, self._batch
        whole = trace(model, batch)
        loss.check_total(whole.output, batch.labels)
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
        parameters, rows = list(trainable(self.model).values()), []
        # Random layers draw the clipper's masks only for the whole batch.
        pieces = self._batch.pieces(1 if self._repeatable else _ROWS)
        with same_randomness(), torch.enable_grad():
            for piece in pieces:
                outputs = call(self.model, piece.inputs_on(CPU, copy=True))
                for loss in self._loss(outputs, piece.labels):
                    row = torch.autograd.grad(loss, parameters, None, True, materialize_grads=True)
                    rows.append(torch.cat([each.to_dense().flatten() for each in row]))
        if not (gradients := torch.stack(rows)).isfinite().all():
            detail = f"the model with the loss {self._loss.name} has NaN gradients on made-up rows"
            raise Refusal("unsafe-model", detail)
        return gradients

    def _check_formulas(self) -> None:
        model, batch, bound, gradients = self.model, self._batch, self._bound, self._gradients
        clipper = Clipper(model, self._loss, bound, CPU)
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
        self._held = clipper.widths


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


def _values(*tensors: Tensor) -> int:
    return sum(each.numel() for each in tensors)


def _others_moved(before: Tensor, after: Tensor, tolerance: float) -> bool:
    before, after = before[: _ROWS - 1].double(), after[: _ROWS - 1].double()
    return before.shape != after.shape or bool((before - after).norm() > tolerance * before.norm())


def _errors(clipper: Clipper, difference: Tensor) -> Tensor:
    parts = difference.split_with_sizes([p.numel() for p in clipper.parameters.values()])
    return torch.stack([part.norm() for part in parts])


def check_layers(model: nn.Module) -> None:
    """Refuse a model for what can be seen without running it."""
    if not isinstance(model, nn.Module):
        raise SettingError("model", type(model).__name__, "a torch.nn.Module")
    frozen = frozen_layers(model)
    for name, layer in model.named_modules():
        if has_opacus(layer):
            raise Refusal(
                "unsafe-model",
                "Opacus is already attached to the model: pass the plain model, "
                "without make_private, or call to_standard_module()",
            )
        # Opacus's validator looks at trainable layers only, and passes affine=False.
        if isinstance(layer, _BatchNorm) and not (name in frozen and layer.track_running_stats):
            fix = "freeze a pretrained one by requires_grad_(False), or else use LayerNorm"
            refuse_layer(model, name, f"mixes rows: {fix}, or GroupNorm with one group")
        for kind, replacement in _REPLACEMENTS.items():
            if isinstance(layer, kind) and any(p.requires_grad for p in layer.parameters()):
                refuse_layer(
                    model, name, f"has no per-row gradients: use opacus.layers.{replacement}"
                )
    types = {p.dtype for p in model.parameters() if p.requires_grad}
    # Half precision rounds a sum by more than the clipping bound allows for.
    if types not in ({torch.float32}, {torch.float64}):
        raise SettingError(
            "the model's trainable types",
            sorted(map(str, types)),
            "float32 or float64. Frozen weights may be of half precision",
        )


def refuse_layer(model: nn.Module, name: str, reason: str) -> NoReturn:
    """Raise a refusal that names a layer of the model."""
    kind = type(model.get_submodule(name)).__name__
    subject = f"layer '{name}' ({kind})" if name else f"the model ({kind})"
    raise Refusal("unsafe-model", f"{subject} {reason}")


@dataclass(frozen=True, repr=False)
class Trace:
    """The model's output, and each layer's in the order in which they finish. The model is "".

    `products` is about how many multiplications its linear and convolutional layers made.
    `has_drawn` tells whether it drew a random number, and `has_written` if it changed its input.
    """

    output: Any
    layers: dict[str, Tensor]
    products: int
    has_drawn: bool
    has_written: bool


@contextmanager
def same_randomness(seed: int = 0) -> Iterator[None]:
    """Seed torch for the block."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def made_up_rows(like: Batch, count: int) -> Batch:
    """Make rows with values in [0, 2): as indices, masks or labels, 0 and 1 are always valid."""

    def make(real: Tensor) -> Tensor:
        values = 2 * torch.rand(count, *real.shape[1:])
        if real.is_floating_point():
            return values.to(real.dtype)
        if real.ndim > 1 and real.shape[-1] > 1:
            values[..., 0] = 1  # A mask that hides every position would give NaN.
        return values.floor().to(real.dtype)

    features = map_inputs(make, like.features)
    labels = torch.randint(2, (count, *like.labels.shape[1:])).to(like.labels.dtype)
    return Batch(features, labels, torch.ones(count, dtype=torch.long))


def trace(model: nn.Module, batch: Batch, seed: int = 0) -> Trace:
    """Run a model on the CPU."""
    layers: dict[str, Tensor] = {}
    products: list[int] = []

    def record(name: str, layer: nn.Module, _inputs: object, output: object) -> None:
        first = tensors_in(output)[:1]
        if first and first[0].shape[:1] == (batch.count,):
            layers[name] = first[0].clone()
            if isinstance(layer, nn.Linear | _ConvNd):
                products.append(first[0].numel() * layer.weight.shape[1:].numel())

    def check_groups(name: str, layer: nn.GroupNorm, inputs: tuple[Tensor, ...]) -> None:
        if inputs[0][0].numel() == layer.num_groups:
            refuse_layer(
                model, name, "has one value in a group, so its output is constant: use LayerNorm"
            )

    with ExitStack() as hooks, same_randomness(seed):
        for name, layer in model.named_modules():
            hooks.enter_context(layer.register_forward_hook(partial(record, name)))
            if isinstance(layer, nn.GroupNorm):
                hooks.enter_context(layer.register_forward_pre_hook(partial(check_groups, name)))
        before, inputs = torch.get_rng_state(), batch.inputs_on(CPU, copy=True)
        versions = [each._version for each in tensors_in(inputs)]
        output = call(model, inputs)
        has_written = versions != [each._version for each in tensors_in(inputs)]
        has_drawn = not torch.equal(before, torch.get_rng_state())
    layers[""] = main_output(output, or_any=True)
    if layers[""].shape[:1] != (batch.count,):
        fix = ": use squeeze(-1), not squeeze()" * (batch.count == 1)
        refuse_layer(model, "", f"must return a tensor with the rows first{fix}")
    return Trace(output, layers, sum(products), has_drawn, has_written)
