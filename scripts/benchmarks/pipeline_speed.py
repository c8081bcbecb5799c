"""Pipelines at their real size, on one thread: the export at 4 and 32 steps, and the run time.

    python pipeline_speed.py [ddpm] [f5_tts]

`ddpm` is google/ddpm-cifar10-32 as it is published, and `f5_tts` has random weights.
"""

import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from measuring import in_child, median_seconds, print_table
from pipelines import REAL_DIT, f5_sampler

import patcher
from patcher.sources.hubs import from_hugging_face

FEW, MANY = 4, 32


def ddpm(steps: int) -> tuple[Any, tuple]:
    return from_hugging_face("google/ddpm-cifar10-32", False, as_pipeline=True).model, (steps,)


def f5_tts(steps: int) -> tuple[Any, tuple]:
    """Two seconds of speech, of which the first is the reference."""
    model = f5_sampler(**REAL_DIT)

    def speak(reference: torch.Tensor, text: torch.Tensor, steps: int) -> torch.Tensor:
        return model.sample(reference, text, 188, steps=steps, cfg_strength=2.0)[0]

    return speak, (torch.randn(1, 94, 100), torch.randint(256, (1, 30)), steps)


def measure(name: str, steps: int) -> dict[str, float]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    function, inputs = globals()[name](steps)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        start = time.perf_counter()
        report = patcher.export(function, f"{folder}/m.pt", inputs, task="pipeline").report
        found = {"export": time.perf_counter() - start, "error": report.errors[0].error}
        found["MB"] = sum(file.stat().st_size for file in Path(folder).glob("*.bin")) / 1e6
        if steps == FEW:
            rivals = {"PyTorch": function, "ncnn": patcher.load(f"{folder}/m", threads=1)}
            calls = {key: partial(run, *inputs) for key, run in rivals.items()}
            found |= median_seconds(calls, 3, time.process_time)
    return found


if __name__ == "__main__":
    if sys.argv[-1].isdigit():
        print(json.dumps(measure(sys.argv[1], int(sys.argv[2]))))
        sys.exit()
    rows = []
    for name in sys.argv[1:] or ("ddpm", "f5_tts"):
        few, many = (in_child(__file__, name, steps) for steps in (FEW, MANY))
        exports = few["export"], many["export"], many["export"] / few["export"]
        rows.append(
            [name, *exports, few["MB"], many["MB"], many["error"], few["ncnn"] / few["PyTorch"]]
        )
    headings = (
        f"Export s, {FEW} steps",
        f"{MANY} steps",
        "Ratio",
        f"MB, {FEW} steps",
        f"{MANY} steps",
    )
    print_table(["Pipeline", *headings, "Error", "Run time over PyTorch's"], rows)
