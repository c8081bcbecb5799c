"""Whether torchvision's detectors give PyTorch's detections, and what their post-processing costs.

python detection.py [NAME ...]
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

from measuring import print_table  # isort: skip

import torch
from detectors import MAKERS, SIDE, detector
from in_cpp import timed_in_cpp

import patcher
from patcher.net.layers import read_layers

LEARNED = "backbone", "head", "rpn.head", "roi_heads.box_", "transform"


def measured(name: str, folder: Path) -> tuple[Any, ...]:
    model, (example, unseen) = detector(name), torch.rand(2, 3, SIDE, SIDE)
    report = patcher.export(model, folder / "m.pt", ([example],), fp16=False, profile=True).report
    (wanted,) = model([unseen])
    found = map(torch.from_numpy, patcher.load(folder / "m")(unseen).values())
    got = dict(zip(wanted, found, strict=True))
    is_same = (
        ((wanted["boxes"][:, None] - got["boxes"]).abs().amax(-1) < 0.1)
        & (wanted["labels"][:, None] == got["labels"])
        & ((wanted["scores"][:, None] - got["scores"]).abs() < 1e-3)
    )
    learned, blobs = {x.name for x in report.profile if x.module.startswith(LEARNED)}, set()
    for layer in read_layers(folder / "m.ncnn.param"):  # a Split has no module of its own
        if layer.name in learned or (layer.kind == "Split" and layer.inputs[0] in blobs):
            learned.add(layer.name)
            blobs.update(layer.outputs)
    (in_cpp,) = timed_in_cpp(folder / "m", 1, by_layer=True).layer_seconds
    shares = (
        sum(x for name, x in each.items() if name not in learned) / sum(each.values())
        for each in (in_cpp, {x.name: x.seconds for x in report.profile})
    )
    same, total = f"{int(is_same.any(1).sum())} of {len(is_same)}", 1e3 * sum(in_cpp.values())
    return name, same, len(got["boxes"]), f"{total:.0f}", *(f"{x:.0%}" for x in shares)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        rows = [measured(name, Path(scratch)) for name in sys.argv[1:] or MAKERS]
    print_table(
        ("Model", "PyTorch's found", "Found in all", "ms", "Post-processing", "In Python"), rows
    )
