import re
from pathlib import Path

import pytest

from flower_secure.protocol import link
from scripts import write_reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *ROOT.glob("examples/*/README.md")]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_the_contents_list_every_page():
    contents = prose(ROOT / "docs/README.md")
    pages = [page.relative_to(ROOT / "docs") for page in ROOT.glob("docs/*/*.md")]
    assert [page for page in pages if f"({page})" not in contents] == []


def test_the_python_reference_is_what_the_code_says():
    assert write_reference.PAGE.read_text(encoding="utf-8") == write_reference.page()


def test_every_error_code_is_in_the_index():
    codes = {value for name, value in vars(link).items() if name.isupper() and type(value) is str}
    for folder in ("flower_secure", "clients", "strategies", "simulations"):
        for path in (ROOT / folder).rglob("*.py"):
            codes |= {
                *re.findall(r'(?:Refusal|RoundError)\(\s*"([\w-]+)"', path.read_text("utf-8"))
            }
    index = prose(ROOT / "docs/reference/errors.md")
    assert len(codes) > 60
    assert {code for code in codes if f"`{code}`" not in index} == set()
