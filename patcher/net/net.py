"""The graph that every pass after pnnx takes and returns."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from patcher.net.layers import Layer, as_text, as_written, read_layers
from patcher.net.layouts import slots_of
from patcher.net.weights import Weight
from patcher.report.findings import Origin

Step = tuple[str, Mapping[Any, object]]  # a kind of layer, with its settings


@dataclass(frozen=True)
class Net:
    """Layers stand in running order. As ncnn requires, each blob has one reader at most."""

    layers: tuple[Layer, ...]

    @staticmethod
    def read(param: Path, weights: Path) -> "Net":
        """Raises `ValueError` if the .bin is not as long as the layouts say."""
        with weights.open("rb") as file:
            layers = tuple(
                replace(layer, weights=tuple(Weight.read(file, slot) for slot in slots_of(layer)))
                for layer in read_layers(param)
            )
            if file.tell() != (size := weights.stat().st_size):
                raise ValueError(f"it has {size} bytes, and its layers read {file.tell()}")
        return Net(layers)

    def write(self, param: Path, weights: Path, over: "Net | None" = None) -> None:
        """`over` is the net whose weights the .bin holds now. Those that do not move are left."""
        param.write_text(as_text(self.layers), encoding="utf-8", newline="\n")
        present = {start: weight for _, weight, start in over._placed_weights()} if over else {}
        with weights.open("r+b" if over else "wb") as file:
            for _, weight, start in self._placed_weights():
                if present.get(start) != weight:
                    file.seek(start)
                    weight.write(file)
            file.truncate(sum(weight.stored_bytes for layer in self for weight in layer.weights))

    def _placed_weights(self) -> Iterator[tuple[Layer, Weight, int]]:
        """Each with its layer, and its place in the .bin."""
        start = 0
        for layer in self:
            for weight in layer.weights:
                yield layer, weight, start
                start += weight.stored_bytes

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers)

    @cached_property
    def writers(self) -> dict[str, Layer]:
        return {blob: layer for layer in self for blob in layer.outputs}

    @cached_property
    def _readers(self) -> dict[str, Layer]:
        return {blob: layer for layer in self for blob in layer.inputs}

    def readers_of(self, layer: Layer) -> list[Layer]:
        return [self._readers[blob] for blob in layer.outputs if blob in self._readers]

    @cached_property
    def offsets(self) -> dict[str, list[int]]:
        """By layer, where in the .bin the values of each of its weights start."""
        found: dict[str, list[int]] = {}
        for layer, weight, start in self._placed_weights():
            found.setdefault(layer.name, []).append(start + weight.tag_bytes)
        return found

    def rewritten(self, change: Callable[[Layer], Iterable[Layer]]) -> "Net":
        """With each layer replaced by those that `change` gives for it."""
        return Net(tuple(new for layer in self for new in change(layer)))

    def without(self, names: Container[str]) -> "Net":
        """Their readers get their inputs instead. Splits that then follow each other become one."""
        layers, sources, splits = dict[str, Layer](), dict[str, str](), dict[str, str]()
        for layer in self:
            name, inputs = layer.name, tuple(sources.get(blob, blob) for blob in layer.inputs)
            if name in names:
                sources[layer.outputs[0]] = inputs[0]
            elif layer.kind == "Split" and inputs != layer.inputs and inputs[0] in splits:
                first = layers[name := splits[inputs[0]]]
                others = (blob for blob in first.outputs if blob != inputs[0])
                layers[name] = replace(first, outputs=(*others, *layer.outputs))
            else:
                layers[name] = replace(layer, inputs=inputs)
            splits |= dict.fromkeys(layer.outputs if layer.kind == "Split" else (), name)
        return Net(tuple(layers.values()))

    def with_origins(self, origins: Mapping[str, Origin]) -> "Net":
        return self.rewritten(lambda old: [replace(old, origin=origins.get(old.name, old.origin))])


def chain(
    label: str, source: str, result: str, steps: Sequence[Step], origin: Origin
) -> list[Layer]:
    """Layers that lead from one blob to another, named after both the second and `label`."""
    names = [f"{result}_{label}{number}" for number in range(len(steps))]
    blobs = [source, *names[:-1], result]
    return [
        Layer(kind, name, (read,), (written,), as_written(settings), (), origin)
        for (kind, settings), name, read, written in zip(
            steps, names, blobs, blobs[1:], strict=False
        )
    ]


def fed_through(layer: Layer, blobs: Iterable[str], label: str, *steps: Step) -> list[Layer]:
    """The layer, behind new ones that these of its inputs pass through."""
    renamed = {blob: f"{blob}_{label}" for blob in blobs}
    before = [new for pair in renamed.items() for new in chain("in", *pair, steps, layer.origin)]
    return [*before, replace(layer, inputs=tuple(renamed.get(b, b) for b in layer.inputs))]
