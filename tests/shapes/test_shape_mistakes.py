"""Wrong inputs are traced to the input, the axis and the size, with a fix that works."""

import random
from types import SimpleNamespace

import models
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import patcher
from patcher.shapes.axes import AxisRule, axis_rules
from patcher.shapes.diagnosis import diagnose
from patcher.shapes.guesses import mentioned_sizes
from patcher.shapes.probe import Probe, types_of
from patcher.sources.subject import Subject


def diagnosis(model, *shapes, inputs2=None):
    inputs = tuple(x if isinstance(x, torch.Tensor) else torch.randn(x) for x in shapes)
    (finding,) = patcher.check(model, inputs, inputs2)
    assert finding.code == "input-shape"
    return finding


IMAGES = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.Flatten(), nn.Linear(4 * 7 * 7, 2))


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.attend = nn.Embedding(9, 8), nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, ids, memory):
        return self.attend(self.embed(ids), memory, memory)[0]


def u_net(x):
    skips = []
    for _ in range(3):
        skips.append(x)
        x = F.max_pool2d(x, 2)
    for skip in reversed(skips):
        x = torch.cat([F.interpolate(x, scale_factor=2), skip], 1)
    return x


def checked(x):
    if x.shape[-1] != 80:
        raise ValueError("wrong number of mel bins")
    return x


IDS = torch.ones(1, 5).long()
MISTAKES = {
    "channels": (IMAGES, [(1, 4, 16, 16)], "axis 1 of input 0", "[1,3,16,16]"),
    "one channel": (IMAGES, [(1, 1, 16, 16)], "axis 1 of input 0", "[1,3,16,16]"),
    "height": (IMAGES, [(1, 3, 20, 16)], "20 is axis 2 of input 0", "[1,3,16,16]"),
    "both sides": (IMAGES, [(1, 3, 28, 28)], "axis 2 of input 0", "[1,3,16,16]"),
    "channels last": (IMAGES, [(1, 16, 16, 3)], "channels last", "[1,3,16,16]"),
    "no batch": (IMAGES, [(3, 16, 16)], "no batch axis", "[1,3,16,16]"),
    "a picture": (IMAGES, [(16, 16, 3)], "is HWC", "[1,3,16,16]"),
    "bytes": (IMAGES, [torch.ones(1, 3, 16, 16).byte()], "wrong dtype", "[1,3,16,16]f32"),
    "float ids": (Text(), [(1, 5), (1, 7, 8)], "wrong dtype", "[1,5]i64"),
    "swapped": (Text(), [(1, 7, 8), IDS], "ids and memory are swapped", "[1,5]i64"),
    "attention": (Text(), [IDS, (1, 7, 6)], "axis 2 of input 1 (memory)", "[1,7,8]"),
    "broadcast": (lambda a, b, c: a + b.mT * c, [(4, 9), (9, 4), (4, 7)], "input 2", "[4,9]"),
    "split": (lambda x: x.split([3, 5], 1), [(1, 9)], "axis 1 of input 0", "[1,8]"),
    "reshape": (lambda x: x.view(1, 7, 3, 16), [(1, 7, 50)], "axis 2 of input 0", "[1,7,48]"),
    "stride": (u_net, [(1, 2, 32, 30)], "must be a multiple of 8", "[1,2,32,32]"),
    "own check": (checked, [(1, 5, 128)], "axis 2 of input 0 (x) is 128", "[1,5,80]"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named_with_its_fix(name):
    model, shapes, cause, fix = MISTAKES[name]
    finding = diagnosis(model.eval() if isinstance(model, nn.Module) else model, *shapes)
    assert cause in finding.why
    assert fix in finding.next.splitlines()[0]


def test_a_mistake_in_the_second_example():
    finding = diagnosis(checked, (1, 5, 80), inputs2=torch.randn(1, 9, 81))
    assert finding.next == "in inputshape2, give input 0 (x) the shape [1,9,80]"


def test_a_fault_of_the_model_is_not_laid_on_the_inputs():
    (finding,) = patcher.check(lambda x: x.no_such_method(), torch.randn(3))
    assert finding.code == "model-failed"


def test_large_inputs_are_refused_without_a_real_run():
    seen = []

    def model(x):
        seen.append(type(x))
        return checked(x)

    diagnosis(model, (1, 20_000, 81))
    assert torch.Tensor not in seen


class Denoiser(nn.Module):
    """F5-TTS's transformer as it is shipped: the noise, and the condition joined to the text."""

    def __init__(self):
        super().__init__()
        self.transformer = models.f5_dit(dim=64, text_dim=512, depth=1)

    def forward(self, noise, condition):
        return self.transformer.input_embed(noise, *condition.split([100, 512], -1))


@pytest.mark.parametrize("is_traced", [False, True])
def test_f5_tts_with_a_thousand_mel_bins(is_traced, cli):
    model = Denoiser().eval()
    torch.jit.trace(model, (torch.randn(1, 50, 100), torch.randn(1, 50, 612))).save("dit.pt")
    name = "dit.pt" if is_traced else f"{__name__}:Denoiser"
    text = cli("convert", name, "inputshape=[1,1226,1000],[1,1226,612]", status=1).stdout
    assert "dit.py:" in text
    assert "error[input-shape] proj takes 712 features and was given 1612" in text
    assert "input_embed.proj (Linear)" in text
    assert "1612 = 1000 + 612, where 1000 is axis 2 of input 0" in text
    assert "(noise) the shape [1,1226,100]" in text
    assert (
        "inputshape=[1,50,100],[1,50,612]"
        in cli("shapes", name, "inputshape=[1,50,?],[1,50,612]").stdout
    )


def test_the_whole_f5_tts_dit():
    frames, rest = (1, 1226), (IDS, torch.rand(1))
    finding = diagnosis(models.f5_dit(text_dim=512).eval(), (*frames, 1000), (*frames, 100), *rest)
    assert "1612 = 1000 + 612" in finding.why
    assert finding.next.splitlines()[0] == "give input 0 (x) the shape [1,1226,100]"


class Joined(nn.Linear):
    def forward(self, a, b):
        return super().forward(torch.cat([a, b], 1))


def test_traced_shapes_decide_between_fixes(cli):
    torch.jit.trace(Joined(16, 2), (torch.ones(1, 5), torch.ones(1, 11))).save("net.pt")
    lines = cli("check", "net.pt", "inputshape=[1,8],[1,11]", status=1).stdout.splitlines()
    assert "input 0 (a) the shape [1,5]" in lines[-3]
    assert "or give input 1 (b) the shape [1,8]" in lines[-2]


def rules_of(model, *inputs):
    subject = Subject(model, inputs)
    return list(axis_rules(Probe(subject), types_of(subject.examples[0])).values())


def test_the_rule_of_each_axis():
    places = nn.Embedding(40, 3).requires_grad_(False)

    def model(x, mask, image):
        return (x + places(torch.arange(x.shape[1]))) * mask[..., None].view(1, -1, 1), u_net(image)

    rules = rules_of(model, torch.ones(1, 9, 3), torch.ones(9), torch.ones(1, 1, 16, 24))
    assert rules[1:4] == [
        AxisRule("tied", 1, 40, [(1, 0)]),
        AxisRule("fixed"),
        AxisRule("tied", 1, 40, [(0, 1)]),
    ]
    assert rules[5:] == [AxisRule("free"), AxisRule("free", 8), AxisRule("free", 8)]


def test_sizes_that_must_add_up_are_tied():
    linear = nn.Linear(16, 2).requires_grad_(False)
    rules = rules_of(lambda a, b: linear(torch.cat([a, b])), torch.ones(5), torch.ones(11))
    assert [rule.tied_to for rule in rules] == [[(1, 0)], [(0, 0)]]


def is_fixed(probe, inputs, index, dim):
    """Fails however it changes, alone or with the sizes that equal it."""
    size = inputs[index].shape[dim]
    for new in (2 * size, size + 1, size - 1) if size > 1 else ():
        for together in (False, True):
            shapes = [
                [
                    new if n == size and (together or (i, d) == (index, dim)) else n
                    for d, n in enumerate(x.shape)
                ]
                for i, x in enumerate(inputs)
            ]
            tensors = [x.new_ones(shape) for x, shape in zip(inputs, shapes, strict=True)]
            if probe(tensors):
                return False
    return size > 1


@pytest.mark.sweep
def test_one_corrupted_size_in_each_suite_model():
    rng, outcomes = random.Random(0), {}
    for case in (case for case in models.CASES if not case.inputs2):
        model, inputs = case.model().eval(), list(case.inputs())
        subject = Subject(model, tuple(inputs))

        def runs(tensors, subject=subject):
            try:
                subject(tensors)
            except Exception:
                return False
            return True

        assert diagnose(subject, subject.examples[0], may_run=False) is None, case.name
        axes = [(i, d) for i, x in enumerate(inputs) for d in range(x.ndim)]
        if not (fixed := [axis for axis in axes if is_fixed(runs, inputs, *axis)]):
            continue
        index, dim = rng.choice(fixed)
        size = inputs[index].shape[dim]
        shape = list(inputs[index].shape)
        shape[dim] = rng.choice([size * 10, size * 2, size + 1, size - 1])
        inputs[index] = inputs[index].new_ones(shape)
        wrong = Subject(model, tuple(inputs))
        finding = diagnose(wrong, wrong.examples[0])
        outcomes[case.name] = bool(finding and f"axis {dim} of input {index}" in finding.why)
    print(
        f"{sum(outcomes.values())} of {len(outcomes)}; missed:",
        [n for n in outcomes if not outcomes[n]],
    )
    assert len(outcomes) > 20
    assert sum(outcomes.values()) >= 0.9 * len(outcomes)


def test_a_zero_in_the_models_error_is_no_size_to_suggest():
    failure = SimpleNamespace(finding=SimpleNamespace(why="index 0 has 3, not 5"), operands=[])
    guesses = mentioned_sizes(types_of([torch.ones(3)]), failure, {(0, 0)})
    assert {guess.types[0].shape for guess in guesses} == {(3,), (5,)}
