"""What the recorder of pipelines hands to the host, and what it takes for granted."""

import math

import pytest
import torch
import torch.nn.functional as F
from planning import planned
from torch import nn, randn
from torchvision.ops import batched_nms, nms

import patcher

net = nn.Linear(8, 8)


def boxes_of(x):
    return torch.cat([x[:, :2], x[:, :2] + x[:, 2:4].abs() + 1], 1)


def written(x):
    y = x.clone()
    y[x[:, 0] > 0] = net(x[x[:, 0] > 0])
    return y


SELECTIONS = {
    "mask": lambda x: net(x[x[:, 0] > 0]).tanh(),
    "masked_select": lambda x: x.masked_select(x > 0.5) * 2,
    "where": lambda x: x[torch.where(x > 0.5)].exp(),
    "nonzero": lambda x: (x > 0.5).nonzero() * 2,
    "written": written,
    "never selected": lambda x: x.index_put([x > 99], x[x > 99] * 2) + 1,
    "repeat": lambda x: net(x.repeat_interleave((x[:, 0].abs() * 3).long(), 0)).flip(0),
    "runs": lambda x: x.argmax(-1).unique_consecutive(return_counts=True),
    "unique": lambda x: x.argmax(-1).unique(return_inverse=True),
    "bincount": lambda x: (x[:, 0].abs() * 3).long().bincount(x[:, 1]) + 1,
    "best": lambda x: (kept := x[x > 0])[kept.argsort(descending=True)[:20]] * 2,
    "topk": lambda x: x[x > 0].topk(3).values * 2,
    "nms": lambda x: x[nms(boxes_of(x), x[:, 4], 0.2)] * 2,
    "batched_nms": lambda x: batched_nms(boxes_of(x), x[:, 4], (x[:, 5] > 0).long(), 0.2),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_a_size_that_follows_values_is_exact(name):
    result = planned(SELECTIONS[name], (randn(12, 8),), (randn(20, 8),))
    for rows in (7, 300):
        result.assert_matches(randn(rows, 8))


def test_a_branch_on_values_has_a_path_for_each_side():
    def either(x):
        return net(x) if x.mean() > 0 else net(-x) * 2

    result = planned(either, (randn(2, 8) + 1,), (randn(2, 8) - 1,))
    assert (result.paths, result.weights) == (["net", "net"], {"net": 64})
    for offset in (-2, 2):
        result.assert_matches(randn(2, 8) + offset)


def test_a_float_takes_any_value_on_either_side_of_its_branch():
    def guided(x, scale):
        return net(x) + (scale - 1) * (net(x) - net(x * 0.5)) if scale > 1 else net(x)

    result = planned(guided, (randn(2, 8), 3.0), (randn(2, 8), 5))
    for scale in (-1, 1.0, 1.001, 40):
        result.assert_matches(randn(2, 8), scale)


@pytest.mark.parametrize("read", [math.exp, lambda x: x if isinstance(x, float) else 0.0])
def test_a_float_that_python_reads_takes_only_the_values_shown(read):
    result = planned(lambda x, rate: net(x) * read(rate), (randn(8), 0.5), (randn(8), 0.25))
    result.assert_matches(randn(8), 0.25)
    with pytest.raises(patcher.UsageError, match=r"rate must be 0\.25 or 0\.5"):
        result(randn(8), 0.3)
    assert "rate steers Python" in result.plan.report.findings[0].message


def test_a_text_is_free_only_if_a_tokenizer_alone_reads_it():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    table = nn.Embedding(len(tokenizer), 4)

    def embed(text):
        return table(tokenizer(text, return_tensors="pt").input_ids).mean(1)

    result = planned(embed, ("a cat",), ("two small dogs",))
    result.assert_matches("Ein Text, den der Export nie sah")
    spelt_out = table(torch.tensor([tokenizer("[ SEP ]").input_ids])).mean(1)
    torch.testing.assert_close(result("[SEP]"), spelt_out)
    result = planned(
        lambda text, x: embed(text) * x * (2 if "!" in text else 1), ("a cat", randn(4))
    )
    with pytest.raises(patcher.UsageError, match="text must be 'a cat'"):
        result("a cat!", randn(4))


def test_every_combination_of_choices_has_a_path():
    def run(x, times, mode="tanh", flip=False):
        for _ in range(times):
            x = getattr(torch, mode)(net(x))
        return -x if flip else x

    result = planned(
        run, (randn(8), 1, "tanh"), (randn(8), 4, "relu"), choices={"flip": [False, True]}
    )
    assert (len(result.paths), result.weights) == (8, {"net": 64})
    result.assert_matches(randn(8), 1, "relu", True)
    result.assert_matches(randn(8), 4)


def test_an_integer_that_python_reads_can_be_a_length_or_an_offset():
    table = randn(500, 8)

    def run(x, offset, lengths):
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        return net(x + table[offset : offset + 4]), F.pad(mask.float(), (0, 1))

    def inputs(offset, *lengths):
        return randn(4, 8), torch.tensor(offset), torch.tensor(lengths)

    result = planned(run, inputs(7, 3, 5), inputs(20, 9, 4))
    result.assert_matches(*inputs(0, 2, 30))
    result.assert_matches(*inputs(496, 6, 2))


def test_a_float_that_python_reads_off_a_tensor_is_refused():
    with pytest.raises(patcher.ExportError, match="frozen-value") as caught:
        planned(lambda x: net(x) * math.exp(x.max().item()), (randn(8),))
    assert "math.exp" in caught.value.findings[0].origin.source


def test_an_array_can_be_returned_and_not_worked_on():
    planned(lambda x: net(x).detach().numpy(), (randn(8),))
    with pytest.raises(patcher.ExportError, match="goes on in NumPy"):
        planned(lambda x: torch.from_numpy(net(x).detach().numpy() * 2), (randn(8),))


class Scheduler:
    def __init__(self):
        self.last, self.calls = torch.zeros(8), 0


def test_state_from_call_to_call_is_refused_and_the_objects_are_left_as_they_were():
    scheduler, drop = Scheduler(), nn.Dropout()
    before = scheduler.last

    def remembers(x):
        scheduler.last = drop(net(x)) + scheduler.last
        return scheduler.last

    def counts(x):
        scheduler.calls += 1
        return net(x) * (scheduler.calls > 1000)

    for function in (remembers, counts):
        with pytest.raises(patcher.ExportError, match=r"error\[state\]"):
            planned(function, (randn(8),))
    assert (scheduler.last is before, scheduler.calls, drop.training) == (True, 0, True)


def test_noise_that_the_pipeline_seeds_itself_is_a_constant():
    def run(x):
        return net(x) + randn(8, generator=torch.Generator().manual_seed(3))

    planned(run, (randn(8),)).assert_matches(randn(8))


@pytest.mark.parametrize(
    ("function", "inputs", "options", "words"),
    [
        (net, (randn(8),), {"choices": {"stpes": [1]}}, "no argument 'stpes'"),
        (net, (randn(8),), {"choices": {"input": [1]}}, "is a tensor"),
        (net, (randn(8),), {"choices": {"n": 3}}, "lists of plain values"),
        (net, (randn(8).numpy(),), {}, "not NumPy's"),
        (net, None, {}, "needs example inputs"),
        ({"a": net}, (randn(8),), {}, "must be a dict too"),
        (lambda a, b: a, (0, 0), {"choices": {"a": range(9), "b": range(9)}}, "81 combinations"),
        (net, (randn(8),), {"max_count": 3}, "does not take `max_count`"),
    ],
)
def test_bad_arguments_are_named(function, inputs, options, words):
    with pytest.raises(patcher.UsageError, match=words):
        planned(function, inputs, **options)
