"""Converts random programs, and prints each that is not right. A wrong result or a crash fails."""

import argparse
import sys
from collections import Counter

import torch

from fuzz.outcomes import CRASHED, KINDS, RIGHT, WRONG, outcome_of, shrunk
from fuzz.programs import generate


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/fuzz/run", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first program's seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--dynamic", action="store_true", help="vary one or two axes")
    parser.add_argument("--fp16", action="store_true", help="store weights as fp16")
    parser.add_argument("--shrink", action="store_true", help="drop steps that a failure can spare")
    options = parser.parse_args()
    torch.set_num_threads(1)
    counts = Counter[str]()
    for seed in range(options.first, options.first + options.count):
        program = generate(seed, options.dynamic)
        outcome = outcome_of(program, options.fp16)
        counts[outcome.kind] += 1
        if outcome.kind != RIGHT:
            if options.shrink:
                program, outcome = shrunk(program, outcome, options.fp16)
            print(f"seed {seed} is {outcome.kind}: {outcome.detail}\n    {program}", flush=True)
    print(", ".join(f"{counts[kind]} {kind}" for kind in KINDS))
    return 1 if counts[WRONG] or counts[CRASHED] else 0


if __name__ == "__main__":
    sys.exit(main())
