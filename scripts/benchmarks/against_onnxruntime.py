"""Run time in fp32 on one thread, beside onnxruntime's, and where ncnn's goes.

python against_onnxruntime.py [FOLDER [NAME ...]]    # the folder keeps the ONNX files
"""

import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from measuring import median_seconds, ncnn_runner, print_table, share_in_products
from real_models import MODELS, picture, yolo

import patcher
from patcher.api.loading import load_model_file
from patcher.net.kinds import is_product
from patcher.net.layers import Layer

SECONDS_EACH = 3


def in_ncnn(stem: Path, model: Any, inputs: Any, second: Any = None) -> tuple[Any, list[Any]]:
    source = load_model_file(model) if isinstance(model, Path) else model
    names = {"ncnnparam": "ncnn.param", "ncnnbin": "ncnn.bin"}
    files: Any = {key: f"{stem}.{end}" for key, end in names.items()}
    options = dict(fp16=False, profile=True, ncnnpy=f"{stem}_ncnn.py", **files)
    report = patcher.export(source, f"{stem}.pt", inputs, second, **options).report
    return ncnn_runner(stem, inputs), report.profile


def in_onnxruntime(stem: Path, model: Any, inputs: Any) -> Callable[[], object]:
    path = model if isinstance(model, Path) else Path(f"{stem}.onnx")
    if not path.exists():
        torch.onnx.export(model, inputs, path, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    feed = {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
    return partial(session.run, None, feed)


def timed(rivals: dict[str, Any]) -> dict[str, float]:
    slowest = max(median_seconds(rivals, 1).values())
    return median_seconds(rivals, int(SECONDS_EACH / slowest) + 3, time.process_time)


def shares(profile: list[Any]) -> tuple[str, str]:
    """Of convolutions and matrix products, and of the three largest other kinds."""
    total, others = sum(layer.seconds for layer in profile), Counter[str]()
    for layer in profile:
        if not is_product(Layer(layer.kind, "", (), ())):
            others[layer.kind] += layer.seconds / total
    rest = ", ".join(f"{kind} {share:.0%}" for kind, share in others.most_common(3))
    return f"{1 - others.total():.0%}", rest


def beside_onnxruntime(folder: Path, names: list[str]) -> tuple[float, float]:
    """The mean ratio, and what it would be if only the products took time."""
    rows, floors = [], []
    for name in names:
        (model, inputs), stem = MODELS[name](), folder / name.replace("-", "_")
        ours, profile = in_ncnn(stem, model, inputs)
        theirs, own = timed({"theirs": in_onnxruntime(stem, model, inputs), "ours": ours}).values()
        rows.append((name, len(profile), f"{theirs * 1e3:.4g}", own / theirs, *shares(profile)))
        floors.append(own / theirs * share_in_products(profile))
    mean = ("geometric mean", "", "", statistics.geometric_mean(row[3] for row in rows), "", "")
    headings = "Model", "Layers", "onnxruntime ms", "ncnn's ratio", "In products", "The rest"
    print_table(headings, [*rows, mean])
    return mean[3], statistics.geometric_mean(floors)


def beside_plain_yolo(folder: Path) -> None:
    built = {
        "yolo11n": in_ncnn(folder / "plain", *yolo("yolo11n")),
        "yolo11n, dynamic": in_ncnn(folder / "dynamic", *yolo("yolo11n", True), picture(192, 256)),
        "yolo26n, end to end": in_ncnn(folder / "end_to_end", *yolo("yolo26n")),
    }
    seconds = timed({name: run for name, (run, _) in built.items()})
    rows = [
        (name, len(profile), seconds[name] / seconds["yolo11n"], *shares(profile))
        for name, (_, profile) in built.items()
    ]
    print_table(("Model", "Layers", "Ratio", "In products", "The rest"), rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        kept, *chosen = sys.argv[1:] or [scratch]
        Path(kept).mkdir(parents=True, exist_ok=True)
        if names := [name for name in chosen or MODELS if name != "yolos"]:
            beside_onnxruntime(Path(kept), names)
        if not chosen or "yolos" in chosen:
            beside_plain_yolo(Path(kept))
