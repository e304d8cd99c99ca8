"""How a setting is declared: what it may be, and how the command line shows it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import Field, dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Literal

from flower_secure.errors import SettingError

if TYPE_CHECKING:
    from pydantic import TypeAdapter

BY_SCENARIO = "the scenario's"


@dataclass(frozen=True)
class Limits:
    """A type, pydantic's constraints on it, and the same in words for an error."""

    kind: Any
    allowed: str
    gt: float | None = None
    ge: float | None = None
    lt: float | None = None
    le: float | None = None
    min_length: int | None = None
    pattern: str | None = None

    def require(self, key: str, value: object) -> None:
        """Raise SettingError unless the value is within the limits."""
        # Pydantic takes more for a float than a run config can hold, such as a Decimal.
        if not isinstance(value, int | float | str):
            raise SettingError(key, value, self.allowed)
        try:
            _validator(self).validate_python(value, strict=True)
        except ValueError:
            raise SettingError(key, value, self.allowed) from None


@cache
def _validator(limits: Limits) -> "TypeAdapter[Any]":
    import pydantic  # Loading it would about double the time that `--help` takes.

    constraints = {
        name: bound
        for name, bound in vars(limits).items()
        if name not in ("kind", "allowed") and bound is not None
    }
    constrained: Any = Annotated[limits.kind, pydantic.Field(**constraints)]
    return pydantic.TypeAdapter(constrained)


def one_of(choices: Collection[str]) -> Limits:
    return Limits(Literal[tuple(choices)], f"one of {', '.join(choices)}")


def whole(least: int, most: int | None = None, most_means: str = "") -> Limits:
    span = f"of {least} or more" if most is None else f"from {least} to {most}{most_means}"
    return Limits(int, f"a whole number {span}", ge=least, le=most)


POSITIVE = Limits(float, "a finite number above 0", gt=0, lt=float("inf"))
SHARE = Limits(float, "a share, above 0 and at most 1", gt=0, le=1)
WHOLE = Limits(int, "a whole number")
FLAG = Limits(bool, "true or false")
TEXT = Limits(str, "a text that is not empty", min_length=1)
FOLDER = Limits(str, "the path of a folder", min_length=1)


@dataclass(frozen=True)
class Declaration:
    """All about a setting but its name, type and default, which its field has.

    Attributes
    ----------
    limits
        None if they depend on other settings, and so are in `combinations`.
    help, metavar
        The flag's help, and the word that stands for its value there.
    shown
        Words for the default, where its value says nothing.
    of_tables
        Whether only the scenario for tables takes it.
    join
        For a flag that takes several values, what makes one string of them.
    of_deployment
        Whether only a run config takes it, for sites that have their own data.
    """

    limits: Limits | None
    help: str
    metavar: str | None = None
    shown: str | None = None
    of_tables: bool = False
    join: Callable[[Sequence[str]], str | None] | None = None
    of_deployment: bool = False


def setting(default: object, limits: Limits | None, help: str, **more: Any) -> Any:
    """Declare a field of `Settings`. `more` is the rest of its `Declaration`."""
    return field(default=default, metadata={Declaration: Declaration(limits, help, **more)})


def declaration_of(declared: Field[Any]) -> Declaration:
    declaration: Declaration = declared.metadata[Declaration]
    return declaration


def key_of(name: str) -> str:
    """Spell a field's name as the run config and the flags do."""
    return name.replace("_", "-")
