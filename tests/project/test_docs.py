"""The README's program runs as it stands, and the docs point at things that exist."""

import re
import subprocess
import sys
from collections import Counter

import pytest

import cute_kernels as ck
from scripts import docs_tables
from scripts.docs_tables import ROOT, pages

PAGES = {str(page.relative_to(ROOT)): page for page in (*pages(), ROOT / "CHANGELOG.md")}


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_readmes_program_prints_what_it_says(tmp_path):
    (program,) = re.findall(r"```python\n(.*?)```", PAGES["README.md"].read_text(), re.DOTALL)
    checked = program + "assert y.isfinite().all() and y.any()"
    printed = subprocess.check_output([sys.executable, "-c", checked], cwd=ROOT, text=True)
    assert printed.strip() == program.strip().rpartition("# ")[2]


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page, broken = PAGES[name], []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_source_names_only_pages_that_exist():
    folders = ("cute_kernels", "pipelines", "ptxcheck", "scripts", "examples")
    texts = [file.read_text() for folder in folders for file in (ROOT / folder).rglob("*.py")]
    named = {page for text in texts for page in re.findall(r"docs/[\w/-]+\.md", text)}
    assert named and named <= set(PAGES)


def test_the_readme_lists_every_page():
    readme = PAGES["README.md"].read_text()
    assert [name for name in PAGES if f"]({name})" not in readme] == ["README.md"]


def test_each_generated_table_stands_once_and_is_filled_in():
    pattern = r"<!-- generated: (\S+) -->\n(.*?)<!-- end -->"
    tables = [table for page in pages() for table in re.findall(pattern, page.read_text(), re.DOTALL)]
    assert set(Counter(name for name, _ in tables).values()) == {1}
    assert not [name for name, text in tables if "|---" not in text]


def test_publishing_replaces_one_table_and_nothing_else(tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    template = "a\n<!-- generated: x -->\n{}\n<!-- end -->\nb\n<!-- generated: y -->\nkept\n<!-- end -->\n"
    page.write_text(template.format("old\nrows"))
    monkeypatch.setattr(docs_tables, "pages", lambda: [page])
    docs_tables.publish("x", docs_tables.markdown(["h"], [[r"\1"]]))
    assert page.read_text() == template.format("| h |\n|---|\n| \\1 |")


def test_an_update_replaces_and_adds_rows_keeps_the_others_and_drops_unlisted_ones(tmp_path, monkeypatch):
    page, header = tmp_path / "page.md", ["case", "time"]
    template = "<!-- generated: x -->\n{}\n<!-- end -->\n"
    page.write_text(template.format(docs_tables.markdown(header, [["a", "1"], ["c", ""], ["gone", "9"]])))
    monkeypatch.setattr(docs_tables, "pages", lambda: [page])
    docs_tables.update("x", header, [["b", "2"], ["a", "3"]], order="abcd")
    assert page.read_text() == template.format(docs_tables.markdown(header, [["a", "3"], ["b", "2"], ["c", ""]]))


def test_the_changelog_opens_with_this_version():
    assert re.search(r"^## ([\d.]+)", PAGES["CHANGELOG.md"].read_text(), re.MULTILINE)[1] == ck.__version__
