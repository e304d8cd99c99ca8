"""The client's half of distributed and central noise, whose terms the round's plan sets."""

from collections.abc import Collection
from itertools import accumulate

import numpy as np
from torch import Tensor, nn

from flower_secure.clients.dp.budget import BudgetSettings
from flower_secure.clients.dp.trained import trainable
from flower_secure.encoding.model import Model
from flower_secure.errors import Refusal
from flower_secure.sums.handoff import Handoff
from flower_secure.sums.release import Floats


def require_no_terms(handoff: Handoff | None) -> None:
    """Refuse to add local noise in a round whose plan has noise of its own."""
    if handoff is not None and (terms := handoff.terms) is not None:
        fix = (
            f"give DPClient noise={terms.mode!r}, or remove the strategy's noise"
            if terms.unit == "patient" and terms.mode != "local"
            else "remove the strategy's noise"
        )
        raise _mismatch(
            f"DPClient adds its own noise, and the round has {terms.mode} noise per {terms.unit} "
            f"as well: {fix}"
        )


def require_terms(
    handoff: Handoff | None, mode: str, plan: BudgetSettings, clipping_norm: float
) -> Handoff:
    """Refuse unless the round has noise that is at least as strict as the client's settings."""
    if handoff is None:
        raise _mismatch(f"noise={mode!r} needs the mod: use ClientApp(mods=[secure_mod])")
    if (terms := handoff.terms) is None:
        raise _mismatch(
            f"the round has no noise: set the strategy to {mode} noise, "
            "or give DPClient noise='local'"
        )
    own = {
        "unit": "patient",
        "mode": mode,
        "clipping_norm": clipping_norm,
        "sample_rate": float(plan.sample_rate),
    }
    for name, value in own.items():
        if (theirs := getattr(terms, name)) != value:
            raise _mismatch(
                f"the round's {name} is {theirs!r} and DPClient's is {value!r}: "
                "give the strategy the same"
            )
    for name, most in (("epsilon", plan.epsilon), ("delta", plan.delta)):
        if not (theirs := getattr(terms, name)) <= most:
            raise _mismatch(
                f"the run's {name} is {theirs} and DPClient allows {most}: lower the strategy's"
            )
    if handoff.noised is not None:
        raise _mismatch(f"a round of {mode} noise holds one gradient sum: call fit once")
    return handoff


def require_same_order(sent: Collection[str], own: Collection[str]) -> None:
    """The sum goes by position, and an app may have given `fit` its arrays by name or not."""
    if set(sent) == set(own) and list(sent) != list(own):
        detail = "the global model has this model's names in another order: keep state_dict's order"
        raise Refusal("model-mismatch", detail)


class Placing:
    """Lays a flat gradient sum out as a step over the model's entries.

    Attributes
    ----------
    trained
        For each entry, whether it gets a part.
    """

    def __init__(self, model: nn.Module, entries: Collection[Tensor], sent: Model) -> None:
        if [entry.numel() for entry in entries] != [tensor.size for tensor in sent.values()]:
            raise Refusal("model-mismatch", "the global model's tensors are not this model's")
        starts = list(accumulate((entry.numel() for entry in entries), initial=0))
        # A tied weight has several entries. Filling two would pass the bound, and the last one is
        # what load_state_dict keeps.
        last = {id(entry): at for at, entry in enumerate(entries)}
        places = [last[id(parameter)] for parameter in trainable(model).values()]
        self.trained = [at in places for at in range(len(entries))]
        self._slices, self._size = [slice(starts[at], starts[at + 1]) for at in places], starts[-1]

    def __call__(self, gradient_sum: Floats) -> Floats:
        """Negate the sum, and put zeros where nothing is trained."""
        step, at = np.zeros(self._size), 0
        for place in self._slices:
            np.negative(gradient_sum[at : (at := at + place.stop - place.start)], out=step[place])
        return step


def _mismatch(detail: str) -> Refusal:
    return Refusal("noise-mismatch", detail)
