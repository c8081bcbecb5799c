"""Runs exported files on a device, without the export's own proof."""

from pathlib import Path

from patcher.bundle.files import Files


def run_on(device, stem, *inputs):
    files = Files(Path(stem).resolve().with_suffix(".patcher.json"))
    (outputs,) = device.run(files, [[x.numpy() for x in inputs]])
    return outputs
