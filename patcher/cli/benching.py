"""Times written files, here or on a device, for each number of threads and each precision."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from patcher.bundle.files import Files, relocated
from patcher.devices.arm import arm_devices
from patcher.devices.arrays import write_arrays
from patcher.devices.device import Device
from patcher.devices.made_up import made_up_case
from patcher.devices.remote import remote_devices
from patcher.devices.vulkan import vulkan_devices
from patcher.errors import UsageError
from patcher.net.layers import read_layers
from patcher.report.bench import Bench, Measurement
from patcher.report.profile import LayerTime
from patcher.report.progress import step
from patcher.runtime.loader import manifest_path
from patcher.runtime.manifest import Manifest
from patcher.runtime.stored import Stored
from patcher.toolchain.files import scratch_folder

_WARM_UPS = 2


def bench(
    stem: str, targets: Sequence[str], threads: Sequence[int], runs: int, timeout: float
) -> Bench:
    stored = Stored(manifest := Manifest.read(path := manifest_path(stem)), path)
    with scratch_folder() as folder, ExitStack() as sessions:
        places = {name: str(stored.checked(name).absolute()) for name in manifest.files}
        files = Files.of(relocated(manifest, places), folder)
        inputs, about = made_up_case(manifest)
        cases = [write_arrays(folder / "case", inputs)] * (_WARM_UPS + runs)
        devices = [x for target in targets or [""] for x in _devices(target, timeout, sessions)]
        variants = (x for device in devices for x in _variants(device, threads))
        return Bench(about, [_measured(device, files, cases) for device in variants])


def _devices(target: str, timeout: float, sessions: ExitStack) -> list[Device]:
    here = Device(timeout, "its CPU", options=None, place="this machine")
    if target.startswith(("ssh:", "adb")):
        return remote_devices(target, here, sessions)
    finders = {"": lambda: [here], "ncnn-vulkan": lambda: vulkan_devices(here)}
    finders["ncnn-arm"] = lambda: arm_devices(here, sessions)
    if target not in finders:
        raise UsageError(f"bench takes ssh://..., adb, ncnn-arm or ncnn-vulkan, not {target!r}")
    if not (devices := finders[target]()):
        raise UsageError(f"there is no device for {target} here")
    return devices


def _variants(device: Device, threads: Sequence[int]) -> Iterator[Device]:
    """With no number of threads, ncnn takes one for each big core."""
    counts = threads or ([1] if device.options or os.cpu_count() == 1 else [1, None])  # type: ignore[list-item]
    for options, count in product([device.options] if device.options else [None, ()], counts):
        yield replace(device, options=options, threads=count)


def _measured(device: Device, files: Files, cases: Sequence[Path]) -> Measurement:
    precision = "default" if device.options is None else "fp16" if device.uses_fp16 else "fp32"
    step(f"Timing on {device.place}, {precision}, {device.threads or 'all'} threads")
    timing, manifest = device.timing(files, cases, True), files.manifest
    layers = [
        LayerTime(x.name, x.kind, modules.get(x.name, ""), "", seconds[x.name])
        for graph, seconds in zip(manifest.graphs, timing.layer_seconds, strict=True)
        for modules in [(manifest.modules or {}).get(graph.name, {})]
        for x in read_layers(Path(graph.param))
        if x.name in seconds
    ]
    low, median, high = np.percentile(timing.seconds[_WARM_UPS:], [10, 50, 90]).tolist()
    where = f"{device.place}, {device.name}"
    return Measurement(
        where,
        precision,
        device.threads,
        timing.load_seconds,
        median,
        low,
        high,
        timing.peak_bytes,
        layers,
    )
