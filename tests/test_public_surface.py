"""What docs/reference/api.md promises, against public_surface.txt.

A line of that file may be added, or gain an optional argument. None may go or change its meaning.
To write it anew: python -m tests.test_public_surface
"""

import dataclasses
import inspect
import re
import typing
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import numpy as np
from flwr.app import Context, RecordDict
from typer.main import get_command

from flower_secure.cli.main import app
from flower_secure.clients import PersonalHead
from flower_secure.clients.mod_rules import read_rules
from flower_secure.errors import Refusal
from flower_secure.sums.rules import DPTable
from flower_secure.training.client_app import load_own
from flower_secure.training.settings import Settings, default_run_config
from flower_secure.trust.policy import PolicyFile
from tests.engine import offering

ROOT = Path(__file__).parents[1]
SNAPSHOT = Path(__file__).with_name("public_surface.txt")
MODULES = [
    "flower_secure",
    "flower_secure.analyses",
    "flower_secure.clients",
    "flower_secure.errors",
    "flower_secure.simulations",
    "flower_secure.simulations.statistics",
    "flower_secure.simulations.tables",
    "flower_secure.strategies",
    "flower_secure.strategies.legacy",
]
# Users are handed these, and do not make them.
RESULTS = {"Figure", "RoundReport", "Schema", "StudyResult", "Table"}
STRATEGY = ["reports", "start", "query"]
MEMBERS = {
    "DPClient": ["get_parameters", "fit", "evaluate"],
    "PaillierStrategy": STRATEGY,
    "PersonalHead": ["join", "select", "keep"],
    "SecretShareStrategy": STRATEGY,
    "SecureStrategy": STRATEGY,
    "StudyResult": ["analyses", "errors", "sums", "sites", "as_json"],
    "Table": ["name", "rows", "notes"],
}


def signature(function):
    """Annotations are left out, since they print differently from one Python to the next."""
    parameters = []
    for each in inspect.signature(function).parameters.values():
        if typing.get_origin(each.annotation) is typing.Unpack:
            (options,) = typing.get_args(each.annotation)
            names = options.__annotations__
            parameters += [inspect.Parameter(n, each.KEYWORD_ONLY, default=...) for n in names]
        elif each.name != "self":
            default = each.default
            default = ... if re.search(r"^<| at 0x", repr(default)) else default
            default = each.empty if each.default is each.empty else default
            parameters.append(each.replace(annotation=each.empty, default=default))
    text = str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")
    if len(text) <= 70:
        return text
    lines = "(\n    " + re.sub(r", (?=\*|\w+(?:=|, |$))", ",\n    ", text[1:-1]) + ",\n)"
    # It was released as required, and that line stays.
    return lines.replace("    labels=None,", "    labels,\n        # which may be left out")


def describe(name, value):
    if isinstance(value, type) and issubclass(value, Exception):
        yield f"{name} < {', '.join(base.__name__ for base in value.__bases__)}"
        return
    called = callable(value) and name not in RESULTS
    yield name + (signature(value) if called else "")
    fields = [f.name for f in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    fields = fields or getattr(value, "_fields", [])
    for member in MEMBERS.get(name, fields if name in RESULTS else []):
        if member in fields or hasattr(value, member):
            found = getattr(value, member, None)
            yield f"{name}.{member}" + (signature(found) if inspect.isfunction(found) else "")


def commands(path, command):
    yield path
    for each in command.params:
        words = [*each.opts, *each.secondary_opts]
        words = [each.name.upper()] if each.param_type_name == "argument" else words
        words += ["..."] * (each.multiple or each.nargs == -1)
        if each.required:
            words.append("(required)")
        elif each.default is not None:
            words.append(f"= {each.default}")
        yield "    " + " ".join(words)
    for name, child in sorted(getattr(command, "commands", {}).items()):
        yield from commands(f"{path} {name}", child)


def node_config_keys():
    """Note each key that the parts of a site look up."""
    asked = set()

    class Watched(dict):
        def get(self, key, default=None):
            asked.add(key)
            return super().get(key, default)

        def __contains__(self, key):
            asked.add(key)
            return super().__contains__(key)

    absent = str(ROOT / "absent")
    config = Watched({"dp-ledger": absent, "dp-dataset": "ward", "dp-epsilon-cap": 1.0})
    config.update(data=absent, schema=absent)
    context = Context(1, 1, config, RecordDict(), {})
    rules = read_rules(context, (), 2)
    PersonalHead({"body": np.zeros(1), "head": np.zeros(1)}, ["head"], context)
    for settings in (Settings(schema=absent), Settings(backbone=absent, classes="a,b")):
        with suppress(Refusal), offering(None, rules.site):
            load_own(config, settings, None)
    return sorted(asked)


def surface():
    sections = {}
    for path in MODULES:
        module = import_module(path)
        sections[path] = [
            line
            for name in sorted(module.__all__)
            for line in describe(name, getattr(module, name))
        ]
    sections["commands"] = commands("flower-secure", get_command(app))
    sections["run config"] = [f"{key} = {value!r}" for key, value in default_run_config().items()]
    sections["node config"] = node_config_keys()
    sections["policy"] = [
        prefix + field.alias + " (required)" * field.is_required()
        for prefix, table in [("", PolicyFile), ("dp.", DPTable)]
        for field in table.model_fields.values()
    ]
    return "\n".join("\n".join([f"[{title}]", *lines, ""]) for title, lines in sections.items())


def test_the_public_surface_is_that_of_the_snapshot():
    assert surface().splitlines() == SNAPSHOT.read_text(encoding="utf-8").splitlines()


def test_the_api_page_lists_every_public_name():
    page = (ROOT / "docs/reference/api.md").read_text(encoding="utf-8")
    names = {name for path in MODULES for name in [path, *import_module(path).__all__]}
    assert {name for name in names if f"`{name}`" not in page} == set()


def test_docs_and_examples_import_only_public_names():
    files = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*/README.md")]
    files += ROOT.glob("examples/*/*/*.py")
    text = "\n".join(file.read_text(encoding="utf-8") for file in files)
    used = {
        f"{module}.{name.strip()}"
        for module, names in re.findall(r"from (flower_secure[\w.]*) import ([\w, ]+)", text)
        for name in names.split(",")
    }
    public = {f"{path}.{name}" for path in MODULES for name in import_module(path).__all__}
    assert "flower_secure.clients.secure_mod" in used
    assert used - public - set(MODULES) == set()


if __name__ == "__main__":
    SNAPSHOT.write_text(surface(), encoding="utf-8")
