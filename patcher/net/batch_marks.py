"""The pass that drops the marks of the batch axis, once pnnx has read them.

Each is a pooling over one element. It would copy its blob, and only the 2-D one runs on Vulkan.
"""

from dataclasses import replace

from patcher.net.layers import Layer
from patcher.net.net import Net
from patcher.net.settings import Pooling


def without_batch_marks(net: Net) -> Net:
    return net.rewritten(lambda x: [replace(x, kind="Noop", settings={}) if _is_mark(x) else x])


def _is_mark(layer: Layer) -> bool:
    """The settings for the height and the depth lie 10 and 20 after those for the width."""
    wanted = {Pooling.KERNEL: 1, Pooling.STRIDE: 1, Pooling.PAD: 0}
    return (
        layer.kind.startswith("Pooling")
        and layer.setting(Pooling.KERNEL) == 1
        and all(layer.setting(n + more, x) == x for n, x in wanted.items() for more in (0, 10, 20))
    )
