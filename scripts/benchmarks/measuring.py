"""Timing and memory, shared by the benchmarks. Rivals take turns, so that noise hits them alike."""

import ctypes
import json
import re
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import ncnn
import numpy as np
import psutil

SCOREBOARD = Path(__file__).parents[1] / "scoreboard"
sys.path[:0] = [str(SCOREBOARD), str(SCOREBOARD / "suites")]
warnings.simplefilter("ignore")


def cpu_name() -> str:
    described = Path("/proc/cpuinfo").read_text()
    (name, *_), features = re.findall(r"model name\s*: (.*)", described), described.split()
    return f"{name}, with {'AVX-512' if 'avx512f' in features else 'AVX2'}"


def profile_of(stem: Path) -> list[Any]:
    """The time of each layer on one thread."""
    from patcher.cli.benching import bench

    return bench(str(stem), [], [1], 9, 600).measurements[0].layers


def seconds_in_products(profile: Sequence[Any]) -> float:
    """In ncnn's convolutions and matrix products."""
    from patcher.net.kinds import is_product

    return sum(x.seconds for x in profile if is_product(x))


def share_in_products(profile: Sequence[Any]) -> float:
    return seconds_in_products(profile) / sum(x.seconds for x in profile)


def median_seconds(
    rivals: Mapping[str, Callable[[], object]],
    rounds: int,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """`time.process_time` leaves out what other programs take of a shared machine."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds + 1):
        for name, run in rivals.items():
            start = clock()
            run()
            times[name].append(clock() - start)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def memory_of(run: Callable[[], object]) -> float:
    """The MiB that one call adds to this process at its peak."""

    def peak() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    ctypes.CDLL(None).malloc_trim(0)  # or a small call would fit into what loading has freed
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    before = peak()
    run()
    return (peak() - before) / 1024


def in_child(script: str, *arguments: object) -> dict[str, Any]:
    return measured([sys.executable, script, *arguments])


def measured(words: Sequence[object]) -> dict[str, Any]:
    """What the command prints last as JSON, with the peak MiB of its whole process tree."""
    command = [*map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        root, peak = psutil.Process(child.pid), 0
        while child.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in (root, *root.children(True))))
            time.sleep(0.05)
        assert child.stdout
        if child.returncode:
            raise RuntimeError(f"{command} exited with {child.returncode}")
        return {**json.loads(child.stdout.read().splitlines()[-1]), "MiB": peak >> 20}


def ncnn_runner(stem: Path, inputs: Sequence[Any]) -> Callable[[], object]:
    """Runs files of any route on one thread, as the script beside them feeds them."""
    net, script = ncnn.Net(), Path(f"{stem}_ncnn.py").read_text()
    net.opt.num_threads = 1
    net.load_param(f"{stem}.ncnn.param")
    net.load_model(f"{stem}.ncnn.bin")
    mats = {}
    for blob, x in ((f"in{index}", x) for index, x in enumerate(inputs)):
        is_ids = re.search(rf"{blob} = .*dtype=torch\.(long|int)", script)
        array = np.ascontiguousarray(x, np.int32 if is_ids else np.float32)
        (axis,) = re.findall(rf"\b{blob}\.numpy\(\), batch_index=(\d+)", script) or [233]
        mats[blob] = ncnn.Mat(array, batch_index=int(axis)).clone()

    def run() -> None:
        with net.create_extractor() as extractor:
            for blob, mat in mats.items():
                extractor.input(blob, mat)
            for blob in net.output_names():
                assert extractor.extract(blob)[0] == 0

    return run


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (headings, ["---"] * len(headings), *rows):
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)
    print()
