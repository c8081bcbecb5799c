"""Voices whose phase is set by rounding."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import patcher
from patcher.verify.compare import Difference
from patcher.verify.spectra import by_spectrum, spectral_error, spectral_tolerance

TIME = np.arange(40_000, dtype=np.float32)
FAILED = Difference(1, 1e-3, "by samples")


def chord(phase=0, pitch=0.1):
    return np.sin(TIME * pitch + phase) + np.sin(TIME * 0.7 - phase)


class Voice(nn.Module):
    def __init__(self):
        super().__init__()
        self.pitch, self.mix = nn.Conv1d(16, 1, 1), nn.Conv1d(22, 5, 1)

    def forward(self, x):
        pitch = F.interpolate(self.pitch(x).sigmoid() * 200 + 100, scale_factor=300)
        turns = pitch * torch.arange(1, 4)[:, None] / 24000 % 1
        turns = F.interpolate(turns, scale_factor=1 / 300, mode="linear").cumsum(2) * 300
        source = F.interpolate(turns * 2 * torch.pi, scale_factor=300, mode="linear").sin().mean(1)
        z = torch.stft(source, 20, 5, window=torch.hann_window(20), return_complex=True)
        return source + self.mix(torch.cat([z.abs(), z.angle()], 1)).mT.flatten(1)[:, :-5] / 20


def test_a_spectrum_overlooks_the_phase_and_nothing_else():
    assert by_spectrum(FAILED, chord(), chord(phase=2), 0.1).error < 0.05
    for wrong in (chord(pitch=0.2), chord() * 0.8, np.where(TIME > 38_000, 0, chord())):
        assert by_spectrum(FAILED, chord(), wrong, 0.1).error > 0.1
    for unfit in (chord()[:-1], chord() * np.nan):
        assert by_spectrum(FAILED, chord(), unfit, 0.1) is FAILED


def test_a_sound_that_is_nearly_steady_gets_little_room():
    assert spectral_tolerance(0.0005, True) == spectral_tolerance(0.0005, False) == 0.005
    assert (spectral_tolerance(0.2, True), spectral_tolerance(0.2, False)) == (0.1, np.inf)


@pytest.mark.slow
def test_a_voice_is_cut_at_its_phases_and_compared_by_spectrum(tmp_path):
    model, examples = Voice().eval(), (torch.randn(1, 16, n) for n in (40, 60))
    report = patcher.export(model, tmp_path / "m.pt", *examples, fp16=False).report
    assert "phase" in [finding.code for finding in report.findings]
    for frames in (9, 3600):  # the second is past the longest side of a lookup
        x = torch.randn(1, 16, frames)
        (got,) = patcher.load(tmp_path / "m")(x).values()
        assert spectral_error(model(x).detach().numpy(), got) < 0.1


def test_a_steady_sound_is_still_compared_by_samples(tmp_path):
    def tone(x):
        return (x.cumsum(1) * 1e-3).sin()

    report = patcher.export(tone, tmp_path / "m.pt", torch.rand(1, 2000), task="pipeline").report
    assert not report.findings
    assert len([*tmp_path.glob("*.param")]) == 1
