"""Every kind of model gives the same graph, with each call's module and line."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.jit._freeze import freeze
from torch.jit._script import script

import patcher
from patcher.api.loading import load_model_file
from patcher.graph.inference import infer
from patcher.graph.sizes import Sizes
from patcher.torch_private import stock_trace, storage_key


class Inner(nn.Module):
    def __init__(self, converts):
        super().__init__()
        self.conv, self.converts = nn.Conv1d(3, 4, 3), converts

    def forward(self, x):
        y = self.conv(x)
        y = torch.where(y > 0, y, y.var(-1, keepdim=True))
        if self.converts:
            return y
        y = torch.igamma(y.abs(), y.exp())
        return torch.linalg.qr(y)[1]


class Outer(nn.Module):
    def __init__(self, converts=True):
        super().__init__()
        self.blocks = nn.Sequential(nn.ReLU(), Inner(converts))

    def forward(self, x):
        return self.blocks(x) + 1


def from_file(save, suffix):
    def make(model, x, folder):
        save(model, x, folder / f"saved{suffix}")
        return load_model_file(folder / f"saved{suffix}").model

    return make


def exported(model, x):
    return torch.export.export(model, (x,))


KINDS = {
    "module": lambda model, x, folder: model,
    "trace": from_file(lambda m, x, path: stock_trace(m, x).save(path), ".pt"),
    "script": from_file(lambda m, x, path: script(m).save(path), ".pt"),
    "pt2": from_file(lambda m, x, path: torch.export.save(exported(m, x), path), ".pt2"),
}
OTHER_FORMS = {
    "frozen": lambda model, x, folder: freeze(stock_trace(model, x)),
    "decomposed": lambda model, x, folder: exported(model, x).run_decompositions(),
}


@pytest.mark.parametrize("kind", [*KINDS, *OTHER_FORMS])
def test_each_kind_converts(kind, tmp_path):
    model, x, fresh = Outer().eval(), torch.randn(1, 3, 9), torch.randn(1, 3, 9)
    given = (KINDS | OTHER_FORMS)[kind](model, x, tmp_path)
    patcher.export(given, tmp_path / "m.pt", x, fp16=False)
    (actual,) = patcher.load(tmp_path / "m")(fresh).values()
    torch.testing.assert_close(torch.from_numpy(actual), model(fresh), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_one_run_names_every_bad_operator_with_its_module_and_line(kind, tmp_path):
    x = torch.randn(1, 3, 9)
    findings = patcher.check(KINDS[kind](Outer(converts=False).eval(), x, tmp_path), x)
    assert [f.message.split()[0] for f in findings] == ["aten.igamma", "aten.linalg_qr"]
    assert [f.origin.place for f in findings] == ["blocks.1 (Inner)"] * 2
    assert "torch.igamma(" in findings[0].origin.source
    assert "linalg.qr(" in findings[1].origin.source


def test_a_refusal_names_the_operator_and_the_line(tmp_path):
    def model(x):
        return x.unique(dim=0)

    with pytest.raises(patcher.PatcherError) as caught:
        patcher.export(model, tmp_path / "m.pt", torch.randn(5))
    line = model.__code__.co_firstlineno + 1
    assert f"test_capture.py:{line}: error[unsupported-op] aten.unique_dim" in str(caught.value)


def test_an_operator_that_no_output_needs_is_no_obstacle(converts):
    assert converts(lambda x: (x.unique(), x.relu())[1], torch.randn(1, 5)).layers == [
        "Input",
        "ReLU",
    ]


def test_an_object_that_hides_tensors_is_refused(refused, converts):
    (finding,) = refused(lambda x: (x + 1, SimpleNamespace(kept=[x * 2])), torch.randn(3))
    assert (finding.code, "SimpleNamespace" in finding.message) == ("output-dropped", True)
    assert converts(lambda x: (x + 1, SimpleNamespace(name="a")), torch.randn(3)).result.report.ok


def test_writes_through_views(converts):
    def model(x):
        y = torch.zeros(2, 4, 6)
        rows, corner = y[1], y.view(2, 24)[:, ::5]
        rows[:, 1:4] = x
        corner += x.sum()
        y.diagonal(0, 1, 2).mul_(-2)
        torch.add(x, 1, out=y[0, :, 3:])
        return y, rows, corner

    converts(model, torch.randn(4, 3)).assert_matches(torch.randn(4, 3))


class RoundThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.floor()


@torch.library.custom_op("test_capture::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


def test_functions_custom_operators_and_scripted_parts(converts):
    scripted = script(Inner(True).eval())
    converts(lambda x: RoundThrough.apply(x) + scripted(twice(x)).sum(), torch.randn(1, 3, 9))


def test_a_trace_in_training_mode_is_a_finding(refused):
    traced = stock_trace(nn.Dropout(), torch.randn(9), check_trace=False)
    assert "training mode" in refused(traced, torch.randn(9))[0].why


def test_remembered_layouts_are_those_that_fake_tensors_give():
    sizes, aten = Sizes(), torch.ops.aten
    calls = [
        (aten.transpose.int, (0, 1)),
        (aten.slice.Tensor, (1, 1, 3)),
        (aten.reshape.default, ([-1],)),
        (aten.contiguous.default, ()),
        (aten.mul.Tensor, (1,)),
        (aten.mul.Tensor, (1.0,)),
    ]
    for _ in range(2):  # inferred, then remembered
        real = torch.ones(4, 6, dtype=torch.int32)
        fake = sizes.as_fake(real)
        for x, faked in ((real, fake), (real.T, infer(sizes, aten.t.default, (fake,), {}))):
            for op, rest in calls:
                want, got = op(x, *rest), infer(sizes, op, (faked, *rest), {})
                assert (got.dtype, got.shape, got.stride()) == (
                    want.dtype,
                    want.shape,
                    want.stride(),
                )
                assert got.storage_offset() == want.storage_offset()
                assert (storage_key(got) == storage_key(fake)) == (
                    storage_key(want) == storage_key(real)
                )
