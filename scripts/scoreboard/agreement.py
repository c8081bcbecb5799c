"""How often `patcher.check` gives the verdict that the scoreboard's last run gave `export`."""

import importlib
import json
import multiprocessing
import sys
import warnings
from pathlib import Path

import torch
from score import draw

import patcher

HERE = Path(__file__).parent
RESULTS = HERE.parents[1] / "build" / "scoreboard" / "patcher"  # from `run patcher`
SUITES = ("reports", "idioms", "models", "pretrained", "scans", "opinfo")


def passes_check(suite: str, index: int) -> bool:
    case = importlib.import_module(suite).CASES[index]
    torch.manual_seed(0)
    model, second = case.model().eval(), case.inputs2 and draw(case.inputs2, 5)
    try:
        return not any(f.is_error for f in patcher.check(model, draw(case.inputs, 1), second))
    except patcher.UsageError:
        return False


def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    sys.path.append(str(HERE / "suites"))
    for suite in sys.argv[1:] or SUITES:
        lines = (RESULTS / f"{suite}.jsonl").read_text().splitlines()
        converts = {result["name"]: result["outcome"] == "ok" for result in map(json.loads, lines)}
        names = [case.name for case in importlib.import_module(suite).CASES]
        with multiprocessing.get_context("fork").Pool(2) as pool:
            verdicts = pool.starmap(passes_check, [(suite, i) for i in range(len(names))], 1)
        differing = [
            n for n, verdict in zip(names, verdicts, strict=True) if verdict != converts[n]
        ]
        print(
            f"{suite}: {len(names) - len(differing)} of {len(names)} agree", *differing, flush=True
        )


if __name__ == "__main__":
    main()
