"""The shell commands of docs/deployment.md."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "deployment.md"


def commands(heading):
    """Return the one shell block under a heading."""
    sections = re.split(r"^#{2,} ", PAGE.read_text(encoding="utf-8"), flags=re.MULTILINE)
    (section,) = (text for text in sections if text.startswith(f"{heading}\n"))
    (block,) = re.findall(r"^```sh\n(.*?)\n```", section, flags=re.MULTILINE | re.DOTALL)
    return block
