"""Random chains of operators on random shapes, for the rank, batch, dtype and indexing passes."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from rule_cases import fixed

seeded = settings(
    max_examples=20, deadline=None, derandomize=True, database=None, phases=[Phase.generate]
)
LARGEST = 20_000


def shapes(least, most):
    return st.lists(st.integers(1, 4), min_size=least, max_size=most)


def factors(draw, count):
    """A shape of up to eight axes with `count` elements."""
    shape = []
    for _ in range(draw(st.integers(0, 7))):
        shape.append(draw(st.sampled_from([d for d in range(1, 7) if count % d == 0])))
        count //= shape[-1]
    return draw(st.permutations([*shape, count]))


def layout_steps(draw, x):
    dim = draw(st.integers(-x.ndim, x.ndim - 1))
    start, step = draw(st.integers(0, x.shape[dim] - 1)), draw(st.integers(1, 3))
    shape, order = factors(draw, x.numel()), draw(st.permutations(range(x.ndim)))
    partner = [size if draw(st.booleans()) else 1 for size in x.shape]
    summed = [d for d, size in enumerate(partner) if size == 1] or [0]
    wider = [draw(st.integers(1, 2)) if size == 1 else size for size in x.shape]
    steps = [
        lambda x: x.reshape(shape),
        lambda x: x.reshape(shape).tanh().flip(0),
        lambda x: x.permute(order),
        lambda x: x[(slice(None),) * (dim % x.ndim) + (slice(start, None, step),)],
        lambda x: x * fixed(*partner) + x.mean(summed, keepdim=True),
        lambda x: x.expand(wider) + fixed(*wider),
        lambda x: torch.cat([x, x.sin()], dim),
        lambda x: x.softmax(dim) + x.cumsum(dim),
        lambda x: x.amax(dim, keepdim=True).repeat([step] + [1] * (x.ndim - 1)),
        lambda x: F.pad(F.layer_norm(F.linear(x, fixed(5, x.shape[-1])), [5], eps=0.1), (1, 2)),
        lambda x: F.conv1d(x.reshape(x.shape[0], 1, -1), fixed(2, 1, 1)).relu(),
        lambda x: torch.atleast_2d(x) @ torch.atleast_2d(x).mean(0, keepdim=True).mT.tanh(),
    ]
    return steps


def dtype_steps(draw, x):
    number, dim = draw(st.integers(1, 5)), draw(st.integers(-x.ndim, x.ndim - 1))
    return [
        lambda x: x > number - 3,
        lambda x: (x == x.flip(dim)) | (x < 0),
        lambda x: x.long() * number - 7,
        lambda x: x.int() // number + x.int() % -number,
        lambda x: x.float() * 0.75,
        lambda x: ~x.bool(),
        lambda x: x.to(torch.uint8),
        lambda x: x.cumsum(dim),
        lambda x: torch.where(x.flip(dim) != 0, x, number),
        lambda x: x.any(dim, keepdim=True) + x.long(),
    ]


def index_steps(draw, x):
    dim, count = draw(st.integers(0, x.ndim - 1)), draw(st.integers(1, 4))
    size, before = x.shape[dim], (slice(None),) * dim
    listed = draw(st.lists(st.integers(-size, size - 1), min_size=1, max_size=5))

    def computed(x):
        return (x.abs() * 64).long() % size

    def written(x):
        y = x.clone()
        y[(*before, slice(None, None, count))] *= -2
        y.transpose(0, -1)[0] = count
        return y

    return [
        lambda x: x[(*before, listed)],
        lambda x: x[(*before, computed(x).flatten()[:count] - size)],
        lambda x: x.gather(dim, computed(x)),
        lambda x: x.scatter_add(dim, computed(x), x),
        lambda x: x.index_fill(dim, computed(x).flatten()[:count], 0.5),
        lambda x: x.sort(dim=dim, stable=True).indices + x,
        lambda x: x.argmax(dim, keepdim=True) * x,
        lambda x: x.roll(count, dim).repeat_interleave(2, dim),
        written,
    ]


@pytest.mark.parametrize("make_steps", [layout_steps, dtype_steps, index_steps])
@seeded
@given(data=st.data())
def test_random_chains(make_steps, converts, data):
    shape = data.draw(shapes(1, 5))
    # Eighths keep every sum exact, so that a comparison or a cast has one right answer.
    example = torch.randint(-40, 40, shape) / 8
    is_layout, x, chain = make_steps is layout_steps, example, []
    for _ in range(data.draw(st.integers(2, 6))):
        step = data.draw(st.sampled_from(make_steps(data.draw, x)))
        if math.prod(step(x).shape) <= LARGEST:
            chain.append(step)
            x = step(x)

    def model(x):
        x = x if is_layout else (x * 8).round() / 8
        for step in chain:
            x = step(x)
        return x.flatten(4) if x.ndim > 5 else x

    converts(model, example).assert_matches(torch.randint(-40, 40, shape) / 8)


def test_a_slice_that_one_call_reads_twice(converts):
    def model(x):
        part = x.relu()[:, 2:4]
        return (part + part).reshape(1, 1, 2) @ part.reshape(1, 2, 1), torch.cat([part, part], 1)

    assert converts(model, torch.randn(1, 4)).layers.count("Crop") == 1


def test_a_resize_that_changes_nothing_keeps_its_blobs(converts):
    converts(
        lambda x, y: (x.exp(), F.interpolate(y, scale_factor=1.0, mode="bilinear")),
        *torch.randn(2, 1, 3, 4, 5),
    )


def test_a_scalar_input_can_be_an_output(converts):
    converts(lambda x, scale: (x * 2, scale.reshape(1)), torch.randn(3), torch.tensor(0.5))
