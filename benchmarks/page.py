"""Rewrite the tables of docs/explanation/performance.md from the figures in out/bench/.

A table keeps the rows that it has, and an empty block gets all of its benchmark's figures.
"""

import json
import re
import sys

from benchmarks.figures import BENCHMARKS, OUT, ROOT, Figure

PAGE = ROOT / "docs/explanation/performance.md"


def find_block(page: str, name: str) -> re.Match[str]:
    """Find what lies between the comments <!-- name --> and <!-- end -->."""
    block = re.search(rf"<!-- {name} -->\n(.*?)<!-- end -->", page, re.DOTALL)
    if block is None:
        sys.exit(f"{PAGE} has no block <!-- {name} -->")
    return block


def replace_block(page: str, name: str, lines: list[str]) -> str:
    block = find_block(page, name)
    return page[: block.start(1)] + "\n".join(lines) + "\n\n" + page[block.end(1) :]


def table(block: str, measured: dict[str, str]) -> list[str]:
    names = re.findall(r"^\| (.*?) \|", block, re.MULTILINE)[1:] or list(measured)
    if gone := [name for name in names if name not in measured]:
        sys.exit(f"{PAGE} has rows that no benchmark gives: {gone}")
    return ["| Figure | Measured |", "|---|---|", *(f"| {n} | {measured[n]} |" for n in names)]


def main() -> None:
    page, machines = PAGE.read_text(encoding="utf-8"), set()
    for name in BENCHMARKS:
        if not (path := OUT / f"{name}.json").exists():
            print(f"{name} was not run, so its table stays as it is")
            continue
        saved = json.loads(path.read_text(encoding="utf-8"))
        machines.add(saved["machine"])
        measured = {
            each["name"]: Figure(each["name"], each["value"], each["unit"]).measured
            for each in saved["figures"]
        }
        if len(measured) < len(saved["figures"]):
            sys.exit(f"{name} gives two figures one name, so a row could get the wrong one")
        lines = table(find_block(page, name)[1], measured)
        lines += ["", f"Load average: {max(saved['load_average']):.1f}."]
        page = replace_block(page, name, lines)
    page = replace_block(page, "machine", [f"Measured on {each}." for each in sorted(machines)])
    PAGE.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
