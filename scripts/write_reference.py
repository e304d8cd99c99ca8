"""Write docs/reference/python.md from the public names' signatures and docstrings."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parents[1] / "docs/reference/python.md"
MODULES = (
    "strategies",
    "clients",
    "analyses",
    "simulations",
    "simulations.tables",
    "simulations.statistics",
    "errors",
)
METHODS = {
    "SecureStrategy": ("start", "query"),
    "DPClient": ("fit", "evaluate"),
    "PersonalHead": ("join", "select", "keep"),
}
# Their parameters are described once, by a private class that they share.
SHARED_BASES = ("StrategyCore", "SumNoise")
# Users are handed these, or find their fields on a page of their own.
NO_SIGNATURE = ("Figure", "RoundReport", "Schema", "Settings", "StudyResult", "Table")
HEADING = """\
# Python reference

`python scripts/write_reference.py` writes this page from the code.
`flower_secure.strategies.legacy` has the three strategies for Flower's legacy API, with the same
parameters. For a command's options, give it `--help`.
"""


def page() -> str:
    lines, described = [HEADING], set[str]()
    for path in MODULES:
        module = import_module(f"flower_secure.{path}")
        lines.append(f"## `{module.__name__}`\n")
        if path == "errors":
            lines += [_error(name, getattr(module, name)) for name in sorted(module.__all__)]
            continue
        # A class that others refer to comes before them.
        for name in sorted(
            module.__all__, key=lambda name: (name != "SecureStrategy", name.lower())
        ):
            lines += _entry(name, getattr(module, name), described)
    return "\n".join(lines) + "\n"


def _error(name: str, error: type) -> str:
    return f"- `{name}`: {' '.join((error.__doc__ or '').split())}"


def _entry(name: str, value: Any, described: set[str]) -> Iterator[str]:
    yield f"### `{name}`\n"
    if not (inspect.isclass(value) or inspect.isfunction(value)):
        yield f"A `{type(value).__name__}` with the default settings.\n"
        return
    is_error = inspect.isclass(value) and issubclass(value, Exception)
    if not (is_error or name in NO_SIGNATURE):
        yield _signature(name, value)
    yield from _docstring(value)
    for base in getattr(value, "__mro__", ()):
        if base.__name__ in SHARED_BASES and base.__name__ not in described:
            described.add(base.__name__)
            yield from _docstring(base)
    for method in METHODS.get(name, ()):
        yield _signature(f"{name}.{method}", getattr(value, method))
        yield from _docstring(getattr(value, method))


def _signature(name: str, function: Any) -> str:
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    text = re.sub(
        r"<built-in function (\w+)>|<function .*? at \w+>",
        lambda m: m[1] or "...",
        str(inspect.Signature(parameters)),
    )
    lines = textwrap.wrap(name + text, 100, subsequent_indent="    ", break_long_words=False)
    return "\n".join(["```python", *lines, "```\n"])


def _docstring(value: Any) -> Iterator[str]:
    """Turn each NumPy-style section into a list."""
    prose, *sections = re.split(r"\n(\w+)\n-{4,}\n", inspect.cleandoc(value.__doc__ or ""))
    if prose:
        yield prose.strip() + "\n"
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title not in ("Parameters", "Attributes"):
            yield f"{title}:\n"
        for term, meaning in re.findall(r"^(\S.*)\n((?: +.*\n?)+)", body, re.MULTILINE):
            names = ", ".join(f"`{each}`" for each in term.partition(" :")[0].split(", "))
            yield f"- {names}: {' '.join(meaning.split())}"
        yield ""


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
