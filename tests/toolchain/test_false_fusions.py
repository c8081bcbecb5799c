"""pnnx makes a RotaryEmbed of anything that looks like one."""

import pytest
import torch


def rotation(angles):
    def rotate(x):
        first, second = x.chunk(2, -1)
        return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

    return rotate


@pytest.mark.parametrize(
    ("shape", "halves", "is_fused"),
    [((1, 1, 6, 4), 2, True), ((1, 3, 1, 4), 2, False), ((3, 6, 4), 2, False), ((6, 8), 1, False)],
    ids=["the usual", "heads last", "angles by head", "unequal halves"],
)
def test_only_what_the_layer_computes_is_fused(shape, halves, is_fused, converts):
    angles = torch.cat([torch.randn(shape)] * halves, -1)
    rotate = rotation(angles)
    converted = converts(lambda x: rotate(torch.max_pool2d(x, 1)), torch.randn(1, 3, 6, 8))
    assert ("RotaryEmbed" in converted.layers) == is_fused


@pytest.mark.parametrize("shape", [(1, 3, 6, 8), (2, 3, 6, 8), (1, 2, 3, 6, 8)])
def test_where_nothing_tells_the_batch_axis(shape, converts):
    converts(rotation(torch.randn(6, 4).repeat(1, 2)), torch.randn(shape))
