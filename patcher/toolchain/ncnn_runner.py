"""Runs converted files in stock ncnn, in a child process that is this module and has no torch."""

import json
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import ncnn
import numpy as np

from patcher.errors import PatcherError
from patcher.loader import NcnnModel
from patcher.toolchain.param import read_layers
from patcher.toolchain.process import run_module

Arrays = Sequence[np.ndarray]


@dataclass(frozen=True)
class Backend:
    name: str = "ncnn"
    threads: int | None = None
    options: tuple[str, ...] = ()  # ncnn's `use_...` switches that are turned on


CPU = Backend()


def run_ncnn(
    manifest: Path, trials: Sequence[Arrays], timeout: float, backend: Backend = CPU
) -> list[list[np.ndarray]]:
    """The float32 outputs for each list of inputs, all from one loaded net."""
    folder = _run("outputs", manifest, trials, timeout, backend)
    return [_read(folder / f"outputs{number}.npz") for number in range(len(trials))]


def read_every_blob(
    manifest: Path, trials: Sequence[Arrays], timeout: float, backend: Backend = CPU
) -> list[dict[str, np.ndarray]]:
    """For each list of inputs, what each layer wrote, flat. The arrays stay on disk."""
    folder = _run("blobs", manifest, trials, timeout, backend)
    names = json.loads((folder / "blobs.json").read_text())
    return [
        {name: np.load(folder / f"{number}-{file}.npy", "r") for name, file in names.items()}
        for number in range(len(trials))
    ]


def vulkan_device(folder: Path, timeout: float) -> str:
    """The name of the device that ncnn would use, or nothing."""
    run_module("ncnn", __name__, ["device"], folder, timeout)
    return (folder / "device.txt").read_text()


def _run(
    job: str, manifest: Path, trials: Sequence[Arrays], timeout: float, backend: Backend
) -> Path:
    folder = Path(tempfile.mkdtemp(dir=manifest.parent))
    for number, inputs in enumerate(trials):
        np.savez(folder / f"inputs{number}.npz", *inputs)
    arguments = [job, f"../{manifest.name}", str(len(trials)), json.dumps(asdict(backend))]
    run_module("ncnn", __name__, arguments, folder, timeout)
    return folder


def _read(path: Path) -> list[np.ndarray]:
    with np.load(path) as arrays:
        return list(arrays.values())


def _save_blobs(model: NcnnModel, inputs: Arrays, number: int) -> None:
    files: dict[str, int] = {}
    ids = {blob.blob for blob in model.manifest.inputs if blob.dtype == "int32"}
    with model.fed(inputs) as (extractor, _):
        extractor.set_light_mode(False)
        for place, layer in enumerate(read_layers(model.param)):
            if ids.intersection(layer.inputs[:1]) and layer.kind != "Embed":
                ids.update(layer.outputs)
            for blob in layer.outputs:
                if layer.kind == "Split":
                    files[blob] = files[layer.inputs[0]]
                    continue
                status, mat = extractor.extract(blob)
                values = np.zeros(0, "f") if status or mat.empty() else mat.numpy(batch_index=0)
                files[blob] = place << 16 | layer.outputs.index(blob)
                np.save(f"{number}-{files[blob]}", values.view("i" if blob in ids else "f").ravel())
    Path("blobs.json").write_text(json.dumps(files))


def _main(job: str, manifest: str = "", count: str = "0", backend: str = "{}") -> None:
    if job == "device":
        found = ncnn.get_gpu_count() and ncnn.get_gpu_info(ncnn.get_default_gpu_index())
        Path("device.txt").write_text(found.device_name() if found else "")
        return
    settings = Backend(**json.loads(backend))
    model = NcnnModel(Path(manifest), settings.threads, settings.options)
    for number in range(int(count)):
        inputs = _read(Path(f"inputs{number}.npz"))
        if job == "blobs":
            _save_blobs(model, inputs, number)
        else:
            np.savez(f"outputs{number}.npz", *model.run_blobs(inputs))


if __name__ == "__main__":
    try:
        _main(*sys.argv[1:])
    except (PatcherError, OSError) as error:
        sys.exit(str(error))
