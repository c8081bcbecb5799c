"""Whole pipelines through real pnnx and ncnn."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from arm_runs import EMULATOR_CACHE, needs_arm
from torch import nn, randn

import patcher
from patcher.capture.pipelines.drawing import Seeded
from patcher.runtime.engine import NcnnEngine

EXAMPLES = Path(__file__).parents[2] / "examples"


def mlp(width=32):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.Tanh(), nn.Linear(2 * width, width))


def exported(folder, function, *examples, **options):
    options = {"task": "pipeline", "fp16": False, **options}
    return patcher.export(function, folder / "m.pt", *examples, **options).report


def assert_close(got, wanted, tolerance=1e-3):
    wanted = wanted.detach().numpy()
    assert got.shape == wanted.shape
    assert np.abs(got - wanted).max(initial=0) <= tolerance * np.abs(wanted).max(initial=0)


@pytest.fixture(scope="module")
def sampler(tmp_path_factory):
    torch.manual_seed(0)
    encoder, net, decoder = mlp(), mlp(), mlp()

    def sample(prompt, guidance=2.0, steps=4):
        condition, x = encoder(prompt), randn(2, 32)
        for t in torch.linspace(1, 0.1, steps):
            free, guided = net(x * t), net(x * t + condition)
            x = x - (free + guidance * (guided - free)) / steps + 0.1 * t * torch.randn_like(x)
        return {"picture": decoder(x)}

    folder, examples = (
        tmp_path_factory.mktemp("sampler"),
        [(randn(2, 32), 2.0, 4), (randn(2, 32), 3.0, 6)],
    )
    return sample, folder / "m", exported(folder, sample, *examples, choices={"steps": [40]})


def test_the_files_follow_numbers_and_noise(sampler):
    sample, stem, report = sampler
    prompt = randn(2, 32)
    for guidance, steps in ((7.5, 4), (-1, 40)):
        with Seeded(5, ()).around_call([]):
            wanted = sample(prompt, guidance, steps)["picture"]
        assert_close(patcher.load(stem, seed=5)(prompt, guidance, steps=steps)["picture"], wanted)
    loaded = patcher.load(stem, seed=5)
    assert not np.allclose(loaded(prompt)["picture"], loaded(prompt)["picture"])
    assert "steps 4, 6 or 40" in str(report)


def test_each_weight_is_stored_once(sampler):
    folder = sampler[1].parent
    assert {"m_encoder.ncnn.bin", "m_net.ncnn.bin", "m_decoder.ncnn.bin"} < {
        x.name for x in folder.iterdir()
    }
    parameters = 3 * 4 * sum(x.numel() for x in mlp().parameters())
    assert sum(x.stat().st_size for x in folder.glob("*.bin")) < 1.05 * parameters


@pytest.mark.parametrize(
    ("args", "named", "words"),
    [
        (
            (np.zeros((2, 32)), 2.0, 5),
            {},
            "steps must be 4, 6 or 40, as the export was shown; got 5",
        ),
        ((np.zeros((3, 32)),), {}, r"prompt must be \[2, 32\]; got \[3, 32\]"),
        ((np.zeros((2, 32)), float("nan")), {}, "guidance must be a finite number"),
        ((np.zeros((2, 32)),), {"stpes": 4}, "takes prompt, guidance, steps"),
        ((), {}, "takes prompt, guidance, steps"),
    ],
)
def test_a_bad_call_is_named(sampler, args, named, words):
    with pytest.raises(patcher.UsageError, match=words):
        patcher.load(sampler[1])(*args, **named)


def test_a_lazy_pipeline_holds_one_network_at_a_time(sampler, monkeypatch):
    loaded, held, run = patcher.load(sampler[1], seed=1, lazy=True), [], NcnnEngine.run

    def networks():
        engines = loaded.loaded.engines.items()
        return {name for name, x in engines if "net" in vars(x) and not name.startswith("glue")}

    monkeypatch.setattr(NcnnEngine, "run", lambda *a: (run(*a), held.append(networks()))[0])
    got = loaded(np.ones((2, 32)))["picture"]
    assert (max(map(len, held)), set.union(*held), networks()) == (
        1,
        {"encoder", "net", "decoder"},
        set(),
    )
    np.testing.assert_array_equal(
        got, patcher.load(sampler[1], seed=1)(np.ones((2, 32)))["picture"]
    )


def test_a_damaged_table_is_refused(sampler, tmp_path):
    folder = shutil.copytree(sampler[1].parent, tmp_path / "copy")
    (folder / "m.constants.bin").write_bytes((folder / "m.constants.bin").read_bytes()[::-1])
    with pytest.raises(patcher.UsageError, match="damaged"):
        patcher.load(folder / "m")


def test_methods_share_their_graphs(tmp_path):
    tower, head = mlp(), mlp()
    methods = {"embed": tower, "match": lambda a, b: head(tower(a) * b["known"])}
    inputs = {"embed": randn(1, 32), "match": (randn(1, 32), {"known": randn(1, 32)})}
    exported(tmp_path, methods, inputs)
    loaded, a = patcher.load(tmp_path / "m"), randn(1, 32)
    known = loaded["embed"](a)["output"]
    assert_close(loaded["match"](a, {"known": known})["output"], head(tower(a) * tower(a)))
    assert sum(x.stat().st_size > 1000 for x in tmp_path.glob("*.bin")) == 2
    with pytest.raises(patcher.UsageError, match="has the methods embed, match"):
        loaded(a)
    with pytest.raises(patcher.UsageError, match="did you mean embed"):
        loaded["embedd"]


def test_a_crop_for_each_box_and_for_none(tmp_path):
    reader = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 36, 5))

    def read(page, boxes, scores):
        rows = []
        for left, top, width in boxes[scores > 0.5].tolist():
            crop = page[..., top : top + 8, left : left + width]
            rows.append(reader(nn.functional.interpolate(crop, (8, 8), mode="bilinear")))
        return torch.cat(rows) if rows else torch.zeros(0, 5)

    def inputs(count):
        scores = torch.rand(12) / 3 + 0.6 * (torch.randperm(12) < count)
        return randn(1, 1, 32, 32), torch.randint(2, 16, (12, 3)), scores

    exported(tmp_path, read, inputs(4))
    for given in map(inputs, (0, 1, 12)):
        assert_close(patcher.load(tmp_path / "m")(*given)["output"], read(*given))


def test_a_spectrum_passes_between_graphs(tmp_path):
    net, window = nn.Conv1d(17, 17, 3, padding=1), torch.hann_window(32)

    def refine(x, strength):
        spectrum = torch.stft(x, 32, 8, window=window, return_complex=True)
        for _ in range(4):
            spectrum = spectrum * (net(spectrum.abs()) + torch.full([1], strength)).sigmoid()
        return torch.istft(spectrum, 32, 8, window=window)

    exported(tmp_path, refine, (randn(1, 200), 1.0), (randn(1, 200), 2.0))
    x = randn(1, 200)
    assert_close(patcher.load(tmp_path / "m")(x, -0.5)["output"], refine(x, -0.5))


def magnifier(steps):
    """A rotation that stretches, so that each step magnifies the errors of those before it."""
    net = nn.Sequential(nn.Linear(32, 32, bias=False), nn.Tanh())
    nn.init.orthogonal_(net[0].weight, 2.2)

    def run(x):
        for _ in range(steps):
            x = net(x)
        return x

    return run


def test_fp16_is_chosen_for_the_end_of_the_loop(tmp_path):
    short, long = (exported(tmp_path, magnifier(n), (randn(1, 32),), fp16=True) for n in (2, 24))
    assert (short.precision.fp16_share, long.precision.fp16_share) == (1, 0)


def test_an_error_is_traced_to_the_call_at_which_it_grows(tmp_path):
    with pytest.raises(patcher.ExportError) as caught:
        exported(tmp_path / "out", magnifier(200), (randn(1, 32),))
    finding = caught.value.findings[0]
    words, call = finding.why.split(" of 200")[0].rsplit(" ", 1)
    assert (finding.code, words) == (
        "mismatch",
        "the error first grows in the graph net, at its call",
    )
    assert 10 < int(call) < 100
    assert not (tmp_path / "out").exists()


def test_a_wrong_shape_is_named_before_any_capture(tmp_path, monkeypatch):
    net = nn.Linear(100 + 8, 8)
    monkeypatch.setattr("patcher.tasks.pipeline.exploring.record_path", None)
    with pytest.raises(patcher.ExportError, match=r"(?s)input-shape.*\(mel\) the shape \[4,100\]"):
        exported(
            tmp_path,
            lambda x, mel, n: net(torch.cat([x, mel], 1)) * n,
            (randn(4, 8), randn(4, 1000), 2),
        )


@pytest.mark.slow
def test_each_network_is_quantised_on_its_inputs_from_all_steps(tmp_path):
    net = nn.Sequential(nn.Conv2d(16, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 16, 1))

    def refine(x, steps):
        for _ in range(steps):
            x = 1.5 * x + net(x)  # whose range at the last step is far beyond that at the first
        return x

    samples = [(randn(1, 16, 8, 8), 6) for _ in range(12)]
    report = exported(tmp_path, refine, samples[0], quantize="int8", calibration=samples)
    assert report.quantization.bytes < 0.4 * report.quantization.float_bytes
    x = randn(1, 16, 8, 8)
    assert_close(patcher.load(tmp_path / "m")(x, 6)["output"], refine(x, 6), 0.05)


@pytest.mark.slow
@needs_arm
def test_the_voice_example_converts_and_runs_on_arm(cli, monkeypatch):
    monkeypatch.setenv("PNNX_PATCHER_CACHE", EMULATOR_CACHE)
    model, options = (
        f"{EXAMPLES / 'voice.py'}:voice",
        ("--task", "pipeline", "--choices", "steps=4"),
    )
    cli("check", model, *options, "--no-cache")
    report = json.loads(cli("convert", model, *options, "--target", "ncnn-arm", "--json").stdout)
    assert report["targets"][0]["method"].startswith("run on")
    fast, slow = (patcher.load("voice")(np.arange(60)[None], x, 4)["output"] for x in (2, 0.1))
    assert slow.shape[-1] > 10 * fast.shape[-1]


def test_a_plain_function_converts_from_its_shapes(cli):
    Path("double.py").write_text(
        "import torch\nnet = torch.nn.Linear(4, 4)\ndef twice(x):\n    return net(net(x))\n"
    )
    cli(
        "convert",
        "double.py:twice",
        "inputshape=[2,4]",
        "--task",
        "pipeline",
        "--profile",
        "--repeat",
        "2",
    )
    assert patcher.load("twice")(np.ones((2, 4)))["output"].shape == (2, 4)


@pytest.mark.slow
def test_a_diffusers_checkpoint_takes_a_text(cli, tmp_path):
    import pipelines
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", model_max_length=24)
    tokenizer.pad_token = tokenizer.eos_token
    pipe = pipelines.tiny_stable_diffusion(tokenizer)
    pipe.save_pretrained(tmp_path / "tiny")
    cli("convert", "hf:tiny", "fp16=0", "--task", "pipeline", "--choices", "num_inference_steps=3")
    for text, guidance in (("An été in 東京", 4.0), ("x", 1.0)):
        with Seeded(2, ()).around_call([]):
            wanted = pipe(text, num_inference_steps=3, guidance_scale=guidance, output_type="pt")
        got = patcher.load("tiny", seed=2)(text, num_inference_steps=3, guidance_scale=guidance)
        assert_close(got["images"], wanted.images)
