"""A layer, and the .param text that lists them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from patcher.errors import UsageError
from patcher.net.settings import Gemm
from patcher.net.weights import Weight
from patcher.report.findings import Origin
from patcher.runtime.manifest import Ports

_MAGIC = "7767517"
NO_BIAS, BIAS_BY_COLUMN = -1, 4  # forms of a Gemm's C


@dataclass(frozen=True)
class Layer:
    kind: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    settings: Mapping[int, str] = field(default_factory=dict)  # by ncnn's number, as written
    weights: tuple[Weight, ...] = ()
    origin: Origin = field(default_factory=Origin)

    def setting(self, number: int, default: int = 0) -> int:
        return int(self.settings.get(number, default))

    def with_settings(self, changes: Mapping[Any, object], **others: Any) -> "Layer":
        return replace(self, settings={**self.settings, **as_written(changes)}, **others)

    def __str__(self) -> str:
        counts = f"{self.kind:<24} {self.name:<24} {len(self.inputs)} {len(self.outputs)}"
        settings = (f"{number}={value}" for number, value in self.settings.items())
        return " ".join([counts, *self.inputs, *self.outputs, *settings])


def as_written(settings: Mapping[Any, object]) -> dict[int, str]:
    return {int(number): str(value) for number, value in settings.items()}


def linear_gemm(
    name: str, source: str, result: str, rows: int, weights: Sequence[Weight], origin: Origin
) -> Layer:
    """`x @ matrix.T + bias`, from a matrix of so many rows and any bias."""
    matrix, *bias = weights
    settings = dict.fromkeys((Gemm.TRANSPOSES_B, Gemm.HAS_B, Gemm.HAS_C), 1)
    settings |= {Gemm.N: rows, Gemm.K: matrix.slot.count // rows}
    settings[Gemm.C_FORM] = BIAS_BY_COLUMN if bias else NO_BIAS
    text = as_written(settings)
    tagged = matrix, *(Weight.of(each.values, True) for each in bias)
    return Layer("Gemm", name, (source,), (result,), text, tagged, origin)


def read_layers(path: Path) -> list[Layer]:
    """Without their weights."""
    try:
        magic, _, *lines = path.read_text(encoding="utf-8-sig").splitlines()
        if magic.strip() != _MAGIC:
            raise ValueError(magic)
        return [_layer(*line.split()) for line in lines if line.strip()]
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} is not an ncnn .param file") from error


def running_layers(layers: Sequence[Layer], ports: Ports) -> list[Layer]:
    """Those that the runtime computes. The last layer that a shortcut replaces stands for it."""
    needed, running = {blob.blob for blob in ports.outputs}, []
    shortcuts = {shortcut.gives: shortcut.takes for shortcut in ports.shortcuts or ()}
    for layer in reversed(layers):
        if layer.kind != "Input" and not needed.isdisjoint(layer.outputs):
            needed.update(shortcuts.get(layer.outputs[0], layer.inputs))
            running.append(layer)
    return running[::-1]


def as_text(layers: Sequence[Layer]) -> str:
    counts = f"{len(layers)} {sum(len(layer.outputs) for layer in layers)}"
    return "\n".join([_MAGIC, counts, *map(str, layers), ""])


def _layer(kind: str, name: str, inputs: str, outputs: str, *rest: str) -> Layer:
    middle, end = int(inputs), int(inputs) + int(outputs)
    pairs = (word.partition("=") for word in rest[end:])
    # An operator that pnnx left unconverted has named settings. Its kind is what gets reported.
    settings = {int(key): value for key, _, value in pairs if key.lstrip("-").isdecimal()}
    return Layer(kind, name, rest[:middle], rest[middle:end], settings)
