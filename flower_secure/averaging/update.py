"""A site's work for one round, checked on its way to the sum."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import zip_longest
from typing import Self

import numpy as np

from flower_secure.averaging.form import fits, form_of, starts_of, without_constants
from flower_secure.encoding import fixed_point, ranges, scalars
from flower_secure.encoding.model import Model, Tensor, is_real, match_tensors, named_as
from flower_secure.errors import Refusal
from flower_secure.sums.messages import TRAIN, Form, Metrics
from flower_secure.sums.names import shown
from flower_secure.sums.task import Result, Task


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
        weight = float(scalars.decode(scalars.encode([Fraction(weight)]))[0])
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
