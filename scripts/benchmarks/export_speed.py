"""The time and memory of a conversion, beside torch.jit.trace and stock pnnx."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from measuring import in_child, median_seconds, print_table

MODELS = ("resnet18", "dinov2_small", "all_minilm_l6_v2", "distilgpt2")
ROUTES = ("stock", "export", "check")
ROUNDS = 3
# The steps in which the model itself, TorchScript, pnnx or ncnn is at work.
IN_PYTORCH = "Running the model", "Capturing the graph", "Running the model on other inputs"
NOT_OURS = *IN_PYTORCH, "Tracing", "Running pnnx", "Running in ncnn"
STARTING = "Starting"


def llama(layers: int, width: int) -> tuple[Any, Any]:
    import model_kit as kit
    import transformers

    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    build = kit.hf(transformers.LlamaForCausalLM, kit.DECODER, **sizes, head_dim=width // 4)
    case = kit.trained("llama", build, kit.text(), "logits")
    return case.model().eval(), case.inputs()


def measure(name: str, route: str) -> None:
    """In a process of its own. Loading the model is not counted, and importing the tool is."""
    import psutil
    import torch
    from score import export_with_pnnx

    torch.manual_seed(0)
    if name.startswith("llama"):
        model, inputs = llama(*map(int, name.split("-")[1:]))
    else:
        import pretrained

        case = next(case for case in pretrained.CASES if case.name == name)
        model, inputs = case.model().eval(), case.inputs()
    loaded = psutil.Process().memory_info().rss >> 20
    with tempfile.TemporaryDirectory() as folder:
        steps: list[tuple[str, float]] = []
        start, own_start = time.perf_counter(), time.process_time()
        if route == "stock":
            export_with_pnnx(model, Path(folder, "m.pt"), inputs, None, fp16=True)
        else:
            import patcher
            from patcher.report import progress

            progress.watchers.append(lambda name: steps.append((name, time.perf_counter())))
            run = partial(patcher.export, model, Path(folder, "m.pt"))
            run(inputs) if route == "export" else patcher.check(model, inputs)
        weights = sum(p.nbytes for p in model.parameters()) >> 20
        times = {"s": time.perf_counter() - start, "own s": time.process_time() - own_start}
        for (name, begun), (_, ended) in pairwise(
            [(STARTING, start), *steps, ("", start + times["s"])]
        ):
            times[name] = times.get(name, 0) + ended - begun
        print(json.dumps({**times, "loaded": loaded, "weights": weights}))


def pretrained_models() -> list[float]:
    """The mean ratios of `export` and `check`, of their parts that are not ours, and of imports."""
    rows, floors = [], []
    for name in MODELS:
        runs = [[in_child(__file__, name, route) for route in ROUTES] for _ in range(ROUNDS)]
        stock, ours, check = (
            statistics.median(r["s"] for r in each) for each in zip(*runs, strict=True)
        )
        theirs, our_memory = (max(run[place]["MiB"] for run in runs) for place in (0, 1))
        rows.append((name, stock, ours, ours / stock, check / stock, theirs, our_memory / theirs))
        parts = [(1, NOT_OURS), (2, IN_PYTORCH), (2, [STARTING])]
        floors.append([sum(runs[-1][n][x] for x in names) / runs[-1][0]["s"] for n, names in parts])
    means = [statistics.geometric_mean(row[place] for row in rows) for place in (3, 4)]
    headings = (
        "Model",
        "Stock s",
        "`export` s",
        "Ratio",
        "`check` ratio",
        "Stock MiB",
        "Memory ratio",
    )
    print_table(headings, [*rows, ("geometric mean", "", "", *means, "", "")])
    return [*means, *map(statistics.geometric_mean, zip(*floors, strict=True))]


def start_up() -> None:
    with tempfile.TemporaryDirectory() as cache:
        tool, demo = (
            Path(sys.executable).with_name("pnnx-patcher"),
            Path(__file__).parents[2] / "examples/demo.py",
        )
        commands = {
            "import torch": [sys.executable, "-c", "import torch"],
            "`check`, nothing changed": [tool, "check", f"{demo}:classifier"],
            "`--help`": [tool, "--help"],
        }
        options = {
            "capture_output": True,
            "check": True,
            "env": {**os.environ, "PNNX_PATCHER_CACHE": cache},
        }
        seconds = median_seconds(
            {n: partial(subprocess.run, c, **options) for n, c in commands.items()}, 7
        )
    print_table(
        ("Command", "Seconds", "Ratio"),
        [(n, s, s / seconds["import torch"]) for n, s in seconds.items()],
    )


def depth() -> float:
    shallow, deep = (in_child(__file__, f"llama-{layers}-256", "export") for layers in (4, 40))
    own = [run["MiB"] - run["loaded"] for run in (shallow, deep)]
    rows = [
        *(
            (label, shallow[key], deep[key], deep[key] / shallow[key])
            for label, key in (
                ("Our own CPU seconds", "own s"),
                ("Seconds, with pnnx and ncnn", "s"),
            )
        ),
        ("MiB beyond the loaded model", *own, own[1] / own[0]),
    ]
    print_table(("llama, width 256", "4 layers", "40 layers", "Ratio"), rows)
    return deep["s"] / shallow["s"]


def large() -> None:
    run = in_child(__file__, "llama-10-2048", "export")
    print_table(("Weights, MiB", "Seconds", "Peak MiB"), [(run["weights"], run["s"], run["MiB"])])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (pretrained_models, start_up, depth, large)}
    if len(sys.argv) == 3 and sys.argv[2] in ROUTES:
        measure(*sys.argv[1:])
    else:
        for chosen in sys.argv[1:] or parts:
            parts[chosen]()
