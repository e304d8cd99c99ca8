"""A site's work for one round: checked on its way to the sum, and kept until that is opened.

Its form says which tensors it has. Those are usually the global model's, but a reply may lack some,
have new ones, or have further records. Such a tensor starts from zero.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import zip_longest
from typing import Self

import msgpack
import numpy as np

from flower_secure.encoding import fixed_point, ranges
from flower_secure.encoding.fixed_point import decode_scalars, encode_scalars
from flower_secure.encoding.model import Model, Tensor, is_real, match_tensors, named_as, raw_bytes
from flower_secure.errors import Refusal, RoundError
from flower_secure.protocol.base import Memory
from flower_secure.sums.messages import TRAIN, Form, Metrics, TensorForm, record_of, shown
from flower_secure.sums.site import Result, Task, pending_names

_SIZE_BYTES = 8


@dataclass(frozen=True, repr=False)
class Update:
    """A result that is fit to be summed.

    The change is `tensors` less `starts`. Once it has been noised or thinned, `tensors` is the
    change itself and `starts` is None.
    """

    weight: float
    metrics: Metrics
    tensors: Sequence[Tensor] = ()
    starts: Sequence[Tensor] | None = None
    trained: tuple[bool, ...] = ()
    """Under noise: which tensors the model's change applies to."""
    form: Form | None = None
    """That of `tensors`, if it is not the model's."""
    counts: tuple[float, ...] = (0.0, 0.0)
    """Under `PatientNoise`: the entries of `BatchCounts`."""

    @classmethod
    def check(cls, task: Task, result: Result) -> Self:
        """Refuse a result that has nothing to add or cannot be added."""
        weight = float(result.weight)
        if weight == 0:
            raise Refusal("nothing-to-add", "the weight is 0")
        if not 1e-9 <= weight <= 1e18:
            raise Refusal("bad-weight", "the weight must be 0, or from 1e-9 to 1e18")
        # The changes must be weighed by the very number that their sum is divided by.
        weight = float(decode_scalars(encode_scalars([Fraction(weight)]))[0])
        if task.purpose != TRAIN:
            return cls(weight, result.metrics)
        given, form = _tensors_to_sum(task, result)
        starts = starts_of(task.model, form)
        tensors = match_tensors(starts, given)
        for at, (name, start) in enumerate(starts.items()):
            if (sent := task.model.get(name, start)) is not start and sent.shape == start.shape:
                tensors[at] = without_constants(tensors[at], sent)
        update = cls(weight, result.metrics, tensors, list(starts.values()), form=form)
        for name, magnitude in zip(map(shown, starts), update.magnitudes, strict=True):
            if not math.isfinite(magnitude):
                raise Refusal("not-finite", f"tensor {name!r} holds NaN or infinity")
            if magnitude >= ranges.LARGEST:
                detail = f"the weight times the change in {name!r} is over {ranges.LARGEST:.0e}"
                raise Refusal("too-large", detail)
        return update

    def as_form(self, model: Model, wanted: Form | None) -> Self | None:
        """Give the tensors that a sum is of, in its order, or None if the model's part differs."""
        if self.form == wanted:
            return self
        own, wanted = (form_of(model) if each is None else each for each in (self.form, wanted))
        if not fits(own, wanted):
            return None
        by_form = dict(zip(own, self.pairs, strict=True))
        tensors, starts = ([by_form[each][part] for each in wanted] for part in (0, 1))
        return replace(self, tensors=tensors, starts=starts, form=wanted)  # type: ignore[arg-type]

    @property
    def pairs(self) -> list[tuple[Tensor, Tensor | None]]:
        """Each tensor with its start."""
        return list(zip_longest(self.tensors, self.starts or ()))

    @cached_property
    def magnitudes(self) -> tuple[float, ...]:
        """Each tensor's largest change, times the weight."""
        return tuple(self.weight * fixed_point.largest_change(*pair) for pair in self.pairs)

    def changes(self) -> Iterator[Tensor]:
        """Yield each tensor's change, flat and in float64."""
        for tensor, start in self.pairs:
            yield np.subtract(tensor, 0 if start is None else start, dtype=np.float64).ravel()


def _tensors_to_sum(task: Task, result: Result) -> tuple[Model, Form | None]:
    model, given = task.model, named_as(task.model, result.tensors)
    is_alike = {n: t.shape for n, t in given.items()} == {n: t.shape for n, t in model.items()}
    # A list of another length does not say which of the model's names it has.
    is_nameless = all(map(str.isdecimal, given)) and not all(map(str.isdecimal, model))
    may_differ = task.takes_any_form and all(map(is_real, given.values()))
    is_empty = not (given or result.further)
    if not may_differ or is_empty or is_nameless or (is_alike and not result.further):
        return given, None
    tensors = {**({name: given[name] for name in model} if is_alike else given), **result.further}

    def like(name: str, tensor: Tensor) -> Tensor:
        """The global model's types hold. The mean of new whole numbers is not rounded."""
        if name in model and model[name].shape == tensor.shape:
            return model[name]
        return tensor if tensor.dtype.kind == "f" else tensor.astype(np.float64)

    return tensors, form_of({name: like(name, tensor) for name, tensor in tensors.items()})


def form_of(model: Model) -> Form:
    """Describe a model's tensors."""
    return tuple(TensorForm(name=n, shape=t.shape, dtype=t.dtype.name) for n, t in model.items())


def starts_of(model: Model, form: Form | None = None) -> dict[str, Tensor]:
    """Give what each tensor's change is measured from. A mask's infinities count as zero."""
    starts = {name: _finite(tensor) for name, tensor in model.items()}
    if form is None:
        return starts
    sent = set(form_of(model))
    return {
        each.name: starts[each.name]
        if each in sent
        else np.broadcast_to(np.zeros((), each.dtype), each.shape)
        for each in form
    }


def without_constants(tensor: Tensor, sent: Tensor) -> Tensor:
    """Put zero where a site has left an infinity as it came. Where it has not, put NaN."""
    return np.where(np.isinf(sent), np.where(tensor == sent, 0, np.nan), tensor)


def with_constants(mean: Model, model: Model) -> dict[str, Tensor]:
    """Give a mean the global model's infinities back."""
    return {
        name: np.where(np.isinf(sent), sent, tensor)
        if (sent := model.get(name)) is not None and sent.shape == tensor.shape and _has_inf(sent)
        else tensor
        for name, tensor in mean.items()
    }


def fits(own: Form, wanted: Form) -> bool:
    """Tell whether a reply has the wanted model exactly, and at least the wanted other records."""
    return _of_model(own) == _of_model(wanted) and set(wanted) <= set(own)


def agreed_form(current: Form, offered: Mapping[int, Form]) -> Form:
    """Choose the form to sum. The model's part changes only if all sites have the same one."""
    first = next(iter(offered.values()), current)
    is_unanimous = all(_of_model(form) == _of_model(first) for form in offered.values())
    model = _of_model(first if is_unanimous else current)
    fitting = [form for form in offered.values() if _of_model(form) == model] or [current]
    everyones, anyones = set.intersection(*map(set, fitting)), set.union(*map(set, fitting))
    require_alike(each.name for each in anyones - everyones)
    return current if everyones == set(current) else fitting[0]


def require_alike(odd_arrays: Iterable[str]) -> None:
    """Fail a round in which the sites' further records differ. Part of one would pass for all."""
    if odd := sorted(set(map(shown, odd_arrays))):
        detail = (
            f"not every site has the arrays {odd} in one shape, so they have no mean: reply alike "
            "at every site, or allow the record by name to send it in clear"
        )
        raise RoundError("wrong-shape", detail)


def _of_model(form: Form) -> set[TensorForm]:
    return {each for each in form if record_of(each.name) is None}


def _has_inf(tensor: Tensor) -> bool:
    if tensor.dtype.kind != "f":
        return False
    # A sum needs no array of flags.
    with np.errstate(all="ignore"):
        return not np.isfinite(tensor.sum()) and bool(np.isinf(tensor).any())


def _finite(tensor: Tensor) -> Tensor:
    return np.where(np.isinf(tensor), 0, tensor) if _has_inf(tensor) else tensor


class PendingUpdate:
    """Holds the latest update of one purpose, under a label that says what it was made for."""

    def __init__(self, memory: Memory, purpose: str) -> None:
        self._memory, (self._update, self._label) = memory, pending_names(purpose)

    def put(self, label: bytes, update: Update) -> None:
        """Keep this update in place of any other."""
        self._memory.update({self._label: label, self._update: pack_update(update)})

    def drop(self) -> None:
        """Forget the update."""
        for name in (self._label, self._update):
            self._memory.pop(name, None)

    def get(self, label: bytes, model: Model) -> Update | None:
        """Return the update that was kept under this label."""
        if self._memory.get(self._label) != label:
            return None
        return unpack_update(self._memory[self._update], model)


def pack_update(update: Update) -> bytes:
    """Write an update. Every number is a float, so the length says nothing of the values."""
    types = [(tensor.dtype.str, tensor.size) for tensor in update.tensors]
    metrics = {name: np.asarray(value, float).tolist() for name, value in update.metrics.items()}
    form = update.form and [each.model_dump() for each in update.form]
    facts = msgpack.packb([float(update.weight), metrics, types, update.starts is not None, form])
    return b"".join([*map(raw_bytes, update.tensors), facts, len(facts).to_bytes(_SIZE_BYTES)])


def unpack_update(data: bytes, model: Model) -> Update:
    """Undo `pack_update`, with flat views of the tensors."""
    size = int.from_bytes(data[-_SIZE_BYTES:])
    weight, metrics, types, relative, written = msgpack.unpackb(
        data[-_SIZE_BYTES - size : -_SIZE_BYTES]
    )
    at, tensors = 0, []
    for dtype, count in types:
        tensors.append(np.frombuffer(data, dtype, count, at))
        at += tensors[-1].nbytes
    form = written and tuple(map(TensorForm.model_validate, written))
    starts = [start.ravel() for start in starts_of(model, form).values()] if relative else None
    return Update(weight, metrics, tensors, starts, form=form)
