"""Reads and writes ncnn's `.param` text."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from patcher.errors import UsageError

_MAGIC = "7767517"


@dataclass(frozen=True)
class Layer:
    kind: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    settings: dict[str, str]  # by number, as written

    def __str__(self) -> str:
        counts = f"{self.kind:<24} {self.name:<24} {len(self.inputs)} {len(self.outputs)}"
        return " ".join(
            [counts, *self.inputs, *self.outputs, *map("=".join, self.settings.items())]
        )


def read_layers(path: Path) -> list[Layer]:
    try:
        magic, _, *lines = path.read_text(encoding="utf-8-sig").splitlines()
        if magic.strip() != _MAGIC:
            raise ValueError(magic)
        return [_layer(*line.split()) for line in lines if line.strip()]
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} is not an ncnn .param file") from error


def as_text(layers: Sequence[Layer]) -> str:
    counts = f"{len(layers)} {sum(len(layer.outputs) for layer in layers)}"
    return "\n".join([_MAGIC, counts, *map(str, layers), ""])


def _layer(kind: str, name: str, inputs: str, outputs: str, *rest: str) -> Layer:
    middle, end = int(inputs), int(inputs) + int(outputs)
    settings = {key: value for key, _, value in (word.partition("=") for word in rest[end:])}
    return Layer(kind, name, rest[:middle], rest[middle:end], settings)
