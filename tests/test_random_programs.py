"""A few of the programs that `scripts/fuzz/run` converts by the thousand."""

import pytest
import torch
from fuzz.outcomes import RIGHT, WRONG, outcome_of
from fuzz.programs import Program, Step, generate

import patcher

QUICK = [(1, False, True), (2, True, False)]
MORE = [(seed, seed % 2 == 0, False) for seed in range(3, 40)]


@pytest.mark.parametrize(
    ("seed", "dynamic", "fp16"),
    [
        *QUICK,
        *(pytest.param(*each, marks=pytest.mark.slow) for each in MORE[::5]),
        *(pytest.param(*each, marks=pytest.mark.sweep) for each in MORE if each not in MORE[::5]),
    ],
)
def test_a_random_program(seed, dynamic, fp16):
    program = generate(seed, dynamic)
    outcome = outcome_of(program, fp16)
    assert outcome.kind == RIGHT, f"{outcome.detail}\n{program}"
    assert outcome.judged, "no input was steady enough to compare; take another seed"


def test_a_fault_beyond_the_examples_values_is_found(own_patches):
    @patcher.rule(torch.ops.aten.softshrink, why="test")
    def capped(x, width=0.5):
        return (x - x.clamp(-width, width)).clamp(-4.5, 4.5)

    outcome = outcome_of(Program(((60,),), (Step("F.softshrink(x)", 0),)))
    assert outcome.kind == WRONG
