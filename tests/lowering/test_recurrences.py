"""Hand-written loops become scans, however they are spelt, and other loops are left alone."""

import pytest
import torch
from rule_cases import fixed

import patcher

STEPS = 120


def looped(step, start=lambda x: torch.zeros_like(x[:, 0]), read=lambda h, x: h, order=range):
    def model(a, x):
        a, h, outputs = a.sigmoid(), start(x), {}
        for t in order(x.shape[1]):
            h = step(h, a[:, t], x[:, t])
            outputs[t] = read(h, x[:, t])
        return torch.stack([outputs[t] for t in sorted(outputs)], 1), h

    return model


def plain(h, a, x):
    return a * h + x


def into_a_buffer(a, x):
    y, h = torch.empty_like(x), 0
    for t in range(STEPS):
        h = a[:, t, :].sigmoid() * h + x[:, t, :]
        y[:, t, :] = h * 2
    return y


def in_place(a, x):
    y, a = x.clone(), a.sigmoid()
    for t in range(1, STEPS):
        y[:, t] += a[:, t] * y[:, t - 1]
    return y


def one_state_in_place(a, x):
    h, states = x.new_zeros(2, 5), []
    for decay, term in zip(a.sigmoid().unbind(1), x.unbind(1), strict=True):
        states.append(h.mul_(decay).add_(term, alpha=0.5).clone().unsqueeze(1))
    return torch.cat(states, 1)


def by_slices(a, x):
    states = [x[:, :1]]
    for t, term in enumerate(x.split(1, 1)[1:], 1):
        states.append(term + states[-1] * a[:, t : t + 1].sigmoid())
    return torch.cat(states, 1)


def selective(a, x):
    h, outputs = torch.zeros(2, 5, 3), []
    for t in range(STEPS):
        dt = torch.nn.functional.softplus(a[:, t])
        B, C = (x[:, t] @ fixed(5, 6)).chunk(2, -1)
        h = (dt[..., None] * -fixed(5, 3).abs()).exp() * h + torch.einsum("bd,bn->bdn", dt, B)
        outputs.append((h @ C.unsqueeze(-1))[:, :, 0])
    return torch.stack(outputs, -1)


def two_layers(a, x):
    first = second = torch.zeros(2, 5)
    outputs = []
    for t in range(STEPS):
        first = 0.5 * first + x[:, t]
        second = a[:, t].sigmoid() * second + first.tanh()
        outputs.append(second)
    return torch.stack(outputs)


def running_mean(a, x):
    mean, means = a[:, 0], []
    for t in range(STEPS):
        mean = mean + (x[:, t] - mean) / (t + 1)
        means.append(mean)
    return torch.stack(means)


def rotating(a, x):
    h, turn, outputs = 0, torch.polar(fixed(5).sigmoid(), fixed(5)), []
    for t in range(STEPS):
        h = turn * h + torch.complex(a, x)[:, t]
        outputs.append(h.real)
    return torch.stack(outputs, 1)


LINEAR = {
    "plain": looped(plain),
    "other order": looped(lambda h, a, x: x * 2 + h * a, start=lambda x: x.mean(1)),
    "backwards": looped(plain, order=lambda n: reversed(range(n))),
    "constant decay": looped(lambda h, a, x: 0.9 * h - x),
    "decay by channel": looped(lambda h, a, x: fixed(5).sigmoid() * h + a * x),
    "gated": looped(lambda h, a, x: (1 - a) * h + a * x.tanh()),
    "state twice": looped(lambda h, a, x: h + a * (x - h)),
    "lerp": looped(lambda h, a, x: torch.lerp(h, x, a)),
    "addcmul": looped(lambda h, a, x: torch.addcmul(x, a, h)),
    "masked": looped(lambda h, a, x: torch.where(a > 0.3, a * h + x, h)),
    "read out": looped(plain, read=lambda h, x: (h.relu() * x).sum(-1) + (h @ fixed(5))),
    "last state alone": lambda a, x: looped(plain)(a, x)[1],
    **{
        f.__name__: f
        for f in (
            *(into_a_buffer, in_place, one_state_in_place, by_slices),
            *(selective, two_layers, running_mean, rotating),
        )
    },
}


def inputs(steps=STEPS):
    return torch.randn(2, steps, 5), torch.randn(2, steps, 5)


@pytest.mark.parametrize("name", LINEAR)
def test_a_linear_loop_becomes_a_scan(name, converts):
    converted = converts(LINEAR[name], *inputs())
    converted.assert_matches(*inputs())
    assert "linear_recurrence" in converted.patches
    assert len(converted.layers) < (7 if name == "rotating" else 3) * STEPS


def test_a_loop_in_a_torchscript_file(converts):
    assert len(converts(torch.jit.trace(into_a_buffer, inputs()), *inputs()).layers) < 3 * STEPS


OTHERS = {
    "squashed": looped(lambda h, a, x: (a * h + x).tanh()),
    "gate from the state": looped(lambda h, a, x: h.sigmoid() * h + x),
    "square": looped(lambda h, a, x: 0.01 * h * h + a),
    "mixing": looped(lambda h, a, x: h @ fixed(5, 5) * 0.1 + x),
    "shifting": looped(lambda h, a, x: a * h.roll(1, -1) + x),
    "term from the state": looped(lambda h, a, x: a * h + (h + x).sin()),
}


@pytest.mark.parametrize("name", OTHERS)
def test_a_loop_that_is_not_linear_is_left_alone(name):
    patched = patcher.patch(OTHERS[name], inputs(20))
    assert "linear_recurrence" not in str(patched.report)


def test_the_pass_can_be_turned_off():
    assert "linear_recurrence" in str(patcher.patch(LINEAR["plain"], inputs(20)).report)
    patched = patcher.patch(LINEAR["plain"], inputs(20), disable="linear_recurrence")
    assert "linear_recurrence" not in str(patched.report)
