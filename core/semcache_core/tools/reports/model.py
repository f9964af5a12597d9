"""A report, apart from how it is drawn."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Plot:
    title: str
    x_label: str
    y_label: str
    series: dict[str, list[tuple[float, float]]]
    bars: bool = False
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
