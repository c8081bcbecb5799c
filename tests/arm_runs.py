"""Runs converted files in aarch64 ncnn with its default options."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import patcher
from patcher.bundle.files import Files
from patcher.devices import emulator
from patcher.devices.device import Device
from patcher.toolchain.process import this_python
from patcher.toolchain.systems import IS_ARM

# Found before the tests get a cache folder of their own.
EMULATOR = emulator.emulated_python()
EMULATOR_CACHE = str(emulator.cache_folder())
needs_arm = pytest.mark.skipif(
    not (EMULATOR or IS_ARM), reason=f"run `{emulator.SETUP_COMMAND}` first"
)
needs_emulator = pytest.mark.skipif(not EMULATOR, reason="it compares emulated ARM with x86")


def is_right(actual, expected):
    pairs = zip(actual, (x.detach().numpy() for x in expected), strict=True)
    return all(
        np.abs(got - want).max() <= (0.02 * np.abs(want).max() if want.dtype.kind == "f" else 0)
        for got, want in pairs
    )


def without_masks(converted):
    param, manifest = (Path(f"{converted.stem}.{end}") for end in ("ncnn.param", "patcher.json"))
    param.write_text(re.sub(r" 31=\d+", "", param.read_text()))
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"digests": {}}))
    return converted


def on_arm(stem, *inputs):
    arm = Device(120, "ARM", 1, None, EMULATOR or this_python())
    (outputs,) = arm.run(Files(stem.with_suffix(".patcher.json")), [[x.numpy() for x in inputs]])
    blobs = patcher.load(stem).manifest.outputs
    return [array for array, blob in zip(outputs, blobs, strict=True) if not blob.role]
