"""Follows a tutorial: writes its files, applies its changes, and runs its commands."""

import re
import subprocess
from pathlib import Path

TUTORIALS = Path(__file__).parents[1] / "docs/tutorials"


def pattern_of(line):
    """Hashes, figures and folders differ from run to run."""
    parts = re.split(r"/srv|\b[0-9a-f]{12,}\b|-?\d[\d,.]*(?:e-?\d+)?(?<![,.])", line)
    return r"\S+".join(map(re.escape, parts))


def follow(name, folder, environment):
    """Yield what each block of commands printed, once it is checked against the page."""
    page, exports = (TUTORIALS / name).read_text(encoding="utf-8"), []
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        first, _, rest = block.partition("\n")
        if language == "diff":
            _apply(folder / first.removeprefix("--- "), rest)
        elif language != "console":
            (folder / first.removeprefix("# ")).write_text(block, encoding="utf-8")
        else:
            commands = [line[2:] for line in block.splitlines() if line.startswith("$ ")]
            printed = _run("\n".join([*exports, *commands]), folder, environment)
            exports += [line for line in commands if line.startswith("export ")]
            shown = [line for line in block.splitlines() if not line.startswith(("$ ", "..."))]
            assert [x for x in shown if not re.search(pattern_of(x), printed)] == [], printed
            yield printed


def _apply(path, changes):
    text = path.read_text(encoding="utf-8")
    for hunk in changes.split("\n\n"):
        lines = hunk.strip("\n").splitlines()
        old, new = ("".join(f"{x[1:]}\n" for x in lines if x[0] != sign) for sign in "+-")
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    path.write_text(text, encoding="utf-8")


def _run(script, folder, environment):
    done = subprocess.run(
        ["bash", "-ec", script],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=600,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout
