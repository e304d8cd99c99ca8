"""The client's half of distributed and central noise, which `secure_mod` adds and accounts for."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from flower_secure.clients.dp.budget_settings import BudgetSettings
from flower_secure.clients.dp.trained import trainable
from flower_secure.errors import Refusal
from flower_secure.sums.handoff import Handoff


def require_no_terms(handoff: Handoff | None) -> None:
    """Refuse to add local noise in a round in which the mod would add its own."""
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
    """Refuse unless the mod will add noise that is at least as strict as the client's settings."""
    if handoff is None:
        raise _mismatch(f"noise={mode!r} is added by the mod: use ClientApp(mods=[secure_mod])")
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
    if handoff.clipped_sum is not None:
        raise _mismatch(f"a round of {mode} noise holds one gradient sum: call fit once")
    return handoff


def require_same_order(sent: Collection[str], own: Collection[str]) -> None:
    """The sum goes by position, and an app may have given `fit` its arrays by name or not."""
    if set(sent) == set(own) and list(sent) != list(own):
        detail = "the global model has this model's names in another order: keep state_dict's order"
        raise Refusal("model-mismatch", detail)


def as_descent(
    model: nn.Module, entries: Iterable[Tensor], gradient_sum: Tensor
) -> list[NDArray[Any] | None]:
    """Negate a flat gradient sum and lay it out as the entries, with None where none belongs."""
    parameters = trainable(model).values()
    parts = (-gradient_sum.cpu().double()).split_with_sizes([p.numel() for p in parameters])
    unplaced = {
        id(parameter): np.reshape(part.numpy(), tuple(parameter.shape))
        for parameter, part in zip(parameters, parts, strict=True)
    }
    # A tied weight has several entries. Filling two would pass the bound, and the last one is
    # what load_state_dict keeps.
    return [unplaced.pop(id(entry), None) for entry in reversed(list(entries))][::-1]


def _mismatch(detail: str) -> Refusal:
    return Refusal("noise-mismatch", detail)
