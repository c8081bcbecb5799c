"""transformers: mixtures of experts, grouped heads, and state-space scans."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from model_patches.mamba_ssm_patches import mamba2_scan
from model_patches.streamed_scans import is_streamed, streamed_mamba2_scan
from patcher import marked, module_patch, selective_scan

_WHY = "the number of tokens that an expert gets depends on the values"


@marked("experts")
def _mixture(
    expert: Callable[[int], Tensor], count: int, chosen: Tensor, weights: Tensor
) -> Tensor:
    """Every expert gets every token, weighted by zero where it was not chosen."""
    shares = ((chosen[..., None] == torch.arange(count)) * weights[..., None]).sum(-2)
    first, *others = (expert(index) * shares[..., index, None] for index in range(count))
    return sum(others, first)


def _stacked_experts(experts: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    def project(name: str, index: int, x: Tensor) -> Tensor:
        weight = getattr(experts, name)[index]
        bias = getattr(experts, f"{name}_bias")[index] if experts.has_bias else None
        return F.linear(x, weight.T if experts.is_transposed else weight, bias)

    def expert(index: int) -> Tensor:
        if getattr(experts, "has_gate", True):
            inner = experts._apply_gate(project("gate_up_proj", index, x))
        else:
            inner = experts.act_fn(project("up_proj", index, x))
        y = project("down_proj", index, inner)
        if getattr(experts, "has_post_expert_norm", False):
            return experts._apply_post_expert_norm(y, torch.full(y.shape[:1], index))
        return y

    return _mixture(expert, experts.num_experts, chosen, weights)


@module_patch(
    "transformers.integrations.moe:ExpertsInterface.get_interface", why=_WHY, versions=">=5"
)
def dense_experts(interface: Any, implementation: Any, default: Any) -> Callable[..., Tensor]:
    return _stacked_experts


_JETMOE = "transformers.models.jetmoe.modeling_jetmoe"


@module_patch(f"{_JETMOE}:JetMoeTopKGating.forward", why=_WHY)
def unsorted_routes(router: Any, hidden_states: Tensor) -> tuple[Tensor, ...]:
    """The rows keep their order, and each one's expert stands in for the experts' sizes."""
    logits = router.layer(hidden_states).float()
    best, chosen = logits.topk(router.top_k)
    rows = torch.arange(chosen.numel())
    return rows, rows // router.top_k, best.softmax(-1).flatten(), chosen.reshape(-1, 1), logits


@module_patch(f"{_JETMOE}:JetMoeParallelExperts.forward", why=_WHY)
def dense_parallel_experts(experts: Any, inputs: Tensor, chosen: Tensor) -> Tensor:
    return _mixture(
        lambda i: F.linear(inputs, experts.weight[i]), experts.num_experts, chosen, torch.ones(1)
    )


@module_patch(
    "transformers.integrations.sdpa_attention:use_gqa_in_sdpa",
    why="ncnn's attention takes grouped heads, so their keys need not be repeated",
    versions=">=5",
)
def grouped_heads(*args: Any) -> bool:
    return True


def _in_each(function: str, families: str) -> list[str]:
    return [f"transformers.models.{name}.modeling_{name}:{function}" for name in families.split()]


@module_patch(
    *_in_each("mamba_selective_scan", "falcon_mamba jamba mamba zamba"),
    why="it is a loop over the sequence",
    versions=">=5",
    kernel=True,
)
def transformers_mamba_scan(
    *args: Any, use_mambapy: bool = False, use_associative_scan: bool = False, **options: Any
) -> Any:
    return selective_scan(*args, **options)


@module_patch(
    *_in_each("mamba2_chunk_scan", "bamba falcon_h1 granitemoehybrid mamba2 nemotron_h zamba2"),
    why="its cost grows with the square of the length",
    versions=">=5",
    kernel=True,
)
def transformers_mamba2_scan(x: Tensor, dt: Tensor, *args: Any, **options: Any) -> Any:
    state, bias = options.get("initial_states"), options.get("dt_bias")
    is_usual = options.get("dt_softplus") and options.get("z") is None and len(args) == 3
    if state is None or bias is None or not (is_usual and is_streamed(x.shape[1], state)):
        return mamba2_scan(x, dt, *args, **options)
    (A, B, C), steps = args, F.softplus(dt[0] + bias).clamp(*options["dt_limit"])
    y, last = streamed_mamba2_scan(x[0], steps, A, B[0], C[0], state[0])
    return y[None] + x * options["D"][:, None], last[None]
