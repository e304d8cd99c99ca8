"""Which tensors a mean is of: usually the global model's, but the sites may reply with others.

A reply may lack some, have new ones, or have further records. Such a tensor starts from zero.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from flower_secure.encoding.model import Model, Tensor
from flower_secure.errors import RoundError
from flower_secure.sums.messages import Form, TensorForm
from flower_secure.sums.names import record_of, shown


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
