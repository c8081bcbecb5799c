"""What the files assume of values is checked when they run, and nothing else is."""

import judge
import numpy as np
import pytest
import torch

import patcher

TABLE = torch.linspace(0, 1, 64)
SIGNED, IDS = torch.linspace(-2, 2, 12), torch.arange(100, 112)

# The model, its example, and an input that breaks what the example led capture to assume.
ASSUMING = {
    "all zero": (lambda x: x + 1 if x.abs().sum() == 0 else x / x.abs().sum(), SIGNED, SIGNED * 0),
    "special token": (lambda i: i * (2.0 if (i == 7).any() else 1.0), IDS, IDS - 100),
    "item": (lambda x: x * x.isfinite().sum().item(), SIGNED, SIGNED / SIGNED[0] / 0),
    "far clamp": (lambda x: x.clamp(max=900) if x.max() > 9 else x, SIGNED, SIGNED * 1000),
    "large integer": (lambda i: i * 40_503 % 251, IDS, IDS * 9),
    "cast and divided": (lambda x: x.long() % 7, SIGNED * 50, SIGNED * 1e9),
    "take": (lambda i: TABLE.take(i // 2), IDS, IDS + 20),
    "fill": (lambda i: TABLE.index_fill(0, i // 3, 5.0), IDS, IDS * 2),
    "index from floats": (lambda x: TABLE[(x.abs() * 2).long()], SIGNED, SIGNED * 99),
}


def test_each_input_that_breaks_an_assumption_is_refused_by_its_line(converts):
    models, examples, breaking = zip(*ASSUMING.values(), strict=True)
    converted = converts(lambda *xs: [f(x) for f, x in zip(models, xs, strict=True)], *examples)
    loaded, count = converted.loaded, len(models)
    advice = {f.origin.source.split('"')[1]: f.next for f in converted.result.report.findings}
    assert not np.any(judge.run_ncnn(converted.stem, examples, 2 * count)[count:])
    for place, name in enumerate(ASSUMING):
        inputs = *examples[:place], breaking[place], *examples[place + 1 :]
        with pytest.raises(patcher.UsageError, match=rf'test_guards.py:\d+: "{name}"'):
            loaded(*inputs)
        flags = judge.run_ncnn(converted.stem, inputs, 2 * count)[count:]
        assert f"check that out{count + np.argmax(flags)} is 0" in advice[name]


def test_a_branch_that_ordinary_inputs_take_both_ways_cannot_be_guarded():
    def model(x):
        return x.clamp(max=900) if x[0] > 0 else x

    (finding,) = patcher.check(model, SIGNED.roll(3))
    assert (finding.code, finding.severity) == ("frozen-value", "error")


def test_a_shortcut_that_changes_no_result_gets_no_guard():
    def model(x, mask):
        x = x.relu() if x.min() < 0 else x
        return x if mask.all() else x * mask

    findings = patcher.check(model, (SIGNED, torch.arange(12) < 9))
    assert [(finding.severity, finding.next) for finding in findings] == [("warning", "")] * 2


@pytest.mark.parametrize("family", ["Bert", "Llama"])
def test_the_mask_builders_of_transformers_need_no_guard(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=30, num_hidden_layers=1, use_cache=False, **sizes
    )
    model = getattr(transformers, f"{family}Model")(config).eval()
    inputs = {"input_ids": torch.randint(30, (1, 7)), "attention_mask": torch.ones(1, 7).long()}
    findings = patcher.check(model, inputs)
    assert not [f for f in findings if f.is_error or "the runtime refuses" in f.next]


def test_a_guard_that_ncnn_cannot_compute_is_an_error(refused):
    def model(x):
        return x if torch.linalg.eigvalsh(x.diag()).max() > 99 else x * 2

    (finding,) = refused(model, SIGNED)
    assert (finding.code, "eigvalsh" in finding.origin.source) == ("unsupported-op", True)


def test_a_size_that_no_guard_could_check_is_an_error(refused):
    (finding,) = refused(lambda x: x * len(x.unique(dim=0)), SIGNED)
    assert "size of its result follows the values" in finding.why


def scaled_if_pixels(x):
    return x / 255 if x.max() > 200 else x * 2


@pytest.mark.filterwarnings("ignore:.*frozen-value")
def test_a_saved_trace_and_a_patched_model_check_their_assumption(tmp_path):
    x, pixels = torch.rand(1, 8), torch.full((1, 8), 250.0)
    patcher.trace(scaled_if_pixels, x).save(tmp_path / "m.pt")
    for model in torch.jit.load(tmp_path / "m.pt"), patcher.patch(scaled_if_pixels, x):
        assert torch.equal(model(x + 1), (x + 1) * 2)
        with pytest.raises((torch.jit.Error, patcher.UsageError), match="a branch stays False"):
            model(pixels)


class Kept(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        self.total = self.total * 0.5 + x
        return scaled_if_pixels(x) + self.total + torch.randn(8), x[x > 0]


def test_verify_takes_our_own_files_with_a_guard_state_noise_and_a_count(cli):
    cli("convert", f"{__name__}:Kept", "inputshape=[8]")
    roles = {blob.role for blob in patcher.load("Kept").manifest.outputs}
    assert roles == {None, "guard", "state", "count"}
    done = cli("verify", f"{__name__}:Kept", "inputshape=[8]", "--ncnn", "Kept.ncnn.param")
    assert "and a run of" in done.stdout
