"""How much of a result is float32's own rounding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from patcher.graph.evaluate import computer, run_nodes
from patcher.graph.ir import Program

LAST_PLACES = 2.0**-22


def rounding_noise(program: Program, inputs: Sequence[Tensor]) -> list[float]:
    """How far each output moves when the last places of every result are shaken."""
    plain, generator = computer(program, inputs), torch.Generator().manual_seed(0)

    def shaken(node: Node, args: Any, kwargs: Any) -> Any:
        x = plain(node, args, kwargs)
        if node.op != "call_function" or not (isinstance(x, Tensor) and x.is_floating_point()):
            return x
        return x * (1 + LAST_PLACES * torch.randn(x.shape, generator=generator)).to(x.dtype)

    def outputs() -> list[Tensor]:
        wanted = set(program.outputs)
        found = {node: x for node, x in run_nodes(program.live_nodes(), shaken) if node in wanted}
        return [found[node].double() for node in program.outputs]

    runs = zip(*(outputs() for _ in range(4)), strict=True)
    spreads = (torch.stack(each).aminmax(dim=0) for each in runs)
    return [float((most - least).max()) for least, most in spreads]
