"""Puts a table of figures into the docs, between `<!-- generated: NAME -->` and `<!-- end -->`."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

ROOT = Path(__file__).parents[1]


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def pages() -> list[Path]:
    return [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def _find(name: str) -> tuple[Path, re.Pattern[str]]:
    """A figure stands once, so exactly one page must have a place for it."""
    opening = f"<!-- generated: {name} -->\n"
    (page,) = (page for page in pages() if opening in page.read_text())
    return page, re.compile(f"(?<={re.escape(opening)}).*?(?=<!-- end -->)", re.DOTALL)


def publish(name: str, text: str) -> None:
    page, place = _find(name)
    page.write_text(place.sub(lambda _: f"{text}\n", page.read_text()))


def published_rows(name: str) -> dict[str, list[str]]:
    """The cells of each row of a table that is in the docs, by the first of them."""
    page, place = _find(name)
    (table,) = place.findall(page.read_text())
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:])
    return {cells[0]: cells for cells in rows}


def update(name: str, header: Sequence[str], rows: Iterable[Sequence[str]], order: Iterable[str]) -> None:
    """Replace or add some rows. `order` has the first cell of every row that is to stay."""
    merged = {**published_rows(name), **{cells[0]: cells for cells in rows}}
    publish(name, markdown(header, [merged[key] for key in order if key in merged]))
