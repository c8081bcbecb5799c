"""Exports each pipeline with default options, and runs its files on inputs that it never saw.

    python whole_pipelines.py [--arm] [NAME ...]

With `--arm` the files also run in aarch64 ncnn, with its default options.
"""

import sys
import tempfile
import time
import warnings
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import patcher
from patcher.bundle.files import Files
from patcher.capture.pipelines.drawing import Seeded
from patcher.devices.arm import arm_devices
from patcher.devices.device import Device
from patcher.runtime.pipelines import as_case, by_name

sys.path.insert(0, str(Path(__file__).with_name("suites")))
from pipelines import PIPELINES, Example

TOLERANCE = 0.02


def error_of(results: list[np.ndarray], wanted: list[np.ndarray]) -> float:
    """As a share of each output's largest value. Integers and shapes must be exact."""

    def error(got: np.ndarray, want: np.ndarray) -> float:
        if got.shape != want.shape or want.dtype.kind != "f":
            return 0 if np.array_equal(got, want) else np.inf
        return np.abs(got - want).max(initial=0) / np.abs(want).max(initial=1e-9)

    return max(error(got, want) for got, want in zip(results, wanted, strict=True))


def measured(example: Example, folder: Path, on_arm: bool) -> dict[str, float]:
    start = time.perf_counter()
    patcher.export(example.function, folder / "m.pt", *map(example.inputs, (0, 1)), task="pipeline")
    seconds, unseen = time.perf_counter() - start, example.inputs(2)
    with torch.no_grad(), Seeded(7, ()).around_call([]):
        wanted = [np.asarray(x) for x in tree_leaves(example.function(*unseen)) if x is not None]
    loaded = patcher.load(folder / "m", seed=7)
    stored = sum(file.stat().st_size for file in folder.glob("*.bin"))
    figures = {
        "seconds": seconds,
        "graphs": len(loaded.manifest.graphs),
        "bytes a parameter": stored / sum(x.numel() for x in example.networks.parameters()),
        "error": error_of([*loaded(*unseen).values()], wanted),
    }
    method = loaded.manifest.methods[loaded.manifest.method_name]
    case = as_case(0, method, 7, by_name(method, unseen, {}))
    with ExitStack() as sessions:
        for device in arm_devices(Device(900), sessions) if on_arm else ():
            (results,) = device.run(Files(folder / "m.patcher.json"), [case])
            figures[f"error on {device.name}"] = error_of(results, wanted)
    return figures


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    worst = 0.0
    for name in [word for word in sys.argv[1:] if word != "--arm"] or PIPELINES:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            found = measured(PIPELINES[name](), Path(folder), "--arm" in sys.argv)
        print(f"{name}: {', '.join(f'{key} {x:.3g}' for key, x in found.items())}", flush=True)
        worst = max(worst, *(x for key, x in found.items() if key.startswith("error")))
    sys.exit(int(worst > TOLERANCE))
