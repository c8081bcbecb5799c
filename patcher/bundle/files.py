"""A bundle's files in a scratch folder. Its manifest names them by their whole paths."""

import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from patcher.net.layers import Layer, read_layers
from patcher.net.net import Net
from patcher.net.settings import QUANTIZED, Gemm
from patcher.runtime.digests import digest_of
from patcher.runtime.manifest import SUFFIX, Blob, Manifest, Ports
from patcher.runtime.schedule import FORWARD
from patcher.runtime.widening import FOUR_BITS


@dataclass(frozen=True)
class Files:
    """`param`, `bin` and `layers` are those of the first graph."""

    path: Path  # of the manifest

    @staticmethod
    def of(manifest: Manifest, folder: Path) -> "Files":
        digests = {name: digest_of(Path(name)) for name in manifest.files}
        replace(manifest, digests=digests).write(path := folder / f"model{SUFFIX}")
        return Files(path)

    @staticmethod
    def of_net(net: Net, ports: Ports, scratch: Path) -> "Files":
        """All in one new folder."""
        ports = write_net(net, ports, folder := new_folder(scratch))
        return Files.of(Manifest([ports], ports.as_method), folder)

    @cached_property
    def manifest(self) -> Manifest:
        return Manifest.read(self.path)

    @property
    def digest(self) -> str:
        """It covers every file, since the loader holds them to the manifest's digests."""
        return digest_of(self.path)

    @property
    def folder(self) -> Path:
        return self.path.parent

    @property
    def param(self) -> Path:
        return self.folder / self.manifest.param

    @property
    def bin(self) -> Path:
        return self.folder / self.manifest.bin

    @property
    def layers(self) -> list[Layer]:
        return read_layers(self.param)


class Drafts:
    """Files for one net after another. Most weights stay, so each takes over the last's .bin."""

    def __init__(self, ports: Ports, scratch: Path) -> None:
        self._ports, self._scratch = ports, scratch
        self._last: tuple[Files, Net] | None = None

    def write(self, net: Net) -> Files:
        """The last files are deleted, so that nothing can run this net in the belief it is that."""
        folder, (old, old_net) = new_folder(self._scratch), self._last or (None, None)
        if old:
            old.bin.rename(folder / old.bin.name)
            shutil.rmtree(old.folder)
        ports = write_net(net, self._ports, folder, old_net)
        self._last = Files.of(Manifest([ports], ports.as_method), folder), net
        return self._last[0]


def copy_of_manifest(param: Path, folder: Path) -> Files | None:
    """Of the one beside `param`, if the files need it: without it, some blobs would not be fed."""
    path = param.with_name(param.name.removesuffix(".ncnn.param") + SUFFIX)
    if not path.is_file() or Path((manifest := Manifest.read(path)).param).name != param.name:
        return None
    if manifest.methods.keys() == {FORWARD} and not any(
        x.role for x in (*manifest.inputs, *manifest.outputs)
    ):
        return None
    whole = {name: str((path.parent / name).absolute()) for name in manifest.files}
    relocated(manifest, whole).write(copy := folder / path.name)
    return Files(copy)


def relocated(manifest: Manifest, places: Mapping[str, str]) -> Manifest:
    """`places` has the new path for each old one."""

    def blob(old: Blob) -> Blob:
        return replace(old, table=old.table and replace(old.table, bin=places[old.table.bin]))

    graphs = [
        replace(x, param=places[x.param], bin=places[x.bin], inputs=[*map(blob, x.inputs)])
        for x in manifest.graphs
    ]
    assets = {key: places[name] for key, name in manifest.assets.items()}
    digests = {places[name]: digest for name, digest in manifest.digests.items()}
    return replace(manifest, graphs=graphs, assets=assets, digests=digests, stem=None)


def new_folder(scratch: Path) -> Path:
    return Path(tempfile.mkdtemp(dir=scratch)).absolute()


def write_net(net: Net, ports: Ports, folder: Path, over: Net | None = None) -> Ports:
    param, weights = folder / "model.ncnn.param", folder / "model.ncnn.bin"
    net.write(param, weights, over)
    narrow = (x for x in net if x.kind == "Gemm" and x.setting(QUANTIZED) == FOUR_BITS)
    widened = [[net.offsets[x.name][0], x.setting(Gemm.N), x.setting(Gemm.K)] for x in narrow]
    return replace(ports, param=str(param), bin=str(weights), widened=widened or None)
