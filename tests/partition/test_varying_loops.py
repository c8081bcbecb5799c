"""Loops whose count follows a size or values, at counts that the export never saw."""

import pytest
import torch
import torch.nn.functional as F
from planning import planned
from torch import nn, randn

import patcher

net = nn.Sequential(nn.Conv1d(1, 8, 3, padding=1), nn.Tanh(), nn.Conv1d(8, 1, 3, padding=1)).eval()


def joined_windows(x):
    return torch.cat([net(x[..., at : at + 20]) for at in range(0, x.shape[-1] - 4, 16)], -1)


def overlap_and_add(x):
    out, weight = torch.zeros_like(x), torch.zeros(x.shape[-1])
    for start in range(0, x.shape[-1], 16):
        end = min(start + 24, x.shape[-1])
        out[..., start:end] += net(x[..., max(start - 4, 0) : end])[..., start - end :]
        weight[start:end] += 1
    return out / weight


def mean_of_parts(x):
    parts = [net(part).mean(-1) for part in x.split(16, -1)]
    return sum(parts) / len(parts), torch.stack(parts).amax(0)


def with_a_state(x):
    state, outputs = None, []
    for number, frame in enumerate(x.unfold(-1, 16, 16).permute(2, 0, 1, 3)):
        state = net(frame if state is None else frame + state)
        outputs.append(state * (number + 1))
    return torch.cat(outputs, -1), state


def by_number(x):
    total = torch.zeros(1, 1, 16)
    for n in range(x.shape[-1] // 16):
        total = 0.5 * total + net(x[..., n * 16 : (n + 1) * 16])
    return total


def padded_at_the_end(x):
    outputs = []
    for start in range(0, x.shape[-1], 16):
        part = x[..., start : start + 16]
        outputs.append(net(F.pad(part, (0, 16 - part.shape[-1]))))
    return torch.cat(outputs, -1)[..., : x.shape[-1]]


OVER_SIZES = (
    joined_windows,
    overlap_and_add,
    mean_of_parts,
    with_a_state,
    by_number,
    padded_at_the_end,
)


@pytest.mark.parametrize("function", OVER_SIZES)
def test_a_count_that_follows_a_size(function):
    result = planned(function, (randn(1, 1, 64),), (randn(1, 1, 96),))
    assert "[net]" in result.paths[0]
    assert sum(result.weights.values()) == 48
    for length in (32, 55, 160, 1003):
        result.assert_matches(randn(1, 1, length))


def crops(x, scores):
    places = (scores > 0.5).nonzero()[:, 0] * 4
    found = [net(x[..., place : place + 8]).mean() for place in places.tolist()]
    return torch.stack(found) if found else torch.zeros(0)


def weighted_rows(x, scores):
    total = torch.zeros(1, 1, 4)
    for row, score in zip(
        x.reshape(-1, 1, 1, 4)[:10][scores > 0.5], scores[scores > 0.5], strict=True
    ):
        total = total + net(row) * score
    return total


def by_index(x, scores):
    kept = scores[scores > 0.5]
    if len(kept) == 0:
        return x[0, 0, :1] * 0
    return torch.cat([net(x * kept[n]).amax(-1)[0] for n in range(len(kept))])


@pytest.mark.parametrize("function", [crops, weighted_rows, by_index])
def test_a_count_that_follows_values(function):
    def inputs(count):
        return randn(1, 1, 48), torch.rand(10) / 3 + 0.6 * (torch.randperm(10) < count)

    result = planned(function, inputs(4))
    for count in (0, 1, 2, 10):
        result.assert_matches(*inputs(count))


def counted_in_python(x):
    total, count = 0, 0
    for part in x.split(16, -1):
        total, count = total + net(part), count + 1
    return total / count


def only_the_first_hundred(x):
    return torch.cat([net(part) for part in x.split(16, -1)][:100], -1)


def left_early(x):
    for start in range(0, x.shape[-1], 16):
        y = net(x[..., start : start + 16])
        if start >= 32:
            break
    return y


def with_while(x):
    start, outputs = 0, []
    while start < x.shape[-1]:
        outputs.append(net(x[..., start : start + 16]))
        start += 16
    return torch.cat(outputs, -1)


@pytest.mark.parametrize(
    ("function", "line"),
    [
        (counted_in_python, "for part"),
        (only_the_first_hundred, "[:100]"),
        (left_early, "for start"),
        (with_while, "start"),
    ],
)
def test_what_python_would_freeze_is_refused_at_its_line(function, line):
    with pytest.raises(patcher.ExportError) as caught:
        planned(function, (randn(1, 1, 64),), (randn(1, 1, 96),))
    (finding,) = (x for x in caught.value.findings if x.is_error)
    assert finding.code in ("loop", "fixed-size")
    assert line in finding.origin.source
