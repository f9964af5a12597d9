"""Shows a result as text, as one HTML page or as JSON. Each result lays itself out as a `Report`.

The libraries that draw are imported on first use, since no request needs them.
"""

import base64
import html
import io
import os
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from pydantic_core import to_jsonable_python

T = TypeVar("T")
_WIDEST = 70
_COLOURS = ("#0b6e99", "#c2410c")


@dataclass(frozen=True)
class Plot:
    title: str
    x_label: str
    y_label: str
    series: dict[str, list[tuple[float, float]]]
    bar_width: float = 0  # 0 draws lines
    x_percent: bool = False
    y_percent: bool = False
    marks: dict[str, float] = field(default_factory=dict)  # vertical lines
    band: tuple[str, float, float] | None = None


@dataclass(frozen=True)
class Section:
    title: str = ""
    text: str = ""
    head: Sequence[str] = ()
    rows: Sequence[Sequence[object]] = ()
    plots: Sequence[Plot] = ()
    page_only: bool = False  # too long for a terminal


@dataclass(frozen=True)
class Report:
    title: str
    sections: list[Section]


class Displayed:
    def layout(self) -> Report:
        """A small result is a list of its fields."""
        rows = [
            (
                name.replace("_", " "),
                f"{item:.3g}" if isinstance(item, float) else "-" if item is None else item,
            )
            for name, value in vars(self).items()
            for item in (value if isinstance(value, list) else [value])
        ]
        return Report(type(self).__name__, [Section(rows=rows)])

    def __repr__(self) -> str:
        report = self.layout()
        blocks = [report.title]
        for section in report.sections:
            if not section.page_only and (section.rows or section.text):
                text = textwrap.fill(printable(section.text), 100)
                rows = table(section.rows, section.head) if section.rows else ""
                blocks.append("\n".join(filter(None, [section.title, text, rows])))
        return "\n\n".join(blocks)

    def html(self) -> str:
        """One self-contained page."""
        require_report_extra()
        from jinja2 import Environment

        source = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
        template = Environment(autoescape=True, trim_blocks=True).from_string(source)
        return template.render(report=self.layout(), image=_data_url)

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


def require_report_extra() -> None:
    if not (find_spec("jinja2") and find_spec("matplotlib")):
        raise ImportError('Reports need: pip install "safe-semcache[report]"')


def printable(value: object) -> str:
    """Users' text must not move the cursor or colour the screen."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def tracked(items: Iterable[T], doing: str, shown: bool, total: int | None = None) -> Iterable[T]:
    """With a progress bar, if this is a terminal and the work lasts."""
    if not shown:
        return items
    from tqdm import tqdm

    return tqdm(items, doing, total, leave=False, disable=None, delay=0.5)


def table(rows: Sequence[Sequence[object]], head: Sequence[str] = ()) -> str:
    from tabulate import tabulate

    cells = [[textwrap.fill(printable(cell), _WIDEST) for cell in row] for row in rows]
    return tabulate(cells, head, "simple" if head else "plain", disable_numparse=True)


def _data_url(plot: Plot) -> str:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(5.4, 3.4), layout="constrained")
    axes = figure.subplots()
    if plot.band:
        axes.axvspan(
            plot.band[1], plot.band[2], color="#fbbf24", alpha=0.18, label=plot.band[0], lw=0
        )
    width = plot.bar_width / len(plot.series)
    for place, (name, points) in enumerate(plot.series.items()):
        xs, ys, colour = [x for x, _ in points], [y for _, y in points], _COLOURS[place]
        if plot.bar_width:
            axes.bar(
                [x + place * width for x in xs],
                ys,
                width * 0.92,
                align="edge",
                color=colour,
                label=name,
            )
        elif points:
            axes.plot(xs, ys, color=colour, label=name, marker="." if len(points) < 3 else "")
    for (name, x), style in zip(plot.marks.items(), ("--", ":"), strict=False):
        axes.axvline(x, color="#333", linestyle=style, linewidth=1.1, label=name)
        for points, colour in zip(plot.series.values(), _COLOURS, strict=False):
            on_line = [y for at, y in points if abs(at - x) < 1e-9 and not plot.bar_width]
            axes.plot([x] * len(on_line), on_line, "o", color=colour)
    axes.set_title(plot.title, loc="left", fontsize=11)
    axes.set(xlabel=plot.x_label, ylabel=plot.y_label)
    for axis, percent in ((axes.xaxis, plot.x_percent), (axes.yaxis, plot.y_percent)):
        if percent:
            axis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    axes.legend(fontsize=8, framealpha=0.9)
    figure.savefig(image := io.BytesIO(), format="png", dpi=150)
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
