"""VMamba and DepthART. Projects copy their files, so the targets may be in any package."""

import sys
from typing import Any

from torch import Tensor

from patcher import module_patch, selective_scan

_WHY = "it is a compiled kernel, or a loop over the sequence"
_NEEDS_CUDA = "it enters a CUDA device, whatever the tensor's"


@module_patch("*.csms6s:selective_scan_fn", "*.vmamba:selective_scan_fn", why=_WHY, kernel=True)
def vmamba_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = True,
    *kernel_choices: Any,
    **named_choices: Any,
) -> Tensor:
    return selective_scan(u, delta, A, B, C, D, None, delta_bias, delta_softplus)


@module_patch(
    "depthart::selective_scan(Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C, Tensor? D=None,"
    " Tensor? delta_bias=None, bool delta_softplus=True, bool out_float=False) -> Tensor",
    why="it is a compiled operator",
    kernel=True,
)
def depthart_operator(*args: Any, **options: Any) -> Tensor:
    return vmamba_scan(*args, **options)


@module_patch("*.tvimblock:SelectiveScan.forward", why=_WHY, kernel=True)
def depthart_function(context: Any, *args: Any) -> Tensor:
    """Unlike the operator, it applies no softplus by default."""
    defaults: Any = None, None, False
    return vmamba_scan(*args, *defaults[len(args) - 5 :])


def _cpu_path(name: str) -> Any:
    """The library's own autograd function for the CPU, from wherever its file was imported."""
    files = (m for key, m in sys.modules.items() if key.endswith(("csm_triton", "vmamba")))
    return next(getattr(file, name).apply for file in files if hasattr(file, name))


def _layout(
    in_channel_first: bool = True,
    out_channel_first: bool = True,
    one_by_one: bool = False,
    scans: int = 0,
    force_torch: bool = False,
) -> tuple[bool, bool, bool, int]:
    return in_channel_first, out_channel_first, one_by_one, scans


@module_patch("*.csm_triton:cross_scan_fn", "*.vmamba:cross_scan_fn", why=_NEEDS_CUDA, kernel=True)
def cross_scan(x: Tensor, *args: Any, **options: Any) -> Tensor:
    return _cpu_path("CrossScanF")(x, *_layout(*args, **options))


@module_patch(
    "*.csm_triton:cross_merge_fn", "*.vmamba:cross_merge_fn", why=_NEEDS_CUDA, kernel=True
)
def cross_merge(y: Tensor, *args: Any, **options: Any) -> Tensor:
    return _cpu_path("CrossMergeF")(y, *_layout(*args, **options))
