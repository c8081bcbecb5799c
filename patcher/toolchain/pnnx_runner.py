"""Drives stock pnnx in a scratch folder, and reads what it wrote."""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import ncnn
import pnnx
import torch
from torch import Tensor

from patcher.errors import ExportError
from patcher.lowering.blobs import MOST_BLOB_AXES
from patcher.net.layers import Layer, read_layers
from patcher.net.net import Net
from patcher.report.findings import Finding
from patcher.runtime.manifest import NO_BATCH_AXIS
from patcher.sources.inputshape import short_name
from patcher.toolchain.files import require_space, save_trace
from patcher.toolchain.process import started
from patcher.toolchain.systems import relative

TRACE, NARROW_TRACE = "model.pt", "narrow.pt"
NCNN_FILES = {"ncnnparam": ".ncnn.param", "ncnnbin": ".ncnn.bin", "ncnnpy": "_ncnn.py"}
SIDE_FILES = {
    "pnnxparam": ".pnnx.param",
    "pnnxbin": ".pnnx.bin",
    "pnnxpy": "_pnnx.py",
    "pnnxonnx": ".pnnx.onnx",
}
SCRATCH_NAMES = {key: f"model{suffix}" for key, suffix in (NCNN_FILES | SIDE_FILES).items()}

# pnnx skips a side file that it cannot open, but does all the work for the null device.
_NO_SUCH_PATH = "not-asked-for/so-skipped"
_LONGEST_FORMULA = 255
_COPIES_OF_WEIGHTS = 3  # in the scratch folder: the trace, pnnx's .bin, and ours


def input_shape(blobs: Sequence[Tensor]) -> str:
    return ",".join(f"{list(x.shape)}{short_name(str(x.dtype))}" for x in blobs).replace(" ", "")


@contextmanager
def running_pnnx(
    folder: Path,
    examples: Sequence[Sequence[Tensor]],
    side_files: Collection[str],
    timeout: float,
    trace: str = TRACE,
) -> Iterator[Callable[[], Net]]:
    """Converts the trace in `folder`, in fp32. Yields a function that waits for the net."""
    command = [pnnx.EXEC_PATH, trace, "fp16=0", *(f"{x}={SCRATCH_NAMES[x]}" for x in NCNN_FILES)]
    keys = ("inputshape", "inputshape2")
    command += [f"{key}={input_shape(blobs)}" for key, blobs in zip(keys, examples, strict=False)]
    # One step writes the first two, and gives up on both if it cannot open either.
    nowhere = os.devnull if {"pnnxparam", "pnnxbin"}.intersection(side_files) else _NO_SUCH_PATH
    command += [f"{key}={nowhere}" for key in SIDE_FILES if key not in side_files]
    with started("pnnx", command, folder, timeout) as wait:
        yield lambda: _read_net(folder, wait(), examples[0])


@contextmanager
def sparing_a_core() -> Iterator[None]:
    """PyTorch's threads spin while they wait for one that has lost its core to pnnx."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(threads - 1, 1))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def save_for_pnnx(traced: Any, path: Path) -> None:
    size = sum(x.nbytes for x in traced.state_dict().values())
    require_space(path.parent, _COPIES_OF_WEIGHTS * size)
    save_trace(traced, path, size)


def _read_net(folder: Path, log: str, inputs: Sequence[Tensor]) -> Net:
    param, weights, script = (folder / SCRATCH_NAMES[key] for key in NCNN_FILES)
    if not all(path.exists() for path in (param, weights, script)):
        raise ExportError([Finding("pnnx-crashed", "pnnx wrote no ncnn files", log=log)])
    if foreign := foreign_layers(param):
        message = f"pnnx left layers that ncnn does not have: {', '.join(foreign)}"
        why = "pnnx-patcher expected pnnx to convert these; please report the model"
        raise ExportError([Finding("pnnx-incomplete", message, why=why, log=log)])
    _batch_widest_inputs(script, inputs)
    try:
        net = Net.read(param, weights)
    except ValueError as error:
        message = "the weights that pnnx wrote do not fit its layers"
        raise ExportError([Finding("pnnx-crashed", message, why=str(error), log=log)]) from error
    _require_short_formulas(net)
    return _with_distinct_names(net)


def _with_distinct_names(net: Net) -> Net:
    """pnnx numbers its Splits from 0 twice, and the passes tell layers apart by name."""
    seen = Counter[str]()

    def renamed(layer: Layer) -> list[Layer]:
        seen[name := layer.name] += 1
        return [replace(layer, name=f"{name}.{seen[name]}") if seen[name] > 1 else layer]

    return net.rewritten(renamed)


def _require_short_formulas(net: Net) -> None:
    for layer in net:
        formulas = (text.strip('"') for text in layer.settings.values() if text.startswith('"'))
        if (length := max(map(len, formulas), default=0)) > _LONGEST_FORMULA:
            message = "a size that differs between the examples cannot stay dynamic"
            why = f"{layer.name} has a formula of {length} characters, which ncnn cannot read"
            raise ExportError([Finding("fixed-size", message, why=why, next="convert one shape")])


def _batch_widest_inputs(script: Path, inputs: Sequence[Tensor]) -> None:
    """Five axes make a blob only with a batch axis, and pnnx gives an unused input none."""
    text = script.read_text(encoding="utf-8")
    for place in (place for place, x in enumerate(inputs) if x.ndim == MOST_BLOB_AXES):
        feeding = f"(in{place}.numpy(), batch_index="
        text = text.replace(f"{feeding}{NO_BATCH_AXIS}", f"{feeding}0")
    script.write_text(text, encoding="utf-8")


def foreign_layers(param: Path) -> list[str]:
    kinds = {layer.kind for layer in read_layers(param)}
    return sorted(kind for kind in kinds if ncnn.layer_to_index(kind) < 0)


def batch_axes(folder: Path) -> dict[str, int | None]:
    return batch_axes_in((folder / SCRATCH_NAMES["ncnnpy"]).read_text(encoding="utf-8"))


def batch_axes_in(script: str) -> dict[str, int | None]:
    """By blob. pnnx records its choice nowhere but in the script."""
    found = re.findall(r"\b((?:in|out)\d+)\.numpy\((?:\), )?batch_index=(\d+)", script)
    return {blob: None if int(axis) == NO_BATCH_AXIS else int(axis) for blob, axis in found}


def side_files(folder: Path, destinations: Mapping[str, Path]) -> dict[Path, Path]:
    """By destination. pnnx's scripts are made to find their files from any working directory."""
    for key in {"ncnnpy", "pnnxpy"} & set(destinations):
        path = folder / SCRATCH_NAMES[key]
        script = path.read_text(encoding="utf-8")
        for other, quote in product({"ncnnparam", "ncnnbin", "pnnxbin"} & set(destinations), "'\""):
            name = relative(destinations[other], destinations[key])
            found = f"str(Path(__file__).parent / {name!r})"
            script = script.replace(f"({quote}{SCRATCH_NAMES[other]}{quote}", f"({found}")
        path.write_text(f"from pathlib import Path\n{script}", encoding="utf-8")
    names = {key: SCRATCH_NAMES[key] for key in ("ncnnpy", *SIDE_FILES)} | {"ptpath": TRACE}
    return {destinations[key]: folder / name for key, name in names.items() if key in destinations}
