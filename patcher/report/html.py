"""One page that needs nothing else: the verdict, the findings, the patches and two plots."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader

from patcher.report.profile import headline, rankings
from patcher.report.summary import Report

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _TOP = 880, 240, 56, 28, 14


@dataclass(frozen=True)
class _Plot:
    """Dots on a logarithmic scale. What is below `least` lies on the bottom line."""

    values: Sequence[float | None]
    least: float
    limit: float

    @property
    def powers(self) -> range:
        known = [max(x, self.least) for x in (*self.values, self.limit) if x is not None]
        return range(math.floor(math.log10(min(known))), math.floor(math.log10(max(known))) + 2)

    def x(self, place: int) -> float:
        return round(_LEFT + (place + 0.5) / len(self.values) * (_WIDTH - _LEFT), 1)

    def y(self, value: float, powers: range) -> float:
        share = (math.log10(max(value, self.least)) - powers[0]) / (len(powers) - 1)
        return round(_HEIGHT - _BOTTOM - share * (_HEIGHT - _BOTTOM - _TOP), 1)


def page(title: str, report: Report) -> str:
    """The template escapes every name from the model, and the page may run no script."""
    loader = PackageLoader(__package__, ".")
    template = Environment(loader=loader, autoescape=True, trim_blocks=True).get_template(
        "page.html"
    )
    sizes = dict(width=_WIDTH, height=_HEIGHT, left=_LEFT, top=_TOP)
    helpers = dict(Plot=_Plot, headline=headline, rankings=rankings)
    return template.render(title=title, report=report, **sizes, **helpers)
