"""int8 and int4 files, judged here against PyTorch on inputs that the export never saw."""

import json
from itertools import zip_longest
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from arm_runs import EMULATOR_CACHE, is_right, needs_arm, on_arm
from generators import llama, save_with_tokenizer
from PIL import Image
from torch import nn

import patcher
from patcher.net.layers import read_layers
from patcher.precision.quantize import rounding
from patcher.precision.quantize.activations import Activations
from patcher.precision.quantize.quality import Kind, Quality


def decibels(expected, actual):
    expected = expected.detach().numpy()
    return 10 * np.log10(np.square(expected).sum() / np.square(actual - expected).sum())


def output_of(stem, *inputs):
    return next(iter(patcher.load(stem)(*inputs).values()))


def layers_of(stem, *kinds):
    return [x for x in read_layers(Path(f"{stem}.ncnn.param")) if x.kind in kinds]


def convolutions():
    torch.manual_seed(0)
    first, depthwise = nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, 3, padding=1, groups=32)
    uneven = torch.logspace(-1, 1, 32)  # which one range for all channels would not survive
    first.weight.data *= uneven[:, None, None, None]
    first.bias.data *= uneven
    depthwise.weight.data /= uneven[:, None, None, None]
    layers = first, nn.ReLU(), depthwise, nn.ReLU(), nn.Conv2d(32, 64, 3, 2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(576, 10), nn.Sigmoid()), torch.rand(1, 3, 10, 10)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5000, 64)
        self.table.weight.data *= torch.logspace(-2, 1, 5000)[:, None]
        self.norm = nn.LayerNorm(64)
        self.norm.weight.data[3] = 12  # an outlier
        self.block = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)

    def forward(self, ids):
        return {"last_hidden_state": self.block(self.norm(self.table(ids)))}


@pytest.fixture(scope="module")
def convolutional(tmp_path_factory):
    (model, x), stem = convolutions(), tmp_path_factory.mktemp("int8") / "m"
    batches = (torch.rand(8, 3, 10, 10).numpy() for _ in range(5))
    patcher.export(model.eval(), f"{stem}.pt", x, quantize="int8", calibration=batches)
    return model, stem


@pytest.fixture(scope="module", params=["int8", "int4"])
def encoder(request, tmp_path_factory):
    torch.manual_seed(0)
    model, stem = Encoder().eval(), tmp_path_factory.mktemp(request.param) / "m"
    short, long, *texts = (torch.randint(5000, (1, 20 + n)) for n in range(26))
    report = patcher.export(
        model, f"{stem}.pt", short, long, quantize=request.param, calibration=texts
    ).report
    return model, stem, report


def test_convolutions(convolutional):
    (model, stem), x = convolutional, torch.rand(1, 3, 10, 10)
    assert decibels(model(x).logit(), torch.from_numpy(output_of(stem, x)).logit().numpy()) > 28
    terms = [layer.setting(8) for layer in layers_of(stem, "Convolution", "ConvolutionDepthWise")]
    assert terms == [102, 101, 2]  # the first two hand int8 on
    weights = sum(p.numel() for p in model.parameters())
    assert stem.with_suffix(".ncnn.bin").stat().st_size < 1.15 * weights
    assert patcher.load(stem).manifest.verification["quantization"]["samples"] == 10


def test_tables_and_attention_at_any_length(encoder):
    (model, stem, report), ids = encoder, torch.randint(5000, (1, 57))
    assert decibels(model(ids)["last_hidden_state"], output_of(stem, ids)) > 22
    terms = {layer.setting(18) for layer in layers_of(stem, "Gemm")}
    assert (400 in terms) == (report.quantization.kind == "int4")
    assert 0 not in terms
    assert report.quantization.layers == 5
    assert report.quantization.bytes < 0.54 * report.quantization.float_bytes


@needs_arm
def test_convolutions_on_arm(convolutional):
    (model, stem), x = convolutional, torch.rand(1, 3, 10, 10)
    assert (
        decibels(model(x).logit(), torch.from_numpy(on_arm(stem, x)[0].copy()).logit().numpy()) > 28
    )


@needs_arm
def test_tables_and_attention_on_arm(encoder):
    (model, stem, _), ids = encoder, torch.randint(5000, (1, 9))
    assert decibels(model(ids)["last_hidden_state"], on_arm(stem, ids)[0]) > 22


def test_a_layer_that_int8_would_spoil_stays_in_float_or_the_export_fails(tmp_path, refused):
    fragile, sturdy = nn.Conv2d(16, 8, 1, bias=False), nn.Conv2d(8, 64, 3)
    fragile.weight.data[:, 0] = 0
    draws = [
        torch.randn(1, 16, 5, 5) * torch.tensor([500.0] + [1] * 15)[:, None, None]
        for _ in range(13)
    ]
    model, options = (
        nn.Sequential(fragile, nn.Tanh(), sturdy),
        dict(quantize="int8", calibration=draws[1:]),
    )
    report = patcher.export(model, tmp_path / "m.pt", draws[0], fp16=False, **options).report
    assert [layer.setting(8) for layer in layers_of(tmp_path / "m", "Convolution")] == [0, 2]
    assert len(report.quantization.left_in_float) == 1
    assert decibels(model(draws[0]), output_of(tmp_path / "m", draws[0])) > 30

    (finding,) = refused(fragile, draws[0], **options)
    assert "signal to noise" in finding.message
    accepted = float(finding.next.split()[1])
    patcher.export(fragile, tmp_path / "m.pt", draws[0], fp16=False, max_loss=accepted, **options)


def test_a_folder_of_images(cli):
    words = "convert", f"{__name__}:convolutions", "--quantize", "int8"
    assert "need calibration" in cli(*words, status=1).stdout
    Path("photos").mkdir()
    words += "--calibration", "photos"
    assert "photos is empty" in cli(*words, status=2).stderr
    for number, mode in enumerate(["RGB", "RGBA", "L", "P"] * 3):
        pixels = np.random.default_rng(number).integers(256, size=(10 + number, 12, 3), dtype="u1")
        Image.fromarray(pixels).convert(mode).save(f"photos/{number}.PNG")
    Path("photos/broken.jpg").write_text("no picture")
    Path("photos/.DS_Store").touch()
    assert "--mean" in cli(*words, status=2).stderr
    done = json.loads(cli(*words, "--mean", "0", "--report", "page.html", "--json").stdout)
    assert [f["message"].split()[0] for f in done["findings"]] == ["photos/broken.jpg"]
    assert done["quantization"]["samples"] == 3
    assert "Share of the noise" in Path("page.html").read_text()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (dict(quantize="int3"), "int8"),
        (dict(calibration=[]), "without `quantize`"),
        (dict(quantize="int8", calibration="nowhere.npz"), "No such file"),
        (dict(quantize="int8", std="0"), "above 0"),
        (
            dict(quantize="int8", calibration=[torch.ones(1, 9)] * 4),
            r"sample 1: .* must be \[1, 8\]",
        ),
    ],
)
def test_bad_options(options, complaint, tmp_path):
    with pytest.raises(patcher.UsageError, match=complaint):
        patcher.export(nn.Linear(8, 8), tmp_path / "m.pt", torch.randn(1, 8), **options)


def test_state_is_carried_through_the_samples_of_an_npz(tmp_path):
    cell = nn.Linear(32, 16)

    def model(x, h):
        h = cell(torch.cat([x, h], -1)).tanh()
        return {"y": h * 2, "h_next": h}

    np.savez(tmp_path / "run.npz", x=np.random.default_rng(0).normal(size=(24, 16)))
    x, h = torch.randn(1, 16), torch.randn(1, 16)
    options = dict(state={"h": "h_next"}, quantize="int8", calibration=tmp_path / "run.npz")
    assert patcher.export(model, tmp_path / "m.pt", (x, h), **options).report.quantization.layers
    loaded, h = patcher.load(tmp_path / "m"), h * 0
    for x in torch.randn(5, 1, 16):
        y, h = model(x, h).values()
        assert decibels(y, loaded(x)["y"]) > 30


@pytest.mark.sweep
@needs_arm
def test_a_generator_with_a_tied_table(tmp_path, monkeypatch):
    monkeypatch.setenv("PNNX_PATCHER_CACHE", EMULATOR_CACHE)
    model, _ = save_with_tokenizer(llama(), tmp_path / "source")
    words = " ".join(f"w{n}" for n in np.random.default_rng(0).integers(5, 96, 900))
    (tmp_path / "text.txt").write_text(words, "utf-8-sig")
    options = dict(quantize="int8", calibration=tmp_path / "text.txt", target="ncnn-arm")
    patcher.export(model, tmp_path / "m.pt", task="generate", **options)
    assert (tmp_path / "m.ncnn.bin").stat().st_size < 1.25 * model.num_parameters()
    ids = torch.randint(5, 96, (1, 30))
    logits = patcher.load(tmp_path / "m").logits_along(ids[:, :1].numpy(), ids[:, 1:].numpy())
    pair = torch.from_numpy(logits), model(ids).logits[0]
    assert (
        F.kl_div(*(x.log_softmax(-1) for x in pair), log_target=True, reduction="batchmean") < 0.01
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_trained", [False, True])
def test_a_quantised_model_keeps_its_scales(is_trained, tmp_path):
    from torch.ao import quantization as q

    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3), nn.Flatten()
    model = nn.Sequential(q.QuantStub(), *layers, nn.Linear(32, 10), q.DeQuantStub()).eval()
    model = q.fuse_modules(model, [["1", "2"]]).train(is_trained)
    model.qconfig = q.get_default_qat_qconfig() if is_trained else q.get_default_qconfig()
    (q.prepare_qat if is_trained else q.prepare)(model, inplace=True)(torch.randn(16, 3, 10, 10))
    model = model.eval().apply(q.disable_observer) if is_trained else q.convert(model)
    example, *others = torch.randn(9, 1, 3, 10, 10)
    patcher.export(model, tmp_path / "m.pt", example, fp16=False)
    same = [np.isclose(output_of(tmp_path / "m", x), model(x).detach(), atol=1e-5) for x in others]
    assert np.mean(same) > 0.9
    assert [bool(x.setting(8)) for x in layers_of(tmp_path / "m", "Convolution")] == [
        is_trained
    ] * 2


def test_smoothing_and_gptq_each_beat_plain_rounding():
    random = np.random.default_rng(0)
    matrix, mixing = random.normal(size=(2, 64, 64)).astype("f")
    rows = random.normal(size=(500, 64)).astype("f") * np.geomspace(1, 0.01, 64, dtype="f") @ mixing

    def error(products):
        whole, scales = rounding.in_four_bits(matrix, 32, products)
        return np.square(rows @ (whole / scales.repeat(32, 1) - matrix).T).sum()

    assert error(rows.T @ rows) < 0.4 * error(None)
    even, uneven = Activations(), Activations()
    for part in np.split(random.normal(size=(160, 64)).astype("f"), 8):
        even.add(part)
        uneven.add(part * np.where(np.arange(64) == 5, 80, 1).astype("f"))
    assert rounding.smoothing(matrix, even, 64) is None
    assert rounding.smoothing(matrix, uneven, 64).argmin() == 5


def test_large_channels_hide_no_small_ones():
    boxes_and_scores = np.concatenate([np.full((1, 4, 50), 300.0), np.full((1, 8, 50), 0.5)], 1)
    quality = Quality(1)
    quality.add("output", Kind.SIGNAL, boxes_and_scores, boxes_and_scores + 0.25)
    assert [figure.is_met for figure in quality.figures()] == [False]


@pytest.mark.parametrize(("channels", "may_use_winograd"), [(16, True), (32, False)])
def test_winograd_is_allowed_only_where_no_input_overflows_it(channels, may_use_winograd, tmp_path):
    model, x = nn.Conv2d(channels, 16, 3).eval(), torch.randn(1, channels, 8, 8).sign()
    model.weight.data.fill_(0.1)
    samples = [torch.randn_like(x).sign() for _ in range(4)]
    patcher.export(model, tmp_path / "m.pt", x, quantize="int8", calibration=samples)
    (layer,) = layers_of(tmp_path / "m", "Convolution")
    assert layer.setting(8) and (layer.setting(31) & 64 == 0) == may_use_winograd
    assert decibels(model(x.abs()), output_of(tmp_path / "m", x.abs())) > 30


def test_padding_does_not_count_as_agreement(tmp_path):
    linear = nn.Linear(64, 64)

    def places(x):
        return (linear(x).flatten() > 1.45).nonzero()[:, 0]

    example, *samples = torch.randn(41, 32, 64)
    options = {"quantize": "int8", "calibration": samples, "max_loss": 20}
    report = patcher.export(places, tmp_path / "m.pt", example, **options).report
    loaded, agreed = patcher.load(tmp_path / "m"), []
    for x in samples[3::4]:
        agreed += [a == b for a, b in zip_longest(loaded(x)["output"], places(x).tolist())]
    assert report.quantization.figures[0].value == pytest.approx(np.mean(agreed), abs=0.05)
    assert np.mean(agreed) < 0.99


def test_samples_that_are_not_scaled_as_the_example_are_refused(tmp_path):
    samples = list(torch.randint(256, (8, 1, 16), dtype=torch.uint8))
    with pytest.raises(patcher.UsageError, match=r"uint8 values up to \d+, and the example"):
        options = {"quantize": "int8", "calibration": samples}
        patcher.export(nn.Linear(16, 8), tmp_path / "m.pt", torch.rand(1, 16), **options)


def test_a_file_that_the_samples_lack_is_named(tmp_path):
    samples = (np.load(tmp_path / name) for name in ["gone.npy"])
    with pytest.raises(patcher.UsageError, match=r"gone\.npy: No such file"):
        options = {"quantize": "int8", "calibration": samples}
        patcher.export(nn.Linear(16, 8), tmp_path / "m.pt", torch.rand(1, 16), **options)


@needs_arm
def test_a_form_whose_scaled_values_would_overflow_fp16_stays_in_fp32(tmp_path):
    model, x = torch.nn.Linear(64, 16, bias=False), 100 * torch.rand(4, 64)
    model.weight.data.uniform_(1, 2)
    model.weight.data[0, 0] = 60  # so the other rows are scaled up thirty times
    patcher.export(model, tmp_path / "m.pt", x, quantize="int8", max_loss=10)
    assert is_right(on_arm(tmp_path / "m", x), [model(x)])
