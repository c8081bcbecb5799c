"""A reshape that reads sizes off another blob must keep its packing, or ncnn crawls."""

import pytest
import torch
import torch.nn.functional as F

from patcher.net.layers import read_layers


def as_image(x):
    tokens = F.max_pool2d(x, 1).reshape(1, 2, 8, -1).softmax(-1)
    return F.max_pool2d(tokens.reshape(x.shape), 1)


def with_dynamic_rows(x):
    tokens = F.max_pool2d(x, 1).flatten(2).mT.softmax(-1)
    return tokens.reshape(1, x.shape[2], x.shape[3], 16).cumsum(1)


def with_a_size_of_its_own(x):
    rows = F.max_pool2d(x, 1).mean(3).mT
    wide = rows.repeat(1, 1, x.shape[3]).softmax(-1)
    return wide.reshape(1, 4, -1, x.shape[3]).cumsum(2)


@pytest.mark.parametrize("function", [as_image, with_dynamic_rows, with_a_size_of_its_own])
def test_the_outermost_size_is_set_beforehand(function, converts):
    converted = converts(function, torch.randn(1, 16, 4, 6), inputs2=torch.randn(1, 16, 5, 9))
    converted.assert_matches(torch.randn(1, 16, 8, 7))
    layers = read_layers(converted.stem.with_suffix(".ncnn.param"))
    writers = {layer.outputs[0]: layer for layer in layers}
    ruled = [layer for layer in layers if layer.kind == "Reshape" and len(layer.inputs) > 1]
    assert ruled
    for layer in ruled:
        assert layer.settings[6].endswith(f',{writers[layer.inputs[0]].settings[1]}"')


def test_a_real_batch_is_left_alone(converts):
    def stacked(x):
        tokens = F.max_pool2d(x, 1).flatten(2).softmax(-1)
        return F.max_pool2d(tokens.reshape(1, 12, *x.shape[2:]), 1)

    converted = converts(stacked, torch.randn(3, 4, 4, 6), inputs2=torch.randn(3, 4, 5, 9))
    converted.assert_matches(torch.randn(3, 4, 8, 7))
