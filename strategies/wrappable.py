"""Which of Flower's strategies can work from one weighted mean."""

from collections.abc import Iterator
from typing import Any

from flower_secure.errors import MismatchError, SettingError
from flower_secure.flower.strategy_calls import callers_in_flower

_COMPARES = "compares the sites' updates with each other"
_CLIPS = "clips each site's update at the coordinator"
_TREES = "joins the sites' trees, which cannot be summed"
_COUNTS = "reads each site's own clipping flag"
_CLIENT_SIDE_CLIPPING = "DifferentialPrivacyClientSideFixedClipping"
_NEEDS_SINGLE_UPDATES = {
    "Bulyan": _COMPARES,
    "FedMedian": _COMPARES,
    "FedTrimmedAvg": _COMPARES,
    "Krum": _COMPARES,
    "MultiKrum": _COMPARES,
    "QFedAvg": "scales each site's update by that site's loss",
    "FedXgbBagging": _TREES,
    "FedXgbCyclic": _TREES,
    "FedXgbNnAvg": _TREES,
    "FedAvgAndroid": "sends untyped bytes to clients that cannot run the mod",
    "DifferentialPrivacyServerSideFixedClipping": _CLIPS,
    "DifferentialPrivacyServerSideAdaptiveClipping": _CLIPS,
    "DifferentialPrivacyClientSideAdaptiveClipping": _COUNTS,
    "DPFedAvgAdaptive": _COUNTS,
    "DPFedAvgFixed": "sizes its noise for being added to each site's update",
}


def layers(strategy: Any) -> Iterator[Any]:
    """Yield a strategy, and those that it wraps in turn."""
    while strategy is not None:
        yield strategy
        strategy = getattr(strategy, "strategy", None)


def check_wrappable(strategy: Any, base: type) -> None:
    """Refuse a strategy of the other API, or one that needs to see single updates."""
    name = type(strategy).__name__
    if not isinstance(strategy, base):
        allowed = (
            f"an instance of {base.__module__}.Strategy (flower_secure.strategies wraps "
            "flwr.serverapp's, and flower_secure.strategies.legacy wraps flwr.server's)"
        )
        raise SettingError("strategy", getattr(strategy, "__name__", name), allowed)
    for layer in layers(strategy):
        for kind in type(layer).__mro__:
            reason = _NEEDS_SINGLE_UPDATES.get(kind.__name__) if is_flowers(kind) else None
            accounts = getattr(layer, "accountant", None) is not None
            if reason is None and accounts and kind.__name__ == _CLIENT_SIDE_CLIPPING:
                reason = "has an accountant, which must see each site's weight"
            if reason:
                allowed = f"one that needs only the weighted mean, and {kind.__name__} {reason}"
                raise SettingError("strategy", name, allowed)


def check_outermost(secure: object, base: type) -> None:
    """Refuse to be called by one of Flower's wrappers.

    It would read protected replies as updates, and count a site that declined as present.
    Nothing but the call stack tells a strategy what it has been wrapped in. The same goes for
    Flower's own secure aggregation, which no site with our mod takes part in.
    """
    for caller, method in callers_in_flower():
        if any(kind.__name__ == "SecAggPlusWorkflow" for kind in type(caller).__mro__):
            raise MismatchError(
                f"{type(secure).__name__} replaces {type(caller).__name__}: use DefaultWorkflow() "
                "without it, and secure_mod in place of its mod"
            )
        inside = list(layers(caller))[1:] if isinstance(caller, base) else []
        if any(layer is secure for layer in inside) and method != "start":
            outer, ours = type(caller).__name__, type(secure).__name__
            raise MismatchError(
                f"{outer} cannot read protected replies: put it inside, as in {ours}({outer}(...))"
            )


def noising_depth(strategy: Any) -> int | None:
    """Return the depth of Flower's DP wrapper. What lies inside it gets means without noise."""
    for depth, layer in enumerate(layers(strategy)):
        if any(kind.__name__ == _CLIENT_SIDE_CLIPPING for kind in type(layer).__mro__):
            return depth
    return None


def reads_further_records(strategy: Any) -> bool:
    """Tell whether a user's code gets the replies. Flower's own reads one record of a kind."""
    steps = ("train", "evaluate")
    readers = [name for step in steps for name in (f"aggregate_{step}", f"{step}_metrics_aggr_fn")]
    found = (getattr(layer, name, None) for layer in layers(strategy) for name in readers)
    return not all(map(is_flowers, filter(None, found)))


def is_flowers(thing: Any) -> bool:
    """Tell whether a class or function is Flower's own."""
    return str(getattr(thing, "__module__", "")).startswith("flwr.")
