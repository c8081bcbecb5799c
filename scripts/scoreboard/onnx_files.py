"""Converts ONNX files that others wrote, and judges what the loader makes of the results.

    python scripts/scoreboard/onnx_files.py standard [-k REGEX]
    python scripts/scoreboard/onnx_files.py exported [-k REGEX] [--keep DIR]

`standard` takes the operator cases of the onnx package. `exported` takes suites/models.py through
PyTorch's default exporter. A case is absent if it cannot be written, or onnxruntime fails on it.
"""

import argparse
import importlib
import multiprocessing
import os
import pickle
import re
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import judge
import numpy as np
import onnx
import onnxruntime
import torch

import patcher
from patcher.cli.main import app

Trial = tuple[list[np.ndarray], list[np.ndarray]]
Writer = Callable[[], tuple[int, list[Trial]]]  # writes net.onnx; how many trials are examples

_NOT_FOR_INFERENCE = re.compile(r"_expanded|training|adagrad|adam|momentum|bernoulli|random")
_SETTINGS = re.compile(r"scale|^roi$|threshold")
_TIMEOUT = 600


def standard_cases() -> Iterator[tuple[str, Writer]]:
    from onnx.backend.test.case.node import collect_testcases

    for case in collect_testcases(None):
        inputs, outputs = case.data_sets[0]
        is_plain = inputs and all(map(_fits_a_blob, [*inputs, *outputs]))
        if is_plain and not _NOT_FOR_INFERENCE.search(case.name):
            yield case.name, partial(_write_standard, case.model, inputs, outputs)


def _fits_a_blob(x: Any) -> bool:
    kinds = ("float32", "bool", "uint8", "int8", "int16", "int32", "int64")
    return isinstance(x, np.ndarray | np.generic) and x.size > 0 and x.dtype.name in kinds


def _write_standard(model: onnx.ModelProto, inputs: Any, outputs: Any) -> tuple[int, list[Trial]]:
    """Settings become constants. The opset goes down until onnxruntime has the operator."""
    given = {value.name: np.asarray(x) for value, x in zip(model.graph.input, inputs, strict=True)}
    for value in model.graph.input[1:]:
        if given[value.name].dtype.kind in "iu" or _SETTINGS.search(value.name):
            stored = onnx.numpy_helper.from_array(given.pop(value.name), value.name)
            model.graph.initializer.append(stored)
            model.graph.input.remove(value)
    trials = [(list(given.values()), [np.asarray(y) for y in outputs])]
    model.ir_version, opset = min(model.ir_version, 10), model.opset_import[0]
    onnx.save(model, "net.onnx")
    while opset.version > 18 and not _agrees(_onnxruntime, trials):
        opset.version -= 1
        onnx.save(model, "net.onnx")
    return 1, trials


def exported_cases() -> Iterator[tuple[str, Writer]]:
    sys.path.append(str(Path(__file__).with_name("suites")))
    importlib.import_module("onnxscript.optimizer")  # once, and not in each child
    for case in importlib.import_module("models").CASES:
        yield case.name, partial(_export, case)


def _export(case: Any) -> tuple[int, list[Trial]]:
    torch.manual_seed(0)
    model = case.model().eval()
    makers = filter(None, [case.inputs, case.inputs2, case.inputs, case.inputs3])
    draws = [tuple(make()) for make in makers]
    shapes = torch.export.ShapesCollection()
    for a, b in zip(*draws[:2], strict=True):
        varying = (axis for axis in range(a.ndim) if a.shape[axis] != b.shape[axis])
        shapes[a] = dict.fromkeys(varying, torch.export.Dim.AUTO)
    dynamic = shapes.dynamic_shapes(model, draws[0]) if case.inputs2 else None
    torch.onnx.export(model, draws[0], "net.onnx", dynamic_shapes=dynamic)
    arrays = [[x.numpy() for x in each] for each in draws]
    return 2 if case.inputs2 else 1, [(each, _onnxruntime(*each)) for each in arrays]


def _onnxruntime(*inputs: np.ndarray) -> list[np.ndarray]:
    session = onnxruntime.InferenceSession("net.onnx")
    return session.run(None, {x.name: y for x, y in zip(session.get_inputs(), inputs, strict=True)})


def _agrees(run: Callable[..., Any], trials: list[Trial]) -> bool:
    try:
        for inputs, expected in trials:
            judge.compare(expected, list(run(*inputs)))
    except Exception as error:
        print("error:", error)
        return False
    return True


def _attempt(write: Writer, folder: Path) -> None:
    """In a child, which leaves in a file what it would mean if it died now."""
    os.chdir(folder)
    log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    record, kept = Path("outcome").write_text, Path("trials.pickle")
    record("absent")
    if not kept.exists():
        kept.write_bytes(pickle.dumps(write()))
    count, trials = pickle.loads(kept.read_bytes())
    if not _agrees(_onnxruntime, trials):
        return
    record("refused")
    words = ["convert", "net.onnx", "fp16=0"]
    for key, (inputs, _) in zip(("input", "input2"), trials[:count], strict=False):
        for number, x in enumerate(inputs):
            np.save(f"{key}.{number}.npy", x)
        words.append(f"{key}={','.join(f'{key}.{n}.npy' for n in range(len(inputs)))}")
    with suppress(SystemExit):
        app(words)
    if Path("net.patcher.json").exists():
        record("wrong")
        if _agrees(lambda *inputs: patcher.load("net")(*inputs).values(), trials):
            record("ok")


def main() -> int:
    sources = {"standard": standard_cases, "exported": exported_cases}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", choices=sources)
    parser.add_argument("-k", default="", help="only the cases that match this regex")
    parser.add_argument("--keep", type=Path, help="keep the files here, and use them again")
    args, counts = parser.parse_args(), Counter[str]()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        for name, write in (case for case in sources[args.source]() if re.search(args.k, case[0])):
            folder = (args.keep or Path(scratch)).resolve() / name
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "net.patcher.json").unlink(missing_ok=True)
            child = multiprocessing.get_context("fork").Process(
                target=_attempt, args=(write, folder)
            )
            child.start()
            child.join(_TIMEOUT)
            child.kill()
            counts[outcome := (folder / "outcome").read_text()] += 1
            errors = re.findall(r"(?m)^\S*[eE]rror.*", (folder / "log").read_text())
            print(
                f"{outcome:<9}{name:<60}{errors[0] if errors and outcome != 'ok' else ''}",
                flush=True,
            )
    print(dict(counts))
    return int(counts["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
