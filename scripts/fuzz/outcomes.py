"""Converts a program, and has the scoreboard's judge run the files."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from random import Random

import judge
import numpy as np
import torch
from case import Fn

import patcher
from fuzz.programs import Program

RIGHT, REFUSED, CRASHED, WRONG = KINDS = "right", "refused", "crashed", "wrong"
_OUR_FAULTS = {"internal-error", "ncnn-crashed", "pnnx-crashed"}
_JITTER = {False: 1e-5, True: 2e-3}  # by whether the weights are fp16


@dataclass(frozen=True)
class Outcome:
    kind: str
    detail: str = ""
    judged: int = 0  # inputs on which the files were compared


def outcome_of(program: Program, fp16: bool = False) -> Outcome:
    generator = torch.Generator().manual_seed(0)
    examples = [torch.randn(shape, generator=generator) for shape in program.shapes]
    with tempfile.TemporaryDirectory() as folder:
        try:
            patcher.export(Fn(program), f"{folder}/model.pt", *examples, fp16=fp16, timeout=60)
        except patcher.ExportError as error:
            first = error.findings[0]
            kind = CRASHED if first.code in _OUR_FAULTS else REFUSED
            return Outcome(kind, f"{first.code}: {first.message}; {first.why}")
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            try:
                return child.submit(_judged, program, Path(folder, "model"), fp16).result()
            except BrokenProcessPool:
                return Outcome(CRASHED, "ncnn died on sizes that the manifest allows")


def _judged(program: Program, stem: Path, fp16: bool) -> Outcome:
    torch.set_num_threads(1)
    torch.manual_seed(1)
    loaded, judged = patcher.load(stem, threads=1), 0
    for shape in program.unseen_shapes(Random(0)):
        x = torch.randn(shape) * 2
        if (expected := _steady_result(program, x, fp16)) is None:
            continue
        try:
            (actual,) = loaded(x.numpy()).values()
            if actual.shape != expected.shape:
                return Outcome(WRONG, f"at {shape}: the shape {actual.shape}, not {expected.shape}")
            judge.compare([expected], judge.run_ncnn(stem, (x,), 1), fp16)
            judged += 1
        except patcher.UsageError as error:
            if shape in program.shapes:
                return Outcome(WRONG, f"the loader refuses an example's shape: {error}")
        except (judge.Mismatch, patcher.PatcherError) as error:
            return Outcome(WRONG, f"at {shape}: {error}")
    return Outcome(RIGHT, judged=judged)


def _steady_result(program: Program, x: torch.Tensor, fp16: bool) -> np.ndarray | None:
    """None if the program does not take this input, or if rounding decides its result."""
    try:
        result = program(x).numpy()
        for _ in range(5):
            judge.compare([result], [program(x, _JITTER[fp16]).numpy()], fp16)
    except (IndexError, RuntimeError, ValueError, judge.Mismatch):
        return None
    return result if result.size else None


def shrunk(program: Program, outcome: Outcome, fp16: bool) -> tuple[Program, Outcome]:
    """Without the steps that the failure does not need."""
    for other in program.shorter():
        if (found := outcome_of(other, fp16)).kind == outcome.kind:
            return shrunk(other, found, fp16)
    return program, outcome
