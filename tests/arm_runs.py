"""Runs converted files in aarch64 ncnn with its default options."""

import os
import re
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from device_runs import run_on

import patcher
from patcher.devices import emulator
from patcher.devices.arm import arm_devices
from patcher.devices.device import Device
from patcher.runtime.digests import digest_of
from patcher.runtime.manifest import Manifest
from patcher.toolchain.files import cache_folder
from patcher.toolchain.systems import IS_ARM

# Found before the tests get a cache folder of their own.
EMULATOR, EMULATOR_CACHE = emulator.emulator(), str(cache_folder())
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
    stored = Manifest.read(manifest)
    replace(stored, digests=stored.digests | {param.name: digest_of(param)}).write(manifest)
    return converted


@contextmanager
def arm_device():
    with patch.dict(os.environ, PNNX_PATCHER_CACHE=EMULATOR_CACHE), ExitStack() as sessions:
        yield arm_devices(Device(600, threads=1), sessions)[0]


def on_arm(stem, *inputs):
    with arm_device() as arm:
        outputs = run_on(arm, stem, *inputs)
    blobs = patcher.load(stem).manifest.outputs
    return [array for array, blob in zip(outputs, blobs, strict=True) if not blob.role]
