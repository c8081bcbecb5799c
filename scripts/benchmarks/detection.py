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

import patcher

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
    total = sum(layer.seconds for layer in report.profile)
    after = sum(layer.seconds for layer in report.profile if not layer.module.startswith(LEARNED))
    same = f"{int(is_same.any(1).sum())} of {len(is_same)}"
    return name, same, len(got["boxes"]), f"{total * 1e3:.0f}", f"{after / total:.0%}"


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        rows = [measured(name, Path(scratch)) for name in sys.argv[1:] or MAKERS]
    print_table(("Model", "PyTorch's found", "Found in all", "ms", "Post-processing"), rows)
