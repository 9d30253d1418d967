"""Keep the tables in docs/ equal to the committed results."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def read_rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in rows]
    return "\n".join([f"| {' | '.join(header)} |", "|---" * len(header) + "|", *lines]) if lines else "Not run."


def filled(page: Path, parts: Mapping[str, str]) -> str:
    """The page, with what stands between ``<!-- name -->`` and ``<!-- end -->`` replaced by ``parts[name]``."""
    pattern = r"<!-- (?!end)([\w.]+) -->.*?<!-- end -->"
    text = page.read_text(encoding="utf-8")
    return re.sub(pattern, lambda hit: f"<!-- {hit[1]} -->\n{parts[hit[1]]}\n<!-- end -->", text, flags=re.S)
