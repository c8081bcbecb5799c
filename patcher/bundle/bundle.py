"""What an export makes: graphs, and methods that say how to run them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from patcher.bundle.files import Files, new_folder, write_net
from patcher.net.net import Net
from patcher.net.precision import Precision
from patcher.runtime.manifest import Manifest, Ports
from patcher.runtime.schedule import Method


@dataclass(frozen=True)
class Graph:
    """`ports` names the files that it was last written to."""

    net: Net  # in float
    precision: Precision
    ports: Ports

    def written(self, scratch: Path) -> "Graph":
        net = self.precision.applied_to(self.net)
        return replace(self, ports=write_net(net, self.ports, new_folder(scratch)))

    def alone(self, scratch: Path) -> Files:
        return Bundle([self], self.ports.as_method).write(scratch)

    @property
    def has_fp16(self) -> bool:
        """False too if every layer that could store fp16 is kept in fp32."""
        able = {x.name for x in self.net if any(w.slot.is_tagged for w in x.weights)}
        return any(map(self.precision.stores_fp16, able)) if able else self.precision.fp16_weights


@dataclass(frozen=True)
class Bundle:
    graphs: Sequence[Graph]
    methods: dict[str, Method]
    assets: Mapping[str, Path] = field(default_factory=dict)
    generation: dict[str, Any] | None = None
    constants: dict[str, dict[str, Any]] | None = None  # where each is in its asset

    def nets(self) -> list[Net]:
        """As they are stored."""
        return [graph.precision.applied_to(graph.net) for graph in self.graphs]

    def write(self, scratch: Path) -> Files:
        """The manifest, with the digest of each file as it is now."""
        ports, assets = [x.ports for x in self.graphs], {k: str(x) for k, x in self.assets.items()}
        manifest = Manifest(ports, self.methods, assets, self.generation, self.constants)
        return Files.of(manifest, new_folder(scratch))
