"""Gives a result its three faces: text, HTML and JSON."""

import html
import os
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python


def printable(value: object) -> str:
    """Users' text must not move the cursor or colour the screen."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


class Displayed:
    # The layouts know every result, so they are imported only when one is shown.

    def __repr__(self) -> str:
        from semcache_core.tools.reports.layouts import layout
        from semcache_core.tools.reports.text import as_text

        return as_text(layout(self))

    def html(self) -> str:
        """One self-contained page."""
        from semcache_core.tools.reports.layouts import layout
        from semcache_core.tools.reports.page import as_page

        return as_page(layout(self))

    def save_report(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.html(), encoding="utf-8")

    def json(self) -> dict[str, Any]:
        data: dict[str, Any] = to_jsonable_python(self)
        return data

    def _repr_html_(self) -> str:
        try:
            return self.html().partition("<body>")[2].partition("</body>")[0]
        except ImportError:
            return f"<pre>{html.escape(repr(self))}</pre>"
