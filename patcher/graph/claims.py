"""What code states that it takes for granted. Each claim becomes a guard."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from patcher.errors import UsageError
from patcher.graph.evaluate import evaluate
from patcher.graph.ir import Program


def _require(holds: Tensor, claim: str) -> Tensor:
    if not holds:
        raise UsageError(f"these inputs break the assumption that {claim}")
    return holds.clone()


_library = torch.library.Library("pnnx_patcher", "FRAGMENT")
_library.define("assume(Tensor holds, str claim) -> Tensor")
_library.impl("assume", _require, "CPU")
_library.impl("assume", lambda holds, claim: torch.empty_like(holds), "Meta")
ASSUME = torch.ops.pnnx_patcher.assume.default


def assume(holds: Tensor, claim: str) -> None:
    """In a model or a module patch: the runtime refuses inputs for which `holds` is not all true.

    `claim` ends the sentence "the files assume that".
    """
    ASSUME(holds.all(), claim)


def claims_of(program: Program) -> list[Node]:
    return list(program.graph.find_nodes(op="call_function", target=ASSUME))


def broken_claim(program: Program, inputs: Sequence[Tensor]) -> Node | None:
    if not (claims := claims_of(program)):
        return None
    held = evaluate(program, inputs, claims, {ASSUME: lambda holds, claim: holds})
    return next((claim for claim, holds in zip(claims, held, strict=True) if not holds), None)
