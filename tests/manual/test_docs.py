"""Runs every Python example in the manual, and follows its links."""

import importlib
import re
from pathlib import Path

import pytest
from processes import run_python

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def name(page):
    return page.name


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text("utf-8"))], ids=name
)
def test_examples_run(page, tmp_path):
    """A page's examples share one new interpreter. Its tracebacks point at the page's own lines."""
    text = page.read_text("utf-8")
    examples = ["\n" * text.count("\n", 0, match.start(1)) + match[1] for match in EXAMPLE.finditer(text)]
    printed = run_python(
        f"""
        names = {{"__name__": "__main__"}}
        try:
            for example in {examples!a}:
                exec(compile(example, {str(page)!a}, "exec"), names)
        except ModuleNotFoundError as error:
            if error.name not in ("torch", "cv2"):
                raise
            print("\\nneeds", error.name)
        """,
        cwd=tmp_path,
        MPLBACKEND="Agg",
    )
    if missing := re.search(r"\nneeds (\w+)\n\Z", printed):
        pytest.skip(f"the rest of the page compares with {missing[1]}, which is not installed")


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", words.lower()).replace(" ", "-") for words in headings]


@pytest.mark.parametrize("module", ["", ".signal", ".ndimage", ".learn", ".nn", ".datasets"])
def test_the_reference_lists_every_public_name(module):
    text = (ROOT / "docs" / "reference.md").read_text("utf-8")
    imported = importlib.import_module(f"fastconv{module}")
    names = getattr(imported, "_COMPILED", None) or imported.__all__
    assert [public for public in names if not re.search(rf"[`.]{public}\b", text)] == []
