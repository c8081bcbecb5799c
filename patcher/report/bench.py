"""What `bench` has measured, as a table and as a page with a chart."""

from collections.abc import Sequence
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader

from patcher.report.profile import LayerTime, rankings, seconds_by_module

_SHOWN = 8  # modules, in the terminal


@dataclass(frozen=True)
class Measurement:
    device: str
    precision: str
    threads: int | None  # None for as many as ncnn takes
    load_seconds: float
    median_seconds: float
    low_seconds: float  # a tenth of the runs are faster
    high_seconds: float  # and a tenth are slower
    peak_bytes: int
    layers: Sequence[LayerTime]

    @property
    def label(self) -> str:
        return f"{self.precision}, {self.threads or 'all'} thread{'s' * (self.threads != 1)}"

    @property
    def spread(self) -> str:
        return f"{self.low_seconds * 1e3:.4g} to {self.high_seconds * 1e3:.4g}"

    def as_json(self) -> dict[str, object]:
        own = {key: x for key, x in vars(self).items() if key != "layers"}
        return own | {"module_seconds": seconds_by_module(self.layers)}


@dataclass(frozen=True)
class Bench:
    run: str  # what was timed
    measurements: Sequence[Measurement]

    def __str__(self) -> str:
        lines = [f"Each run is {self.run}."]
        for device in dict.fromkeys(x.device for x in self.measurements):
            own = [x for x in self.measurements if x.device == device]
            lines += [
                f"On {device}:",
                f"  {'':22}{'median ms':>10}  {'spread':<18}{'load ms':>8}{'peak MiB':>10}",
            ]
            lines += [
                f"  {x.label:<22}{x.median_seconds * 1e3:>10.4g}  {x.spread:<18}"
                f"{x.load_seconds * 1e3:>8.0f}{x.peak_bytes / 2**20:>10.0f}"
                for x in own
            ]
            lines.append(f"  by module, with {own[0].label}:")
            rows = rankings(own[0].layers)["module"][:_SHOWN]
            lines += [f"    {share:>6} {ms:>10}  {name}" for name, ms, share in rows]
        return "\n".join(lines)

    def page(self, title: str) -> str:
        templates = Environment(loader=PackageLoader(__package__, "."), autoescape=True)
        return templates.get_template("bench.html").render(
            title=title, bench=self, rankings=rankings
        )
