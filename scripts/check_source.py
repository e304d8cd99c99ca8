"""Run mypy --strict and import-linter on the source, laid out as it is installed.

In the repository root both would skip clients/, simulations/ and strategies/, and pass.
"""

import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYPROJECT = ROOT / "pyproject.toml"
PACKAGE = "flower_secure"


def lay_out(tree: Path) -> int:
    """Copy the source to `tree` under its import names, and return its number of files."""
    setuptools = tomllib.loads(PYPROJECT.read_text(encoding="utf-8"))["tool"]["setuptools"]
    files = 0
    for package, folder in setuptools["package-dir"].items():
        shutil.copytree(ROOT / folder, tree.joinpath(*package.split(".")))
        files += len(list((ROOT / folder).rglob("*.py")))
    packages = {".".join(path.parent.relative_to(tree).parts) for path in tree.rglob("*.py")}
    if unlisted := packages - set(setuptools["packages"]):
        sys.exit(f"pyproject.toml would leave these out of a wheel: {', '.join(sorted(unlisted))}")
    return files


def types_hold(tree: Path, files: int) -> bool:
    scripts = sorted((ROOT / "scripts").glob("*.py"))
    command = [sys.executable, "-m", "mypy", "--strict", f"--config-file={PYPROJECT}"]
    command += [f"--cache-dir={ROOT / '.mypy_cache'}", PACKAGE, *map(str, scripts)]
    mypy = subprocess.run(command, cwd=tree, stdout=subprocess.PIPE, text=True)
    print(mypy.stdout, end="", flush=True)
    checked = re.search(r"(\d+) source files", mypy.stdout)
    if checked is None or int(checked[1]) != files + len(scripts):
        print(f"mypy should have checked {files + len(scripts)} files")
        return False
    return mypy.returncode == 0


def layers_hold(tree: Path) -> bool:
    linter = Path(sysconfig.get_path("scripts"), "lint-imports")
    command = [str(linter), "--no-cache", "--no-logo", str(PYPROJECT)]
    return subprocess.run(command, cwd=tree).returncode == 0


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder)
        files = lay_out(tree)
        passed = [types_hold(tree, files), layers_hold(tree)]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
