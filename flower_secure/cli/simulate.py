"""`flower-secure simulate`. It has a flag for each field of `Settings`."""

from dataclasses import Field, fields
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

from typer import Option, echo
from typer.core import TyperCommand

from flower_secure.training.choices import AUTO
from flower_secure.training.settings import BY_SCENARIO, Settings, declaration_of, key_of

_JOINS = {field.name: join for field in fields(Settings) if (join := declaration_of(field).join)}
_OF_OWN_DATA = ("data", "backbone", "image_side", "classes", "features", "one_row_per_patient")
_LISTS = {f"--{key_of(name)}" for name in _JOINS}


class ListCommand(TyperCommand):
    """Reads `--data A B`, as a shell's glob gives it, as `--data A --data B`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spread: list[str] = []
        option = None
        for word in args:
            if word.startswith("--"):
                option = word.partition("=")[0]
            elif option in _LISTS and spread[-1] != option:
                spread.append(option)
            spread.append(word)
        return super().parse_args(ctx, spread)


def simulate(
    *,
    ray_address: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Head of a Ray cluster that this machine belongs to."),
    ] = None,
    leakage_audit: Annotated[
        bool, Option("--leakage-audit", help="Add the canary audit to the report. It is slower.")
    ] = False,
    **flags: Any,
) -> None:
    """Train a model across virtual hospitals or devices, with Flower on Ray."""
    for name, join in _JOINS.items():
        flags[name] = join(flags[name]) if flags[name] else None
    settings = Settings(**{name: value for name, value in flags.items() if value is not None})
    from flower_secure.simulations import run_simulation

    run_simulation(settings, echo, ray_address, leakage_audit)


def _flag(field: Field[Any]) -> Parameter:
    declaration = declaration_of(field)
    of_own_data = declaration.of_tables or field.name in _OF_OWN_DATA
    option = Option(
        None if field.default == AUTO or declaration.shown == BY_SCENARIO else field.default,
        *[f"--{key_of(field.name)}"] * (field.type is bool),
        help=declaration.help,
        metavar=declaration.metavar,
        show_default=declaration.shown or True,
        rich_help_panel="Your own data" if of_own_data else None,
    )
    kind = list[str] | None if declaration.join else field.type
    return Parameter(field.name, Parameter.KEYWORD_ONLY, default=option, annotation=kind)


def _signature() -> Signature:
    """Spell `**flags` out for Typer, with `--out` last as in the other commands."""
    *own, _ = signature(simulate).parameters.values()
    *flags, out = (
        _flag(each) for each in fields(Settings) if not declaration_of(each).of_deployment
    )
    return Signature([*flags, *own, out])


simulate.__signature__ = _signature()  # type: ignore[attr-defined]  # `inspect` reads it
