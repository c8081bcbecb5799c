"""Every target for speed, from one run. The tables that lead to them are printed first.

It needs what real_models.py and quantization.py need, and takes about a quarter of an hour.
"""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import against_onnxruntime
import export_speed
import quantization
import real_models
import scan_speed
import torch
import transformers
from measuring import cpu_name, print_table, profile_of, seconds_in_products

import patcher

Row = tuple[str, float, float, str, str]  # a ratio, its value, its target, whether met, its limit


def at_most(name: str, value: float, target: float, limit: str = "") -> Row:
    return name, value, target, "yes" if value <= target else "no", limit


def at_least(name: str, value: float, target: float, limit: str = "") -> Row:
    return name, value, target, "yes" if value >= target else "no", limit


def run_time(folder: Path) -> Iterator[Row]:
    ratio, floor = against_onnxruntime.beside_onnxruntime(folder, [*real_models.MODELS])
    target = 1.0 if "AVX-512" in cpu_name() else 0.9
    limit = f"ncnn's products alone take {floor:.2f}"
    yield at_most("Run time over onnxruntime's", ratio, target, limit)


def int8(folder: Path) -> Iterator[Row]:
    for name in ("resnet18", "minilm"):
        (folder / name).mkdir(exist_ok=True)
        with torch.no_grad():
            rows = quantization.PARTS[name](folder / name)
        print_table(quantization.HEADINGS, rows)
        (model, *_, speed), forms = rows[0], ("fp32", "int8")
        floats, integers = (seconds_in_products(profile_of(folder / name / x)) for x in forms)
        limit = f"ncnn's products alone gain {floats / integers:.2f}"
        yield at_least(f"Speed of int8 over fp32, {model}", speed, 2.0, limit)


def fp16(folder: Path) -> Iterator[Row]:
    def export(model: Any, inputs: Any, **options: Any) -> tuple[Any, float]:
        start = time.perf_counter()
        report = patcher.export(model, folder / "m.pt", inputs, **options).report
        return report.precision, time.perf_counter() - start

    for name, build in real_models.SENSITIVE.items():
        torch.manual_seed(0)
        precision, seconds = export(*(built := build()))
        limit = f"the predicted error is then {precision.predicted_error:.2g} of 0.02"
        yield at_least(f"Multiply-adds in fp16, {name}", precision.fp16_share, 0.8, limit)
    ratio = seconds / export(*built, fp16=False)[1]
    yield at_most(f"Export with fp16 over that without, {name}", ratio, 1.3)


def conversion(folder: Path) -> Iterator[Row]:
    export, check, export_floor, check_floor, imports = export_speed.pretrained_models()
    limit = f"the model, the trace, pnnx and one run of ncnn take {export_floor:.2f}"
    yield at_most("`export` over tracing and stock pnnx", export, 1.0, limit)
    limit = f"the runs in PyTorch take {check_floor:.2f}, and the imports {imports:.2f}"
    yield at_most("`check` over tracing and stock pnnx", check, 0.25, limit)
    yield at_most("Export time at ten times the depth", export_speed.depth(), 12.0)


def scans(folder: Path) -> Iterator[Row]:
    for shape, (ratio, share) in zip(scan_speed.SHAPES, scan_speed.main(), strict=True):
        limit = f"{share:.0%} of the time is in ncnn's elementwise arithmetic and sums"
        yield at_least(f"Speed of a scan over the loop, {shape[-1]} steps", ratio, 4.0, limit)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as scratch:
        parts = run_time, int8, fp16, conversion, scans
        found = [row for part in parts for row in part(Path(scratch))]
    print_table((f"On {cpu_name()}", "Measured", "Target", "Met", "Limit"), found)
