"""The manual's examples run and print what it shows, its links lead somewhere, and its reference is current.

`python -m tests.manual` renews the reference and the outputs.
"""

import doctest
import re
import tomllib

import pytest

from tests.manual.examples import PAGES, ROOT, run_page
from tests.manual.reference import GENERATED
from tileknn.jobs import api
from tileknn.jobs.estimators import classifiers, regressors, searches

DOCS = ROOT / "docs"


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """The anchors of a page's headings, as GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each link within the repository."""
    found = re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


@each(PAGES)
def test_examples_print_what_the_page_shows(page, here):
    for output in run_page(page.read_text("utf-8")):
        assert output.is_current, f"The page shows:\n{output.shown}\nThe example printed:\n{output.printed}"


@pytest.mark.parametrize(
    ("shown", "is_current"),
    [
        ("rows 3 (0.1 s; plain scan)\nend", True),
        ("rows 3 (0.1 s; 8-bit filter (AVX2); plain scan)\nend", True),
        ("rows 3 ...", True),
        ("rows 4 (0.1 s)\nend", False),
        ("rows 3 (0.1 s)", False),
    ],
)
def test_only_times_and_elided_text_may_differ(shown, is_current):
    page = f"```python\nprint('rows 3 (2.5 s; KD-tree)\\nend')\n```\n\n```text\n{shown}\n```\n"
    assert [output.is_current for output in run_page(page)] == [is_current]


@each(GENERATED)
def test_the_reference_is_current(page):
    assert page.read_text("utf-8") == GENERATED[page](), "Run `python -m tests.manual`."


def test_links_lead_to_files_and_headings():
    broken = [
        f"{page.name}: {target}#{anchor}"
        for page in [*PAGES, ROOT / "CHANGELOG.md"]
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_every_page_is_in_the_contents_and_on_the_site():
    pages = set(DOCS.rglob("*.md"))
    assert pages - {target for target, _ in links(DOCS / "README.md")} == {DOCS / "README.md"}
    menu = str(tomllib.loads((ROOT / "zensical.toml").read_text())["project"]["nav"])
    assert {DOCS / name for name in re.findall(r"[\w/-]+\.md", menu)} == pages


def test_the_source_files_that_the_manual_names_exist():
    folders = ("benchmarks", "jobs", "pipeline", "storage", "tests")
    files = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*.py")]
    named = {name for page in PAGES for name in re.findall(r"`([\w/]+\.py)`", prose(page))}
    missing = {name for name in named if not any(file.endswith(f"/{name}") for file in files)}
    assert missing == {"storage/readers/formats/raw8.py"}  # The example of a new format.


@pytest.mark.parametrize("module", [api, classifiers, regressors, searches])
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed
