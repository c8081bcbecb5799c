"""Converted files in a scratch folder, with the manifest that says how to run them."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from patcher.net.layers import Layer, read_layers
from patcher.net.net import Net
from patcher.runtime.manifest import SUFFIX, Manifest

MANIFEST_NAME = f"model{SUFFIX}"


@dataclass(frozen=True)
class NcnnFiles:
    """Once written, they are never changed."""

    manifest: Path

    @staticmethod
    def write(net: Net, manifest: Manifest, scratch: Path) -> "NcnnFiles":
        """In a new folder below `scratch`."""
        folder = Path(tempfile.mkdtemp(dir=scratch))
        net.write(folder / manifest.param, folder / manifest.bin)
        manifest.write(folder / MANIFEST_NAME)
        return NcnnFiles(folder / MANIFEST_NAME)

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


class Drafts:
    """Files for one net after another. Most weights stay, so each takes over the last's .bin."""

    def __init__(self, manifest: Manifest, scratch: Path) -> None:
        self._manifest, self._scratch = manifest, scratch
        self._last: tuple[NcnnFiles, Net] | None = None

    def write(self, net: Net) -> NcnnFiles:
        """The last files are deleted, so that nothing can run this net in the belief it is that."""
        if self._last is None:
            files = NcnnFiles.write(net, self._manifest, self._scratch)
        else:
            old, old_net = self._last
            files = NcnnFiles(Path(tempfile.mkdtemp(dir=self._scratch), MANIFEST_NAME))
            self._manifest.write(files.manifest)
            net.write(files.param, old.bin.rename(files.bin), over=old_net)
            shutil.rmtree(old.folder)
        self._last = files, net
        return files
