"""Draws docs/pictures/. It needs Graphviz and Chromium.

The pipeline and the report come from real exports, and the benchmark from docs/figures.md.
"""

import re
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

import matplotlib.pyplot as plt

import patcher
from patcher.runtime.schedule import Call, Either, Repeat, Step

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
OURS, OTHERS = "#0969da", "#8c959f"
STYLE = """
bgcolor=white; pad=0.15; rankdir=LR; ranksep=0.25; fontname=Helvetica; fontsize=11
node [shape=box, style="rounded,filled", fillcolor="#ddf4ff", fontname=Helvetica, fontsize=11]
edge [fontname=Helvetica, fontsize=10, arrowsize=0.7]
"""
FLOW = r"""
model [label="Your model\nand an example", fillcolor=white]
rewrite [label="Capture it, and replace\nwhat pnnx cannot convert"]
pnnx [label="Stock pnnx", fillcolor="#eaeef2"]
tune [label="Fuse layers, and\nchoose fp16 or int8"]
verify [label="Compare real ncnn\nwith the model"]
files [label="The files", fillcolor="#dafbe1"]
error [label="An error with\nits source line", fillcolor="#ffebe9"]
model -> rewrite -> pnnx -> tune -> verify
verify -> files [label="equal"]
verify -> error [label="different"]
"""


def draw_graph(name: str, body: str) -> None:
    command = ["dot", "-Tsvg", "-o", DOCS / "pictures" / name]
    subprocess.run(command, input=f"digraph {{{STYLE}{body}}}", text=True, check=True)


def boxes_of(steps: Sequence[Step], numbers: Iterator[int]) -> Iterator[str]:
    """Of the first path. The runtime's own small steps are left out."""
    for step in steps:
        if isinstance(step, Call):
            colour = ', fillcolor="#eaeef2"' * step.graph.startswith("glue")
            yield f'n{next(numbers)} [label="{step.graph}"{colour}]'
        elif isinstance(step, Either):
            yield from boxes_of(step.paths[0], numbers)
        elif isinstance(step, Repeat):
            inside = [*boxes_of(step.steps, numbers)]
            yield f'subgraph cluster_{inside[0].split()[0]} {{label="{step.times} times"'
            yield from (*inside, "style=dashed}")


def draw_pipeline(scratch: Path) -> None:
    speak, *examples = runpy.run_path(str(ROOT / "examples" / "voice.py"))["voice"]()
    patcher.export(speak, scratch / "voice.pt", *examples, task="pipeline")
    (method,) = patcher.load(scratch / "voice").manifest.methods.values()
    boxes = [*boxes_of(method.steps, numbers := count())]
    chain = " -> ".join(f"n{number}" for number in range(next(numbers)))
    ends = "phonemes [fillcolor=white]; sound [fillcolor=white]"
    draw_graph("pipeline.svg", "\n".join([*boxes, ends, f"phonemes -> {chain} -> sound"]))


def draw_report(scratch: Path) -> None:
    """Of the tutorial's model."""
    model = re.search(r"(?ms)^# pets.py\n.*?(?=^```)", (DOCS / "tutorial.md").read_text())
    (scratch / "pets.py").write_text(model[0])
    words = "convert", "pets.py:pets", "--report", "report.html"
    subprocess.run([sys.executable, "-m", "patcher", *words], cwd=scratch, check=True)
    shot = f"--screenshot={DOCS / 'pictures' / 'report.png'}"
    options = "--headless", "--no-sandbox", "--hide-scrollbars", "--window-size=900,820"
    subprocess.run(["chromium", *options, shot, scratch / "report.html"], check=True)


def table_after(heading: str) -> list[list[str]]:
    text = (DOCS / "figures.md").read_text().partition(f"# {heading}\n")[2]
    lines = re.search(r"(?m)(^\|.*\n)+", text)[0].splitlines()[2:]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]


def draw_benchmark() -> None:
    speeds, rows = {}, table_after("Beside llama.cpp")
    for theirs, ours in zip(rows[::2], rows[1::2], strict=True):
        for column, name in (2, "prompt"), (3, "new tokens"):
            speeds[f"{ours[0]} bits, {name}"] = float(ours[column]) / float(theirs[column])
    models = {row[0]: 1 / float(row[1]) for row in table_after("Beside onnxruntime")[:-1]}
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "0"}
    figure, panels = plt.subplots(1, 2, figsize=(9, 2.8), layout="constrained")
    titles = "Speed over llama.cpp's, on SmolLM2", "Speed over onnxruntime's, in fp32"
    for axes, ratios, title in zip(panels, (speeds, models), titles, strict=True):
        axes.bar_label(axes.barh([*ratios], [*ratios.values()], color=OURS), fmt="%.2f", padding=3)
        axes.axvline(1, color=OTHERS, linestyle="--", zorder=0)
        axes.set(title=title, xlim=(0, 1.9))
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("One thread of an AMD EPYC. Longer is faster.", size="medium")
    figure.savefig(DOCS / "pictures" / "benchmark.svg", metadata={"Date": None})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        draw_graph("flow.svg", FLOW)
        draw_pipeline(Path(folder))
        draw_report(Path(folder))
        draw_benchmark()
