"""Draws a report for a terminal."""

import textwrap
from collections.abc import Sequence

from tabulate import tabulate

from semcache_core.display import printable
from semcache_core.tools.reports.model import Report

_WIDEST = 70


def table(rows: Sequence[Sequence[object]], head: Sequence[str] = ()) -> str:
    cells = [[textwrap.fill(printable(cell), _WIDEST) for cell in row] for row in rows]
    return tabulate(cells, head, "simple" if head else "plain", disable_numparse=True)


def as_text(report: Report) -> str:
    blocks = [report.title]
    for section in report.sections:
        if not section.page_only and (section.rows or section.text):
            parts = [
                section.title,
                textwrap.fill(printable(section.text), 100),
                section.rows and table(section.rows, section.head),
            ]
            blocks.append("\n".join(str(part) for part in parts if part))
    return "\n\n".join(blocks)
