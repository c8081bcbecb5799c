"""Exports each case of a suite with the defaults, and runs it in aarch64 ncnn with its defaults.

    pnnx-patcher setup-arm
    python on_arm.py suites/models.py [NAME ...] [--target ncnn-vulkan]

The inputs are ones that the export never saw. The error is a share of each output's largest value.
"""

import argparse
import importlib
import statistics
import sys
import tempfile
import warnings
from contextlib import ExitStack
from pathlib import Path

import judge
import numpy as np
import torch
from case import Case
from score import draw

import patcher
from patcher.bundle.files import Files
from patcher.devices.arm import arm_devices
from patcher.devices.device import Device
from patcher.devices.emulator import emulator
from patcher.report.summary import PrecisionSummary
from patcher.toolchain.systems import IS_ARM


def error_of(case: Case, folder: Path, targets: list[str]) -> tuple[float, PrecisionSummary]:
    """With what the export predicted."""
    torch.manual_seed(0)
    model, second = case.model().eval(), case.inputs2 and draw(case.inputs2, 5)
    precision = patcher.export(
        model, folder / "m.pt", draw(case.inputs, 1), second, target=targets
    ).report.precision
    inputs = draw(case.inputs, 2)
    with ExitStack() as sessions:
        (arm,) = arm_devices(Device(3600, threads=1), sessions)
        (outputs,) = arm.run(Files(folder / "m.patcher.json"), [[x.numpy() for x in inputs]])
    pairs = zip(judge.reference(model, inputs), outputs, strict=False)
    gaps = [
        np.abs(got.reshape(want.shape) - np.asarray(want)).max() / np.abs(np.asarray(want)).max()
        for want, got in pairs
    ]
    return float(np.max(gaps)), precision


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if not (emulator() or IS_ARM):
        sys.exit("run `pnnx-patcher setup-arm` first")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--target", action="append", default=[], help="to export for")
    asked = parser.parse_args()
    sys.path.append(str(asked.suite.parent))
    measured, without_trips = [], 0
    for case in importlib.import_module(asked.suite.stem).CASES:
        if case.name in asked.names or not asked.names:
            with tempfile.TemporaryDirectory() as scratch:
                error, told = error_of(case, Path(scratch), asked.target)
            measured.append(error)
            without_trips += not told.gpu_round_trips
            print(
                f"{case.name:<28} {error:.2g}, predicted {told.predicted_error:.2g};",
                f"{told.fp16_share:.1%} in fp16; on Vulkan, round trips {told.gpu_round_trips}",
                flush=True,
            )
    print(f"median {statistics.median(measured):.2g}, largest {np.max(measured):.2g}")
    print(f"{without_trips} of {len(measured)} have no round trip on Vulkan")
