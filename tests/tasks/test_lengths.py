"""Voices, denoisers and keypoints: exported from small examples, and right at real sizes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from arm_runs import arm_device, needs_arm
from torch import nn, randn

import patcher
from patcher.bundle.files import Files

torch.manual_seed(0)
WINDOW = torch.hann_window(256)
TABLE = randn(3000, 8)
mask = nn.Conv1d(129, 129, 1)
lstm = nn.LSTM(8, 6, batch_first=True, bidirectional=True)
across, along = nn.GRU(4, 6, batch_first=True), nn.GRU(6, 6, batch_first=True)


def denoised(x):
    spectrum = torch.stft(x, 256, 64, window=WINDOW, return_complex=True)
    gain = mask(spectrum.abs()).sigmoid()
    return torch.istft(spectrum * gain, 256, 64, window=WINDOW, length=x.shape[-1])


def overlapped(frames):
    return F.fold(frames, (1, (frames.shape[-1] - 1) * 96 + 256), (1, 256), stride=(1, 96))


def filtered(x):
    return torch.fft.irfft2(torch.fft.rfft2(x).roll(1, 1), x.shape[-2:])


def harmonics(pitch):
    turns = pitch.repeat_interleave(300, 1)[..., None] * torch.arange(1, 5) / 24000
    return (turns.cumsum(1) * (2 * torch.pi)).sin()


def spoken(features, durations):
    frames = lstm(features.repeat_interleave(durations, 1))[0].mT
    return F.pad(F.instance_norm(frames), (1, 1), "reflect")


def transcript(scores):
    letters = scores.argmax(-1).unique_consecutive()
    return letters[letters > 0]


def keypoints(heat):
    rows, columns = torch.where((heat == F.max_pool2d(heat, 5, 1, 2))[0])
    return heat[0, rows, columns].sort(descending=True).values[:100]


def streamed(chunk, cache):
    keys = torch.cat([cache, chunk], 1)
    return F.scaled_dot_product_attention(chunk, keys, keys), keys


def phonemes(count):
    return randn(1, count, 8), torch.randint(2, 6, (count,)) * (1 + count // 50)


# The function, its inputs at a size, the examples' two sizes, and those that it must then take.
CASES = {
    "denoiser": (denoised, lambda n: (randn(1, n),), (1000, 1600), [513, 160_003]),
    "overlap-add": (overlapped, lambda n: (randn(1, 256, n),), (6, 9), [2, 3000]),
    "Fourier convolution": (filtered, lambda n: (randn(1, 2, n, n + 9),), (12, 20), [131]),
    "phase": (harmonics, lambda n: (torch.rand(1, n) * 100 + 100,), (8, 20), [800]),
    "two recurrences": (
        lambda x: along(across(x)[0].transpose(0, 1))[0],
        lambda n: (randn(n, 5, 4),),
        (6, 9),
        [300],
    ),
    "length regulator": (spoken, phonemes, (6, 9), [2, 300]),
    "greedy CTC": (
        transcript,
        lambda n: (torch.eye(5)[torch.randint(5, (n,))],),
        (20, 30),
        [3, 900],
    ),
    "keypoints": (keypoints, lambda n: (torch.rand(1, n, n + 16),), (24, 40), [8, 480]),
    "offset": (
        lambda x, at: x + TABLE[at : at + 4],
        lambda n: (randn(4, 8), torch.tensor(n)),
        (9, 20),
        [0, 2996],
    ),
    "empty cache": (streamed, lambda n: (randn(1, 4, 16), randn(1, n, 16)), (8, 12), [0, 1, 300]),
}
ONE_GRAPH = (
    "denoiser",
    "overlap-add",
    "Fourier convolution",
    "phase",
    "two recurrences",
    "empty cache",
)


@pytest.mark.slow
@needs_arm
@pytest.mark.parametrize("name", CASES)
def test_at_real_sizes_here_and_on_arm(name, tmp_path):
    function, inputs, examples, sizes = CASES[name]
    patcher.export(function, tmp_path / "m.pt", *map(inputs, examples))
    loaded, trials = patcher.load(tmp_path / "m"), [*map(inputs, sizes)]
    assert (tmp_path / "m.ncnn.param").exists() == (name in ONE_GRAPH)
    header = [np.zeros(2, int)] * loaded.manifest.is_pipeline  # the method and the seed
    with arm_device() as arm:
        cases = [[*header, *(x.numpy() for x in given)] for given in trials]
        answers = arm.run(Files(tmp_path / "m.patcher.json"), cases)
    for given, on_arm in zip(trials, answers, strict=True):
        wanted = function(*given)
        for results in (loaded(*given).values(), on_arm):
            for got, want in zip(
                results, wanted if isinstance(wanted, tuple) else [wanted], strict=False
            ):
                assert got.shape == want.shape
                assert np.abs(got - want.detach().numpy()).max(initial=0) <= 0.02 * float(
                    want.abs().max() if want.numel() else 0
                )


@pytest.mark.parametrize("length", [6000, pytest.param(4099, marks=pytest.mark.slow)])
def test_a_long_transform_takes_little_space(length, converts):
    def there_and_back(x):
        spectrum = torch.fft.rfft(x, norm="ortho")
        return torch.view_as_real(spectrum), torch.fft.irfft(spectrum.conj(), length)

    converted = converts(there_and_back, randn(2, length))
    assert converted.stem.with_suffix(".ncnn.bin").stat().st_size < 1000 * length


@pytest.mark.parametrize(
    "settings",
    [
        dict(kernel_size=(2, 3), dilation=(3, 2), padding=(1, 2), stride=(2, 1)),
        dict(kernel_size=(1, 11), stride=(3, 1)),
        dict(kernel_size=(2, 2), stride=(4, 5), padding=1),
    ],
)
def test_a_fold_of_any_form(settings, converts):
    windows = F.unfold(randn(2, 2, 9, 14), **settings)
    converts(lambda x: F.fold(x, (9, 14), **settings), torch.randn_like(windows))


def test_what_a_graph_could_only_do_in_pairs_is_done_by_the_host(tmp_path):
    def spread(x, places):
        ordered = x.sort().values
        totals = torch.zeros(20_000).scatter_add(0, places, x).index_add(0, places, ordered)
        return totals, torch.searchsorted(ordered, x * 0.5)

    def inputs():
        return randn(20_000), torch.randint(20_000, (20_000,))

    patcher.export(spread, tmp_path / "m.pt", inputs())
    for got, want in zip(
        patcher.load(tmp_path / "m")(*(given := inputs())).values(), spread(*given), strict=True
    ):
        np.testing.assert_allclose(got, want, atol=1e-5)


def test_the_report_of_a_cut_model_has_its_largest_input(tmp_path):
    positions = nn.Embedding(64, 8)

    def placed(features, durations):
        features = features + positions(torch.arange(features.shape[1]))
        return lstm(features.repeat_interleave(durations, 1))[0]

    report = patcher.export(placed, tmp_path / "m.pt", phonemes(6), phonemes(9)).report
    assert "features.shape[1] <= 64" in report.valid_sizes
    assert patcher.check(placed, phonemes(6), phonemes(9)) == []
