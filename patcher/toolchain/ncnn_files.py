"""Converted files in a scratch folder, with the manifest that says how to run them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from patcher.manifest import Manifest
from patcher.toolchain.ncnn_runner import CPU, Backend, read_every_blob, run_ncnn
from patcher.toolchain.param import Layer, read_layers


@dataclass(frozen=True)
class NcnnFiles:
    """Everything runs through the manifest, as users' programs will, which proves it too."""

    manifest: Path
    timeout: float

    @property
    def folder(self) -> Path:
        return self.manifest.parent

    @property
    def param(self) -> Path:
        return self.folder / Manifest.read(self.manifest).param

    @property
    def bin(self) -> Path:
        return self.folder / Manifest.read(self.manifest).bin

    @property
    def layers(self) -> list[Layer]:
        return read_layers(self.param)

    def run(
        self, trials: Sequence[Sequence[Tensor]], backend: Backend = CPU
    ) -> list[list[np.ndarray]]:
        return run_ncnn(self.manifest, _arrays(trials), self.timeout, backend)

    def blobs(
        self, trials: Sequence[Sequence[Tensor]], backend: Backend = CPU
    ) -> list[dict[str, np.ndarray]]:
        return read_every_blob(self.manifest, _arrays(trials), self.timeout, backend)


def _arrays(trials: Sequence[Sequence[Tensor]]) -> list[list[np.ndarray]]:
    return [[x.numpy() for x in inputs] for inputs in trials]
