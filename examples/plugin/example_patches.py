"""Makes example_library convert. Targets are strings, so the library is not imported here."""

from torch import Tensor, nn

from patcher import Unsupported, module_patch, rule


@rule("example::snake", why="it is a compiled operator", limits="alpha other than 0")
def snake(x: Tensor, alpha: float) -> Tensor:
    if alpha == 0:
        raise Unsupported("alpha is 0")
    return x + (alpha * x).sin().square() / alpha


@module_patch("example_library:Limiter.gain", why="it branches on the peak in Python")
def limiter_gain(limiter: nn.Module, x: Tensor) -> Tensor:
    return 1 / x.abs().max().clamp(min=1)
