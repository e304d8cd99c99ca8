"""Rewrite the tables of docs/explanation/performance.md from the figures in out/bench/."""

import json
import re
import sys

from benchmarks.figures import BENCHMARKS, OUT, ROOT, Figure

PAGE = ROOT / "docs/explanation/performance.md"


def replace_block(page: str, name: str, lines: list[str]) -> str:
    """Put lines between the comments <!-- name --> and <!-- end -->."""
    block = re.search(rf"<!-- {name} -->\n(.*?)<!-- end -->", page, re.DOTALL)
    if block is None:
        sys.exit(f"{PAGE} has no block <!-- {name} -->")
    return page[: block.start(1)] + "\n".join(lines) + "\n\n" + page[block.end(1) :]


def main() -> None:
    page, machines = PAGE.read_text(encoding="utf-8"), set()
    for name in BENCHMARKS:
        if not (path := OUT / f"{name}.json").exists():
            print(f"{name} was not run, so its table stays as it is")
            continue
        saved = json.loads(path.read_text(encoding="utf-8"))
        machines.add(saved["machine"])
        lines = ["| Figure | Measured | Target |", "|---|---|---|"]
        for fields in saved["figures"]:
            del fields["missed"]
            figure = Figure(**fields)
            lines.append(f"| {figure.name} | {figure.measured} | {figure.verdict} |")
        before, after = saved["load_average"]
        lines += ["", f"Load average: {before:.1f} before, {after:.1f} after."]
        page = replace_block(page, name, lines)
    page = replace_block(page, "machine", [f"Measured on {each}." for each in sorted(machines)])
    PAGE.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
