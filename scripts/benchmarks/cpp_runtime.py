"""What the C++ runtime adds to the time in ncnn, and to the size of a stripped program.

python cpp_runtime.py STEM ...    # of files that were written with --cpp
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from in_cpp import HERE, timed_in_cpp
from measuring import print_table

from patcher.bundle.cpp.folder import SOURCES
from patcher.devices.building import runner_for

OPENING = """
#include <patcher/generator.h>
using namespace patcher;
int main(int count, char** words) {
    const auto node = [&] { return Node::unpacked((unsigned char*)*words, count); };
"""
PROGRAMS = {
    "ncnn alone": "ncnn::Net x; x.load_param(*words); x.load_model(*words); ncnn::Mat m;"
    "return x.create_extractor().extract(*words, m);",
    "Bundle": "Bundle x(node()); Values v; return x.load() && x.call(*words, v, v);",
    "Generator": "Generator x(node()); Ids ids;"
    "return x.load() && x.generate(ids, ids) && x.generate(Array<float>(), ids);",
}


def overhead(stem: Path) -> tuple[str, float, str]:
    timing = timed_in_cpp(stem, 8)
    ratios = np.divide(timing.seconds, timing.ncnn_seconds)[1:]
    return stem.name, 1000 * float(np.median(timing.seconds)), f"{np.median(ratios) - 1:.2%}"


def size(body: str, folder: Path) -> int:
    ncnn = runner_for(HERE).with_name("ncnn")
    places = f"-I{SOURCES}/include", f"-I{ncnn}/include/ncnn", f"-L{ncnn}/lib"
    options = "-std=c++17", "-O2", "-s", "-fno-exceptions", "-fno-rtti", "-pthread"
    command = ["g++", "-xc++", "-", *options, *places, "-lncnn", "-o", folder / "program"]
    subprocess.run(command, input=f"{OPENING}{body}}}", text=True, check=True)
    return (folder / "program").stat().st_size


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        rows = [overhead(Path(stem)) for stem in sys.argv[1:]]
        print_table(("Bundle", "ms", "Added to ncnn's time"), rows)
        least, *sizes = (size(body, Path(scratch)) for body in PROGRAMS.values())
    rows = [(name, (x - least) // 1000) for name, x in zip([*PROGRAMS][1:], sizes, strict=True)]
    print_table(("Class", "KB added"), rows)
