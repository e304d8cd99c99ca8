"""A trial on made-up rows, which shows whether clipping really bounds this model and loss.

The model sees only the shape and type of the site's rows, so its errors hold no patient's data.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from flower_secure.clients.dp.clipping import Clipper, GhostClipper, trainable, training_copy
from flower_secure.clients.dp.layers import refuse_layer
from flower_secure.clients.dp.loss import RowLoss
from flower_secure.clients.dp.rows import Batch, takes_indices
from flower_secure.errors import FlowerSecureError, Refusal

# Odd and prime, so that no other axis is likely to pass for the rows.
_ROWS = 7
_TOLERANCE = 1e-3
_CPU = torch.device("cpu")


def choose_clipper(
    model: nn.Module, loss: RowLoss, table: Batch, *, by_patient: bool
) -> type[Clipper]:
    """Give the fastest method that clips this model correctly, or refuse and name the cause."""
    try:
        with _same_randomness():
            return _run_trial(_made_up_model(model), loss, table, by_patient)
    except FlowerSecureError:
        raise
    except Exception as error:
        fix = (
            "write in-place operations (x += y, inplace=True) out of place"
            if "inplace" in str(error)
            else "the model must map one tensor of rows to one tensor, and the loss must accept it"
        )
        raise Refusal(
            "unsafe-model", f"{fix}. On made-up rows: {type(error).__name__}: {error}"
        ) from error


def _run_trial(model: nn.Module, loss: RowLoss, table: Batch, by_patient: bool) -> type[Clipper]:
    batch = _made_up_rows(table)
    with torch.no_grad():
        _check_state_is_kept(model, batch)
        # A sample of one row is common, and is where squeeze() goes wrong.
        loss.check_labels(_trace(model, batch.features[:1])[""], table.labels)
        repeatable = _check_rows_stay_apart(model, loss, batch)
    gradients = _row_gradients(model, loss, batch)
    # Half the typical norm, so that clipping has work to do.
    bound = float(gradients.norm(dim=1).median()) / 2 or 1.0
    verify = partial(_check_clipper, model, loss, batch, gradients, bound, repeatable)
    if not by_patient:
        # It fails on tied weights, for example. Hooks then work, or give the reason.
        with suppress(Exception):
            return verify(GhostClipper)
    return verify(Clipper)


@contextmanager
def _same_randomness(seed: int = 0) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def _made_up_model(model: nn.Module) -> nn.Module:
    subject = training_copy(model).to(_CPU)
    with torch.no_grad():
        # Weights of zero, or saturated ones from the coordinator, would hide a fault.
        for parameter in trainable(subject).values():
            fan_in = parameter.shape[1:].numel()
            parameter.uniform_(-1, 1).div_(fan_in**0.5)
    for layer in subject.modules():
        if isinstance(layer, _DropoutNd):
            layer.p = 0.0
    return subject


def _made_up_rows(table: Batch) -> Batch:
    """Make rows with values in [0, 2): as indices or labels, 0 and 1 are always valid."""
    features = 2 * torch.rand(_ROWS, *table.features.shape[1:])
    labels = torch.randint(2, (_ROWS, *table.labels.shape[1:]))
    sizes = torch.ones(_ROWS, dtype=torch.long)
    return Batch(features.to(table.features.dtype), labels.to(table.labels.dtype), sizes)


def _check_state_is_kept(model: nn.Module, batch: Batch) -> None:
    def state() -> dict[str, Tensor]:
        return dict(model.named_parameters()) | dict(model.named_buffers())

    before = {name: value.clone() for name, value in state().items()}
    for name, layer in model.named_modules():
        # It rescales the rows that are looked up, which the trial's small weights might not show.
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            refuse_layer(model, name, "rewrites the weights that the data uses: drop max_norm")
    _trace(model, batch.features)
    for name, value in state().items():
        if name not in before or not torch.equal(value, before[name]):
            owner, _, field = name.rpartition(".")
            refuse_layer(
                model,
                owner,
                f"writes to '{field}' as it reads data, without noise: "
                "make it constant (track_running_stats=False in a norm layer)",
            )


def _check_rows_stay_apart(model: nn.Module, loss: RowLoss, batch: Batch) -> bool:
    """Change the last row, then remove it. Tell whether the model is free of randomness."""
    whole = _trace(model, batch.features)
    losses = loss(whole[""], batch.labels)
    repeatable = torch.equal(whole[""], _trace(model, batch.features, seed=1)[""])

    changed = Batch(batch.features.clone(), batch.labels.clone(), batch.sizes)
    changed.features[-1] = batch.features[-1] < 1
    if not takes_indices(model):
        # A large value also disturbs a maximum over the batch.
        changed.features[-1] += 4
    changed.labels[-1] = batch.labels[-1] == 0
    neighbours = [changed]
    # With one row fewer, random layers would draw differently for the others.
    if repeatable:
        neighbours.append(batch.select(torch.arange(_ROWS - 1)))

    for neighbour in neighbours:
        traced = _trace(model, neighbour.features)
        if _others_moved(whole[""], traced[""]):
            culprit = next(n for n in traced if n in whole and _others_moved(whole[n], traced[n]))
            refuse_layer(model, culprit, "mixes rows: a row's output must depend on that row only")
        if _others_moved(losses, loss(traced[""], neighbour.labels)):
            raise Refusal(
                "unsafe-loss",
                f"the loss {loss.name} mixes rows: a row's loss must depend on that row only",
            )
    return repeatable


def _trace(model: nn.Module, features: Tensor, seed: int = 0) -> dict[str, Tensor]:
    """Run the model, and give each layer's output in the order in which they finish."""
    outputs: dict[str, Tensor] = {}

    def record(name: str, _layer: nn.Module, _inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and output.shape[:1] == features.shape[:1]:
            outputs[name] = output.clone()

    def check_groups(name: str, layer: nn.GroupNorm, inputs: tuple[Tensor, ...]) -> None:
        if inputs[0][0].numel() == layer.num_groups:
            refuse_layer(
                model, name, "has one value in a group, so its output is constant: use LayerNorm"
            )

    handles = []
    for name, layer in model.named_modules():
        handles.append(layer.register_forward_hook(partial(record, name)))
        if isinstance(layer, nn.GroupNorm):
            handles.append(layer.register_forward_pre_hook(partial(check_groups, name)))
    with _same_randomness(seed):
        model(features.clone())
    for handle in handles:
        handle.remove()
    if "" not in outputs:
        refuse_layer(
            model, "", "must return one tensor with the rows first: use squeeze(-1), not squeeze()"
        )
    return outputs


def _others_moved(before: Tensor, after: Tensor) -> bool:
    before, after = before[: _ROWS - 1].double(), after[: _ROWS - 1].double()
    if before.shape != after.shape:
        return True
    return bool((before - after).norm() > 1e-4 * before.norm())


def _row_gradients(model: nn.Module, loss: RowLoss, batch: Batch) -> Tensor:
    """Compute each row's gradient by plain autograd, without Opacus."""
    parameters = list(trainable(model).values())
    with _same_randomness(), torch.enable_grad():
        losses = loss(model(batch.features.clone()), batch.labels)
        rows = [
            torch.autograd.grad(losses[row], parameters, retain_graph=True, materialize_grads=True)
            for row in range(_ROWS)
        ]
    gradients = torch.stack([torch.cat([g.to_dense().flatten() for g in row]) for row in rows])
    if not gradients.isfinite().all():
        raise Refusal(
            "unsafe-model", f"the model with the loss {loss.name} has NaN gradients on made-up rows"
        )
    return gradients


def _check_clipper(
    model: nn.Module,
    loss: RowLoss,
    batch: Batch,
    gradients: Tensor,
    bound: float,
    repeatable: bool,
    method: type[Clipper],
) -> type[Clipper]:
    clipper = method(model, loss, bound, _CPU)
    with _same_randomness():
        total = clipper.clipped_sum(batch)
    factors = (bound / (gradients.norm(dim=1) + 1e-6)).clamp(max=1)
    errors = (total - factors @ gradients).split_with_sizes(
        [p.numel() for p in clipper.parameters.values()]
    )
    error_of = {name: float(e.norm()) for name, e in zip(clipper.parameters, errors, strict=True)}
    if not all(error <= _TOLERANCE * bound for error in error_of.values()):
        refuse_layer(
            model,
            _most_misjudged(model, loss, batch, gradients).rpartition(".")[0],
            "gets wrong per-row gradients from Opacus: use its weights only by calling it, "
            "with the rows on the first axis",
        )
    if repeatable:
        moved = total - clipper.clipped_sum(batch.select(torch.arange(_ROWS - 1)))
        if not moved.norm() <= bound * (1 + _TOLERANCE):
            refuse_layer(model, "", f"with the loss {loss.name} lets one row exceed the bound")
    return method


def _most_misjudged(model: nn.Module, loss: RowLoss, batch: Batch, gradients: Tensor) -> str:
    """Name the parameter at fault. Without clipping, its error does not spread to the others."""
    clipper = Clipper(model, loss, torch.inf, _CPU)
    with _same_randomness():
        error = clipper.clipped_sum(batch) - gradients.sum(0)
    parts = error.split_with_sizes([p.numel() for p in clipper.parameters.values()])
    return list(clipper.parameters)[int(torch.stack([part.norm() for part in parts]).argmax())]
