"""Draws a report as one HTML page, with its plots inside it."""

import base64
import io
from pathlib import Path

try:
    from jinja2 import Environment
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter
except ImportError as error:
    raise ImportError('Reports need: pip install "safe-semcache[report]"') from error

from semcache_core.stats.labels import DISTANCE_STEP
from semcache_core.tools.reports.model import Plot, Report

_COLOURS = ("#0b6e99", "#c2410c")


def as_page(report: Report) -> str:
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    template = Environment(autoescape=True, trim_blocks=True).from_string(source)
    return template.render(report=report, image=_data_url)


def draw(plot: Plot) -> Figure:
    figure = Figure(figsize=(5.4, 3.4), layout="constrained")
    axes = figure.subplots()
    if plot.band:
        axes.axvspan(
            plot.band[1], plot.band[2], color="#fbbf24", alpha=0.18, label=plot.band[0], lw=0
        )
    width = DISTANCE_STEP / len(plot.series)
    for place, (name, points) in enumerate(plot.series.items()):
        xs, ys, colour = [x for x, _ in points], [y for _, y in points], _COLOURS[place]
        if plot.bars:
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
            on_line = [y for at, y in points if abs(at - x) < 1e-9 and not plot.bars]
            axes.plot([x] * len(on_line), on_line, "o", color=colour)
    axes.set_title(plot.title, loc="left", fontsize=11)
    axes.set(xlabel=plot.x_label, ylabel=plot.y_label)
    for axis, percent in ((axes.xaxis, plot.x_percent), (axes.yaxis, plot.y_percent)):
        if percent:
            axis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    axes.legend(fontsize=8, framealpha=0.9)
    return figure


def _data_url(plot: Plot) -> str:
    draw(plot).savefig(image := io.BytesIO(), format="png", dpi=150)
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
