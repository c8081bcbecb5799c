"""Which stretches become graphs, and which loops of a fixed count are rolled."""

import pytest
import torch
import torch.nn.functional as F
from planning import planned
from torch import nn, randn


def mlp(width=16):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.Tanh(), nn.Linear(2 * width, width)).eval()


def test_a_solver_is_one_network_in_a_loop_whatever_its_count():
    encoder, net = mlp(), mlp()

    def solve(x, steps):
        condition = encoder(x)
        for t in torch.linspace(1, 0, steps):
            x = x - net(x * t + condition) * float(t) / steps
        return x

    few, many = (planned(solve, (randn(2, 16), steps)) for steps in (5, 200))
    assert many.weights == {"encoder": 1024, "net": 1024}
    assert (few.graphs, many.paths) == (many.graphs, ["encoder [199x net] net"])
    many.assert_matches(randn(2, 16), 200)


def test_a_multistep_solver_carries_two_earlier_results():
    net = mlp()

    def solve(x):
        slopes = []
        for _ in range(12):
            slopes.append(net(x))
            x = x + sum(
                weight * slope
                for weight, slope in zip((0.3, -0.2, 0.1), slopes[::-1], strict=False)
            )
        return x

    result = planned(solve, (randn(1, 16),))
    assert result.paths == ["net net [10x net]"]
    result.assert_matches(randn(1, 16))


def test_a_first_call_that_differs_shares_the_weights_too():
    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = mlp(), mlp()

        def forward(self, x, state):
            x = self.first(x)
            return self.last(x if state is None else x * state.sigmoid())

    cell = Cell()

    def run(frames):
        state, states = None, []
        for frame in frames:
            states.append(state := cell(frame, state))
        return torch.stack(states)

    result = planned(run, (randn(9, 2, 16),))
    assert sum(result.weights.values()) == 2048
    assert "x cell_" in result.paths[0]
    result.assert_matches(randn(9, 2, 16))


def test_a_network_is_shared_between_sizes():
    conv = nn.Conv2d(4, 4, 3, padding=1)

    class Mixer(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.mix = conv, nn.Linear(4, 4)

        def forward(self, x):
            _, channels, height, width = x.shape
            rows = self.conv(x).view(1, channels, height * width).mT
            return self.mix(rows).mT.reshape(1, channels, height, width)

    net = Mixer()

    def pyramid(x):
        return [net(F.avg_pool2d(x, factor)) for factor in (1, 2, 4)]

    result = planned(pyramid, (randn(1, 4, 16, 24),))
    assert result.weights == {"net": 160}
    result.assert_matches(randn(1, 4, 16, 24))


def test_a_module_is_one_graph_from_whichever_line_it_is_called():
    net = mlp()

    def twice(x):
        y = net(x)
        return net(y.exp())

    assert planned(twice, (randn(16),)).paths == ["net net"]


def test_a_weight_that_is_made_anew_for_each_call_is_still_one():
    net = nn.utils.parametrizations.weight_norm(nn.Linear(600, 600))
    result = planned(lambda x: net(net(net(x).tanh()).tanh()), (randn(1, 600),))
    assert sum(result.weights.values()) == 600 * 600


def test_a_trajectory_that_is_not_returned_is_not_kept():
    net = mlp()

    def solve(x):
        rows = torch.empty(21, *x.shape)
        rows[0] = x
        for step in range(20):
            rows[step + 1] = rows[step] + 0.1 * net(rows[step])
        return rows[-1]

    result = planned(solve, (randn(2, 16),))
    assert (result.graphs, result.paths) == (2, ["[20x net]"])
    result.assert_matches(randn(2, 16))


@pytest.mark.parametrize("joined", [torch.cat, torch.stack])
def test_slices_at_other_places_and_their_results_go_through_the_host(joined):
    net = mlp()

    def windows(x):
        out, parts = torch.zeros(1, 64), []
        for start in range(0, 49, 8):
            parts.append(y := net(x[:, start : start + 16]))
            out[:, start : start + 16] += y
        return out, joined(parts)

    result = planned(windows, (randn(1, 64),))
    assert result.graphs <= 3
    assert "x net]" in result.paths[0]
    result.assert_matches(randn(1, 64))
