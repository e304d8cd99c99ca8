"""The shell commands of docs/how-to/deployment.md and docs/how-to/consortium-by-hand.md."""

import re
from pathlib import Path

PAGES = [
    Path(__file__).parents[2] / "docs/how-to" / name
    for name in ("deployment.md", "consortium-by-hand.md")
]


def commands(heading):
    """Return the one shell block under a heading, which only one of the pages may have."""
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    sections = re.split(r"^#+ ", manual, flags=re.MULTILINE)
    (section,) = (text for text in sections if text.startswith(f"{heading}\n"))
    (block,) = re.findall(r"^```sh\n(.*?)\n```", section, flags=re.MULTILINE | re.DOTALL)
    return block
