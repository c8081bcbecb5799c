"""Where the time of a run goes."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

_SHOWN = 6  # of each ranking, in the terminal
_MOST_MODULES = 24


@dataclass(frozen=True)
class LayerTime:
    name: str
    kind: str
    module: str
    work: str
    seconds: float


def rankings(times: Sequence[LayerTime]) -> dict[str, list[tuple[str, str, str]]]:
    """By work, kind, module and layer: each name with its time and its share, longest first."""
    total = sum(layer.seconds for layer in times) or 1

    def ranked(key: Callable[[LayerTime], str]) -> list[tuple[str, str, str]]:
        sums: Counter[str] = Counter()
        for layer in times:
            sums[key(layer)] += layer.seconds  # type: ignore[assignment]
        return [(name, f"{s * 1e3:.3g} ms", f"{s / total:.1%}") for name, s in sums.most_common()]

    depth = _depth([layer.module for layer in times])
    work = {"work": ranked(lambda layer: layer.work or "the rest")}
    return (work if any(layer.work for layer in times) else {}) | {
        "kind": ranked(lambda layer: layer.kind),
        "module": ranked(lambda layer: _cut(layer.module, depth) or "the model itself"),
        "layer": ranked(lambda layer: f"{layer.name} {layer.module}".strip()),
    }


def seconds_by_module(times: Sequence[LayerTime]) -> dict[str, float]:
    sums: dict[str, float] = {}
    for layer in times:
        sums[layer.module] = sums.get(layer.module, 0) + layer.seconds
    return sums


def _cut(module: str, depth: int) -> str:
    return ".".join(module.split(".")[:depth])


def _depth(modules: Sequence[str]) -> int:
    """The deepest level of the model whose modules are still few enough to read."""
    levels = range(1, 2 + max((module.count(".") for module in modules), default=0))
    few = (n for n in levels if len({_cut(module, n) for module in modules}) <= _MOST_MODULES)
    return max(few, default=1)


def headline(times: Sequence[LayerTime]) -> str:
    total = sum(layer.seconds for layer in times)
    return f"{total * 1e3:.4g} ms in {len(times)} layers, on one thread of this CPU"


def profile_lines(times: Sequence[LayerTime]) -> list[str]:
    lines = [f"Time: {headline(times)}"] if times else []
    for by, rows in rankings(times).items() if times else ():
        lines += [
            f"  by {by}:",
            *(f"    {share:>6} {ms:>10}  {x}" for x, ms, share in rows[:_SHOWN]),
        ]
    return lines
